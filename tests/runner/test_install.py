"""It starts whatever is missing, damaged or read-only on the machine, or says what to install."""

import ctypes
import functools
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from abreast import LLM, AbreastError, SamplingParams
from abreast.backends import made_up_weights
from abreast.backends.base import Shard
from abreast.backends.cpu.compiler import load
from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.backends.cpu.runtime import pool
from abreast.backends.cpu.self_test import tested_executor as run_self_test
from abreast.backends.cpu.weights.fixed_point import forms
from abreast.options.config import EngineConfig
from abreast.runner import select
from abreast.runner.model import open_model

from support.checkpoints import write_checkpoint
from support.processes import COMMAND, abreast, python, refusal

ASK = ["--prompt", "hello", "--temperature", "0", "--max-tokens", "8", "--device", "cpu"]


@pytest.fixture(scope="module")
def answer(tiny):
    done = abreast("generate", tiny, *ASK)
    assert done.returncode == 0 and done.stdout.strip()
    return done.stdout


def without(tmp_path, *packages):
    for package in packages:
        (tmp_path / f"{package}.py").write_text("raise ImportError('undefined symbol: _Z3foo')")
    return {"PYTHONPATH": tmp_path, "ABREAST_CACHE_DIR": tmp_path / "kernels"}


@pytest.mark.slow
def test_no_compiler_no_torch_and_no_writable_cache(tiny, tmp_path, answer):
    (tmp_path / "file").touch()
    env = without(tmp_path, "torch", "transformers", "safetensors") | {"PATH": "", "NUMBA_DISABLE_JIT": 1}
    done = abreast("generate", tiny, *ASK, env=env | {"ABREAST_CACHE_DIR": tmp_path / "file/cache"})
    assert done.stdout == answer and "compiling kernels" in done.stderr and "ABREAST_CACHE_DIR" in done.stderr
    assert "pip install torch" in refusal(abreast("generate", tiny, *ASK, "--backend", "torch", env=env))


@pytest.mark.slow
@pytest.mark.parametrize("package", ["numba", "llvmlite"])
def test_a_broken_numba_falls_back_to_torch_or_says_how_to_mend_it(tiny, tmp_path, answer, package):
    done = abreast("generate", tiny, *ASK, env=without(tmp_path, package))
    assert done.stdout == answer and "undefined symbol" in done.stderr and "force-reinstall" in done.stderr
    assert "force-reinstall" in refusal(abreast("generate", tiny, *ASK, env=without(tmp_path, "torch")))


@pytest.mark.slow
def test_two_first_starts_at_once_and_then_a_damaged_cache(tiny, tmp_path, answer):
    env = {"ABREAST_CACHE_DIR": str(tmp_path)}
    pair = [
        subprocess.Popen([*COMMAND, "generate", tiny, *ASK], env=os.environ | env, stdout=-1, stderr=-1) for _ in "ab"
    ]
    results = [process.communicate() for process in pair]
    assert [out.decode() for out, _ in results] == [answer] * 2
    assert sum(b"compiling" in err for _, err in results) == 1
    assert len({total for _, err in results for total in re.findall(rb"\(once\): \d+/(\d+)", err)}) == 1, "one round"
    add, norm, rope = (next(tmp_path.glob(f"kernels/*/rows.{name}.*")) for name in ("elementwise", "norm", "rope"))
    rope.write_bytes(add.read_bytes())
    add.write_bytes(add.read_bytes()[:-9])
    norm.write_bytes(b"")
    done = abreast("generate", tiny, *ASK, env=env)
    assert done.stdout == answer and "3/3" in done.stderr


@pytest.mark.slow
def test_a_cpu_without_avx_f16c_or_fma(tiny, answer):
    done = abreast("generate", tiny, *ASK, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""})
    assert done.stdout == answer and ("portable code" in done.stderr or Target.host().arm)


DOES_NOTHING = ctypes.CFUNCTYPE(None)(lambda: None)
IDLE = ctypes.cast(DOES_NOTHING, ctypes.c_void_p).value


@pytest.mark.parametrize(("family", "quantization"), [("mixtral", None), ("gemma2", "int4"), ("gpt2", None)])
def test_the_self_test_notices_any_kernel_of_the_model_that_is_broken(tmp_path, monkeypatch, family, quantization):
    model = open_model(EngineConfig(str(write_checkpoint(tmp_path, family)), quantization=quantization))
    target = Target.host()
    start = functools.partial(run_self_test, Shard(model.program, model.source, 260), forms(target), 1, target)
    names = start().kernels - set(pool.KERNELS)
    assert len(names) >= 10
    for name in names:
        with monkeypatch.context() as patch, pytest.raises(AbreastError, match="disagrees"):
            patch.setitem(load._loaded[target], name, IDLE)
            start()


@pytest.mark.slow
def test_the_self_test_passes_whatever_the_weights_are_called(tmp_path, monkeypatch):
    """The made-up weights depend on a tensor's name."""
    folder = write_checkpoint(tmp_path, hidden_size=240, tie_word_embeddings=True)
    model, target = open_model(EngineConfig(str(folder), quantization="int8")), Target.host()
    for salt in range(1, 30):
        monkeypatch.setattr(
            made_up_weights, "zlib", SimpleNamespace(crc32=lambda name, salt=salt: zlib.crc32(name, salt))
        )
        run_self_test(Shard(model.program, model.source, 260), forms(target), 1, target)


@pytest.mark.slow
def test_a_kernel_that_gives_wrong_numbers_is_found_at_start(tiny, llm, monkeypatch, capsys):
    greedy = SamplingParams(temperature=0)
    monkeypatch.setitem(load._loaded[Target.host()], "rows.norm", IDLE)
    with LLM(tiny, device="cpu") as fallen:
        assert fallen._engine.executor._target == PORTABLE and "disagree" in capsys.readouterr().err
        assert fallen.generate("a", greedy)[0].outputs == llm.generate("a", greedy)[0].outputs


def test_help_and_a_warm_start_load_no_heavy_library(tiny, answer):
    script = """
        import sys
        from abreast.cli.main import main
        try:
            main(sys.argv[1:])
        except SystemExit:
            pass
        print(sorted({"numba", "numpy", "torch", "transformers"} & sys.modules.keys()))
    """
    assert python(script, "bench", "throughput", "--help").stdout.endswith("[]\n")
    assert python(script, "generate", tiny, *ASK).stdout == answer + "['numpy']\n"


@pytest.mark.slow
def test_a_stale_package_in_the_current_folder_is_not_compiled_from(tiny, tmp_path, answer):
    (tmp_path / "abreast").mkdir()
    (tmp_path / "abreast/__init__.py").write_text("raise SystemExit('stale')")
    command = [Path(sys.executable).with_name("abreast"), "generate", tiny, *ASK]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"ABREAST_CACHE_DIR": "k"}, capture_output=True)
    assert done.stdout.decode() == answer and b"cpu (" in done.stderr


def test_auto_takes_torch_when_it_sees_a_gpu(tiny, monkeypatch):
    def chosen(config, model, device):
        raise AbreastError(f"torch on {device}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(select, "_torch_executor", chosen)
    with pytest.raises(AbreastError, match="torch on cuda"):
        LLM(tiny)
    LLM(tiny, backend="cpu").close()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "cuda:99"}, "is not there"),
        ({"device": "gpu"}, "cuda:0"),
        ({"device": "cuda", "backend": "cpu"}, "one of"),
    ],
)
def test_a_device_that_cannot_work_is_refused(tiny, options, named):
    with pytest.raises(AbreastError, match=named):
        LLM(tiny, **options)
