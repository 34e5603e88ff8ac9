"""GPT-NeoX and Pythia: layer norms, attention beside the MLP, partial RoPE, and one projection fused by head."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.rope_settings import rotation_and_context
from abreast.models.settings import activation, layer_count, quotient
from abreast.program.builder import Builder
from abreast.program.program import Program
from abreast.weights.view import TensorNames

_ROPE_KEYS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("rotary_pct", "partial_rotary_factor"),
}


def build(config: ModelConfig) -> Program:
    hidden, mlp, vocabulary = (config.count(key) for key in ("hidden_size", "intermediate_size", "vocab_size"))
    heads = config.count("num_attention_heads")
    head_dim = quotient(config, "hidden_size", hidden, "num_attention_heads", heads)
    eps, function = config.number("layer_norm_eps", 1e-5), activation(config, "hidden_act", "gelu")
    bias, parallel = config.flag("attention_bias", True), config.flag("use_parallel_residual", True)
    rotation, context = rotation_and_context(config.with_defaults(rotary_pct=0.25), head_dim, None, **_ROPE_KEYS)

    b = Builder()
    h = b.embed("gpt_neox.embed_in", vocabulary, hidden)
    for index in range(layer_count(config)):
        layer = f"gpt_neox.layers.{index}"
        x = b.layer_norm(h, f"{layer}.input_layernorm", eps)
        q, k, v = b.linears(x, f"{layer}.attention.query_key_value", [head_dim] * 3, bias=bias, repeats=heads)
        x = b.attention(b.rope(q, rotation, head_dim), b.rope(k, rotation, head_dim), v, head_dim)
        attended = b.add(h, b.linear(x, f"{layer}.attention.dense", hidden, bias=bias))

        x = b.layer_norm(h if parallel else attended, f"{layer}.post_attention_layernorm", eps)
        x = b.elementwise(f"{function}(x)", x=b.linear(x, f"{layer}.mlp.dense_h_to_4h", mlp, bias=True))
        h = b.add(attended, b.linear(x, f"{layer}.mlp.dense_4h_to_h", hidden, bias=True))

    b.linear(b.layer_norm(b.select(h), "gpt_neox.final_layer_norm", eps), "embed_out", vocabulary)
    ties = (("embed_out.weight", "gpt_neox.embed_in.weight"),) if config.flag("tie_word_embeddings", False) else ()
    names = TensorNames(ties, (("lm_head.", "embed_out."),), unused=("*.attention.bias", "*.attention.masked_bias"))
    return b.program(context, names=names)
