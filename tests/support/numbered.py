"""Checkpoints in which every weight is another whole number, so that a misplaced one shows and files compress well."""

import json
import lzma
import math
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parents[1] / "fixtures/gguf"


def numbered(name, shape):
    counts = np.arange(math.prod(shape)).reshape(shape)
    if name.endswith("A_log"):  # the converter takes its exponential
        return (counts / 8 - zlib.crc32(name.encode()) % 1000 / 250).astype(np.float32)
    return (2**23 + zlib.crc32(name.encode()) % 2**22 + counts).astype(np.float32)


def write_numbered(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: numbered(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def pack(config, shapes, data):
    """Neighbouring weights mostly differ by the same amount, so their differences are what is stored."""
    steps = np.diff(np.frombuffer(data, "<u4"), prepend=np.uint32(0))
    return lzma.compress(json.dumps([config, shapes]).encode() + b"\n" + steps.tobytes())


def unpack(name, folder):
    """A checkpoint's folder, and the file that llama.cpp's converter made of it."""
    description, _, steps = lzma.decompress((FIXTURES / f"{name}.xz").read_bytes()).partition(b"\n")
    file = folder / f"{name}.gguf"
    file.write_bytes(np.cumsum(np.frombuffer(steps, "<u4"), dtype="<u4").tobytes())
    return write_numbered(folder / name, *json.loads(description)), file
