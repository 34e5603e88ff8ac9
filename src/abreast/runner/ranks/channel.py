"""Messages between our own processes: a JSON object and some runs of plain bytes. Nothing is ever unpickled."""

import contextlib
import json
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from abreast.core.sizes import round_up
from abreast.distributed import network
from abreast.system.polling import attempts

_PREFIX = struct.Struct("<4sIQ")
_MAGIC = b"ABR1"
_SMALL = 1 << 16
"""A message up to this size is copied into one piece, so that it takes one system call."""
_ALIGN = 8
_MOST_UNIDENTIFIED, _FIRST_MESSAGE_BYTES = 128, 1 << 16


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker reads from its standard input, before it has a channel."""

    rank: int
    options: dict[str, Any] = field(repr=False)
    """The engine's, with ``backend`` and ``device`` already chosen."""
    connection: int | None = None
    """An inherited socket to the caller's process. Without one, the worker connects to ``listener``."""
    listener: tuple[str, int] | None = None
    token: str = ""
    segment: int | None = None
    """The inherited memory that all ranks share."""
    most_threads: int | None = None

    def encode(self) -> bytes:
        return json.dumps(asdict(self), default=str).encode() + b"\n"


class Message(NamedTuple):
    kind: str
    fields: dict[str, Any]
    blobs: list[memoryview]


class Channel:
    """On a blocking socket, ``send`` and ``receive`` finish. On any other, they do what can be done at once.

    Both raise OSError when the other end has gone, or does not speak this protocol.
    """

    def __init__(self, connection: socket.socket, limit: int | None = None) -> None:
        self.socket = connection
        self.limit = limit
        """The most bytes in a message, while it is not known who is sending."""
        self.unsent: deque[memoryview] = deque()
        self._expect(_PREFIX.size, None)

    def keep_alive(self, timeout: float) -> None:
        """For TCP: no delay, and an error after about ``timeout`` seconds on a dead link, also when idle."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        pause = min(max(1, int(timeout / 4)), 600)
        options = {"NODELAY": 1, "KEEPIDLE": pause, "KEEPINTVL": pause, "KEEPCNT": 4}
        for name, value in (options | {"USER_TIMEOUT": int(1000 * timeout)}).items():
            if hasattr(socket, f"TCP_{name}"):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)

    def send(self, kind: str, fields: dict[str, Any] | None = None, blobs: Sequence[memoryview] = ()) -> None:
        head = json.dumps([kind, fields or {}, [len(blob) for blob in blobs]]).encode()
        parts: list[bytes | memoryview] = [head, bytes(-len(head) % _ALIGN)]
        for blob in blobs:
            parts += blob, bytes(-len(blob) % _ALIGN)
        size = sum(map(len, parts))
        parts.insert(0, _PREFIX.pack(_MAGIC, len(head), size))
        self.unsent.extend(memoryview(part) for part in ([b"".join(parts)] if size < _SMALL else parts) if len(part))
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            try:
                count = self.socket.send(self.unsent[0])
            except BlockingIOError:
                return
            self.unsent[0] = self.unsent[0][count:]
            if not self.unsent[0]:
                self.unsent.popleft()

    def receive(self) -> Message | None:
        while True:
            try:
                count = self.socket.recv_into(self._buffer[self._filled :])
            except BlockingIOError:
                return None
            if count == 0:
                raise ConnectionResetError("the connection was closed")
            self._filled += count
            if self._filled < len(self._buffer):
                continue
            if self._head is not None:
                data, head = self._buffer, self._head
                self._expect(_PREFIX.size, None)
                return _parse(data, head)
            magic, head, size = _PREFIX.unpack(self._buffer)
            if magic != _MAGIC or not 0 < head <= size <= (self.limit or size):
                raise ConnectionError("the other end is not Abreast")
            self._expect(size, head)

    def close(self) -> None:
        self.socket.close()

    def _expect(self, size: int, head: int | None) -> None:
        self._buffer: memoryview = memoryview(bytearray(size))
        self._filled: int = 0
        self._head: int | None = head


def _parse(data: memoryview, head: int) -> Message:
    try:
        kind, fields, sizes = json.loads(bytes(data[:head]))
        blobs, start = [], head
        for size in sizes:
            start = round_up(start, _ALIGN) + size
            blobs.append(data[start - size : start])
        return Message(str(kind), dict(fields), blobs)
    except (ValueError, TypeError, RecursionError):
        raise ConnectionError("the other end is not Abreast") from None


class Listener:
    """The port at which remote workers and nodes join. Anything else that connects to it disturbs nothing."""

    def __init__(self, address: network.Address, timeout: float) -> None:
        self._socket, self._timeout = network.listen(address), timeout
        self._socket.settimeout(0.02)
        self.address: network.Address = address[0], self._socket.getsockname()[1]
        self._unidentified: list[Channel] = []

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

    def close(self) -> None:
        for channel in self._unidentified:
            channel.close()
        self._socket.close()
