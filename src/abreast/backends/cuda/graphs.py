"""Steps as CUDA graphs, one for each bucket of sizes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from abreast.backends.cuda import faults
from abreast.backends.cuda.buffers import Bucket
from abreast.backends.torch.device import out_of_memory
from abreast.core.errors import BackendError
from abreast.core.notices import notice

Work = Callable[[], object]


class Graphs:
    """A bucket whose graph failed runs the same padded work eagerly. So ranks stay in step, whichever has graphs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.replays: dict[int, Work] = {}
        """Whole decoding steps, by their rows."""
        self.bodies: dict[int, Work] = {}
        """The bodies of steps with prompts or drafts, by their rows. The head's size is another in each such step."""
        self._pool: Any = None
        self._broken = False

    def bucket(self, rows: int, decoding: bool) -> Bucket | None:
        """None if none is large enough."""
        size = min((size for size in (self.replays if decoding else self.bodies) if size >= rows), default=0)
        return Bucket(size, decoding) if size else None

    def replay(self, rows: int) -> None:
        self.replays[rows]()

    def replay_body(self, rows: int) -> None:
        self.bodies[rows]()

    def add(self, bucket: Bucket, work: Work, agree: Callable[[Work, Work], bool]) -> None:
        """Largest first, so that the others fit in its memory. ``agree`` runs both on a step that is new to them."""
        if self._device.type == "cuda":
            work()  # compiles, and starts the libraries, neither of which a graph can hold
        replay = work
        try:
            replay = work if self._broken else self._capture(work)
        except Exception as error:
            if out_of_memory(error) or isinstance(error, BackendError):
                raise
            self._give_up(f"capturing one failed, with {faults.versions()} ({faults.cause(error)})")
        # A rank without a graph runs the check too, since the other ranks' gathers need it.
        if (replay is not work or self._broken) and not agree(replay, work) and replay is not work:
            self._give_up(f"the one for {bucket.rows} tokens does not give the eager result, with {faults.versions()}")
            replay = work
        (self.replays if bucket.decoding else self.bodies)[bucket.rows] = replay

    def _give_up(self, reason: str) -> None:
        self._broken = True
        notice(
            f"CUDA graphs are off, so steps are slower: {reason}.",
            "Update torch and the driver, or pass enforce_eager=True to skip the attempt.",
        )

    def _capture(self, work: Work) -> Work:
        if self._device.type != "cuda":  # under Triton's interpreter, the work itself reads the same static buffers
            return work
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        try:
            return self._record(work, self._pool)
        except Exception:
            self._recover()
            raise

    def _record(self, work: Work, pool: Any) -> Work:
        graph, failure = torch.cuda.CUDAGraph(), None
        try:
            # The outer context restores the stream if the capture fails. NCCL's watchdog may call CUDA meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                try:
                    work()
                except Exception as error:
                    failure = error
        except Exception as error:
            failure = failure or error  # after a failure, ending the capture fails too, and says only that
        if failure:
            raise failure
        return graph.replay

    def _recover(self) -> None:
        """If ending a capture fails, some versions of torch go on as if it had not ended.

        Their allocator then frees nothing and can abort the process, and their random generator refuses to draw. Only a
        private call mends the first, and only a capture that succeeds mends the second.
        """
        names = "_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"  # its name now, and in torch 2.5
        try:
            for end in filter(None, (getattr(torch._C, name, None) for name in names)):
                with contextlib.suppress(RuntimeError):  # torch has ended it itself
                    end(torch.cuda.current_device(), self._pool)
            probe = torch.zeros(1, device=self._device)
            self._record(lambda: probe.add_(1), torch.cuda.graph_pool_handle())()
            if probe.item() != 1:
                raise RuntimeError("a graph of one addition gave a wrong sum")
        except Exception as error:
            raise BackendError(
                f"Capturing a CUDA graph failed, and has left torch unable to use the GPU, with {faults.versions()} "
                f"({faults.cause(error)}). Start with enforce_eager=True (--enforce-eager), or update torch."
            ) from error
