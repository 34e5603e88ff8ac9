"""GPUs that are not there, for the memory plan."""

import re
from dataclasses import replace
from typing import NamedTuple

from abreast.backends.cuda.footprint import GpuFootprint
from abreast.backends.torch.footprint import TorchFootprint, check_dtype
from abreast.core.errors import ConfigError
from abreast.core.sizes import GIB, MIB, format_size, parse_size
from abreast.options.config import EngineConfig
from abreast.options.kinds import Kind
from abreast.runner.ceilings import Site
from abreast.runner.model import Model
from abreast.runner.plan import Needs
from abreast.runner.ranks.shares import describe_stages, share_of
from abreast.system import host

_DRIVER_BYTES = 1024 * MIB
"""What the driver and a process's context take of a GPU before anything is allocated."""
_PROCESS_BYTES = 2 * GIB


class Assumed(NamedTuple):
    gpus: int
    size: int

    def settle(self, config: EngineConfig, ranks_given: bool) -> EngineConfig:
        if config.device == "cpu" or config.backend == "cpu":
            raise ConfigError("--assume plans for GPUs, and the options ask for the CPU. Leave out one of the two.")
        stages = config.pipeline_parallel_size * config.data_parallel_size
        if (needed := config.tensor_parallel_size * stages) > self.gpus:
            sizes = " and ".join(f"{name}={size}" for name, size in config.parallel_sizes.items())
            raise ConfigError(
                f"With {sizes} there are {needed} ranks. Each takes a GPU, and --assume has {self.gpus}. Use fewer "
                "ranks, or assume more GPUs."
            )
        return config if ranks_given else replace(config, tensor_parallel_size=self.gpus // stages)

    def needs(self, config: EngineConfig, model: Model) -> Needs:
        check_dtype(model.program, config.dtype)
        ranks, itemsize = config.world_size, 4 if config.dtype == "float32" else 2
        on_gpus = replace(config, backend="torch")
        programs = [share_of(on_gpus, rank, model.program, model.source, model.adapters.room) for rank in range(ranks)]
        sizes = [GpuFootprint(TorchFootprint(it, model.source, itemsize), not config.enforce_eager) for it in programs]
        gpu = host.Memory(self.size, max(0, self.size - _DRIVER_BYTES), "an assumed GPU")
        place = host.machine(), host.memory(), gpu, _PROCESS_BYTES
        sites = [
            Site(*place, it.weights, it.least, it.pages, program.state_bytes, adapters=it.adapters)
            for it, program in zip(sizes, programs, strict=True)
        ]
        summary = f"{ranks} assumed GPU{'s' if ranks > 1 else ''} of {format_size(self.size)}"
        summary += describe_stages(config, model.program)
        if (replicas := config.data_parallel_size) > 1:
            summary = f"{replicas} replicas, each on {summary}"
        return Needs.of(model, summary, sites * replicas, lambda it: [each.scratch(it) for each in sizes] * replicas)


def _parse(text: str) -> Assumed:
    """GPUs are sold in powers of 1024, so 24GB means 24GiB here."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})\s*[x×*])?\s*([\d.]+)\s*([mgt])i?b?", text.strip().lower())
    if not match or not (size := parse_size(match[2] + match[3])):
        raise ValueError(text)
    return Assumed(int(match[1] or 1), size)


GPUS = Kind("a count and a size, such as 4x24GiB", lambda value: value, _parse)
