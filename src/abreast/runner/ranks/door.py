"""The port at which workers and hosts join. Whatever else connects to it is dropped, and disturbs nothing."""

import contextlib
import functools
import hmac
import select
import time
from collections.abc import Callable, Iterator, Mapping

from abreast.distributed import network
from abreast.distributed.network import Address
from abreast.runner.ranks.channel import Channel, Message
from abreast.runner.ranks.crew import LONGER, Member, RankLate, RankLost

_TICK = 0.1
_MOST_STRANGERS = 128
_GREETING_BYTES = 1 << 16


class Door:
    def __init__(self, address: Address, timeout: float) -> None:
        self._listener, self._timeout = network.listen(address), timeout
        self._listener.setblocking(False)
        self.address: Address = address[0], self._listener.getsockname()[1]
        self._strangers: list[Channel] = []
        self._admitted: list[Channel] = []

    def greetings(self, until: Callable[[], object]) -> Iterator[tuple[Channel, Message]]:
        """Each newcomer's first message, until the condition holds or the time-out has passed."""
        deadline = time.monotonic() + self._timeout
        while not until() and time.monotonic() < deadline:
            poll = select.poll()
            for waiting in (self._listener, *(channel.socket for channel in self._strangers)):
                poll.register(waiting, select.POLLIN)
            poll.poll(1000 * _TICK)
            with contextlib.suppress(OSError):
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._strangers.append(Channel(connection, _GREETING_BYTES))
                self._strangers[-1].watch_link(self._timeout)
            if len(self._strangers) > _MOST_STRANGERS:
                self._strangers.pop(0).close()
            for channel in list(self._strangers):
                try:
                    if (message := channel.receive()) is None:
                        continue
                except OSError:
                    message = None
                    channel.close()
                self._strangers.remove(channel)
                if message:
                    yield channel, message

    def admit(self, hosts: Mapping[int, str], token: str, farewell: Callable[[int, float], str | None]) -> list[Member]:
        """The worker of each rank in ``hosts``, known by the token. ``farewell`` waits for word that one has ended."""
        members: dict[int, Member] = {}

        def missing() -> list[int]:
            return [rank for rank in hosts if rank not in members]

        def all_here() -> bool:
            for rank in missing():
                if how := farewell(rank, 0):
                    raise RankLost(f"Rank {rank} on {hosts[rank]} was lost while starting: {how}.")
            return not missing()

        for channel, hello in self.greetings(all_here):
            rank, shown = hello.fields.get("rank", -1), ascii(hello.fields.get("token"))
            if hello.kind != "hello" or not hmac.compare_digest(shown, ascii(token)) or rank not in missing():
                channel.close()
                continue
            channel.limit, host = None, f"{hello.fields['host']} ({hello.fields['address']})"
            self._admitted.append(channel)
            members[rank] = Member(rank, host, channel, functools.partial(farewell, rank, 1.0), hello)
        if late := missing():
            raise RankLate(
                f"Rank {late[0]} on {hosts[late[0]]} did not join within {self._timeout:g} s while starting. Check "
                f"that host, and that it can reach {network.show(self.address)}. {LONGER}"
            )
        return [members[rank] for rank in sorted(members)]

    def dismiss(self) -> None:
        """A worker ends when its connection does."""
        while self._admitted:
            self._admitted.pop().close()

    def close(self) -> None:
        self.dismiss()
        for channel in self._strangers:
            channel.close()
        self._listener.close()
