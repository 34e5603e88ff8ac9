"""Where each weight is: mapped from its packed file, in memory of our own, or left on disk to be streamed."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from abreast.backends.cpu.memory import address, allocate, allocated_size
from abreast.backends.cpu.weights import packing
from abreast.backends.cpu.weights.file import SECTOR, SLACK, WeightFile
from abreast.backends.cpu.weights.packing import Piece
from abreast.backends.cpu.weights.stream import MOST_SLOTS, SLOTS, Halves, Stream
from abreast.core.errors import CheckpointError
from abreast.core.notices import notice, progress
from abreast.core.sizes import MIB, round_up
from abreast.core.step import Array
from abreast.program.program import Program
from abreast.program.residence import choose_absent, tell_speed
from abreast.system import disk_cache, host
from abreast.weights.source import WeightSource, reading_bytes
from abreast.weights.view import Weight

_MOST_READERS = 8
_PACKERS = 3
"""The threads that stream without a packed file. Each needs memory of its own."""
_SAMPLE_BYTES = 512 * MIB
"""Read at start, to tell how fast streaming will be."""


class PackedWeights:
    def __init__(self, program: Program, source: WeightSource, threads: int) -> None:
        self._program, self._source = program, source
        self._readers = min(threads, _MOST_READERS)
        weights = {source.identity(weight): weight for weight in program.weights()}
        self._pieces = {identity: packing.pieces(weight, source) for identity, weight in weights.items()}
        self._sizes = {identity: packing.packed_bytes(weight, source) for identity, weight in weights.items()}
        self._slot = round_up(max(2 * it.half for each in self._pieces.values() for it in each), SECTOR) + SLACK
        vectors = sum(self._sizes[identity] for identity, weight in weights.items() if not weight.is_matrix)
        self.size = allocated_size(sum(self._sizes.values()))
        self.least = min(self.size, vectors + allocated_size(SLOTS * self._slot) + 2 * MIB)
        """With every matrix streamed."""
        self.loading_bytes = self._readers * (self._slot + max(reading_bytes(it, source) for it in weights.values()))
        self.done = 0
        self.stream: Stream | None = None
        self._file: WeightFile | None = None
        self.mapped = False
        self.absent: set[Hashable] = set()

    def is_streamed(self, weight: Weight) -> bool:
        return self._source.identity(weight) in self.absent

    def pieces(self, weight: Weight) -> list[Piece]:
        return self._pieces[self._source.identity(weight)]

    def address(self, weight: Weight | None) -> int:
        """0 for one that is streamed. The experts of one layer lie end to end."""
        if weight is None or self.is_streamed(weight):
            return 0
        return address(self._memory) + self._offsets[self._source.identity(weight)]

    def load(self, resident: float, about: str, ranks: int) -> None:
        """``resident`` is the share of the matrices that may stay. ``about`` names this share, and the CPU."""
        source, room = self._source, int(resident * (self.size - self.least))
        # More slots take the place of weights that would have stayed, so they get only a small share.
        more = min(MOST_SLOTS - SLOTS, min(room // 2, (self.size - room) // 16) // self._slot)
        room -= more * self._slot
        if resident < 1 and self.least < self.size:
            self.absent = choose_absent(self._program, source, lambda it: self._sizes[source.identity(it)], room)
        self._offsets = self._lay_out(list(self._sizes))
        if (source.stamp() or self.absent) and sys.platform != "win32":
            self._file = self._open_file(about)
        mapped = self._file.map(self._each) if self._file and not self.absent else None
        if mapped is not None:
            self._memory, self.mapped = mapped, True
            return
        streamed = sum(self._sizes[identity] for identity in self.absent)
        if self._file and (ranks * (streamed + room) > host.memory().free or os.environ.get("ABREAST_DIRECT_IO")):
            self._file.bypass_page_cache()
        # Not mapped, since the stream would push a mapping out of the page cache.
        staying = [identity for identity in self._sizes if identity not in self.absent]
        self._offsets = self._lay_out(staying)
        self._memory = allocate(sum(self._sizes[identity] for identity in staying))
        read = functools.partial(_read, self._file, source, self._pieces)

        def fill(piece: Piece, buffer: Array) -> None:
            for offset, half in zip(piece.offsets, read(piece, buffer), strict=True):
                self._memory[self._offsets[source.identity(piece.weight)] + offset :][: piece.half] = half

        self._each("loading weights", [piece for identity in staying for piece in self._pieces[identity]], fill)
        if self.absent:
            self.stream = Stream(read, self._slot, SLOTS + more, (SLOTS + more) * 3 // 4 if self._file else _PACKERS)
            sizes = {identity: self._sizes[identity] for identity in self.absent}
            tell_speed(self._program, source, sizes, "on disk", self._time(self.stream))

    def check(self) -> None:
        """Before each step. A write to the packed file shows in its mapping at once."""
        if self.mapped and self._file and not self._file.keep_sound(self._memory, self._each):
            raise CheckpointError(
                f"The packed weights in {disk_cache.root()} were damaged while the model ran, and cannot be repaired. "
                "Check that disk, and start the model again."
            )

    def _lay_out(self, identities: list[Hashable]) -> dict[Hashable, int]:
        starts = np.cumsum([0, *(self._sizes[identity] for identity in identities)]).tolist()
        return dict(zip(identities, starts, strict=False))

    def _open_file(self, about: str) -> WeightFile | None:
        pieces = [it for each in self._pieces.values() for it in each]
        file = WeightFile(self._source, self._offsets, pieces, about)
        try:
            file.open(self._each, to_map=not self.absent)
        except OSError as error:
            cost = "each step packs what it streams, which is slow" if self.absent else "each start packs them again"
            notice(
                f"the packed weights cannot be kept in {disk_cache.root()} ({error.strerror}), so {cost}. "
                "Set ABREAST_CACHE_DIR to a writable folder with room, or run `abreast cache clear`."
            )
            return None
        return file

    def _each(self, label: str, pieces: Sequence[Piece], action: Callable[[Piece, Array], Any]) -> list[Any]:
        own, results = threading.local(), []

        def run(piece: Piece) -> Any:
            if not hasattr(own, "buffer"):
                own.buffer = allocate(self._slot)
            return action(piece, own.buffer)

        readers, total = ThreadPoolExecutor(self._readers), sum(2 * piece.half for piece in pieces)
        try:
            with progress(label, total, unit="B", unit_scale=True, delay=2, leave=False) as bar:
                for piece, result in zip(pieces, readers.map(run, pieces), strict=True):
                    results.append(result)
                    self.done += 2 * piece.half
                    bar.update(2 * piece.half)
        finally:
            readers.shutdown(cancel_futures=True)
        return results

    def _time(self, stream: Stream) -> float:
        """Bytes a second."""
        pieces = [piece for identity in self._sizes if identity in self.absent for piece in self._pieces[identity]]
        pieces = pieces[:: 1 + sum(2 * piece.half for piece in pieces) // _SAMPLE_BYTES]
        began, count = time.perf_counter(), 0
        stream.expect(pieces)
        for piece in pieces:
            stream.take()
            count += 2 * piece.half
            if time.perf_counter() > began + 1:
                break
        return count / (time.perf_counter() - began)

    def close(self) -> None:
        if self.stream:
            self.stream.close()


def _read(
    file: WeightFile | None, source: WeightSource, wholes: dict[Hashable, list[Piece]], piece: Piece, buffer: Array
) -> Halves:
    if file is None:
        first, second = packing.pack(piece, source, buffer)
        return first, second
    own = wholes[source.identity(piece.weight)]
    whole = own[piece.units.start // len(own[0].units)]
    return file.read(piece, buffer, None if whole.units == piece.units else whole)
