"""Tries a new grammar in a child process: compiles it, writes random text under it, and measures what that takes.

One that hangs, overflows the stack or fills the memory kills only the child.
"""

import json
import random
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from abreast.core.sizes import GIB, MIB
from abreast.system import allocator
from abreast.system.children import die_with_parent, python_command
from abreast.system.reservations import account
from abreast.text.grammar_source import matcher_of, source_of

SECONDS = 5
"""Of CPU time, so that a busy machine refuses no more than an idle one."""
_QUICK_SECONDS = 0.5
_QUICK, _SLOW = threading.Semaphore(2), threading.Semaphore(1)
"""A grammar that takes longer than ``_QUICK_SECONDS`` is tried again apart, so that quick ones do not wait for it."""
_WALL_SECONDS = 300
_WALK_TOKENS, _WALK_SECONDS = 2000, 0.1
_MOST_BYTES = 2 * GIB
_PUNCTUATION = b'",]}'
_OUT_OF_FUEL = re.compile(r"too many|fuel|max is|limits\.", re.IGNORECASE)
_HAS_CPU_TIMER = hasattr(signal, "setitimer")


class Trial(NamedTuple):
    """The defaults stand for a grammar that is too plain to need a trial."""

    source: str
    peak: int = 4 * MIB
    """Bytes while it compiles."""
    kept: int = MIB // 2
    copy: int = 0
    """Bytes of the copy that each reply has."""
    growth: int = 0
    """Bytes that a token adds to the lexer and that copy, on average."""
    token_seconds: float = 0.0
    """Of its slowest token."""


def try_grammar(wanted: str) -> Trial:
    """``wanted`` is the parameters as JSON. Raises ValueError, but leaves plain mistakes to the real compile."""
    for queue, seconds in ((_QUICK, min(_QUICK_SECONDS, SECONDS)), (_SLOW, SECONDS)):
        command = python_command(__name__, str(seconds), str(min(account().limit or _MOST_BYTES, _MOST_BYTES)))
        timeout = _WALL_SECONDS if _HAS_CPU_TIMER else 1 + seconds
        try:
            with account().holding(queue):
                done = subprocess.run(command, input=wanted.encode(), capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            continue
        if _HAS_CPU_TIMER and done.returncode == -signal.SIGPROF:
            continue
        if b"memory allocation" in done.stderr or b"MemoryError" in done.stderr:
            raise ValueError("compiling it takes too much memory")
        if done.returncode:
            raise ValueError("it is nested too deeply" if done.returncode != 1 else "its trial compile could not run")
        result = json.loads(done.stdout.splitlines()[-1])
        if isinstance(result, str):
            raise ValueError(result)
        return Trial(*result)
    raise ValueError(f"compiling it takes over {SECONDS} s of CPU time")


def main() -> None:
    die_with_parent()
    import llguidance

    wanted, vocabulary = json.load(sys.stdin), llguidance.LLTokenizer("byte")
    if sys.platform == "linux":
        import resource

        most = psutil.Process().memory_info().data + 2 * int(sys.argv[2])  # a growing array maps twice what it uses
        if (allowed := resource.getrlimit(resource.RLIMIT_DATA)[1]) == resource.RLIM_INFINITY or most < allowed:
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    _start_timer()
    result: Trial | str
    try:
        result = _measure(source_of(wanted), vocabulary)
    except MemoryError:
        raise
    except Exception as error:  # the converter of GBNF raises whatever it meets
        result = str(error) or type(error).__name__
    print(json.dumps(result))


def _start_timer() -> None:
    if _HAS_CPU_TIMER:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))


def _measure(source: str, vocabulary: Any) -> Trial:
    start, start_peak = _heap_bytes(), _peak_bytes()
    matcher = matcher_of(_with_any_special_token(source), vocabulary)
    matcher.compute_bitmask()
    peak, compiled = _peak_bytes() - start_peak, _heap_bytes()
    if matcher.is_error():  # it may yet compile with the model's vocabulary
        return Trial(source, max(peak, 200 * len(source)), 100 * len(source), 50 * len(source))
    _start_timer()
    copy = matcher.deep_copy()
    copied = _heap_bytes()
    tokens, slowest = _walk(copy)
    growth = max(0, _heap_bytes() - copied) // tokens
    return Trial(source, peak, max(0, compiled - start), max(0, copied - compiled), growth, slowest)


def _with_any_special_token(source: str) -> str:
    """The trial's vocabulary is the 256 bytes and a few special tokens."""
    return re.sub(r"<\[\d+\]>", "<[256]>", source)


def _walk(matcher: Any) -> tuple[int, float]:
    """Writes random replies, which mostly close what they open. Gives the count of tokens, and the slowest's time."""
    rng, slowest, deadline = random.Random(0), 0.0, time.process_time() + _WALK_SECONDS
    for count in range(1, _WALK_TOKENS + 1):
        began = time.process_time()
        mask = matcher.compute_bitmask()
        allowed = [byte for byte in range(256) if mask[byte >> 3] >> (byte & 7) & 1]
        closing = [byte for byte in _PUNCTUATION if byte in allowed]
        if allowed:
            matcher.consume_token(rng.choice(closing if closing and rng.random() < 0.3 else allowed))
        slowest = max(slowest, time.process_time() - began)
        if _OUT_OF_FUEL.search(matcher.get_error().partition("<state>")[0]):
            raise ValueError("it is too complex")
        if matcher.is_error() or time.process_time() > deadline:
            return count, slowest
        if matcher.is_stopped() or not allowed:
            matcher.reset()
    return _WALK_TOKENS, slowest


def _heap_bytes() -> int:
    allocator.trim()
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _peak_bytes() -> int:
    """``getrusage`` would give the parent's peak. Without Linux's figure, the heap still has most of what it had."""
    if sys.platform == "linux" and (found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return int(found[1]) * 1024
    return int(psutil.Process().memory_info().rss)
