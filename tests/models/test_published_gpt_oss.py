"""gpt-oss's settings, tensors and end tokens, as they are published."""

import json
import math

import pytest

from abreast import LLM, SamplingParams
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program
from abreast.program import ops

from support.cases.gpt_oss import CASES
from support.checkpoints import END_OF_TURN, EOS, PAD, edit_json, edit_tensors, logprobs

SMALL = {
    "model_type": "gpt_oss", "attention_bias": True, "experts_per_token": 4, "head_dim": 64, "hidden_act": "silu",
    "hidden_size": 2880, "initial_context_length": 4096, "intermediate_size": 2880, "max_position_embeddings": 131072,
    "layer_types": ["sliding_attention", "full_attention"] * 12, "num_attention_heads": 64, "num_experts_per_tok": 4,
    "num_hidden_layers": 24, "num_key_value_heads": 8, "num_local_experts": 32, "rms_norm_eps": 1e-5,
    "quantization_config": {"modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"], "quant_method": "mxfp4"},
    "rope_scaling": {
        "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
        "rope_type": "yarn", "truncate": False,
    },
    "rope_theta": 150000, "sliding_window": 128, "swiglu_limit": 7.0, "tie_word_embeddings": False,
    "vocab_size": 201088,
}  # fmt: skip
LARGE = SMALL | {"num_hidden_layers": 36, "num_local_experts": 128, "layer_types": SMALL["layer_types"][:2] * 18}


def built(values):
    return build_program(ModelConfig.flattened(values, "config.json", {}))


def rotations(program):
    return {op.rotation for op in program.body if isinstance(op, ops.Rope)}


@pytest.mark.parametrize(("values", "count"), [(SMALL, 20_914_757_184), (LARGE, 116_829_156_672)], ids=["20b", "120b"])
def test_they_have_their_published_sizes(values, count):
    program = built(values)
    assert sum({it.name: math.prod(it.shape) for it in program.weights()}.values()) == count
    assert [cache.window for cache in program.caches] == [128, None] * (values["num_hidden_layers"] // 2)
    (rotation,) = rotations(program)
    assert program.context == 131072 and rotation.gain == pytest.approx(1 + 0.1 * math.log(32))


def test_without_rope_settings_it_has_the_published_ones_as_in_transformers():
    bare = {key: value for key, value in SMALL.items() if not key.startswith("rope")}
    assert rotations(built(bare)) == rotations(built(SMALL))


def test_a_reply_goes_on_past_the_end_of_a_channel_and_stops_at_a_call(tmp_path):
    """config.json has only the token that ends a reply. generation_config.json adds the one that ends a call."""
    CASES["gpt_oss"].write(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, PAD]}))
    with LLM(tmp_path, device="cpu") as llm:
        for token, reason in ((END_OF_TURN, "length"), (EOS, "stop"), (PAD, "stop")):
            params = SamplingParams(max_tokens=3, logit_bias={token: 100})
            (reply,) = llm.chat([{"role": "user", "content": "Hello"}], params, use_tqdm=False)
            assert reply.outputs[0].finish_reason == reason


def test_experts_that_a_quantizer_made_linear_layers_of(tmp_path):
    expected = logprobs(CASES["gpt_oss"].write(tmp_path))

    def take_apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            module, _, part = name.rpartition(".")
            stack, suffix = tensors.pop(name), "bias" if part.endswith("_bias") else "weight"
            for index, each in enumerate(stack if suffix == "bias" else stack.mT):
                layers = {"down": each} if part.startswith("down") else {"gate": each[::2], "up": each[1::2]}
                tensors |= {
                    f"{module}.{index}.{key}_proj.{suffix}": it.contiguous().clone() for key, it in layers.items()
                }

    edit_tensors(tmp_path, take_apart)
    (tmp_path / "model.safetensors.index.json").unlink()
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert (logprobs(tmp_path) == expected).all()
