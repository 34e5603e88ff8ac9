"""Finds out whether a model generates, embeds or reranks, and gives it the program for that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from abreast.checkpoint.base import Checkpoint
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.sentence_files import (
    MODULES,
    Dense,
    SentenceFiles,
    cross_encoder_activation,
    normalize,
    read_sentence_files,
)
from abreast.core.errors import CheckpointError, ConfigError, brief
from abreast.core.step import Array
from abreast.models import ENCODER_TYPES, build_program
from abreast.options.config import EngineConfig
from abreast.options.kinds import MAPPING, TEXTS
from abreast.program import pooling
from abreast.program.ops.encoder import PoolMode
from abreast.program.program import Program
from abreast.text.tokenizer import Tokenizer

Task = Literal["generate", "embed", "rerank"]
_SCORE_TOKENS = ["no", "yes"]
"""The tokens whose logits make Qwen3-Reranker's score, in the order of vLLM's ``classifier_from_token``."""


@dataclass(frozen=True)
class Pooler:
    """What is done around the program of a model that embeds or reranks."""

    task: Task
    files: SentenceFiles
    """With a reranker's activation as its one module."""
    size: int
    """Of a whole result."""

    def finish(self, vector: Array, dimensions: int | None) -> Array:
        """From the program's result. A normalized vector is normalized again once it is cut short."""
        modules, x = self.files.modules, vector.astype(np.float64)
        for module in modules:
            x = module(x)
        if (kept := dimensions or self.size) < len(x):
            x = normalize(x[:kept]) if modules[-1:] == (normalize,) else x[:kept]
        return x.astype(np.float32)


def program_and_pooler(
    checkpoint: Checkpoint, settings: ModelConfig, config: EngineConfig, tokenizer: Callable[[], Tokenizer]
) -> tuple[Program, Pooler | None]:
    """``tokenizer`` opens that, for the few models whose program depends on it."""
    is_encoder, files = settings.raw("model_type") in ENCODER_TYPES, SentenceFiles()
    if config.task == "generate" and is_encoder:
        raise ConfigError(f"{config.model} is an encoder, which cannot generate. Leave out task and runner.")
    if isinstance(checkpoint, Folder) and config.task != "generate":
        # The Hub is asked for files that are not in the cache only where they can be expected.
        likely = is_encoder or config.task != "auto" or any(it in config.model.lower() for it in ("embed", "rerank"))
        if likely or (checkpoint.path / MODULES).exists():
            files = read_sentence_files(checkpoint.find)
    classes = settings.raw("architectures")
    classifies = isinstance(classes, list) and any(str(it).endswith("ForSequenceClassification") for it in classes)
    task = _task(config, is_encoder or bool(files.modes), not files.modes and (classifies or bool(files.score_tokens)))
    if task == "generate":
        return build_program(settings), None
    _check_options(config, checkpoint, is_encoder)
    if task == "embed":
        program, files = _embedder(settings, files, is_encoder)
    else:
        program = _reranker(settings, files, is_encoder, classifies, tokenizer)
        files = replace(files, modules=(cross_encoder_activation(files, settings),), dimensions=None)
    # Unless the user asks for more, and the model has the positions for it.
    if not (config.max_model_len and config.max_model_len <= program.context):
        longest = files.max_seq_length or (
            program.context if config.skip_tokenizer_init else tokenizer().model_max_length
        )
        program = replace(program, context=max(2, min(program.context, longest)))
    return program, Pooler(task, files, _size(program.logits.width, files))


def _task(config: EngineConfig, embeds: bool, reranks: bool) -> Task:
    if config.task not in ("auto", "pooling"):
        return cast(Task, config.task)
    return "rerank" if reranks else "embed" if embeds or config.task == "pooling" else "generate"


def _check_options(config: EngineConfig, checkpoint: Checkpoint, is_encoder: bool) -> None:
    if not isinstance(checkpoint, Folder):
        raise ConfigError(
            f"{config.model} is in GGUF, which is read only for models that generate. To embed or rerank, use the "
            "model's Hugging Face folder, with quantization='int8' if it must be small."
        )
    if config.enable_lora or config.lora_path:
        raise ConfigError(
            "LoRA adapters work only with models that generate. Merge the adapter into the model with PEFT's "
            "merge_and_unload, and leave out the LoRA options."
        )
    if config.pipeline_parallel_size > 1 or (is_encoder and config.tensor_parallel_size > 1):
        name = "pipeline_parallel_size" if config.pipeline_parallel_size > 1 else "tensor_parallel_size"
        raise ConfigError(
            f"{name} does not work with {'an encoder' if is_encoder else 'a model that embeds or reranks'}. Leave it "
            "out. To use several devices, set data_parallel_size."
        )


def _embedder(settings: ModelConfig, files: SentenceFiles, is_encoder: bool) -> tuple[Program, SentenceFiles]:
    """Without files, an encoder takes the mean, as in sentence-transformers. A decoder is as in vLLM."""
    program = build_program(settings)
    if is_encoder:
        return pooling.with_pooling(program, cast(tuple[PoolMode, ...], files.modes or ("mean",))), files
    if files.modes not in ((), ("lasttoken",)):
        raise CheckpointError(
            f"The Pooling module beside {settings.origin} asks for {' and '.join(files.modes)}, and a decoder is "
            "pooled only by its last token. Use an encoder, or a model that was trained for lasttoken."
        )
    return pooling.last_hidden_state(program), files if files.modes else replace(files, modules=(normalize,))


def _reranker(
    settings: ModelConfig, files: SentenceFiles, is_encoder: bool, classifies: bool, tokenizer: Callable[[], Tokenizer]
) -> Program:
    if not (classifies if is_encoder else settings.raw("model_type") == "qwen3") or files.modes:
        raise CheckpointError(
            f"{settings.origin} describes no reranker that is supported. Use a BERT or RoBERTa whose architecture is "
            "ForSequenceClassification, or Qwen3-Reranker; or leave out task."
        )
    named = settings.get("classifier_from_token", TEXTS, None)
    by_tokens = not is_encoder and (settings.flag("is_original_qwen3_reranker", False) or not classifies)
    if by_tokens:
        ids = tuple(map(tokenizer().token_id, _SCORE_TOKENS[::-1]))
        if (
            named not in (None, _SCORE_TOKENS)
            or files.score_tokens not in (None, ids)
            or ids[0] is None
            or ids[1] is None
        ):
            raise CheckpointError(
                f"The reranker of {settings.origin} scores by {brief(named or files.score_tokens or 'other tokens')}, "
                "and only Qwen3-Reranker's prompt, with its tokens no and yes, is supported. Use that model."
            )
        return pooling.with_logit_difference(build_program(settings), ids[0], ids[1])
    if (labels := settings.count("num_labels", len(settings.get("id2label", MAPPING, {})) or 2)) != 1:
        raise CheckpointError(
            f"{settings.origin} describes a classifier with {labels} labels, and a reranker has one. Use a "
            "cross-encoder with one label, or pass task='embed' for this model's embeddings."
        )
    return build_program(settings, classifier=True) if is_encoder else pooling.with_score_layer(build_program(settings))


def _size(width: int, files: SentenceFiles) -> int:
    for layer in (module for module in files.modules if isinstance(module, Dense)):
        if layer.weight.shape[1] != width:
            raise CheckpointError(
                f"{layer.origin} takes {layer.weight.shape[1]} features, and the module before it gives {width}. Check "
                "that the model's files belong together."
            )
        width = len(layer.weight)
    return min(width, files.dimensions or width)
