"""The blocks that most families share, under the names that transformers gives their settings and tensors."""

from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.rope_settings import rotation_and_context
from abreast.models.settings import activation, layer_count, quotient
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.program import Program
from abreast.program.rope import Rotation
from abreast.weights.view import TensorNames


class Blocks(Builder):
    """A family gives the config its own defaults first, and then writes its layer loop with these."""

    def __init__(self, config: ModelConfig, gain_plus: float = 0.0, layer_type: str | None = None) -> None:
        """``gain_plus`` is added to the gain of each norm. ``layer_type`` chooses among several RoPE settings."""
        super().__init__()
        self.config, self._gain_plus = config, gain_plus
        self.hidden, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        quotient(config, "num_attention_heads", self.heads, "num_key_value_heads", self.kv_heads)
        self.head_dim = config.count("head_dim", max(1, self.hidden // self.heads))
        self.rotation, self.context = rotation_and_context(config, self.head_dim, layer_type)
        self.layers = [f"model.layers.{index}" for index in range(layer_count(config))]

    def embedding(self) -> Value:
        return self.embed("model.embed_tokens", self.config.count("vocab_size"), self.hidden)

    def norm(self, x: Value, name: str, width: int | None = None) -> Value:
        return self.rms_norm(x, name, self.config.number("rms_norm_eps", 1e-6), width, self._gain_plus)

    def self_attention(
        self,
        x: Value,
        name: str,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        rotation: Rotation | None = None,
        **attention: Any,
    ) -> Value:
        """Further keywords are those of ``attention``."""
        q = self.linear(x, f"{name}.q_proj", self.heads * self.head_dim, bias=qkv_bias)
        k = self.linear(x, f"{name}.k_proj", self.kv_heads * self.head_dim, bias=qkv_bias)
        v = self.linear(x, f"{name}.v_proj", self.kv_heads * self.head_dim, bias=qkv_bias)
        if qk_norm:
            q, k = self.norm(q, f"{name}.q_norm", self.head_dim), self.norm(k, f"{name}.k_norm", self.head_dim)
        q, k = (self.rope(each, rotation or self.rotation, self.head_dim) for each in (q, k))
        x = self.attention(q, k, v, self.head_dim, **attention)
        return self.linear(x, f"{name}.o_proj", self.hidden, bias=out_bias)

    def gated_mlp(
        self, x: Value, name: str, width: int | None = None, *, bias: bool = False, function: str | None = None
    ) -> Value:
        width = width or self.config.count("intermediate_size")
        gate, up = (self.linear(x, f"{name}.{part}_proj", width, bias=bias) for part in ("gate", "up"))
        return self.linear(self.gated(gate, up, function), f"{name}.down_proj", self.hidden, bias=bias)

    def gated(self, gate: Value, up: Value, function: str | None = None) -> Value:
        function = function or activation(self.config, "hidden_act", "silu")
        return self.elementwise(f"{function}(gate) * up", gate=gate, up=up)

    def finish(self, h: Value, cap: float | None = None, names: TensorNames | None = None, **settings: Any) -> Program:
        """Adds the last norm and the head, whose logits may have a soft ``cap``."""
        logits = self.linear(self.norm(self.select(h), "model.norm"), "lm_head", self.config.count("vocab_size"))
        if cap:
            self.elementwise("cap * tanh(x / cap)", x=logits, cap=cap)
        tied = self.config.flag("tie_word_embeddings", False)
        ties = (("lm_head.weight", "model.embed_tokens.weight"),) if tied else ()
        return self.program(self.context, names=(names or TensorNames())._replace(ties=ties), **settings)
