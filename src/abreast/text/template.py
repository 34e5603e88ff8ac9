"""Chat templates, rendered in Jinja's sandbox with the helpers that transformers gives them."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from abreast.core.errors import AbreastError, CheckpointError, ConfigError, RequestError, brief, one_line
from abreast.system.files import read_json, read_text
from abreast.system.reservations import NoRoom, account
from abreast.text.messages import normalise

_FIX = "Pass a Jinja template, or its file, as chat_template (--chat-template)."
_JSON_PART_BYTES = 64
_END_MARK = "\ue000END\ue000"


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Rejected(Exception):
    """A template that works has rejected a conversation."""


def _refuse(message: str) -> NoReturn:
    raise _Rejected(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Indentation can make deeply nested values hundreds of times longer."""
    value = list(value) if isinstance(value, Iterator) else value  # from a filter such as map
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    if encoder.indent is not None and account().limit:
        account().reserve(sum(_JSON_PART_BYTES + 4 * len(part) for part in encoder.iterencode(value)))
    return encoder.encode(value)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment.from_string(source)


def _rendered(source: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(source).render(variables)
    except TypeError:
        if variables["tools"] is not None:
            raise
        return _compile(source).render(variables | {"tools": []})  # it was written only for chats with tools


def _source(template: Any, error: type[AbreastError]) -> str:
    """A template as the user gave it: its text, or its file."""
    name = os.fspath(template) if isinstance(template, os.PathLike) else template
    if isinstance(name, str) and ("{{" in name or "{%" in name):
        return name
    if not isinstance(name, str) or not os.path.isfile(name):
        raise error(f"The chat template {brief(name)} is neither a file nor Jinja text. {_FIX}")
    return read_text(Path(name))


def _stored(folder: Path, in_settings: Any) -> dict[str, str]:
    files = {path.stem: read_text(path) for path in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        return files | {"default": read_text(folder / "chat_template.jinja")}
    stored = in_settings
    for name in ("chat_template.json", "processor_config.json"):  # where a model with a vision tower may have it
        stored = stored or read_json(folder / name, optional=True).get("chat_template")
    if isinstance(stored, list):
        stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    return {name: source for name, source in named.items() if isinstance(source, str)} | files


class ChatTemplates:
    """The user's template if there is one, else the checkpoint's. It is tried once, so that a fault shows at start."""

    def __init__(self, folder: Path, in_settings: Any, chosen: str | None, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self._named: dict[str, str] = {}
        self.fault: str | None = None
        """Why chat cannot work without another template."""
        try:
            self._named = {"default": _source(chosen, ConfigError)} if chosen else _stored(folder, in_settings)
            if self.default is None:
                raise CheckpointError("The model has no chat template.")
            self.render([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
        except (CheckpointError, RequestError) as error:
            if isinstance(error.__cause__, _Rejected):
                return
            if chosen:
                raise ConfigError(f"chat_template cannot be used. {error} Fix it, or leave it out.") from None
            self.fault = f"{error} {_FIX}"

    @property
    def default(self) -> str | None:
        return self._named.get("default")

    def source(self, with_tools: bool) -> str:
        """Empty if there is none."""
        return self._named.get("tool_use" if with_tools else "default", self.default or "")

    def replace(self, template: Any) -> None:
        self._named, self.fault = {"default": _source(template, RequestError)}, None

    def chosen(self, chat_template: Any, with_tools: bool) -> str:
        """``chat_template`` may be the name of one of the model's, a template's text, or its file."""
        if chat_template is not None:
            return self._named.get(str(chat_template)) or _source(chat_template, RequestError)
        if self.fault:
            raise RequestError(self.fault)
        return self.source(with_tools)

    def render(self, conversation: Any, *, chat_template: Any = None, **options: Any) -> str:
        source = self.chosen(chat_template, bool(options.get("tools")))
        return self.render_source(source, normalise(conversation, source), **options)

    def render_source(
        self,
        source: str,
        messages: list[dict[str, Any]],
        /,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tools: Any = None,
        **variables: Any,
    ) -> str:
        """For messages that are already in the template's form."""
        if continue_final_message:
            if add_generation_prompt:
                raise RequestError("continue_final_message needs add_generation_prompt=False.")
            messages = [*messages[:-1], _with_end_mark(messages[-1])]
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": tools}
        try:
            text = _rendered(source, {**self._special_tokens, "documents": None, **variables, **given})
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(f"The chat template has an error on line {error.lineno}: {one_line(error)}.") from None
        except _Rejected as error:
            raise RequestError(f"The chat template refuses these messages: {one_line(error)}.") from error
        except NoRoom:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"The chat template failed: {one_line(error)}.") from None
        if continue_final_message and _END_MARK not in text:
            raise RequestError("The chat template leaves out the final message, so it cannot be continued.")
        return text.rpartition(_END_MARK)[0] if continue_final_message else text


def _with_end_mark(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"] or ""
    if isinstance(content, str):
        return message | {"content": content + _END_MARK}
    return message | {"content": [*content[:-1], content[-1] | {"text": content[-1]["text"] + _END_MARK}]}
