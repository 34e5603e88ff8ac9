"""Runs a program on the CPU."""

import time
import weakref
from collections.abc import Collection

import numpy as np

from abreast.backends.base import Backend, Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.compiler.load import load_kernels
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.memory import address, allocate
from abreast.backends.cpu.narrow import Narrow, narrowed
from abreast.backends.cpu.runtime import exchange as board
from abreast.backends.cpu.runtime import pool
from abreast.backends.cpu.runtime.gather import gather
from abreast.backends.cpu.runtime.layout import Layout, head_bytes
from abreast.backends.cpu.runtime.query_blocks import query_blocks
from abreast.backends.cpu.runtime.rope_tables import Turns
from abreast.backends.cpu.runtime.streamed import StreamedOps
from abreast.backends.cpu.runtime.tables import PICK_KERNEL, Leg, Lowering, kernel_names
from abreast.backends.cpu.weights.fixed_point import method_of
from abreast.backends.cpu.weights.packed import PackedWeights
from abreast.core.sizes import split
from abreast.core.step import Array, Picked, Step
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import Transport
from abreast.program.ops import Experts, Gather, Linear, Route
from abreast.program.program import Program
from abreast.weights.source import WeightSource

MULTIPLIES_PER_CALL = 2e10
"""For each thread: about half a second. Python sees Ctrl-C only between calls, so a longer step is cut into several."""


def kernels_of(program: Program, source: WeightSource) -> set[str]:
    """All that one rank needs for a program that has been narrowed."""
    return {PICK_KERNEL, *pool.KERNELS, *(name for op in program.ops for name in kernel_names(op, source))}


class CpuBackend(Backend):
    drafts_pay = True

    def __init__(
        self,
        program: Program,
        source: WeightSource,
        sampleable: int,
        threads: int,
        target: Target,
        transport: Transport | None = None,
        more_kernels: Collection[str] = (),
    ) -> None:
        """``more_kernels`` are compiled with its own, since each round of compiling starts Numba anew."""
        super().__init__(program, source, sampleable, transport)
        compressed = any(op.compress for op in program.ops if isinstance(op, Gather))
        self._shared = transport if isinstance(transport, SharedMemory) and not compressed else None
        self._board: board.Board | None = None
        self._threads = threads
        self._target = target
        self._layout = Layout(narrowed(program, source), threads)
        self._weights = PackedWeights(program, source, threads)
        self._multiplies = sum(
            op.x.width * op.out.width * op.out.depth for op in program.body if isinstance(op, Linear | Experts)
        )
        names = kernels_of(self._layout.program, source).union(more_kernels, board.KERNELS if self._shared else ())
        self._kernels = load_kernels(names, target)

    @property
    def summary(self) -> str:
        return f"cpu ({self._target.label}, {self._threads} thread{'s' * (self._threads > 1)})"

    @property
    def overflow_advice(self) -> str:
        return (
            "The cpu backend keeps keys and values in float16, which ends at 65504. "
            "Use backend='torch' with dtype='float32' or 'bfloat16'."
        )

    @property
    def arithmetic(self) -> str:
        return self._target.arithmetic

    @property
    def method(self) -> str:
        return method_of(self.program, self.source)

    @property
    def turns(self) -> int:
        return self._board.turns if self._board else super().turns

    def device_memory(self) -> None:
        return None

    def weight_bytes(self) -> int:
        return self._weights.size

    def least_weight_bytes(self) -> int:
        return self._weights.least

    @property
    def loaded_bytes(self) -> int:
        return self._weights.done

    def page_bytes(self) -> int:
        cache = self.program.cache
        return cache.layers * cache.heads * head_bytes(cache)

    def scratch_bytes(self, limits: Limits) -> int:
        # The board's two sides; or the pieces of a gather, with the copies that compressing makes of them.
        exchange = (2 if self._shared else 3) * board.side_bytes(self.program, limits) if self.transport else 0
        narrows = (op for op in self._layout.program.ops if isinstance(op, Narrow))
        orders = sum(4 * op.x.width * len(op.ordered_like) for op in narrows)
        return self._layout.workspace_bytes(limits) + self._weights.loading_bytes + exchange + orders

    def load(self, limits: Limits) -> None:
        self.limits = limits
        rank, ranks = (self.transport.rank, self.transport.size) if self.transport else (0, 1)
        about = f"rank {rank} of {ranks}, " * (ranks > 1) + f"for {self._target.label}"
        self._weights.load(limits.resident, about, ranks)
        self._workspace = self._layout.workspace(limits)
        cache = self.program.cache
        shape = (cache.layers, limits.pages, cache.heads * head_bytes(cache))
        self._cache = allocate(limits.pages * self.page_bytes()).reshape(shape)
        self._turns = Turns(self._workspace.turns)
        if self._shared:
            self._board = board.Board(self._shared, board.side_bytes(self.program, limits))
        memory = self._weights, self._workspace, self._cache
        self._tables = Lowering(
            self._layout, self.source, self._kernels, *memory, self.sampleable, rank, self._board
        ).tables()
        frame = np.zeros(1, abi.FRAME)
        self._frame = frame[0]
        scratch = self._workspace.scratch
        self._frame["scratch"], self._frame["scratch_row"] = address(scratch), 4 * scratch.shape[1]
        partials, self._partials = self._workspace.partials, self._layout.partials(limits)
        self._frame["partials"], self._frame["partial_head"] = address(partials), 4 * partials.shape[1]
        self._frame["arrivals"] = address(self._workspace.arrivals)
        for name, row in zip(("expert_starts", "places", "shares", "owners"), self._workspace.routing, strict=True):
            self._frame[name] = address(row)
        self._pool = pool.Pool(self._threads, self._kernels, self._tables.stages, self._tables.ops, frame)
        self._stop_pool = weakref.finalize(self, self._pool.close)
        stream, starts = self._weights.stream, self._workspace.routing[0]
        self._streamed = stream and StreamedOps(stream, self._weights, self._tables, self._pool, starts)

    def _run(self, step: Step) -> Picked:
        """A step that only decodes is one native call, since each call pushes Python's own memory out of the cache."""
        rows, body, head = len(step.tokens), self._tables.body, self._tables.head
        plain = len(body) == len(head) == self._calls(rows) == 1 and self.program.logits.width
        if not (plain and rows == len(step.picks) <= self.limits.head_rows):
            return super()._run(step)
        picked = Picked.blank(step.picks)
        self._begin(step)
        self._frame["picks"] = address(step.picks)
        self._aim(step, slice(rows), picked)
        self._pool.run(0, head[0].last + 1)
        self.moved = time.monotonic()
        return picked

    def _calls(self, rows: int) -> int:
        return 1 + int(rows * self._multiplies / (MULTIPLIES_PER_CALL * self._threads))

    def _begin(self, step: Step) -> None:
        for source, copy in step.copies.tolist():
            self._cache[:, copy] = self._cache[:, source]
        self._turns.cover(step.positions)
        self._blocks = query_blocks(step, self.program.cache.heads, self._threads, self._partials)
        frame, blocks = self._frame, self._blocks
        frame["rows"], frame["blocks"], frame["block_count"] = len(step.tokens), address(blocks), len(blocks)
        frame["tokens"], frame["positions"], frame["slots"] = map(address, (step.tokens, step.positions, step.slots))
        frame["tables"], frame["table_row"] = address(step.tables), 4 * step.tables.shape[1]

    def run_body(self, step: Step) -> None:
        self._begin(step)
        legs, rows = self._tables.body, len(step.tokens)
        if len(legs) == 1:
            legs = [Leg(part.start, part.stop) for part in split(legs[0].last, min(legs[0].last, self._calls(rows)))]
        self._walk(legs, step, rows)

    def run_head(self, step: Step, picks: slice) -> None:
        self._frame["rows"], self._frame["picks"] = picks.stop - picks.start, address(step.picks[picks])
        self._walk(self._tables.head, step, picks.stop - picks.start)

    def _walk(self, legs: list[Leg], step: Step, rows: int) -> None:
        streamed = self._streamed
        if streamed:
            streamed.look_ahead(legs, step)
        for index, leg in enumerate(legs):
            first, last, op = leg
            self._pool.run(first, last)
            self.moved = time.monotonic()
            if isinstance(op, Gather) and self.transport:
                x, out = (self._workspace.values[it][: rows * it.depth, : it.width] for it in (op.x, op.out))
                gather(op, x, out, step.positions if op.by == "positions" else step.tokens, self.transport)
            elif isinstance(op, Route) and streamed:
                streamed.look_ahead(legs[index + 1 :], step)
            elif op and streamed:
                streamed.run(leg, step)

    def logits(self) -> Array:
        value = self.program.logits
        return self._workspace.values[value][: self._frame["rows"], : value.width].copy()

    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        self._aim(step, picks, picked)
        stage = self._tables.head[-1].last
        self._pool.run(stage, stage + 1)

    def _aim(self, step: Step, picks: slice, picked: Picked) -> None:
        frame = self._frame
        frame["edits"], frame["masks"] = address(step.edits), address(step.masks)
        frame["mask_row"] = 4 * step.masks.shape[1]
        frame["words"], frame["starts"] = address(picked.words), address(picked.starts[picks])

    def close(self) -> None:
        if hasattr(self, "_stop_pool"):
            self._stop_pool()
        if hasattr(self, "_weights"):
            self._weights.close()
        for name in ("_pool", "_streamed", "_weights", "_workspace", "_cache", "_turns"):
            vars(self).pop(name, None)
