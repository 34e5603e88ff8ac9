"""Whether Triton can work here at all."""

import importlib
import os
import shutil
import sysconfig
from pathlib import Path

from abreast.core.errors import one_line

KERNEL_PACKAGE = "abreast.backends.cuda.kernels"
REINSTALL = "Reinstall torch, which brings the Triton that suits it."


def interpreted() -> bool:
    """Triton's own switch. With it, the torch backend runs the GPU's path on a CPU, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def compiler_fault() -> tuple[str, str] | None:
    """Triton builds a small C module to launch its kernels, and looks for the compiler in this way."""
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        cause = f"CC={named} is no program" if named else "neither gcc nor clang is on the PATH"
        return f"Triton needs a C compiler, and {cause}.", "Install one (`apt install gcc`), or name it in CC."
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not (header := Path(sysconfig.get_path("include", scheme), "Python.h")).exists():
        return f"Triton needs {header}, which is missing.", "Install Python's headers (`apt install python3-dev`)."
    return None


def triton_fault() -> tuple[str, str] | None:
    try:
        importlib.import_module(KERNEL_PACKAGE)
    except Exception as error:  # a Triton that does not suit its torch fails in many ways
        return f"Triton cannot be imported ({one_line(error, 160)}).", REINSTALL
    return None if interpreted() else compiler_fault()
