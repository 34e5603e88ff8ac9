"""Constrained decoding: compiles grammars with llguidance, each only once, and gives every reply a guide."""

import functools
import json
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from abreast.api.structured import StructuredOutputsParams
from abreast.core.errors import RequestError, one_line
from abreast.core.sizes import MIB, ceil_div
from abreast.core.step import Array
from abreast.system.reservations import account
from abreast.text.chat.thinking import Thinking
from abreast.text.grammar_source import matcher_of, source_of
from abreast.text.grammar_trial import Trial, try_grammar
from abreast.text.guide import Compiled, Guide, mask_of, short_error
from abreast.text.tokenizer import Tokenizer

_MAX_CACHED, _MAX_CACHED_BYTES = 16, 64 * MIB
_PLAIN_CHARACTERS = 2048
"""A choice that is shorter than this needs no trial."""
_FUEL = 4
"""A token of several bytes takes more of the lexer's work than the single bytes of the trial."""
_MARGIN = MIB
"""What the model's vocabulary adds to the sizes that the trial measured."""
_GUIDE_BYTES = 64 << 10
_GROWING_TOKENS = 256
"""A guide's growth is reserved for this many tokens. Most grammars have stopped growing by then."""
_GROWN_SECONDS = 1
_STACK_BYTES = 128 << 20
"""Many times the stack of the trial compile in a child process. Only the part that is used becomes resident."""
_STACK_LOCK = threading.Lock()
_VOCABULARIES: "weakref.WeakKeyDictionary[Tokenizer, Any]" = weakref.WeakKeyDictionary()
_VOCABULARY_LOCK = threading.Lock()


class Unenforceable(RequestError):
    def __init__(self, what: str, reason: str) -> None:
        super().__init__(f"{what} cannot be enforced: {reason}. Fix or simplify it.")
        self.reason = reason


class _Entry:
    """A grammar, from the first request for it. Requests that come meanwhile wait for the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.trial: Trial | None = None
        self.compiled: Compiled | None = None
        self.fault: str | None = None


class Grammars:
    """For any thread. Compiling and the first mask are slow, so they are kept out of the steps."""

    def __init__(self, tokenizer: Tokenizer, sampleable: int, eos: Collection[int]) -> None:
        self._tokenizer, self._sampleable, self._eos = tokenizer, sampleable, eos
        self._entries: weakref.WeakValueDictionary[str, _Entry] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[_Entry, int] = OrderedDict()
        """Keeps entries that no request holds, with their sizes."""
        self._guides: weakref.WeakSet[Guide] = weakref.WeakSet()
        self._lock = threading.Lock()

    def guides(
        self, wanted: StructuredOutputsParams, count: int, tokens: int, thinking: Thinking | None, frame: str | None
    ) -> list[Guide]:
        """For ``count`` replies of up to ``tokens`` tokens."""
        compiled = self.compile(wanted, frame)
        growth = compiled.trial.growth * min(tokens, _GROWING_TOKENS) * (1 + count // 16)  # mostly the shared lexer's
        account().reserve(count * (_GUIDE_BYTES + compiled.first.nbytes + compiled.trial.copy) + growth)
        return [Guide(compiled, self._eos, thinking, self._guides) for _ in range(count)]

    def special_tokens(self, tokens: Mapping[str, int]) -> dict[str, int]:
        """Those of them that a grammar has to name by their ids."""
        vocabulary = read_vocabulary(self._tokenizer, self._sampleable, self._eos)
        return {text: token for text, token in tokens.items() if vocabulary.is_special_token(token)}

    def compile(self, wanted: StructuredOutputsParams, frame: str | None = None) -> Compiled:
        """The result is kept at least for as long as ``wanted`` lives. ``frame`` is as in ``source_of``."""
        key = json.dumps(vars(wanted) | ({"frame": frame} if frame else {}))
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
        if not (entry.compiled or entry.fault):
            with account().holding(entry.lock):
                if not (entry.compiled or entry.fault):
                    self._fill(entry, key, wanted)
        if entry.compiled is None:
            form = next((name for name in ("regex", "choice", "grammar") if getattr(wanted, name)), "JSON schema")
            raise Unenforceable(f"The {form}", entry.fault or "")
        weakref.finalize(wanted, lambda held: None, entry)
        self._remember(entry, entry.compiled.trial.kept)
        return entry.compiled

    def _fill(self, entry: _Entry, key: str, wanted: StructuredOutputsParams) -> None:
        """If there is no room for it, the entry stays empty, and the next request that waits goes on from there."""
        vocabulary = read_vocabulary(self._tokenizer, self._sampleable, self._eos)
        fields = json.loads(key) if len(key) < _PLAIN_CHARACTERS else {}
        is_plain = (wanted.choice or wanted.json_object) and not wanted.whitespace_pattern
        try:
            if is_plain and fields and "frame" not in fields:
                entry.trial = Trial(source_of(fields))
            trial = entry.trial = entry.trial or try_grammar(key)
        except ValueError as error:
            entry.fault = short_error(str(error))
            return

        words = ceil_div(self._sampleable, 32)

        def build() -> tuple[Any, Array]:
            matcher = matcher_of(trial.source, vocabulary, _FUEL)
            return matcher, mask_of(matcher, words)

        kept = trial.kept + len(key) + len(trial.source) + _MARGIN
        account().reserve(kept + (transient := max(0, trial.peak - trial.kept) + _MARGIN))
        compiled = Compiled(functools.partial(_run_with_large_stack, build), trial)
        account().release(transient)
        account().share(kept, compiled, self._forget)
        if compiled.matcher.is_error():
            entry.fault = short_error(compiled.matcher.get_error())
        else:
            entry.compiled = compiled

    def _remember(self, entry: _Entry, size: int) -> None:
        with self._lock:
            self._recent[entry] = size
            self._recent.move_to_end(entry)
            while len(self._recent) > 1 and (
                len(self._recent) > _MAX_CACHED or sum(self._recent.values()) > _MAX_CACHED_BYTES
            ):
                self._recent.popitem(last=False)

    def _forget(self) -> None:
        """A grammar that may have grown is not given to new requests either, so that it ends with its present ones."""
        with self._lock:
            self._recent.clear()
            for key, entry in list(self._entries.items()):
                if entry.compiled and entry.compiled.seconds > _GROWN_SECONDS:
                    del self._entries[key]


def read_vocabulary(tokenizer: Tokenizer, sampleable: int, eos: Collection[int]) -> Any:
    """llguidance's form of it, which is made once. That holds the GIL, and takes tens of MiB."""
    import llguidance

    with _VOCABULARY_LOCK:
        if tokenizer not in _VOCABULARIES:
            size, ending = max(sampleable, len(tokenizer)), min(eos, default=None)
            try:
                _VOCABULARIES[tokenizer] = llguidance.LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=ending)
            except ValueError as error:
                raise RequestError(
                    f"Structured output cannot work with this tokenizer ({one_line(error)}). Leave it out."
                ) from None
        return _VOCABULARIES[tokenizer]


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
