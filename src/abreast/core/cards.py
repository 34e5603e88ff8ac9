"""The cards that torch sees."""

import importlib
import os
import sys

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def torch_works() -> bool:
    try:
        importlib.import_module("torch")
    except (ImportError, OSError):
        return False
    return True


def count_cards() -> int:
    """Importing torch takes seconds, so it is asked only on a machine that may have a card."""
    possible = "torch" in sys.modules or sys.platform == "win32" or any(map(os.path.exists, _GPU_FILES))
    if not (possible and torch_works() and sys.modules["torch"].cuda.is_available()):
        return 0
    return int(sys.modules["torch"].cuda.device_count())
