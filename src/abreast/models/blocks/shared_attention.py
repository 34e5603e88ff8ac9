"""Gemma 4's attention, in which layers differ in their heads, and the last ones store no keys and values."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.blocks.decoder import Blocks
from abreast.models.rope_settings import rotation_and_context
from abreast.models.settings import quotient, sliding_layers
from abreast.options.kinds import MAPPING, whole
from abreast.program.op import Paged, Value
from abreast.program.rope import Rotation

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_BY_LAYER = "head_dim", "num_key_value_heads"


class SharedAttention:
    """Each layer from ``storing`` on reads the cache of the last layer before that, of its own type."""

    def __init__(self, b: Blocks) -> None:
        self._b, config = b, b.config
        if config.raw("rope_parameters") is None:
            config.stored = {**config.stored, "rope_parameters": _ROPES}
        self._slides = [*sliding_layers(config, lambda index: (index + 1) % 6 > 0)[:-1], False]
        self._window, self._bias = config.count("sliding_window"), config.flag("attention_bias", False)
        self._values_from_keys = config.flag("attention_k_eq_v", False)
        self._caches: dict[bool, Paged] = {}
        self.storing: int = len(b.layers) - config.get("num_kv_shared_layers", whole(0, len(b.layers)), 0)
        if set(self._slides[: self.storing]) != set(self._slides):
            raise CheckpointError(
                f"In {config.origin}, num_kv_shared_layers leaves a type of layer with no layer that stores its keys "
                "and values. Lower it. A model that drafts for another cannot run by itself."
            )
        parts = "k_proj", "v_proj", "k_norm"
        self.unused = [f"{layer}.self_attn.{part}.*" for layer in b.layers[self.storing :] for part in parts]
        """Published checkpoints hold these all the same."""

    def __call__(self, x: Value, index: int) -> Value:
        b, slides, name = self._b, self._slides[index], f"{self._b.layers[index]}.self_attn"
        head_dim, kv_heads = self._heads(index)
        rotation, _ = rotation_and_context(b.config, head_dim, "sliding_attention" if slides else "full_attention")
        q = self._linear(x, f"{name}.q_proj", b.heads * head_dim)
        if index < self.storing:
            k = v = self._linear(x, f"{name}.k_proj", kv_heads * head_dim)
            if slides or not self._values_from_keys:
                v = self._linear(x, f"{name}.v_proj", kv_heads * head_dim)
        q = self._turned(q, f"{name}.q_norm", head_dim, rotation)
        if index < self.storing:
            k, v = self._turned(k, f"{name}.k_norm", head_dim, rotation), b.norm(v, None, head_dim)
            self._caches[slides] = b.store(k, v, head_dim, b.heads // kv_heads, self._window if slides else None)
        if (cache := self._caches[slides]).head_dim != head_dim:
            b.config.refuse("per_layer_config")
        return self._linear(b.attend(q, cache, scale=1.0), f"{name}.o_proj", b.hidden)

    def _linear(self, x: Value, name: str, width: int) -> Value:
        return self._b.linear(x, name, width, bias=self._bias)

    def _turned(self, x: Value, norm: str, head_dim: int, rotation: Rotation) -> Value:
        return self._b.rope(self._b.norm(x, norm, head_dim), rotation, head_dim)

    def _heads(self, index: int) -> tuple[int, int]:
        """A layer's head size and KV heads. transformers now saves them by layer, in place of the two global keys."""
        b, config = self._b, self._b.config
        head_dim, kv_heads = b.head_dim, b.kv_heads
        if (layers := config.get("per_layer_config", MAPPING, None)) is not None:
            found = {str(key).lstrip("0"): own for key, own in layers.items()}.get(str(index).lstrip("0"), {})
            origin = f"per_layer_config in {config.origin}"
            layer = ModelConfig(MAPPING.check(origin, found, CheckpointError), origin)
            for key in sorted(layer.stored.keys() - _BY_LAYER):
                layer.refuse(key)
            head_dim, kv_heads = layer.count("head_dim", head_dim), layer.count("num_key_value_heads", kv_heads)
        elif not self._slides[index]:
            head_dim, fewer = config.count("global_head_dim"), config.count("num_global_key_value_heads", kv_heads)
            kv_heads = fewer if self._values_from_keys else kv_heads
        quotient(config, "num_attention_heads", b.heads, "a layer's number of KV heads", kv_heads)
        return head_dim, kv_heads
