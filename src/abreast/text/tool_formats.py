"""How a model is told of tools, and how it is made to call one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from abreast.text.grammar_source import strict
from abreast.text.tokenizer import Tokenizer


class ToolFormat(NamedTuple):
    """A call is a JSON object with a ``name``, and its arguments under ``key``."""

    opener: str
    closer: str
    key: str
    between: str


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n")
LLAMA3 = ToolFormat("", "", "parameters", "; ")
FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3}


def shows_tools(template: str) -> bool:
    return "tools" in template


def format_of(template: str) -> ToolFormat | None:
    """None for a template that asks for calls in some other form."""
    if not shows_tools(template) or (HERMES.opener in template and "<function=" not in template):
        return HERMES
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None


def with_tools_as_text(messages: Sequence[Any], tools: Sequence[Any], form: ToolFormat) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: they, their calls and their results, as ordinary text."""
    result = [_as_text(message, form) for message in messages]
    if not tools:
        return result
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _wrapped(f'{{"name": NAME, "{form.key}": JSON_OBJECT}}', form)
    text = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    if result and result[0]["role"] == "system":
        return [result[0] | {"content": f"{result[0]['content']}\n\n{text}"}, *result[1:]]
    return [{"role": "system", "content": text}, *result]


def _as_text(message: Mapping[str, Any], form: ToolFormat) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [
        json.dumps({"name": it["name"], form.key: it.get("arguments", {})}, ensure_ascii=False) for it in functions
    ]
    parts = message["content"], form.between.join(_wrapped(call, form) for call in calls)
    return {**message, "tool_calls": [], "content": "\n".join(filter(None, parts))}


def _wrapped(call: str, form: ToolFormat) -> str:
    return f"{form.opener}\n{call}\n{form.closer}" if form.opener else call


def call_grammar(functions: Sequence[Mapping[str, Any]], form: ToolFormat, several: bool, tokenizer: Tokenizer) -> str:
    """In Lark's syntax: one call, or several, in the model's own form. Each schema keeps its own references."""

    def marker(text: str) -> str:
        ids = tokenizer.encode(text, False)
        return f"<[{ids[0]}]>" if len(ids) == 1 else json.dumps(text)

    rules = []
    for index, function in enumerate(functions):
        head = json.dumps(f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{form.key}": ')
        schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
        rules.append(f'f{index}: {head} a{index} "}}"\na{index}: %json {json.dumps(strict(schema))}')
    body = f"({' | '.join(f'f{index}' for index in range(len(functions)))})"
    call = f'{marker(form.opener)} "\\n" {body} "\\n" {marker(form.closer)}' if form.opener else body
    start = f"call ({json.dumps(form.between)} call)*" if several else "call"
    return "\n".join([f"start: {start}", f"call: {call}", *rules])
