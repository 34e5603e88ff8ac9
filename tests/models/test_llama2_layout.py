"""A checkpoint laid out as Llama-2-7b-chat-hf is."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import decoders, normalizers

from abreast import LLM, SamplingParams

from support.checkpoints import edit_tensors, oracle_logprobs, own_logprobs, shards, write_checkpoint
from support.engines import script

LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
MERGES = [("▁", "h"), ("▁h", "i"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
VOCABULARY = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, *map("".join, MERGES)]
TEMPLATE = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ bos_token ~ '[INST] ' ~ m.content.strip() ~ ' [/INST]' if m.role == 'user' "
    "else ' ' ~ m.content.strip() ~ ' ' ~ eos_token }}{% endfor %}"
)
OLD_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "torch_dtype": "float16",
    "transformers_version": "4.32.0.dev0",
    "vocab_size": len(VOCABULARY),
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama2")
    write_checkpoint(folder, dtype=torch.float16, num_key_value_heads=6, vocab_size=len(VOCABULARY))
    (folder / "config.json").write_text(json.dumps(OLD_CONFIG))
    generation = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 4096, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    layers = iter(range(2))
    edit_tensors(
        folder, lambda t: t.update({f"model.layers.{next(layers)}.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    )
    for shard in shards(folder):
        (folder / f"pytorch_{shard.stem}.bin").write_bytes(b"never to be unpickled")
    (folder / "pytorch_model.bin.index.json").write_text("{}")

    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(VOCABULARY[:3])
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.save(str(folder / "tokenizer.json"))
    roles = zip(("unk_token", "bos_token", "eos_token"), VOCABULARY, strict=False)
    settings = {role: {"__type": "AddedToken", "content": token} for role, token in roles}
    settings |= {"add_bos_token": True, "legacy": False, "pad_token": None, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with LLM(folder, device="cpu") as llm:
        yield folder, llm


def test_logprobs_match_transformers(llama2):
    folder, llm = llama2
    ids = llm.get_tokenizer().encode("hi the 世界 " * 9)
    assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(folder, ids)[:-1]).max() < 1e-2


def test_leading_spaces_and_fallback_bytes_survive_streaming(llama2, monkeypatch):
    _, llm = llama2
    ids = llm.get_tokenizer().encode("hi the  你好🙂 hi\n the", add_special_tokens=False)
    script(monkeypatch, llm, [*ids, 2])
    params = SamplingParams(max_tokens=99)
    chunks = list(llm.stream("the", params))
    assert chunks[:2] == [" hi", " the"]
    assert "".join(chunks) == " hi the  你好🙂 hi\n the" == llm.generate("the", params)[0].outputs[0].text


def test_chat_has_one_bos_a_turn_and_the_models_defaults(llama2):
    _, llm = llama2
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]
    ids = llm.chat(turns)[0].prompt_token_ids
    assert ids[0] == 1 and ids[1] != 1 and ids.count(1) == 2 and ids.count(2) == 1
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_p=0.9)
    with pytest.raises(ValueError, match="roles must alternate"):
        llm.chat(turns[1:])
