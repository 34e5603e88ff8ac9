"""uvicorn's HTTP protocol, with bounds on what connections hold outside any request."""

import asyncio
import contextlib
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

ABORT = "abreast.abort"
"""In a scope's state: closes the connection at once, without waiting for the client to read."""
_BUFFER_BYTES = 16 << 10
_CONNECTION_BYTES = 96 << 10
"""Of the budget, for each connection that is allowed. An idle one takes about a tenth of that."""
_LEAST_CONNECTIONS = 256


def bounded_protocol(budget_bytes: int) -> type[asyncio.Protocol]:
    most = max(_LEAST_CONNECTIONS, budget_bytes // _CONNECTION_BYTES)
    oldest_first: dict[Any, None] = {}

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.app_state: dict[str, Any] = {**self.app_state, ABORT: transport.abort}
            transport.set_write_buffer_limits(_BUFFER_BYTES)
            with contextlib.suppress(AttributeError):  # asyncio would read 256 KiB before any request is admitted
                transport.max_size = _BUFFER_BYTES
            oldest_first[self] = None
            if len(oldest_first) > most:
                idle = next(each for each in oldest_first if each.cycle is None or each.cycle.response_complete)
                del oldest_first[idle]
                idle.transport.abort()

        def on_response_complete(self) -> None:
            self.cycle.body = bytearray()  # of a request that was refused unread
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            oldest_first.pop(self, None)
            super().connection_lost(error)

    return Protocol
