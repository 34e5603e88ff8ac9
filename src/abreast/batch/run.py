"""Runs a batch. A worker thread journals each result as it finishes, and the main thread copies them out in order.

So neither a long reply, nor a reader that stalls, nor Ctrl-C comes between a finished result and the disk.
"""

import asyncio
import contextlib
import dataclasses
import queue
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from abreast.batch.journal import Journal
from abreast.batch.lines import Line, Result, digest
from abreast.batch.places import RESUME, Output, temporary_journal
from abreast.core.errors import BackendError, GenerationError
from abreast.core.notices import notice, progress
from abreast.engine.async_llm import AsyncLLM
from abreast.engine.engine import Engine
from abreast.engine.replicas import start_engine
from abreast.evaluate import identity
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.system import allocator

Answer = Callable[[Line, int, str], Awaitable[Result]]
"""Takes a line, the seed for it if it has none, and a name from which to make ids."""
_QUEUE_FACTOR = 2
"""This many times ``max_num_seqs`` lines are open at once for each replica, so that every step is full."""


@dataclass(frozen=True)
class Batch:
    lines: Sequence[Line]
    settings: Mapping[str, Any]
    """The command, and those of its flags that shape the results. A flag that was not given is there as None."""
    answering: Callable[[AsyncLLM], Answer]
    output: Output
    for_chat: bool = False
    most_open: int | None = None


def run_batch(config: EngineConfig, batch: Batch) -> None:
    if config.node_rank > 0:
        Engine(config)  # serves node 0, and exits with it
    with _exit_on_sigterm(), contextlib.ExitStack() as stack:
        llm, journal = _start(config, batch, stack)
        if len(journal):
            notice(f"resuming: {len(journal)} of {len(batch.lines)} results are in {journal.path}.")
        most_open = batch.most_open or _QUEUE_FACTOR * config.max_num_seqs * config.data_parallel_size
        worker = _Worker(batch, journal, batch.answering(llm), most_open)
        try:
            with worker.running(), batch.output.opened() as write:
                for index in range(len(batch.lines)):
                    worker.wait_for(index)
                    write(journal.read(index))
        except (KeyboardInterrupt, SystemExit, BackendError):
            if journal.resumable:
                notice(f"stopped, with {len(journal)} of {len(batch.lines)} results in {journal.path}; {RESUME}.")
            raise
        journal.finish()
    if worker.failures:
        number, error = min(worker.failures.items())
        raise GenerationError(
            f"{len(worker.failures)} of {len(batch.lines)} prompts failed, and have an error field in the results. "
            f"The first was on line {number}: {error}"
        )


def _start(config: EngineConfig, batch: Batch, stack: contextlib.ExitStack) -> tuple[AsyncLLM, Journal]:
    """Another run's journal is refused as early as the difference can be known."""
    output, journal = batch.output, batch.output.journal_beside()
    run = {**batch.settings, "--seed": config.seed, "the input's hash": digest(line.fields for line in batch.lines)}
    if journal is None and output.is_stdout and len(batch.lines) == 1:  # there would be nothing to resume
        journal = temporary_journal()
    if journal is not None:
        stack.callback(journal.close)
        journal.check(run)
        config = _with_recorded_context(config, journal)

    def before_plan(model: Model) -> int:
        if journal is None or journal.path:
            run.update(_of_model(config, model))  # here, since it takes memory that the weights will need
        if journal is not None:
            journal.check(run)
        if not any(line.for_server for line in batch.lines):
            allocator.trim()
            return 0
        from abreast.server import service

        return service.before_plan(model)

    if config.max_memory is not None:
        allocator.keep_little()
    engine = start_engine(config, batch.for_chat, before_plan)
    llm = stack.enter_context(contextlib.closing(AsyncLLM._over(engine)))
    run |= identity.of_arithmetic(config, engine.executor.info.method) | {"--max-model-len": engine.plan.limits.context}
    if journal is None:
        journal = output.journal_elsewhere(digest([run]))
        stack.callback(journal.close)
    journal.begin(run, config.model, config.seed)
    return llm, journal


def _of_model(config: EngineConfig, model: Model) -> dict[str, Any]:
    tokenizer = model.tokenizer
    templates = [] if tokenizer is None else [tokenizer.templates.source(with_tools) for with_tools in (False, True)]
    return identity.of_files(config, model) | {
        "chat template": digest([templates, tokenizer and tokenizer.special_tokens_map]),
        "generation config": model.defaults.sampling | {"eos": sorted(model.eos)},
    }


def _with_recorded_context(config: EngineConfig, journal: Journal) -> EngineConfig:
    """The default context follows the memory that is free, and a reply may run to its end."""
    if config.max_model_len is not None or journal.header.get("model") != config.model:
        return config
    return dataclasses.replace(config, max_model_len=journal.header["run"].get("--max-model-len"))


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


class _Worker:
    """Answers the lines that the journal lacks, on an event loop in a thread of its own."""

    def __init__(self, batch: Batch, journal: Journal, answer: Answer, most_open: int) -> None:
        self._batch, self._journal, self._answer = batch, journal, answer
        missing = [index for index in range(len(batch.lines)) if index not in journal]
        self._missing, self._most_open = iter(missing), min(most_open, len(missing))
        self._events: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        """None for each result, or the error that has ended the work."""
        self._cancel: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.failures: dict[int, str] = {}
        """By the line's number."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        shown = not (self._batch.output.is_stdout and sys.stdout.isatty())
        total, done = len(self._batch.lines), len(self._journal)
        with progress("prompts", total, show=shown, delay=2, unit="", initial=done) as self._bar:
            thread = threading.Thread(target=lambda: asyncio.run(self._work()), name="abreast-batch", daemon=True)
            thread.start()
            try:
                yield
            finally:
                with contextlib.suppress(RuntimeError):  # its loop has closed
                    self._cancel.get()()
                thread.join()

    def wait_for(self, index: int) -> None:
        while index not in self._journal:
            if error := self._events.get():
                raise error

    async def _work(self) -> None:
        loop, tasks = asyncio.get_running_loop(), asyncio.gather(*(self._take() for _ in range(self._most_open)))
        self._cancel.put(lambda: loop.call_soon_threadsafe(tasks.cancel))
        try:
            await tasks
        except BaseException as error:
            self._events.put(error)

    async def _take(self) -> None:
        for index in self._missing:
            line = self._batch.lines[index]
            # A seed by the line's place draws the same reply after a restart. Fresh seeds would favour short replies.
            seed = int(digest([self._journal.header["seed"], index])[:15], 16)
            result = await self._answer(line, seed, digest([index, line.fields]))
            if result.error is not None:
                self.failures[line.number] = result.error
            self._journal.append(index, result.pieces, failed=result.error is not None)
            del result
            self._events.put(None)
            self._bar.update()
