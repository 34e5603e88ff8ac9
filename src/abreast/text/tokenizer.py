"""The encoder, which alone decides on BOS. It offers the part of transformers' tokenizer that programs use."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from abreast.api.prompts import Message
from abreast.core.errors import CheckpointError, RequestError, brief, one_line
from abreast.system.files import read_json, read_text
from abreast.system.reservations import account
from abreast.text.encoding import SHAPE_OPTIONS, Encoding, arrange
from abreast.text.pieces import Pieces
from abreast.text.template import ChatTemplates

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_SAMPLE_CHARACTERS = 8192
_BATCH_BYTES = 4 << 20
"""The working memory at which a batch is full: some 12,000 bytes of text."""
_CUT_SLACK = 32
"""An upper bound on the tokens that cutting a text in two can add."""
_BYTES_PER_BYTE, _BYTES_PER_TOKEN, _BYTES_PER_BYTE_OF_ONE_WORD = 64, 288, 112
"""What the tokenizers library takes while it encodes, as measured on digits, prose and a long run of spaces."""
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")


class SpecialTokens(NamedTuple):
    """Those that a tokenizer puts around a text, or around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int = 0
    """The token type from the second text on."""

    @property
    def total(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Tokenizer:
    def __init__(
        self, folder: Path, chat_template: str | None = None, file: Path | tuple[Any, dict[str, Any]] | None = None
    ) -> None:
        """``file`` stands in for the folder's tokenizer.json. It may have been built already, with its settings."""
        self.name_or_path = str(folder)
        self._core, settings = file if isinstance(file, tuple) else _read_files(folder, file)
        self.special_tokens_map = {role: token for role in _ROLES if (token := _content(settings.get(role)))}
        self._add_listed_tokens(settings.get("added_tokens_decoder"))
        if "eos_token" not in settings and self._core.token_to_id("<|endoftext|>") is not None:  # GPT-2's defaults
            self.special_tokens_map = dict.fromkeys(_ROLES[:3], "<|endoftext|>") | self.special_tokens_map
        self.bos_token, self.eos_token, self.unk_token, self.pad_token = map(self.special_tokens_map.get, _ROLES)
        ids = (self.token_id(self.special_tokens_map.get(role)) for role in _ROLES)
        self.bos_token_id, self.eos_token_id, self.unk_token_id, self.pad_token_id = ids
        ends = settings.get("end_tokens") if file else None
        self.end_ids = {self.eos_token_id, *map(self.token_id, ends or ())}
        """With the tokens that begin the next turn, in a chat format that has none to end a reply."""

        added = self._core.get_added_tokens_decoder()
        self.vocab_size: int = self._core.get_vocab_size(with_added_tokens=False)
        self._size: int = max(self.vocab_size, max(added, default=0) + 1)
        self.all_special_ids: list[int] = sorted(index for index, token in added.items() if token.special)
        self.all_special_tokens: list[str] = [added[index].content for index in self.all_special_ids]
        limit = settings.get("model_max_length")
        self.model_max_length: int = limit if isinstance(limit, int) else int(1e30)
        self.padding_side = "left" if settings.get("padding_side") == "left" else "right"
        self.truncation_side = "left" if settings.get("truncation_side") == "left" else "right"
        self._adds_bos = settings.get("add_bos_token") is True
        self._adds_eos = settings.get("add_eos_token") is True
        self.pieces = Pieces(self._core, added)
        self.templates = ChatTemplates(folder, settings.get("chat_template"), chat_template, self.special_tokens_map)

    def token_id(self, token: str | None) -> int | None:
        """None for one that it lacks, and never the unknown token's."""
        return None if token is None else self._core.token_to_id(token)

    def _add_listed_tokens(self, listed: Any) -> None:
        """Some checkpoints list their newest tokens in tokenizer_config.json alone."""
        for entry in listed.values() if isinstance(listed, dict) else ():
            if (content := _content(entry)) and self.token_id(content) is None and isinstance(entry, dict):
                keys = ("lstrip", "rstrip", "single_word", "normalized", "special")
                self._core.add_tokens([tokenizers.AddedToken(content, **{key: bool(entry.get(key)) for key in keys})])
        added = {token.content for token in self._core.get_added_tokens_decoder().values()}
        named = [token for token in self.special_tokens_map.values() if self.token_id(token) is not None]
        self._core.add_special_tokens([token for token in named if token not in added])

    def __len__(self) -> int:
        return self._size

    @property
    def chat_template(self) -> str | None:
        return self.templates.default

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self.templates.replace(template)

    def encode(self, text: str, add_special_tokens: bool = True, **shape: Any) -> list[int]:
        """A text that already begins with BOS gets no second one."""
        if not isinstance(text, str):
            raise RequestError(f"Only a string can be encoded, not {brief(text)}.")
        with account().borrowed(self._working_bytes(text, _utf8_size(text))):
            if len(text) > _SAMPLE_CHARACTERS:  # only the call for batches lets other threads run meanwhile
                ids: list[int] = self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            else:
                ids = self._core.encode(text, add_special_tokens=add_special_tokens).ids
        bos = self.bos_token_id
        if add_special_tokens and bos is not None:
            adds = self._core.encode("").ids[:1] == [bos]
            if adds and ids[:2] == [bos, bos]:
                del ids[0]
            elif self._adds_bos and ids[:1] != [bos]:
                ids.insert(0, bos)
        return arrange([ids], True, self, **shape).input_ids if shape else ids

    def encode_each(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Without special tokens. A few at a time go to the library, which spreads them over the cores."""
        batch, size = list[str](), 0
        for text in texts:
            batch.append(text)
            if (size := size + self._working_bytes(text, _utf8_size(text) + 1)) > _BATCH_BYTES:
                yield from self._encode_batch(batch, size)
                batch, size = [], 0
        yield from self._encode_batch(batch, size)

    def _encode_batch(self, texts: list[str], size: int) -> list[list[int]]:
        with account().borrowed(size):
            return [each.ids for each in self._core.encode_batch_fast(texts, add_special_tokens=False)]

    def special_tokens(self, pair: bool) -> SpecialTokens:
        probe = self._core.encode("a", "b" if pair else None)
        ids, own = probe.ids, [place for place, added in enumerate(probe.special_tokens_mask) if not added]
        first_end = own[0] + len(self._core.encode("a", add_special_tokens=False)) if own else len(ids)
        second = next((place for place in own if place >= first_end), first_end)
        before, after = ids[: min(own, default=0)], ids[max(own, default=-1) + 1 :]
        if self._adds_bos and not before and self.bos_token_id is not None:
            before = [self.bos_token_id]
        if self._adds_eos and not after and self.eos_token_id is not None:
            after = [self.eos_token_id]
        return SpecialTokens(before, ids[first_end:second], after, probe.type_ids[-1] if pair and ids else 0)

    def lower_case(self) -> None:
        """From now on, before any other normalizing."""
        steps = [tokenizers.normalizers.Lowercase(), self._core.normalizer]
        self._core.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])

    def _working_bytes(self, text: str, size: int) -> int:
        """There may be a token for each of ``size`` bytes. If that would take much of the budget, they are counted."""
        limit, tokens = account().limit, size
        if limit and len(text) > _SAMPLE_CHARACTERS and size * _BYTES_PER_BYTE < limit < 4 * size * _BYTES_PER_TOKEN:
            starts = range(0, len(text), _SAMPLE_CHARACTERS)
            tokens = sum(len(self.encode(text[start : start + _SAMPLE_CHARACTERS], False)) for start in starts)
        return max(size * _BYTES_PER_BYTE + tokens * _BYTES_PER_TOKEN, size * _BYTES_PER_BYTE_OF_ONE_WORD)

    def limit_cache(self, words: int) -> None:
        """The library keeps the tokens of 10,000 words for each thread, which can come to 80 MiB."""
        if hasattr(self._core.model, "_resize_cache"):
            self._core.model._resize_cache(words)

    def starts(self, text: str, add_special_tokens: bool) -> list[int]:
        """The character at which each token begins. Some tokenizers leave a token's space out of its span."""
        places, reached = [0], 0
        with account().borrowed(2 * self._working_bytes(text, len(text.encode()))):
            offsets = self._core.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        for start, stop in offsets:
            places.append(max(places[-1], min(start, reached)) if stop else reached)
            reached = max(reached, stop)
        return places[1:]

    def tail(self, text: str, tokens: int) -> str:
        """The text, or a suffix of it with more than ``tokens`` tokens. A huge text is never tokenized whole."""
        if len(text) > max(tokens, _SAMPLE_CHARACTERS):
            for start in range(len(text) - _SAMPLE_CHARACTERS, 0, -_SAMPLE_CHARACTERS):
                tokens -= len(self.encode(text[start : start + _SAMPLE_CHARACTERS], False)) - _CUT_SLACK
                if tokens < 0:
                    return text[start:]
        return text

    def head(self, text: str, tokens: int) -> str:
        """As ``tail``, but a prefix."""
        if len(text) > max(tokens, _SAMPLE_CHARACTERS):
            for stop in range(_SAMPLE_CHARACTERS, len(text), _SAMPLE_CHARACTERS):
                tokens -= len(self.encode(text[stop - _SAMPLE_CHARACTERS : stop], False)) - _CUT_SLACK
                if tokens < 0:
                    return text[:stop]
        _utf8_size(text)
        return text

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True, **shape: Any) -> Encoding:
        rows = [self.encode(each, add_special_tokens) for each in ([text] if isinstance(text, str) else text)]
        return arrange(rows, isinstance(text, str), self, **shape)

    def decode(
        self,
        token_ids: int | Iterable[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        ids = [int(token) for token in token_ids] if isinstance(token_ids, Iterable) else [int(token_ids)]
        text = str(self._core.decode(ids, skip_special_tokens=skip_special_tokens))
        return _LOOSE_SPACE.sub("", text.replace(" ' ", "'")) if clean_up_tokenization_spaces else text

    def batch_decode(self, sequences: Iterable[Iterable[int]], *arguments: Any, **options: Any) -> list[str]:
        return [self.decode(ids, *arguments, **options) for ids in sequences]

    def tokenize(self, text: str) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, False)))

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        return [*map(self.convert_ids_to_tokens, ids)] if isinstance(ids, Iterable) else self._core.id_to_token(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [*map(self.convert_tokens_to_ids, tokens)]
        return self.unk_token_id if self.token_id(tokens) is None else self.token_id(tokens)

    def to_str(self) -> str:
        """Its tokenizer.json."""
        return str(self._core.to_str())

    def get_vocab(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        tokenize: bool = True,
        return_dict: bool = False,
        **options: Any,
    ) -> Any:
        """Text, or ids with nothing added to what the template wrote. Other keywords are the template's."""
        shape = {name: options.pop(name) for name in SHAPE_OPTIONS if name in options}
        several = isinstance(conversation, list | tuple) and conversation and isinstance(conversation[0], list | tuple)
        texts = [self.templates.render(one, **options) for one in (conversation if several else [conversation])]
        if not tokenize:
            return texts if several else texts[0]
        encoding = self(texts if several else texts[0], False, **shape)
        return encoding if return_dict else encoding.input_ids


def _utf8_size(text: str) -> int:
    """In UTF-8. It refuses a text that cannot be tokenized."""
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds half a character ({text[error.start]!r} at index {error.start}). "
            "It was probably read with the wrong encoding; decode it properly."
        ) from None


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, Mapping) else token
    return content if isinstance(content, str) and content else None


def _read_files(folder: Path, file: Path | None) -> tuple[Any, dict[str, Any]]:
    """Settings beside ``file`` win over the folder's."""
    core = _read_core(file or folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    return core, settings | (read_json(file.with_name("tokenizer_config.json"), optional=True) if file else {})


def _read_core(path: Path) -> Any:
    if not path.exists() and not path.is_symlink():
        raise CheckpointError(
            f"{path} is missing. Download it, name another "
            "model's with the tokenizer option, or pass skip_tokenizer_init=True and work with token ids."
        )
    text = read_text(path)
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"{path} is not a tokenizer that can be read ({one_line(error)}). Download it again, or upgrade the "
            "tokenizers package."
        ) from None
    core.no_truncation()
    core.no_padding()
    return core
