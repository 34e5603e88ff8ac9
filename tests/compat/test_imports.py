"""vLLM's module paths give our objects, and what is missing names its replacement."""

import importlib
import importlib.util
import subprocess
import sys

import pytest

import abreast
from abreast.compat.imports import MODULES


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_each_path_gives_its_names_and_hides_no_file():
    for path, names in MODULES.items():
        module = importlib.import_module(f"abreast.{path}")
        assert module.__spec__.origin is None
        for name in names.split():
            assert getattr(module, name) is getattr(abreast, name, getattr(module, name))
    assert abreast.lora.request.LoRARequest is abreast.LoRARequest


def test_output_kinds_equal_what_the_parameters_hold():
    from abreast.sampling_params import RequestOutputKind, SamplingParams

    assert [SamplingParams(output_kind=kind).output_kind for kind in RequestOutputKind] == list(RequestOutputKind)


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("import abreast.config", "a config as a dict"),
        ("from abreast import envs", "keywords of LLM"),
        ("from abreast.model_executor.models import ModelRegistry", "no plug-ins"),
        ("from abreast import ModelRegistry", "no plug-ins"),
        ("from abreast.outputs import ClassificationOutput", "no classifiers"),
        ("from abreast.distributed import cleanup_dist_env_and_memory", r"close\(\)"),
        ("from abreast.engine.metrics import StatLogger", "get_metrics"),
        ("from abreast.v1.core.sched import scheduler", "docs/moving.md"),
        ("from abreast.entrypoints.openai.api_server import run_server", "abreast serve"),
    ],
)
def test_a_missing_import_names_the_way(statement, said):
    with pytest.raises(ModuleNotFoundError, match=said):
        exec(statement)


def test_a_missing_attribute_names_the_way_and_is_absent(llm):
    for owner, name, said in ((llm, "sleep", r"close\(\)"), (llm, "classify", "embed"), (abreast, "envs", "keywords")):
        assert not hasattr(owner, name)
        with pytest.raises(AttributeError, match=said):
            getattr(owner, name)
    with pytest.raises(AttributeError, match="AutoConfig"):
        _ = llm.model_config.hf_config
    assert not hasattr(abreast, "nonsense") and importlib.util.find_spec("abreast.nonsense") is None


def test_importing_the_package_loads_nothing_more():
    done = run("-c", "import abreast, sys; print(*sorted(it for it in sys.modules if it.startswith('abreast')))")
    assert done.stdout.split() == ["abreast", "abreast.compat", "abreast.compat.imports"]


@pytest.mark.parametrize(
    ("module", "flags", "said"),
    [
        ("api_server", "--grpc", "--grpc is not supported"),
        pytest.param("run_batch", "", "--input-file", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_the_entry_points_run_our_commands(module, flags, said):
    done = run("-m", f"abreast.entrypoints.openai.{module}", "--model", "m", *flags.split())
    assert done.returncode and said in done.stderr
