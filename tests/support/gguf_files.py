"""GGUF files that run, written by the gguf package. They have the settings and shapes of the converter's fixtures."""

import gguf
import numpy as np

from abreast.checkpoint.gguf.header import Strings, read_header

from support.numbered import unpack

Type = gguf.GGMLQuantizationType


def write(path, metadata, tensors=None, **options):
    """A tensor is an array of floats, or its blocks and their type. A key that is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and value != [] and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_model(name, scratch):
    """The metadata of a fixture, and random tensors for it."""
    header, rng, tensors = read_header(unpack(name, scratch)[1]), np.random.default_rng(0), {}
    for key, tensor in header.tensors.items():
        values = rng.standard_normal(tensor.shape, np.float32)
        if key.endswith("ssm_a"):
            tensors[key] = -np.exp(values - 2)
        elif key.startswith("rope_") or "norm" in key:
            tensors[key] = 1 + np.float32(key[0] != "r") * values / 5
        else:
            tensors[key] = values * np.float32(tensor.shape[-1] ** -0.5)
    plain = {np.ndarray: np.ndarray.tolist, Strings: Strings.decode}
    return {key: plain.get(type(it), lambda same: same)(it) for key, it in header.metadata.items()}, tensors


def quantize(tensors, *kinds):
    """The matrices take the types in turn. Also returns all tensors as the gguf package widens them."""
    stored, widened = dict(tensors), dict(tensors)
    fitting = [name for name, it in tensors.items() if it.ndim > 1 and it.shape[-1] % 32 == 0 and "_inp" not in name]
    for index, name in enumerate(fitting):
        kind = kinds[index % len(kinds)]
        stored[name] = gguf.quants.quantize(tensors[name], kind), kind
        widened[name] = gguf.quants.dequantize(*stored[name]).astype(np.float32)
    return stored, widened
