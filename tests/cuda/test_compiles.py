"""Every kernel compiles for real GPUs, here and now, and fits in their shared memory."""

import json
import re
import sys
from pathlib import Path

import pytest

from abreast.backends.cuda import kernels

from support.processes import run

SHARED = {80: 99 << 10, 90: 227 << 10, "gfx942": 64 << 10}
"""The A100 allows 163 KiB, but the same code runs on sm_86 and sm_89, which allow 99."""


def compiled(capability, dtype, dim, order):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "support.ahead_of_time", capability, dtype, dim, order]
    done = run(command, cwd=Path(__file__).parent.parent)
    assert done.returncode == 0, done.stderr[-3000:]
    launches = json.loads(done.stdout)
    assert all(shared <= SHARED[capability] for _, shared in launches), launches
    return {name for name, _ in launches}


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(80, "float16"), (90, "bfloat16"), pytest.param("gfx942", "bfloat16", marks=pytest.mark.slow)],
)
def test_every_kernel_at_the_shapes_of_a_7b_model(capability, dtype):
    sources = Path(kernels.__file__).parent.glob("*.py")
    launched = {f"{path.stem}.{name}" for path in sources for name in re.findall(r" (_\w+)\[", path.read_text())}
    assert compiled(capability, dtype, 128, "free") == launched


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "bfloat16"), pytest.param(90, "float16", marks=pytest.mark.slow)]
)
def test_the_widest_heads_in_the_fixed_order(capability, dtype):
    assert compiled(capability, dtype, 256, "fixed") == {"attention._attend", "matmul._matmul"}
