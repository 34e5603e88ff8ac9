"""Collectives between processes: for the engine's ranks, and for your own scripts.

``init``, ``Group`` and ``CollectiveError`` are public. docs/collectives.md is their tutorial.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.core.errors import CollectiveError
    from abreast.distributed.group import Group, init

__all__ = ["CollectiveError", "Group", "init"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'abreast.distributed' has no attribute {name!r}")
    return getattr(importlib.import_module("abreast.distributed.group"), name)
