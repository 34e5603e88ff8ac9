"""Gemma 4: Gemma 3 with wider heads in its global layers. Text only.

The small ones have an embedding for each layer, and last layers that read earlier layers' keys and values. The large
ones take the global layers' values from their keys' projection, and one has experts beside each MLP.
"""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models import gemma2
from abreast.models.blocks import Blocks
from abreast.models.blocks.decoder import WITH_TOWERS
from abreast.models.blocks.experts import gated_experts, route
from abreast.models.blocks.shared_attention import SharedAttention
from abreast.models.settings import activation, soft_cap
from abreast.options.kinds import whole
from abreast.program.op import Value
from abreast.program.program import Program

OTHER_TYPES = "gemma4_text", "gemma4_unified", "gemma4_unified_text"
_DEFAULTS = {**gemma2.DEFAULTS, "num_hidden_layers": 30, "vocab_size": 262144, "global_head_dim": 512}
_PLAIN = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}


def build(config: ModelConfig) -> Program:
    config.with_defaults(**_DEFAULTS, **(_UNIFIED if "unified" in config.raw("model_type") else _PLAIN))
    config.refuse("use_bidirectional_attention", "vision")  # among an image's tokens alone
    b, function = Blocks(config, rope=False), activation(config, "hidden_activation", "gelu_tanh")
    attention, own = SharedAttention(b), config.get("hidden_size_per_layer_input", whole(0))
    has_experts, double = config.flag("enable_moe_block", False), config.flag("use_double_wide_mlp", False)
    h, inputs = _embeddings(b, own)
    for index, layer in enumerate(b.layers):
        x = attention(b.norm(h, f"{layer}.input_layernorm"), index)
        h = b.add(h, b.norm(x, f"{layer}.post_attention_layernorm"))
        width = config.count("intermediate_size") * (2 if double and index >= attention.storing else 1)
        x = b.gated_mlp(b.norm(h, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp", width, function=function)
        if has_experts:
            x = b.add(b.norm(x, f"{layer}.post_feedforward_layernorm_1"), _experts(b, h, layer, function))
        x = b.norm(x, f"{layer}.post_feedforward_layernorm")
        if inputs:
            h = b.add(h, x)
            gate = b.linear(h, f"{layer}.per_layer_input_gate", own)
            x = b.gated(gate, b.columns(inputs, index * own, (index + 1) * own), function)
            x = b.norm(b.linear(x, f"{layer}.per_layer_projection", b.hidden), f"{layer}.post_per_layer_input_norm")
        h = b.elementwise("(x + y) * scale", x=h, y=x, scale=b.vector(f"{layer}.layer_scalar", 1))
    names = WITH_TOWERS._replace(unused=(*WITH_TOWERS.unused, "*vision_embedder.*", *attention.unused))
    return b.finish(h, soft_cap(config, "final_logit_softcapping", None), names, overflows_float16=True)


def _embeddings(b: Blocks, own: int) -> tuple[Value, Value | None]:
    """The usual one, and side by side those of the layers, which have ``own`` columns each."""
    if not own:
        return b.embedding(b.hidden**0.5), None
    rows, width = b.config.count("vocab_size_per_layer_input", 262144), own * len(b.layers)
    if rows < (vocabulary := b.config.count("vocab_size")):
        raise CheckpointError(
            f"In {b.config.origin}, vocab_size_per_layer_input ({rows}) is less than vocab_size ({vocabulary}), so "
            "some tokens have no embeddings for the layers. Resize both tables to the same number of rows."
        )
    stored, h = b.lookup("model.embed_tokens_per_layer", rows, width), b.embedding(b.hidden**0.5)
    # Dividing a norm's input by the root of the hidden size does the same as multiplying its epsilon by that size.
    x = b.linear(h, "model.per_layer_model_projection", width)
    x = b.rms_norm(x, "model.per_layer_projection_norm", b.eps * b.hidden, own)
    return h, b.elementwise("(x + y * root) * half", x=x, y=stored, root=own**0.5, half=0.5**0.5)


def _experts(b: Blocks, h: Value, layer: str, function: str) -> Value:
    gain, count = b.vector(f"{layer}.router.scale", b.hidden), b.config.count("num_experts")
    x = b.elementwise("x * gain * scale", x=b.norm(h, None), gain=gain, scale=b.hidden**-0.5)
    scales = b.vector(f"{layer}.router.per_expert_scale", count)
    routing = route(b, x, f"{layer}.router.proj", top_key="top_k_experts", normalise=True, scales=scales)
    x, width = b.norm(h, f"{layer}.pre_feedforward_layernorm_2"), b.config.count("moe_intermediate_size")
    x = gated_experts(b, x, routing, f"{layer}.experts", width, function=function)
    return b.norm(x, f"{layer}.post_feedforward_layernorm_2")
