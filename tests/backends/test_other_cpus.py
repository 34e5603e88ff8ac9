"""The tiles' instructions on CPUs that this machine cannot be."""

import json
import platform
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from support.processes import run


def loops(assembly):
    for block in re.split(r"\n(?=\.LBB)", assembly):
        if back := re.search(rf"\s{re.escape(block.partition(':')[0])}\b", block):
            yield block[: back.end()]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba must be able to lower the x86 intrinsics")
@pytest.mark.parametrize(
    ("cpu", "real", "whole"),
    [
        ("skylake-avx512", r"vfmadd\d+ps\s.*zmm", r"vpmaddwd\s.*zmm"),
        ("znver4", r"vfmadd\d+ps\s.*zmm", r"vpdpwssd\s.*zmm"),
        ("neoverse-n1", r"fmla\s.*\.4s", r"smlal2?\s"),
    ],
)
def test_the_widest_tile_is_mostly_products_and_keeps_its_sums_in_registers(pytestconfig, cpu, real, whole):
    if pytestconfig.getoption("--device") != "cpu":
        pytest.skip("this is no check of a card")
    kernels = {"linear.linear.bf16": real, "quantized.linear.i4": whole}
    done = run([sys.executable, "-m", "support.other_cpus", cpu, *kernels], cwd=Path(__file__).parent.parent)
    assert done.returncode == 0, done.stderr
    for name, assembly in json.loads(done.stdout).items():
        loop = max(loops(assembly), key=lambda text: len(re.findall(kernels[name], text)))
        products, spills = len(re.findall(kernels[name], loop)), len(re.findall(r"\[sp|%rsp", loop))
        counts = Counter(line.split()[0] for line in loop.splitlines()[1:] if line.strip())
        assert products >= 32 and products >= counts.total() / 4 and spills <= products / 10, counts
