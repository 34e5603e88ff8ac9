"""Chooses one set of safetensors files, and reads their headers and tensors."""

import contextlib
import io
import json
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from abreast.core.errors import CheckpointError
from abreast.core.step import Array
from abreast.system.files import read_json, refuse_pointer, status_stamp, unreadable
from abreast.weights.source import STORAGE

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000
_TYPES = STORAGE | {
    name: np.dtype(kind) for name, kind in {"i8": "i1", "u8": "u1", "i32": "<i4", "i64": "<i8", "f8_e4m3": "u1"}.items()
}


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    stamp: str
    """Of its file, when the header was read."""

    def item(self, index: int) -> "Tensor":
        """One of those that it stacks along its first axis."""
        size = self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size, size=size)


def stamp_of(file: BinaryIO) -> str:
    return status_stamp(os.fstat(file.fileno()))


@contextlib.contextmanager
def opened(tensor: Tensor) -> Iterator["io.BufferedReader[io.FileIO]"]:
    """Its file, unbuffered. A write moves the times before the bytes, so they are checked after the reading."""
    try:
        with io.BufferedReader(io.FileIO(tensor.path), 1) as file:
            yield file
            if stamp_of(file) != tensor.stamp:
                raise changed(tensor)
    except OSError as error:
        raise unreadable(tensor.path, error) from None


def changed(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.path} has changed since the model was opened, and its weights are still being read. Let its writer "
        "finish, and start the model again."
    )


def choose_files(folder: Path, present: Collection[str]) -> list[str]:
    """model.safetensors, as in transformers; else the files that the index lists; else every safetensors file."""
    if SINGLE in present:
        return [SINGLE]
    if INDEX not in present:
        # Folders, and Mistral's consolidated files, hold the same weights again in another layout.
        own = (name for name in present if "/" not in name and not name.startswith((".", "consolidated")))
        return sorted(name for name in own if name.endswith(".safetensors"))
    return listed_files(folder / INDEX)


def listed_files(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(_is_file_name(name) for name in files.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensors to the files beside it. Download it again.")
    return sorted(set(files.values()))


def read_part(tensor: Tensor, rows: range | None = None, columns: range | None = None) -> Array:
    """As a matrix, of which a vector is one column. Nothing else of the tensor is read."""
    height, width = tensor.shape[0] if tensor.shape else 1, math.prod(tensor.shape[1:])
    rows, columns = rows or range(height), columns or range(width)
    values = np.empty((len(rows), len(columns)), _TYPES[tensor.dtype])
    data, run = values.reshape(-1).view(np.uint8).data, values.nbytes if len(columns) == width else values[0].nbytes
    place = tensor.offset + (rows.start * width + columns.start) * values.itemsize
    with opened(tensor) as file:
        for start in range(0, len(data), run):
            file.seek(place)
            if file.readinto(data[start : start + run]) != run:
                raise changed(tensor)
            place += width * values.itemsize
    return values


def read_rows(tensor: Tensor, ids: Array) -> Array:
    """Scattered rows of a matrix. All are announced first, so that the disk can fetch them together."""
    values = np.empty((len(ids), tensor.shape[1]), _TYPES[tensor.dtype])
    size = tensor.size // tensor.shape[0]
    places = [tensor.offset + row * size for row in ids.tolist()]
    with opened(tensor) as file:
        for place in places if len(places) > 1 and hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(file.fileno(), place, size, os.POSIX_FADV_WILLNEED)
        for place, row in zip(places, values.view(np.uint8), strict=True):
            file.raw.seek(place)
            if file.raw.readinto(row.data) != size:
                raise changed(tensor)
    return values


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name == os.path.basename(name)


def read_headers(folder: Path) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of the files that are sound, and what is wrong with the others."""
    present = os.listdir(folder)
    names = choose_files(folder, present)
    if not names:
        other = any(name.endswith((".bin", ".pth", ".pt")) for name in present)
        fix = "Load it in transformers and call save_pretrained to convert it." if other else "Download the weights."
        raise CheckpointError(f"{folder} holds no .safetensors file and no pytorch_model.bin. {fix}")
    tensors: dict[str, Tensor] = {}
    faults = []
    for name in names:
        try:
            found = read_header(folder / name)
        except CheckpointError as error:
            faults.append(str(error))
            continue
        if twice := sorted(found.keys() & tensors.keys()):
            other_file = tensors[twice[0]].path.name
            faults.append(f"{twice[0]} is in both {other_file} and {name}. Keep one set of weights in {folder}.")
        tensors |= found
    return tensors, faults


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            stamp, actual = stamp_of(file), os.fstat(file.fileno()).st_size
            start = file.read(32)
            refuse_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if not 0 < length <= min(_LARGEST_HEADER, actual - 8):
                raise ValueError
            file.seek(8)
            entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        tensors = [_tensor(name, path, stamp, 8 + length, **entry) for name, entry in entries.items()]
        expected = 8 + length
        for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
            if tensor.offset != expected:
                raise ValueError
            expected += tensor.size
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(
            f"{path} ({actual} bytes) has no valid safetensors header. Delete it and download it again."
        ) from None
    if actual != expected:
        raise CheckpointError(
            f"{path} is {'cut short' if actual < expected else 'too long'}: its header describes {expected} bytes, "
            f"and it has {actual}. Delete it and download it again."
        )
    return {tensor.name: tensor for tensor in tensors}


def _tensor(
    name: str, path: Path, stamp: str, base: int, dtype: str, shape: list[int], data_offsets: list[int]
) -> Tensor:
    start, stop = data_offsets
    if not all(type(number) is int and number >= 0 for number in (start, stop - start, *shape)):
        raise ValueError
    dtype = dtype.lower()
    if dtype in _TYPES and math.prod(shape) * _TYPES[dtype].itemsize != stop - start:
        raise ValueError
    return Tensor(name, path, dtype, tuple(shape), base + start, stop - start, stamp)
