"""The classes of step sizes. A stage is timed once in each, and runs all of a class in the same way."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abreast.backends.cuda.buffers import views
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.table import Batch, Variant
from abreast.core.sizes import MIB
from abreast.options.config import EngineConfig
from abreast.program.op import Access, Op, Paged
from abreast.program.program import Program
from abreast.program.stages import Stage

_MATRIX_ROWS, _OTHER_ROWS = (1, 16, 32, 64, 256, 2048), (64, 2048)
_HEAD_ROWS = 256
_SEQUENCES, _PROMPT, _CONTEXT = (8, 64), 1024, 2048
_CACHE_BYTES = 256 * MIB
"""The most that the keys and values of a timing take."""


class Size(NamedTuple):
    batch: Batch
    context: int
    """It is timed with this batch, at the end of this context."""
    most: float
    """The rows of the largest step in the class."""
    decoding: bool | None = None
    """None if it makes no difference."""


def sizes_of(stage: Stage, program: Program, config: EngineConfig, itemsize: int) -> list[Size]:
    """From small to large, and none larger than the engine's own steps."""
    tokens = config.max_num_batched_tokens or _MATRIX_ROWS[-1]
    if any(op is stage[0] for op in program.head):
        tokens = min(tokens, _HEAD_ROWS)
    if stage[0].access not in (Access.READS, Access.UPDATES):
        counts = _MATRIX_ROWS if any(op.matrices for op in stage) else _OTHER_ROWS
        return [Size(Batch(1, rows), rows, most) for rows, most in _bounds(counts, tokens)]

    def context(sequences: int) -> int:
        if not isinstance(cache := stage[0].state, Paged):
            return 1
        fitting = _CACHE_BYTES // (sequences * cache.parts * cache.heads * cache.head_dim * itemsize)
        return max(1, min(_CONTEXT, config.max_model_len or program.context, fitting))

    batches, prompt = _bounds(_SEQUENCES, min(tokens, config.max_num_seqs)), min(tokens, _PROMPT)
    sizes = [Size(Batch(count, 1), context(count), most, True) for count, most in batches]
    return sizes + ([Size(Batch(1, prompt), max(prompt, context(1)), math.inf, False)] if prompt > 1 else [])


def _bounds(counts: Sequence[int], limit: int) -> list[tuple[int, float]]:
    """For each class, the rows that it is timed with and the most that it holds."""
    timed = sorted({min(count, limit) for count in counts})
    return list(zip(timed, [*timed[:-1], math.inf], strict=True))


class Choice(NamedTuple):
    size: Size
    eager: Variant
    captured: Variant
    """For a step that a graph holds."""


def by_size(choices: Sequence[Choice]) -> Callable[..., None]:
    """A stage's launch. It reads only what is the same for all steps of one graph."""

    def launch(frame: Frame, *stage: Op) -> None:
        step = views(frame)
        rows = len(step.tokens if frame.selected is None else frame.selected)
        choice = next(it for it in choices if rows <= it.size.most and it.size.decoding in (None, step.decoding))
        (choice.captured if step.graph_pages else choice.eager).launch(frame, *stage)

    return launch
