"""Runs a program with torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from abreast.backends.base import Backend, Limits
from abreast.backends.torch import attention, sample
from abreast.backends.torch.device import choose_dtype, open_device
from abreast.backends.torch.ops import Frame, evaluate
from abreast.backends.torch.weights import TorchWeights
from abreast.core.host import Memory
from abreast.core.sizes import MIB, round_up
from abreast.core.step import PAGE, Array, Picked, Step
from abreast.core.weights import STORAGE, WeightSource
from abreast.distributed.transport import Transport
from abreast.program.buffers import Buffers, assign_buffers
from abreast.program.ops import Attend, Gather, Program
from abreast.program.stages import Stage, stages

_LIBRARY_BYTES = {"cpu": 160 * MIB, "cuda": 512 * MIB}
"""What torch takes on its first calls: kernels, workspaces and the allocator's slack."""
_TEMPORARIES = 4
"""Float32 copies of its widest value that an op may make."""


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
        self._body, self._head = stages(program.body), stages(program.head)
        self._body_buffers = assign_buffers(self._body, keep=program.head[0].inputs)
        self._head_buffers = assign_buffers(self._head, keep=[program.logits])
        self._weights = TorchWeights(program, source, self._device, self._dtype)
        group = max((op.group for op in program.body if isinstance(op, Attend)), default=0)
        self._query_heads = max(1, group * program.cache.heads)
        if threads:
            torch.set_num_threads(threads)

    @property
    def summary(self) -> str:
        return f"torch ({self._device}, {str(self._dtype).removeprefix('torch.')})"

    @property
    def overflow_advice(self) -> str:
        if self._dtype == torch.float16:
            return "It runs in float16, which ends at 65504. Use dtype='bfloat16' or 'float32'."
        return f"That happened even in {self._dtype}, so the weights are probably damaged. Download them again."

    @property
    def arithmetic(self) -> str:
        return f"{self._device.type} ({str(self._dtype).removeprefix('torch.')})"

    def device_memory(self) -> Memory | None:
        if self._device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info(self._device)
        idle = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return Memory(total, free + idle, f"the memory of {self._device}")

    def weight_bytes(self) -> int:
        return self._weights.size

    def least_weight_bytes(self) -> int:
        return self._weights.least if self._device.type == "cuda" else self._weights.size

    @property
    def loaded_bytes(self) -> int:
        return self._weights.done

    def page_bytes(self) -> int:
        cache = self.program.cache
        return 2 * cache.layers * PAGE * cache.heads * cache.head_dim * self._dtype.itemsize

    def scratch_bytes(self, limits: Limits) -> int:
        cache, widths = self.program.cache, [depth * width for depth, width in self._body_buffers.shapes]
        keys = max(round_up(limits.context, PAGE), attention.MOST_KEYS)
        return (
            4 * limits.tokens * (sum(widths) + _TEMPORARIES * max(widths))
            + 4 * _TEMPORARIES * (2 * keys * cache.heads * cache.head_dim)
            + 4 * _TEMPORARIES * max(attention.MOST_SCORES, self._query_heads * keys)
            + limits.head_rows * self.program.logits.width * sample.BYTES_PER_LOGIT
            + self._weights.scratch_bytes
            + self._exchange_bytes(limits)
            + _LIBRARY_BYTES.get(self._device.type, _LIBRARY_BYTES["cuda"])
        )

    def _exchange_bytes(self, limits: Limits) -> int:
        """The pieces of the largest gather, their padding, and the value joined from them."""
        parts = (self.program.body, limits.tokens), (self.program.head, limits.head_rows)
        gathers = [(op, rows * op.x.depth) for part, rows in parts for op in part if isinstance(op, Gather)]
        return 3 * max((rows * sum(op.row_bytes(own, 4) for own in op.parts) for op, rows in gathers), default=0)

    @torch.inference_mode()
    def load(self, limits: Limits) -> None:
        self.limits = limits
        self._weights.load(limits.resident)
        cache = self.program.cache
        shape = (cache.layers, 2, limits.pages, PAGE, cache.heads, cache.head_dim)
        self._cache = torch.empty(shape, dtype=self._dtype, device=self._device)

    def _indices(self, values: Array) -> Tensor:
        return torch.tensor(values.astype(np.int64), device=self._device)

    @torch.inference_mode()
    def _walk(self, part: Sequence[Stage], buffers: Buffers) -> None:
        values = self._frame.values
        for stage, dying in zip(part, buffers.dying, strict=True):
            for op in stage:
                result = evaluate(op, self._frame, self._weights, self._cache)
                if op.output is not None and result is not None:
                    values[op.output] = result
            for value in dying:
                del values[value]

    @torch.inference_mode()
    def run_body(self, step: Step) -> None:
        for source, copy in step.copies.tolist():
            self._cache[:, :, copy] = self._cache[:, :, source]
        pieces = attention.pieces(step, self._query_heads, self._device)
        self._frame = Frame(
            self._indices(step.tokens), self._indices(step.positions), self._indices(step.slots), pieces, self.transport
        )
        self._walk(self._body, self._body_buffers)

    def run_head(self, step: Step, picks: slice) -> None:
        self._frame.selected = self._indices(step.picks["row"][picks])
        self._walk(self._head, self._head_buffers)

    def logits(self) -> Array:
        return self._frame.values[self.program.logits].float().cpu().numpy().copy()

    @torch.inference_mode()
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        sample.pick(self._frame.values.pop(self.program.logits), self.sampleable, step, picks, picked)

    def close(self) -> None:
        for name in ("_weights", "_cache", "_frame"):
            vars(self).pop(name, None)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
