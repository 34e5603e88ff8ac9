"""Collectives between processes: for the engine's ranks, and for your own scripts.

``init`` gives a ``Group``. The other functions are the same calls as Paddle spells them. docs/collectives.md is the
tutorial of both.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.core.errors import CollectiveError
    from abreast.distributed.group import Group
    from abreast.distributed.paddle import (
        ReduceOp,
        all_gather,
        all_gather_object,
        all_reduce,
        all_to_all,
        alltoall,
        barrier,
        broadcast,
        gather,
        get_rank,
        get_world_size,
        init_parallel_env,
        new_group,
        recv,
        reduce,
        reduce_scatter,
        scatter,
        send,
    )
    from abreast.distributed.world import init

__all__ = [
    "CollectiveError", "Group", "ReduceOp", "all_gather", "all_gather_object", "all_reduce", "all_to_all", "alltoall",
    "barrier", "broadcast", "gather", "get_rank", "get_world_size", "init", "init_parallel_env", "new_group", "recv",
    "reduce", "reduce_scatter", "scatter", "send",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'abreast.distributed' has no attribute {name!r}")
    return getattr(importlib.import_module("abreast.distributed.paddle"), name)  # which imports the other names too
