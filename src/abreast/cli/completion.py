"""``abreast completion``, and the answers to a shell in which Tab was pressed."""

import argparse
import os
from typing import Any

from abreast.options.names import SHORT_NAMES

SUMMARY = "Print the script that makes Tab complete commands, flags and models in your shell."
_ASKING = "_ARGCOMPLETE"
"""The variable that the script sets when it runs ``abreast`` for completions."""
_PATHS = ("FILE", "PATH", "MODEL", "ADAPTER", "DATASET", "VARIANT", "SCRIPT", "...")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), metavar="SHELL", help="bash, zsh or fish")


def run(args: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["abreast"], use_defaults=False, shell=args.shell))
    return 0


def answer_the_shell(parser: argparse.ArgumentParser) -> None:
    """If the shell is asking, this writes the completions and ends the process."""
    if _ASKING in os.environ:
        from argcomplete.finders import CompletionFinder

        values: Any = _values
        CompletionFinder()(parser, always_complete_options=False, default_completer=values)


def _values(prefix: str, action: argparse.Action, parser: Any, **_: Any) -> list[str]:
    """By the argument's metavar."""
    from argcomplete.completers import DirectoriesCompleter, FilesCompleter

    metavar = str(action.metavar)
    if metavar.startswith("{"):
        return metavar.strip("{}").split(",")
    names: list[str] = []
    if metavar == "MODEL":
        from abreast.checkpoint.inventory import stored_models

        names = [model.name for model in stored_models(None)]
        if parser.command == "rm":
            return names
        names += SHORT_NAMES
    paths: Any = DirectoriesCompleter() if metavar == "DIR" else FilesCompleter()
    return [*names, *(paths(prefix) if metavar in (*_PATHS, "DIR") else ())]
