"""A machine that has a GPU and no torch for it is told what to install."""

import sys
from types import SimpleNamespace

import pytest

from abreast import LLM, AbreastError
from abreast.system import gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def equip(driver=None, amd=False, on_bus=False, cuda=None, hip=None):
        if driver:
            (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA L4, {driver}'\n")
            tool.chmod(0o755)
        if amd:
            (tmp_path / "kfd").touch()
        if on_bus:
            (tmp_path / "0000:01").mkdir()
            (tmp_path / "0000:01/vendor").write_text("0x10de\n")
            (tmp_path / "0000:01/class").write_text("0x030200\n")
        build, none = SimpleNamespace(cuda=cuda, hip=hip), SimpleNamespace(is_available=bool)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__="2.9.0", version=build, cuda=none))

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_PCI", tmp_path)
    monkeypatch.setattr(gpus, "_AMD_FILE", str(tmp_path / "kfd"))
    monkeypatch.setattr(gpus.glob, "glob", lambda pattern: [])
    return equip


@pytest.mark.parametrize(
    ("equipment", "problem", "fix"),
    [
        ({"driver": "580.65"}, "NVIDIA L4 (driver 580.65), but torch 2.9.0 is a CPU build", "pip install"),
        ({"driver": "535.1", "cuda": "13.0"}, "too old a driver for the CUDA 13.0", "Install torch for CUDA 12"),
        ({"amd": True, "cuda": "12.8"}, "an AMD GPU, but torch 2.9.0 is built for NVIDIA's", "torch for ROCm"),
        ({"on_bus": True, "cuda": "12.8"}, "its driver cannot be reached", "--gpus all"),
    ],
)
def test_each_cause_has_its_fix(machine, equipment, problem, fix):
    machine(**equipment)
    said = gpus.unused_gpu()
    assert problem in said[0] and fix in said[1]


def test_nothing_is_said_without_a_gpu_or_with_all_hidden(machine, monkeypatch):
    machine()
    assert gpus.unused_gpu() is None
    machine(driver="580.65")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.unused_gpu() is None


def test_without_torch_auto_says_so_and_cuda_is_refused(machine, tiny, monkeypatch, capsys):
    machine(driver="580.65")
    monkeypatch.setitem(sys.modules, "torch", None)
    LLM(tiny, device="cpu").close()
    assert "GPU" not in capsys.readouterr().err
    LLM(tiny).close()
    first = capsys.readouterr().err.splitlines()[0]
    assert "the GPU is not used" in first and "torch is not installed. Install a build of torch for CUDA" in first
    monkeypatch.setitem(sys.modules, "abreast.backends.cuda.executor", None)
    with pytest.raises(AbreastError, match=r"needs PyTorch.*Install a build of torch for CUDA"):
        LLM(tiny, device="cuda")
