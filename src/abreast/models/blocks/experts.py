"""Mixtures of experts. They are named one by one here, also for a checkpoint that stacks them."""

from collections.abc import Callable
from typing import Any

from abreast.core.errors import CheckpointError
from abreast.models.blocks.decoder import Blocks
from abreast.models.settings import quotient
from abreast.options.kinds import choice, list_of, whole
from abreast.program.op import Routing, Value
from abreast.weights.view import Weight

_MOST_EXPERTS = 1024
_COUNT_KEYS = "num_local_experts", "n_routed_experts", "num_experts"
_PARTS = "gate_proj", "up_proj", "down_proj"


def expert_count(b: Blocks) -> int:
    """Under any of its three names. The family's default is that of ``num_experts``, or of the name that it uses."""
    given = [key for key in _COUNT_KEYS if b.config.raw(key) is not None]
    keys = [key for key in given if key in b.config.overrides] or given
    keys += [key for key in _COUNT_KEYS if key in b.config.defaults]
    return b.config.count((*keys, "num_experts")[0], most=_MOST_EXPERTS)


def route(
    b: Blocks, x: Value, name: str, *, router_bias: bool = False, top_key: str = "num_experts_per_tok", **settings: Any
) -> Routing:
    """``name`` is the router's linear layer. Further keywords are those of ``Route``.

    A softmax over the chosen experts alone is the softmax over all of them, with ``normalise``.
    """
    count = expert_count(b)
    top = min(count, b.config.count(top_key, most=count))
    if top == count:  # every token takes every expert, whatever the groups
        settings = {key: value for key, value in settings.items() if key not in ("groups", "kept_groups")}
    groups, kept = settings.get("groups", 1), settings.get("kept_groups", 1)
    if kept > groups or kept * quotient(b.config, "the number of experts", count, "n_group", groups) < top:
        raise CheckpointError(
            f"In {b.config.origin}, topk_group ({kept}) must be at most n_group ({groups}), and so many groups must "
            f"hold the {top} experts that a token takes. Fix it."
        )
    return b.route(b.linear(x, name, count, bias=router_bias), top, **settings)


def route_v2(b: Blocks, x: Value, name: str) -> Routing:
    """DeepSeek-V2's: a softmax, and groups by their best expert. The factor stands in place of normalising."""
    config = b.config
    config.refuse("scoring_func", "softmax")
    config.refuse("norm_topk_prob", False)  # its makers' code normalises then, and transformers does not
    grouped = config.get("topk_method", choice("greedy", "group_limited_greedy"), "greedy") != "greedy"
    groups = _groups(b) if grouped else {}
    return route(b, x, name, normalise=False, factor=config.number("routed_scaling_factor", 1.0), **groups)


def route_v3(b: Blocks, x: Value, name: str) -> Routing:
    """DeepSeek-V3's: sigmoids, a bias that counts only in the choice, and groups by their best two experts."""
    config = b.config
    config.refuse("scoring_func", "sigmoid")
    config.refuse("topk_method", "noaux_tc")
    bias = Weight.whole(f"{name}.e_score_correction_bias", expert_count(b)).in_float32()
    normalise, factor = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1.0)
    return route(b, x, name, scoring="sigmoid", bias=bias, normalise=normalise, factor=factor, **_groups(b))


def _groups(b: Blocks) -> dict[str, Any]:
    groups, kept = b.config.count("n_group", 1), b.config.count("topk_group", 1)
    return {} if groups == kept else {"groups": groups, "kept_groups": kept}


def _layer(b: Blocks, rows: Value, routing: Routing, name: str, part: str, outputs: int) -> Value:
    names = (f"{name}.{index}.{part}.weight" for index in range(routing.width))
    return b.experts(rows, routing, [Weight.whole(each, outputs, rows.width) for each in names])


def gated_experts(
    b: Blocks,
    x: Value,
    routing: Routing,
    name: str,
    width: int,
    parts: tuple[str, str, str] = _PARTS,
    function: str | None = None,
) -> Value:
    """``name`` ends in ``.experts``, and ``parts`` names an expert's gate, up and down layers."""
    rows = b.dispatch(x, routing)
    gate, up = (_layer(b, rows, routing, name, part, width) for part in parts[:2])
    return b.mix(_layer(b, b.gated(gate, up, function), routing, name, parts[2], x.width), routing)


def plain_experts(b: Blocks, x: Value, routing: Routing, name: str, width: int, formula: str) -> Value:
    """Experts without a gate, whose activation is a ``formula`` of x."""
    inner = b.elementwise(formula, x=_layer(b, b.dispatch(x, routing), routing, name, "up_proj", width))
    return b.mix(_layer(b, inner, routing, name, "down_proj", x.width), routing)


def qwen_sparse_layers(b: Blocks) -> list[bool]:
    """The others have a plain MLP."""
    plain = b.config.get("mlp_only_layers", list_of(whole(0), "a list of layers"), [])
    every = b.config.count("decoder_sparse_step", 1)
    return [index not in plain and (index + 1) % every == 0 for index in range(len(b.layers))]


def qwen_mixture(b: Blocks, x: Value, name: str, *, shared: bool = True) -> Value:
    """With ``shared``, one more expert takes every token, behind a gate of its own."""
    config, own = b.config, f"{name}.shared_expert"
    if shared:
        finish = _shared_expert(b, x, own, config.count("shared_expert_intermediate_size"))
        gate = b.linear(x, f"{own}_gate", 1)
    routing = route(b, x, f"{name}.gate", normalise=config.flag("norm_topk_prob", False))
    mixed = gated_experts(b, x, routing, f"{name}.experts", config.count("moe_intermediate_size"))
    return b.elementwise("mixed + sigmoid(gate) * own", mixed=mixed, gate=gate, own=finish()) if shared else mixed


def deepseek_mixture(b: Blocks, x: Value, name: str, router: Callable[[Blocks, Value, str], Routing]) -> Value:
    """The shared experts take every token, and are stored as one wide MLP."""
    width, shared = b.config.count("moe_intermediate_size"), b.config.get("n_shared_experts", whole(0), 0)
    finish = _shared_expert(b, x, f"{name}.shared_experts", width * shared) if shared else None
    mixed = gated_experts(b, x, router(b, x, f"{name}.gate"), f"{name}.experts", width)
    return b.add(mixed, finish()) if finish else mixed


def _shared_expert(b: Blocks, x: Value, name: str, width: int) -> Callable[[], Value]:
    """Emits its first two layers, which then run in one stage with the router. The result emits the rest."""
    gate, up = (b.linear(x, f"{name}.{part}_proj", width) for part in ("gate", "up"))
    return lambda: b.linear(b.gated(gate, up), f"{name}.down_proj", x.width)
