"""The ``__main__`` of vLLM's entry points, as in ``python -m abreast.entrypoints.openai.api_server``."""

import sys

from abreast.cli.main import main
from abreast.compat.imports import COMMANDS

if __name__ == "__main__":
    sys.exit(main([COMMANDS[str(__package__)], *sys.argv[1:]]))
