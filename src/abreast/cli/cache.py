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
from abreast.system import disk_cache


class _Item(NamedTuple):
    folder: Path
    size: int
    used: float
    description: str


def register(commands: Any) -> None:
    summary = "Show or free the packed weights, converted files and compiled kernels on disk."
    actions = commands.add_parser("cache", help=summary, description=summary).add_subparsers(
        metavar="ACTION", required=True
    )
    for name, run, does in (
        ("list", _list, "show each entry"),
        ("clear", _clear, "delete entries; starts rebuild them"),
    ):
        parser = actions.add_parser(name, help=does, description=does)
        parser.add_argument("model", nargs="?", metavar="MODEL", help="only the entries whose line holds this text")
        parser.set_defaults(run=run)


def _items(text: str | None) -> list[_Item]:
    items = []
    for kind in disk_cache.KINDS:
        for folder in (disk_cache.root() / kind).glob("[0-9a-f]" * 24 + "*"):
            with contextlib.suppress(OSError):  # a lock's file, or an entry that has just been replaced
                size = sum(each.stat().st_size for each in os.scandir(folder))
                unnamed = "compiled kernels" if kind == "kernels" else "unfinished or damaged"
                said = str(disk_cache.read_manifest(folder).get("description", unnamed))
                shown = "".join(character if character.isprintable() else "?" for character in said)
                items.append(_Item(folder, size, folder.stat().st_mtime, shown))
    wanted = (text or "").lower()
    matching = [
        item for item in items if any(it in item.description.lower() for it in (wanted, wanted.replace("/", "--")))
    ]
    return sorted(matching, key=lambda item: -item.used)


def _list(args: argparse.Namespace) -> int:
    items = _items(args.model)
    for item in items:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        print(f"{format_size(item.size):>10}  {used}  {item.description}")
    print(f"{format_size(sum(item.size for item in items)):>10}  in all, in {disk_cache.root()}")
    return 0


def _clear(args: argparse.Namespace) -> int:
    import filelock

    freed = 0
    for item in _items(args.model):
        try:
            lock = (
                contextlib.nullcontext()
                if item.folder.parent.name == "kernels"
                else disk_cache.lock_of(item.folder).acquire(0)
            )
            with lock:
                shutil.rmtree(item.folder)
            freed += item.size
        except filelock.Timeout:
            notice(f"{item.folder} is kept, since a model is starting from it.")
        except OSError as error:
            raise ConfigError(f"{item.folder} cannot be deleted ({error.strerror}). Check its permissions.") from None
    print(f"Freed {format_size(freed)} in {disk_cache.root()}.")
    return 0
