"""Decoding steps as CUDA graphs, one for each bucket of batch sizes."""

from collections.abc import Callable
from typing import Any

import torch

from abreast.backends.cuda import faults
from abreast.backends.torch.device import out_of_memory
from abreast.core.notices import notice

Work = Callable[[], None]


class Graphs:
    """A bucket whose graph failed runs the same padded work eagerly. So ranks stay in step, whichever has graphs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.replays: dict[int, Work] = {}
        self._pool: Any = None
        self._broken = False

    def bucket(self, rows: int) -> int:
        """0 if none is large enough."""
        return min((size for size in self.replays if size >= rows), default=0)

    def replay(self, bucket: int) -> None:
        self.replays[bucket]()

    def add(self, bucket: int, work: Work, agree: Callable[[Work, Work], bool]) -> None:
        """Largest first, so that the others fit in its memory. ``agree`` runs both on a step that is new to them."""
        work()  # compiles, and starts the libraries, neither of which a graph can hold
        replay = work
        try:
            replay = work if self._broken else self._capture(work)
        except Exception as error:
            if out_of_memory(error):
                raise
            self._give_up(f"capturing one failed, with {faults.versions()} ({faults.cause(error)})")
        if not agree(replay, work) and replay is not work:
            self._give_up(f"the one for {bucket} sequences does not give the eager result, with {faults.versions()}")
            replay = work
        self.replays[bucket] = replay

    def _give_up(self, reason: str) -> None:
        self._broken = True
        notice(
            f"CUDA graphs are off, so decoding is slower: {reason}.",
            "Update torch and the driver, or pass enforce_eager=True to skip the attempt.",
        )

    def _capture(self, work: Work) -> Work:
        if self._device.type != "cuda":  # under Triton's interpreter, the work itself reads the same static buffers
            return work
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream if the capture fails. NCCL's watchdog thread may call CUDA meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream(self._device)),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            work()
        return graph.replay
