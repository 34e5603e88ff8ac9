"""The files of sentence-transformers, which say how a model's hidden states become an embedding or a score."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from abreast.checkpoint import old_files
from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.tensors import SINGLE, read_header, read_part
from abreast.core.errors import CheckpointError, brief
from abreast.core.step import Array
from abreast.options.kinds import MAPPING, TEXT, Kind, choice, list_of, whole
from abreast.system.files import read_json, read_text
from abreast.weights.source import STORAGE, to_float32

MODULES = "modules.json"
Find = Callable[[str], Path | None]
"""From a file's name in the checkpoint to its path, if there is one. It may download it."""
Module = Callable[[Array], Array]

_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""From the end of an older config's key. Several are joined in this order."""
_MODE_LIST = list_of(choice(*_MODES.values()), f"one or more of {', '.join(_MODES.values())}")
_PROMPTS = Kind("a dict of strings", lambda it: {name: (text or "") + "" for name, text in MAPPING.convert(it).items()})
_ACTIVATIONS: dict[str, Module] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}
_TEXT_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_MODEL_FILE = "config_sentence_transformers.json"
_SENTENCE = "sentence_embedding"


def normalize(x: Array) -> Array:
    return np.asarray(x / max(np.sqrt(np.square(x).sum()), 1e-12))


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array
    bias: Array | float
    activation: Module
    origin: Path

    def __call__(self, x: Array) -> Array:
        # einsum, since a matmul would start the threads of NumPy's BLAS.
        return self.activation(np.einsum("oi,i->o", self.weight, x.astype(np.float32)).astype(np.float64) + self.bias)


@dataclass(frozen=True)
class SentenceFiles:
    modes: tuple[str, ...] = ()
    """Empty without a Pooling module."""
    include_prompt: bool = True
    modules: tuple[Module, ...] = ()
    """Those that follow the pooling."""
    score_tokens: tuple[int, int] | None = None
    """Of a LogitScore module: the true token and the false one."""
    max_seq_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None
    activation: Module | None = None
    """Of a cross-encoder."""


def read_sentence_files(find: Find) -> SentenceFiles:
    """The other files count only beside a modules.json, as in sentence-transformers."""
    if (listing := find(MODULES)) is None:
        return SentenceFiles()
    files = _read_settings(find)
    for place, (kind, folder) in enumerate(_listed_modules(listing)):
        name = f"{folder}/config.json"
        if kind == "Transformer" and place == 0 and folder == ".":
            continue
        if kind == "Pooling" and place == 1:
            files = _with_pooling(files, _module_config(find, name, listing))
        elif kind == "LogitScore" and place == 1:
            config = _module_config(find, name, listing)
            tokens = config.get("true_token_id", whole(0)), config.get("false_token_id", whole(0))
            files = replace(files, score_tokens=tokens)
        elif kind == "Dense" and files.modes:
            files = replace(files, modules=(*files.modules, _dense(find, folder, _module_config(find, name, listing))))
        elif kind == "Normalize" and files.modes:
            files = replace(files, modules=(*files.modules, normalize))
        elif kind != "Dropout":
            raise CheckpointError(
                f"{listing} lists {brief(kind)} as module {place}, which is not supported there. Use a model with a "
                "Transformer in its own folder, then Pooling, and then only Dense and Normalize."
            )
    return files


def cross_encoder_activation(files: SentenceFiles, config: ModelConfig) -> Module:
    """Older versions kept it in config.json, under two names."""
    nested = ModelConfig(config.get("sentence_transformers", MAPPING, {}), config.origin)
    older = _activation(nested, "activation_fn") or _activation(config, "sbert_ce_default_activation_function")
    return files.activation or older or _ACTIVATIONS["Sigmoid"]


def _listed_modules(listing: Path) -> list[tuple[str, str]]:
    """Each one's class and folder. A class of the checkpoint's own keeps its whole name, and so is never taken."""
    try:
        entries = [(TEXT.convert(it["type"]), PurePosixPath(it["path"])) for it in json.loads(read_text(listing))]
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        entries = []
    if not entries or any(folder.is_absolute() or ".." in folder.parts for _, folder in entries):
        raise CheckpointError(
            f"{listing} must be a JSON list of modules, each with a type and a path inside the model's folder. Fix it, "
            "or download it again."
        )
    return [(it.rpartition(".")[2] if it.startswith("sentence_transformers.") else it, str(at)) for it, at in entries]


def _config(path: Path | None) -> ModelConfig:
    return ModelConfig(read_json(path) if path else {}, path or "")


def _module_config(find: Find, name: str, listing: Path) -> ModelConfig:
    if (path := find(name)) is None:
        raise CheckpointError(f"{listing} lists a module whose {name} is missing. Download the model's folders too.")
    return _config(path)


def _refuse(config: ModelConfig, key: str, *neutral: Any) -> None:
    if (value := config.raw(key)) is not None and value not in neutral:
        raise CheckpointError(
            f"{config.origin} sets {key} to {brief(value)}, which is not supported. If the model works without it, "
            "remove it there."
        )


def _activation(config: ModelConfig, key: str) -> Module | None:
    names = {
        f"torch.nn.{home}{it}": it for it in _ACTIVATIONS for home in ("", "modules.activation.", "modules.linear.")
    }
    if (name := config.get(key, TEXT, None)) is not None and name not in names:
        raise CheckpointError(
            f"{config.origin} sets {key} to {brief(name)}, which is not supported. Use a model with one of torch's "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[names[name]] if name else None


def _read_settings(find: Find) -> SentenceFiles:
    text, model = _config(next(filter(None, map(find, _TEXT_FILES)), None)), _config(find(_MODEL_FILE))
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        _refuse(text, key, {})
    _refuse(model, "model_type", "SentenceTransformer", "CrossEncoder")
    if text.raw("transformer_task") in (None, "feature-extraction"):
        _refuse(ModelConfig(text.get("modality_config", MAPPING, {}), text.origin), "message")
    prompts = model.get("prompts", _PROMPTS, {})
    if (default := model.get("default_prompt_name", TEXT, None)) and default not in prompts:
        raise CheckpointError(f"In {model.origin}, default_prompt_name {brief(default)} is not among prompts. Fix it.")
    return SentenceFiles(
        max_seq_length=text.get("max_seq_length", whole(2), None),
        lower_case=text.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        dimensions=model.get("truncate_dim", whole(1), None),
        activation=_activation(model, "activation_fn"),
    )


def _with_pooling(files: SentenceFiles, config: ModelConfig) -> SentenceFiles:
    older = [mode for key, mode in _MODES.items() if config.flag(f"pooling_mode_{key}", False)]
    modes = config.get("pooling_mode", _MODE_LIST, older) or ["mean"]
    return replace(files, modes=tuple(modes), include_prompt=config.flag("include_prompt", True))


def _dense(find: Find, folder: str, config: ModelConfig) -> Dense:
    _refuse(config, "use_residual", False)
    for key in ("module_input_name", "module_output_name"):
        _refuse(config, key, _SENTENCE)
    if (path := find(f"{folder}/{SINGLE}")) is None:
        if (old := find(f"{folder}/{old_files.BIN}")) is None:
            raise CheckpointError(f"There is no {SINGLE} beside {config.origin}. Download the model's folders too.")
        path = min(old_files.converted_weights(old.parent, [old.name], True).glob("*.safetensors"))
    tensors = read_header(path)

    def read(name: str, *shape: int) -> Array:
        if (tensor := tensors.get(name)) is None or tensor.shape != shape or tensor.dtype not in STORAGE:
            raise CheckpointError(f"{path} lacks {name} as floats of shape {list(shape)}. Download it again.")
        return to_float32(read_part(tensor)).reshape(shape)

    outputs = config.count("out_features")
    bias = read("linear.bias", outputs) if config.flag("bias", True) else 0.0
    activation = _activation(config, "activation_function") or np.tanh
    return Dense(read("linear.weight", outputs, config.count("in_features")), bias, activation, path)
