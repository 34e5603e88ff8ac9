"""torch's own fused ops. They suit only some stages, and run only where tuning has found them right and fastest."""

from __future__ import annotations

import numpy as np

from abreast.backends.torch.ops.frame import Frame, torch
from abreast.core.sizes import ceil_div
from abreast.core.step import PAGE
from abreast.program import ops


def can_add_norm(op: ops.Norm) -> bool:
    return not (op.centred or op.bias or op.gain_step or (op.gain and op.gain.precise))


def add_norm(frame: Frame, add: ops.Elementwise, op: ops.Norm) -> None:
    """A row whose squares overflow comes out as zeros. But the sum goes on to the last norm, which makes it NaN."""
    total = frame.values[add.out] = torch.add(frame[add.inputs[0]], frame[add.inputs[1]])
    gain = frame.weights.vector(op.gain) if op.gain else None
    runs = torch.nn.functional.rms_norm(total.view(-1, op.run), [op.run], gain, op.eps)
    frame.values[op.out] = runs.view(total.shape)


def can_attend(op: ops.Attend) -> bool:
    whole_groups = op.x.width == op.cache.heads * op.group * op.grain
    return whole_groups and op.cache.dtype != "int8" and not (op.cache.window or op.cap or op.sinks)


def attend_prompts(frame: Frame, op: ops.Attend, above: int) -> None:
    """Fills the op's result for each sequence that has more than so many tokens, from a copy of its keys.

    That copy is smaller than the plain op's, which the memory plan counts.
    """
    from torch.nn.attention import SDPBackend, bias, sdpa_kernel

    step, group = frame.inputs.step, frame.program.group(op.cache)
    if (name := ("prompts", group, above)) not in frame.memo:
        frame.memo[name] = []
        for sequence in np.flatnonzero(np.diff(step.starts) > above):
            rows = slice(*step.starts[sequence : sequence + 2].tolist())
            length = int(step.positions[rows.stop - 1]) + 1
            pages = torch.tensor(step.tables[group, sequence, : ceil_div(length, PAGE)])
            frame.memo[name].append((rows, length, pages.to(frame.weights.device, non_blocking=True)))
    heads = op.cache.heads, op.group, op.grain
    for rows, length, pages in frame.memo[name]:
        # KV heads stand for a batch, and each serves its group through a stride of 0, which every fused kernel takes.
        held = frame.caches[op.cache].index_select(1, pages).flatten(1, 2)[:, :length]
        keys, values = held.transpose(1, 2)[:, :, None].expand(-1, -1, op.group, -1, -1)
        queries, out = (frame[it][rows].view(-1, *heads).permute(1, 2, 0, 3) for it in (op.x, op.out))
        mask = bias.causal_lower_right(rows.stop - rows.start, length)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # others hold all the scores
            out.copy_(torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=op.scale))
