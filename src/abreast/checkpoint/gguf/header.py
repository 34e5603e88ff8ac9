"""Parses the header of one GGUF file. Each count, length and offset is checked before anything is allocated for it."""

import math
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from abreast.checkpoint.quantized.ggml import OTHER_NAMES, TYPES, GgmlType
from abreast.checkpoint.tensors import Tensor
from abreast.core.errors import CheckpointError, brief
from abreast.core.sizes import round_up
from abreast.system.files import refuse_pointer, status_stamp, unreadable

MAGIC = b"GGUF"
AGAIN = "Delete it and download it again."
_OLDER_MAGICS = b"lmgg", b"fmgg", b"tjgg"
_LARGEST_HEADER, _MOST_ENTRIES, _LONGEST_NAME, _MOST_DIMENSIONS = 100_000_000, 1 << 16, 1 << 10, 4
_CHUNK = 1 << 20
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class GgufTensor(Tensor):
    """Its shape has the outermost dimension first, which is the reverse of the file's order."""

    kind: GgmlType

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def part(self, start: int, count: int) -> "GgufTensor":
        """Along its first axis."""
        size = self.size // self.shape[0]
        return replace(self, shape=(count, *self.shape[1:]), offset=self.offset + start * size, size=count * size)


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of them, each behind its length. Only a process that needs the tokenizer pays for decoding them."""

    data: bytes
    count: int

    def decode(self) -> list[str]:
        data, stop, strings = self.data, 0, []
        for _ in range(self.count):
            start = stop + 8
            stop = start + _LENGTH(data, stop)[0]
            strings.append(data[start:stop].decode("utf-8", "replace"))
        return strings

    def __repr__(self) -> str:
        return f"{self.count} strings"


class Header(NamedTuple):
    metadata: dict[str, Any]
    """An array of numbers is NumPy's."""
    tensors: dict[str, GgufTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            return parse_header(file, path, status.st_size, status_stamp(status))
    except OSError as error:
        raise unreadable(path, error) from None


def parse_header(stream: BinaryIO, path: Path, size: int, stamp: str = "") -> Header:
    """``stream`` is read in order, and little further than the header goes. The whole file has ``size`` bytes."""
    reader = _Reader(stream, path, size)
    reader.check_version()
    tensor_count, key_count = reader.count("tensors", 24, _MOST_ENTRIES), reader.count("keys", 13, _MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = reader.name("a key", metadata)
        metadata[key] = reader.value(key)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise reader.damaged(f"general.alignment is {brief(alignment)}, which is no power of two")
    tensors: dict[str, GgufTensor] = {}
    for _ in range(tensor_count):
        name = reader.name("a tensor's name", tensors)
        tensors[name] = reader.tensor(name, stamp)

    base, end = round_up(reader.place, alignment), 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.offset % alignment or tensor.offset < end:
            raise reader.damaged(f"{tensor.name} overlaps another tensor, or is not aligned")
        end = tensor.offset + tensor.size
    if tensors and base + end > size:
        raise CheckpointError(
            f"{path} is cut short: its header describes {base + end} bytes, and it has {size}. {AGAIN}"
        )
    return Header(metadata, {name: replace(it, offset=base + it.offset) for name, it in tensors.items()})


class _Reader:
    def __init__(self, stream: BinaryIO, path: Path, size: int) -> None:
        self._stream, self._path, self._size = stream, path, size
        self._data = bytearray(stream.read(min(size, _CHUNK)))
        self.place = 0

    def damaged(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is damaged: {what}. {AGAIN}")

    def _reach(self, stop: int, what: str) -> None:
        if stop > _LARGEST_HEADER:
            raise self.damaged(f"{what} would end at byte {stop}, further than any header goes")
        while stop > len(self._data):
            more = self._stream.read(_CHUNK) if stop <= self._size else b""
            if not more:
                raise CheckpointError(
                    f"{self._path} is cut short or damaged: it has {self._size} bytes, and {what} would end at byte "
                    f"{stop}. {AGAIN}"
                )
            self._data += more

    def _take(self, size: int, what: str) -> bytes:
        self._reach(self.place + size, what)
        self.place += size
        return bytes(self._data[self.place - size : self.place])

    def _number(self, code: str, what: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code), what))[0]

    def check_version(self) -> None:
        refuse_pointer(self._path, start := bytes(self._data[:32]))
        if start[:4] in _OLDER_MAGICS:
            raise CheckpointError(f"{self._path} is in GGML's format from before GGUF. Use the model's GGUF file.")
        if self._take(4, "the word GGUF") != MAGIC:
            raise CheckpointError(f"{self._path} is no GGUF file: it begins with {start[:16]!r}. {AGAIN}")
        if (version := self._number("I", "its version")) not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of GGUF version {version}"
            raise CheckpointError(f"{self._path} is {kind}. Use a little-endian file of version 2 or 3.")

    def count(self, what: str, least_bytes: int, most: int = _LARGEST_HEADER) -> int:
        """Of items that follow in the header, each of which takes at least that many bytes."""
        count: int = self._number("Q", f"the number of {what}")
        if count > most:
            raise self.damaged(f"it claims {count} {what}")
        self._reach(self.place + count * least_bytes, f"{count} {what}")
        return count

    def name(self, what: str, taken: dict[str, Any]) -> str:
        name = self._take(self.count(f"bytes in {what}", 1, _LONGEST_NAME), what).decode(errors="replace")
        if name in taken or not name.isprintable():
            raise self.damaged(f"{what}, {brief(name)}, occurs twice or is no text")
        return name

    def value(self, key: str) -> Any:
        kind = self._number("I", key)
        if kind == _STRING:
            return self._take(self.count(f"bytes in {key}", 1), key).decode(errors="replace")
        if kind in _NUMBERS:
            number = self._number(_NUMBERS[kind], key)
            # The shortest decimal that gives this float32 is what config.json had.
            return float(str(np.float32(number))) if kind == _FLOAT32 else number
        if kind != _ARRAY:
            raise self.damaged(f"{key} has the unknown type {kind}")
        kind = self._number("I", key)
        if kind == _STRING:
            return self._strings(key)
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} is an array of {'arrays' if kind == _ARRAY else f'the unknown type {kind}'}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self._take(self.count(f"items in {key}", dtype.itemsize) * dtype.itemsize, key), dtype)

    def _strings(self, key: str) -> Strings:
        count, data = self.count(f"strings in {key}", 8), self._data
        place, held = self.place, 0
        for _ in range(count):
            if place + 8 > held:
                self._reach(place + 8, key)
                held = len(data)
            place += 8 + _LENGTH(data, place)[0]
        return Strings(self._take(place - self.place, key), count)

    def tensor(self, name: str, stamp: str) -> GgufTensor:
        if not 1 <= (dimensions := self._number("I", name)) <= _MOST_DIMENSIONS:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape = tuple(self._number("Q", name) for _ in range(dimensions))[::-1]
        number, offset = self._number("I", name), self._number("Q", name)
        if (kind := TYPES.get(number)) is None:
            called = f"type {OTHER_NAMES[number]}, which is not supported" if number in OTHER_NAMES else None
            raise CheckpointError(
                f"{self._path} holds {name} as {called or f'the unknown type {number}'}. Use another file of this "
                "model, such as its Q4_K_M or Q8_0."
            )
        if 0 in shape or shape[-1] % kind.size:
            raise self.damaged(f"{name} has the shape {list(shape)}, which {kind.name} cannot hold")
        size = math.prod(shape) // kind.size * kind.bytes
        return GgufTensor(name, self._path, kind.dtype, shape, offset, size, stamp, kind)
