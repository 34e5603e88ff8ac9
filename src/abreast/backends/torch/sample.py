"""Reduces rows of logits to records on the device, by the same rules and noise as the cpu backend."""

import numpy as np
import torch
from torch import Tensor

from abreast.core.step import NO_MASK, NOT_FINITE, NOTHING_ALLOWED, SAMPLE, Array, Picked, Step


def pick(logits: Tensor, sampleable: int, step: Step, rows: slice, picked: Picked) -> None:
    picks = step.picks[rows]
    finite = logits.isfinite().all(-1)
    logits = logits.float().nan_to_num_(0, 0, 0)
    tokens = _column(picks, "target", logits).long()[:, 0]
    if len(drawn := np.flatnonzero(picks["target"] == SAMPLE).tolist()):
        tokens[drawn] = _sample(logits[drawn, :sampleable], picks[drawn], step)
    tokens = torch.where(finite, tokens, NOT_FINITE)
    starts = picked.starts[rows]
    picked.words[starts] = tokens.cpu().numpy()
    if picks["top"].max() < 0:
        return

    shift, own = logits.logsumexp(-1, keepdim=True), logits.gather(1, tokens.clamp(min=0)[:, None])
    picked.words[starts + 1] = (own - shift)[:, 0].cpu().numpy().view(np.int32)
    picked.words[starts + 2] = (logits[:, :sampleable] > own).sum(-1).cpu().numpy() + 1
    best, order = logits[:, :sampleable].topk(int(picks["top"].max()))
    best_here, order_here = (best - shift).cpu().numpy(), order.cpu().numpy()
    for row, top in enumerate(picks["top"].tolist()):
        if top > 0:
            record = picked.records(rows.start + row, 1, top)
            record["top_tokens"], record["top_logprobs"] = order_here[row, :top], best_here[row, :top]


def _column(records: Array, name: str, like: Tensor) -> Tensor:
    values = records[name].astype(np.float32 if records[name].dtype.kind == "f" else np.int64)
    return torch.tensor(values, device=like.device)[:, None]


def _sample(work: Tensor, picks: Array, step: Step) -> Tensor:
    for row, one in zip(work, picks, strict=True):
        _edit(row, one, step)
    best, greedy = work.max(-1, keepdim=True)
    tokens = greedy
    if picks["temperature"].any():
        temperature = _column(picks, "temperature", work)
        weights = ((work - best) / torch.where(temperature > 0, temperature, 1)).exp_().nan_to_num_(0)
        weights.masked_fill_(weights < _column(picks, "min_p", work), 0)
        if picks["top_k"].any() or (picks["top_p"] < 1).any():
            weights = _keep_heaviest(weights, _column(picks, "top_k", work), _column(picks, "top_p", work))
        reached = weights.cumsum(-1)
        # The first token with a weight that passes the noise, or the likeliest if rounding leaves none.
        passes = (reached > _column(picks, "noise", work) * reached[:, -1:]) & (weights > 0)
        drawn = passes.to(torch.uint8).argmax(-1, keepdim=True)
        tokens = torch.where((temperature > 0) & passes.any(-1, keepdim=True), drawn, greedy)
    return torch.where(best == -torch.inf, NOTHING_ALLOWED, tokens)[:, 0]


def _edit(row: Tensor, one: np.void, step: Step) -> None:
    if one["mask"] != NO_MASK:
        allowed = np.unpackbits(step.masks[one["mask"]].view(np.uint8), bitorder="little")[: len(row)]
        row.masked_fill_(torch.tensor(allowed == 0, device=row.device), -torch.inf)
    if one["edits"]:
        edits = step.edits[one["first_edit"] : one["first_edit"] + one["edits"]]
        ids, bias = _column(edits, "token", row), _column(edits, "bias", row)
        repetition, penalty = _column(edits, "repetition", row), _column(edits, "penalty", row)
        values = row[ids] + bias
        row[ids] = (torch.where(values > 0, values / repetition, values * repetition) - penalty).clamp(max=3e38)


def _keep_heaviest(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    heaviest, order = weights.sort(dim=-1, descending=True, stable=True)
    heaviest.masked_fill_((torch.arange(weights.shape[1], device=weights.device) >= top_k) & (top_k > 0), 0)
    reached = heaviest.cumsum(-1)
    heaviest.masked_fill_((reached - heaviest >= top_p * reached[:, -1:]) & (top_p < 1), 0)
    return weights.scatter_(1, order, heaviest)
