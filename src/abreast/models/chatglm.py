"""ChatGLM2, ChatGLM3 and GLM-4 as first published: the maths of ``glm``, under Megatron's names."""

from dataclasses import replace

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.settings import layer_count, quotient
from abreast.options.names import REFUSED
from abreast.program import rope
from abreast.program.builder import Builder
from abreast.program.program import Program
from abreast.weights.view import TensorNames

_EMBEDDING, _HEAD = "transformer.embedding.word_embeddings", "transformer.output_layer"
_UNUSED = "transformer.rotary_pos_emb.inv_freq", "transformer.vision.*"
_FIXED = {"rmsnorm": True, "post_layer_norm": True, "apply_residual_connection_post_layernorm": False}


def build(config: ModelConfig) -> Program:
    _refuse_other_kinds(config)
    hidden, mlp, vocabulary = (config.count(key) for key in ("hidden_size", "ffn_hidden_size", "padded_vocab_size"))
    heads, head_dim = config.count("num_attention_heads"), config.count("kv_channels", 128, most=4096)
    eps, bias = config.number("layernorm_epsilon", 1e-5), config.flag("add_bias_linear", False)
    qkv_bias, rotation = config.flag("add_qkv_bias", False) or bias, _rotation(config, head_dim, vocabulary)
    widths, repeats = [head_dim] * 3, heads
    if config.flag("multi_query_attention", False):
        kv_heads = config.count("multi_query_group_num", 1)
        quotient(config, "num_attention_heads", heads, "multi_query_group_num", kv_heads)
        widths, repeats = [count * head_dim for count in (heads, kv_heads, kv_heads)], 1

    b = Builder()
    h = b.embed(_EMBEDDING, vocabulary, hidden)
    for index in range(layer_count(config, "num_layers")):
        layer = f"transformer.encoder.layers.{index}"
        x = b.rms_norm(h, f"{layer}.input_layernorm", eps)
        q, k, v = b.linears(x, f"{layer}.self_attention.query_key_value", widths, bias=qkv_bias, repeats=repeats)
        x = b.attention(b.rope(q, rotation, head_dim), b.rope(k, rotation, head_dim), v, head_dim)
        h = b.add(h, b.linear(x, f"{layer}.self_attention.dense", hidden, bias=bias))

        x = b.rms_norm(h, f"{layer}.post_attention_layernorm", eps)
        gate, up = b.linears(x, f"{layer}.mlp.dense_h_to_4h", [mlp] * 2, bias=bias)
        x = b.elementwise("silu(gate) * up", gate=gate, up=up)
        h = b.add(h, b.linear(x, f"{layer}.mlp.dense_4h_to_h", hidden, bias=bias))

    b.linear(b.rms_norm(b.select(h), "transformer.encoder.final_layernorm", eps), _HEAD, vocabulary)
    ties = ((f"{_HEAD}.weight", f"{_EMBEDDING}.weight"),) if config.flag("tie_word_embeddings", False) else ()
    return b.program(config.count("seq_length", 2048), names=TensorNames(ties, unused=_UNUSED))


def _refuse_other_kinds(config: ModelConfig) -> None:
    if config.raw("position_encoding_2d") is not None or config.raw("inner_hidden_size"):
        raise CheckpointError(f"{config.origin} is of {REFUSED['chatglm']}")
    if config.raw("quantization_bit"):
        raise CheckpointError(
            f"{config.origin} sets quantization_bit, for ChatGLM's own integer format, which is not read. Use the "
            "16-bit checkpoint, with quantization='int8' or 'int4'."
        )
    for key, value in (_FIXED | {"pre_seq_len": None, "rope_scaling": None}).items():
        config.refuse(key, value)


def _rotation(config: ModelConfig, head_dim: int, vocabulary: int) -> rope.Rotation:
    """``rope_ratio`` multiplies the base, but ChatGLM2-6B-32K's code divides the positions by it.

    No setting tells the two apart. That model is known by its name, or by a ratio of 16 with the small vocabulary.
    """
    ratio, width = config.number("rope_ratio", 1), 2 * quotient(config, "kv_channels", head_dim, "four", 4)
    divides = "chatglm2" in str(config.raw("_name_or_path")).lower() or (ratio, vocabulary) == (16, 65024)
    return replace(rope.linear(width, 1e4, ratio) if divides else rope.linear(width, 1e4 * ratio), paired=True)
