"""What changes a model's numbers. Threads, ranks, memory and batching do not, and so may differ on a resume."""

from collections.abc import Mapping
from typing import Any

from abreast.evaluate.tasks import digest
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.system.files import read_json


def of_files(config: EngineConfig, model: Model) -> dict[str, Any]:
    tokenizer, tokens = model.tokenizer, None
    if tokenizer is not None:
        tokens = digest(sorted(tokenizer.get_vocab().items()), tokenizer.encode(""), sorted(model.eos))
    # As part of a key that older records have too, so that one without an adapter is found to differ.
    adapters = {"": model.adapters.default, **model.adapters.named}
    contents = [(name, adapter.digest.hex()) for name, adapter in adapters.items() if adapter]
    return {
        "checkpoint": (f"adapters {digest(contents)} on " if contents else "") + model.source.fingerprint(),
        # From the file, since the form of the program may change between versions.
        "architecture": digest(dict(_stored_config(model)) | dict(config.hf_overrides or {})),
        "tokenizer": tokens,
    }


def _stored_config(model: Model) -> Mapping[str, Any]:
    path = model.checkpoint.path
    return read_json(path / "config.json") if path.is_dir() else model.checkpoint.config(None).stored


def of_arithmetic(config: EngineConfig, method: str) -> dict[str, Any]:
    return {
        "arithmetic": f"{method}, dtype {config.dtype}" if method.startswith("torch") else method,
        "tp_compress": config.tp_compress if config.tensor_parallel_size > 1 else "none",
    }
