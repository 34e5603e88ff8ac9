"""``abreast cache``"""

import argparse
import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.core.sizes import format_size
from abreast.options.command import add_command
from abreast.system import disk_cache

SUMMARY = "Show or free the packed weights, converted files, kernels, timings and prompts' prefixes on disk."
_WRITER_SECONDS = 10


class _Item(NamedTuple):
    folder: Path
    size: int
    used: float
    description: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in (("list", "show each entry"), ("clear", "delete entries; the next start rebuilds them")):
        action = add_command(actions, name, summary, run)
        action.add_argument("model", nargs="?", metavar="MODEL", help="only the entries whose line holds this text")


def run(args: argparse.Namespace) -> int:
    (_list if args.action == "list" else _clear)(_items(args.model))
    return 0


def _items(text: str | None) -> list[_Item]:
    items = []
    for kind in disk_cache.KINDS:
        for folder in (disk_cache.root() / kind).glob("[0-9a-f]" * 24 + "*"):
            with contextlib.suppress(OSError):  # a lock file, or an entry that has just been replaced
                size = sum(map(_size, os.scandir(folder)))
                unnamed = "compiled kernels" if kind == "kernels" else "unfinished or damaged"
                description = str(disk_cache.read_manifest(folder).get("description", unnamed))
                shown = "".join(character if character.isprintable() else "?" for character in description)
                items.append(_Item(folder, size, folder.stat().st_mtime, shown))
    wanted = (text or "").lower()
    matching = [
        item for item in items if any(it in item.description.lower() for it in (wanted, wanted.replace("/", "--")))
    ]
    return sorted(matching, key=lambda item: -item.used)


def _size(file: os.DirEntry[str]) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # a running model has just evicted it
        return 0


def _list(items: list[_Item]) -> None:
    for item in items:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        print(f"{format_size(item.size):>10}  {used}  {item.description}")
    print(f"{format_size(sum(item.size for item in items)):>10}  in all, in {disk_cache.root()}")


def _is_prefixes(folder: Path) -> bool:
    return folder.parent.name == disk_cache.PREFIXES


def _locked(folder: Path) -> Any:
    """All prefixes have one lock, which a running model holds only while it writes an entry."""
    if _is_prefixes(folder):
        return disk_cache.lock_of(folder.parent).acquire(_WRITER_SECONDS, poll_interval=0.002)
    return contextlib.nullcontext() if folder.parent.name == "kernels" else disk_cache.lock_of(folder).acquire(0)


def _clear(items: list[_Item]) -> None:
    import filelock

    freed = 0
    for item in items:
        try:
            with _locked(item.folder):
                shutil.rmtree(item.folder)
            freed += item.size
        except filelock.Timeout:
            doing = "writing to" if _is_prefixes(item.folder) else "starting from"
            notice(f"{item.folder} is kept, since a model is {doing} it.")
        except OSError as error:
            raise ConfigError(f"{item.folder} cannot be deleted ({error.strerror}). Check its permissions.") from None
    print(f"Freed {format_size(freed)} in {disk_cache.root()}.")
