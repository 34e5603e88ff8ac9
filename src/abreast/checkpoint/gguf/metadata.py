"""A GGUF file's settings, read by type, and those that most architectures share, as config.json spells them."""

from pathlib import Path
from typing import Any

import numpy as np

from abreast.checkpoint.gguf.header import AGAIN, Header
from abreast.checkpoint.gguf.rows import widened
from abreast.checkpoint.model_config import REQUIRED
from abreast.core.errors import CheckpointError, brief
from abreast.options.kinds import SWITCH, TEXT, Kind, list_of, real, whole

Settings = dict[str, Any]
FACTOR_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_WIDEST, _MOST_HEADS, _MOST_LAYERS, _LONGEST = 1 << 20, 4096, 4096, 2**31 - 1
_COUNTS = list_of(whole(0, _LONGEST), "a whole number, or one for each layer")
_SWITCHES = list_of(SWITCH, "True or False for each layer")
_REMARKS = (
    *("vocab_size", "tensor_data_layout", "attention.value_length", "attention.value_length_swa"),
    *("feed_forward_length", "expert_feed_forward_length", "expert_shared_count", "full_attention_interval"),
    *("rope.scaling.finetuned", "attention.recurrent_layers", "deepstack_mapping", "n_deepstack_layers"),
)
"""They change nothing for text, or the tensors' names and shapes say the same."""


class Metadata:
    """Keys are given without the architecture's name, with which they begin in the file."""

    def __init__(self, path: Path, header: Header, architecture: str, has_data: bool) -> None:
        self.path, self._tensors, self._prefix, self._has_data = path, header.tensors, f"{architecture}.", has_data
        self._values, self._read = header.metadata, {self._prefix + key for key in _REMARKS}
        self.blocks = self.count("block_count", most=min(_MOST_LAYERS, len(header.tensors)))
        self.layers = range(self.blocks - self.get("nextn_predict_layers", whole(0, self.blocks - 1), 0))
        """Without those that predict further tokens."""

    def get(self, key: str, kind: Kind, default: Any = REQUIRED) -> Any:
        self._read.add(key := self._prefix + key)
        if (value := self._values.get(key)) is None:
            if default is REQUIRED:
                raise CheckpointError(f"{self.path} lacks the key {key}. {AGAIN}")
            return default
        return kind.check(f"{key} in {self.path}", plain(value), CheckpointError)

    def count(self, key: str, default: Any = REQUIRED, most: int = _WIDEST) -> Any:
        """It may be listed by layer, with 0 for those that lack the part. All others must agree."""
        if len(counts := set(self.get(key, _COUNTS, REQUIRED if default is REQUIRED else [])) - {0}) > 1:
            raise self.unsupported(key, "which differs between layers")
        if not counts and default is not REQUIRED:
            return default
        return whole(1, most).check(f"{self._prefix}{key} in {self.path}", max(counts, default=0), CheckpointError)

    def by_layer(self, key: str) -> list[int]:
        counts = self.get(key, _COUNTS)
        return self._one_each(key, counts * self.blocks if len(counts) == 1 else counts)

    def switches(self, key: str) -> list[bool] | None:
        found = self.get(key, _SWITCHES, None)
        return None if found is None else self._one_each(key, found)

    def _one_each(self, key: str, values: list[Any]) -> list[Any]:
        if len(values) < len(self.layers):
            raise CheckpointError(f"{self._prefix}{key} in {self.path} does not list each layer. {AGAIN}")
        return values[: len(self.layers)]

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        """To llama.cpp, 0 is the same as none."""
        number = self.get(key, real(0, 1e30), default)
        return number if default is REQUIRED else number or default

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, SWITCH, default))

    def ignore(self, *keys: str) -> None:
        self._read.update(self._prefix + key for key in keys)

    def unsupported(self, key: str, why: str = "which Abreast does not implement for this architecture") -> Exception:
        value = brief(plain(self._values.get(key := self._prefix + key)))
        return CheckpointError(f"{self.path} sets {key} to {value}, {why}. Use another model.")

    def unread(self) -> Settings:
        """What may change the maths. Keys that begin with prism describe rotated weights."""
        keys = (key for key in self._values if key.startswith((self._prefix, "prism.")) and key not in self._read)
        return {key: value for key in keys if (value := plain(self._values[key]))}

    def has(self, tensor: str, layer: int | None = None) -> bool:
        """Without a layer: in any, or outside them."""
        layers = self.layers if layer is None else [layer]
        return tensor in self._tensors or any(f"blk.{index}.{tensor}" in self._tensors for index in layers)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self._tensors:
            raise CheckpointError(f"{self.path} lacks the tensor {tensor}. {AGAIN}")
        return self._tensors[tensor].shape

    def factors(self, name: str) -> list[float]:
        """One of FACTOR_TENSORS. Before the file is downloaded, only their number is known."""
        if len(shape := self.shape(name)) != 1 or shape[0] > _MOST_HEADS:
            raise CheckpointError(f"{self.path} holds {name} with the shape {list(shape)}. {AGAIN}")
        return plain(widened(self._tensors[name]).ravel()) if self._has_data else [1.0] * shape[0]


def plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    items = value[: 2 * _MOST_LAYERS]
    return [float(str(item)) for item in items] if value.dtype.kind == "f" else items.tolist()


def decoder(m: Metadata, model_type: str, rope_width: int | None = None) -> Settings:
    """RoPE turns a share of ``rope_width`` columns, which are a head unless they are given."""
    if not m.flag("attention.causal", True):
        raise m.unsupported("attention.causal", "so it is a model that reads text and writes none")
    hidden, heads = m.count("embedding_length"), m.count("attention.head_count", most=_MOST_HEADS)
    head_dim = m.count("attention.key_length", max(1, hidden // heads), _MOST_HEADS)
    eps = m.number("attention.layer_norm_rms_epsilon", m.number("attention.layer_norm_epsilon", None) or REQUIRED)
    return {
        "model_type": model_type,
        "vocab_size": m.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "num_hidden_layers": len(m.layers),
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": m.get("context_length", whole(1, _LONGEST)),
        "tie_word_embeddings": not m.has("output.weight"),
        "attention_bias": m.has("attn_q.bias") or m.has("attn_qkv.bias"),
        "mlp_bias": m.has("ffn_up.bias") or m.has("ffn_up_shexp.bias"),
        "rope_parameters": _rope(m, rope_width or head_dim),
        **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "layernorm_epsilon"), eps),
    }


def uniform_decoder(m: Metadata, model_type: str, rope_width: int | None = None) -> Settings:
    """One whose layers all have the same sizes."""
    settings = decoder(m, model_type, rope_width)
    kv_heads = m.count("attention.head_count_kv", settings["num_attention_heads"], _MOST_HEADS)
    return settings | {"num_key_value_heads": kv_heads, "intermediate_size": m.count("feed_forward_length", None)}


def _rope(m: Metadata, width: int) -> Settings:
    turned = m.count("rope.dimension_count", width)
    share = 1.0 if turned == width else (turned + 0.5) / width  # so that it is not rounded down
    rope: Settings = {"rope_theta": m.number("rope.freq_base", 1e4), "partial_rotary_factor": share}
    kind = m.get("rope.scaling.type", TEXT, "linear")
    factor = m.number("rope.scaling.factor", m.number("rope.scale_linear", 1.0))
    gain = m.number("rope.scaling.yarn_attn_factor", m.number("rope.scaling.attn_factor", None))
    trained = {"original_max_position_embeddings": m.get("rope.scaling.original_context_length", whole(0), 0) or None}
    # Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE's factors are.
    divisors, long, short = FACTOR_TENSORS
    if m.has(long) or m.has(divisors):
        if factor != 1 and kind in ("linear", "yarn"):
            raise m.unsupported("rope.scaling.factor", "and has a factor for each frequency too")
        long, short = (long, short) if m.has(long) else (divisors, divisors)
        factors = {"long_factor": m.factors(long), "short_factor": m.factors(short), "attention_factor": gain or 1.0}
        return rope | trained | factors | {"rope_type": "longrope"}
    if kind == "yarn":
        betas = {f"beta_{end}": m.number(f"rope.scaling.yarn_beta_{end}", None) for end in ("fast", "slow")}
        rope |= {"truncate": m.get("rope.scaling.yarn_truncate", SWITCH, None), "attention_factor": gain}
        rope["extrapolation_factor"] = m.get("rope.scaling.yarn_ext_factor", real(-1), None)
        return rope | trained | betas | {"rope_type": "yarn", "factor": factor}
    if kind not in ("none", "linear"):
        raise m.unsupported("rope.scaling.type")
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {})


def windows(m: Metadata, period: int, default: int | None = None) -> Settings:
    """Unless the file lists the layers, all but each ``period``-th have the window."""
    window, key = m.count("attention.sliding_window", default, _LONGEST), "attention.sliding_window_pattern"
    pattern = m.get(key, Kind("a number, or a list", lambda value: value), period)
    if isinstance(pattern, list):
        slides = m.switches(key) or []
    else:
        period = m.count(key, len(m.layers) + 1 if pattern == 0 else period)
        slides = [(index + 1) % period > 0 for index in m.layers]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window, "layer_types": kinds}


def local_rope(m: Metadata, full: Settings, theta: float) -> Settings:
    """For a model whose layers with a window have a plain RoPE of their own."""
    local = {"rope_theta": m.number("rope.freq_base_swa", theta)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def experts(m: Metadata) -> Settings:
    first = next((index for index in m.layers if m.has("ffn_down_exps.weight", index)), 0)
    shared = m.count("expert_shared_feed_forward_length", None)
    if m.has("ffn_down_shexp.weight", first):
        shared = m.shape(f"blk.{first}.ffn_down_shexp.weight")[-1]
    return {
        "num_experts": m.count("expert_count"),
        "num_experts_per_tok": m.count("expert_used_count"),
        "moe_intermediate_size": m.shape(f"blk.{first}.ffn_down_exps.weight")[-1],
        "shared_expert_intermediate_size": shared,
    }


def deepseek_routing(m: Metadata, groups: int = 1, kept: int = 1) -> Settings:
    """``groups`` and ``kept`` are for a file that gives none. A router has a bias if it takes sigmoids."""
    usual = 2 if m.has("exp_probs_b.bias") else 1
    if m.count("expert_gating_func", usual) != usual:
        raise m.unsupported("expert_gating_func")
    if stored := m.count("expert_group_count", None):
        groups = kept = stored
    return {
        "n_group": groups,
        "topk_group": m.count("expert_group_used_count", kept),
        "n_shared_experts": m.count("expert_shared_count", 0),
        "first_k_dense_replace": m.count("leading_dense_block_count", 0),
        "routed_scaling_factor": m.number("expert_weights_scale", 1.0),
        "norm_topk_prob": m.flag("expert_weights_norm", False),
    }
