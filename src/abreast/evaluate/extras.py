"""The packages of the ``[eval]`` extra, which only some datasets need."""

import importlib
from typing import Any

from abreast.core.errors import ConfigError, one_line


def need(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ConfigError(
            f"{purpose} needs a package that cannot be imported ({one_line(error)}). Install Abreast with its [eval] "
            f"extra, or run `pip install {package}`."
        ) from None
