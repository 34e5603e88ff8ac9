"""A linear layer for each head, as one matmul in which the heads stand for experts that every token takes."""

import functools

import torch

from abreast.backends.cuda.buffers import views
from abreast.backends.cuda.kernels.matmul import grouped_matmul, matmul, matmul_batches
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.ops import latent_attention as plain
from abreast.backends.torch.table import MATMUL, kernel
from abreast.program.ops import HeadLinear


@kernel(MATMUL, HeadLinear, when=lambda table, op: not table.source.form(op.heads[0]), batches=matmul_batches)
@kernel(
    "quantized matmul", HeadLinear, when=lambda table, op: bool(table.source.form(op.heads[0])), batches=matmul_batches
)
def head_linear(frame: Frame, op: HeadLinear) -> None:
    joined, tiling = frame.weights.joined.get(op.heads[0]), views(frame).tiling
    if joined is None:  # they are on the host, or there is one head
        frame.values[op.out] = plain.head_linear(frame, op, functools.partial(matmul, tiling=tiling))
        return
    x, heads = frame[op.x], len(op.heads)
    by_head = x.view(len(x), heads, -1).transpose(0, 1).contiguous().flatten(0, 1)
    starts = torch.arange(0, len(by_head) + 1, len(x), dtype=torch.int32, device=x.device)
    results = grouped_matmul(by_head, [joined], [], tiling, None, starts).view(heads, len(x), -1)
    frame.values[op.out] = results.transpose(0, 1).flatten(1)
