"""What a worker is told on its standard input, by whoever starts it on its own host."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Brief:
    rank: int
    options: dict[str, Any] = field(repr=False)
    """The engine's, with ``backend`` and ``device`` settled."""
    connection: int | None = None
    """An inherited socket to the caller's process. Without one, the worker connects to ``door``."""
    door: tuple[str, int] | None = None
    token: str = ""
    address: str | None = None
    """Where other ranks reach this one. By default, its address on the way to ``door``."""
    segment: int | None = None
    """The inherited memory that all ranks share."""
    most_threads: int | None = None

    def encode(self) -> bytes:
        return json.dumps(asdict(self), default=str).encode() + b"\n"
