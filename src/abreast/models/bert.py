"""BERT and RoBERTa: encoders with learned positions, token types, and a layer norm after each sum."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.settings import activation, layer_count, quotient
from abreast.options.kinds import whole
from abreast.program import ops
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.program import Program
from abreast.weights.view import TensorNames, Weight

ENCODER_TYPES = "bert", "roberta", "xlm-roberta"
_NAMES = TensorNames(
    prefixes=(("bert.", ""), ("roberta.", "")),
    unused=("embeddings.*_ids", "pooler.*", "classifier.*", "cls.*", "lm_head.*", "qa_outputs.*"),
)


def build_encoder(config: ModelConfig, classifier: bool) -> Program:
    """Its head selects a token's last hidden state, and a ``classifier`` makes one score of that."""
    hidden, mlp, is_bert = config.count("hidden_size"), config.count("intermediate_size"), _is_bert(config)
    head_dim = quotient(config, "hidden_size", hidden, "num_attention_heads", config.count("num_attention_heads"))
    eps, function = config.number("layer_norm_eps", 1e-12), activation(config, "hidden_act", "gelu")
    config.refuse("position_embedding_type", "absolute")
    config.refuse("is_decoder", False)

    b = Builder()
    h, context = _embeddings(b, config, hidden, pairs=classifier)
    h = b.layer_norm(h, "embeddings.LayerNorm", eps)
    for index in range(layer_count(config)):
        layer = f"encoder.layer.{index}"
        q, k, v = (b.linear(h, f"{layer}.attention.self.{it}", hidden, bias=True) for it in ("query", "key", "value"))
        x = b.emit(ops.AttendWhole, hidden, q, k, v, head_dim, context)
        x = b.linear(x, f"{layer}.attention.output.dense", hidden, bias=True)
        h = b.layer_norm(b.add(h, x), f"{layer}.attention.output.LayerNorm", eps)

        x = b.elementwise(f"{function}(x)", x=b.linear(h, f"{layer}.intermediate.dense", mlp, bias=True))
        x = b.linear(x, f"{layer}.output.dense", hidden, bias=True)
        h = b.layer_norm(b.add(h, x), f"{layer}.output.LayerNorm", eps)

    h = b.select(h)
    if classifier:
        dense, last = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        _in_float32(b, b.elementwise("tanh(x)", x=_in_float32(b, h, dense, hidden)), last, 1)
    return b.program(context, names=_NAMES, pools=True, rounds_float32=not classifier)


def _is_bert(config: ModelConfig) -> bool:
    return bool(config.raw("model_type") == "bert")


def _embeddings(b: Builder, config: ModelConfig, hidden: int, pairs: bool) -> tuple[Value, int]:
    """Their sum, and the longest sequence. RoBERTa counts positions from the one after its padding's id."""
    positions, types = config.count("max_position_embeddings", 512), config.count("type_vocab_size", 2)
    offset = 0 if _is_bert(config) else 1 + config.get("pad_token_id", whole(0), 1)
    if offset >= positions:
        raise CheckpointError(f"In {config.origin}, pad_token_id leaves none of max_position_embeddings. Fix it.")
    word = b.embed("embeddings.word_embeddings", config.count("vocab_size"), hidden)
    table = Weight.whole("embeddings.position_embeddings.weight", positions, hidden)
    position, name = b.emit(ops.Embed, hidden, table, "positions", offset), "embeddings.token_type_embeddings"
    kind: Value | Weight = Weight.whole(f"{name}.weight", types, hidden, expert=0)
    if pairs and types > 1:
        kind = b.embed(name, types, hidden, by="types")
    return b.elementwise("word + kind + position", word=word, kind=kind, position=position), positions - offset


def _in_float32(b: Builder, x: Value, name: str, width: int) -> Value:
    """A linear layer that is too small to be worth rounding."""
    weight = Weight.whole(f"{name}.weight", width, x.width).in_float32()
    return b.emit(ops.Linear, width, x, weight, Weight.whole(f"{name}.bias", width))
