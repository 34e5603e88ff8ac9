"""A dataset's definition: a TOML file that says where its rows are, what the prompt is and how it is scored."""

import dataclasses
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.core.errors import ConfigError, UnknownOptionError, did_you_mean, one_line
from abreast.evaluate.scorers import instructions
from abreast.evaluate.scorers.texts import ROUGE
from abreast.options.kinds import MAPPING, SWITCH, TEXT, TEXTS, Kind, check_options, choice, list_of, option, whole
from abreast.system.files import read_user_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BUILT_IN = Path(__file__).with_name("datasets")
PLACEHOLDER = re.compile(r"\{(\w+)\}")
BY_LIKELIHOOD = ("whole_loss", "ending_logprob")
BY_JUDGE = ("judge", "rating")
OPEN_ANSWER = ("contains", "exact", "numeric", "regex", "math", *BY_JUDGE)
"""Scorers that can take each other's place, on the same replies."""
BY_REPLY = ("letter", "number", *OPEN_ANSWER, "rouge", "instructions", "code")
_METRICS = {
    "ending_logprob": ("acc_norm", "acc"),
    "rouge": ROUGE,
    "perplexity": ("perplexity",),
    "instructions": instructions.METRICS,
    "code": ("pass@1",),
    "rating": ("rating",),
}
_READERS = (
    "table",
    "lines",
    "text",
    "hellaswag",
    "arc",
    "gpqa",
    "mmlu_pro",
    "ifeval",
    "humaneval",
    "mt_bench",
    "needle",
)
_PASS_AT = (10, 100)
MAX_SAMPLES = 1024
_MAX_NEEDLE = 1 << 21
_MAX_DEPTH = 8


def _pair(value: Any) -> tuple[str, str]:
    human, bot = TEXTS.convert(value)
    return human, bot


_STRING = Kind("a string", lambda value: value if value == "" else TEXT.convert(value))
_PAIRS = list_of(Kind("", _pair), "a list of [question, answer] pairs")
_LENGTHS = list_of(whole(256, _MAX_NEEDLE), f"a list of whole numbers from 256 to {_MAX_NEEDLE}")
_NAMES = Kind("a table of names", lambda it: {key: TEXT.convert(name) for key, name in MAPPING.convert(it).items()})
_SUBJECTS = Kind(
    "a table of [title, group, ...] lists",
    lambda it: {key: TEXTS.convert(entry) or [key] for key, entry in MAPPING.convert(it).items()},
)


@dataclass(frozen=True)
class Definition:
    name: str = option(dataclasses.MISSING, TEXT, "")
    scoring: str = option(
        dataclasses.MISSING, choice(*BY_LIKELIHOOD, *BY_REPLY, "perplexity"), "How an item is scored. Required."
    )
    files: list[str] = option((), TEXTS, "Where the rows may be, under `--data-dir` or beside the definition.")
    shot_files: list[str] = option((), TEXTS, "The same for the shots.")
    hub: str | None = option(None, TEXT, "The Hugging Face dataset that is used without `--data-dir`.")
    hub_files: list[str] = option((), TEXTS, "Where the rows may be in it: `[revision@]path[!member of a zip]`.")
    hub_shot_files: list[str] = option((), TEXTS, "The same for the shots.")
    reader: str = option(
        "table", choice(*_READERS), "What the files hold. `needle` needs none, and makes its own rows."
    )
    columns: list[str] = option((), TEXTS, "The columns of a CSV file that has no header.")
    rename: Mapping[str, str] | None = option(None, _NAMES, "Columns that go by another name in the prompt.")
    first_rows: int | None = option(None, whole(1), "Read only this many rows.")
    skip_incomplete: bool = option(False, SWITCH, "Leave out a row with an empty field, instead of refusing it.")
    subjects: Mapping[str, list[str]] | None = option(
        None, _SUBJECTS, "For each `{subject}` of the files, its `{title}` and then its groups."
    )
    subject_column: str | None = option(None, TEXT, "The column that names the subject, where one file holds all.")
    lengths: list[int] = option((), _LENGTHS, "For `needle`, the contexts to test, in tokens. Each is a subject.")
    pooled: bool = option(False, SWITCH, "The overall score is the mean over items, and not over subjects.")
    weighted: bool = option(False, SWITCH, "Also report the mean over items, beside the mean over subjects.")

    system: str = option("", _STRING, "The system prompt. For a base model it goes before the header.")
    chat: bool = option(True, SWITCH, "If false, a chat model too gets plain text to continue.")
    header: str = option("", _STRING, "Text before the first shot.")
    human: str = option("{question}", TEXT, "The question. `{column}` is a row's cell, and `{options}` lists them all.")
    bot: str = option("{answer}", TEXT, "The answer. `{option}` is the text of the option whose letter is `{answer}`.")
    layout: str = option("turns", choice("turns", "spaced_turns", "text"), "How turns are joined for a base model.")
    shots: int = option(0, whole(0), "How many rows of the shot files come before the question.")
    examples: list[tuple[str, str]] = option((), _PAIRS, "Shots that are written out, as [question, answer] pairs.")
    stop: list[str] = option((), TEXTS, "Text that ends a reply.")
    max_tokens: int | None = option(None, whole(1), "The most tokens in a reply.")
    default_max_tokens: int = option(256, whole(1), "The same, if neither `max_tokens` nor the model's file gives one.")
    samples: int = option(1, whole(1, MAX_SAMPLES), "How many replies are drawn for each item.")
    pattern: str | None = option(
        None, TEXT, "For `regex`, what finds the answer in a reply. Without it, each row's answer is a pattern."
    )
    window: int = option(1024, whole(2), "The tokens in a window of perplexity.")

    def __post_init__(self) -> None:
        check_options(self, ConfigError)
        if self.reader == "needle":
            if not self.lengths:
                raise ConfigError("the reader needle needs lengths. List them, as in lengths = [4096].")
            names = {f"{it // 1024}k" if it % 1024 == 0 else str(it): [str(it)] for it in self.lengths}
            object.__setattr__(self, "subjects", names)
        elif not self.files and not (self.hub and self.hub_files):
            raise ConfigError("it names no data. Set files, or hub and hub_files.")
        if self.shots and not (self.shot_files or self.hub_shot_files):
            raise ConfigError("shots needs shot_files. Name them, or leave it out.")
        if self.subject_column and not self.subjects:
            raise ConfigError("subject_column needs subjects. List the values that the column has.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ConfigError(f"pattern is no regular expression ({error}). Fix it.") from None
        if self.scoring in BY_LIKELIHOOD and not {"answer", "option"} & set(PLACEHOLDER.findall(self.bot)):
            raise ConfigError("bot must hold {answer} or {option}, or all the options would be one string.")

    @property
    def metrics(self) -> tuple[str, ...]:
        """The main one is first."""
        own = _METRICS.get(self.scoring, ("accuracy",))
        if self.samples == 1 or self.scoring not in BY_REPLY or own[0] not in ("accuracy", "pass@1"):
            return own
        return (*own, *(f"pass@{k}" for k in (*(it for it in _PASS_AT if it < self.samples), self.samples)))

    @property
    def has_options(self) -> bool:
        return self.scoring in (*BY_LIKELIHOOD, "letter")


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}


def find_built_in(name: str) -> Path | None:
    """By its name in any case, or by that of the OpenCompass config that it follows."""
    known = built_in()
    for stem, path in known.items():
        if name.lower() == stem.lower() or name in read_toml(path).get("aliases", ()):
            return path
    return None


def unknown(name: str) -> ConfigError:
    near = did_you_mean(name, [known for known in built_in() if known.startswith(name)] or built_in())
    return ConfigError(
        f"There is no dataset {name!r}, and no file {Path(name).absolute()}.{near} "
        f"Give one of {', '.join(built_in())}, a CSV, TSV, JSONL or .xlsx file, or a definition's .toml file."
    )


def read_definition(path: Path) -> Definition:
    settings: dict[str, Any] = {"scoring": None, **_with_parents(path, _MAX_DEPTH)}
    known = [field.name for field in dataclasses.fields(Definition) if field.name != "name"]
    try:
        for key in sorted(settings.keys() - set(known)):
            raise UnknownOptionError.among(key, [*known, "extends"], "a key of a definition")
        return Definition(name=path.stem, **settings)
    except ConfigError as error:
        raise ConfigError(f"In {path.absolute()}, {error}") from None


def _with_parents(path: Path, depth: int) -> dict[str, Any]:
    settings = read_toml(path)
    settings.pop("aliases", None)
    if (name := settings.pop("extends", None)) is None:
        return settings
    parent = path.parent / str(name) if str(name).endswith(".toml") else find_built_in(str(name))
    if parent is None or depth == 0:
        raise ConfigError(f"{path} extends {name!r}, which is not a definition. Use one of {', '.join(built_in())}.")
    return _with_parents(parent, depth - 1) | settings


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_user_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path.absolute()} is not valid TOML ({one_line(error)}). Fix it.") from None
