"""The loop: plan a step, run it, commit its tokens. It has no thread of its own; whoever waits drives it."""

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Callable

from abreast.backends.base import Executor, LocalExecutor, StateLost
from abreast.backends.worst_step import worst_step
from abreast.core.errors import AbreastError, BackendError, one_line
from abreast.core.step import EDIT, NOT_FINITE, NOTHING_ALLOWED, SAMPLER_BYTES, Picked
from abreast.engine.adapters import AdapterStore
from abreast.engine.admission import Admission
from abreast.engine.in_flight import StepsInFlight
from abreast.engine.request import OVERFLOWED, Request
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.plan import MemoryPlan
from abreast.runner.prefix_files import entry_sizes, prefix_files
from abreast.runner.start import BeforePlan, start
from abreast.scheduler.batch import Plan
from abreast.scheduler.disk_prefixes import DiskPrefixes
from abreast.scheduler.draft import MOST_ROWS
from abreast.scheduler.draft_model import DraftModel
from abreast.scheduler.overlap import Overlap
from abreast.scheduler.pooling import EncoderScheduler, PoolingScheduler
from abreast.scheduler.proposer import make_proposer
from abreast.scheduler.recurrent import most_sequences
from abreast.scheduler.scheduler import Scheduler, TokenRun
from abreast.scheduler.sequence import DEFAULT_FLOW, Flow
from abreast.scheduler.state import StateManager
from abreast.system.interrupts import interrupts_deferred
from abreast.text.guide import TOO_LARGE

_IDLE_SECONDS = 0.005
"""While every sequence waits for its grammar, the inbox is read this often."""


class Engine:
    """Any thread may submit, abort and wait. Requests that are open together share steps."""

    def __init__(
        self,
        config: EngineConfig,
        for_chat: bool = False,
        before_plan: BeforePlan | None = None,
        started: tuple[Model, Executor, MemoryPlan] | None = None,
    ) -> None:
        self.config = config
        self.model, self.executor, self.plan = started or start(config, for_chat, before_plan)
        self.adapters = AdapterStore(config, self.model.adapters, self.model.name)
        self.admission = Admission(config, self.model, self.plan.limits.context)
        self._set_up()

    def replace_executor(self, executor: Executor) -> None:
        """While no request is open. The KV cache starts empty."""
        self._close_disk()
        self.executor = executor
        self.adapters.slots_lost()
        self._set_up()

    def _set_up(self) -> None:
        """All that a replica has of its own."""
        config = self.config
        self._inbox: deque[Callable[[], None]] = deque()
        self._guide_done = threading.Event()
        self._open: dict[Request, None] = {}
        self._changed: dict[Request, None] = {}
        self.stepped = 0
        """The tokens of the last step."""
        self._condition = threading.Condition()
        self._driver: object = None
        self._driving_thread = 0
        self._closed = False
        self._in_flight, self._cut_short = StepsInFlight(self.executor), False
        limits, program = self.plan.limits, self.model.program
        self._draft, drafts_pay = self._draft_model(), self.executor.info.drafts_pay
        proposer = None if program.pools else make_proposer(config, drafts_pay, self._draft)
        caching, windows = config.enable_prefix_caching and not program.is_encoder, program.windows
        state = StateManager(windows, limits.pages, caching, limits.states, self.model.special)
        sequences = min(config.max_num_seqs, most_sequences(limits.states)) if state.recurrent else config.max_num_seqs
        penalized = limits.sequences * min(limits.context, self.model.sampleable)
        if config.max_memory is not None:  # the plan counts a page once, however many sequences share it
            penalized = min(penalized, state.capacity)
        edit_bytes = SAMPLER_BYTES + EDIT.itemsize * penalized
        slots = room.slots if (room := self.model.adapters.room) else 0
        overlap = Overlap(self.executor.depth, self.executor.feeding)
        kind = EncoderScheduler if program.is_encoder else PoolingScheduler if program.pools else Scheduler
        self.scheduler: Scheduler = kind(
            state, limits.tokens, sequences, proposer, edit_bytes, adapter_slots=slots, overlap=overlap
        )
        self.scheduler.most_masks = limits.sequences + (MOST_ROWS if drafts_pay else 0)  # a GPU's buffer has no more
        if caching and (limit := config.prefix_cache_disk_bytes) and isinstance(local := self.executor, LocalExecutor):
            files = prefix_files(config, local, self.model.name, limit)
            self.scheduler.use_disk(DiskPrefixes(state, files, entry_sizes(local), local.page_bytes))

    def _close_disk(self) -> None:
        if self.scheduler.disk:
            self.scheduler.disk.close()

    def _draft_model(self) -> DraftModel | None:
        if not ((executor := self.executor.draft) and self.plan.draft):
            return None
        limits, program, caching = self.plan.draft.limits, executor.program, self.config.enable_prefix_caching
        state = StateManager(program.windows, limits.pages, caching, limits.states, self.model.special)
        return DraftModel(executor.run, state, limits.tokens, limits.context, program.vocabulary)

    def step(self) -> None:
        """Submits a step. Then it commits the oldest in flight, unless the executor has room for yet another."""
        with interrupts_deferred():
            self._begin_step()
            plan = self.scheduler.plan()
        done = self._run(plan)
        with interrupts_deferred():
            for run in self.scheduler.commit(*done) if done else ():
                if not self._defer(run):
                    self._advance(run)
            self._cut_short, self.stepped = False, len(done[0].step.tokens) if done else 0

    def _begin_step(self) -> None:
        """Abandons the plans in flight after an exception. A handler for that could itself be cut short by Ctrl-C."""
        self._changed, self.stepped = {}, 0
        if self._cut_short:
            self._abandon()
        if self.executor.state_lost:
            self._abandon(lost=True)
            self.scheduler.restart()
            self.adapters.slots_lost()
            self.executor.state_lost = False
        self._cut_short = True
        self._read_inbox()

    def _abandon(self, lost: bool = False) -> None:
        self._in_flight.abandon(lost)
        for plan in self.scheduler.overlap.plans[::-1]:
            self.scheduler.abandon(plan)

    def _run(self, plan: Plan | None) -> tuple[Plan, Picked] | None:
        """The oldest step in flight and its result, if that is to be committed now."""
        in_flight = self._in_flight
        try:
            if plan and (not len(plan.step.adapters) or self._fill_slots(plan)):
                in_flight.submit(plan)
            if in_flight and not (plan and len(in_flight) < self.executor.depth):
                return in_flight.take_oldest()
        except StateLost:
            with interrupts_deferred():
                self._abandon(lost=True)
                if self.executor.fault:
                    self.fail_all(self.executor.fault)
        if plan is None and self._open and not (in_flight or self.scheduler.is_reading):
            self._guide_done.wait(_IDLE_SECONDS)
            self._guide_done.clear()
        return None

    def _fill_slots(self, plan: Plan) -> bool:
        """If some adapters can no longer be read, it ends their requests and abandons the plan."""
        wanted = {span.sequence.adapter for span in plan.spans}
        faults = self.adapters.fill(self.executor, self.scheduler.adapters.slots, wanted, self._in_flight.drain)
        if faults:
            with interrupts_deferred():
                self.scheduler.abandon(plan)
                for request in [request for request in self._open if request.first.adapter in faults]:
                    self._end(request, "error", faults[request.first.adapter])
        return not faults

    def run_worst_step(self) -> None:
        """Runs the worst step that a request could cause. It leaves the KV cache as it was."""
        with interrupts_deferred():
            self._abandon()
        with contextlib.suppress(StateLost):
            self._in_flight.drain()
            self.executor.submit(worst_step(self.plan.limits, self.model.sampleable, all_drawn=True)).result()
        if self.executor.fault:
            raise BackendError(self.executor.fault)

    def check_worst_step(self) -> None:
        """Before serving."""
        try:
            self.run_worst_step()
        except AbreastError:
            raise
        except Exception as error:
            raise BackendError(
                f"The worst-case step, which is run before serving, failed with {type(error).__name__}: "
                f"{one_line(error)}. Run `abreast doctor` with the same options."
            ) from error

    @property
    def busy(self) -> bool:
        return bool(self._open or self._inbox or self._in_flight)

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

    def end_costliest_grammar(self) -> None:
        """Between steps, when memory has run out."""
        seconds = {it: sum(each.guide.seconds for each in it.choices if each.guide) for it in self._open}
        if any(seconds.values()):
            request = max(seconds, key=seconds.__getitem__)
            request.own_fault = True
            self._inbox.append(lambda: self._end(request, "error", _cannot_go_on(TOO_LARGE)))

    def submit(self, request: Request, flow: Flow = DEFAULT_FLOW) -> None:
        """The requests of one flow start in order, and together get the share of one."""
        request.first.flow = flow
        if request.first.adapter is None and self.model.adapters.default:
            request.use_adapter(self.model.adapters.default)
        self._inbox.append(lambda: self._queue(request))

    def abort(self, request: Request) -> None:
        """Takes effect before the next step. It takes no lock, since a dropped stream's finalizer calls it."""
        if not request.finished:
            self._inbox.append(lambda: self._end(request, "abort"))

    def forget_prefixes(self) -> None:
        self._inbox.append(self.scheduler.state.forget)
        if self._draft:
            self._inbox.append(self._draft.state.forget)

    def wait(self, done: Callable[[], object]) -> None:
        """Steps until ``done()``, or sleeps while another thread does."""
        me = object()
        try:
            while not done():
                with self._condition:
                    self._condition.notify_all()
                    self._condition.wait_for(lambda: self._driver in (None, me) or done())
                    if done():
                        return
                    self.check_open()
                    self._driver, self._driving_thread = me, threading.get_ident()
                self.step()
        finally:
            with self._condition:
                if self._driver is me:
                    self._driver = None
                    self._condition.notify_all()
                    if self._closed:
                        self.close()

    def check_open(self) -> None:
        if self._closed:
            raise BackendError("This LLM has been closed. Make a new one.")

    def close(self) -> None:
        """Waits for the step in progress, if another thread is in one."""
        with self._condition:
            self._closed = True
            if self._driver is not None and self._driving_thread == threading.get_ident():
                return  # from a signal handler, in the middle of a step: ``wait`` closes when that is over
            self._condition.wait_for(lambda: self._driver is None)
            self._close_disk()
            self.executor.close()
            self._inbox.clear()
            self._open.clear()
            self._in_flight.abandon(lost=True)

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _queue(self, request: Request) -> None:
        self._open[request] = None
        request.start(self.scheduler)

    def _defer(self, run: TokenRun) -> bool:
        """A slow grammar follows its token in another thread. Meanwhile the sequence waits for it, as a beam would."""
        request = (sequence := run.sequence).owner
        if not (guide := request and request.params.structured_outputs and request.slow_guide(run)):
            return False
        followed = guide.follow_in_thread(sequence.tokens[sequence.prompt_length :])
        token, run = sequence.tokens.pop(), run._replace(records=copy.copy(run.records))

        def resume() -> None:
            if sequence.owner:
                self.scheduler.extend(sequence, token)
                self._advance(run)

        followed.add_done_callback(lambda _: self._inbox.append(resume))
        followed.add_done_callback(lambda _: self._guide_done.set())
        return True

    def _advance(self, run: TokenRun) -> None:
        sequence, tokens, _, failure = run
        request: Request | None = sequence.owner
        if request is None:  # another choice of its request has failed
            return
        if tokens or not failure:
            request.take(run, self.scheduler)
            self._changed[request] = None
        if sequence.owner is None:  # it has stopped
            self._note(request)
        elif failure == NOT_FINITE:
            self._end(request, "error", f"{OVERFLOWED} {self.executor.info.overflow_advice}")
        elif failure == NOTHING_ALLOWED:
            request.own_fault = True
            self._end(request, "error", _why_nothing(request))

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


def _cannot_go_on(cause: str) -> str:
    return f"The grammar of structured_outputs cannot go on: {cause}. Simplify it."


def _why_nothing(request: Request) -> str:
    for choice in request.choices:
        if choice.guide and (error := choice.guide.error):
            return _cannot_go_on(error)
    return "Every token is banned. Loosen allowed_token_ids, logit_bias, bad_words or min_tokens."
