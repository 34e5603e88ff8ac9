"""The blocks that most families share, under the names that transformers gives their settings and tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.rope_settings import PARTIAL, QUERY_RAMP, rotation_and_context
from abreast.models.settings import activation, layer_count, quotient
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.program import Program
from abreast.program.rope import Rotation
from abreast.weights.view import TensorNames

WITH_TOWERS = TensorNames(
    prefixes=(("model.language_model.", "model."), ("language_model.model.", "model."), ("language_model.", "")),
    unused=(
        *("*vision_tower.*", "*audio_tower.*", "visual.*", "model.visual.*"),
        *("*multi_modal_projector.*", "*embed_vision.*", "*embed_audio.*"),
    ),
)
"""For a checkpoint that also takes images or sound, and of which the language model alone runs."""


class Blocks(Builder):
    """A family gives the config its own defaults first, and then writes its layer loop with these."""

    def __init__(
        self,
        config: ModelConfig,
        gain_plus: float = 0.0,
        layer_type: str | None = None,
        *,
        eps: float | None = None,
        rope: bool = True,
        rope_dim: int | None = None,
        partial: bool = False,
        paired: bool = False,
        ramp: bool = False,
    ) -> None:
        """``gain_plus`` is added to the gain of each norm. ``layer_type`` chooses among several RoPE settings.

        RoPE turns ``rope_dim`` columns, or a head, or if it is ``partial`` the share that the config gives.
        """
        super().__init__()
        self.config, self._gain_plus = config, gain_plus
        self.eps = config.number("rms_norm_eps", 1e-6) if eps is None else eps
        self.hidden, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        quotient(config, "num_attention_heads", self.heads, "num_key_value_heads", self.kv_heads)
        self.head_dim = config.count("head_dim", max(1, self.hidden // self.heads))
        self.rotation: Rotation | None = None
        self.context = config.count("max_position_embeddings", 2048)
        if rope:
            outside = (PARTIAL if partial else {}) | (QUERY_RAMP if ramp else {})
            rotation, self.context = rotation_and_context(config, rope_dim or self.head_dim, layer_type, **outside)
            self.rotation = replace(rotation, paired=paired)
        self.layers = [f"model.layers.{index}" for index in range(layer_count(config))]

    def embedding(self, scale: float = 1.0) -> Value:
        return self.scaled(self.embed("model.embed_tokens", self.config.count("vocab_size"), self.hidden), scale)

    def norm(self, x: Value, name: str | None, width: int | None = None) -> Value:
        return self.rms_norm(x, name, self.eps, width, self._gain_plus)

    def residual(self, h: Value, branch: Value, scale: float = 1.0) -> Value:
        return self.add(h, branch) if scale == 1 else self.elementwise("x + y * scale", x=h, y=branch, scale=scale)

    def qkv(self, x: Value, name: str, bias: bool = False, fused: str | None = None) -> list[Value]:
        """From three layers, or from the ``fused`` one that holds them side by side."""
        widths = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]
        if fused:
            return self.linears(x, f"{name}.{fused}", widths, bias=bias)
        return [self.linear(x, f"{name}.{it}_proj", width, bias=bias) for it, width in zip("qkv", widths, strict=True)]

    def self_attention(
        self,
        x: Value,
        name: str,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool | Literal["row"] = False,
        norms: tuple[str, str] = ("q_norm", "k_norm"),
        rotation: Rotation | None = None,
        rope: bool = True,
        fused: str | None = None,
        gated: bool = False,
        out: str = "o_proj",
        **attention: Any,
    ) -> Value:
        """Queries and keys are normed by head, or over the whole "row". Further keywords are those of ``attention``.

        If it is ``gated``, ``q_proj`` holds each head's query and then the gate of its result.
        """
        if gated:
            q, gate = self.linears(x, f"{name}.q_proj", [self.head_dim] * 2, bias=qkv_bias, repeats=self.heads)
            k, v = (self.linear(x, f"{name}.{it}_proj", self.kv_heads * self.head_dim, bias=qkv_bias) for it in "kv")
        else:
            q, k, v = self.qkv(x, name, qkv_bias, fused)
        if qk_norm:
            run = None if qk_norm == "row" else self.head_dim
            q, k = self.norm(q, f"{name}.{norms[0]}", run), self.norm(k, f"{name}.{norms[1]}", run)
        if rope and (rotation := rotation or self.rotation):
            q, k = self.rope(q, rotation, self.head_dim), self.rope(k, replace(rotation, ramp=None), self.head_dim)
        x = self.attention(q, k, v, self.head_dim, **attention)
        if gated:
            x = self.elementwise("x * sigmoid(gate)", x=x, gate=gate)
        return self.linear(x, f"{name}.{out}", self.hidden, bias=out_bias)

    def gated_mlp(
        self,
        x: Value,
        name: str,
        width: int | None = None,
        *,
        bias: bool = False,
        function: str | None = None,
        parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Value:
        """Of two ``parts``, the first holds the gate and the up projection side by side."""
        width = width or self.config.count("intermediate_size")
        if len(parts) == 2:
            gate, up = self.linears(x, f"{name}.{parts[0]}", [width] * 2, bias=bias)
        else:
            gate, up = (self.linear(x, f"{name}.{part}", width, bias=bias) for part in parts[:2])
        return self.linear(self.gated(gate, up, function), f"{name}.{parts[-1]}", self.hidden, bias=bias)

    def gated(self, gate: Value, up: Value, function: str | None = None) -> Value:
        function = function or activation(self.config, "hidden_act", "silu")
        return self.elementwise(f"{function}(gate) * up", gate=gate, up=up)

    def finish(
        self,
        h: Value,
        cap: float | None = None,
        names: TensorNames | None = None,
        *,
        scale: float = 1.0,
        norm: str = "model.norm",
        **settings: Any,
    ) -> Program:
        """Adds the last norm and the head, whose logits may have a ``scale`` and a soft ``cap``."""
        # The head is linear, so the scale goes on its input, which is far narrower.
        x = self.scaled(self.norm(self.select(h), norm), scale)
        logits = self.linear(x, "lm_head", self.config.count("vocab_size"))
        if cap:
            self.elementwise("cap * tanh(x / cap)", x=logits, cap=cap)
        tied = self.config.flag("tie_word_embeddings", False)
        ties = (("lm_head.weight", "model.embed_tokens.weight"),) if tied else ()
        return self.program(self.context, names=(names or TensorNames())._replace(ties=ties), **settings)
