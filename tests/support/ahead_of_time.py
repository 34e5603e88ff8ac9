"""Compiles every launch of the start-up probe for a GPU that is not there, and prints each one's shared memory.

    python -m support.ahead_of_time 80 bfloat16 128 free

It needs a process without TRITON_INTERPRET. Weights are meta tensors, so real shapes cost nothing.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from abreast.backends.base import Limits
from abreast.backends.cuda import fusion, trial, tuned
from abreast.backends.cuda.abi import Tiling
from abreast.backends.cuda.feed import Feed
from abreast.backends.cuda.probe import Probe
from abreast.backends.cuda.results import Results
from abreast.backends.worst_step import made_up_step
from abreast.program import rope
from abreast.program.builder import Builder
from abreast.weights.source import Grouping, WeightSource

META = torch.device("meta")
FORMS = {"i4": Grouping(128), "i8": Grouping(64, wide=True), "f8": Grouping(128, wide=True)}


class Forms(WeightSource):
    """A weight's name begins with its type."""

    def dtype(self, weight):
        return weight.name[:2] if weight.name[:2] in FORMS and len(weight.shape) == 2 else "bf16"

    def grouping(self, weight):
        return FORMS[self.dtype(weight)]

    def identity(self, weight):
        return weight.name

    def blocks(self, weight):
        return []


def program(dim):
    """Every op, at the widths of a 7B model."""
    b, turn = Builder(), rope.linear(dim, 1e4)
    h = b.embed("table", 32000, 4096)
    x = b.rms_norm(b.add(h, h), "norm", 1e-5)
    q, k, v = (b.linear(x, name, width, bias=True) for name, width in (("q", 4096), ("k", 1024), ("v", 1024)))
    x = b.attention(b.rope(q, turn), b.rope(k, turn), v, dim, window=4096, cap=50.0)
    x = b.activation("silu", b.linear(x, "i4", 4096), b.linear(x, "i8", 4096))
    x = b.activation("gelu", b.linear(b.layer_norm(x, "centred", 1e-5), "f8", 4096))
    b.linear(b.select(b.experts(x, "i4.mixture", ("g", "u", "d"), 8, 2, 4096, "gelu_tanh", True)), "head", 152064)
    return b.program(4096)


def main(gpu, dtype, dim, fixed):
    target = GPUTarget("cuda", int(gpu), 32) if gpu.isdigit() else GPUTarget("hip", gpu, 64)
    launches = {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin" if gpu.isdigit() else "hsaco"]
        launches[compiled.hash] = f"{kernel.fn.__module__.rpartition('.')[2]}.{compiled.name}", compiled.metadata.shared

    triton.JITFunction.run = compile_only
    trial._tile = lambda place, pool: place
    whole, source, tiling = program(dim), Forms(), Tiling(fixed, 132)
    probe = Probe(whole, source, META, dtype, tiling)
    for stage in fusion.fuse(whole.body, source):
        kernel = fusion.kernel_of(stage, source)
        if kernel and (dim == 128 or kernel in (fusion.ATTENTION, fusion.MATMUL, fusion.EXPERTS)):
            for batch in probe._batches(stage):
                probe._trial(stage).run(batch, tiling)
    if dim == 128 and not fixed:
        fed = Feed(4096, META, 1, tiling).send(made_up_step([1], Limits(1, 1, 1, 1)))
        tuned.pick(torch.empty(1, 152064, dtype=dtype, device=META), 151665, fed, 0, Results(1, META).words)
    print(json.dumps(list(launches.values())))


if __name__ == "__main__":
    main(sys.argv[1], getattr(torch, sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "fixed")
