"""Layers of experts, each as one matmul. Gate and up share a launch, which reads the tokens' rows where they lie."""

import functools
from typing import Any

import torch

from abreast.backends.cuda.abi import FEW_ROWS
from abreast.backends.cuda.buffers import views
from abreast.backends.cuda.kernels.matmul import Tile, grouped_matmul, matmul, tile_variants
from abreast.backends.torch.ops import Frame, run_plain
from abreast.backends.torch.ops import experts as plain
from abreast.backends.torch.table import Batch, KernelTable, Variant, kernel
from abreast.program.ops import Dispatch, Experts


def _batches(op: Dispatch | Experts, processors: int) -> list[Batch]:
    few = max(1, FEW_ROWS * op.routing.width // op.routing.depth)
    return [Batch(1, 1), Batch(1, few), Batch(1, few + 21)]


def _variants(frame: Frame, *stage: Dispatch | Experts) -> dict[str, Variant]:
    rows = len(frame.values[stage[0].routing].owners) / stage[0].routing.width
    return tile_variants(experts if len(stage) == 1 else gate_and_up, views(frame).tiling, rows)


_SETTINGS = {"batches": _batches, "variants": _variants, "plain_needs_host": True}


def _joined(frame: Frame, *layers: Experts) -> tuple[list[Any], list[Any]] | None:
    """Their matrices and biases. None if they are on the host, or each takes its inputs in an order of its own."""
    joined = frame.weights.joined
    if not all(op.experts[0] in joined for op in layers):
        return None
    return [joined[op.experts[0]] for op in layers], [joined[op.biases[0]] for op in layers if op.biases]


@kernel("experts", Experts, **_SETTINGS)
def experts(frame: Frame, op: Experts, tile: Tile | None = None) -> None:
    tiling = views(frame).tiling
    if joined := _joined(frame, op):
        frame.values[op.out] = grouped_matmul(frame[op.x], *joined, tiling, tile, frame.values[op.routing].starts)
    else:
        frame.values[op.out] = plain.experts(frame, op, functools.partial(matmul, tiling=tiling, tile=tile))


def _share_rows(table: KernelTable, rows: Dispatch, gate: Experts, up: Experts) -> bool:
    """The dispatched rows are never made, so nothing else may read them."""
    first, second = ((op.x, op.out.width, len(op.biases), table.source.form(op.experts[0])) for op in (gate, up))
    return first == second and gate.x == rows.out and table.readers[rows.out] == 2


@kernel("experts", Dispatch, Experts, Experts, when=_share_rows, **_SETTINGS)
def gate_and_up(frame: Frame, rows: Dispatch, gate: Experts, up: Experts, tile: Tile | None = None) -> None:
    if joined := _joined(frame, gate, up):
        routes = frame.values[rows.routing]
        both = grouped_matmul(frame[rows.x], *joined, views(frame).tiling, tile, routes.starts, routes.owners)
        frame.values[gate.out], frame.values[up.out] = torch.chunk(both, 2, 1)
    else:
        run_plain(frame, rows)
        experts(frame, gate, tile)
        experts(frame, up, tile)
