"""Packed weights on disk, for quick restarts and for streaming.

A piece is checked against its hash when it is first read, and again once anything has written to the file.
"""

import contextlib
import errno
import hashlib
import mmap
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from abreast.backends.cpu.memory import in_huge_pages
from abreast.backends.cpu.weights.packing import Piece, pack
from abreast.backends.source_digest import source_digest
from abreast.core.notices import notice
from abreast.core.sizes import GIB, format_size, round_up
from abreast.core.step import Array
from abreast.system import disk_cache
from abreast.weights.source import WeightSource

SECTOR = 4096
SLACK = 4 * SECTOR
"""What a buffer needs beyond its piece, for reads of whole sectors."""
_LAYOUT = (
    *(
        f"backends/cpu/{name}.py"
        for name in ("weights/packing", "weights/fixed_point", "weights/file", "balance/*", "abi", "forms")
    ),
    "weights/*.py",
    "checkpoint/stored.py",
    "checkpoint/gguf/*.py",
    "checkpoint/quantized/*.py",
)
"""The code that decides the file's bytes is its version."""
_DATA = "weights.bin"
_POPULATE_READ = 22

Each = Callable[[str, Sequence[Piece], Callable[[Piece, Array], Any]], list[Any]]
"""Does something for each piece, with a buffer that can hold it, and shows the progress."""


def version_of(source: WeightSource) -> str:
    """Of what is made from a checkpoint and kept on disk."""
    about = f"{source.stamp()} {source.fingerprint()} {source_digest(_LAYOUT)}"
    return hashlib.sha256(about.encode(errors="replace")).hexdigest()


class WeightFile:
    def __init__(
        self, source: WeightSource, offsets: Mapping[Hashable, int], pieces: Sequence[Piece], about: str
    ) -> None:
        """``about`` says which share this is, and for which CPU."""
        self._source, self._offsets, self._pieces = source, offsets, pieces
        self._size = round_up(sum(2 * piece.half for piece in pieces), SECTOR)
        dtypes = " and ".join(sorted({source.dtype(piece.weight) for piece in pieces if piece.weight.is_matrix}))
        self._description = f"{source.origin}: packed {dtypes}, {about}"
        shape = hashlib.sha256(repr([(*piece, source.dtype(piece.weight)) for piece in pieces]).encode()).hexdigest()
        self._entry = disk_cache.Entry("weights", f"{self._description} {shape}", version_of(source))
        self._checked: dict[tuple[Hashable, int], Hashable] = {}
        """The file's state when a piece was last found sound."""
        self._mapped_state: Hashable = None
        self._direct: int | None = None
        self._notified = False

    def open(self, each: Each, to_map: bool) -> None:
        """Builds it if need be. Raises OSError if the disk will not have it."""
        path = self._entry.folder / _DATA
        with self._entry.lock():
            hashes = self._entry.notes()
            hashes = hashes.get("hashes") if isinstance(hashes, dict) else None
            whole = isinstance(hashes, list) and len(hashes) == len(self._pieces) and path.is_file()
            if not (whole and path.stat().st_size == self._size):
                with self._entry.building(self._description) as (folder, notes):
                    free = shutil.disk_usage(folder).free
                    if free < self._size + min(self._size, GIB):  # a cache must not be what fills the disk
                        raise OSError(
                            errno.ENOSPC, f"they take {format_size(self._size)}, and {format_size(free)} is free"
                        )
                    with (folder / _DATA).open("w+b") as file:
                        file.truncate(self._size)
                        self._file = file.fileno()
                        write = self._write_huge if to_map and sys.platform == "linux" else self._write
                        hashes = notes["hashes"] = each("packing weights (once)", self._pieces, write)
            self._hashes = {self._key(piece): each for piece, each in zip(self._pieces, hashes or (), strict=True)}
            self._file = self._descriptor(os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)

    def bypass_page_cache(self) -> None:
        """Where it could not hold the file anyway, it would only cost a copy, and push out what others need."""
        with contextlib.suppress(AttributeError, OSError):
            self._direct = self._descriptor(os.O_RDONLY | os.O_DIRECT)
            if not os.path.sameopenfile(self._direct, self._file):
                self._direct = None
            os.fdatasync(self._file)

    def map(self, each: Each) -> Array | None:
        """All of it, or None if it cannot be mapped, or is damaged and cannot be repaired."""
        try:
            memory = np.frombuffer(self._mapping(), np.uint8)
        except OSError:  # some FUSE and network file systems map no files
            return None
        return memory if self.keep_sound(memory, each) else None

    def keep_sound(self, memory: Array, each: Each) -> bool:
        """Checks and repairs the mapping if the file has been written to. False if it cannot be repaired."""
        if (state := self._state()) == self._mapped_state:
            return True
        try:
            if state[0] < self._size:  # a mapping must not be read past its file's end
                os.ftruncate(self._file, self._size)
        except OSError:
            return False

        def sound(piece: Piece, buffer: Array) -> bool:
            halves = [memory[start : start + piece.half] for start in self._places(piece)]
            return self._hash(piece, halves) == self._hashes[self._key(piece)] or self._repair(piece, buffer)

        if all(each("loading weights", self._pieces, sound)):
            self._mapped_state = state
        return self._mapped_state == state

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns

    def _mapping(self) -> mmap.mmap:
        return in_huge_pages(mmap.mmap(self._file, self._size, prot=mmap.PROT_READ))

    def read(self, piece: Piece, buffer: Array, whole: Piece | None = None) -> tuple[Array, Array]:
        """Its halves, in a page-aligned buffer. If it is part of a ``whole`` piece, that is what has a hash."""
        key = self._key(whole or piece)
        with contextlib.suppress(OSError):
            before, halves = self._state(), self._read(piece, buffer)
            # A direct read comes from the disk each time, and is slow enough that hashing it costs little.
            if self._checked.get(key) == self._state() and (whole or self._direct is None):
                return halves
            if not whole and self._hash(piece, halves) == self._hashes[key]:
                self._checked[key] = before
                return halves
        if whole:
            start = (piece.units.start - whole.units.start) * piece.panel
            first, second = (half[start : start + piece.half] for half in self.read(whole, buffer))
        else:
            self._repair(piece, buffer)
            first, second = pack(piece, self._source, buffer)
        return first, second

    def _read(self, piece: Piece, buffer: Array) -> tuple[Array, Array]:
        halves = []
        for start in self._places(piece):
            lead = start % SECTOR
            room, buffer = np.split(buffer, [round_up(lead + piece.half, SECTOR)])
            try:
                count = os.preadv(self._file if self._direct is None else self._direct, [room.data], start - lead)
            except OSError:  # some file systems open a file for direct reads, and then refuse them
                self._direct, count = None, os.preadv(self._file, [room.data], start - lead)
            if count < lead + piece.half:
                raise OSError
            halves.append(room[lead : lead + piece.half])
        return halves[0], halves[1]

    def _repair(self, piece: Piece, buffer: Array) -> bool:
        if not self._notified:
            self._notified = True
            notice(f"the packed weights in {self._entry.folder} were damaged, and are rebuilt from the checkpoint.")
        with contextlib.suppress(OSError):
            if self._write(piece, buffer) == self._hashes[self._key(piece)]:
                return True
        self._entry.discard()
        return False

    def _write_huge(self, piece: Piece, buffer: Array) -> list[int]:
        """A write would choose its own size of page. Mapping the pages holds the GIL, so it goes a piece at a time."""
        with contextlib.suppress(OSError), self._mapping() as region:
            for start in self._places(piece) if piece.half else ():
                lead = start % mmap.PAGESIZE
                region.madvise(_POPULATE_READ, start - lead, lead + piece.half)
        return self._write(piece, buffer)

    def _write(self, piece: Piece, buffer: Array) -> list[int]:
        halves = pack(piece, self._source, buffer)
        for start, half in zip(self._places(piece), halves, strict=True):
            written = 0
            while written < len(half):
                written += os.pwrite(self._file, half[written:].data, start + written)
        return self._hash(piece, halves)

    def _hash(self, piece: Piece, halves: Iterable[Array]) -> list[int]:
        """Of each half, seeded with its place in the file. ``update`` releases the GIL."""
        hashes = []
        for start, half in zip(self._places(piece), halves, strict=True):
            state = xxhash.xxh3_64(seed=start)
            state.update(half.data)
            hashes.append(state.intdigest())
        return hashes

    def _key(self, piece: Piece) -> tuple[Hashable, int]:
        return self._source.identity(piece.weight), piece.units.start

    def _places(self, piece: Piece) -> list[int]:
        return [self._offsets[self._source.identity(piece.weight)] + offset for offset in piece.offsets]

    def _descriptor(self, flags: int) -> int:
        descriptor = os.open(self._entry.folder / _DATA, flags)
        weakref.finalize(self, os.close, descriptor)
        return descriptor
