"""Tokenizers from a file's vocabulary, against llama.cpp's ids and against SentencePiece."""

import io
import json
import os
from pathlib import Path

import pytest
import sentencepiece

from abreast.checkpoint.gguf.checkpoint import GgufCheckpoint
from abreast.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.text.tokenizer import Tokenizer

from support.checkpoints import BOS, END_OF_TURN, EOS, TOKENS
from support.gguf_files import write
from support.numbered import FIXTURES

MADE = json.loads((FIXTURES / "tokens.json").read_text("utf-8"))
VOCABULARIES = sorted(Path(os.environ.get("LLAMA_CPP_TREE", FIXTURES), "models").glob("ggml-vocab-*.gguf.inp"))


def tokenizer_of(path):
    return Tokenizer(path, None, GgufCheckpoint(path).tokenizer())


def with_vocabulary(path, metadata=None, **keys):
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return tokenizer_of(write(path, (metadata or {"general.architecture": "llama"}) | own))


def test_each_pre_tokenizer_cuts_as_llama_cpp_does(tmp_path):
    expected = {name: list(map(int, ids.split())) for ids, names in MADE["names by ids"].items() for name in names}
    assert expected.keys() == PRE_TOKENIZERS.keys()
    for name, ids in expected.items():
        tokenizer = with_vocabulary(tmp_path / "vocabulary.gguf", MADE["metadata"], pre=name)
        text = MADE["text"] if name == "kimi-k2" else MADE["marks"] + MADE["text"]
        assert tokenizer.tokenize(text) == tokenizer.convert_ids_to_tokens(ids), name
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("spaced", [True, False])
def test_sentencepiece(tmp_path, spaced):
    model, lines = io.BytesIO(), Path(__file__).read_text("utf-8").splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=600, byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, add_dummy_prefix=spaced,
        allow_whitespace_only_pieces=True, minloglevel=2, num_threads=1,
    )  # fmt: skip
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(theirs.get_piece_size())
    types = [
        2 if theirs.is_unknown(it) else 3 if theirs.is_control(it) else 6 if theirs.is_byte(it) else 1 for it in ids
    ]
    pieces = {"tokens": [*map(theirs.id_to_piece, ids)], "scores": [*map(theirs.get_score, ids)], "token_type": types}
    ours = with_vocabulary(tmp_path / "spm.gguf", model="llama", add_space_prefix=None if spaced else False, **pieces)
    for text in (*(line for line in lines if "<" not in line and line.isascii()), MADE["text"]):
        assert ours.encode(text) == [1, *theirs.encode(text)] and ours.decode(ours.encode(text, False)) == text
    assert ours.encode("<s>") == [1] and ours.end_ids == {2}


def test_gemma_4_merges_across_spaces(tmp_path):
    tokens = ["<eos>", "<bos>", "<0x21>", "a", "b", "▁", "▁b", "a▁b", "<turn|>", '<|"|>']
    keys = {"token_type": [3, 3, 6, 1, 1, 1, 1, 1, 3, 4], "merges": ["▁ b", "a ▁b"], "bos_token_id": 1}
    ours = with_vocabulary(tmp_path / "gemma.gguf", model="gemma4", tokens=tokens, add_bos_token=False, **keys)
    assert ours.encode('a b!<|"|> b<turn|>') == [1, 7, 2, 9, 6, 8] and ours.end_ids >= {0, 8}
    assert ours.decode([1, 6, 2, 9, 8], skip_special_tokens=True) == ' b!<|"|>'


def test_the_template_the_ends_and_the_sampling_defaults(parts, tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    model = open_model(EngineConfig(str(write(tmp_path / "model.gguf", parts[0] | keys, parts[1]))), for_chat=True)
    chat, tokenizer = [{"role": "user", "content": "a"}], model.tokenizer
    assert tokenizer.apply_chat_template(chat) == [BOS, *b"[user]a", END_OF_TURN] == tokenizer.encode("<s>[user]a<eot>")
    assert tokenizer.apply_chat_template(chat, tools=[{"name": "f"}]) == list(b"tools")
    assert (model.eos, model.sampleable) == ({EOS, END_OF_TURN}, TOKENS)
    assert model.defaults.sampling == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(("others", "ends"), [(["<|user|>"], {1}), (["<|return|>", "<|call|>"], {2, 3})])
def test_a_message_of_gpt_oss_does_not_end_its_reply(tmp_path, others, ends):
    tokens = ["a", "<|end|>", *others]
    keys = {"model": "gpt2", "pre": "gpt-4o", "tokens": tokens, "token_type": [1] + [3] * (len(tokens) - 1)}
    assert with_vocabulary(tmp_path / "ends.gguf", **keys).end_ids - {None} == ends


@pytest.mark.parametrize("texts", [it for it in VOCABULARIES if "bert" not in it.name], ids=lambda path: path.name)
def test_the_vocabularies_of_llama_cpp(texts):
    """Runs if LLAMA_CPP_TREE names a copy of its source."""
    tokenizer, expected = tokenizer_of(texts.with_suffix("")), texts.with_suffix(".out").read_text().splitlines()
    cases = texts.read_bytes().decode().split("\n__ggml_vocab_test__\n")[: len(expected)]
    assert [tokenizer.encode(text, False) for text in cases] == [list(map(int, it.split())) for it in expected]
