"""Runs a program on the CPU."""

import itertools
import weakref

import numpy as np

from abreast.backends.base import Backend, Limits
from abreast.backends.cpu import abi, pool
from abreast.backends.cpu.lower import PICK_KERNEL, Layout, Lowering, head_bytes, kernel_name
from abreast.backends.cpu.memory import address, allocate
from abreast.backends.cpu.native import load_kernels
from abreast.backends.cpu.target import Target
from abreast.backends.cpu.weights import PackedWeights
from abreast.core.step import Array, Picked, Step
from abreast.core.weights import WeightSource
from abreast.program.ops import Linear, Program

MULTIPLIES_PER_CALL = 2e10
"""For each thread: about half a second. Python sees Ctrl-C only between calls, so a longer step is cut into several."""


class CpuBackend(Backend):
    def __init__(self, program: Program, source: WeightSource, sampleable: int, threads: int, target: Target) -> None:
        super().__init__(program, source, sampleable)
        self._threads = threads
        self._target = target
        self._layout = Layout(program, threads)
        self._weights = PackedWeights(program.weights(), source, threads)
        self._multiplies = sum(op.x.width * op.out.width for op in program.body if isinstance(op, Linear))
        names = {kernel_name(op, source) for op in program.ops}
        self._kernels = load_kernels({*names, PICK_KERNEL, *pool.KERNELS}, target)

    @property
    def summary(self) -> str:
        return f"cpu ({self._target.label}, {self._threads} thread{'s' * (self._threads > 1)})"

    @property
    def overflow_advice(self) -> str:
        return (
            "The cpu backend computes in float32 and keeps keys and values in float16, which ends at 65504. "
            "Use backend='torch' with dtype='float32' or 'bfloat16'."
        )

    def device_memory(self) -> None:
        return None

    def weight_bytes(self) -> int:
        return self._weights.size

    def page_bytes(self) -> int:
        cache = self.program.cache
        return cache.layers * cache.heads * head_bytes(cache)

    def scratch_bytes(self, limits: Limits) -> int:
        return self._layout.workspace_bytes(limits) + self._weights.loading_bytes

    def load(self, limits: Limits) -> None:
        self.limits = limits
        self._weights.load()
        self._workspace = self._layout.workspace(limits)
        cache = self.program.cache
        shape = (cache.layers, limits.pages, cache.heads * head_bytes(cache))
        self._cache = allocate(limits.pages * self.page_bytes()).reshape(shape)
        self._turns = [
            (np.array(turn.frequencies, np.float32), turn.gain, out) for turn, out in self._workspace.turns.items()
        ]
        lowering = Lowering(
            self._layout, self.source, self._kernels, self._weights, self._workspace, self._cache, self.sampleable
        )
        frame = np.zeros(1, abi.FRAME)
        self._frame = frame[0]
        scratch = self._workspace.scratch
        self._frame["scratch"], self._frame["scratch_row"] = address(scratch), 4 * scratch.shape[1]
        self._pool = pool.Pool(self._threads, self._kernels, *lowering.tables(), frame)
        self._stop_pool = weakref.finalize(self, self._pool.close)

    def run_body(self, step: Step) -> None:
        for source, copy in step.copies.tolist():
            self._cache[:, copy] = self._cache[:, source]
        for frequencies, gain, out in self._turns:
            # The angle is rounded to float32, as in transformers.
            angles = (step.positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
            out[: len(angles), : 2 * len(frequencies)] = np.concatenate((np.cos(angles), np.sin(angles)), 1) * gain
        blocks = _query_blocks(step.starts.tolist())
        frame, rows = self._frame, len(step.tokens)
        frame["rows"], frame["blocks"], frame["block_count"] = rows, address(blocks), len(blocks)
        frame["tokens"], frame["positions"], frame["slots"] = map(address, (step.tokens, step.positions, step.slots))
        frame["tables"], frame["table_row"] = address(step.tables), 4 * step.tables.shape[1]
        stages = len(self._layout.body)
        calls = min(stages, 1 + int(rows * self._multiplies / (MULTIPLIES_PER_CALL * self._threads)))
        for call in range(calls):
            self._pool.run(stages * call // calls, stages * (call + 1) // calls)

    def run_head(self, step: Step, picks: slice) -> None:
        self._frame["rows"], self._frame["picks"] = picks.stop - picks.start, address(step.picks[picks])
        first = len(self._layout.body)
        self._pool.run(first, first + len(self._layout.head))

    def logits(self) -> Array:
        value = self.program.logits
        return self._workspace.values[value][: self._frame["rows"], : value.width].copy()

    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        frame = self._frame
        frame["edits"], frame["masks"] = address(step.edits), address(step.masks)
        frame["mask_row"] = 4 * step.masks.shape[1]
        frame["words"], frame["starts"] = address(picked.words), address(picked.starts[picks])
        stage = len(self._layout.body) + len(self._layout.head)
        self._pool.run(stage, stage + 1)

    def close(self) -> None:
        if hasattr(self, "_stop_pool"):
            self._stop_pool()
        for name in ("_pool", "_weights", "_workspace", "_cache", "_turns"):
            vars(self).pop(name, None)


def _query_blocks(starts: list[int]) -> Array:
    blocks = [
        (row, min(abi.QUERY_BLOCK, stop - row), sequence)
        for sequence, (start, stop) in enumerate(itertools.pairwise(starts))
        for row in range(start, stop, abi.QUERY_BLOCK)
    ]
    return np.array(blocks, abi.QUERIES)
