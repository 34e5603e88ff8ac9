"""The passes that make a program end in a vector for each sequence, in place of logits."""

from collections.abc import Sequence
from dataclasses import replace

from abreast.program import formula
from abreast.program.op import Op, Value
from abreast.program.ops import Elementwise, Linear, Pool, Select
from abreast.program.ops.encoder import PoolMode
from abreast.program.program import Program
from abreast.weights.view import Weight


def with_pooling(encoder: Program, modes: Sequence[PoolMode]) -> Program:
    """For one whose head only selects."""
    if tuple(modes) == ("cls",):
        return encoder
    (hidden,), ids = encoder.head[0].inputs, encoder.new_ids()
    pooled, selected = (Value(next(ids), len(modes) * hidden.width) for _ in range(2))
    return replace(encoder, body=(*encoder.body, Pool(pooled, hidden, tuple(modes))), head=(Select(selected, pooled),))


def last_hidden_state(decoder: Program) -> Program:
    """Without the layer that makes logits, which a checkpoint then need not hold."""
    place, layer = _logits_layer(decoder)
    unused = (*decoder.names.unused, f"{layer.weight.name.rpartition('.')[0]}.*")
    return replace(decoder, head=decoder.head[:place], names=decoder.names._replace(unused=unused), pools=True)


def with_score_layer(decoder: Program) -> Program:
    """The head of transformers' ForSequenceClassification, with one label."""
    hidden = _logits_layer(decoder)[1].x
    weight = Weight.whole("score.weight", 1, hidden.width).in_float32()
    return _ending_in(decoder, Linear(Value(next(decoder.new_ids()), 1), hidden, weight, None))


def with_logit_difference(decoder: Program, true_token: int, false_token: int) -> Program:
    """It computes just those two logits."""
    layer, ids = _logits_layer(decoder)[1], decoder.new_ids()
    rows = (layer.weight.part(token, token + 1).in_float32() for token in (true_token, false_token))
    true, false = (Linear(Value(next(ids), 1), layer.x, row, None) for row in rows)
    difference = Elementwise(Value(next(ids), 1), (true.out, false.out), formula.checked(("x", "y"), "x - y"))
    return _ending_in(decoder, true, false, difference)


def _ending_in(decoder: Program, *ops: Op) -> Program:
    program = last_hidden_state(decoder)
    return replace(program, head=(*program.head, *ops))


def _logits_layer(decoder: Program) -> tuple[int, Linear]:
    return [(place, op) for place, op in enumerate(decoder.head) if isinstance(op, Linear)][-1]
