"""Lays out ``--help`` on one screen, and ``--help=all`` or ``--help=WORD`` in full."""

import argparse
import textwrap
from typing import TYPE_CHECKING

from abreast.cli.help_pages import PAGES

if TYPE_CHECKING:
    from abreast.cli.parser import CommandParser

_WIDTH = 79


def short(parser: "CommandParser") -> str:
    page = PAGES[parser.command]
    column = max(map(len, page.common)) + 2
    further = f"All options: {parser.prog} --help=all. Those that mention a word: --help=WORD."
    if parser.subcommands:
        further = f"A command's options: {parser.prog} COMMAND --help"
    paragraphs = [
        f"usage: {parser.prog} {page.usage}\n{textwrap.fill(parser.description or '', _WIDTH)}",
        "\n".join(f"  {name:{column}}{meaning}" for name, meaning in page.common.items()),
        "\n  ".join(["examples:", *page.examples]),
        textwrap.fill(further, _WIDTH, break_on_hyphens=False),
    ]
    return "\n\n".join(paragraphs) + "\n"


def full(parser: "CommandParser", topic: str) -> str:
    """Every option for ``all``, and otherwise those whose flags or meaning hold the topic."""
    wanted = "" if topic == "all" else topic.lower().replace("_", "-")
    formatter, found = argparse.HelpFormatter(parser.prog), False
    formatter.add_usage(f"{parser.prog} {PAGES[parser.command].usage}", [], [])
    formatter.add_text(parser.description)
    for group in parser._action_groups:
        shown = [
            action
            for action in group._group_actions
            if action.help != argparse.SUPPRESS
            and wanted in f"{group.title} {action.option_strings} {action.help}".lower().replace("_", "-")
        ]
        if shown:
            found = True
            formatter.start_section(group.title)
            formatter.add_text(group.description)
            formatter.add_arguments(shown)
            formatter.end_section()
    if not found:
        formatter.add_text(f"No option mentions that. See `{parser.prog} --help=all`.")
    return formatter.format_help()
