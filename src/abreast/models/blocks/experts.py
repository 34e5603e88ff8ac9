"""Mixtures of experts."""

from typing import Any

from abreast.models.blocks.decoder import Blocks
from abreast.program.op import Value
from abreast.weights.view import Weight

_MOST_EXPERTS = 1024


def gated_experts(b: Blocks, x: Value, name: str, parts: tuple[str, str, str], width: int, **route: Any) -> Value:
    """``parts`` names an expert's gate, up and down layers. Further keywords are those of ``Route``."""
    config = b.config
    count = config.count("num_local_experts", config.count("num_experts", most=_MOST_EXPERTS), _MOST_EXPERTS)
    top = min(count, config.count("num_experts_per_tok", most=count))
    routing = b.route(b.linear(x, f"{name}.gate", count), top, **route)

    def layer(rows: Value, part: str, outputs: int) -> Value:
        names = (f"{name}.experts.{index}.{part}.weight" for index in range(count))
        return b.experts(rows, routing, [Weight.whole(each, outputs, rows.width) for each in names])

    rows = b.dispatch(x, routing)
    inner = b.gated(layer(rows, parts[0], width), layer(rows, parts[1], width))
    return b.mix(layer(inner, parts[2], x.width), routing)
