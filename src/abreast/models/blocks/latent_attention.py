"""Latent attention, under the names that DeepSeek gave its settings and tensors."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks.decoder import Blocks
from abreast.models.rope_settings import score_gain
from abreast.options.kinds import whole
from abreast.program import ops
from abreast.program.op import PagedLatent, Value
from abreast.weights.view import Weight

_LATENT_EPS = 1e-6
"""Of the two norms within the block, whatever ``rms_norm_eps`` is."""
_WIDEST = 4096


class LatentBlocks(Blocks):
    def __init__(self, config: ModelConfig, *, paired: bool, query_rank: int) -> None:
        """``query_rank`` is the family's default for ``q_lora_rank``, which is null for queries from one layer."""
        self.rope_dim = config.count("qk_rope_head_dim", 64)
        super().__init__(config, rope_dim=self.rope_dim, paired=paired)
        self.latent = config.count("kv_lora_rank", 512, _WIDEST)
        self.key_dim = config.count("qk_nope_head_dim", 128, _WIDEST)
        self.value_dim = config.count("v_head_dim", 128, _WIDEST)
        self.query_rank = config.nullable("q_lora_rank", whole(1), query_rank)
        self.bias = config.flag("attention_bias", False)
        self.scale = (self.key_dim + self.rope_dim) ** -0.5 * score_gain(config)

    def latent_attention(self, x: Value, name: str) -> Value:
        """Each head's rows of ``kv_b_proj`` make its key from the latent, and then its value."""
        assert self.rotation
        widths = [self.key_dim, self.rope_dim]
        # The layers that read x come together, so that they are one stage.
        latent, key = self.linears(x, f"{name}.kv_a_proj_with_mqa", [self.latent, self.rope_dim], bias=self.bias)
        if self.query_rank:
            x = self.linear(x, f"{name}.q_a_proj", self.query_rank, bias=self.bias)
            x = self.rms_norm(x, f"{name}.q_a_layernorm", _LATENT_EPS)
        projection = f"{name}.q_b_proj" if self.query_rank else f"{name}.q_proj"
        query, rotated = self.linears(x, projection, widths, bias=False, repeats=self.heads)

        cache = PagedLatent(self.new_layer(), 1, self.latent + self.rope_dim, latent=self.latent)
        latent = self.rms_norm(latent, f"{name}.kv_a_layernorm", _LATENT_EPS)
        rotated, key = (self.rope(each, self.rotation, self.rope_dim) for each in (rotated, key))
        self.append(ops.StoreLatent(latent, key, cache))

        period = self.key_dim + self.value_dim
        stored = Weight.whole(f"{name}.kv_b_proj.weight", self.heads * period, self.latent)
        heads = [stored.part(start, start + period) for start in range(0, self.heads * period, period)]
        query = self._by_head(query, [head.part(0, self.key_dim).T for head in heads])
        x = self.emit(ops.AttendLatent, query.width, query, rotated, cache, self.scale)
        x = self._by_head(x, [head.part(self.key_dim, period) for head in heads])
        return self.linear(x, f"{name}.o_proj", self.hidden, bias=self.bias)

    def _by_head(self, x: Value, matrices: list[Weight]) -> Value:
        return self.emit(ops.HeadLinear, self.heads * len(matrices[0].rows), x, tuple(matrices))
