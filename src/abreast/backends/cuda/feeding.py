"""What lets the host plan the next step while the GPU runs this one."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch

from abreast.backends.base import Limits
from abreast.backends.cuda import abi
from abreast.backends.cuda.buffers import ResultBuffer, StepBuffer
from abreast.backends.worst_step import made_up_step
from abreast.core.feed import FEED, NONE, FedStep
from abreast.core.step import EDIT, PICK, Picked


class RunningStep(Future[Picked]):
    """No thread watches the GPU. So this is done only once ``result`` has been called, which does the waiting."""

    def __init__(self, finish: Callable[[], Picked]) -> None:
        super().__init__()
        self._finish = finish

    def result(self, timeout: float | None = None) -> Picked:
        if not self.done():
            try:
                self.set_result(self._finish())
            except Exception as error:
                self.set_exception(error)
        return super().result()


def check_feeding(buffer: StepBuffer, results: ResultBuffer, limits: Limits, feed: Callable[[int], None]) -> None:
    """Sends a table with token 1, and feeds tokens 1 and 0 into it. Raises if the sampler would get other edits."""
    plain, sent = made_up_step([1], Limits(1, 1, 1, limits.pages)), np.array([(1, 2, 1, 0)], EDIT)
    plain.picks["edits"] = 1
    for token, first_count in (1, 0), (0, NONE):
        feeds = np.array([(0, 0, 0, first_count, 1, 1.5, 0.1, 0.3)], FEED)
        views = buffer.send(FedStep(**vars(plain) | {"edits": sent}, feeds=feeds, counts=np.array([6], np.int32)))
        results.words[0, abi.TOKEN] = token
        feed(1)
        if views.tokens.tolist() != [token]:
            raise ValueError("it gave a wrong token")
    first, count = np.array(views.picks[0].tolist(), np.int32).view(PICK)[["first_edit", "edits"]].item()
    expected = np.array([(1, 2, 1.5, 0.1 * 7 + 0.3), (0, 0, 1.5, 0.1 + 0.3)], EDIT).view(np.int32)
    if not torch.equal(views.words[first : first + 4 * count].cpu(), torch.from_numpy(expected)):
        raise ValueError("it gave wrong penalties")
