"""The sampler's results on the GPU, and their one transfer to the host."""

import numpy as np
import torch
from torch import Tensor

from abreast.backends.cuda import abi
from abreast.core.step import Array, Picked


class Results:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.words = torch.zeros(rows, abi.RESULT_WORDS, dtype=torch.int32, device=device)

    def collect(self, picks: Array, picked: Picked) -> None:
        words, starts, tops = self.words[: len(picks)].cpu().numpy(), picked.starts[:-1], picks["top"]
        picked.words[starts[:, None] + np.arange(3)] = words[:, :3]
        if tops.max() > 0:
            rows, places = np.nonzero((np.arange(abi.MOST_TOP) < tops[:, None]) & (tops <= abi.MOST_TOP)[:, None])
            picked.words[starts[rows] + 3 + places] = words[rows, abi.TOP_TOKENS + places]
            picked.words[starts[rows] + 3 + tops[rows] + places] = words[rows, abi.TOP_LOGPROBS + places]

    def sort_long_tops(self, logits: Tensor, first: int, tops: Array, picked: Picked) -> None:
        """For the rows that want more than the sampler reports. Each takes a transfer of its own."""
        for row in np.flatnonzero(tops > abi.MOST_TOP).tolist():
            top, start = int(tops[row]), picked.starts[first + row] + 3
            best, order = logits[row].float().sort(descending=True, stable=True)
            logprobs = best[:top] - self.words[first + row].view(torch.float32)[abi.SHIFT]
            picked.words[start : start + 2 * top] = torch.cat((order[:top].int(), logprobs.view(torch.int32))).cpu()
