"""Child processes that run this very copy of the package, whatever lies in the current folder or on the path."""

import ctypes
import functools
import hashlib
import json
import os
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent

_SET_PARENT_DEATH_SIGNAL = 1

BOOTSTRAP = """
import sys
del sys.path[0]
import importlib, importlib.util, json
package, path, module = sys.argv[1:4]
del sys.argv[1:4]
sys.path[:] = json.loads(path) or sys.path
spec = importlib.util.spec_from_file_location("abreast", package + "/__init__.py")
sys.modules["abreast"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["abreast"])
importlib.import_module(module).main()
"""


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls ``module.main()``. The user's script is not run again, so it needs no guard."""
    path = [os.path.abspath(entry) for entry in sys.path if entry]
    return [sys.executable, "-c", BOOTSTRAP, str(PACKAGE), json.dumps(path), module, *arguments]


def package_sources() -> list[Path]:
    return sorted(PACKAGE.rglob("*.py"))


@functools.cache
def package_digest() -> str:
    digest = hashlib.sha256()
    for path in package_sources():
        digest.update(path.relative_to(PACKAGE).as_posix().encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


def die_with_parent() -> None:
    """On Linux, has this process killed when the thread that started it ends, even if it is frozen by then."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = " (which the system also sends when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def reserve_standard_streams() -> None:
    """If one is closed, a file meant for a child would take its number, and be replaced by the child's own stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
