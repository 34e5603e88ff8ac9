"""The workers of one start, as the caller's process sees them. Every wait has a deadline, and names rank and phase."""

import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast.core.errors import RankError
from abreast.runner.ranks import faults
from abreast.runner.ranks.channel import Channel, Message
from abreast.system.interrupts import interrupts_deferred

_TICK = 0.1
_BUSY_PATIENCE = 10
"""Times the time-out, for ranks that compute without reaching their next gather."""
_SECOND_LOOK = 1.0
"""Seconds for the rank at fault to show itself, once another has lost touch with it."""
LONGER = "If it is only slow, raise distributed_timeout_seconds."


class RankLost(RankError):
    """A rank died or froze. Starting anew may help."""


class RankLate(RankLost):
    """A deadline passed."""


class Phase(NamedTuple):
    doing: str
    silence: float
    """Seconds without a sign of life from one rank."""
    stall: float
    """Seconds without progress on any."""
    advice: str = ""
    together: bool = True
    """Ranks wait for each other, so the one that has done least is at fault."""


@dataclass(eq=False)
class Member:
    rank: int
    host: str
    channel: Channel
    farewell: Callable[[], str | None]
    """How its process ended, if that can be known."""
    reply: Message | None = None
    """To the last command. Before the first, its greeting."""
    pulse: dict[str, Any] = field(default_factory=dict)
    silent: float = 0.0

    @property
    def label(self) -> str:
        return f"rank {self.rank} on {self.host}"

    @property
    def title(self) -> str:
        return f"Rank {self.rank} on {self.host}"


class Crew:
    def __init__(self, members: list[Member], on_notice: Callable[[str, str], None]) -> None:
        self.members = members
        self.sound = True
        """False once a rank has failed, or an exception has cut a message in two. Nothing more can be asked then."""
        self._on_notice = on_notice
        self._awaited = [member for member in members if member.reply is None]
        for member in members:
            member.channel.socket.setblocking(False)

    def ask(
        self,
        phase: Phase,
        kind: str,
        fields: dict[str, Any] | list[dict[str, Any]] | None = None,
        blobs: Sequence[memoryview] = (),
        on_tick: Callable[[], object] | None = None,
    ) -> list[Message]:
        """Sends all ranks a command, with the same fields or a list of them, and returns their replies."""
        if self._awaited:  # for a command whose wait was cut short by Ctrl-C
            self.wait(phase)
        with interrupts_deferred():
            self.sound, self._awaited = False, list(self.members)
            for member in self.members:
                member.reply, member.pulse, member.silent = None, {}, 0.0
                try:
                    member.channel.send(kind, fields[member.rank] if isinstance(fields, list) else fields, blobs)
                except OSError:
                    raise _ended(member, phase) from None
            self.sound = True
        return self.wait(phase, on_tick)

    def wait(self, phase: Phase, on_tick: Callable[[], object] | None = None) -> list[Message]:
        stalled, clock = 0.0, time.monotonic()
        while self._awaited:
            ready = self._poll(_TICK)
            # A long gap means that this process was suspended, most likely along with the ranks.
            passed, clock = min(time.monotonic() - clock, 5 * _TICK), time.monotonic()
            stalled += passed
            for member in self._awaited:
                member.silent += passed
            if ready:
                with interrupts_deferred():
                    self.sound = False
                    if sum(self._hear(member, phase) for member in ready):
                        stalled = 0.0
                    self.sound = True
            self._judge(phase, stalled)
            if on_tick:
                on_tick()
        return [member.reply for member in self.members if member.reply]

    def _poll(self, seconds: float) -> list[Member]:
        """Also those that have replied, since the others may be waiting for one that has died since."""
        poll = select.poll()
        by_descriptor = {member.channel.socket.fileno(): member for member in self.members}
        for descriptor, member in by_descriptor.items():
            poll.register(descriptor, select.POLLIN | (select.POLLOUT if member.channel.unsent else 0))
        return [by_descriptor[descriptor] for descriptor, _ in poll.poll(1000 * seconds)]

    def _hear(self, member: Member, phase: Phase, second_look: bool = False) -> bool:
        """Takes one message if it is whole. Returns whether it shows progress."""
        try:
            member.channel.flush()
            message = member.channel.receive()
        except OSError:
            raise _ended(member, phase) from None
        member.silent = 0.0
        if message is None:
            return True
        if message.kind == "pulse":
            before, member.pulse = member.pulse, message.fields
            return before.get("done") != member.pulse.get("done")
        if message.kind == "notice":
            self._on_notice(message.fields["text"], message.fields.get("fix", ""))
            return True
        if message.kind == "failed":
            where = f"{member.title}, while {phase.doing}"
            if message.fields["name"] != "PeerLost":
                raise faults.rebuild(message.fields, where)
            if not second_look:
                deadline = time.monotonic() + _SECOND_LOOK
                while time.monotonic() < deadline:
                    for other in self._poll(_TICK):
                        self._hear(other, phase, second_look=True)
                raise RankLost(f"{where}: {message.fields['text']}")
        member.reply = message
        self._awaited = [other for other in self._awaited if other is not member]
        return True

    def _judge(self, phase: Phase, stalled: float) -> None:
        awaited = self._awaited
        if not awaited:
            return
        quietest = max(awaited, key=lambda member: member.silent)
        limit = phase.stall * (_BUSY_PATIENCE if any(member.pulse.get("busy") for member in awaited) else 1)
        # A rank that has fallen silent stalls the others too, and is the better culprit.
        if quietest.silent > (phase.silence / 2 if stalled > limit else phase.silence):
            raise RankLate(
                f"{quietest.title} gave no sign of life for {phase.silence:g} s while {phase.doing}. Its process "
                f"is frozen, or the link to its host is down. {LONGER}"
            )
        if stalled > limit:
            least = min(member.pulse.get("done", 0) for member in awaited)
            behind = [member for member in awaited if member.pulse.get("done", 0) == least or not phase.together]
            names = " and ".join([behind[0].title, *(member.label for member in behind[1:])])
            others = ", and the other ranks are waiting" * (len(behind) < len(self.members))
            advice = f"{phase.advice} {LONGER}".strip()
            raise RankLate(f"{names} made no progress for {limit:g} s while {phase.doing}{others}. {advice}")


def _ended(member: Member, phase: Phase) -> RankLost:
    how = member.farewell() or "its connection broke. Check its host, and the link to it"
    return RankLost(f"{member.title} was lost while {phase.doing}: {how}.")
