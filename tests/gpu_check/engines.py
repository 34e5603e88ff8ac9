"""Engines for the checks, and what must hold of each that has its tuned kernels."""

import contextlib
import json
from dataclasses import replace
from unittest import mock

import tokenizers

from abreast import LLM
from abreast.backends.self_test import Disagreement
from abreast.backends.torch.table import MATMUL, SAMPLING
from abreast.backends.torch.weights import TorchWeights
from abreast.program.ops import Attend
from abreast.runner import start

from gpu_check.weights import RandomWeights

_VOCABULARY_ROWS = 16_411
"""Before a vocabulary's rows repeat. Hundreds of equal logits would give the sampler work that no real model does."""


def write_shape(trial, config):
    """With a tokenizer, so that the host has its usual work."""
    (folder := trial.folder / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(config["vocab_size"])}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def engine(trial, model, form=None, **options):
    """With a ``form``, its weights are random. They are dense, or the layers that int4 would round take that form."""
    options = {"backend": "torch", "device": trial.device, "max_tuning_seconds": 0} | options
    if form is None:
        return LLM(model, **options)
    open_model, fill = start.open_model, TorchWeights._fill

    def with_random_weights(*arguments, **named):
        opened, forms = open_model(*arguments, **named), {"i4": form, "i8": "i8"}
        # Gemma 4 does not scale its scores, so with gains near 1 they would be far sharper than a trained model's.
        unscaled = any(isinstance(op, Attend) and op.scale == 1 for op in opened.program.body)
        source = RandomWeights(lambda weight: forms.get(opened.source.dtype(weight)), 0.1 if unscaled else 1)
        return replace(opened, source=source)

    def fill_with_few_ties(weights, weight, place):
        if isinstance(weights._source, RandomWeights):
            weights._source.rows = _VOCABULARY_ROWS if len(weight.rows) > 30_000 else RandomWeights.rows
        fill(weights, weight, place)

    with (
        mock.patch.object(start, "open_model", with_random_weights),
        mock.patch.object(TorchWeights, "_fill", fill_with_few_ties),
    ):
        return LLM(model, load_format="dummy", quantization=None if form == "dense" else "int4", **options)


@contextlib.contextmanager
def fully_tuned(trial, llm):
    """Records what was chosen. The check fails if anything fell back, for which the engine gives only a notice."""
    executor = llm._engine.executor
    graphs, footprint, limits = executor._graphs, executor.footprint, executor.limits
    kernels = map(executor.table.match, executor.table.fuse(executor.program.ops))
    wanted = {SAMPLING, *(kernel.name for kernel in kernels if kernel)} - {MATMUL}  # cuBLAS is dense layers' default
    trial.record(dtype=executor.dtype, kernels=sorted(executor.kernels), steps_in_flight=executor.depth)
    trial.extend("tuning", [timing._asdict() for timing in executor.timings])
    with (
        mock.patch.object(graphs, "replay", wraps=graphs.replay) as decoding,
        mock.patch.object(graphs, "replay_body", wraps=graphs.replay_body) as prompts,
    ):
        yield
    trial.record(graphs_replayed={"decoding": decoding.call_count, "prompts": prompts.call_count})
    trial.expect(wanted <= executor.kernels, f"These kernels are off: {sorted(wanted - executor.kernels)}.")
    wrong = [f"{it.candidate} for {it.shape}" for it in executor.timings if it.fault.startswith(Disagreement.__name__)]
    trial.expect(not wrong, f"Tuning found these wrong: {wrong}.")
    trial.expect(all("ran out" in it for it in trial.notices if "are not tuned" in it), "Tuning itself failed.")
    trial.expect(executor.depth > 1 or not footprint.feeding(limits), "No step is planned ahead.")
    trial.expect(not any("than was planned" in it for it in trial.notices), "It took more memory than was planned.")
    trial.expect(not graphs._broken, "CUDA graphs are off.")
    stacked = [op.matrices[0] for op in executor.program.body if len(op.matrices) > 1]
    if all(executor.source.order(weight) is None for weight in stacked):  # other experts have no graphs
        trial.expect(decoding.called, "No decoding step replayed a CUDA graph.")
        trial.expect(graphs.bodies or not footprint.prompt_buckets(limits), "Prompts have no CUDA graphs.")
