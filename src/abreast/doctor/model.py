"""Findings about a model: the start itself, up to where it would load."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from abreast.core.errors import AbreastError, CheckpointError, MemoryPlanError, RankError, WeightsNotReady
from abreast.core.sizes import format_size
from abreast.doctor.assumed import Assumed
from abreast.doctor.findings import Finding, failure, notices_as
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import name_sites
from abreast.runner.model import DOES, Model, open_model
from abreast.runner.plan import Needs
from abreast.runner.planner import plan_memory
from abreast.runner.start import prepared

_KINDS = {CheckpointError: "checkpoint", MemoryPlanError: "plan", RankError: "ranks"}


def examine(config: EngineConfig, assumed: Assumed | None, findings: list[Finding]) -> None:
    with _failing_as("checkpoint", findings):
        with notices_as("checkpoint", findings):
            config, model = _look(config, findings)
        if assumed:
            _plan(config, assumed.needs(config, model), findings)
            return
        with _failing_as("kernels", findings), _ready(config, findings) as needs:
            _plan(config, needs, findings)


def examine_without_model(config: EngineConfig, findings: list[Finding]) -> None:
    """Kernels and ranks are tried on a small made-up one."""
    heads = max(4, config.tensor_parallel_size)
    sizes = {"hidden_size": 64 * heads, "intermediate_size": 128 * heads, "vocab_size": 1024}
    layers = sum(config.pipeline_layers or [config.pipeline_parallel_size])
    settings = {"model_type": "llama", "num_attention_heads": heads, "num_hidden_layers": layers} | sizes
    with tempfile.TemporaryDirectory() as folder, _failing_as("kernels", findings):
        Path(folder, "config.json").write_text(json.dumps(settings))
        made_up = replace(config, model=folder, load_format="dummy", skip_tokenizer_init=True, speculative_config=None)
        with _ready(made_up, findings):
            pass


@contextlib.contextmanager
def _failing_as(check: str, findings: list[Finding]) -> Iterator[None]:
    try:
        yield
    except AbreastError as error:
        findings.append(failure(next((name for kind, name in _KINDS.items() if isinstance(error, kind)), check), error))


def _look(config: EngineConfig, findings: list[Finding]) -> tuple[EngineConfig, Model]:
    try:
        model = open_model(config, fetch=False)
        state = "Its weights are random." if config.load_format == "dummy" else "Its files hold every tensor."
    except WeightsNotReady as error:
        config = replace(config, load_format="dummy")
        model, state = open_model(config), f"{error} So they are not checked, and their size is taken from the config."
    weights = {model.source.identity(it): len(it.rows) * it.columns for it in model.program.weights()}
    shape = f"{sum(weights.values()) / 1e9:.3g} billion weights and a context of {model.program.context}"
    state += f" It {DOES[model.task]}." if model.pooler else ""
    findings.append(Finding("checkpoint", "ok", f"{config.model} has {shape}. {state}"))
    return config, model


@contextlib.contextmanager
def _ready(config: EngineConfig, findings: list[Finding]) -> Iterator[Needs]:
    check = "ranks" if config.world_size > 1 else "kernels"
    with notices_as(check, findings), prepared(config, for_chat=False, dry_run=True) as (_, executor, needs):
        findings.append(Finding("kernels", "ok", f"What would run has passed its self-test: {executor.info.summary}."))
        yield needs
    executor.close()


def _plan(config: EngineConfig, needs: Needs, findings: list[Finding]) -> None:
    with notices_as("plan", findings):
        plan = plan_memory(config, needs)
    for rank, site in enumerate(needs.sites if len(needs.sites) > 1 else ()):
        parts, memory = plan.on_device([rank]), site.device or site.memory
        sums = " + ".join(f"{name} {format_size(size)}" for name, size in parts.items())
        where = f"{memory.name}{f' on {site.host}' if site.host else ''}"
        name, total = name_sites(config, [rank]).capitalize(), format_size(sum(parts.values()))
        findings.append(Finding("plan", "ok", f"{name}: {sums} = {total}, in {where}."))
