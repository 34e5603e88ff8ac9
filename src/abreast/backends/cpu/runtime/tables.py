"""Lowers a program, once, to the tables of stages and kernel calls that the thread pool runs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.memory import address
from abreast.backends.cpu.registry import entry
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.exchange import Exchange
from abreast.backends.cpu.runtime.layout import Layout
from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.program.op import Axis, Op, Routing
from abreast.program.ops import Experts, Gather
from abreast.program.stages import Stage

SAMPLER = "sample.pick"
_TASK_COLUMNS = 3072
"""A row-wise task writes at least this many values. Fewer are done sooner than another thread can be told."""


class Segment(NamedTuple):
    """Stages for one native call, and the op that Python sees to after them.

    That is a gather; a route, after which it is known which experts to read; or an op whose weights are streamed, and
    whose stage is ``last``.
    """

    first: int
    last: int
    then: Op | None = None


class Tables:
    """The stage after the head's last one samples. Without an ``exchange``, gathers are left to Python."""

    def __init__(self, layout: Layout, at: Addresses, sampleable: int, exchange: Exchange | None) -> None:
        self._at, self._exchange = at, exchange
        self._stages: list[tuple[int, ...]] = []
        self._calls: list[tuple[int, ...]] = []
        self._records: list[Array] = []
        self._resident_matmuls: list[int] = []
        self._ends: list[int] = []
        """For each of the program's stages, the stages of the table up to its end."""
        self.body, self.head = list(self._segments(layout.body.stages)), list(self._segments(layout.head.stages))
        logits = at.program.logits
        sampler = abi.SAMPLER(**at.rows(x=logits), width=logits.width, sampleable=sampleable)
        self._append([(SAMPLER, sampler)], abi.BY_ROW)

        self.stages, self.calls = np.array(self._stages, abi.STAGE.dtype), np.array(self._calls, abi.CALL.dtype)
        matmuls = np.array(self._resident_matmuls or [-1])
        self.stages["upcoming"] = matmuls[np.searchsorted(matmuls, np.arange(len(self.stages)), "right") % len(matmuls)]
        # End to end, so that a step reads them as one stream.
        self._memory = np.concatenate([record.view(np.uint8) for record in self._records])
        self._starts = np.cumsum([0, *(record.nbytes for record in self._records)])
        self.calls["record"] = address(self._memory) + self._starts[:-1]

    def cut_body(self, stage: int) -> tuple[list[Segment], list[Segment]]:
        """Its segments before that stage of the program, and from it on."""
        cut = self._ends[stage - 1]
        index = next(index for index, segment in enumerate(self.body) if segment.last >= cut)
        before, (middle, *after) = self.body[:index], self.body[index:]
        return [*before, Segment(middle.first, cut)], [middle._replace(first=cut), *after]

    def record(self, call: int) -> tuple[np.void, np.void]:
        """The one that the kernel reads, and a copy of it as it was made."""
        made = self._records[call]
        return self._memory[self._starts[call] :][: made.nbytes].view(made.dtype)[0], made[0]

    def _append(
        self, calls: Sequence[tuple[str, Array]], axis: int, units: int | list[int] = 1, grain: int = 1
    ) -> None:
        """With a list of ``units``, the calls lie end to end in the stage. Otherwise each takes all of its units."""
        own, first = units if isinstance(units, list) else [0] * len(calls), len(self._calls)
        for index, (kernel, record) in enumerate(calls):
            self._calls.append((self._at.kernels[kernel], 0, sum(own[:index]), own[index]))
            self._records.append(record)
        self._stages.append((first, len(self._calls), axis, sum(units) if isinstance(units, list) else units, grain, 0))

    def _segments(self, part: list[Stage]) -> Iterator[Segment]:
        first, weights = len(self._stages), self._at.weights
        for whole in part:
            streamed = [op for op in whole if weights.stream and any(map(weights.is_streamed, op.weights))]
            for stage in [(op,) for op in whole] if streamed else [whole]:
                op = stage[0]
                self._lower(stage)
                in_python = isinstance(op, Gather) and self._exchange is None
                if op in streamed or in_python or (isinstance(op.output, Routing) and weights.stream):
                    yield Segment(first, len(self._stages) - (1 if op in streamed else 0), op)
                    first = len(self._stages)
            self._ends.append(len(self._stages))
        yield Segment(first, len(self._stages))

    def _lower(self, stage: Stage) -> None:
        op, at = stage[0], self._at
        if isinstance(op, Gather) and self._exchange:
            for kernel, record, width in self._exchange.calls(op, at):
                by_row = (abi.BY_ROW, op.x.depth, ceil_div(_TASK_COLUMNS, width)) if width else (abi.ONCE, 1, 1)
                self._append([(kernel, record)], *by_row)
        calls = [(entry(it).kernels(it, at.source)[0], lower(it, at)) for it in stage if (lower := entry(it).lower)]
        widths = [(it.output or it.inputs[0]).width for it in stage]
        if not calls:
            return
        if units := entry(op).units:
            assert len(stage) == 1
            self._append(calls, abi.BY_QUERY_BLOCK if op.axis is Axis.QUERIES else abi.ONCE, units(op, at.threads))
        elif op.axis is Axis.OUTPUTS:
            if calls[0][1].dtype == abi.MATMUL.dtype and not at.weights.is_streamed(op.matrices[0]):
                self._resident_matmuls.append(len(self._stages))
            own = [ceil_div(width, abi.UNIT) for width in widths]
            self._append(calls, abi.ONCE, [int(it["parts"][0]) for _, it in calls] if isinstance(op, Experts) else own)
        elif op.axis is Axis.QUERIES and op.state:
            self._append(calls, abi.BY_QUERY_BLOCK, op.state.heads)
        elif op.axis is Axis.ADAPTERS:
            self._append(calls, abi.ONCE, [int(record["parts"][0]) for _, record in calls])
        elif op.axis is Axis.SEQUENCES:
            (parts,) = {int(record["parts"][0]) for _, record in calls}
            self._append(calls, abi.BY_SEQUENCE, parts)
        elif op.axis in (Axis.ROWS, Axis.GATHERED_ROWS):
            self._append(calls, abi.BY_ROW, op.depth, ceil_div(_TASK_COLUMNS, max(1, sum(widths))))
        else:
            assert op.axis is Axis.SERIAL, f"the thread pool cannot divide {type(op).__name__} as it says"
            self._append(calls, abi.ONCE)
