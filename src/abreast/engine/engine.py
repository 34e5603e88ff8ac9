"""The loop: plan a step, run it, commit its tokens. It has no thread of its own; whoever waits drives it."""

import threading
from collections import deque
from collections.abc import Callable

from abreast.core.config import EngineConfig
from abreast.core.errors import BackendError
from abreast.core.interrupts import interrupts_deferred
from abreast.core.step import NOT_FINITE
from abreast.engine.admission import Admission
from abreast.engine.request import Choice, Request
from abreast.runner.ranks.group import GaveUp, StepLost
from abreast.runner.start import start
from abreast.scheduler.scheduler import Progress, Scheduler
from abreast.scheduler.sequence import Sequence


class Engine:
    """Any thread may submit, abort and wait. Requests that are open together share steps."""

    def __init__(self, config: EngineConfig, for_chat: bool = False) -> None:
        self.config = config
        self.model, self.backend, self.plan = start(config, for_chat)
        self._inbox: deque[Callable[[], None]] = deque()
        self._open: dict[Sequence, tuple[Request, Choice]] = {}
        self._turn = threading.Condition()
        self._driver: object = None
        self._driving_thread = 0
        self._closed = False
        limits = self.plan.limits
        self.scheduler = Scheduler(limits.pages, limits.tokens, config.max_num_seqs, config.enable_prefix_caching)
        self.admission = Admission(config, self.model, limits.context)

    def step(self) -> None:
        with interrupts_deferred():
            while self._inbox:
                self._inbox.popleft()()
            if self.backend.cache_lost:
                self.scheduler.restart()
                self.backend.cache_lost = False
            step = self.scheduler.plan()
        if step is None:
            return
        try:
            picked = self.backend.run(step)
        except StepLost:
            return
        except GaveUp as error:
            with interrupts_deferred():
                for request in dict.fromkeys(request for request, _ in self._open.values()):
                    request.error = str(error)
                    self._end(request, "error")
            return
        with interrupts_deferred():
            for progress in self.scheduler.commit(picked):
                self._advance(progress)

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

    def _queue(self, request: Request) -> None:
        first, *others = request.choices
        self._open |= {choice.sequence: (request, choice) for choice in request.choices}
        self.scheduler.add(first.sequence)
        for choice in others:
            self.scheduler.fork(first.sequence, choice.sequence, request.prompt_length)

    def _advance(self, progress: Progress) -> None:
        sequence, token, record = progress
        if sequence not in self._open:  # another choice of its request has just failed
            return
        request, choice = self._open[sequence]
        if token is None:
            choice.finish("length")
        elif token >= 0:
            request.advance(choice, token, record)
        else:
            request.error = self._failure(token)
            self._end(request, "error")
            return
        if choice.finish_reason:
            self._retire(request, choice)

    def _failure(self, code: int) -> str:
        if code == NOT_FINITE:
            return f"The model's numbers overflowed to NaN or infinity. {self.backend.overflow_advice}"
        return "Every token is banned. Loosen allowed_token_ids, logit_bias, bad_words or min_tokens."

    def _end(self, request: Request, reason: str) -> None:
        for choice in reversed(request.choices):
            if choice.sequence in self._open:
                choice.finish(reason)
                self._retire(request, choice)

    def _retire(self, request: Request, choice: Choice) -> None:
        self.scheduler.remove(choice.sequence)
        del self._open[choice.sequence]
        if request.on_finish and request.finished:
            request.on_finish(request)
