"""The loop: plan a step, run it, commit its tokens. It has no thread of its own; whoever waits drives it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

from abreast.backends.worst_step import worst_step
from abreast.core.errors import BackendError
from abreast.core.step import NOT_FINITE, NOTHING_ALLOWED
from abreast.engine.admission import Admission
from abreast.engine.request import Request
from abreast.options.config import EngineConfig
from abreast.options.speculation import speculation
from abreast.runner.ranks.group import GaveUp, StepLost
from abreast.runner.start import start
from abreast.scheduler.drafts import Drafter
from abreast.scheduler.scheduler import Progress, Scheduler
from abreast.system.interrupts import interrupts_deferred


class Engine:
    """Any thread may submit, abort and wait. Requests that are open together share steps."""

    def __init__(self, config: EngineConfig, for_chat: bool = False) -> None:
        self.config = config
        self.model, self.backend, self.plan = start(config, for_chat)
        self._inbox: deque[Callable[[], None]] = deque()
        self._open: dict[Request, None] = {}
        self._changed: dict[Request, None] = {}
        self.stepped = 0
        """The tokens of the last step."""
        self._turn = threading.Condition()
        self._driver: object = None
        self._driving_thread = 0
        self._closed = False
        limits = self.plan.limits
        asked = config.speculative_config
        drafts = self.backend.drafts_pay if asked is None else asked is not False
        drafter = Drafter(speculation(asked)) if drafts else None
        seats = config.max_num_seqs
        self.scheduler = Scheduler(limits.pages, limits.tokens, seats, config.enable_prefix_caching, drafter)
        self.admission = Admission(config, self.model, limits.context)

    def step(self) -> None:
        with interrupts_deferred():
            self._changed, self.stepped = {}, 0
            self._read_inbox()
            if self.backend.cache_lost:
                self.scheduler.restart()
                self.backend.cache_lost = False
            began, drafted = time.perf_counter(), self.scheduler.drafted
            step = self.scheduler.plan()
        if step is None:
            return
        try:
            picked = self.backend.run(step)
        except StepLost:
            return
        except GaveUp as error:
            with interrupts_deferred():
                self.fail_all(str(error))
            return
        with interrupts_deferred():
            self.stepped = len(step.tokens)
            scheduler, drafted = self.scheduler, self.scheduler.drafted - drafted
            if scheduler.drafter and len(step.tables) + drafted == self.stepped:
                scheduler.drafter.time(len(step.tables), drafted, time.perf_counter() - began)
            for progress in scheduler.commit(picked):
                self._advance(progress)
                for further in progress.further:
                    if further.sequence.owner is not None:
                        scheduler.accept(further)
                        self._advance(further)

    def prove(self) -> None:
        """Runs the worst step that a request could cause. It leaves the cache as it was."""
        with contextlib.suppress(StepLost):
            self.backend.run(worst_step(self.plan.limits, self.model.sampleable, all_drawn=True))

    @property
    def busy(self) -> bool:
        return bool(self._open or self._inbox)

    def take_changed(self) -> list[Request]:
        """Those that the last step advanced or ended."""
        changed, self._changed = self._changed, {}
        return list(changed)

    def fail_all(self, reason: str, only_running: bool = False) -> None:
        """Between steps."""
        self._read_inbox()
        running = {sequence.owner for sequence in self.scheduler.running}
        for request in [request for request in self._open if request in running or not only_running]:
            self._end(request, "error", reason)

    def submit(self, request: Request) -> None:
        self._inbox.append(lambda: self._queue(request))

    def abort(self, request: Request) -> None:
        """Takes effect before the next step. It takes no lock, since a dropped stream's finalizer calls it."""
        if not request.finished:
            self._inbox.append(lambda: self._end(request, "abort"))

    def forget_prefixes(self) -> None:
        self._inbox.append(self.scheduler.pool.forget_all)

    def wait(self, done: Callable[[], object]) -> None:
        """Steps until ``done()``, or sleeps while another thread does."""
        me = object()
        try:
            while not done():
                with self._turn:
                    self._turn.notify_all()
                    self._turn.wait_for(lambda: self._driver in (None, me) or done())
                    if done():
                        return
                    self.check_open()
                    self._driver, self._driving_thread = me, threading.get_ident()
                self.step()
        finally:
            with self._turn:
                if self._driver is me:
                    self._driver = None
                    self._turn.notify_all()
                    if self._closed:
                        self.close()

    def check_open(self) -> None:
        if self._closed:
            raise BackendError("This LLM has been closed. Make a new one.")

    def close(self) -> None:
        """Waits for the step in progress, if another thread is in one."""
        with self._turn:
            self._closed = True
            if self._driver is not None and self._driving_thread == threading.get_ident():
                return  # from a signal handler, in the middle of a step: ``wait`` closes when that is over
            self._turn.wait_for(lambda: self._driver is None)
            self.backend.close()
            self._inbox.clear()
            self._open.clear()

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _queue(self, request: Request) -> None:
        self._open[request] = None
        request.start(self.scheduler)

    def _advance(self, progress: Progress) -> None:
        request: Request | None = progress.sequence.owner
        if request is None:  # another choice of its request has just failed
            return
        if progress.token == NOT_FINITE:
            reason = f"The model's numbers overflowed to NaN or infinity. {self.backend.overflow_advice}"
            self._end(request, "error", reason)
        elif progress.token == NOTHING_ALLOWED:
            request.own_fault = True
            self._end(request, "error", _why_nothing(request))
        else:
            request.take(progress, self.scheduler)
            self._note(request)

    def _end(self, request: Request, reason: str, error: str | None = None) -> None:
        if request in self._open:
            request.error = error
            request.end(reason, self.scheduler)
            self._note(request)

    def _note(self, request: Request) -> None:
        self._changed[request] = None
        if request.finished:
            del self._open[request]
            if request.on_finish:
                request.on_finish(request)


def _why_nothing(request: Request) -> str:
    for choice in request.choices:
        if choice.guide and (error := choice.guide.error):
            return f"The grammar of structured_outputs cannot go on: {error}. Simplify it."
    return "Every token is banned. Loosen allowed_token_ids, logit_bias, bad_words or min_tokens."
