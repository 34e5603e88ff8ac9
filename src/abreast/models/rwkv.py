"""RWKV-4: no attention. Each layer mixes a token with the one before, and keeps a decaying mean of its values."""

from collections.abc import Sequence

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.settings import layer_count
from abreast.options.kinds import whole
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.ops import Conv, Wkv
from abreast.program.program import Program
from abreast.weights.view import TensorNames, Weight

_LAST_EPS = 1e-5


def build(config: ModelConfig) -> Program:
    """As in transformers, the residual is halved after every ``rescale_every`` layers, and later branches shrink with
    it. That keeps it within float16, and changes nothing but the weight of the norms' epsilon."""
    hidden, vocabulary = config.count("hidden_size"), config.count("vocab_size")
    inner, mlp = config.count("attention_hidden_size", hidden), config.count("intermediate_size", 4 * hidden)
    eps, every = config.number("layer_norm_epsilon", 1e-5), config.get("rescale_every", whole(0), 6)

    b = Builder()
    h, scale = b.layer_norm(b.embed("rwkv.embeddings", vocabulary, hidden), "rwkv.blocks.0.pre_ln", eps), 1.0
    for index in range(layer_count(config)):
        layer = f"rwkv.blocks.{index}"
        x, name = b.layer_norm(h, f"{layer}.ln1", eps), f"{layer}.attention"
        gate, keys, values = _mixed(b, x, name, (("receptance", inner), ("key", inner), ("value", inner)))
        rate, bonus = (Weight.whole(f"{name}.time_{part}", inner).in_float32() for part in ("decay", "first"))
        x = b.emit(Wkv, inner, keys, values, b.new_layer(), rate, bonus)
        x = b.elementwise("sigmoid(gate) * x * scale", gate=gate, x=x, scale=scale)
        h = b.add(h, b.linear(x, f"{name}.output", hidden))

        x, name = b.layer_norm(h, f"{layer}.ln2", eps), f"{layer}.feed_forward"
        gate, x = _mixed(b, x, name, (("receptance", hidden), ("key", mlp)))
        x = b.linear(b.elementwise("relu2(x) * scale", x=x, scale=scale), f"{name}.value", hidden)
        h = b.elementwise("mixed + sigmoid(gate) * own", mixed=h, gate=gate, own=x)
        if every and (index + 1) % every == 0:
            h, scale = b.scaled(h, 0.5), scale / 2

    b.linear(b.layer_norm(b.select(h), "rwkv.ln_out", _LAST_EPS), "head", vocabulary)
    ties = (("head.weight", "rwkv.embeddings.weight"),) if config.flag("tie_word_embeddings", False) else ()
    context = config.count("max_position_embeddings", config.count("context_length", 1024))
    return b.program(context, names=TensorNames(ties))


def _mixed(b: Builder, x: Value, name: str, layers: Sequence[tuple[str, int]]) -> list[Value]:
    """Linear layers, by name and width, each of which reads its own mix of the token and the one before."""
    before = b.emit(Conv, x.width, x, b.new_layer())
    shares = (b.vector(f"{name}.time_mix_{part}", 1, 1, x.width) for part, _ in layers)
    mixes = [b.elementwise("x * share + before * (1 - share)", x=x, before=before, share=it) for it in shares]
    return [b.linear(mix, f"{name}.{part}", width) for mix, (part, width) in zip(mixes, layers, strict=True)]
