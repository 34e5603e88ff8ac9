"""Runs a program with plain torch ops."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from abreast.backends.base import Backend, Limits
from abreast.backends.torch import attention, sample
from abreast.backends.torch.device import choose_dtype, open_device
from abreast.backends.torch.ops import Frame, frequencies, run_plain
from abreast.backends.torch.sizes import Sizes
from abreast.backends.torch.weights import TorchWeights
from abreast.core.step import PAGE, Array, Picked, Step
from abreast.distributed.transport import Transport
from abreast.program.buffers import assign_buffers
from abreast.program.op import Op, Value
from abreast.program.program import Program
from abreast.program.stages import Stage, stages
from abreast.system.host import Memory
from abreast.weights.source import STORAGE, WeightSource
from abreast.weights.view import Weight

Walk = list[tuple[Stage, list[Value]]]
"""Each stage, with the values that die after it."""


class TorchBackend(Backend):
    def __init__(
        self,
        program: Program,
        source: WeightSource,
        sampleable: int,
        device: str,
        dtype: str,
        threads: int | None,
        transport: Transport | None = None,
    ) -> None:
        super().__init__(program, source, sampleable, transport)
        self._device = open_device(device)
        self._dtype = choose_dtype(
            dtype, next((it for it in map(source.dtype, program.weights()) if it in STORAGE), "bf16"), self._device
        )
        self._body = self._walk_of(program.body, program.head[0].inputs)
        self._head = self._walk_of(program.head, [program.logits])
        self._sizes = self._measure()
        self._weights = TorchWeights(self._sizes, source, self._device, self._dtype)
        if threads:
            torch.set_num_threads(threads)

    def _group(self, ops: Sequence[Op]) -> list[Stage]:
        return stages(ops)

    def _measure(self) -> Sizes:
        return Sizes(self.program, self.source, self._dtype.itemsize)

    def _walk_of(self, ops: Sequence[Op], keep: list[Value]) -> Walk:
        grouped = self._group(ops)
        return list(zip(grouped, assign_buffers(grouped, keep).dying, strict=True))

    @property
    def summary(self) -> str:
        return f"torch ({self._device}, {self._dtype_name})"

    @property
    def _dtype_name(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    @property
    def overflow_advice(self) -> str:
        if self._dtype == torch.float16:
            return "It runs in float16, which ends at 65504. Use dtype='bfloat16' or 'float32'."
        return f"That happened even in {self._dtype}, so the weights are probably damaged. Download them again."

    @property
    def arithmetic(self) -> str:
        return f"{self._device.type} ({self._dtype_name})"

    @property
    def method(self) -> str:
        return f"torch on {self._device.type}"

    def device_memory(self) -> Memory | None:
        return None

    def weight_bytes(self) -> int:
        return self._sizes.weights

    def least_weight_bytes(self) -> int:
        return self._sizes.least if self.device_memory() else self._sizes.weights

    @property
    def loaded_bytes(self) -> int:
        return self._weights.done

    def page_bytes(self) -> int:
        return self._sizes.page

    def scratch_bytes(self, limits: Limits) -> int:
        return self._sizes.scratch(limits)

    def load(self, limits: Limits) -> None:
        self._allocate(limits, ())

    @torch.inference_mode()
    def _allocate(self, limits: Limits, slabs: Sequence[tuple[Weight, ...]]) -> None:
        self.limits = limits
        self._weights.load(limits.resident, slabs)
        cache = self.program.cache
        shape = (cache.layers, 2, limits.pages, PAGE, cache.heads, cache.head_dim)
        self._cache = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._frequencies = frequencies(self.program.body, self._device)

    def _indices(self, values: Array) -> Tensor:
        return torch.tensor(values.astype(np.int64), device=self._device)

    @torch.inference_mode()
    def _walk(self, walk: Walk) -> None:
        values = self._frame.values
        for stage, dying in walk:
            self._run_stage(stage)
            self.moved = time.monotonic()
            for value in dying:
                values.pop(value, None)  # a fused launch need not make them all

    def _run_stage(self, stage: Stage) -> None:
        run_plain(stage, self._frame, self._weights, self._cache)

    @torch.inference_mode()
    def _copy_pages(self, step: Step) -> None:
        for source, copy in step.copies.tolist():
            self._cache[:, :, copy] = self._cache[:, :, source]

    def run_body(self, step: Step) -> None:
        self._copy_pages(step)
        tokens, positions, slots = map(self._indices, (step.tokens, step.positions, step.slots))
        pieces = attention.pieces(step, self._sizes.query_heads, self._device)
        self._frame = Frame(tokens, positions, slots, pieces, self.transport, self._frequencies)
        self._walk(self._body)

    def run_head(self, step: Step, picks: slice) -> None:
        self._frame.selected = self._indices(step.picks["row"][picks])
        self._walk(self._head)

    def logits(self) -> Array:
        return self._frame.values[self.program.logits].float().cpu().numpy().copy()

    @torch.inference_mode()
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        sample.pick(self._frame.values.pop(self.program.logits), self.sampleable, step, picks, picked)

    def close(self) -> None:
        for name in ("_weights", "_cache", "_frame"):
            vars(self).pop(name, None)
