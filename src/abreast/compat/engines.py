"""``LLM`` and ``AsyncLLM`` as ``abreast`` exports them: with the methods that only ported programs call."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from abreast.compat.missing import attribute_error
from abreast.core.errors import ConfigError, brief
from abreast.engine import async_llm, llm
from abreast.engine.engine import Engine
from abreast.options.foreign import foreign_keywords
from abreast.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from abreast.compat.engine_args import EngineArgs
    from abreast.compat.metrics import Metric
    from abreast.server.metrics import Metrics

_Self = TypeVar("_Self", bound="Ported")


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise attribute_error("model_config", name)


class Ported:
    """Goes before a class that starts an engine from a model and options."""

    _engine: Engine
    _metrics: "Metrics | None" = None

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        records = options.pop("disable_log_stats", None) is False
        super().__init__(model, **options)  # type: ignore[call-arg]
        if records:
            from abreast.compat.metrics import record

            self._metrics = record(self._engine)

    @classmethod
    @foreign_keywords
    def from_engine_args(cls: type[_Self], engine_args: "EngineArgs") -> _Self:
        from abreast.compat.engine_args import EngineArgs

        if not isinstance(engine_args, EngineArgs):
            raise ConfigError(f"engine_args must be an EngineArgs or an AsyncEngineArgs, not {brief(engine_args)}.")
        return cls(**vars(engine_args))

    def get_metrics(self) -> "list[Metric]":
        """The ``vllm:`` metrics that a server would report. As in vLLM, they need ``disable_log_stats=False``."""
        from abreast.compat.metrics import snapshot

        if self._metrics is None:
            raise ConfigError(f"No metrics are recorded. Make the {type(self).__name__} with disable_log_stats=False.")
        return list(snapshot(self._metrics))

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(self._engine.config.model, self._engine.plan.limits.context)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.admission.tokenizer

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name):
            raise attribute_error(f"{type(self).__name__!r} object", name)


class LLM(Ported, llm.LLM):
    __doc__ = llm.LLM.__doc__


class AsyncLLM(Ported, async_llm.AsyncLLM):
    __doc__ = async_llm.AsyncLLM.__doc__

    def shutdown(self, timeout: float | None = None) -> None:
        """The same as ``close``, which waits for no request."""
        self.close()

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Requests that run keep their KV cache, since computing it again would give the same."""
        self._engine.forget_prefixes()
        return True


AsyncLLMEngine = AsyncLLM
