"""A draft model: opened with options of its own, and checked against the model that it drafts for."""

from dataclasses import replace

from abreast.backends.base import LocalExecutor, Shard
from abreast.checkpoint.find import find_checkpoint
from abreast.core.errors import AbreastError, CheckpointError, ConfigError, WeightsNotReady, brief
from abreast.core.notices import notice
from abreast.options.config import EngineConfig
from abreast.options.speculation import speculation
from abreast.runner.model import Model, open_model
from abreast.runner.select import choose_device, select_executor
from abreast.text.tokenizer import Tokenizer

_OF_THE_TARGET = (
    *("tokenizer", "tokenizer_revision", "hf_overrides", "chat_template", "override_generation_config", "task"),
    *("lora_path", "enable_lora", "lora_modules", "max_loras", "max_lora_rank", "max_cpu_loras", "speculative_config"),
)
_IDS_AT_ONCE = 4096
_SAME_FAMILY = "Use a smaller model of the same family, or leave out model in speculative_config."


def draft_executor(config: EngineConfig, target: Model, dry_run: bool) -> LocalExecutor | None:
    """It is tested, and holds no weight yet."""
    settings = speculation(config.speculative_config)
    if settings.model is None:
        return None
    if target.program.pools:
        notice(f"speculative_config has no effect: {target.name} generates no text.")
        return None
    if choose_device(config) != "cpu":
        notice("a draft model has no effect on a GPU, so drafts come from n-grams.")
        return None
    try:
        own = replace(
            config,
            model=settings.model,
            revision=settings.revision,
            quantization=settings.quantization,
            load_format=settings.load_format or ("dummy" if config.load_format == "dummy" else "auto"),
            skip_tokenizer_init=True,
            **dict.fromkeys(_OF_THE_TARGET),  # type: ignore[arg-type]
        )
        draft = _open(own, dry_run)
        _check(own, draft, target)
        return select_executor(own, Shard(draft.program, draft.source, target.sampleable, dry_run=dry_run))
    except AbreastError as error:
        raise error.within(f"The draft model {settings.model}") from None


def _open(config: EngineConfig, dry_run: bool) -> Model:
    try:
        return open_model(config, fetch=not dry_run)
    except WeightsNotReady:
        if not dry_run:
            raise
        notice(f"the weights of the draft model {config.model} are not downloaded, so they are not checked.")
        return open_model(replace(config, load_format="dummy"))


def _check(config: EngineConfig, draft: Model, target: Model) -> None:
    """Special tokens may differ, since fine-tuning often renames the spare ones. So may the padding of an embedding."""
    if draft.program.pools or draft.adapters.default:
        raise ConfigError(f"It is {'an adapter' if draft.adapters.default else 'no text generator'}. {_SAME_FAMILY}")
    size, wanted = min(draft.program.logits.width, draft.program.vocabulary), target.sampleable
    ours, theirs = target.tokenizer, None if target.tokenizer is None else _tokenizer(config)
    if size < wanted or (theirs is None and size > 1.01 * target.program.logits.width):
        raise ConfigError(f"Its vocabulary has {size} tokens, and that of {target.name} has {wanted}. {_SAME_FAMILY}")
    if ours is None or theirs is None:
        return
    special, shared = {*ours.all_special_ids, *theirs.all_special_ids}, min(len(ours), len(theirs))
    for first in range(0, shared, _IDS_AT_ONCE):
        ids = range(first, min(first + _IDS_AT_ONCE, shared))
        for token, one, other in zip(ids, *(it.convert_ids_to_tokens(ids) for it in (theirs, ours)), strict=True):
            if one != other and token not in special and token < min(ours.vocab_size, theirs.vocab_size):
                raise ConfigError(
                    f"Its vocabulary is not that of {target.name}: token {token} is {brief(one)}, and not "
                    f"{brief(other)}. {_SAME_FAMILY}"
                )


def _tokenizer(config: EngineConfig) -> Tokenizer | None:
    """A draft model needs none of its own."""
    try:
        checkpoint = find_checkpoint(config.model, config.revision, config, "tokenizer.json")
        return Tokenizer(checkpoint.path, None, checkpoint.tokenizer())
    except CheckpointError:
        return None
