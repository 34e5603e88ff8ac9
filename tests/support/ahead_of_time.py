"""Compiles every launch of the self-test for a GPU that is not there, and prints each one's shared memory and spills.

    python -m support.ahead_of_time 80 bfloat16 free every_op

The last argument may also be a folder with a config.json, or a head size, for attention and dense matmul alone,
or "int8" and a head size, for an int8 KV cache.
It needs a process without TRITON_INTERPRET. Weights are meta tensors, so real shapes cost nothing.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from abreast.backends.base import Limits, Shard
from abreast.backends.cuda import executor, hardware, kernels
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.self_test import distinct, sampler_case, signature
from abreast.backends.torch import executor as plain
from abreast.backends.torch.table import MATMUL, SAMPLING
from abreast.backends.torch.weights import TorchWeights
from abreast.backends.worst_step import made_up_step
from abreast.options.config import EngineConfig
from abreast.program import rope
from abreast.program.adapters import AdapterRoom, with_adapters
from abreast.program.builder import Builder
from abreast.program.kv_dtype import with_kv_cache_dtype
from abreast.program.ops.recurrent import Conv, GatedDelta, SelectiveScan, Wkv
from abreast.runner.model import open_model
from abreast.weights.source import Block, Grouping, WeightSource
from abreast.weights.view import Weight

FORMS = {"i4": Grouping(128), "i8": Grouping(64, wide=True), "f8": Grouping(128, wide=True)}
FORMS |= {"f4": Grouping(32), "iq4_xs": Grouping(256)}


class Forms(WeightSource):
    """A weight's name begins with its type."""

    def dtype(self, weight):
        form = weight.name.partition(".")[0]
        return form if form in FORMS and weight.is_matrix else "bf16"

    def grouping(self, weight):
        return FORMS[self.dtype(weight)]

    def identity(self, weight):
        return weight.name

    def blocks(self, weight):
        return []


def recurrent_ops(b, x):
    """With heads as in Qwen3.5 and in Nemotron."""
    wide, narrow = ([Weight.whole(f"{width}.{index}", width) for index in range(5)] for width in (4096, 32))
    x = b.emit(Conv, 4096, b.emit(Conv, 4096, x, b.new_layer()), b.new_layer(), tuple(wide[:4]), wide[4], "silu")
    q, k, a, beta = (b.linear(x, name, width) for name, width in (("C", 2048), ("B", 2048), ("a", 32), ("b", 32)))
    x = b.emit(GatedDelta, 4096, q, k, x, a, b.new_layer(), *narrow[:2], 128, 2, 0, beta)
    x = b.emit(SelectiveScan, 4096, q, k, x, a, b.new_layer(), *narrow[:2], 256, 4, 0, narrow[2], 0.0, math.inf)
    return b.emit(Wkv, 4096, b.linear(x, "key", 4096), x, b.new_layer(), *wide[:2])


def hand_made(dim, every_op):
    """At the widths of a 7B model."""
    b, rotation = Builder(), rope.linear(dim // 2, 1e4)
    h = b.embed("table", 32000, 4096)
    x = b.rms_norm(b.add(h, h), "norm", 1e-5)
    q, k, v = (b.linear(x, name, width, bias=True) for name, width in (("q", 4096), ("k", 1024), ("v", 1024)))
    sinks = Weight.whole("sinks", 4096 // dim)
    x = b.attention(b.rope(q, rotation, dim), b.rope(k, rotation, dim), v, dim, window=4096, cap=50.0, sinks=sinks)
    if every_op:
        x = b.attention(x, b.columns(x, 0, 1024), b.columns(x, 1024, 2048), dim)  # as in Llama, with no options
        x = b.elementwise("silu(x) * gelu_tanh(y)", x=b.linear(x, "i4", 14336), y=b.linear(x, "i8", 14336))
        x = b.linear(b.layer_norm(b.linear(x, "iq4_xs", 4096), "centred", 1e-5), "f8", 4096)
        x = b.elementwise("cap * tanh(gelu(x)) + minimum(relu(x), cap) / maximum(sigmoid(x), 1)", x=x, cap=30.0)
        x = b.rms_norm(b.layer_norm(x, "by head", 1e-5, dim, bias=False), None, 1e-5, dim)
        x = b.rope(x, rope.Rotation(rotation.frequencies, paired=True), dim)
        operands = {"x": x, "gate": b.columns(x, 0, 1), "mix": b.vector("mix", 4096), "one": b.vector("scalar", 1)}
        x = b.elementwise("softplus(gate) * clamp(x, -1, mix) + exp(-one) * relu2(x)", **operands)
        grouped = {"scoring": "sigmoid", "bias": Weight.whole("merits", 8), "groups": 4, "kept_groups": 2}
        for form, settings in (("i4", {}), ("f4", grouped)):
            routing = b.route(b.linear(x, "router", 8), 2, normalise=True, **settings)
            matrices = [Weight.whole(f"{form}.{index}", 4096, 4096) for index in range(8)]
            biases = tuple(Weight.whole(f"bias {index}", 4096) for index in range(8) if form == "f4")
            rows = b.dispatch(x, routing)
            layers = [b.experts(rows, routing, matrices, biases=biases) for _ in range(2 if form == "i4" else 1)]
            x = b.mix(b.add(*layers) if form == "i4" else layers[0], routing)
        x = recurrent_ops(b, x)
    b.linear(b.select(x), "head", 152064)
    room = AdapterRoom(2, 40, ["k.weight"], False) if every_op else None
    return Shard(with_adapters(b.program(4096), room), Forms(), 151665)


class LargeBiases(Forms):
    def blocks(self, weight):
        return [Block(0, 0, np.full((len(weight.rows), 1), 400, np.float32))]


def with_int8_cache(dim):
    """One layer's keys have a bias."""
    b, rotation = Builder(), rope.linear(dim, 1e4)
    x = b.embed("table", 32000, 4096)
    for bias in (False, True):
        k, v = (b.linear(x, name, 1024, bias=bias) for name in "kv")
        x = b.attention(b.rope(x, rotation, dim), b.rope(k, rotation, dim), v, dim)
    b.select(x)
    return Shard(with_kv_cache_dtype(b.program(4096), LargeBiases(), "int8"), Forms(), 1)


def spilled(cubin):
    """The bytes of each thread's stack, which holds what ptxas spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        said = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", said)[1])


def compile_only(gpu):
    """From here on, launches compile and do not run. Returns where their names, shared memory and spills are noted."""
    nvidia = gpu.isdigit()
    target = GPUTarget("cuda", int(gpu), 32) if nvidia else GPUTarget("hip", gpu, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    launch, launches = triton.JITFunction.run, {}

    def run(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin" if nvidia else "hsaco"]
        assert "pointer_range" not in compiled.asm["ttir"], "a tensor over 2 GiB would take another kernel"
        if compiled.hash not in launches:
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{compiled.name}"
            launches[compiled.hash] = name, compiled.metadata.shared, spilled(compiled.asm["cubin"]) if nvidia else 0

    triton.JITFunction.run, plain.open_device = run, torch.device
    executor.tiling_for = lambda _, *given: hardware.tiling_of_gpu(int(gpu) // 10 if nvidia else None, 132, *given)
    TorchWeights._fill, torch.Tensor.cpu = lambda *_: None, lambda tensor: torch.zeros(1)
    return launches


@torch.inference_mode()
def main(gpu, dtype, order, what):
    launches = compile_only(gpu)
    config = EngineConfig(what, dtype=dtype, deterministic=order == "fixed", load_format="dummy")
    if what.startswith("int8 "):
        shard = with_int8_cache(int(what.split()[1]))
    elif what == "every_op" or what.isdigit():
        shard = hand_made(int(what) if what.isdigit() else 128, what == "every_op")
    else:
        model = open_model(config)
        shard = Shard(model.program, model.source, model.sampleable)
    real = executor.GpuExecutor(shard, config, "meta", executor.ALL_KERNELS)
    test = SelfTest(real, config, real._tiling)
    for stage in distinct(real.table.fuse(shard.program.ops), shard.source):
        name = (kernel := real.table.match(stage)) and kernel.name
        if name and (name != MATMUL or config.deterministic) and (name in (MATMUL, "attention") or not what.isdigit()):
            list(test.results(test.executor(test.case(stage), {name, "experts"}), stage))
        if name == "quantized matmul" and what == "every_op":  # only tuning chooses this kernel
            widening = test.executor(test.case(stage), {name})
            widening.table.tuned[signature(stage, widening.source)] = kernels.matmul.widened_linears
            list(test.results(widening, stage))
    if what == "every_op":
        sampler = test.executor(sampler_case(shard.source, 152064, shard.sampleable), {SAMPLING})
        sampler.load(limits := Limits(4, 4, 4, (2,)))
        sampler.run_body(step := made_up_step([4], limits))
        sampler.run_head(step, slice(0, 4))
        sampler.pick(step, slice(0, 4), None)
        kernels.feed.run(sampler._buffer.words, sampler._results.words, 1, sampler._buffer.feed_offsets, 16384)
    print(json.dumps(list(launches.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
