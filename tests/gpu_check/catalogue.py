"""The checks, the most telling first. Listing them imports no torch."""

import re
from typing import NamedTuple

from abreast.models import FAMILIES
from abreast.weights.formats import QUANTIZED

from gpu_check.shapes import MODELS
from gpu_check.suites import TESTS, parts

HALVES = "bfloat16", "float16"
_TELLING_TESTS = re.compile("test_pick|test_overlap|test_on_a_real_gpu")
"""No other check covers the sampler's edge cases, the tokens that a GPU feeds forward, or a failed capture."""


class Check(NamedTuple):
    name: str
    function: str
    """With its module. It takes a ``Trial``, and then the arguments."""
    arguments: tuple = ()
    gib: float = 2
    """What it takes of the GPU, about."""
    alone: bool = False
    """It is timed, so nothing else may run meanwhile."""


def _check(kind, function, *arguments, **settings):
    return Check(f"{kind}: {', '.join(arguments)}", f"gpu_check.{function}", arguments, **settings)


def _model(name, form, dtype):
    return _check("model", "models.real_shape", name, form, dtype, gib=MODELS[name].gib)


def _kernel(function, *arguments, gib=3):
    return _check(function.replace("_", " "), f"kernels.{function}", *arguments, gib=gib)


MACHINE = Check("machine", "gpu_check.machine.describe")
REHEARSED = {
    "model: llama-8b, i4, float16",
    "same bits: qwen3-1.7b, dense",
    "attention: heads of 128, float16",
    "large cache: bfloat16",
    "matmul: q4_k, float16",
    "experts: f4, bfloat16",
    "speed: dense",
    "family: llama",
    "checkpoint: gguf",
    "tests: cuda/test_kernels.py from test_a_formula_rounds_once_in_16_bits",
}


def checks():
    common, bf16 = ("dense", "i4", "f8", "f4", "q4_k"), HALVES[0]
    suites = [Check(f"tests: {it} from {some[0]}", "gpu_check.suites.run", (it, *some), gib=6) for it, some in parts()]
    first = [
        _model("llama-8b", "dense", bf16),
        _model("llama-8b", "i4", bf16),
        *(_kernel("attention", "heads of 128", dtype) for dtype in HALVES),
        _check("same bits", "models.same_bits", "qwen3-1.7b", "dense", gib=5),
        _kernel("large_cache", bf16, gib=11),
        *(_kernel("experts", "dense", dtype) for dtype in HALVES),
        *(_kernel("matmul", form, dtype) for form in common for dtype in HALVES),
        _model("qwen3.5-35b-a3b", "dense", bf16),
        _model("gpt-oss-20b", "f4", bf16),
        _model("llama-8b", "i4", "float16"),
        _model("qwen3-1.7b", "dense", "float16"),
        _model("deepseek-v2-lite", "f8", bf16),
        _model("gemma-4-e2b", "q4_k", bf16),
        _check("same bits", "models.same_bits", "qwen3-1.7b", "i4", gib=5),
        _check("same bits", "models.same_bits", "deepseek-v2-lite", "dense", gib=5),
        *(
            _kernel("attention", heads, dtype)
            for heads in ("heads of 64", "heads of 256", "latent")
            for dtype in HALVES
        ),
        *(_kernel("int8_cache", f"heads of {dim}", bf16) for dim in (64, 128, 256)),
        *(_kernel("experts", form, bf16) for form in common[1:]),
        *(_kernel(function, dtype) for function in ("recurrent", "lora") for dtype in HALVES),
        _kernel("large_state", bf16, gib=11),
        *(
            _check("checkpoint", "models.checkpoint", name)
            for name in ("gguf", "mxfp4", "lora", "awq", "gptq-desc-act")
        ),
        *(it for it in suites if _TELLING_TESTS.search(" ".join(it.arguments))),
        *(_check("two GPUs", "models.two_gpus", name) for name in ("tensor_parallel_size", "pipeline_parallel_size")),
    ]
    speeds = [_check("speed", "speed.decoding", form, alone=True, gib=8) for form in ("dense", "i4")]
    rest = [
        *(_kernel("matmul", form, bf16) for form in QUANTIZED),
        *(_check("family", "models.family", name) for name in sorted(FAMILIES)),
        *(_check("checkpoint", "models.checkpoint", it.name) for it in sorted(TESTS.glob("fixtures/quantized/[acg]*"))),
        *suites,
    ]
    return list(dict.fromkeys(first + speeds + rest))
