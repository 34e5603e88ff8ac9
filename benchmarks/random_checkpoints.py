"""Checkpoints with the exact shapes of large models, and random weights. They are written a tensor at a time."""

import json
import math

import numpy as np
import tokenizers

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program

LLAMA_2_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
LLAMA_1B = {
    "hidden_size": 1920,
    "intermediate_size": 7680,
    "num_hidden_layers": 16,
    "num_attention_heads": 30,
    "num_key_value_heads": 10,
}
"""In place of these settings of SmolLM2's, it makes 0.96B weights."""
QWEN_1_5_32B_AWQ = {
    "model_type": "qwen2",
    "hidden_size": 5120,
    "intermediate_size": 27392,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
}
_POOL = 8_000_009
_INTEGERS = {"words": "I32", "bytes": "U8", "exponents": "U8"}


def _tensors(config):
    """Each one's name, shape and kind of values."""
    return _llama_tensors(config) if config["model_type"] in ("llama", "qwen2") else _program_tensors(config)


def _program_tensors(config):
    """Those that the model's program names. An embedding that is not tied is large, so routers follow the token."""
    program = build_program(ModelConfig(config, "the benchmark's config"))
    tied, method = dict(program.names.ties), config.get("quantization_config", {}).get("quant_method")
    for weight in {it.name: it for it in (*program.weights(), *program.on_demand) if it.name not in tied}.values():
        name, shape = weight.name, weight.shape
        if method == "awq" and name.endswith("_proj.weight"):
            yield from _awq_tensors(name.removesuffix(".weight"), *shape)
        elif method == "mxfp4" and len(shape) == 3:
            experts, inputs, outputs = shape
            yield f"{name}_blocks", (experts, outputs, inputs // 32, 16), "bytes"
            yield f"{name}_scales", (experts, outputs, inputs // 32), "exponents"
        elif len(shape) == 1 and name.endswith((".weight", "scalar")) and not weight.plus:
            yield name, shape, "ones"
        else:
            yield name, shape, "large" if name.endswith("embed_tokens.weight") and not tied else "normal"


def _awq_tensors(module, outputs, inputs):
    yield f"{module}.qweight", (inputs, outputs // 8), "words"
    yield f"{module}.qzeros", (inputs // 128, outputs // 8), "words"
    yield f"{module}.scales", (inputs // 128, outputs), "scales"


def _llama_tensors(config):
    hidden, mlp, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": (hidden, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, hidden)}
    layers = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layers |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    for name in ["model.embed_tokens", *["lm_head"] * (not config.get("tie_word_embeddings"))]:
        yield f"{name}.weight", (vocabulary, hidden), "normal"
    yield "model.norm.weight", (hidden,), "ones"
    for stem in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        yield from ((f"{stem}.{name}_layernorm.weight", (hidden,), "ones") for name in ("input", "post_attention"))
        for name, (outputs, inputs) in layers.items():
            if "quantization_config" in config:
                yield from _awq_tensors(f"{stem}.{name}", outputs, inputs)
            else:
                yield f"{stem}.{name}.weight", (outputs, inputs), "normal"
            if config["model_type"] == "qwen2" and name[-6] in "qkv":
                yield f"{stem}.{name}.bias", (outputs,), "normal"


def write(folder, config):
    rng = np.random.default_rng(0)
    pools = {
        "normal": (rng.standard_normal(_POOL) / 100).astype("<f2"),
        "scales": rng.uniform(0.001, 0.002, _POOL).astype("<f2"),
        "ones": np.ones(_POOL, "<f2"),
        "words": rng.integers(-(2**31), 2**31, _POOL).astype("<i4"),
        "large": rng.standard_normal(_POOL).astype("<f2"),
        "bytes": rng.integers(0, 256, _POOL, np.uint8),
        "exponents": rng.integers(118, 121, _POOL, np.uint8),
    }
    header, end, real = {"__metadata__": {"format": "pt"}}, 0, "F16"
    if config.get("torch_dtype") == "bfloat16":
        pools |= {
            kind: (pools[kind].astype("<f4").view("<u4") >> 16).astype("<u2") for kind in ("normal", "ones", "large")
        }
        real = "BF16"
    for name, shape, kind in _tensors(config):
        start, end = end, end + math.prod(shape) * pools[kind].itemsize
        header[name] = {"dtype": _INTEGERS.get(kind, real), "shape": shape, "data_offsets": [start, end]}
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for _, shape, kind in _tensors(config):
            left = math.prod(shape)
            while left:
                part = pools[kind][rng.integers(_POOL // 2) :][:left]
                file.write(part.data)
                left -= len(part)
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(config["vocab_size"])}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    return end
