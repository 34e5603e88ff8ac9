"""Matches a program's weights to a checkpoint's tensors, before anything is allocated."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from abreast.checkpoint.quantized.schemes import Scheme
from abreast.checkpoint.stacked_experts import unstacked
from abreast.checkpoint.stored import StoredWeights, same_contents
from abreast.checkpoint.tensors import Tensor, read_headers, read_part
from abreast.core.errors import CheckpointError
from abreast.weights.source import STORAGE, to_float32
from abreast.weights.view import TensorNames, Weight

_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_PACKED = (".qweight", ".weight_packed")
_SAME_MODEL = "Check that config.json belongs to these weights."
_SHOWN = 3


def audit(folder: Path, weights: Iterable[Weight], names: TensorNames, scheme: Scheme | None) -> StoredWeights:
    """Fills every weight once and accounts for every tensor, or reports all faults together."""
    stored, faults = read_headers(folder)
    named = {weight.name: weight for weight in weights}
    stored = unstacked(stored, lambda name: own_name(name, names) in named)
    tensors = {own_name(name, names): tensor for name, tensor in stored.items()}
    matrices, misfits = scheme.matrices(named, tensors) if scheme else ({}, {})
    shapes = {name: weight.shape for name, weight in named.items() if name not in matrices and name not in misfits}
    # A model saved without its head drops the first part of each name.
    found = {name: tensors.get(name) or tensors.get(name.partition(".")[2]) for name in shapes}
    bound = {name: tensor for name, tensor in found.items() if tensor}
    used = {tensor.name for tensor in bound.values()}
    used.update(tensor.name for matrix in matrices.values() for tensor in matrix.tensors)
    for pair in names.ties:
        held = [bound[name] for name in pair if name in bound]
        # Two copies that differ were trained apart, whatever the config says. transformers keeps both too.
        if len(held) == 1 or (held and same_contents(*held)):
            bound |= dict.fromkeys(shapes.keys() & set(pair), held[0])

    missing = [name for name in shapes if name not in bound]
    missing += [misfit.problem for misfit in misfits.values() if misfit.tensor is None]
    if scheme is None and missing and (packed := next((it for it in tensors if it.endswith(_PACKED)), None)):
        raise CheckpointError(
            f"The weights in {folder} are quantized (they hold {packed}), but config.json has no quantization_config. "
            "Download the config that belongs to them."
        )
    if missing and not faults:  # a damaged file explains its own missing tensors
        fix = "Download them again, or check that config.json belongs to them."
        faults.append(f"The weights in {folder} lack {some(missing)}. {fix}")
    by_file: defaultdict[tuple[Path, str], list[str]] = defaultdict(list)
    for name, tensor in bound.items():
        if problem := _mismatch(tensor, shapes[name]):
            by_file[tensor.path, problem[1]].append(problem[0])
    for misfit in misfits.values():
        if misfit.tensor:
            by_file[misfit.tensor.path, _SAME_MODEL].append(misfit.problem)
    for tensor in stored.values():
        name = own_name(tensor.name, names)
        owner = f"{name.rpartition('.')[0]}.weight"
        spare = scheme and (name.rpartition(".")[2] in scheme.unused or (owner in matrices and _is_blank_bias(tensor)))
        unused = name.endswith(_DERIVED) or any(fnmatchcase(name, pattern) for pattern in names.unused)
        if (
            tensor.name not in used
            and not unused
            and not (owner in misfits or name.startswith(tuple(misfits)))
            and not spare
        ):
            fix = "The model that config.json describes has no place for that; check that they belong together."
            by_file[tensor.path, fix].append(f"the extra tensor {tensor.name}")
    faults += [f"{path} holds {some(list(dict.fromkeys(items)))}. {fix}" for (path, fix), items in by_file.items()]
    if faults:
        raise CheckpointError(" ".join(faults))
    return StoredWeights(bound, matrices)


def own_name(stored: str, names: TensorNames) -> str:
    stored = stored.replace("_orig_mod.", "")  # torch.compile wraps a model, or each of its layers, in that
    if stored.endswith(("LayerNorm.gamma", "LayerNorm.beta")):  # the names of the first BERTs
        stored = stored.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    return next((own + stored[len(start) :] for start, own in names.prefixes if stored.startswith(start)), stored)


def _is_blank_bias(tensor: Tensor) -> bool:
    """Some quantizers give a bias of zeros to a layer that has none."""
    is_bias = tensor.name.endswith(".bias") and tensor.dtype in STORAGE and tensor.size > 0
    return is_bias and not to_float32(read_part(tensor)).any()


def _mismatch(tensor: Tensor, shape: tuple[int, ...]) -> tuple[str, str] | None:
    if tensor.dtype not in STORAGE:
        return f"{tensor.name} as {tensor.dtype}", "Use a checkpoint in bf16, f16 or f32, or a quantization_config."
    if tensor.shape != shape:
        problem = f"{tensor.name} with shape {list(tensor.shape)} where config.json implies {list(shape)}"
        return problem, _SAME_MODEL
    return None


def some(items: list[str]) -> str:
    rest = f", and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + rest
