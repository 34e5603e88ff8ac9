"""Llama-3-8B's shape with random weights, alone on the GPU, with the engine's defaults."""

import time

import numpy as np
import torch

from abreast import SamplingParams
from abreast.core.sizes import GIB
from abreast.program.ops import Linear

from gpu_check.engines import engine, fully_tuned, write_shape
from gpu_check.shapes import MODELS
from gpu_check.tracing import busy_seconds, finish, record_kernels, traced

_BANDWIDTH_TARGETS, _BUSY_TARGET = {"dense": 0.8, "i4": 0.6}, 0.9
_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
"""Qwen2.5's defaults."""
_GIB_PER_LAYER, _GIB_BESIDES = 0.7, 6
"""A layer's weights in 16 bits with its KV cache for the batch; and the embedding, the head and the scratch."""


def _seconds(trial, work, rounds):
    """The least, after one round that compiles and fills caches."""
    times = []
    for _ in range(trial.size(1 + rounds, 1)):
        began = time.perf_counter()
        work()
        finish(trial)
        times.append(time.perf_counter() - began)
    return min(times[1:] or times)


def _bandwidth(trial):
    """Bytes read and written a second, by a copy that is far larger than the GPU's cache."""
    source, target = torch.randint(256, (2, trial.size(GIB, 1024)), dtype=torch.uint8, device=trial.device)
    return 2 * 20 * len(source) / _seconds(trial, lambda: [target.copy_(source) for _ in range(20)], 3)


def decoding(trial, form):
    """One stream's share of the bandwidth counts the bytes of the matrices, over the whole time of a call."""
    bandwidth, dtype = _bandwidth(trial), trial.dtype("bfloat16")
    trial.figure("bandwidth of a copy, GB/s", bandwidth / 1e9)
    torch.cuda.empty_cache()
    layers = trial.size(max(1, min(32, int((0.9 * trial.machine["free_gib"] - _GIB_BESIDES) / _GIB_PER_LAYER))), 1)
    config, label = MODELS["llama-8b"].config(trial.rehearsal, layers), dtype if form == "dense" else "int4"
    batch, prompt, reply = trial.size((256, 128, 128), (2, 2, 2))
    prompts = np.random.default_rng(0).integers(0, config["vocab_size"], (batch, prompt)).tolist()
    options = trial.size({"max_tuning_seconds": 30}, {"kv_cache_memory_bytes": 1 << 20, "max_num_seqs": batch})

    def aim(name, value, target):
        trial.figure(name, value, target=target)
        trial.expect(value >= target or trial.rehearsal, f"A target is missed: {name}, is {value:.2f}, not {target}.")

    def run(prompts, count, **sampling):
        llm.reset_prefix_cache()
        llm.generate(prompts, SamplingParams(max_tokens=count, ignore_eos=True, seed=0, **sampling), use_tqdm=False)

    began, folder = time.perf_counter(), write_shape(trial, config)
    with engine(trial, folder, form, dtype=dtype, max_model_len=trial.size(4096, 16), **options) as llm:
        trial.record(layers=layers, seconds_to_start=round(time.perf_counter() - began, 1))
        executor = llm._engine.executor
        read = sum(executor.sizes.of(op.weight) for op in executor.program.ops if isinstance(op, Linear))
        with fully_tuned(trial, llm):
            rate = 2 * reply / _seconds(trial, lambda: run([prompts[0][:1]], 2 * reply, temperature=0), 2)
            trial.figure(f"one stream in {label}, tokens/s", rate)
            aim(f"one stream in {label}, share of the bandwidth", rate * read / bandwidth, _BANDWIDTH_TARGETS[form])
            whole = _seconds(trial, lambda: run(prompts, reply, **_SAMPLING), 1)
            trial.figure(f"batch of {batch} in {label}, output tokens/s", batch * reply / whole)
            # The profiler slows the host, so it gives the GPU's time alone, and comes after all other timing.
            trace = traced(trial, lambda: run(prompts, reply, **_SAMPLING))
            assert trace, "torch's profiler saw no kernel, so the GPU's busy time is not known."
            busy = f"batch of {batch} in {label}, share of the time that the GPU is busy"
            aim(busy, busy_seconds(trace) / whole, _BUSY_TARGET)
            record_kernels(trial, f"a batch of {batch}", trace)
            record_kernels(trial, "one stream", traced(trial, lambda: run([prompts[0][:1]], reply, temperature=0)))
        if not trial.rehearsal:
            share = torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1]
            trial.figure(f"share of the GPU's memory at the peak in {label}", share)
            assert share <= 0.9, f"It took {share:.3f} of the GPU's memory, more than gpu_memory_utilization."
