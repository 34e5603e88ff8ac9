"""The prefix cache on disk, as a second level of each pool of pages and of recurrent state.

Entries are read into pages that no sequence holds, and named, so that the usual look-up finds them. Pages are written
by a thread that does not hold them either, and drops its copy of one that was evicted meanwhile.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from abreast.core.errors import one_line
from abreast.core.notices import notice
from abreast.core.step import PAGE, Array
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import StateManager
from abreast.system.prefix_files import PrefixFiles

SHORTEST_PROMPT = 256
"""Shorter ones are computed in a moment, and are neither written nor looked for."""
_READERS = 2
BUFFERS = _READERS + 1
"""Each holds the largest entry."""
_READ_SECONDS = 0.1
"""Of one step. Streams go on decoding while a long prefix is read."""
_PAGE_NANOSECONDS = 1000
"""Each page of a prompt counts as used so much earlier than the one before, so the start is evicted last."""


class PageBytes(Protocol):
    """An executor's pages. The pools are its groups of the KV cache, and then any slots of recurrent state."""

    def read(self, pool: int, page: int, out: Array) -> None: ...

    def write(self, pool: int, page: int, data: Array) -> None: ...


class _Entry(NamedTuple):
    pool: int
    name: bytes
    end: int
    """The tokens up to its end."""

    @property
    def file(self) -> str:
        return f"{self.name.hex()}.{self.pool}"


class _ToWrite(NamedTuple):
    entry: _Entry
    used: int
    is_new: bool
    """It has just been computed, so a file of that name may be a damaged one."""


@dataclass
class _Reading:
    """Of a sequence that is about to start."""

    entries: list[_Entry]
    """All that its hit needs."""
    missing: deque[_Entry]


class DiskPrefixes:
    def __init__(
        self, state: StateManager, files: PrefixFiles, sizes: tuple[int, ...], pages: Callable[[], PageBytes]
    ) -> None:
        """``sizes`` are the bytes of a page in each pool. ``pages`` is called once the executor has loaded."""
        self._state, self._pools, self._files, self._sizes = state, state.pools, files, sizes
        self._pages = functools.cache(pages)
        self._buffers = [np.empty(max(sizes), np.uint8) for _ in range(BUFFERS)]
        self._readers = ThreadPoolExecutor(_READERS, "abreast-prefix-reader")
        self._writer = ThreadPoolExecutor(1, "abreast-prefix-writer")
        self._reading: weakref.WeakKeyDictionary[Sequence, _Reading] = weakref.WeakKeyDictionary()
        self._started: weakref.WeakKeyDictionary[Sequence, int] = weakref.WeakKeyDictionary()
        self._writing = threading.Lock()
        self._has_job = self._complained = False
        self._seconds_left = _READ_SECONDS
        self.is_reading = False
        """A sequence could not start in this step, since more of its prefix is to be read."""

    def begin_step(self) -> None:
        self._seconds_left, self.is_reading = _READ_SECONDS, False

    @property
    def has_read(self) -> bool:
        """In this step."""
        return self._seconds_left < _READ_SECONDS

    def has_more(self, sequence: Sequence) -> bool:
        """Whether the disk has a longer prefix of it than memory. Once that has been read, no longer."""
        if sequence.prompt_length < SHORTEST_PROMPT:
            return False
        if sequence not in self._reading:
            self._reading[sequence] = self._find(sequence, min(sequence.reusable, sequence.prompt_length))
        return bool(self._reading[sequence].missing)

    def read(self, sequence: Sequence) -> bool:
        """After ``has_more``, for as long as this step allows. False if there is still more."""
        began, reading = time.perf_counter(), self._reading[sequence]
        if self._seconds_left > 0:
            if damaged := self._read_until(reading, began + self._seconds_left):
                reading = self._reading[sequence] = self._find(sequence, damaged - 1)
            self._seconds_left -= time.perf_counter() - began
        self.is_reading |= bool(reading.missing)
        return not reading.missing

    def _find(self, sequence: Sequence, most: int) -> _Reading:
        def has(pool: int, name: bytes) -> bool:
            entry = _Entry(pool, name, 0)
            return name in self._pools[pool].by_name or not self._sizes[pool] or self._files.has(entry.file)

        entries = self._needed(sequence, self._state.longest_hit(sequence, has, most))
        return _Reading(entries, deque(it for it in entries if it.name not in self._pools[it.pool].by_name))

    def _needed(self, sequence: Sequence, hit: int) -> list[_Entry]:
        """To resume after so many tokens."""
        firsts = [group.first_page(hit) for group in self._state.groups]
        firsts += [hit // PAGE - 1] if self._state.recurrent else []
        return [
            _Entry(pool, sequence.page_name(index), (index + 1) * PAGE)
            for index in range(hit // PAGE)
            for pool, first in enumerate(firsts)
            if index >= first
        ]

    def _read_until(self, reading: _Reading, deadline: float) -> int | None:
        """Gives the end of the first entry that was damaged, or for which there was no room."""
        pools, pages, taking, failed = self._pools, self._pages(), threading.Lock(), list[int]()
        held = [
            (pools[pool], pools[pool].hold(pools[pool].by_name[name]))
            for pool, name, _ in reading.entries
            if name in pools[pool].by_name
        ]

        def read(buffer: Array) -> None:
            while True:
                with taking:
                    if failed or not reading.missing:
                        return
                    entry = reading.missing.popleft()
                    if entry.name in (pool := pools[entry.pool]).by_name:
                        continue
                    if not pool.free:
                        return failed.append(entry.end)
                    held.append((pool, page := pool.take()))
                if len(data := buffer[: self._sizes[entry.pool]]):
                    if not self._files.read(entry.file, data):
                        return failed.append(entry.end)
                    pages.write(entry.pool, page, data)
                pool.name(page, entry.name)
                if time.perf_counter() > deadline:
                    return

        try:
            futures = [self._readers.submit(read, buffer) for buffer in self._buffers[:_READERS]]
            for error in filter(None, [future.exception() for future in futures]):
                raise error
        finally:
            for pool, page in reversed(held):
                pool.release(page)
        return min(failed, default=None)

    def admitted(self, sequence: Sequence, hit: int) -> None:
        """What it has found counts as used now, and is written if the disk lacks it."""
        self._reading.pop(sequence, None)
        if sequence.prompt_length >= SHORTEST_PROMPT:
            self._started[sequence] = time.time_ns()
            self._queue(sequence, self._needed(sequence, hit), is_new=False)

    def advanced(self, sequence: Sequence, start: int) -> None:
        """After a step from ``start``. A reply is written only once it is part of a later prompt."""
        if start >= sequence.prompt_length or sequence not in self._started:
            return
        groups, recurrent = len(self._state.groups), self._state.recurrent
        marks = recurrent.holdings[sequence].marks if recurrent else ()
        entries = [
            _Entry(pool, sequence.page_name(index), (index + 1) * PAGE)
            for index in range(start // PAGE, min(sequence.computed, sequence.prompt_length) // PAGE)
            for pool in range(groups + ((index + 1) * PAGE in marks))
        ]
        self._queue(sequence, entries, is_new=True)

    def _queue(self, sequence: Sequence, entries: list[_Entry], is_new: bool) -> None:
        if not entries:
            return
        started, pages = self._started[sequence], self._pages()
        with self._writing:
            for entry in entries:
                pool = self._pools[entry.pool]
                if self._sizes[entry.pool] and (page := pool.by_name.get(entry.name)):
                    waiting = pool.unwritten.get(page)
                    used = started - entry.end // PAGE * _PAGE_NANOSECONDS
                    pool.unwritten[page] = _ToWrite(entry, used, is_new or bool(waiting and waiting.is_new))
            if not self._has_job:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    self._writer.submit(self._write_all, pages)
                    self._has_job = True

    def _write_all(self, pages: PageBytes) -> None:
        while True:
            with self._writing:
                waiting = [(page, it) for pool in self._pools for page, it in pool.unwritten.copy().items()]
                self._has_job = bool(waiting)
            if not waiting:
                return self._files.note_use()
            try:
                for page, to_write in sorted(waiting, key=lambda it: -it[1].used):
                    self._write(pages, page, to_write)
            except Exception as error:
                for pool in self._pools:
                    pool.unwritten.clear()
                if not self._complained:
                    self._complained, cause = True, getattr(error, "strerror", None) or one_line(error)
                    notice(
                        f"prompts cannot be kept in {self._files.folder} ({cause}), so a restart will compute them.",
                        "Free some room there, or set ABREAST_CACHE_DIR to another folder.",
                    )

    def _write(self, pages: PageBytes, page: int, to_write: _ToWrite) -> None:
        """A page leaves ``unwritten`` before it changes. So if it is still there after the copy, that is whole."""
        entry, used, is_new = to_write
        unwritten, data = self._pools[entry.pool].unwritten, self._buffers[-1][: self._sizes[entry.pool]]
        if unwritten.get(page) is not to_write:
            return
        if needed := (is_new or not self._files.touch(entry.file, used)):
            pages.read(entry.pool, page, data)
        with self._writing:
            whole = unwritten.get(page) is to_write and unwritten.pop(page, None)
        if needed and whole:
            self._files.write(entry.file, data, used)

    def close(self) -> None:
        """Waits until all is written."""
        self._writer.shutdown()
        self._readers.shutdown()
        self._pages.cache_clear()
        self._buffers.clear()
