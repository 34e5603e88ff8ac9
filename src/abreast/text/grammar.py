"""Constrained decoding: masks the tokens that a grammar does not allow, through llguidance."""

import functools
import json
import re
import threading
from array import array
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from abreast.api.structured import StructuredOutputsParams
from abreast.core.errors import RequestError, one_line
from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.text.grammar_trial import trial_fault
from abreast.text.tokenizer import Tokenizer

FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Given the freedom, a small model writes whitespace until its tokens run out."""
_MAX_CACHED = 16
_STACK_BYTES = 128 << 20
"""Many times the stack of the trial compile in a child process. Only the part that is used becomes resident."""
_STACK_LOCK = threading.Lock()


class Thinking(NamedTuple):
    """A model may think freely between these tokens, before the grammar begins."""

    opener: int
    closer: int
    opened: bool
    """The prompt has written the opener."""


class Guide:
    """One reply's state in its grammar. It depends only on the reply's tokens, so it survives preemption."""

    def __init__(self, matcher: Any, first: Array, endings: Collection[int], thinking: Thinking | None) -> None:
        self._matcher, self._first, self._endings, self._thinking = matcher, first, endings, thinking
        self._seen = self._matched = 0
        self._inside = bool(thinking and thinking.opened)

    @property
    def error(self) -> str | None:
        return _short_error(self._matcher.get_error()) if self._matcher.is_error() else None

    def _follow(self, reply: "array[int]") -> None:
        for token in reply[self._seen :]:
            if self._inside:
                self._inside = token != (self._thinking and self._thinking.closer)
            elif self._thinking and self._seen == 0 and token == self._thinking.opener:
                self._inside = True
            else:
                self._matcher.consume_token(token)
                self._matched += 1
            self._seen += 1

    def complete(self, reply: "array[int]") -> bool:
        """Nothing more can follow."""
        self._follow(reply)
        return not self._inside and self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self, reply: "array[int]") -> Array:
        self._follow(reply)
        if self._inside:
            words = np.full_like(self._first, 0xFFFFFFFF)
        else:
            words = _mask_of(self._matcher, len(self._first)) if self._matched else self._first.copy()
        if self._matcher.is_error():
            return np.zeros(len(words), np.int32)
        may_end = not self._inside and self._matcher.is_accepting()
        for token in self._endings:
            _set(words, token, may_end)
        if self._thinking and self._seen == 0:
            _set(words, self._thinking.opener, True)
        return words.view(np.int32)


def _set(words: Array, token: int, allowed: bool) -> None:
    words[token // 32] = int(words[token // 32]) & ~(1 << token % 32) | allowed << token % 32


def _mask_of(matcher: Any, words: int) -> Array:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32)[:words].copy()


class Grammars:
    """Compiles grammars, from any thread. That and the first mask are slow, so they are kept out of the steps."""

    def __init__(self, tokenizer: Tokenizer, sampleable: int, eos: Collection[int]) -> None:
        self._tokenizer, self._sampleable, self._eos = tokenizer, sampleable, eos
        self._vocabulary: Any = None
        self._compile_cached = functools.lru_cache(_MAX_CACHED)(self._compile)
        self._lock = threading.Lock()

    def guides(self, wanted: StructuredOutputsParams, count: int, thinking: Thinking | None) -> list[Guide]:
        matcher, first = self.compile(wanted)
        return [Guide(matcher.deep_copy(), first, self._eos, thinking) for _ in range(count)]

    def compile(self, wanted: StructuredOutputsParams) -> tuple[Any, Array]:
        return self._compile_cached(json.dumps(vars(wanted)))  # as JSON, since a key must be hashable

    def _compile(self, key: str) -> tuple[Any, Array]:
        import llguidance

        wanted = StructuredOutputsParams(**json.loads(key))
        with self._lock:
            self._vocabulary = self._vocabulary or self._read_vocabulary()

        def build() -> tuple[Any, Array]:
            source = _source(wanted)
            if not (wanted.choice or wanted.json_object) and (fault := trial_fault(source)):
                raise ValueError(fault)
            matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0)
            return matcher, _mask_of(matcher, ceil_div(self._sampleable, 32))

        try:
            matcher, first = _run_with_large_stack(build)
            fault = matcher.get_error()
        except Exception as error:  # the converter of GBNF raises whatever it meets
            fault = str(error) or type(error).__name__
        if fault:
            form = next((name for name in ("regex", "choice", "grammar") if getattr(wanted, name)), "JSON schema")
            raise RequestError(f"The {form} cannot be enforced: {_short_error(fault)}. Fix or simplify it.")
        return matcher, first

    def _read_vocabulary(self) -> Any:
        import llguidance

        size = max(self._sampleable, len(self._tokenizer))
        try:
            return llguidance.LLTokenizer(
                self._tokenizer.to_str(), n_vocab=size, eos_token=min(self._eos, default=None)
            )
        except ValueError as error:
            raise RequestError(
                f"Structured output cannot work with this tokenizer ({one_line(error)}). Leave it out."
            ) from None


def _run_with_large_stack(work: Callable[[], tuple[Any, Array]]) -> tuple[Any, Array]:
    """llguidance recurses along chains of rules, and some systems give a thread very little stack."""
    with ThreadPoolExecutor(1, "abreast-grammar") as thread:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()


def _source(wanted: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    if wanted.regex:
        return str(LLMatcher.grammar_from_regex(wanted.regex))
    if wanted.choice:
        options = " | ".join(json.dumps(each, ensure_ascii=False) for each in wanted.choice)
        return str(LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}"))
    if wanted.grammar:
        is_gbnf = re.search(r"^\s*[\w-]+\s*::=", wanted.grammar, re.MULTILINE)
        lark = gbnf_to_lark.gbnf_to_lark(wanted.grammar) if is_gbnf else wanted.grammar
        return str(LLMatcher.grammar_from_lark(lark))
    schema = json.loads(wanted.json) if wanted.json else {"type": "object"}
    spaces = {"whitespace_pattern": wanted.whitespace_pattern} if wanted.whitespace_pattern else FIXED_SPACES
    return json.dumps({"grammars": [{"json_schema": strict(schema, spaces)}]})


def strict(schema: Any, spaces: Any = None) -> Any:
    """With our own settings for llguidance, in place of any in the schema, which could make it lenient."""
    return {**schema, "x-guidance": spaces or FIXED_SPACES} if isinstance(schema, dict) else schema


def _short_error(text: str) -> str:
    """Without the dump of its state that llguidance appends, and its advice on settings that are not the user's."""
    if "NoExtension" in text:
        return "no text satisfies it"
    if "limits." in text:
        return "it is too complex"
    return one_line(re.split(r"<state>|<non-verbose/>|\nStack backtrace", text)[0])
