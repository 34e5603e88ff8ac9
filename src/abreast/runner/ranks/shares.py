"""What each rank runs. Ranks are numbered stage by stage, so that those of one stage are neighbours."""

from abreast.core.errors import ConfigError
from abreast.core.sizes import split
from abreast.options.config import EngineConfig
from abreast.program.adapters import AdapterRoom, with_adapters
from abreast.program.pipeline import balanced_counts, layers, pipeline_stage
from abreast.program.program import Program
from abreast.program.shard import most_ranks, shard
from abreast.weights.source import WeightSource


def check_sizes(config: EngineConfig, program: Program) -> None:
    if config.tensor_parallel_size > (most := most_ranks(program)):
        raise ConfigError(
            f"tensor_parallel_size is {config.tensor_parallel_size}, but each rank needs a query head of its own and "
            f"a part of every layer. Any size from 1 to {most} works for this model."
        )
    if config.pipeline_parallel_size == 1 and not config.pipeline_layers:
        return
    count = len(layers(program))
    if config.pipeline_layers and sum(config.pipeline_layers) != count:
        raise ConfigError(
            f"pipeline_layers adds up to {sum(config.pipeline_layers)}, and the model has {count} layers. Change the "
            "counts, or give pipeline_parallel_size alone to have them balanced."
        )
    if config.pipeline_parallel_size > count:
        raise ConfigError(
            f"pipeline_parallel_size is {config.pipeline_parallel_size}, but each stage needs a layer. Any size from "
            f"1 to {count} works for this model."
        )


def layer_counts(config: EngineConfig, program: Program) -> list[int]:
    return list(config.pipeline_layers or balanced_counts(program, config.pipeline_parallel_size))


def describe_stages(config: EngineConfig, program: Program) -> str:
    """The end of a summary."""
    if config.pipeline_parallel_size == 1:
        return ""
    *some, last = map(str, layer_counts(config, program))
    return f", in stages of {', '.join(some)} and {last} layers"


def node_ranks(config: EngineConfig) -> range:
    """Those that run on this host."""
    return split(config.world_size, config.nnodes)[config.node_rank]


def stage_ranks(config: EngineConfig, stage: int) -> range:
    return range(stage * config.tensor_parallel_size, (stage + 1) * config.tensor_parallel_size)


def share_of(
    config: EngineConfig, rank: int, program: Program, source: WeightSource, room: AdapterRoom | None
) -> Program:
    """Sums cross ranks only where no promise is made of the bits, and where gathers are not to be compressed."""
    stage, place = divmod(rank, config.tensor_parallel_size)
    if config.pipeline_parallel_size > 1:
        program = pipeline_stage(program, layer_counts(config, program), stage)
    compress = config.tp_compress == "int8"
    reduces = config.backend == "torch" and not config.deterministic and not compress
    program = shard(program, place, config.tensor_parallel_size, compress, source if reduces else None)
    return with_adapters(program, room)
