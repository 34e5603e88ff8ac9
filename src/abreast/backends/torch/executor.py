"""Runs a program on a torch device: a loop over its stages, each with a kernel from a table."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from abreast.backends.base import Info, Limits, LocalExecutor, Shard
from abreast.backends.narrowing import Narrowed, tail_start
from abreast.backends.pages import PageBytes
from abreast.backends.torch import adapters, pages, sample
from abreast.backends.torch.device import choose_dtype, open_device
from abreast.backends.torch.footprint import TorchFootprint, bias_rotations, cache_layers
from abreast.backends.torch.messages import Messages
from abreast.backends.torch.ops import Frame, Inputs
from abreast.backends.torch.ops.dense import cos_sin_at
from abreast.backends.torch.table import KernelTable
from abreast.backends.torch.weights import TorchWeights
from abreast.core.sizes import round_up
from abreast.core.step import PAGE, Array, Picked, Step
from abreast.options.config import EngineConfig
from abreast.program.buffers import parts
from abreast.program.kv_dtype import method_suffix
from abreast.program.op import Paged, Value
from abreast.program.stages import Stage
from abreast.weights.adapter import Layers


class TorchExecutor(LocalExecutor):
    """For a particular device, a subclass may set another ``table``, and ``send`` steps in another way."""

    running: Stage = ()
    """The stage that is running, or that has failed."""

    def __init__(self, shard: Shard, config: EngineConfig, device: str) -> None:
        super().__init__(shard)
        self.device = open_device(device)
        self.dtype = choose_dtype(config.dtype, self.program, self.source, self.device)
        dtype, kind = getattr(torch, self.dtype), self.device.type
        self.footprint = self.sizes = TorchFootprint(self.program, self.source, dtype.itemsize)
        self.table = KernelTable(shard)
        self._weights = TorchWeights(self.sizes, self.source, self.device, dtype)
        advice = f"That happened even in {self.dtype}, so the weights are probably damaged. Download them again."
        if self.dtype == "float16":
            advice = "It runs in float16, which ends at 65504. Use dtype='bfloat16' or 'float32'."
        suffix = method_suffix(self.program)
        summary = f"torch ({self.device}, {self.dtype}{suffix})"
        self.info = Info(summary, f"{kind} ({self.dtype})", f"torch on {kind}{suffix}", advice)
        if config.num_threads:
            torch.set_num_threads(config.num_threads)

    @property
    def loaded_bytes(self) -> int:
        return self._weights.done

    @torch.inference_mode()
    def load(self, limits: Limits) -> None:
        self.limits, table = limits, self.table
        self._body, self._head = (
            [(table.launch(stage), stage, dying) for stage, dying in zip(part.stages, part.dying, strict=True)]
            for part in parts(self.program, table.fuse)
        )
        to_join = [weights for _, stage, _ in self._body + self._head for weights in table.joined(stage)]
        self._weights.load(limits.resident, to_join)
        self._weights.looked_up.allocate(self.program.on_demand, limits.tokens)
        self._weights.messages = Messages(self.program, limits.tokens, self.device, self._weights.dtype)
        for rotation in bias_rotations(self.program):
            positions = torch.arange(round_up(limits.context, PAGE), device=self.device)
            self._weights.angles[rotation] = cos_sin_at(self._weights, rotation, positions)
        alike: defaultdict[Paged, list[Paged]] = defaultdict(list)  # these share a tensor, so a page is copied at once
        for cache in cache_layers(self.program):
            alike[replace(cache, layer=0)].append(cache)
        self._pools: dict[Paged, Tensor] = {}
        self.caches: dict[Paged, Tensor] = {}
        for kind, layers in alike.items():
            shape = len(layers), kind.parts, limits.pages[self.program.group(kind)], PAGE, kind.heads, kind.head_dim
            dtype = self._weights.dtype if kind.dtype == "auto" else getattr(torch, kind.dtype)
            self._pools[kind] = torch.empty(shape, dtype=dtype, device=self.device)
            self._pools[kind][:, :, 0] = 0  # padding reads the null page
            self.caches.update(zip(layers, self._pools[kind], strict=True))
        self.states = {
            state: torch.empty((limits.states, state.heads, state.size), dtype=torch.float32, device=self.device)
            for state in self.program.recurrent
        }

    @torch.inference_mode()
    def load_adapter(self, slot: int, layers: Layers) -> None:
        adapters.put(self._weights.adapters, slot, layers)

    def page_bytes(self) -> PageBytes:
        groups = [
            [pool.movedim(2, 0) for kind, pool in self._pools.items() if self.program.group(kind) == group]
            for group in range(len(self.program.windows))
        ]
        return pages.TorchPageBytes([*groups, list(self.states.values())])

    def incoming(self, rows: int) -> Any:
        return Messages.in_bytes(self._weights.messages.incoming, rows)

    def outgoing(self, rows: int) -> Any:
        return Messages.in_bytes(self._weights.messages.outgoing, rows, finished=True)

    def send(self, step: Step) -> Inputs:
        arrays = (
            step.tokens,
            step.positions,
            step.slots,
            step.picks["row"],
            step.state_in,
            step.state_out,
            step.adapters,
        )
        tokens, positions, slots, *others = (torch.tensor(it.astype("i8"), device=self.device) for it in arrays)
        return Inputs(step, tokens, positions, slots.unbind(), *others)

    @torch.inference_mode()
    def prepare(self, step: Step) -> None:
        """What the host does before a step's ops, and so outside a CUDA graph."""
        self._weights.looked_up.fill(step.tokens)
        for group, source, copy in step.copies.tolist():
            for kind, pool in self._pools.items():
                if self.program.group(kind) == group:
                    pool[:, :, copy] = pool[:, :, source]

    def run_body(self, step: Step) -> None:
        self.prepare(step)
        self.run_inputs(self.send(step))

    @torch.inference_mode()
    def run_narrowing(self, step: Step, rest: Narrowed) -> None:
        self.prepare(step)
        self.frame, start = self._frame(self.send(step)), tail_start([stage for _, stage, _ in self._body])
        self._run(self._body[:start])
        if len(rest.rows):
            rows, values = torch.from_numpy(rest.rows).to(self.device), self.frame.values
            self.frame = self._frame(self.send(rest.step))
            while values:
                value, whole = values.popitem()
                self.frame.values[value] = whole[rows]
            self._run(self._body[start:])

    def _frame(self, inputs: Inputs) -> Frame:
        return Frame(self.program, self._weights, self.caches, self.states, self.transport, inputs)

    def run_inputs(self, inputs: Inputs) -> None:
        """The body, for a step that is on the device already."""
        self.frame = self._frame(inputs)
        self._run(self._body)

    def run_head(self, step: Step, picks: slice) -> None:
        self.frame.selected = self.frame.inputs.picked_rows[picks]
        self._run(self._head)

    @torch.inference_mode()
    def _run(self, part: Sequence[tuple[Callable[..., None], Stage, list[Value]]]) -> None:
        for launch, self.running, dying in part:
            launch(self.frame, *self.running)
            self.moved = time.monotonic()
            for value in dying:
                self.frame.values.pop(value, None)  # a fused kernel need not make them all
        self.running = ()

    def read(self, value: Value) -> Array:
        return self.frame[value].float().cpu().numpy().copy()

    @torch.inference_mode()
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        sample.pick(self.frame.values.pop(self.program.logits), self.sampleable, step, picks, picked)

    def close(self) -> None:
        if self.draft:
            self.draft.close()
        for name in ("_weights", "caches", "states", "_pools", "frame"):
            vars(self).pop(name, None)
