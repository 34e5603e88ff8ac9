"""Before any weight is loaded, runs each stage at the model's own shapes: as plain ops, then by its Triton kernel."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from abreast.backends.base import Limits, Shard
from abreast.backends.cuda import faults, toolchain
from abreast.backends.cuda.abi import Tiling
from abreast.backends.made_up_weights import RepeatedRows
from abreast.backends.self_test import (
    TOKENS,
    check_sampler,
    compare,
    distinct,
    isolated,
    sampler_case,
    with_made_up_adapters,
)
from abreast.backends.torch.device import out_of_memory
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.torch.table import MATMUL, SAMPLING, Batch
from abreast.backends.worst_step import made_up_step
from abreast.core.errors import AbreastError, BackendError, ConfigError
from abreast.core.notices import notice, progress
from abreast.core.sizes import ceil_div
from abreast.core.step import PAGE, Array, Step
from abreast.options.config import EngineConfig
from abreast.program.op import Access
from abreast.program.ops import BETWEEN_RANKS, Columns, Embed, Gather, Select
from abreast.program.stages import Stage

if TYPE_CHECKING:
    from abreast.backends.cuda.executor import GpuExecutor

TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
"""As a share of the largest value. The plain ops round more often than the kernels do."""
_CONTEXT = 150
"""Before a batch's tokens: several tiles of keys, and a page that is not full."""
_NO_KERNELS = "Start with tuned_kernels=False (--no-tuned-kernels), or reinstall torch, which brings its own Triton."


def can_use_triton(config: EngineConfig) -> bool:
    if config.deterministic and not config.tuned_kernels:
        raise ConfigError("deterministic=True needs the tuned kernels. Leave out one of the two options.")
    fault = toolchain.triton_fault() if config.tuned_kernels else None
    if fault and config.deterministic:
        raise BackendError(f"deterministic=True needs Triton's kernels. {' '.join(fault)}")
    if fault:
        notice(f"plain torch ops run instead of the tuned kernels, and are several times slower. {fault[0]}", fault[1])
    return config.tuned_kernels and not fault


def _repeat(some: Array, rows: torch.Tensor) -> None:
    rows.copy_(torch.from_numpy(some).to(rows)[torch.arange(len(rows)) % len(some)])


class SelfTest:
    def __init__(self, real: "GpuExecutor", config: EngineConfig, tiling: Tiling) -> None:
        self._real, self.tiling, self._where = real, tiling, (real.device, real.dtype)
        self._config = replace(config, dtype=real.dtype, enforce_eager=True)
        self.doing = ""
        self._plain_failures: dict[str, AbreastError] = {}
        """By the name of the kernel that must then take the plain op's place."""

    def choose(self, stages: Sequence[Stage]) -> set[str]:
        """The kernels to run. Raises if an op works in neither form."""
        real, untested = self._real, (Embed, Select, Columns, *BETWEEN_RANKS)
        stages = distinct((stage for stage in stages if not isinstance(stage[0], untested)), real.source)
        expected = [self._plain_results(stage) for stage in stages]
        if not real.table.available:
            return set()
        names = [kernel.name if kernel else None for kernel in map(real.table.match, stages)]
        chosen = {SAMPLING, *filter(None, names)}
        if not self.tiling.fixed and MATMUL not in self._plain_failures:  # cuBLAS is faster
            chosen.discard(MATMUL)
        with progress("compiling and testing kernels", len(stages) + 1, delay=2, leave=False) as bar:
            for name, stage, wanted in zip(names, stages, expected, strict=True):
                if name in chosen:
                    with self.disabling_on_failure(name, chosen):
                        executor = self.executor(self.case(stage), {name, *self._plain_failures})
                        for got, plain in zip(self.results(executor, stage), wanted, strict=True):
                            compare(got, plain, TOLERANCE[real.dtype])
                bar.update()
            last, self.doing = real.program.head[-1], "sampling"
            width = last.width if isinstance(last, Gather) else (real.program.whole or real.program).logits.width
            with self.disabling_on_failure(SAMPLING, chosen):
                check_sampler(self.executor(sampler_case(real.source, width, real.sampleable), {SAMPLING}))
        for name, error in self._plain_failures.items():
            problem = str(error).removesuffix(faults.OTHER_BUILD).strip()
            notice(f"Triton's {name} runs in place of torch's, and may be slower. {problem}", faults.OTHER_BUILD)
        return chosen

    def case(self, stage: Stage) -> Shard:
        """Its made-up inputs come first, so that the stage's ops stay together and are fused again."""
        program = isolated(stage, self._real.program)
        body = tuple(sorted(program.body, key=lambda op: bool(op.inputs)))
        return Shard(replace(program, body=body), RepeatedRows(self._real.source), 1)

    def executor(self, case: Shard, kernels: Collection[str]) -> TorchExecutor:
        return type(self._real)(case, self._config, str(self._real.device), kernels)

    @contextlib.contextmanager
    def loaded(
        self, executor: TorchExecutor, stage: Stage, batches: Sequence[Batch], context: int
    ) -> Iterator[Iterator[Step]]:
        """Loads it, and gives a step for each batch. All state begins with the same numbers on any device."""
        rows, sequences = max(it.sequences * it.tokens for it in batches), max(it.sequences for it in batches)
        pages, self.doing = 1 + sequences * ceil_div(context, PAGE), faults.describe(stage, rows)
        limits = Limits(rows, rows, context, (pages,), sequences=sequences, states=1 + sequences)

        def step(batch: Batch) -> Step:
            step = made_up_step([batch.tokens] * batch.sequences, limits, own_pages=True)
            step.tokens[:] = np.arange(len(step.tokens)) % TOKENS
            step.state_in[1:] = range(2, batch.sequences + 1)  # the first starts blank, and the others go on
            self.doing = faults.describe(stage, len(step.tokens))
            return with_made_up_adapters(executor, step)

        with contextlib.closing(executor):
            executor.load(limits)
            for state in executor.states.values():
                _repeat(np.random.default_rng(0).uniform(0.5, 1, (251, state.shape[-1])), state.flatten(0, 1))
            for cache in executor.caches.values():
                _repeat(np.random.default_rng(0).standard_normal((251, *cache.shape[3:])), cache.flatten(0, 2))
            yield map(step, batches)

    def results(self, executor: TorchExecutor, stage: Stage) -> Iterator[list[Array]]:
        """For each batch, all that the stage writes."""
        kernel, writes = self._real.table.match(stage), any(op.access is Access.WRITES for op in stage)
        batches = kernel.batches(stage[0], self.tiling.processors) if kernel else [Batch(1, 3)]
        with self.loaded(executor, stage, batches, _CONTEXT + max(it.tokens for it in batches)) as steps:
            for step in steps:
                executor.run_body(step)
                executor.run_head(step, slice(None))
                written = [cache.float().cpu().numpy().copy() for cache in executor.caches.values() if writes]
                written += [state[1:].cpu().numpy().copy() for state in executor.states.values()]
                yield [executor.read(op.output) for op in executor.program.head if op.output] + written

    def _plain_results(self, stage: Stage) -> list[list[Array]]:
        """From the host, if a plain op fails on this GPU and has a kernel to take its place."""
        executor = self.executor(case := self.case(stage), ())
        try:
            return list(self.results(executor, stage))
        except Exception as error:
            explained = faults.explain(error, self.doing, *self._where)
            failed = stage if set(executor.running) <= set(stage) else executor.running  # or an op that came along
            if out_of_memory(error) or not self.gpu_responds() or not (kernel := self._real.table.match(failed)):
                raise explained from error
            self._plain_failures.setdefault(kernel.name, explained)
        return list(self.results(TorchExecutor(case, self._config, "cpu"), stage))

    @contextlib.contextmanager
    def disabling_on_failure(self, name: str, chosen: set[str]) -> Iterator[None]:
        """A kernel that fails is turned off, unless nothing can take its place."""
        try:
            yield
        except Exception as caught:
            error = caught.__cause__ if isinstance(caught, AbreastError) and caught.__cause__ else caught
            doing = f"the {name} kernel, for {self.doing},"
            if out_of_memory(error) or not self.gpu_responds():
                raise faults.explain(error, doing, *self._where, _NO_KERNELS) from error
            if name in self._plain_failures:
                raise self._plain_failures[name] from error
            if self.tiling.fixed:
                fix = f"Leave out deterministic, which needs that kernel. {toolchain.REINSTALL}"
                raise faults.explain(error, doing, *self._where, fix) from error
            chosen.discard(name)
            notice(
                f"the {name} kernel is off, and the plain op runs instead, which is slower: it failed for "
                f"{self.doing}, with {faults.versions()} ({faults.cause(error)}).",
                toolchain.REINSTALL,
            )

    def gpu_responds(self) -> bool:
        """An illegal address, for one, leaves the GPU unusable for the rest of the process."""
        try:
            return bool(torch.ones(1, device=self._real.device).add(1).item() == 2)
        except Exception:
            return False
