"""An exception on its way from one process to another, as plain data."""

import contextlib
import importlib
import sys
import traceback
from typing import Any

from abreast.core.errors import AbreastError, BackendError

_IMPORTED = ("abreast", "numpy", "torch")
"""No other package is imported on another process's word."""


class RemoteTraceback(Exception):
    """The cause of a worker's exception: its traceback in the worker."""


def describe(error: BaseException) -> dict[str, Any]:
    plain = all(isinstance(argument, str | int | float | None) for argument in error.args)
    arguments = list(error.args) if plain else [str(error)]
    if isinstance(error, OSError) and error.filename is not None:
        arguments.append(str(error.filename))
    return {
        "module": type(error).__module__,
        "name": type(error).__qualname__,
        "arguments": arguments,
        "text": str(error),
        "traceback": "".join(traceback.format_exception(error)),
    }


def rebuild(fields: dict[str, Any], where: str) -> Exception:
    """Of the same type, where this process knows it. ``where`` names the rank, the host and the phase."""
    module, name, text = (str(fields[key]) for key in ("module", "name", "text"))
    if module.partition(".")[0] in _IMPORTED and not module.endswith("__main__"):
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module(module)
    kind = getattr(sys.modules.get(module), name, None)
    error: Exception = BackendError(f"{where}: {name}: {text}")
    if isinstance(kind, type) and issubclass(kind, AbreastError):
        error = kind(f"{where}: {text}")
    elif isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(Exception):  # its constructor may want more than its arguments
            error = kind(*fields["arguments"])
    error.__cause__ = RemoteTraceback(f"{where}:\n{fields['traceback']}")
    return error
