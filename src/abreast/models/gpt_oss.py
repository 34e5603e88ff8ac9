"""gpt-oss: attention with sinks and in every other layer a window, and experts with biases and a clamped gate."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import route
from abreast.models.settings import windows
from abreast.options.kinds import MAPPING
from abreast.program.op import Routing, Value
from abreast.program.program import Program
from abreast.weights.view import Weight

_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "num_local_experts": 128, "num_experts_per_tok": 4}
_DEFAULTS |= {"max_position_embeddings": 131072}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_GATED = "minimum(gate, limit) * sigmoid(alpha * minimum(gate, limit)) * (clamp(up, -limit, limit) + 1)"
_Layer = list[tuple[Weight, Weight]]
"""Each expert's matrix and bias."""


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(**_DEFAULTS, rope_theta=150000.0, rope_parameters=_YARN, rms_norm_eps=1e-5))
    bias = config.flag("attention_bias", True)
    h = b.embedding()
    for layer, window in zip(b.layers, windows(config, 128, lambda index: index % 2 == 0), strict=True):
        x, sinks = b.norm(h, f"{layer}.input_layernorm"), b.vector(f"{layer}.self_attn.sinks", b.heads).in_float32()
        h = b.add(
            h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, window=window, sinks=sinks)
        )
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        routing = route(b, x, f"{layer}.mlp.router", router_bias=True, normalise=True)
        h = b.add(h, _experts(b, x, routing, f"{layer}.mlp.experts"))
    return b.finish(h, overflows_float16=True)


def _experts(b: Blocks, x: Value, routing: Routing, name: str) -> Value:
    config, experts = b.config, range(routing.width)
    width = config.count("intermediate_size")

    def stacked(part: str, outputs: int, inputs: int) -> _Layer:
        matrices = (f"{name}.{part}", len(experts), inputs, outputs)
        biases = (f"{name}.{part}_bias", len(experts), outputs)
        return [
            (Weight.whole(*matrices, transposed=True, expert=it), Weight.whole(*biases, expert=it)) for it in experts
        ]

    def apart(part: str, outputs: int, inputs: int) -> _Layer:
        modules = (f"{name}.{index}.{part}" for index in experts)
        return [(Weight.whole(f"{it}.weight", outputs, inputs), b.vector(f"{it}.bias", outputs)) for it in modules]

    def multiply(rows: Value, layer: _Layer) -> Value:
        matrices, biases = zip(*layer, strict=True)
        return b.experts(rows, routing, matrices, biases=biases)

    # Tools that quantize in other formats than MXFP4 first make a linear layer of each part of each expert.
    if config.get("quantization_config", MAPPING, {}).get("quant_method", "mxfp4") == "mxfp4":
        both, down = stacked("gate_up_proj", 2 * width, x.width), stacked("down_proj", x.width, width)
        gate, up = ([(one.regrouped((odd,), 2), other.regrouped((odd,), 2)) for one, other in both] for odd in (0, 1))
    else:
        gate, up = (apart(part, width, x.width) for part in ("gate_proj", "up_proj"))
        down = apart("down_proj", x.width, width)
    rows = b.dispatch(x, routing)
    limit, alpha = config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
    inner = b.elementwise(_GATED, gate=multiply(rows, gate), up=multiply(rows, up), limit=limit, alpha=alpha)
    return b.mix(multiply(inner, down), routing)
