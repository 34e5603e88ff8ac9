"""Tokenizers that a checkpoint defines by its own code, or in its maker's format, rebuilt from their vocabularies.

Each becomes a tokenizer.json, and the settings that take the place of those in the folder's tokenizer_config.json.
"""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from abreast.checkpoint.gguf.pre_tokenizers import GLM4_WORDS, KIMI_WORDS
from abreast.system.files import read_json

Settings = dict[str, Any]

_GLM_PREFIX = "[gMASK]", "<sop>"
_CHATGLM2_TOKENS = "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"
"""The makers' code has sop and eop without brackets, which would be found in words such as "people"."""
_CHATGLM3_TOKENS = *_CHATGLM2_TOKENS, "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"
_CHATGLM2_TEMPLATE = (
    "[gMASK]<sop>{% set chat = namespace(round=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set chat.round = chat.round + 1 %}[Round {{ chat.round }}]\n\n问\uff1a"
    "{% elif m.role == 'assistant' %}答\uff1a{% endif %}{{ m.content + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}答\uff1a{% endif %}"
)
_CHATGLM3_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class Format(NamedTuple):
    rebuild: Callable[[Path, Settings], tuple[Tokenizer, Settings]]
    """From the vocabulary's file, and the folder's settings."""
    needs: tuple[str, ...] = ()


def format_of(folder: Path, names: Collection[str]) -> Format | None:
    """None for those that transformers reads."""
    kind = read_json(folder / "tokenizer_config.json", optional=True).get("tokenizer_class")
    if "tekken.json" in names:
        return Format(_tekken)
    if "tiktoken.model" in names and kind == "TikTokenTokenizer":
        return Format(lambda path, settings: (_tiktoken(path, settings, KIMI_WORDS), {}))
    if "tokenizer.model" in names and kind == "ChatGLM4Tokenizer":
        return Format(lambda path, settings: (_prefixed(_tiktoken(path, settings, GLM4_WORDS), _GLM_PREFIX), {}))
    if "tokenizer.model" in names and kind == "ChatGLMTokenizer":
        return Format(_chatglm, ("sentencepiece", "protobuf"))
    return None


def _merges(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """Both tiktoken and SentencePiece join the neighbours whose result comes first, however that is cut in two."""
    known = set(pieces)
    return [
        (it[:cut], it[cut:]) for it in pieces for cut in range(1, len(it)) if it[:cut] in known and it[cut:] in known
    ]


def _prefixed(core: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    ids = [(token, core.token_to_id(token)) for token in tokens]
    core.post_processor = processors.TemplateProcessing(single=[*tokens, "$A"], special_tokens=ids)
    return core


def _byte_level(pieces: Sequence[bytes], first_id: int, added: Mapping[int, AddedToken], words: str) -> Tokenizer:
    """``pieces`` are in the order of their ranks. An id that is neither theirs nor added gets a reserved token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(character) for character in alphabet if ord(character) < 256]
    spelling = dict(zip([*visible, *sorted(set(range(256)) - set(visible))], alphabet, strict=True))
    spelled = [piece.decode("latin-1").translate(spelling) for piece in pieces]
    vocabulary = {piece: first_id + rank for rank, piece in enumerate(spelled)}
    others = [*range(first_id), *range(first_id + len(pieces), max(added, default=0) + 1)]
    tokens = [added.get(index) or AddedToken(f"<|reserved_token_{index}|>", special=True) for index in others]
    vocabulary |= {token.content: index for token, index in zip(tokens, others, strict=True)}
    core = Tokenizer(models.BPE(vocabulary, _merges(spelled), ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), to_bytes])
    core.decoder = decoders.ByteLevel()
    core.add_tokens(tokens)
    return core


def _tiktoken(path: Path, settings: Settings, words: str) -> Tokenizer:
    """Each line has a token in base64, and its rank."""
    ranked = {int(rank): token for token, rank in (line.split() for line in path.read_bytes().splitlines() if line)}
    added = {
        int(index): AddedToken(entry["content"], normalized=False, special=bool(entry.get("special")))
        for index, entry in settings["added_tokens_decoder"].items()
    }
    return _byte_level([base64.b64decode(ranked[rank]) for rank in range(len(ranked))], 0, added, words)


def _tekken(path: Path, settings: Settings) -> tuple[Tokenizer, Settings]:
    """Mistral's format. The special tokens come first, and the file has more ranks than the model uses."""
    stored = json.loads(path.read_bytes())
    config = stored["config"]
    size, special, words = config["default_vocab_size"], config["default_num_special_tokens"], config["pattern"]
    pieces = [base64.b64decode(entry["token_bytes"]) for entry in stored["vocab"][: size - special]]
    added = {entry["rank"]: AddedToken(entry["token_str"], special=True) for entry in stored["special_tokens"]}
    return _prefixed(_byte_level(pieces, special, added, words), ["<s>"]), {"bos_token": "<s>", "eos_token": "</s>"}


def _chatglm(path: Path, settings: Settings) -> tuple[Tokenizer, Settings]:
    """ChatGLM2 and 3 put their special tokens after SentencePiece's, and may have their chat format only as code."""
    stored = settings.get("chat_template")
    name = f"{read_json(path.parent / 'config.json', optional=True).get('_name_or_path')}".lower()
    second = not stored and "chatglm2" in name
    own: Settings = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "added_tokens_decoder": {}}
    own["end_tokens"] = [] if second else ["<|user|>", "<|observation|>"]
    if isinstance(stored, str):
        own["chat_template"] = stored.replace("[gMASK]sop", "[gMASK]<sop>")
    elif second or "chatglm3" in name:
        own["chat_template"] = _CHATGLM2_TEMPLATE if second else _CHATGLM3_TEMPLATE
    core = _sentencepiece(path)
    core.add_special_tokens(list(_CHATGLM2_TOKENS if second else _CHATGLM3_TOKENS))
    return _prefixed(core, _GLM_PREFIX), own


def _sentencepiece(path: Path) -> Tokenizer:
    """Each run of text between special tokens is encoded as a text of its own."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    trainer, spec, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    if trainer.model_type == trainer.BPE:
        ordered = [it.piece for it in sorted(pieces, key=lambda it: -it.score) if it.type == it.NORMAL]
        ids, unknown = {it.piece: index for index, it in enumerate(pieces)}, pieces[trainer.unk_id].piece
        options = {"fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        core = Tokenizer(models.BPE(ids, _merges(ordered), unk_token=unknown, **options))
    else:
        core = Tokenizer(models.Unigram([(it.piece, it.score) for it in pieces], trainer.unk_id, trainer.byte_fallback))
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    steps += [normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")] if spec.remove_extra_whitespaces else []
    steps += [normalizers.Prepend(" ")] if spec.add_dummy_prefix else []
    core.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    if symbols := sorted((it.piece for it in pieces if it.type == it.USER_DEFINED), key=len, reverse=True):
        literals = ("".join(rf"\x{{{ord(character):x}}}" for character in symbol) for symbol in symbols)
        core.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(literals)), "isolated")
        if trainer.model_type == trainer.BPE:
            core.model.ignore_merges = True  # no merges lead to such a symbol
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*back, decoders.Strip(" ", 1 if spec.add_dummy_prefix else 0, 0)])
    core.add_special_tokens([it.piece for it in pieces if it.type in (it.CONTROL, it.UNKNOWN)])
    return core
