"""A worker's exception as plain data, and as an exception again in the caller's process."""

import contextlib
import importlib
import sys
import traceback
from typing import Any

from abreast.core.errors import AbreastError, BackendError

_IMPORTABLE = ("abreast", "numpy", "torch")
"""The only packages that are imported because an exception from another process names them."""


class RemoteTraceback(Exception):
    """The cause of a worker's exception: its traceback in the worker."""


def describe_exception(error: BaseException) -> dict[str, Any]:
    plain = all(isinstance(argument, str | int | float | None) for argument in error.args)
    arguments = list(error.args) if plain else [str(error)]
    if isinstance(error, OSError) and error.filename is not None:
        arguments.append(str(error.filename))
    kind, trace = type(error), "".join(traceback.format_exception(error))
    return {"module": kind.__module__, "name": kind.__qualname__, "args": arguments, "text": str(error), "trace": trace}


def rebuild_exception(fields: dict[str, Any], where: str) -> Exception:
    """With its own type, if this process knows that. ``where`` names the rank, the host and the phase."""
    module, name, text = (str(fields[key]) for key in ("module", "name", "text"))
    if module.partition(".")[0] in _IMPORTABLE and not module.endswith("__main__"):
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module(module)
    kind = getattr(sys.modules.get(module), name, None)
    error: Exception = BackendError(f"{where}: {name}: {text}")
    if isinstance(kind, type) and issubclass(kind, AbreastError):
        error = kind(f"{where}: {text}")
    elif isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(Exception):  # its constructor may want more than its arguments
            error = kind(*fields["args"])
    error.__cause__ = RemoteTraceback(f"{where}:\n{fields['trace']}")
    return error
