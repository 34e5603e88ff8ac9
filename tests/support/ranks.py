"""Finds a test's own workers, and makes them misbehave."""

import json
import socket
import time

import psutil

from abreast import SamplingParams
from abreast.runner.ranks import launcher
from abreast.system import polling

from support.checkpoints import random_ids

PROMPTS = [random_ids(length, length) + [259, 319][: length % 3] for length in (1, 17, 40, 290)]
PARAMS = [
    SamplingParams(max_tokens=20, logprobs=3, ignore_eos=True, **style)
    for style in (
        {"temperature": 0, "prompt_logprobs": 2},
        {"seed": 1, "n": 3, "top_p": 0.9},
        {"seed": 2, "repetition_penalty": 1.3, "allowed_token_ids": list(range(100))},
        {"seed": 3, "prompt_logprobs": 1},
    )
]


def workers(parent=None, replica=None):
    """The living workers below a process, or those of one replica, by rank."""
    found = {}
    for child in (parent or psutil.Process()).children(recursive=True):
        try:
            *others, last = child.cmdline() or [""]
        except psutil.NoSuchProcess:
            continue
        if last.startswith("rank=") and (replica is None or f"replica={replica}" in others):
            found[int(last.removeprefix("rank="))] = child
    return found


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def listening(processes):
    """The addresses on which they listen."""
    found = set()
    for each in processes:
        if alive(each):
            found |= {it.laddr.ip.removeprefix("::ffff:") for it in each.net_connections() if it.status == "LISTEN"}
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sabotage(monkeypatch, rank, fault, once=None):
    """``fault`` is a function of support.faulty_worker. With a path in ``once``, only the first such worker has it."""
    monkeypatch.setattr(launcher, "WORKER", "support.faulty_worker")
    monkeypatch.setenv("FAULT", json.dumps([rank, fault, once and str(once)]))


def hurry_once_hung(monkeypatch, mark):
    """From the moment that a sabotaged worker hangs, the deadlines' clock runs four times as fast."""
    since = []

    def clock():
        now = time.monotonic()
        if not since and mark.exists():
            since.append(now)
        return now + 3 * (now - since[0]) if since else now

    monkeypatch.setenv("HUNG", str(mark))
    monkeypatch.setattr(polling, "clock", clock)
