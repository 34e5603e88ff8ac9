"""From options to a loaded model: in this process, or on ranks."""

import sys

from abreast.backends.base import Backend
from abreast.core.config import EngineConfig
from abreast.core.errors import AbreastError, ConfigError, one_line
from abreast.runner.ceilings import Site
from abreast.runner.model import Model, open_model
from abreast.runner.plan import MemoryPlan, Needs, plan_memory
from abreast.runner.ranks.group import RankGroup
from abreast.runner.ranks.launcher import Launcher, LocalLauncher
from abreast.runner.ranks.nodes import NodeLauncher, follow
from abreast.runner.ranks.ray_cluster import RayLauncher
from abreast.runner.select import Share, select_backend


def start(config: EngineConfig, for_chat: bool) -> tuple[Model, Backend | RankGroup, MemoryPlan]:
    if config.tensor_parallel_size > 1 or config.distributed_executor_backend == "ray":
        return _on_ranks(config, for_chat)
    model = open_model(config, for_chat)
    backend = select_backend(config, Share(model.program, model.source, model.sampleable))
    try:
        sites = [Site.of(backend)]
        plan = plan_memory(
            config, Needs(backend.summary, model.program.context, sites, lambda it: [backend.scratch_bytes(it)])
        )
        backend.load(plan.limits)
    except BaseException:
        backend.close()
        raise
    return model, backend, plan


def _on_ranks(config: EngineConfig, for_chat: bool) -> tuple[Model, RankGroup, MemoryPlan]:
    if sys.platform == "win32":
        raise ConfigError("Several ranks need Linux or macOS. Use WSL, or leave out tensor_parallel_size.")
    if config.node_rank > 0:
        follow(config)
    kind = RayLauncher if config.distributed_executor_backend == "ray" else NodeLauncher if config.nnodes > 1 else None
    launcher: Launcher = (kind or LocalLauncher)(config)
    owner: Launcher | RankGroup = launcher
    try:
        model = open_model(config, for_chat)
        owner = group = RankGroup(config, model, launcher)
        group.start()
        plan = plan_memory(config, Needs(group.summary, model.program.context, group.sites, group.scratch_bytes))
        group.load(plan.limits)
    except BaseException as error:
        owner.close(str(error) if isinstance(error, AbreastError) else f"{type(error).__name__}: {one_line(error)}.")
        raise
    return model, group, plan
