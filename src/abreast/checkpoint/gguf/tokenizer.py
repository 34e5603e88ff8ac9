"""Builds a tokenizer from the vocabulary in a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from abreast.checkpoint.gguf.header import AGAIN, Strings
from abreast.checkpoint.gguf.pre_tokenizers import OF_OLD_FILES, PRE_TOKENIZERS
from abreast.core.errors import CheckpointError, brief, one_line

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MOST_ENDS = 64
_LONGEST_PIECE = 256
"""No longer one is made by merging. Finding a piece's merges takes time in the square of its length."""
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOS]", "[EOT]", "[e~["),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
"""A file names three ends at the most, where generation_config.json may list more. So these are known by name."""
_BEGINNINGS = {"<|im_start|>", "<start_of_turn>"}
_ELSEWHERE = "Name the model that it was made from as the tokenizer (--tokenizer owner/name)."


def end_ids(metadata: Mapping[str, Any]) -> list[int]:
    ids = [metadata.get(f"{_PREFIX}{role}_token_id") for role in ("eos", "eot", "eom")]
    if isinstance(listed := metadata.get(f"{_PREFIX}eos_token_ids"), np.ndarray):  # Ollama's
        ids += listed[:_MOST_ENDS].tolist()
    return [index for index in ids if type(index) is int]


def build_tokenizer(path: Path, metadata: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """With the settings that its tokenizer_config.json would have."""
    vocabulary = _Vocabulary(path, metadata)
    try:
        return vocabulary.tokenizer(), vocabulary.settings()
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"The vocabulary in {path} is damaged ({one_line(error)}). {AGAIN}") from None


class _Vocabulary:
    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self._path, self._metadata = path, metadata
        self._model, self._pre = self._get("model", str, "none"), self._get("pre", str, "default")
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise CheckpointError(
                f"{path} has a tokenizer of the kind {brief(self._model)}, which is not read. {_ELSEWHERE}"
            )
        tokens = self._get("tokens", Strings).decode()
        types = self._by_token("token_type", len(tokens), _NORMAL)
        # The converter pads the vocabulary to the rows of the embedding.
        count = int(np.flatnonzero(types != _UNUSED).max(initial=-1)) + 1
        self._scores = self._by_token("scores", len(tokens), 0)
        self._tokens, self._types = tokens[:count], types[:count]
        if self._pre == "chatglm-spm":  # or they would be found in words such as "people"
            for index in np.flatnonzero(self._types == _CONTROL):
                self._tokens[index] = {"sop": "<sop>", "eop": "<eop>"}.get(tokens[index], tokens[index])
        self._ids = dict(zip(self._tokens, range(count), strict=True))
        if len(self._ids) < count or "" in self._ids:
            own = (token if token and self._ids[token] == at else f"[PAD{at}]" for at, token in enumerate(self._tokens))
            self._tokens = list(own)
            self._ids = dict(zip(self._tokens, range(count), strict=True))
        added = np.flatnonzero(np.isin(self._types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
        self._added = {self._tokens[index]: self._types[index] != _USER_DEFINED for index in added}
        """Whether each is special."""
        self._ends = self._ids.keys() & _ENDS
        # Some converters took the tokens around a turn for plain text.
        self._added = dict.fromkeys(sorted(self._ends | (self._ids.keys() & _BEGINNINGS)), True) | self._added
        if "<|return|>" in self._ends:  # in gpt-oss, this one ends a message within the reply
            self._ends.discard("<|end|>")
        if "glm" in self._pre:
            self._ends |= self._added.keys() & {"<|user|>", "<|observation|>"}

    def _get(self, key: str, kind: type, default: Any = None) -> Any:
        if not isinstance(value := self._metadata.get(_PREFIX + key, default), kind):
            problem = f"lacks {_PREFIX}{key}" if value is None else f"has {brief(value)} as {_PREFIX}{key}"
            raise CheckpointError(f"{self._path} {problem}. {_ELSEWHERE}")
        return value

    def _by_token(self, key: str, count: int, default: int) -> Any:
        if len(values := self._get(key, np.ndarray, np.full(count, default))) < count:
            raise CheckpointError(f"{self._path} has {count} tokens, but {len(values)} in {_PREFIX}{key}. {AGAIN}")
        return values[:count]

    def _token(self, role: str) -> str | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role, -1) if self._model == "llama" else -1
        index = self._get(f"{role}_token_id", int, usual)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def tokenizer(self) -> Tokenizer:
        core, adds_bos = self._byte_level() if self._model == "gpt2" else self._sentencepiece()
        # Phi-3's special tokens swallow the space after them, which no key says.
        strips = any(name in str(self._metadata.get("general.name")).lower() for name in ("phi-3", "phi3", "phi 3"))
        kept = ("<unk>", "<s>", "<|endoftext|>")
        core.add_tokens([
            AddedToken(it, special=bool(special), normalized=False, rstrip=strips and it not in kept)
            for it, special in self._added.items()
        ])  # fmt: skip
        # The first files of Gemma 4 say that it takes no BOS, which is wrong.
        first = self._token("bos") if self._get("add_bos_token", bool, adds_bos) or self._model == "gemma4" else None
        last = self._token("eos") if self._get("add_eos_token", bool, False) else None
        around = {name: token for name, token in (("first", first), ("last", last)) if token}
        core.post_processor = processors.TemplateProcessing(
            single=[name for name in ("first", "$A", "last") if name in around or name == "$A"],
            special_tokens=[{"id": name, "ids": [self._ids[it]], "tokens": [it]} for name, it in around.items()],
        )
        return core

    def _listed_merges(self) -> list[Any]:
        return [tuple(pair.split(" ", 1)) for pair in self._get("merges", Strings, Strings(b"", 0)).decode()]

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        name = (
            OF_OLD_FILES.get(str(self._metadata.get("general.architecture"))) if self._pre == "default" else self._pre
        )
        if (kind := PRE_TOKENIZERS.get(name or "")) is None:
            problem = f"names the unknown pre-tokenizer {brief(name)}" if name else "does not name its pre-tokenizer"
            raise CheckpointError(
                f"{self._path} {problem}, so its texts would be cut into the wrong tokens. {_ELSEWHERE}"
            )
        core = Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=kind.whole_words))
        if self._get("normalizer.nfc", bool, kind.composes):
            core.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
        return core, kind.adds_bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        """As in llama.cpp, each run of text between special tokens may get a space before it."""
        merges = self._listed_merges() if self._model == "gemma4" else self._merges_by_score()
        core = Tokenizer(models.BPE(self._ids, merges, unk_token=self._token("unknown"), byte_fallback=True))
        spaced = self._get("add_space_prefix", bool, self._model == "llama")
        first = [normalizers.Prepend(" ")] if spaced else []
        core.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "\u2581")])
        back = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*back, decoders.Strip(" ", 1, 0)] if spaced else back)
        return core, True

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours whose result scores best. Of equals, a run grows from its left end."""
        lengths = np.fromiter(map(len, self._tokens), np.int64, len(self._tokens))
        order = np.lexsort((-lengths, -self._scores[: len(lengths)].astype(np.float64)))
        made = order[(self._types[order] == _NORMAL) & (lengths[order] <= _LONGEST_PIECE)].tolist()
        known = set(self._tokens)
        return [
            (left, right)
            for piece in map(self._tokens.__getitem__, made)
            for cut in range(len(piece) - 1, 0, -1)
            if (left := piece[:cut]) in known and (right := piece[cut:]) in known
        ]

    def settings(self) -> dict[str, Any]:
        templates = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text.replace("[gMASK]sop", "[gMASK]<sop>")
            for key, text in self._metadata.items()
            if key.startswith(_TEMPLATE) and isinstance(text, str)
        }
        roles = {name: self._token(role) for name, role in _ROLES.items()}
        return roles | {"chat_template": templates, "end_tokens": sorted(self._ends)}
