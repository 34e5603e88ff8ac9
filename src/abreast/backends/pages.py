"""An executor's pages and slots of recurrent state as opaque bytes, for the prefix cache on disk."""

from collections.abc import Iterator, Sequence
from typing import Any

from abreast.core.step import Array


class PageBytes:
    """Any thread may copy a page that no step is writing. A page lies in several arrays, each indexed by page."""

    def __init__(self, pools: Sequence[Sequence[Any]]) -> None:
        """The groups of the KV cache, and then the recurrent state."""
        self._pools = pools

    def read(self, pool: int, page: int, out: Array) -> None:
        for part, piece in self._parts(pool, page, out):
            self._copy(piece, part)

    def write(self, pool: int, page: int, data: Array) -> None:
        for part, piece in self._parts(pool, page, data):
            self._copy(part, piece)

    def _parts(self, pool: int, page: int, data: Array) -> Iterator[tuple[Any, Any]]:
        start = 0
        for part in (array[page] for array in self._pools[pool]):
            yield part, self._shaped(data[start : (start := start + part.nbytes)], part)
        assert start == len(data), "the footprint gives another size for a page"

    def _shaped(self, data: Array, like: Any) -> Any:
        return data.view(like.dtype).reshape(like.shape)

    def _copy(self, target: Any, source: Any) -> None:
        target[...] = source
