"""The config.json of leading dense checkpoints, with the keys that they were published with, and four layers."""

import json

import numpy as np
import pytest
import torch
import transformers

from abreast import LLM, AbreastError
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program
from abreast.program.ops import Attend, Rope

from support.cases import CASES
from support.cases.case import Case
from support.cases.dense import GLM, PHI3, as_chatglm, scaled, with_pixtral
from support.checkpoints import IDS, TOKENS, edit_json, edit_tensors, logprobs, oracle_logprobs, own_logprobs


def config(model_type, hidden, mlp, heads, kv_heads, vocabulary, context, theta, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary, "num_hidden_layers": 4}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "rope_theta": theta}
    return {"model_type": model_type, **sizes, **attention, "max_position_embeddings": context, **more}


def yarn(factor, trained, **more):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained, **more}


def longrope(pairs, **more):
    """Made-up factors, as many as the real ones."""
    return {"short_factor": [1.0] * pairs, "long_factor": [1 + pair / 2 for pair in range(pairs)], **more}


def with_tower(text):
    return {"model_type": "mistral3", "text_config": text, "vision_config": {"model_type": "pixtral"}}


NO_QWEN_WINDOW = {"sliding_window": None, "use_sliding_window": False, "max_window_layers": 28}
COMMAND_R7B = {
    **{"layer_switch": 4, "order_of_interleaved_layers": "local_attn_first", "position_embedding_type": "rope_gptj"},
    **{"rotary_pct": 1.0, "sliding_window": 4096, "sliding_window_pattern": 4, "use_embedding_sharing": True},
    **{"use_gated_activation": True, "use_parallel_block": True, "logit_scale": 0.25, "rope_scaling": None},
}
PHI = {"original_max_position_embeddings": 4096, "attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
PHI4_MINI = {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "partial_rotary_factor": 0.75}
PHI4_MINI |= {"rope_scaling": longrope(48, type="longrope"), "sliding_window": 262144, "tie_word_embeddings": True}
MINISTRAL = yarn(16.0, 16384, type="yarn", beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
MINISTRAL |= {"llama_4_scaling_beta": 0.1, "rope_theta": 1e6}
MISTRAL = {"head_dim": 128, "sliding_window": None}
GRANITE = {"attention_multiplier": 2**-7, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
GRANITE |= {"logits_scaling": 16.0, "mlp_bias": False, "tie_word_embeddings": True, "rope_scaling": None}
OLMO3 = {"rope_scaling": yarn(8.0, 8192, attention_factor=1.2079441541679836, beta_fast=32, beta_slow=1)}
OLMO3 |= {"sliding_window": 4096, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
SMOLLM3 = {"no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": ["full_attention"] * 4}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
PUBLISHED = {
    "Llama-3.1-8B": config(
        "llama", 4096, 14336, 32, 8, 128256, 131072, 5e5, rope_scaling=LLAMA3 | {"rope_type": "llama3"}
    ),
    "Qwen2.5-7B": config("qwen2", 3584, 18944, 28, 4, 152064, 32768, 1e6, **NO_QWEN_WINDOW, use_mrope=False),
    "Qwen3-4B": config("qwen3", 2560, 9728, 32, 8, 151936, 40960, 1e6, **NO_QWEN_WINDOW, head_dim=128),
    "command-r-plus": config("cohere", 12288, 33792, 96, 8, 256000, 131072, 8e6, use_qk_norm=True, logit_scale=0.83),
    "command-r7b": config("cohere2", 4096, 14336, 32, 8, 256000, 8192, 50000, **COMMAND_R7B, head_dim=128),
    "glm-4-9b-chat-hf": config("glm", 4096, 13696, 32, 2, 151552, 131072, 1e4, attention_bias=True, head_dim=128),
    "GLM-4-32B-0414": config(
        "glm4", 6144, 23040, 48, 2, 151552, 32768, 1e4, attention_bias=False, partial_rotary_factor=0.5
    ),
    "Phi-3-mini-4k": config("phi3", 3072, 8192, 32, 32, 32064, 4096, 1e4, **PHI, sliding_window=2047),
    "Phi-3-medium-128k": config(
        "phi3", 5120, 17920, 40, 10, 32064, 131072, 1e4, **PHI, rope_scaling=longrope(64, type="su")
    ),
    "Phi-4-mini": config("phi3", 3072, 8192, 24, 8, 200064, 131072, 1e4, **PHI, **PHI4_MINI),
    "Mistral-Small-3.1": with_tower(config("mistral", 5120, 32768, 32, 8, 131072, 131072, 1e9, **MISTRAL)),
    "Ministral-3-8B": with_tower(
        config("ministral3", 4096, 14336, 32, 8, 131072, 262144, None, **MISTRAL, rope_parameters=MINISTRAL)
    ),
    "granite-3.3-8b": config("granite", 4096, 12800, 32, 8, 49159, 131072, 1e7, **GRANITE),
    "OLMo-2-32B": config("olmo2", 5120, 27648, 40, 8, 100352, 4096, 500000, rope_scaling=None),
    "Olmo-3-7B": config("olmo3", 4096, 11008, 32, 32, 100278, 65536, 500000, **OLMO3),
    "SmolLM3-3B": config("smollm3", 2048, 11008, 16, 4, 128256, 65536, 5e6, **SMOLLM3, **NO_QWEN_WINDOW),
}
R1_QWEN3 = config("qwen3", 4096, 12288, 32, 8, 151936, 131072, 1000000, **NO_QWEN_WINDOW, head_dim=128)
R1_QWEN3["rope_scaling"] = yarn(4.0, 32768, attn_factor=0.8782488562869419)
MINICPM4 = config(None, 1024, 4096, 16, 2, 73448, 32768, None, scale_emb=12, scale_depth=1.4, dim_model_base=256)
MINICPM4 |= {"rope_scaling": longrope(32, rope_type="longrope", original_max_position_embeddings=32768)}
CHATGLM3 = {
    **{"model_type": "chatglm", "add_bias_linear": False, "add_qkv_bias": True, "original_rope": True},
    **{"apply_query_key_layer_scaling": True, "apply_residual_connection_post_layernorm": False, "rmsnorm": True},
    **{"ffn_hidden_size": 13696, "hidden_size": 4096, "kv_channels": 128, "layernorm_epsilon": 1e-5},
    **{"multi_query_attention": True, "multi_query_group_num": 2, "num_attention_heads": 32, "num_layers": 28},
    **{"padded_vocab_size": 65024, "post_layer_norm": True, "seq_length": 8192, "tie_word_embeddings": False},
}


def program_of(values):
    return build_program(ModelConfig.flattened(values, "config.json", None))


def rotations(program):
    return [op.rotation for op in program.body if isinstance(op, Rope)]


@pytest.mark.parametrize("values", PUBLISHED.values(), ids=PUBLISHED)
def test_the_tensors_and_the_rope_are_those_of_transformers(values):
    program, values = program_of(values), json.loads(json.dumps(values))
    text = {key: it for key, it in values.get("text_config", values).items() if (key, it) != ("rope_theta", None)}
    theirs = transformers.AutoConfig.for_model(**text, pad_token_id=0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert {weight.name: weight.shape for weight in program.weights()} == shapes
    assert program.context == theirs.max_position_embeddings

    ours, rotary = rotations(program)[-1], type(model.model.rotary_emb)(theirs)
    positions = torch.tensor([[1, program.context - 1]])  # the far one makes LongRoPE take its long factors
    cos, sin = rotary(torch.ones(1), positions, *["full_attention"] * (text["model_type"] == "olmo3"))
    expected = np.sort(np.angle((cos + 1j * sin)[0, 0]))[::2]
    np.testing.assert_allclose(np.sort(ours.frequencies), expected, rtol=1e-5)
    np.testing.assert_allclose(ours.gain, np.hypot(cos[0, 0, 0].item(), sin[0, 0, 0].item()), rtol=1e-6)


def test_attn_factor_multiplies_the_gain_of_yarn():
    """DeepSeek chose it to cancel that gain."""
    (ours, *_), without = rotations(program_of(R1_QWEN3)), R1_QWEN3 | {"rope_scaling": yarn(4.0, 32768)}
    plain = rotations(program_of(without))[0]
    assert ours.gain == pytest.approx(1) and plain.gain > 1.13 and ours.frequencies == plain.frequencies


def test_minicpm_is_known_by_its_class():
    program = program_of(MINICPM4 | {"architectures": ["MiniCPMForCausalLM"]})
    assert program.names.ties and program.context == 32768 and rotations(program)[0].gain == 1
    assert {op.scale for op in program.body if isinstance(op, Attend)} == {64**-0.5}


def test_chatglm_has_its_published_size_and_rope_ratio_means_what_its_code_does():
    stored = {weight.name: np.prod(weight.shape) for weight in program_of(CHATGLM3).weights()}
    assert sum(stored.values()) == 6_243_584_000
    plain = 1e4 ** -(np.arange(32) / 32)
    for name, ratio, expected in [("chatglm2-6b-32k", 16, plain / 16), ("glm-4-9b", 500, 5e6 ** -(np.arange(32) / 32))]:
        program = program_of(CHATGLM3 | {"_name_or_path": f"THUDM/{name}", "rope_ratio": ratio})
        np.testing.assert_allclose(rotations(program)[0].frequencies, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model_type": "chatglm", "inner_hidden_size": 16384, "position_encoding_2d": True}, "ChatGLM-6B of"),
        ({"model_type": "gpt_pangu"}, "PanGu-\u03b1, which is not supported"),
        (CHATGLM3 | {"quantization_bit": 4}, "quantization_bit.*16-bit checkpoint"),
        (CHATGLM3 | {"pre_seq_len": 128}, "pre_seq_len"),
        (MINICPM4 | {"model_type": "minicpm", "num_experts": 8}, "num_experts"),
        (MINICPM4 | {"model_type": "minicpm", "sparse_config": {"topk": 64}}, "sparse_config"),
        (with_tower({"model_type": "mistral4"}), "mistral4.*not supported"),
        (PUBLISHED["Phi-4-mini"] | {"partial_rotary_factor": 0.5}, "need 32 numbers each"),
        (PUBLISHED["Ministral-3-8B"]["text_config"] | {"model_type": "mistral"}, "llama_4_scaling_beta"),
    ],
)
def test_what_differs_from_its_family_is_refused_by_name(values, named):
    with pytest.raises(AbreastError, match=named):
        program_of(values)


def test_longrope_takes_its_short_factors_for_a_short_context(tmp_path, capsys):
    folder, trained = CASES["phi3"].write(tmp_path), PHI3["original_max_position_embeddings"]
    expected = oracle_logprobs(folder, IDS[:12])[:-1, :TOKENS]
    for length, close in ((trained, True), (trained + 1, False)):
        with LLM(folder, device="cpu", backend="torch", max_model_len=length) as llm:
            assert (np.abs(own_logprobs(llm, IDS[:12]) - expected).max() < 3e-4) == close
        assert (f"max_model_len={trained} or less" in capsys.readouterr().err) != close


def test_chatglm_without_multi_query_attention_fuses_by_head(tmp_path):
    settings = GLM | scaled("default", partial_rotary_factor=0.5) | {"num_key_value_heads": 6}
    folder = Case("glm", settings).write(tmp_path)
    expected = oracle_logprobs(folder, IDS)[:-1, :TOKENS]
    as_chatglm(folder)

    def by_head(tensors):
        for name in [name for name in tensors if "query_key_value" in name]:
            tensors[name] = tensors[name].unflatten(0, (3, 6, -1)).transpose(0, 1).flatten(0, 2).contiguous()

    edit_tensors(folder, by_head)
    edit_json(folder / "config.json", multi_query_attention=False)
    assert np.abs(logprobs(folder, backend="torch") - expected).max() < 3e-4


def test_mistral3_in_static_fp8_with_its_template_in_the_processor(tmp_path):
    """As Ministral 3 is published: a scalar scale for each weight, and one for its activations."""

    def round_to_fp8(model):
        for name, weight in model.named_parameters():
            if "language_model.layers" in name and weight.ndim == 2:
                weight.copy_((weight * 8).to(torch.float8_e4m3fn).float() / 8)

    def store_as_fp8(tensors):
        for name in [name for name, it in tensors.items() if "language_model" in name and "_proj" in name]:
            tensors[name] = (tensors[name] * 8).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(1 / 8, dtype=torch.bfloat16)
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.01, dtype=torch.bfloat16)

    settings = {"nest": with_pixtral("mistral"), "adjust": round_to_fp8, "sliding_window": None, "shards": 1}
    folder = Case("mistral3", settings).write(tmp_path)
    expected = oracle_logprobs(folder, IDS)[:-1, :TOKENS]
    edit_tensors(folder, store_as_fp8)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(folder / "config.json", quantization_config=scheme)
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    (folder / "processor_config.json").write_text(json.dumps({"chat_template": "[INST]{{ messages[0].content }}"}))
    with LLM(folder, device="cpu", backend="torch") as llm:
        assert np.abs(own_logprobs(llm, IDS) - expected).max() < 3e-4
        assert llm.get_tokenizer().apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "[INST]a"
