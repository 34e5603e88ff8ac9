"""How the pool's threads walk a list of stages.

There is no barrier. A stage is cut into tasks and published as a *phase*: one word, a serial number above the count of
tasks. Each thread claims tasks from the front of its own share, which keeps its reads in one stream, and then from the
back of the others'. Whoever finishes the last task publishes the next phase. So a thread that the system has put aside
holds up only the task that it is in.

A share's claims are one word too, tagged with the serial. A late thread's compare-and-swap therefore fails, and a
thread that holds a claim knows that the phase still stands.
"""

from typing import Any

from abreast.backends.cpu.abi import (
    ABORT,
    BY_QUERY_BLOCK,
    BY_ROW,
    BY_SEQUENCE,
    CALL,
    CLAIMS,
    DONE,
    LINE,
    PHASE,
    POOL,
    RUNNING,
    STAGE,
)
from abreast.backends.cpu.kernels.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_function,
    call_kernel,
    compare_and_swap,
    inline,
    pause,
    record,
    touch,
)
from abreast.backends.cpu.kernels.records import as_frame, as_matmul

as_call, as_stage, as_pool = record(CALL.dtype), record(STAGE.dtype), record(POOL.dtype)
_CALL_BYTES, _STAGE_BYTES = CALL.size, STAGE.size
_SERIAL = 1 << 18
_BACK = 1 << 9
_SHARE = 128
"""The most tasks in a share. Times the most threads it stays under _SERIAL, and alone under _BACK."""
_SPINS = 200
"""Then a waiting thread offers its core to others."""
_IDLE_SPINS = 4000
"""A few milliseconds: a worker outwaits Python's part of a step, and then goes to sleep."""
_FETCHED, _FETCHED_STAGES = 1 << 24, 64
"""The most that all waiting threads read ahead. The bytes are half of a usual last-level cache."""
_FETCH, _FETCH_A_YIELD = 256, 1 << 17
"""The bytes of each half of a matrix between two looks at the phase, and all bytes between two offers of the core."""


@inline
def _units(pool: Any, stage: Any) -> int:
    frame = as_frame(pool.frame)
    count = frame.rows if stage.axis == BY_ROW else frame.block_count if stage.axis == BY_QUERY_BLOCK else 1
    units: int = stage.units * (frame.sequences if stage.axis == BY_SEQUENCE else count)
    return units


@inline
def _do(pool: Any, task: int, tasks: int, thread: int) -> None:
    """Calls with units of their own lie end to end in the stage. The others each take all of the task's."""
    stage = as_stage(pool.stages + pool.stage * _STAGE_BYTES)
    units = _units(pool, stage)
    lo, hi = units * task // tasks, units * (task + 1) // tasks
    for index in range(stage.first_call, stage.last_call):
        call = as_call(pool.calls + index * _CALL_BYTES)
        start, stop = max(lo - call.first_unit, 0), min(hi - call.first_unit, call.units if call.units else hi)
        if start < stop:
            call_kernel(call.kernel, call.record, pool.frame, start, stop, thread)


@inline
def _advance(pool: Any, thread: int) -> None:
    """Runs on the spot the stages that are too small to share, and publishes the first that is not."""
    while pool.stage < pool.last_stage and not atomic_load(pool.words + ABORT):
        stage = as_stage(pool.stages + pool.stage * _STAGE_BYTES)
        tasks = min(_units(pool, stage) // stage.grain, _SHARE * pool.threads)
        if tasks > 1 and pool.threads > 1:
            atomic_store(pool.words + DONE, 0)
            atomic_store(pool.words + PHASE, (atomic_load(pool.words + PHASE) // _SERIAL + 1) * _SERIAL + tasks)
            return
        _do(pool, 0, 1, thread)
        pool.stage += 1
    atomic_store(pool.words + RUNNING, 0)


@inline
def _claim(word: int, tag: int, size: int, own: bool) -> int:
    """A task's place in its share, or -1 if none is left."""
    while True:
        seen = atomic_load(word)
        taken = max(seen - tag, 0)  # an older tag means that the share is untouched
        front, back = taken % _BACK, taken // _BACK
        if front + back >= size:  # as it also is under a newer tag
            return -1
        if compare_and_swap(word, seen, tag + taken + (1 if own else _BACK)):
            place: int = front if own else size - 1 - back
            return place


@inline
def _work(pool: Any, phase: int, thread: int) -> None:
    tasks, threads = phase % _SERIAL, pool.threads
    for distance in range(threads):
        share = (thread + distance) % threads
        start, stop = tasks * share // threads, tasks * (share + 1) // threads
        finished = 0
        while start < stop:  # with many threads, most shares of a small stage are empty
            place = _claim(pool.words + CLAIMS + share * LINE, phase - tasks, stop - start, distance == 0)
            if place < 0:
                break
            _do(pool, start + place, tasks, thread)
            finished += 1
        if finished and atomic_add(pool.words + DONE, finished) == tasks:
            pool.stage += 1
            _advance(pool, thread)
        if atomic_load(pool.words + PHASE) != phase:
            return


@inline
def _fetch(pool: Any, stage: Any, share: int, room: int, phase: int, thread: int) -> int:
    """Reads at most ``room`` bytes of a share's weights. Returns the room that is left, or 0 once there is work."""
    lo, hi = stage.units * share // pool.threads, stage.units * (share + 1) // pool.threads
    for index in range(stage.first_call, stage.last_call):
        call = as_call(pool.calls + index * _CALL_BYTES)
        op, first, last = as_matmul(call.record), max(lo - call.first_unit, 0), min(hi - call.first_unit, call.units)
        for place in range(op.weight + first * op.panel, op.weight + last * op.panel - _FETCH + 1, _FETCH):
            waits = atomic_load(pool.words + PHASE) == phase and (thread or atomic_load(pool.words + RUNNING))
            if not waits or room <= 0:
                return 0
            for line in range(place, place + _FETCH, 64):
                touch(line)
                touch(line + op.half)
            room -= 2 * _FETCH
            if room % _FETCH_A_YIELD < 2 * _FETCH:
                call_function(pool.yield_core)
    return room


@inline
def _fetch_ahead(pool: Any, phase: int, thread: int) -> None:
    """Until the next phase, reads the coming weights into the cache. Memory would otherwise stand idle.

    Thread 1 reads thread 0's share too, since thread 0 spends the time between two steps in Python.
    """
    current = max(0, min(pool.stage, pool.last_stage - 1))  # the run may be over, or have no stage at all
    stage, room = as_stage(pool.stages + current * _STAGE_BYTES), _FETCHED // pool.threads * (2 if thread == 1 else 1)
    room -= room % _FETCH_A_YIELD + 1
    for _ in range(_FETCHED_STAGES if stage.upcoming >= 0 else 0):
        stage = as_stage(pool.stages + stage.upcoming * _STAGE_BYTES)
        for behind in range(2 if thread == 1 else 1):
            room = _fetch(pool, stage, thread - behind, room, phase, thread)
            if room <= 0:
                return


@inline
def _follow(pool: Any, thread: int, idle_spins: int) -> None:
    """Works on each new phase, until the run has been over for ``idle_spins`` spins."""
    words, seen, spins, idle = pool.words, 0, 0, 0
    while idle <= idle_spins:
        phase = atomic_load(words + PHASE)
        if phase != seen:
            _work(pool, phase, thread)
            _fetch_ahead(pool, phase, thread)
            seen, spins, idle = phase, 0, 0
            continue
        if not atomic_load(words + RUNNING):
            idle += 1 + idle_spins * atomic_load(words + ABORT)
        spins += 1
        if spins < _SPINS:
            pause()
        else:
            call_function(pool.yield_core)


def run(pool_at: int, first_stage: int, last_stage: int) -> None:
    pool = as_pool(pool_at)
    pool.stage, pool.last_stage = first_stage, last_stage
    atomic_store(pool.words + RUNNING, 1)
    _advance(pool, 0)
    _follow(pool, 0, 0)


def serve(pool_at: int, thread: int) -> None:
    _follow(as_pool(pool_at), thread, _IDLE_SPINS)
