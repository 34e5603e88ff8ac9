"""The workers of one start, as the caller's process sees them. Every wait has a deadline, and names rank and phase."""

import math
import select
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast.core.errors import RankError
from abreast.core.notices import notice
from abreast.runner.ranks.channel import Channel, Message
from abreast.runner.ranks.exceptions import rebuild_exception
from abreast.system import polling
from abreast.system.interrupts import interrupts_deferred

_TICK = 0.1
_BUSY_FACTOR = 10
"""Multiplies the time-out while a rank is computing and has not reached its next gather."""
_DIAGNOSIS_SECONDS = 1.0
"""How long to wait for the cause of a failure to become known."""
RAISE_TIMEOUT = "If it is only slow, raise distributed_timeout_seconds."


class RankLost(RankError):
    """A rank died or froze. A restart may help."""


class RankTimeout(RankLost):
    """A deadline passed."""


class Phase(NamedTuple):
    doing: str
    silence: float
    """The most seconds that one rank may go without a heartbeat."""
    stall: float
    """The most seconds in which no rank makes progress."""
    advice: str = ""
    collective: bool = True
    """Ranks wait for each other, so a stall is blamed on the one that has done least."""


@dataclass(eq=False)
class Worker:
    rank: int
    host: str
    channel: Channel
    registration: Message | None = None
    heartbeat: dict[str, Any] = field(default_factory=dict)
    silent: float = 0.0

    def __str__(self) -> str:
        return f"{self.rank} on {self.host}"


class Call(NamedTuple):
    """A command that all ranks have been sent."""

    phase: Phase
    replies: list[Message | None]


class Workers:
    """Several commands may be open at once. Each worker answers them in order."""

    def __init__(self, members: list[Worker], exit_reason: Callable[[int, float], str | None], shown: set[str]) -> None:
        """``shown`` has the notices that the user has seen, so that no other rank and no restart repeats them."""
        self.members, self._exit_reason, self._shown = members, exit_reason, shown
        self.usable = True
        """False once a rank has failed, or an exception has cut a message in two. No command can be sent then."""
        self._open = deque([Call(Phase("starting", 0, 0), [worker.registration for worker in members])])
        for worker in members:
            worker.channel.socket.setblocking(False)

    def call(
        self,
        phase: Phase,
        command: str,
        fields: dict[str, Any] | list[dict[str, Any]] | None = None,
        blobs: Sequence[memoryview] = (),
        on_tick: Callable[[], object] | None = None,
    ) -> list[Message]:
        """Sends all ranks a command, with the same fields or a list of them, and returns their replies."""
        self.wait(phase)  # for the last command, if Ctrl-C cut its wait short
        each = fields if isinstance(fields, list) else [fields] * len(self.members)
        return self.finish(self.send(phase, command, [(own, blobs) for own in each]), on_tick)

    def send(
        self, phase: Phase, command: str, contents: Sequence[tuple[dict[str, Any] | None, Sequence[memoryview]]]
    ) -> Call:
        """With the fields and the blobs of each rank. What does not fit in a socket goes out during the next wait."""
        with interrupts_deferred():
            self.usable = False
            for worker, own in zip(self.members, contents, strict=True):
                if not self._open or self._open[-1].replies[worker.rank]:
                    worker.heartbeat, worker.silent = {}, 0.0
                try:
                    worker.channel.send(command, *own)
                except OSError:
                    raise self._lost(worker, phase) from None
            self._open.append(call := Call(phase, [None] * len(self.members)))
            self.usable = True
        return call

    def wait(self, phase: Phase, on_tick: Callable[[], object] | None = None) -> list[Message]:
        """For all open commands, or at first for the registrations. Returns the replies to the last."""
        return self.finish(self._open[-1]._replace(phase=phase), on_tick) if self._open else []

    def finish(self, call: Call, on_tick: Callable[[], object] | None = None) -> list[Message]:
        """The deadlines hold for the oldest open command, since only the ranks that owe it a reply hold up the rest."""
        stalled, now, phase = 0.0, polling.clock(), call.phase
        while True:
            while self._open and all(self._open[0].replies):
                self._open.popleft()
            if all(call.replies):
                return [reply for reply in call.replies if reply]
            awaited = [worker for worker in self.members if self._open[0].replies[worker.rank] is None]
            _check_deadlines(phase, awaited, stalled, others_done=len(awaited) < len(self.members))
            ready = self._poll()
            before, now = now, polling.clock()
            # A long gap means that this process was suspended, most likely along with the ranks.
            passed = min(now - before, 5 * _TICK)
            stalled += passed
            for worker in awaited:
                worker.silent += passed
            if ready:
                with interrupts_deferred():
                    self.usable = False
                    if sum(self._receive(worker, phase) for worker in ready):
                        stalled = 0.0
                    self.usable = True
            if on_tick:
                on_tick()

    def _poll(self) -> list[Worker]:
        """Watches those that have replied too, since the others may be waiting for one that has died since."""
        poll = select.poll()
        by_descriptor = {worker.channel.socket.fileno(): worker for worker in self.members}
        for descriptor, worker in by_descriptor.items():
            poll.register(descriptor, select.POLLIN | (select.POLLOUT if worker.channel.unsent else 0))
        return [by_descriptor[descriptor] for descriptor, _ in poll.poll(1000 * _TICK)]

    def _receive(self, worker: Worker, phase: Phase, diagnosing: bool = False) -> bool:
        """Takes one message, if all of it has arrived. Returns whether the worker has made progress."""
        try:
            worker.channel.flush()
            message = worker.channel.receive()
        except OSError:
            raise self._lost(worker, phase) from None
        worker.silent = 0.0
        if message is None:
            return True
        kind, fields, _ = message
        if kind == "heartbeat":
            before, worker.heartbeat = worker.heartbeat, fields
            return before.get("done") != fields.get("done")
        if kind == "notice":
            if fields["text"] not in self._shown:
                self._shown.add(fields["text"])
                notice(fields["text"], fields.get("fix", ""))
        elif kind != "failed":
            next(call for call in self._open if not call.replies[worker.rank]).replies[worker.rank] = message
        elif fields["name"] != "PeerLost":
            raise rebuild_exception(fields, f"Rank {worker}, while {phase.doing}")
        elif not diagnosing:  # it only lost contact with another rank, whose own failure is the better error
            for _ in polling.attempts(_DIAGNOSIS_SECONDS):
                for other in self._poll():
                    self._receive(other, phase, diagnosing=True)
            raise RankLost(f"Rank {worker}, while {phase.doing}: {fields['text']}")
        return True

    def _lost(self, worker: Worker, phase: Phase) -> RankLost:
        how = self._exit_reason(worker.rank, _DIAGNOSIS_SECONDS)
        how = how or "its connection broke. Check its host, and the link to it"
        return RankLost(f"Rank {worker} was lost while {phase.doing}: {how}.")


def _how_far(worker: Worker) -> tuple[float, float]:
    """A pipeline stage holds up the later ones, unless it is itself waiting to send or to receive."""
    beat = worker.heartbeat
    return (math.inf, 0) if beat.get("waiting") else (beat.get("stage", 0), beat.get("done", 0))


def _check_deadlines(phase: Phase, awaited: list[Worker], stalled: float, others_done: bool) -> None:
    quietest = max(awaited, key=lambda worker: worker.silent)
    limit = phase.stall * (_BUSY_FACTOR if any(worker.heartbeat.get("busy") for worker in awaited) else 1)
    # A frozen rank stalls the others too. So in a stall, half the usual silence is enough to blame it.
    if quietest.silent > (phase.silence / 2 if stalled > limit else phase.silence):
        raise RankTimeout(
            f"Rank {quietest} gave no sign of life for {phase.silence:g} s while {phase.doing}. Its process "
            f"is frozen, or the link to its host is down. {RAISE_TIMEOUT}"
        )
    if stalled > limit:
        least = min(map(_how_far, awaited))
        behind = [str(each) for each in awaited if _how_far(each) == least or not phase.collective]
        others = ", and the other ranks are waiting" if others_done or len(behind) < len(awaited) else ""
        advice = f"{phase.advice} {RAISE_TIMEOUT}".strip()
        names = " and rank ".join(behind)
        raise RankTimeout(f"Rank {names} made no progress for {limit:g} s while {phase.doing}{others}. {advice}")
