"""From a chat to what a request needs: its prompt, the grammar of its calls, and the way to read its reply."""

import bisect
import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from abreast.api.sampling_params import SamplingParams
from abreast.api.structured import MAX_CHARACTERS, StructuredOutputsParams
from abreast.core.errors import RequestError, brief
from abreast.text.chat import known
from abreast.text.chat.formats import ReplyFormat
from abreast.text.chat.grammar import Text, reply_grammar
from abreast.text.chat.parser import Start
from abreast.text.chat.request import Chat, is_closed, render
from abreast.text.chat.shape import ReplyShape
from abreast.text.chat.style import Style, Styles
from abreast.text.chat.thinking import Thinking
from abreast.text.grammar import Grammars, Unenforceable
from abreast.text.tokenizer import Tokenizer

_ANY_ARGUMENTS = {"type": "object"}


class Chats:
    def __init__(self, tokenizer: Tokenizer, grammars: Grammars, eos: Collection[int]) -> None:
        self._tokenizer, self._grammars, self._styles = tokenizer, grammars, Styles(tokenizer, eos)

    def style(self, chat: Chat) -> Style:
        source = self._tokenizer.templates.chosen(chat.chat_template, bool(chat.tools) and chat.tool_choice != "none")
        return self._styles.get(source, chat.tool_parser, chat.reasoning_parser)

    def prompt(self, chat: Chat) -> tuple[str, Start]:
        return render(chat, self.style(chat), self._tokenizer.templates)

    def shape(
        self, chat: Chat, prompt: str, start: Start, params: SamplingParams, beams: bool = False
    ) -> tuple[SamplingParams, ReplyShape]:
        """Takes checked ``params``, and gives them with the grammar of the calls, if there is one."""
        style, constraint = self.style(chat), None if chat.forced else params.structured_outputs
        form = self._form(chat, style)
        # No grammar can go with these two, so with them ``strict`` has no effect.
        is_strict = any(it["function"].get("strict") for it in chat.offered) and not (beams or params.min_tokens)
        frame, params = None, copy.copy(params)
        if chat.forced or (is_strict and not constraint):
            params.structured_outputs = self._enforced(chat, style, form, "none" if chat.forced else "free", start)[0]
            params = params.clone()
        elif constraint and (chat.offered or (form.text.opener and start != "mid-text")):
            frame = self._enforced(chat, style, form, "constrained", start, constraint)[1]
        if enforced := bool(params.structured_outputs):
            form = replace(form, calls=form.calls[:1])
        thinking = self._thinking(chat, style, prompt, start, params)
        if constraint and not thinking:  # all that it writes is the grammar's, even if that looks like reasoning
            form, start = replace(form, reasoning=None), "reply"
        if beams and params.thinking_token_budget is not None:
            raise RequestError("thinking_token_budget does not work with a beam search. Leave it out.")
        return params, ReplyShape(
            form,
            start,
            style.silent_with_tools if chat.offered else style.silent,
            {it["function"]["name"]: it["function"].get("parameters") for it in chat.offered},
            enforced=enforced,
            forced=bool(chat.forced),
            parallel=chat.parallel_tool_calls,
            short_ids=style.traits.ids == "nine",
            frame=frame,
            thinking=thinking,
            as_think_block=not (chat.in_parts or chat.offered or form.is_plain) and params.skip_special_tokens,
        )

    def _form(self, chat: Chat, style: Style) -> ReplyFormat:
        if not chat.offered:
            return replace(style.form, calls=())
        if not (style.form.calls or chat.forced or not chat.in_parts):
            raise RequestError(
                "tool_choice cannot be auto, since this model writes tool calls in a form that cannot be read. Use "
                "required or a name, or start the server with a --tool-call-parser or another --chat-template."
            )
        return replace(style.form, calls=style.form.calls or (known.HERMES,))

    def _enforced(
        self,
        chat: Chat,
        style: Style,
        form: ReplyFormat,
        text: Text,
        start: Start,
        constraint: StructuredOutputsParams | None = None,
    ) -> tuple[StructuredOutputsParams, str]:
        """The grammar, compiled; with a ``constraint`` it is the frame round that."""
        special = self._grammars.special_tokens(style.tokens)
        several = chat.parallel_tool_calls and not (
            isinstance(chat.tool_choice, Mapping) and "function" in chat.tool_choice
        )
        form = replace(form, text=form.text._replace(opener="")) if start == "mid-text" else form
        tools = [
            (it["name"], it.get("parameters") if chat.forced or it.get("strict") else _ANY_ARGUMENTS)
            for it in (tool["function"] for tool in chat.forced or chat.offered)
        ]

        def compiled(count: int) -> tuple[StructuredOutputsParams, str]:
            grammar = reply_grammar(form, special, tools[:count], text, several)
            if len(grammar) > MAX_CHARACTERS:
                raise Unenforceable("It", f"with it the grammar of the tools has over {MAX_CHARACTERS} characters")
            wanted = constraint or StructuredOutputsParams(grammar=grammar)
            self._grammars.compile(wanted, grammar if constraint else None)
            return wanted, grammar

        def fault(count: int) -> str | None:
            try:
                compiled(count)
            except Unenforceable as error:
                return error.reason
            return None

        try:
            return compiled(len(tools))
        except Unenforceable as error:
            if not tools:
                raise
            index = bisect.bisect_left(range(1, len(tools)), True, key=lambda count: fault(count) is not None)
            reason = re.sub(r"^at \d+\(\d+\): | \d+ \| .*", "", fault(index + 1) or error.reason)  # our grammar's lines
            raise _blaming(chat, tools[index][0], reason) from None

    def _thinking(self, chat: Chat, style: Style, prompt: str, start: Start, params: SamplingParams) -> Thinking | None:
        """A model may reason before a grammar applies, unless its caller wants nothing but the grammar's text."""
        markers, budget, opened = style.form.reasoning, params.thinking_token_budget, "reasoning" in start
        if budget is None and chat.reasoning_effort == "none" and (style.reasons or opened):
            budget = 0
        if markers is None or start == "mid-text" or is_closed(prompt, style):
            return None
        if params.structured_outputs and budget is None:
            if not ((style.reasons or opened) and (chat.in_parts or chat.offered)):
                return None
        elif not params.structured_outputs and (budget is None or budget >= (params.max_tokens or budget + 1)):
            return None
        opener, closer, resume = map(self._continuing, (*markers, style.form.resume))
        spelled = markers.opener.encode(), markers.closer.encode()
        return Thinking(*spelled, opener, closer, resume, self._tokenizer.pieces.__getitem__, opened, budget)

    def _continuing(self, text: str) -> list[int]:
        """Its tokens in the middle of a text, where SentencePiece puts no space in front."""
        tokenizer = self._tokenizer
        for lead in ("", "\n", "0"):
            tokens = tokenizer.encode(lead + text, False)[len(tokenizer.encode(lead, False)) :]
            if b"".join(map(tokenizer.pieces.__getitem__, tokens)) == text.encode():
                return tokens
        return tokenizer.encode(text, False)


def _blaming(chat: Chat, name: Any, reason: str) -> RequestError:
    index = [tool["function"]["name"] for tool in chat.offered].index(name)
    way_out = "set tool_choice to auto and leave out strict" if chat.forced else "leave out its strict"
    return RequestError(
        f"tools[{index}], {brief(name)}, has a schema that cannot be enforced: {reason}. Simplify it, or {way_out}."
    )
