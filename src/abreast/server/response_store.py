"""The latest responses, in memory, each with the whole conversation before it."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import brief
from abreast.core.sizes import MIB, format_size
from abreast.server.budget import Budget
from abreast.server.encoding import encode
from abreast.server.errors import ApiError
from abreast.server.protocol import Json
from abreast.system.reservations import account
from abreast.text.json_size import structure_bytes

MOST_RESPONSES, MOST_BYTES = 4096, 64 * MIB
_SHARE_OF_BUDGET = 16
_ENTRY_BYTES = 512
_TEXT_COPIES = 8
"""As for a body: its text, parsed and rendered, at up to four bytes a character."""


@dataclass(frozen=True)
class _Entry:
    response: bytes
    before: bytes

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.response) + len(self.before)


class ResponseStore:
    """For any thread. What it holds counts against the budget, and the least recently used is dropped first."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._capacity = budget, min(MOST_BYTES, budget.capacity // _SHARE_OF_BUDGET)
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def keep(self, response: Json, before: list[Json]) -> None:
        entry = _Entry(encode(response), encode(before))
        if entry.size > self._capacity:
            response["store"] = False
            return
        self._budget.keep(entry.size, entry)
        with self._lock:
            self._entries[response["id"]], self._size = entry, self._size + entry.size
            while self._size > self._capacity or len(self._entries) > MOST_RESPONSES:
                self._size -= self._entries.popitem(last=False)[1].size

    def response(self, name: str) -> bytes:
        return self._entry(name, "response_id", 404).response

    def delete(self, name: str) -> None:
        self._entry(name, "response_id", 404)
        with self._lock:
            self._size -= entry.size if (entry := self._entries.pop(name, None)) else 0

    def conversation(self, name: str) -> list[Json]:
        """Its items, up to the end of that response."""
        entry = self._entry(name, "previous_response_id", 400)
        return [*_parsed(entry.before), *_parsed(entry.response)["output"]]

    def item(self, name: str) -> Json:
        entry = self._entry(f"resp_{name.partition('_')[2][:-4]}", "input", 404, name)
        for item in _parsed(entry.response)["output"]:
            if item["id"] == name:
                return dict(item)
        raise ApiError(f"Its response has no item {brief(name)}. Send the item itself.", "input", 404)

    def _entry(self, name: str, param: str, status: int, shown: str | None = None) -> _Entry:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
                return self._entries[name]
        raise ApiError(
            f"{brief(shown or name)} is not found. The server keeps the last {MOST_RESPONSES} responses, within "
            f"{format_size(self._capacity)}, until it restarts. Send the whole conversation as input.",
            param,
            status,
            "previous_response_not_found" if status == 400 else None,
        )


def _parsed(data: bytes) -> Any:
    account().reserve(_TEXT_COPIES * len(data) + structure_bytes(data))
    return json.loads(data)
