"""Command R and Aya: layer norms, attention beside the MLP, paired RoPE and scaled logits."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.program.op import Value
from abreast.program.program import Program


class CohereBlocks(Blocks):
    def __init__(self, config: ModelConfig) -> None:
        config.with_defaults(max_position_embeddings=8192, tie_word_embeddings=True)
        super().__init__(config, eps=config.number("layer_norm_eps", 1e-5), paired=True)
        # The first Command R gives its trained length, and its real one under this key.
        self.context = max(self.context, config.count("model_max_length", 1))

    def norm(self, x: Value, name: str | None, width: int | None = None) -> Value:
        return self.layer_norm(x, str(name), self.eps, width, bias=False)

    def layer(self, h: Value, name: str, window: int | None = None, rope: bool = True) -> Value:
        bias, qk_norm = self.config.flag("attention_bias", False), self.config.flag("use_qk_norm", False)
        x = self.norm(h, f"{name}.input_layernorm")
        attended = self.self_attention(
            x, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm=qk_norm, rope=rope, window=window
        )
        return self.elementwise("x + y + z", x=h, y=attended, z=self.gated_mlp(x, f"{name}.mlp"))


def build(config: ModelConfig) -> Program:
    config.refuse("sliding_window")
    b = CohereBlocks(config.with_defaults(rope_theta=5e5))
    h = b.embedding()
    for name in b.layers:
        h = b.layer(h, name)
    return b.finish(h, scale=config.number("logit_scale", 0.0625))
