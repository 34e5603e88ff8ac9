"""Child processes that run this very copy of the package, whatever lies in the current folder or on the path."""

import json
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent

_BOOTSTRAP = """
import sys
del sys.path[0]
import importlib, importlib.util, json
package, path, module = sys.argv[1:4]
del sys.argv[1:4]
sys.path[:] = json.loads(path)
spec = importlib.util.spec_from_file_location("abreast", package + "/__init__.py")
sys.modules["abreast"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["abreast"])
importlib.import_module(module).main()
"""


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls ``module.main()``. The user's script is not run again, so it needs no guard."""
    path = [os.path.abspath(entry) for entry in sys.path if entry]
    return [sys.executable, "-c", _BOOTSTRAP, str(PACKAGE), json.dumps(path), module, *arguments]
