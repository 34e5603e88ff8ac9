"""``abreast cache``"""

import argparse
import time

from abreast.core.errors import printable
from abreast.core.sizes import format_size
from abreast.options.command import add_command
from abreast.system import cache_contents, disk_cache

SUMMARY = "Show or free the packed weights, converted files, kernels, timings and prompts' prefixes on disk."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="COMMAND", required=True)
    for name, summary in (("list", "Show each entry."), ("clear", "Delete entries. The next start rebuilds them.")):
        action = add_command(actions, name, summary, run)
        action.add_argument("model", nargs="?", metavar="MODEL", help="only the entries whose line holds this text")


def run(args: argparse.Namespace) -> int:
    wanted = (args.model or "").lower()
    spellings = wanted, wanted.replace("/", "--")  # the second is that of the Hub's folders
    items = [item for item in cache_contents.items() if any(it in item.description.lower() for it in spellings)]
    if args.action == "clear":
        print(f"Freed {format_size(cache_contents.delete(items))} in {disk_cache.root()}.")
        return 0
    for item in items:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        print(f"{format_size(item.size):>10}  {used}  {printable(item.description)}")
    print(f"{format_size(sum(item.size for item in items)):>10}  in all, in {disk_cache.root()}")
    return 0
