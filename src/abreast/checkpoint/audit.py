"""Matches a program's weights to a checkpoint's tensors, before anything is allocated."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from abreast.checkpoint.stored import StoredWeights, same_contents
from abreast.checkpoint.tensors import Tensor, read_headers
from abreast.core.errors import CheckpointError
from abreast.core.weights import STORAGE, Weight

_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".attn.bias", ".attn.masked_bias")
_SHOWN = 3


def audit(folder: Path, weights: Iterable[Weight], ties: Sequence[tuple[str, str]]) -> StoredWeights:
    """Fills every weight once and accounts for every tensor, or reports all faults together."""
    tensors, faults = read_headers(folder)
    shapes = {weight.name: weight.shape for weight in weights}
    # A model saved without its head drops the first part of each name.
    found = {name: tensors.get(name) or tensors.get(name.partition(".")[2]) for name in shapes}
    bound = {name: tensor for name, tensor in found.items() if tensor}
    used = {tensor.name for tensor in bound.values()}
    for pair in ties:
        held = [bound[name] for name in pair if name in bound]
        # Two copies that differ were trained apart, whatever the config says. transformers keeps both too.
        if len(held) == 1 or (held and same_contents(*held)):
            bound |= dict.fromkeys(pair, held[0])

    missing = [name for name in shapes if name not in bound]
    if missing and not faults:  # a damaged file explains its own missing tensors
        faults.append(
            f"The weights in {folder} lack {_some(missing)}. Download them again, "
            "or check that config.json belongs to them."
        )
    by_file: defaultdict[tuple[Path, str], list[str]] = defaultdict(list)
    for name, tensor in bound.items():
        if problem := _mismatch(tensor, shapes[name]):
            by_file[tensor.path, problem[1]].append(problem[0])
    for name, tensor in tensors.items():
        if name not in used and not name.endswith(_DERIVED):
            fix = "The model that config.json describes has no place for that; check that they belong together."
            by_file[tensor.path, fix].append(f"the extra tensor {name}")
    faults += [f"{path} holds {_some(list(dict.fromkeys(items)))}. {fix}" for (path, fix), items in by_file.items()]
    if faults:
        raise CheckpointError(" ".join(faults))
    return StoredWeights(bound)


def _mismatch(tensor: Tensor, shape: tuple[int, ...]) -> tuple[str, str] | None:
    if tensor.dtype not in STORAGE:
        return f"{tensor.name} as {tensor.dtype}", "Use a checkpoint in bf16, f16 or f32."
    if tensor.shape != shape:
        problem = f"{tensor.name} with shape {list(tensor.shape)} where config.json implies {list(shape)}"
        return problem, "Check that config.json belongs to these weights."
    return None


def _some(items: list[str]) -> str:
    rest = f", and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + rest
