"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention without RoPE, an MLP, or experts."""

import math

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import plain_experts, route_v3
from abreast.models.blocks.recurrent import STEP_LIMITS, first_layers, mamba2
from abreast.models.settings import activation
from abreast.options.kinds import Kind, choice, list_of, whole
from abreast.program.op import Value
from abreast.program.program import Program
from abreast.weights.view import TensorNames

_KINDS = choice("mamba", "attention", "mlp", "moe", linear_attention="mamba", full_attention="attention")
_LIST = list_of(_KINDS, "a list of mamba, attention, mlp and moe")
_LETTERS = dict(zip("M*-E", _KINDS.choices, strict=True))
_PATTERN = Kind("a string of M, *, - and E", lambda text: [_KINDS.convert(_LETTERS.get(letter)) for letter in text])
_EMBEDDINGS = tuple((f"{start}.embeddings.", "model.embed_tokens.") for start in ("backbone", "model"))
_NAMES = TensorNames(prefixes=(*_EMBEDDINGS, ("backbone.", "model.")), unused=("mtp.*",))


def build(config: ModelConfig) -> Program:
    config.with_defaults(max_position_embeddings=4096, num_key_value_heads=8, conv_kernel=4, n_routed_experts=8)
    config.with_defaults(head_dim=config.count("attention_head_dim", 128), num_experts_per_tok=2, n_groups=8)
    config.refuse("sliding_window")
    kinds = _kinds(config)
    b = Blocks(config, eps=config.number("layer_norm_epsilon", 1e-5), rope=False)
    bias, h = config.flag("attention_bias", False), b.embedding()
    for layer, kind in zip(b.layers, kinds, strict=True):
        x, name = b.norm(h, f"{layer}.norm"), f"{layer}.mixer"
        if kind == "attention":
            x = b.self_attention(x, name, qkv_bias=bias, out_bias=bias)
        elif kind == "mlp":
            x = _mlp(b, x, name, config.count("intermediate_size"))
        else:
            x = _mamba(b, x, name) if kind == "mamba" else _mixture(b, x, name)
        h = b.add(h, x)
    return b.finish(h, names=_NAMES, norm="model.norm_f")


def _kinds(config: ModelConfig) -> list[str]:
    """Older configs spell them as a pattern, and newer ones may leave out their number."""
    key = next((key for key in ("layer_types", "layers_block_type") if config.raw(key)), "hybrid_override_pattern")
    kinds = config.get(key, _PATTERN if key.endswith("pattern") else _LIST)
    return first_layers(config.with_defaults(num_hidden_layers=max(1, len(kinds))), key, kinds)


def _formula(b: Blocks) -> str:
    return f"{activation(b.config, 'mlp_hidden_act', 'relu2')}(x)"


def _mlp(b: Blocks, x: Value, name: str, width: int) -> Value:
    bias = b.config.flag("mlp_bias", False)
    x = b.elementwise(_formula(b), x=b.linear(x, f"{name}.up_proj", width, bias=bias))
    return b.linear(x, f"{name}.down_proj", b.hidden, bias=bias)


def _mixture(b: Blocks, x: Value, name: str) -> Value:
    """The routed experts may work on a narrower latent."""
    config = b.config
    latent, bias = config.get("moe_latent_size", whole(1), None), config.flag("mlp_bias", False)
    routing = route_v3(b, x, f"{name}.gate")
    y = b.linear(x, f"{name}.fc1_latent_proj", latent, bias=bias) if latent else x
    y = plain_experts(b, y, routing, f"{name}.experts", config.count("moe_intermediate_size"), _formula(b))
    y = b.linear(y, f"{name}.fc2_latent_proj", b.hidden, bias=bias) if latent else y
    return b.add(y, _mlp(b, x, f"{name}.shared_experts", config.count("moe_shared_expert_intermediate_size")))


def _mamba(b: Blocks, x: Value, name: str) -> Value:
    """The oldest configs name several settings as Granite does."""
    config = b.config
    return mamba2(
        b,
        x,
        name,
        heads=config.count("mamba_num_heads", 128),
        dim=config.count("mamba_head_dim", 64),
        groups_key="mamba_n_groups" if config.raw("mamba_n_groups") else "n_groups",
        key_dim=config.count("ssm_state_size", 128),
        taps_key="mamba_d_conv" if config.raw("mamba_d_conv") else "conv_kernel",
        bias=config.flag("use_bias", False),
        conv_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
        function=activation(config, "mamba_hidden_act", "silu"),
        limits=config.get("mamba_dt_limit", STEP_LIMITS, config.get("time_step_limit", STEP_LIMITS, (0.0, math.inf))),
    )
