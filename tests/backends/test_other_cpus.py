"""The tiles' instructions on CPUs that this machine cannot be."""

import json
import platform
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from abreast.backends.cpu.compiler import target

from support.processes import run

FLOATS, GROUPED, SHORTS, BYTES = "linear.linear.bf16", "fixed.linear.i4", "fixed.linear.q16", "fixed.linear.q4"
TESTS = Path(__file__).parent.parent


def loops(assembly):
    for block in re.split(r"\n(?=\.LBB)", assembly):
        if back := re.search(rf"\s{re.escape(block.partition(':')[0])}\b", block):
            yield block[: back.end()]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba must be able to lower the x86 intrinsics")
@pytest.mark.parametrize(
    ("cpu", "kernels"),
    [
        ("skylake-avx512", {FLOATS: r"vfmadd\d+ps\s.*zmm", GROUPED: r"vpmaddwd\s.*zmm", SHORTS: r"vpmaddwd\s.*zmm"}),
        ("icelake-server", {GROUPED: r"vpdpwssd\s.*zmm", SHORTS: r"vpdpwssd\s.*zmm", BYTES: r"vpdpbusd\s.*zmm"}),
        ("znver5", {BYTES: r"vpdpbusd\s.*zmm"}),
        ("alderlake", {SHORTS: r"vpdpwssd\s.*ymm", BYTES: r"vpdpbusd\s.*ymm"}),
        ("neoverse-n1", {FLOATS: r"fmla\s.*\.4s", GROUPED: r"smlal2?\s", BYTES: r"sdot\s"}),
    ],
)
def test_the_widest_tile_is_mostly_products_and_keeps_its_sums_in_registers(pytestconfig, cpu, kernels):
    if pytestconfig.getoption("--device") != "cpu":
        pytest.skip("this is no check of a GPU")
    done = run([sys.executable, "-m", "support.other_cpus", cpu, *kernels], cwd=TESTS)
    assert done.returncode == 0, done.stderr
    for name, assembly in json.loads(done.stdout).items():
        loop = max(loops(assembly), key=lambda text: len(re.findall(kernels[name], text)))
        products, spills = len(re.findall(kernels[name], loop)), len(re.findall(r"\[sp|%rsp", loop))
        counts = Counter(re.findall(r"^\s+([a-z]\S*)", loop, re.MULTILINE))  # instructions, and no comments
        assert products >= 32 and products >= counts.total() / 4 and spills <= products / 10, (name, counts)
        assert ("prefetchnta" in assembly) == (cpu == "znver5") and "prefetchnta" not in loop


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba must be able to lower the x86 intrinsics")
def test_amx_takes_bytes_in_steps_of_32_or_more():
    kernels = {BYTES: True, "fixed.linear.q4_k+bytes": True, "fixed.linear.q6_k+bytes": False}
    done = run([sys.executable, "-m", "support.other_cpus", "sapphirerapids", *kernels], cwd=TESTS)
    assert done.returncode == 0, done.stderr
    assert {name: "tdpbssd" in assembly for name, assembly in json.loads(done.stdout).items()} == kernels


@pytest.mark.parametrize("allowed", [True, False])
def test_amx_is_used_only_if_the_system_allows_it(monkeypatch, allowed):
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx512vnni,+amx-tile,+amx-int8")
    monkeypatch.setattr(target, "_may_use_amx", lambda: allowed)
    assert target.Target.host().has("amx-int8") == allowed and target.Target.host().multiplies_bytes


@pytest.mark.parametrize(("listed", "found"), [("fp asimd asimddp ssbs", True), ("fp asimd cpuid", False)])
def test_arms_dot_product_is_found_in_the_systems_own_list(monkeypatch, tmp_path, listed, found):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {listed}\n")
    monkeypatch.setattr(target, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert target.Target.host().has("dotprod") == found
