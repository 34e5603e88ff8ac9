"""From options to a loaded model: in this process, or on ranks. ``abreast doctor`` takes all the steps but the last."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from abreast.backends.base import Executor, LocalExecutor, Shard
from abreast.backends.cpu.executor import CpuExecutor
from abreast.backends.worst_step import worst_step
from abreast.core.errors import AbreastError, ConfigError, one_line
from abreast.core.notices import each_once, notice
from abreast.options.config import EngineConfig
from abreast.program.adapters import with_adapters
from abreast.runner.draft import draft_executor
from abreast.runner.model import Model, open_model
from abreast.runner.plan import MemoryPlan, Needs
from abreast.runner.planner import plan_memory
from abreast.runner.prefix_files import check_folder
from abreast.runner.ranks.group import RankGroup
from abreast.runner.ranks.launcher import Launcher, LocalLauncher
from abreast.runner.ranks.nodes import NodeLauncher, follow
from abreast.runner.ranks.ray_cluster import RayLauncher
from abreast.runner.replicas import ReplicaGroups
from abreast.runner.select import select_executor
from abreast.system.gpus import unused_gpu
from abreast.system.host import resident_bytes

BeforePlan = Callable[[Model], int]
"""Loads what else the process will keep, so that the plan counts it. Gives the bytes that requests would like."""


def start(
    config: EngineConfig, for_chat: bool, before_plan: BeforePlan | None = None
) -> tuple[Model, Executor, MemoryPlan]:
    note_unused_gpu(config)
    with prepared(config, for_chat) as (model, executor, needs):
        if before_plan:
            needs = replace(needs, requests=before_plan(model))
            needs = replace(
                needs, sites=[it if it.host else replace(it, resident=resident_bytes()) for it in needs.sites]
            )
        plan = plan_memory(config, needs)
        load(executor, plan)
    return model, executor, plan


def load(executor: Executor, plan: MemoryPlan) -> None:
    """With its draft model, whose first step is run here, since the time of that one says nothing of the others."""
    executor.load(plan.limits)
    if (draft := executor.draft) and plan.draft:
        if isinstance(draft, CpuExecutor) and isinstance(executor, CpuExecutor):
            draft.workers = executor.workers
        draft.load(plan.draft.limits)
        draft.run(worst_step(plan.draft.limits, draft.sampleable, all_drawn=False))


def note_unused_gpu(config: EngineConfig) -> None:
    if config.device == "auto" and config.backend != "cpu" and (unused := unused_gpu()):
        notice(f"the GPU is not used, which is many times slower. {unused[0]}", f"{unused[1]} Or pass device='cpu'.")


def executor_for(config: EngineConfig, model: Model, dry_run: bool = False) -> LocalExecutor:
    """In this process. It is tested, and holds no weight yet."""
    program = with_adapters(model.program, model.adapters.room)
    check_folder(config)
    with each_once():
        draft = draft_executor(config, model, dry_run)
        executor = select_executor(config, Shard(program, model.source, model.sampleable, dry_run=dry_run))
    executor.draft = draft
    return executor


def prepared(
    config: EngineConfig, for_chat: bool, dry_run: bool = False
) -> contextlib.AbstractContextManager[tuple[Model, Executor, Needs]]:
    """An executor whose kernels and links have been tested, and which holds no weight yet. An error closes it."""
    if config.data_parallel_size > 1:
        return _on_replicas(config, for_chat, dry_run)
    on_ranks = config.world_size > 1 or config.distributed_executor_backend == "ray"
    return (_on_ranks if on_ranks else _here)(config, for_chat, dry_run)


@contextlib.contextmanager
def _here(config: EngineConfig, for_chat: bool, dry_run: bool) -> Iterator[tuple[Model, Executor, Needs]]:
    model = open_model(config, for_chat)
    executor = executor_for(config, model, dry_run)
    try:
        yield model, executor, Needs.here(model, executor)
    except BaseException:
        executor.close()
        raise


@contextlib.contextmanager
def _on_replicas(config: EngineConfig, for_chat: bool, dry_run: bool) -> Iterator[tuple[Model, Executor, Needs]]:
    groups = ReplicaGroups(config)
    try:
        groups.start(model := open_model(config, for_chat), dry_run)
        yield model, groups, Needs.of(model, groups.info.summary, groups.sites, groups.scratch_bytes)
    except BaseException:
        groups.close()
        raise


@contextlib.contextmanager
def _on_ranks(config: EngineConfig, for_chat: bool, dry_run: bool) -> Iterator[tuple[Model, Executor, Needs]]:
    if sys.platform == "win32":
        raise ConfigError("Several ranks need Linux or macOS. Use WSL, or leave out the tensor and pipeline sizes.")
    if config.node_rank > 0:
        follow(config)
    kind = RayLauncher if config.distributed_executor_backend == "ray" else NodeLauncher if config.nnodes > 1 else None
    launcher: Launcher = (kind or LocalLauncher)(config)
    owner: Launcher | RankGroup = launcher
    try:
        model = open_model(config, for_chat)
        owner = group = RankGroup(config, model, launcher)
        group.start(dry_run)
        yield model, group, Needs.of(model, group.info.summary, group.sites, group.scratch_bytes)
    except BaseException as error:
        owner.close(str(error) if isinstance(error, AbreastError) else f"{type(error).__name__}: {one_line(error)}.")
        raise
