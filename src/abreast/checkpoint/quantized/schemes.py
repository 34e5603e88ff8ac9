"""Reads a checkpoint's quantization settings. What has no reader is refused here, by name, before any download."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.quantized.awq import AwqMatrix
from abreast.checkpoint.quantized.compressed import Arguments, CompressedMatrix
from abreast.checkpoint.quantized.gptq import GptqMatrix
from abreast.checkpoint.quantized.matrix import Matrix, Misfit
from abreast.checkpoint.quantized.mxfp4 import Mxfp4Matrix
from abreast.checkpoint.tensors import Tensor
from abreast.core.errors import CheckpointError, brief
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING, TEXT, list_of, whole
from abreast.system.files import read_json
from abreast.weights.source import GROUP_GRAIN
from abreast.weights.view import Weight

SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where older checkpoints keep their settings."""
_SUPPORTED = "AWQ (GEMM, 4 bits), GPTQ (4 or 8 bits), compressed-tensors (W8A8, W8A16, W4A16, FP8), FP8 and MXFP4"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_UNUSED = (
    *(f"{part}_{kind}" for part in ("input", "output", *"qkv") for kind in ("scale", "zero_point")),
    "weight_zero_point",
    "activation_scale",
)


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int
    reader: Callable[..., Matrix]
    """From a module's name, all tensors, its outputs and inputs, and for MXFP4 the number of experts that it stacks."""
    unused: tuple[str, ...] = ()
    """Ends of tensors' names. Activations and the cache are kept more exact than these would make them."""

    def quantizes(self, module: str, tensors: Mapping[str, Tensor]) -> bool:
        """By the tensors that are there, since lists of the modules left out are often incomplete."""
        if self.method == "mxfp4":
            return f"{module}_blocks" in tensors
        if self.method in SIDE_FILES.values():
            return f"{module}.qweight" in tensors
        plain = tensors.get(f"{module}.weight")
        return f"{module}.weight_packed" in tensors or (plain is not None and plain.dtype in ("i8", "f8_e4m3"))

    def matrices(
        self, weights: Mapping[str, Weight], tensors: Mapping[str, Tensor]
    ) -> tuple[dict[str, Matrix], dict[str, Misfit]]:
        """The weights that are stored quantized, by name: those that fit the config, and those that do not."""
        matrices, misfits, axes = {}, {}, 3 if self.method == "mxfp4" else 2
        for name, weight in weights.items():
            module, layer = name.removesuffix(".weight"), weight.stored.T if weight.swapped else weight.stored
            if len(weight.shape) == axes and weight.is_matrix and self.quantizes(module, tensors):
                try:
                    matrices[name] = self.reader(module, tensors, len(layer.rows), layer.columns, *weight.shape[:-2])
                except Misfit as misfit:
                    misfits[name] = misfit
        return matrices, misfits


def read_scheme(folder: Path, model: ModelConfig) -> Scheme | None:
    stored = model.get("quantization_config", MAPPING, None) or model.get("compression_config", MAPPING, None)
    origin = f"the quantization settings of {model.origin}"
    for name, method in SIDE_FILES.items():
        if not stored and (beside := read_json(folder / name, optional=True)):
            stored, origin = {"quant_method": method} | beside, str(folder / name)
    if not stored:
        return None
    settings = ModelConfig(stored, origin)
    method = str(settings.raw("quant_method")).lower().replace("_", "-")
    readers = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, "fp8": _fp8, "mxfp4": _mxfp4}
    if method not in readers:
        _refuse(settings, "quant_method")
    return readers[method](settings)


def _refuse(settings: ModelConfig, key: str) -> NoReturn:
    raise CheckpointError(
        f"{key}={brief(settings.raw(key))} in {settings.origin} is not supported. The formats that are: {_SUPPORTED}. "
        "Use one of those, or the 16-bit checkpoint with quantization='int8' or 'int4'."
    )


def _allow(settings: ModelConfig, key: str, *values: Any) -> Any:
    """Returns the value, in lower case. One that is missing is the first."""
    value = settings.raw(key)
    value = values[0] if value is None else value.lower() if isinstance(value, str) else value
    return values[values.index(value)] if value in values else _refuse(settings, key)


def _group(settings: ModelConfig, key: str, default: int) -> int:
    group: int = settings.get(key, whole(-1), default)
    return group if group <= 0 or group % GROUP_GRAIN == 0 else _refuse(settings, key)


def _awq(settings: ModelConfig) -> Scheme:
    for key, value in (("bits", 4), ("w_bit", 4), ("version", "gemm"), ("format", "gemm"), ("zero_point", True)):
        _allow(settings, key, value)
    if str(settings.raw("backend")).lower() == "llm-awq":
        _refuse(settings, "backend")
    group = _group(settings, "group_size", _group(settings, "q_group_size", 128))
    return Scheme("awq", 4, functools.partial(AwqMatrix, group=group))


def _gptq(settings: ModelConfig) -> Scheme:
    layouts = {_allow(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    for key, *values in (
        ("is_marlin_format", False),
        ("pack_dtype", "int32", "torch.int32"),
        ("adapter", {}),
        ("rotation", ""),
    ):
        _allow(settings, str(key), *values)
    for pattern, changes in settings.get("dynamic", MAPPING, {}).items():
        if not str(pattern).startswith("-:") and changes:  # leaving a module out is fine
            _refuse(settings, "dynamic")
    bits, group = _allow(settings, "bits", 4, 8), _group(settings, "group_size", -1)
    static = settings.flag("static_groups", False) or settings.get("meta", MAPPING, {}).get("static_groups")
    shuffled = settings.flag("desc_act", False) and not static
    version = 2 if "gptq_v2" in layouts else 1
    return Scheme(
        "gptq", bits, functools.partial(GptqMatrix, group=group, bits=bits, version=version, shuffled=shuffled)
    )


def _block(settings: ModelConfig, key: str) -> tuple[int, int]:
    value = settings.raw(key)
    sizes = [int(size) for size in re.findall(r"\d{1,6}", str(value))]  # a list, or text such as 128x128
    return (
        (sizes[0], sizes[1])
        if len(sizes) == 2 and all(sizes) and sizes[1] % GROUP_GRAIN == 0
        else _refuse(settings, key)
    )


def _fp8(settings: ModelConfig) -> Scheme:
    _allow(settings, "fmt", "e4m3")
    rows, group = _block(settings, "weight_block_size") if settings.raw("weight_block_size") else (0, 0)
    return Scheme("fp8", 8, functools.partial(CompressedMatrix, how=Arguments("f8", group, rows)), _UNUSED)


def _mxfp4(settings: ModelConfig) -> Scheme:
    return Scheme("mxfp4", 4, Mxfp4Matrix)


def _compressed_tensors(settings: ModelConfig) -> Scheme:
    _allow(settings, "format", *_FORMATS)
    _allow(settings, "transform_config", {})
    if settings.get("sparsity_config", MAPPING, {}).get("format", "dense") != "dense":
        _refuse(settings, "sparsity_config")
    if settings.raw("kv_cache_scheme"):
        notice("the checkpoint's kv_cache_scheme has no effect: only kv_cache_dtype sets the KV cache's type.")
    targets: dict[str, Arguments] = {}
    for name, entry in settings.get("config_groups", MAPPING).items():
        group = ModelConfig(MAPPING.check(name, entry, CheckpointError), f"{name} of {settings.origin}")
        _allow(group, "format", *_FORMATS)
        if group.raw("weights"):
            how = _arguments(ModelConfig(group.get("weights", MAPPING), f"the weights of {group.origin}"))
            targets |= dict.fromkeys(group.get("targets", list_of(TEXT, "a list of names")), how)
    try:
        patterns = {target: re.compile(target[3:]) for target in sorted(targets) if target.startswith("re:")}
    except re.error as error:
        raise CheckpointError(f"A target in {settings.origin} is no regular expression ({error}). Fix it.") from None

    def reader(module: str, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> Matrix:
        """A name wins over a pattern, and a pattern over the class."""
        tensor = tensors.get(f"{module}.weight_packed") or tensors[f"{module}.weight"]
        stored = tensor.name.rpartition(".")[0]
        kind = "Embedding" if re.search(r"(embed_(tokens|in)\w*|embeddings?|wte)$", stored) else "Linear"
        matches = [stored, *(target for target, pattern in patterns.items() if pattern.match(stored)), kind]
        how = next((targets[target] for target in matches if target in targets), None)
        if how is None:
            raise Misfit(tensor, f"{tensor.name}, which is quantized although no config group names it")
        return CompressedMatrix(module, tensors, outputs, inputs, how)

    return Scheme(
        "compressed-tensors", min((int(how.dtype[1]) for how in targets.values()), default=8), reader, _UNUSED
    )


def _arguments(weights: ModelConfig) -> Arguments:
    floating = _allow(weights, "type", "int", "float") == "float"
    bits = _allow(weights, "num_bits", *((8,) if floating else (8, 4)))
    symmetric = _allow(weights, "symmetric", *((True,) if floating else (True, False)))
    group = _group(weights, "group_size", 0)
    implied = "group" if group > 0 else "channel" if group else "tensor"
    strategy = _allow(weights, "strategy", implied, "tensor", "channel", "group", "block")
    shares = {"tensor": (0, 0), "channel": (1, 0), "group": (1, group)}
    rows, group = shares.get(strategy) or _block(weights, "block_structure")
    shuffled = _allow(weights, "actorder", False, "weight", "static", True, "group", "dynamic") in (
        True,
        "group",
        "dynamic",
    )
    return Arguments("f8" if floating else f"i{bits}", group, rows, symmetric, shuffled)
