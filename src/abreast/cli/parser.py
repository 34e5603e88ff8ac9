"""The parser of ``abreast`` and of each of its commands: short help, ``--config``, and dotted flags."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from abreast.cli import help_text
from abreast.cli.dotted_flags import join_dotted_flags
from abreast.core.errors import ConfigError, did_you_mean
from abreast.options.command import Parser

_OTHER_TOOLS = {"run": "chat", "ls": "list", "download": "pull", "remove": "rm", "delete": "rm", "complete": "generate"}
_OTHER_TOOLS |= {"show": "doctor", "collect-env": "doctor"}
"""Commands of Ollama, vLLM and the Hub's own tool, and ours for each."""
_RESUMES = "The same command resumes an unfinished run by itself."
_LOAD_TEST = "A running server is measured with `abreast bench serve --base-url URL`."
_ADVICE = {
    "run-batch": {"--resume": _RESUMES},
    "generate": {"--resume": _RESUMES},
    "eval": {"--resume": "--reuse resumes the last run."}
    | dict.fromkeys(("--base-url", "--url"), "A server is given as a model: --models URL."),
    "chat": dict.fromkeys(("--host", "--port"), "A running server is given as --url http://HOST:PORT.")
    | dict.fromkeys(("--prompt", "--quick", "-p"), "For one reply, pipe the question in: echo TEXT | abreast chat."),
    "bench throughput": dict.fromkeys(("--base-url", "--url"), _LOAD_TEST),
    "bench latency": dict.fromkeys(("--base-url", "--url"), _LOAD_TEST),
}
"""For flags that people try, and whose work is done under quite another name."""
_LLAMA_CPP = {
    **dict.fromkeys(("-m", "-hf", "--hf-repo"), "--model"),
    **dict.fromkeys(("-c", "--ctx-size"), "--max-model-len"),
    **dict.fromkeys(("-t", "--threads"), "--num-threads"),
    **dict.fromkeys(("-np", "--parallel"), "--max-num-seqs"),
    **dict.fromkeys(("-ngl", "--n-gpu-layers"), "--cpu-offload-gb"),
}


class CommandParser(Parser):
    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, **options)
        self.add_argument("-h", "--help", action="help", help="show the common options; --help=all shows all")
        self.command = self.prog.partition(" ")[2]
        """Such as ``bench serve``. Empty for ``abreast`` itself."""
        self.set_defaults(command=self.command)
        self._topic = ""

    @property
    def subcommands(self) -> dict[str, "CommandParser"]:
        return next((dict(it.choices) for it in self._actions if isinstance(it, argparse._SubParsersAction)), {})

    def walk(self) -> Iterator["CommandParser"]:
        yield self
        for parser in self.subcommands.values():
            yield from parser.walk()

    def add_config_flag(self) -> None:
        about = "a YAML file whose keys are the long flags; the command line wins"
        self.add_argument("--config", metavar="FILE", default=argparse.SUPPRESS, help=about)

    def advice(self, flag: str) -> str:
        known = _ADVICE.get(self.command, {}).get(flag.replace("_", "-"))
        if not known and (ours := _LLAMA_CPP.get(flag)) and self.action_of(ours):
            known = f"It is llama.cpp's; the nearest here is {ours}."
        return f" {known}" if known else super().advice(flag)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Even without ``allow_abbrev``, argparse may take llama.cpp's -t for -tp, -c for -cc, and -np for -n p."""
        if option_string in _LLAMA_CPP:
            return []
        return [it for it in super()._get_option_tuples(option_string) if option_string.startswith(it[1])]

    def format_help(self) -> str:
        return help_text.full(self, self._topic) if self._topic else help_text.short(self)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(args or ())
        forwards = any(action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in self._actions)
        for word in words[:1] if forwards else words:
            if word.startswith("--help="):
                self._topic = word.partition("=")[2]
                return super().parse_known_args(["--help"])
        if self.subcommands and words[:1] == ["help"]:  # as in `ollama help serve`
            return self.parse_known_args([*words[1:], "--help"], namespace)
        if self.subcommands and words:
            self._check_command(words[0])
        if forwards:
            return super().parse_known_args(words, namespace)
        try:
            self._refuse_quoted_flags(words)
            return self._parse_with_file(join_dotted_flags(self, words), namespace)
        except ConfigError as error:
            self.error(str(error))

    def _check_command(self, word: str) -> None:
        commands = self.subcommands
        if word in commands or self.action_of(word):
            return
        if word.startswith("-"):
            self.error(f"flags come after the command, which is one of {', '.join(commands)}")
        ours = _OTHER_TOOLS.get(word)
        hint = f" Did you mean {ours!r}?" if ours in commands else did_you_mean(word, commands)
        self.error(f"{word!r} is not a command.{hint or ' Use one of ' + ', '.join(commands)}")

    def _refuse_quoted_flags(self, words: Sequence[str]) -> None:
        """argparse would take ``"--api-key KEY"`` for the model, and the model's error would show it."""
        for before, word in itertools.pairwise(["", *words]):
            flag, space, _ = word.partition(" ")
            is_value = (action := self.action_of(before)) and action.nargs != 0 and "=" not in before
            if space and "=" not in flag and self.action_of(flag) and not is_value:
                raise ConfigError(f"{flag} and its value are one word. Give them as two, with no quotes around both")

    def _parse_with_file(self, words: list[str], namespace: Any) -> Any:
        if "--help" in words or "-h" in words or (path := self._config_file(words)) is None:
            return super().parse_known_args(words, namespace)
        from abreast.cli.config_file import read_config_file

        typed = {action.dest for word in words if (action := self.action_of(word))}
        settings = read_config_file(self, path)
        for group in self._mutually_exclusive_groups:
            rivals = {action.dest for action in group._group_actions}
            in_file = {it.flag[2:] for it in settings if it.action.dest in rivals}
            if rivals & typed:
                typed |= rivals
            elif len(in_file) > 1:
                raise ConfigError(f"{path} sets both {' and '.join(sorted(in_file))}. Keep one of them")
        with self._not_required({it.action for it in settings}):
            parsed, unknown = super().parse_known_args(words, namespace)
        if any(it.dest == "model" and not it.option_strings for it in self._actions) and parsed.model is not None:
            typed.add("engine.model")
        for setting in settings:
            if setting.action.dest not in typed:
                setting.action(self, parsed, setting.value, setting.flag)
        return parsed, unknown

    def _config_file(self, words: list[str]) -> Path | None:
        if not self.action_of("--config"):
            return None
        pairs = itertools.pairwise([*words, ""])
        named = [word.partition("=")[2] or after for word, after in pairs if word.partition("=")[0] == "--config"]
        if len(named) > 1:
            raise ConfigError("--config is given twice. Put all settings into one file")
        if "--config=" in words or ("--config", "") in itertools.pairwise(words):  # as from a variable that is not set
            raise ConfigError("--config needs the path of a YAML file")
        lacks_value = not named or not named[0] or named[0].startswith("-")  # argparse reports that
        return None if lacks_value else Path(os.path.expanduser(named[0]))

    @contextlib.contextmanager
    def _not_required(self, actions: Collection[argparse.Action]) -> Iterator[None]:
        """For flags that the file has, and the command line then need not."""
        groups = [it for it in self._mutually_exclusive_groups if any(each in actions for each in it._group_actions)]
        required: list[Any] = [it for it in actions if it.required]
        required += [it for it in groups if it.required]
        try:
            for each in required:
                each.required = False
            yield
        finally:
            for each in required:
                each.required = True
