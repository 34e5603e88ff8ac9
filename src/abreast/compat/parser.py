"""The parser that vLLM's examples use for their own flags."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from abreast.cli.dotted_flags import join_dotted_flags
from abreast.core.errors import ConfigError
from abreast.options.command import Parser


class _SetsUnknownAside(argparse.ArgumentParser):
    """Below ``Parser``, which would refuse them."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        parsed, self._set_aside = super().parse_known_args(list(args or ()), namespace)
        return parsed, []


class FlexibleArgumentParser(Parser, _SetsUnknownAside):
    """An ``ArgumentParser`` that takes flags as our commands do: also ``--max_model_len``, and dotted JSON keys."""

    def __init__(self, prog: str | None = None, add_json_tip: bool = False, **options: Any) -> None:
        options.pop("allow_abbrev", None)
        super().__init__(prog=prog, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        try:
            words = join_dotted_flags(self, list(sys.argv[1:] if args is None else args))
        except ConfigError as error:
            self.error(str(error))
        parsed, _ = super().parse_known_args(words, namespace)
        return parsed, self._set_aside

    error = argparse.ArgumentParser.error
