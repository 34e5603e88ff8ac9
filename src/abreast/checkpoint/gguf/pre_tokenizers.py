"""How each byte-level vocabulary cuts a text into words. A GGUF file only names that, in ``tokenizer.ggml.pre``."""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{1c8}\x{1cb}\x{1f2}\x{560}\x{588}\x{10d0}-\x{10ff}\x{1c80}-\x{1c8a}\x{a7b0}-\x{ab6f}"
    r"\x{1d400}-\x{1dfff}]]"
)
_DEEPSEEK_LLM = (
    *(r"[\r\n]", rf"\s?{_CASED_LETTERS}+", "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
    *(r"\s+$", _CJK, r"\p{N}+"),
)
_DEEPSEEK_V3 = (
    *(_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+"),
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = "|".join(f"{_BEFORE_WORD}{_UPPER}{upper}{_LOWER}{lower}{ending}" for upper, lower in ("*+", "+*"))
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _kimi_words() -> str:
    """Chinese characters are words of their own, and so are left out of the letters."""
    upper, lower = (rf"{letters[:-1]}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
    words = "|".join(f"{_BEFORE_WORD}{upper}{first}{lower}{second}{_CONTRACTION}?" for first, second in ("*+", "+*"))
    return rf"\p{{Han}}+|{words}|{_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


GLM4_WORDS, KIMI_WORDS = _words(_DIGITS), _kimi_words()
"""The checkpoints of these two keep their patterns in code, so ``own_tokenizers.py`` needs them too."""


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that those before it left."""
    whole_words: bool = False
    """A word that is a token is taken as that, whatever the merges would make of it."""
    adds_bos: bool = False
    """Unless the file says."""
    composes: bool = False
    """The text is brought to NFC first."""


_GPT4O = _cased_words(_DIGITS, f"{_CONTRACTION}?")
_KINDS = {
    "gpt-2 phi-2 mellum gigachat a.x-4.0 exaone4 trillion granite-docling jais": PreTokenizer((_GPT2,)),
    "olmo mpt": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), composes=True),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0": PreTokenizer((_words(_DIGITS),), True, True),
    "dbrx smaug-bpe": PreTokenizer((_words(_DIGITS),)),
    "glm4 glm5 chatglm-bpe": PreTokenizer((GLM4_WORDS,), True),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_words(_DIGIT),), composes=True),
    "stablelm2 hunyuan solar-open kormo": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),)),
    "minicpm5": PreTokenizer((_DIGITS, _words(r"\p{N}+")), True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2": PreTokenizer((_GPT4O,), True),
    "minimax-m2": PreTokenizer((_GPT4O,), composes=True),
    "tiny_aya": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "kimi-k2": PreTokenizer((KIMI_WORDS,), True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
OF_OLD_FILES = {"gpt2": "gpt-2", "gptneox": "olmo", "qwen2": "qwen2", "qwen2moe": "qwen2", "command-r": "command-r"}
"""For files from before that key, by architecture, where all its models had the same."""
