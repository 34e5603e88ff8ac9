"""Llama 2, Llama 3 and SmolLM2, and the decoder that its kin vary."""

from collections.abc import Callable, Sequence

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.settings import MOST_LAYERS, activation, quotient, rotation_and_context
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.refuse("sliding_window")
    bias = config.flag("attention_bias", False)
    return decoder(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def decoder(
    config: ModelConfig,
    *,
    qkv_bias: bool,
    out_bias: bool,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    windows: Sequence[int | None] = (),
    mixture: Callable[[Builder, Value, int], Value | None] | None = None,
    default_head_dim: int | None = None,
    default_context: int = 2048,
    default_eps: float = 1e-6,
    default_theta: float = 10000.0,
) -> Program:
    """``mixture`` gives what takes the place of a layer's MLP, or None."""
    hidden, mlp, vocabulary = (config.count(key) for key in ("hidden_size", "intermediate_size", "vocab_size"))
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    quotient(config, "num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = config.count("head_dim", default_head_dim or max(1, hidden // heads))
    eps = config.number("rms_norm_eps", default_eps)
    function = activation(config, "hidden_act", "silu")
    rotation, context = rotation_and_context(config, head_dim, default_context, default_theta)

    b = Builder()
    h = b.embed("model.embed_tokens", vocabulary, hidden)
    for index in range(config.count("num_hidden_layers", most=MOST_LAYERS)):
        layer = f"model.layers.{index}"
        x = b.rms_norm(h, f"{layer}.input_layernorm", eps)
        q = b.linear(x, f"{layer}.self_attn.q_proj", heads * head_dim, bias=qkv_bias)
        k = b.linear(x, f"{layer}.self_attn.k_proj", kv_heads * head_dim, bias=qkv_bias)
        v = b.linear(x, f"{layer}.self_attn.v_proj", kv_heads * head_dim, bias=qkv_bias)
        if qk_norm:
            q = b.rms_norm(q, f"{layer}.self_attn.q_norm", eps, head_dim)
            k = b.rms_norm(k, f"{layer}.self_attn.k_norm", eps, head_dim)
        q, k = b.rope(q, rotation), b.rope(k, rotation)
        x = b.attention(q, k, v, head_dim, window=windows[index] if windows else None)
        h = b.add(h, b.linear(x, f"{layer}.self_attn.o_proj", hidden, bias=out_bias))

        x = b.rms_norm(h, f"{layer}.post_attention_layernorm", eps)
        if mixture and (mixed := mixture(b, x, index)):
            h = b.add(h, mixed)
            continue
        gate = b.linear(x, f"{layer}.mlp.gate_proj", mlp, bias=mlp_bias)
        up = b.linear(x, f"{layer}.mlp.up_proj", mlp, bias=mlp_bias)
        h = b.add(h, b.linear(b.activation(function, gate, up), f"{layer}.mlp.down_proj", hidden, bias=mlp_bias))

    b.linear(b.rms_norm(b.select(h), "model.norm", eps), "lm_head", vocabulary)
    if config.flag("tie_word_embeddings", False):
        b.tie("lm_head", "model.embed_tokens")
    return b.program(context)
