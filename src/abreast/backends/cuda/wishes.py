"""The options that shape a run on a GPU."""

from typing import NamedTuple

from abreast.options.config import EngineConfig


class Wishes(NamedTuple):
    tuned: bool = True
    graphs: bool = True
    deterministic: bool = False

    @classmethod
    def of(cls, config: EngineConfig) -> "Wishes":
        return cls(config.tuned_kernels, not config.enforce_eager, config.deterministic)
