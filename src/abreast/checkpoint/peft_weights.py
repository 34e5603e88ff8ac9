"""Matches the tensors of a PEFT adapter to a model's layers, before any of them is read."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from abreast.checkpoint import old_files
from abreast.checkpoint.audit import own_name, some
from abreast.checkpoint.peft_config import CONFIG, MERGE, WEIGHT_FILES, PeftConfig
from abreast.checkpoint.tensors import Tensor, read_header, read_headers, read_part
from abreast.core.errors import CheckpointError
from abreast.core.step import Array
from abreast.system.files import file_stamp
from abreast.weights.adapter import Factors
from abreast.weights.source import STORAGE, WeightSource, to_float32, whole_rows
from abreast.weights.view import TensorNames, Weight

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.*?)"
    r"(?:\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(?:\.\w+?)??(?:\.weight)?|(?:\.base_layer)?\.weight)"
)
"""A factor, perhaps with the adapter's name after it; or a whole matrix."""
_WRONG_BASE = "Check that the adapter was trained on this model."
_BFLOAT16_STEP = 2.0**-7


class Base(NamedTuple):
    """What an adapter is matched to."""

    layers: Mapping[str, Weight]
    """Those that an adapter may change."""
    weights: Mapping[str, Weight]
    names: TensorNames
    source: WeightSource


@dataclass(frozen=True)
class PeftWeights:
    config: PeftConfig
    pairs: Mapping[str, tuple[Tensor, Tensor, float]]
    """By the name of the model's weight: A, B and the scale."""
    copies: Mapping[Weight, Tensor]
    """PEFT saves the whole embedding and head along with an adapter that touches one of them."""

    @property
    def rank(self) -> int:
        return max(down.shape[0] for down, _, _ in self.pairs.values())

    def read(self) -> Iterator[tuple[str, Factors]]:
        for name, (down, up, scale) in sorted(self.pairs.items()):
            yield name, Factors(_finite(down), _finite(up), scale)

    def check_copies(self, source: WeightSource) -> None:
        """A quantized matrix cannot be compared. It is trusted only where PEFT has marked it as the base's own."""
        for weight, tensor in self.copies.items() if source.stamp() else ():
            floats = source.unrounded()
            same = ".base_layer." in tensor.name
            if floats.dtype(weight) in STORAGE:
                blocks = whole_rows(floats, weight)
                same = all(_alike(own, read_part(tensor, range(row, row + len(own)))) for row, own in blocks)
            if not same:
                raise CheckpointError(
                    f"{tensor.path} holds a {tensor.name} of its own, and replacing a whole layer is not supported. "
                    f"{_WRONG_BASE} If it was: {MERGE}"
                )


def _alike(own: Array, stored: Array) -> bool:
    """The adapter may have been trained in another number type."""
    return bool(np.allclose(to_float32(stored), own, rtol=_BFLOAT16_STEP, atol=1e-7))


def _finite(tensor: Tensor) -> Array:
    if not np.isfinite(to_float32(values := read_part(tensor))).all():
        raise CheckpointError(f"{tensor.path} has NaN or infinity in {tensor.name}. Use an earlier checkpoint of it.")
    return values


def digest(layers: Iterable[tuple[str, Factors]]) -> bytes:
    """Of all that an adapter's results follow from."""
    total = hashlib.sha256()
    for name, (down, up, scale) in layers:
        total.update(repr((name, scale, down.shape, down.dtype.str, up.shape, up.dtype.str)).encode())
        total.update(down.data)
        total.update(up.data)
    return total.digest()


def _weight_file(folder: Path) -> Path:
    if file := next((folder / name for name in WEIGHT_FILES if os.path.lexists(folder / name)), None):
        return file
    raise CheckpointError(f"{folder} holds no {' or '.join(WEIGHT_FILES)}. Download or copy it again.")


def stamp(folder: Path) -> str:
    """Changes whenever the adapter's files do."""
    return f"{folder} {file_stamp(folder / CONFIG)} {file_stamp(_weight_file(folder))}"


def _tensors(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return read_header(file)
    tensors, faults = read_headers(old_files.converted_weights(file.parent, [file.name], convert=True))
    if faults:
        raise CheckpointError(" ".join(faults))
    return tensors


def match(config: PeftConfig, base: Base) -> PeftWeights:
    """Accounts for every tensor, or reports all faults together. Those of a vision or audio tower are left out."""
    file = _weight_file(config.path.parent)
    # An adapter of a model without its head lacks the first part of each name.
    known = {name.partition(".")[2]: it for name, it in base.weights.items()} | dict(base.weights)
    sides: defaultdict[tuple[str, Weight], dict[str, Tensor]] = defaultdict(dict)
    copies: dict[Weight, Tensor] = {}
    faults: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor in _tensors(file).values():
        key = _KEY.fullmatch(tensor.name.replace("_orig_mod.", ""))
        module = key["module"] if key else tensor.name.removeprefix("base_model.model.")
        name = own_name(f"{module}.weight", base.names)
        if (weight := known.get(name)) is None and any(fnmatchcase(name, it) for it in base.names.unused):
            continue
        if tensor.dtype not in STORAGE:
            faults["holds {}", "Save it in bf16, f16 or f32."].append(f"{tensor.name} as {tensor.dtype}")
        elif key and key["side"] and weight and weight.name in base.layers:
            sides[module, weight][key["side"]] = tensor
        elif key and key["side"] and (weight or ".experts." in name):
            kinds = "Embeddings, routed experts, convolutions and kv_b_proj take no adapter."
            faults["adapts {}, which is not supported", f"{kinds} {MERGE}"].append(module)
        elif key and key["side"]:
            faults["adapts {}, which the model does not have", _WRONG_BASE].append(module)
        elif key and weight and weight.is_matrix and tensor.shape == weight.shape:
            copies[weight] = tensor
        else:
            what = "trained biases or norms, and added tokens, are not supported"
            faults[f"holds {{}} besides A and B, and {what}", MERGE].append(tensor.name)
    for (module, weight), own in sides.items():
        rank, shapes = config.rank(module), [list(own[side].shape) for side in sorted(own)]
        wanted = [[rank, weight.columns], [len(weight.rows), rank]]
        if len(own) < 2:
            faults["has only one of A and B for {}", "Save it again."].append(module)
        elif shapes != wanted:
            fix = f"Check that {CONFIG} belongs to these weights. {_WRONG_BASE}"
            faults["has the shapes {}", fix].append(f"{shapes} for {module} in place of {wanted}")
    if not (sides or faults):
        raise CheckpointError(f"{file} holds no LoRA weights for the language model. Save the adapter again.")
    if faults:
        each = (f"{file} {what.format(some([*dict.fromkeys(items)]))}. {fix}" for (what, fix), items in faults.items())
        raise CheckpointError(" ".join(each))
    pairs = {weight.name: (own["A"], own["B"], config.scale(module)) for (module, weight), own in sides.items()}
    return PeftWeights(config, pairs, copies)
