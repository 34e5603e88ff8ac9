"""Tokenizers that come only in a maker's own format, against the libraries and rules that define them."""

import base64
import io
import json

import pytest
import regex
import sentencepiece
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from abreast import LLM, AbreastError, SamplingParams
from abreast.api.structured import StructuredOutputsParams

from support.checkpoints import edit_json, write_config_only

TEXTS = [
    "The people's ferry left the harbour late, in 20245 AD.",
    "  nobody minded\n\n  the wind; HTTPServer'S soprano\tsang  ",
    "你好世界 hello世界 été 🙂",
]
# As in the makers' tokenization_chatglm.py and tokenization_kimi.py.
REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GLM4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + REST
KIMI = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" + REST
)


@pytest.fixture
def bare(tmp_path):
    folder = write_config_only(tmp_path / "bare", vocab_size=512, eos_token_id=None)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


@pytest.fixture(scope="module")
def ranks():
    """Trained on whole lines, so that some tokens reach across the words that a pattern cuts."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=level.alphabet(), show_progress=False)
    core.train_from_iterator([*TEXTS, *" ".join(TEXTS).split()], trainer)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, core.id_to_token(rank))): rank for rank in range(core.get_vocab_size())}


def by_rank(text, ranks, pattern):
    """tiktoken's rule: in each word, join the neighbours whose result has the lowest rank, until none has one."""
    ids = []
    for word in (it.encode() for it in regex.findall(pattern, text, regex.V1)):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        while pairs := [(ranks[it], at) for at in range(len(parts) - 1) if (it := parts[at] + parts[at + 1]) in ranks]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids += map(ranks.get, parts)
    return ids


def start(folder):
    return LLM(folder, device="cpu", load_format="dummy")


@pytest.mark.parametrize(
    ("kind", "file", "pattern", "prefix"),
    [("ChatGLM4Tokenizer", "tokenizer.model", GLM4, [2, 5]), ("TikTokenTokenizer", "tiktoken.model", KIMI, [])],
    ids=["glm-4", "kimi"],
)
def test_tiktoken_ranks(bare, ranks, kind, file, pattern, prefix):
    (bare / file).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(it), rank) for it, rank in ranks.items()))
    named = {0: "<end>", 2: "[gMASK]", 5: "<sop>"}
    added = {len(ranks) + index: {"content": token, "special": True} for index, token in named.items()}
    settings = {"tokenizer_class": kind, "eos_token": "<end>", "added_tokens_decoder": added}
    (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    with start(bare) as llm:
        tokenizer = llm.get_tokenizer()
        for text in TEXTS:
            ids = tokenizer.encode(text)
            assert ids == [len(ranks) + index for index in prefix] + by_rank(text, ranks, pattern)
            assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert tokenizer.encode("<sop><end>", False) == [len(ranks) + 5, tokenizer.eos_token_id]
    (bare / file).write_bytes(b"not ranks at all")
    with pytest.raises(AbreastError, match=rf"{file} cannot be converted.*damaged.*Download"):
        start(bare)


def test_tekken(bare, ranks):
    config = {"pattern": GLM4, "default_vocab_size": 340, "default_num_special_tokens": 10}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(it).decode()} for it, rank in ranks.items()]
    special = [{"rank": rank, "token_str": it} for rank, it in enumerate(["<unk>", "<s>", "</s>", "[INST]"])]
    (bare / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    used = {piece: rank + 10 for piece, rank in ranks.items() if rank < 330}
    with start(bare) as llm:
        tokenizer = llm.get_tokenizer()
        assert len(tokenizer) == 340 and tokenizer.eos_token_id == 2
        for text in TEXTS:
            assert tokenizer.encode(f"[INST]{text}") == [1, 3, *by_rank(text, used, GLM4)]


def write_chatglm(folder, name, settings=None, **training):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 380, "byte_fallback": True, "minloglevel": 2} | training
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "ChatGLMTokenizer", **(settings or {})}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_json(folder / "config.json", _name_or_path=f"THUDM/{name}")
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


CHAT = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS, strict=True)]
VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize("published", [False, True])
def test_chatglm3(bare, published):
    """The ids are those of the makers' build_chat_input. The first release had no template."""
    turn = "<|{{ m['role'] }}|>\n {{ m['content'] }}"
    template = "[gMASK]sop{% for m in messages %}" + turn + "{% endfor %}<|assistant|>"
    settings = {"chat_template": template, "added_tokens_decoder": {"383": {"content": "sop"}}} if published else {}
    original = write_chatglm(bare, "chatglm3-6b", settings, user_defined_symbols=["\n", "▁▁", "<a>"], **VERBATIM)
    prefix, user, assistant, observation = [381, 383], 386, 387, 388
    with start(bare) as llm:
        tokenizer = llm.get_tokenizer()
        for text in [*TEXTS, "x<a>y"]:
            assert tokenizer.encode(text) == prefix + original.encode(text)
            assert tokenizer.decode(original.encode(text)) == text
        expected = [*prefix, user, *original.encode("\n"), *original.encode(TEXTS[0]), assistant]
        params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["the ferry"]))
        (result,) = llm.chat(CHAT[:1], params)
        assert result.prompt_token_ids == expected and result.outputs[0].text.strip() == "the ferry"
        assert llm._engine.model.eos == {2, user, observation}


@pytest.mark.parametrize("training", [VERBATIM, {"model_type": "unigram", "hard_vocab_limit": False}])
def test_chatglm2(bare, training):
    original = write_chatglm(bare, "chatglm2-6b", **training)
    rounds = "[Round 1]\n\n问\uff1a{}\n\n答\uff1a{}\n\n[Round 2]\n\n问\uff1a{}\n\n答\uff1a".format(*TEXTS)
    size = original.vocab_size()
    with start(bare) as llm:
        ids = llm.get_tokenizer().apply_chat_template(CHAT, add_generation_prompt=True)
        assert ids == [size + 1, size + 3, *original.encode(rounds)] and llm._engine.model.eos == {2}
