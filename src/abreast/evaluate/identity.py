"""What tells one model from another, so that a resumed run does not mix their results."""

from typing import Any

from abreast.evaluate.tasks import digest
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.system.files import read_json


def identity(config: EngineConfig, model: Model, method: str) -> dict[str, Any]:
    """What changes a model's numbers. Threads, ranks, memory and batching do not, and so may differ on a resume."""
    tokenizer, tokens = model.tokenizer, None
    if tokenizer is not None:
        tokens = digest(sorted(tokenizer.get_vocab().items()), tokenizer.encode(""), sorted(model.eos))
    return {
        "checkpoint": model.source.fingerprint(),
        # From the file, since the form of the program may change between versions.
        "architecture": digest(read_json(model.folder / "config.json") | dict(config.hf_overrides or {})),
        "tokenizer": tokens,
        "arithmetic": arithmetic(method, config),
        "tp_compress": config.tp_compress if config.tensor_parallel_size > 1 else "none",
    }


def arithmetic(method: str, config: EngineConfig) -> str:
    return f"{method}, dtype {config.dtype}" if method.startswith("torch") else method
