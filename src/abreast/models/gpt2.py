"""GPT-2: learned positions, layer norms, and matrices stored as inputs by outputs."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.settings import activation, layer_count, quotient
from abreast.program.builder import Builder
from abreast.program.program import Program
from abreast.weights.view import TensorNames


def build(config: ModelConfig) -> Program:
    hidden, vocabulary, context = config.count("n_embd"), config.count("vocab_size"), config.count("n_positions", 1024)
    head_dim = quotient(config, "n_embd", hidden, "n_head", config.count("n_head"))
    mlp = config.count("n_inner", 4 * hidden)
    eps = config.number("layer_norm_epsilon", 1e-5)
    function = activation(config, "activation_function", "gelu_tanh")
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

    b = Builder()
    h = b.embed("transformer.wte", vocabulary, hidden)
    h = b.add(h, b.embed("transformer.wpe", context, hidden, by="positions"))
    for index in range(layer_count(config, "n_layer")):
        layer = f"transformer.h.{index}"
        x = b.layer_norm(h, f"{layer}.ln_1", eps)
        q, k, v = b.linears(x, f"{layer}.attn.c_attn", [hidden] * 3, bias=True, transposed=True)
        x = b.attention(q, k, v, head_dim, scale=scale / (index + 1) if by_depth else scale)
        h = b.add(h, b.linear(x, f"{layer}.attn.c_proj", hidden, bias=True, transposed=True))

        x = b.linear(b.layer_norm(h, f"{layer}.ln_2", eps), f"{layer}.mlp.c_fc", mlp, bias=True, transposed=True)
        x = b.elementwise(f"{function}(x)", x=x)
        h = b.add(h, b.linear(x, f"{layer}.mlp.c_proj", hidden, bias=True, transposed=True))

    b.linear(b.layer_norm(b.select(h), "transformer.ln_f", eps), "lm_head", vocabulary)
    ties = (("lm_head.weight", "transformer.wte.weight"),) if config.flag("tie_word_embeddings", True) else ()
    return b.program(context, names=TensorNames(ties, unused=("*.attn.bias", "*.attn.masked_bias")))
