"""The port at which remote workers and nodes join. Whatever else connects to it is dropped, and disturbs nothing."""

import contextlib
import hmac
from collections.abc import Callable, Iterator, Mapping

from abreast.distributed import network
from abreast.runner.ranks.channel import Channel, Message
from abreast.runner.ranks.workers import RAISE_TIMEOUT, ExitReason, RankLost, RankTimeout, Worker
from abreast.system.polling import attempts

_MOST_UNIDENTIFIED = 128
_FIRST_MESSAGE_BYTES = 1 << 16


class Listener:
    def __init__(self, address: network.Address, timeout: float) -> None:
        self._socket, self._timeout = network.listen(address), timeout
        self._socket.settimeout(0.02)
        self.address: network.Address = address[0], self._socket.getsockname()[1]
        self._unidentified: list[Channel] = []
        self._workers: dict[int, Worker] = {}

    def first_messages(self, until: Callable[[], bool]) -> Iterator[tuple[Channel, Message]]:
        """Each new connection with its first message, until the condition holds or the time-out has passed."""
        for _ in attempts(self._timeout):
            if until():
                return
            with contextlib.suppress(OSError):
                connection, _ = self._socket.accept()
                connection.setblocking(False)
                self._unidentified.append(Channel(connection, _FIRST_MESSAGE_BYTES))
                self._unidentified[-1].keep_alive(self._timeout)
            if len(self._unidentified) > _MOST_UNIDENTIFIED:
                self._unidentified.pop(0).close()
            for channel in list(self._unidentified):
                try:
                    message = channel.receive()
                except OSError:
                    self._unidentified.remove(channel)
                    channel.close()
                    continue
                if message:
                    self._unidentified.remove(channel)
                    yield channel, message

    def accept_workers(self, hosts: Mapping[int, str], token: str, exit_reason: ExitReason) -> list[Worker]:
        """The worker of each rank in ``hosts``. Each must show the token."""
        missing = list(hosts)

        def all_joined() -> bool:
            for rank in missing:
                if how := exit_reason(rank, 0):
                    raise RankLost(f"Rank {rank} on {hosts[rank]} was lost while starting: {how}.")
            return not missing

        for channel, message in self.first_messages(all_joined):
            rank, shown = message.fields.get("rank", -1), ascii(message.fields.get("token"))
            if message.kind != "register" or not hmac.compare_digest(shown, ascii(token)) or rank not in missing:
                channel.close()
                continue
            missing.remove(rank)
            channel.limit, host = None, f"{message.fields['host']} ({message.fields['address']})"
            self._workers[rank] = Worker(rank, host, channel, message)
        if missing:
            raise RankTimeout(
                f"Rank {missing[0]} on {hosts[missing[0]]} did not join within {self._timeout:g} s while starting. "
                f"Check that host, and that it can reach {network.show(self.address)}. {RAISE_TIMEOUT}"
            )
        return [self._workers[rank] for rank in sorted(hosts)]

    def disconnect_workers(self) -> None:
        """A worker ends when its connection does."""
        while self._workers:
            self._workers.popitem()[1].channel.close()

    def close(self) -> None:
        self.disconnect_workers()
        for each in (*self._unidentified, self._socket):
            each.close()
