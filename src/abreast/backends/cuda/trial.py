"""One stage of a model at its real shapes, on made-up inputs and weights that are the same on any device."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.backends.base import Limits
from abreast.backends.cuda import fusion
from abreast.backends.cuda.abi import Tiling
from abreast.backends.cuda.feed import Feed
from abreast.backends.torch import attention
from abreast.backends.torch.experts import route
from abreast.backends.torch.ops import Frame, frequencies, run_plain
from abreast.backends.torch.sizes import Sizes
from abreast.backends.torch.weights import Quantized, TorchWeights
from abreast.backends.worst_step import made_up_step
from abreast.core.sizes import MIB, ceil_div
from abreast.core.step import PAGE
from abreast.program.op import Value
from abreast.program.ops import Attend, Experts, Mix, Route, Store
from abreast.program.program import Program
from abreast.program.stages import Stage
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight

_POOL = 65521  # a prime, so that rows differ
_CONTEXT = 150
"""Before a trial's tokens: several tiles of keys, and a page that is not full."""


class Batch(NamedTuple):
    sequences: int
    tokens: int
    """Of each."""


def _tile(place: Tensor, pool: Tensor) -> Tensor:
    flat, pool = place.view(-1), pool.to(place.device, place.dtype)
    whole = len(flat) // len(pool) * len(pool)
    flat[:whole].view(-1, len(pool)).copy_(pool)
    flat[whole:] = pool[: len(flat) - whole]
    return place


def _normal(seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(_POOL, np.float32))


class _RandomWeights(TorchWeights):
    def _fill(self, weight: Weight, place: Tensor | Quantized) -> None:
        rng = np.random.default_rng(self.done)
        if isinstance(place, Tensor):
            _tile(place, _normal(self.done) * weight.columns**-0.5)
            return
        floating, span = place.dtype == "f8", {"f8": 1, "i4": 16, "i8": 256}[place.dtype]
        _tile(place.codes, torch.from_numpy(rng.integers(0, 256, _POOL, np.uint8) & (0xBF if floating else 0xFF)))
        scales = (rng.uniform(1, 2, _POOL) / span / weight.columns**0.5).astype(np.float32).view(np.int32) & -256
        zeros = rng.integers(0, 1 if floating else min(256, int(span / place.grouping.zero_step)), _POOL, np.int32)
        words = np.stack((scales, zeros), -1).reshape(-1) if place.grouping.wide else scales | zeros
        _tile(place.words, torch.from_numpy(words))


class Trial:
    def __init__(
        self, stage: Stage, program: Program, source: WeightSource, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.stage = tuple(replace(op, layer=0) if isinstance(op, Store | Attend) else op for op in stage)
        self._shape, self._device, self._dtype = program.cache, device, dtype
        self._sizes = Sizes(replace(program, body=self.stage, head=()), source, dtype.itemsize)
        self._experts = max((op.scores.width for op in program.body if isinstance(op, Route)), default=1)
        self._weights = _RandomWeights(self._sizes, source, device, dtype)
        self._weights.load(1.0, list(fusion.slabs(self.stage)))

    def _random(self, seed: int, *shape: int) -> Tensor:
        return _tile(torch.empty(shape, dtype=self._dtype, device=self._device), _normal(seed))

    def run(self, batch: Batch, tiling: Tiling | None) -> list[Tensor]:
        """All that it writes. With a ``tiling``, through its Triton kernel."""
        rows, first, context = batch.sequences * batch.tokens, self.stage[0], _CONTEXT + batch.tokens
        pages = 1 + batch.sequences * ceil_div(context, PAGE)
        step = made_up_step([batch.tokens] * batch.sequences, Limits(rows, 0, context, pages), own_pages=True)
        fed = Feed(MIB, self._device, self._sizes.group, tiling or Tiling(False, 1)).send(step)
        attends = isinstance(first, Attend) and tiling is None
        pieces = attention.pieces(step, self._sizes.query_heads, self._device) if attends else []
        frame = Frame(fed.tokens, fed.positions, fed.slots, pieces, None, frequencies(self.stage, self._device))
        made = [op.output for op in self.stage if op.output]
        given = dict.fromkeys(value for op in self.stage for value in op.inputs if value not in made)
        frame.values = {it: self._random(seed, rows * it.depth, it.width) for seed, it in enumerate(given)}
        if isinstance(first, Experts | Mix):
            scores = self._random(7, rows, self._experts)
            routed = Value(0, self._experts, first.x.depth)
            _, frame.routing = route(Route(routed, routed, routed, True), scores, scores)
        cached = isinstance(self.stage[-1], Store | Attend)
        cache = self._random(9, 1, 2, pages * cached, PAGE, self._shape.heads, self._shape.head_dim)

        if tiling is None:
            run_plain(self.stage, frame, self._weights, cache)
        else:
            from abreast.backends.cuda.tuned import run_tuned

            run_tuned(self.stage, frame, self._weights, cache, fed, tiling)
        stored = [op.keys for op in self.stage if isinstance(op, Store)]
        results = [frame.values[value] for value in made if value not in stored]
        results += [cache] * bool(stored) + list(frame.routing if isinstance(first, Route) and frame.routing else ())
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # a fault shows only when the GPU has caught up
        return results
