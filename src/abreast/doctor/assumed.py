"""Cards that are not there, for the memory plan."""

import re
from dataclasses import replace
from typing import NamedTuple

from abreast.backends.cuda.sizes import CardSizes
from abreast.core import host
from abreast.core.config import EngineConfig
from abreast.core.errors import ConfigError
from abreast.core.kinds import Kind
from abreast.core.sizes import GIB, MIB, format_size, parse_size
from abreast.program.shard import shard
from abreast.runner.ceilings import Site
from abreast.runner.model import Model
from abreast.runner.plan import Needs

_DRIVER_BYTES = 1024 * MIB
"""What the driver and a process's context take of a card before anything is allocated."""
_PROCESS_BYTES = 2 * GIB


class Assumed(NamedTuple):
    cards: int
    size: int

    def settle(self, config: EngineConfig, ranks_given: bool) -> EngineConfig:
        if config.device == "cpu" or config.backend == "cpu":
            raise ConfigError("--assume plans for cards, and the options ask for the CPU. Leave out one of the two.")
        if config.tensor_parallel_size > self.cards:
            raise ConfigError(
                f"tensor_parallel_size is {config.tensor_parallel_size}, and each rank takes one of the {self.cards} "
                "cards of --assume. Lower it, or assume more."
            )
        return config if ranks_given else replace(config, tensor_parallel_size=self.cards)

    def needs(self, config: EngineConfig, model: Model) -> Needs:
        ranks, itemsize = config.tensor_parallel_size, 4 if config.dtype == "float32" else 2
        programs = (shard(model.program, rank, ranks, config.tp_compress == "int8") for rank in range(ranks))
        sizes = [CardSizes(program, model.source, itemsize, not config.enforce_eager) for program in programs]
        card = host.Memory(self.size, max(0, self.size - _DRIVER_BYTES), "an assumed card")
        sites = [
            Site(host.machine(), host.memory(), card, _PROCESS_BYTES, it.weights, it.least, it.page) for it in sizes
        ]
        summary = f"{ranks} assumed card{'s' * (ranks > 1)} of {format_size(self.size)}"
        return Needs(summary, model.program.context, sites, lambda limits: [it.scratch(limits) for it in sizes])


def _parse(text: str) -> Assumed:
    """Cards are sold in powers of 1024, so 24GB means 24GiB here."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})\s*[x×*])?\s*([\d.]+)\s*([mgt])i?b?", text.strip().lower())
    if not match or not (size := parse_size(match[2] + match[3])):
        raise ValueError(text)
    return Assumed(int(match[1] or 1), size)


CARDS = Kind("a count and a size, such as 4x24GiB", lambda value: value, _parse)
