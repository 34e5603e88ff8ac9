"""Every kernel compiles for real GPUs, here and now, and fits in their shared memory and their registers."""

import json
import re
import sys
from pathlib import Path

import pytest

from abreast.backends.cuda import kernels

from support.checkpoints import write_config_only
from support.processes import run

pytestmark = pytest.mark.slow

SHARED = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10, "gfx942": 64 << 10}
"""The A100 allows 163 KiB, but the same code runs on sm_86, which allows 99."""
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
ATTENTION = "attention_tasks._divide", "attention._attend"
INT8_CACHE = {"int8_cache._hadamard", "int8_cache._store"}


def compiled(capability, dtype, order, what):
    """For each kernel, the most bytes that it spills."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "support.ahead_of_time", capability, dtype, order, what]
    done = run(command, cwd=Path(__file__).parent.parent)
    assert done.returncode == 0, done.stderr[-3000:]
    launches = json.loads(done.stdout)
    assert all(shared <= SHARED[capability] for _, shared, _ in launches), launches
    return {name: spills for name, _, spills in sorted(launches, key=lambda launch: launch[2])}


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "float16"), (89, "bfloat16"), (90, "bfloat16"), ("gfx942", "bfloat16")]
)
def test_every_kernel_at_the_shapes_of_a_7b_model(capability, dtype):
    """None spills. That is read only from NVIDIA's binaries."""
    sources = Path(kernels.__file__).parent.glob("*.py")
    launched = {f"{path.stem}.{name}" for path in sources for name in re.findall(r" (_\w+)\[", path.read_text())}
    assert compiled(capability, dtype, "free", "every_op") == dict.fromkeys(launched - INT8_CACHE, 0)


def test_an_int8_cache():
    """Only a prompt's attention to keys with a large bias spills: 136 bytes, the least of the tiles that were tried."""
    spills = compiled(89, "bfloat16", "free", "int8 128")
    assert spills.keys() >= INT8_CACHE and spills.pop("attention._attend") <= 256 and not any(spills.values())


@pytest.mark.parametrize(
    ("capability", "dtype", "dim"),
    [(80, "bfloat16", 256), (90, "float16", 256), (89, "bfloat16", 512), (90, "bfloat16", 512), (80, "float32", 512)],
)
def test_the_widest_heads_in_the_fixed_order(capability, dtype, dim):
    assert set(compiled(capability, dtype, "fixed", dim)) == {*ATTENTION, "matmul._matmul"}


@pytest.mark.parametrize(
    ("family", "sizes", "capability", "dtype"),
    [
        ("gemma2", (3584, 14336, 16, 8, 256), 89, "bfloat16"),
        ("gemma3_text", (2560, 10240, 8, 4, 256), 90, "bfloat16"),
        ("gpt_neox", (2560, 10240, 32), 80, "float16"),
    ],
)
def test_families_at_their_published_shapes(tmp_path, family, sizes, capability, dtype):
    settings = {"num_key_value_heads": None, **dict(zip(SIZES, sizes, strict=False))}
    folder = write_config_only(tmp_path, model_type=family, num_hidden_layers=6, **settings)
    wanted = {*ATTENTION, "attention._join", "elementwise._formula", "rows._add_norm", "rows._rope_store"}
    assert set(compiled(capability, dtype, "free", folder)) == wanted


@pytest.mark.parametrize(("capability", "dtype", "order"), [(89, "bfloat16", "free"), (80, "float32", "fixed")])
def test_latent_attention_at_the_shapes_of_deepseek(tmp_path, capability, dtype, order):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
    folder = write_config_only(tmp_path, model_type="deepseek_v2", first_k_dense_replace=2, **heads)
    assert "attention._attend" in compiled(capability, dtype, order, folder)
