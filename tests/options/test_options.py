"""Options are honoured, accepted with a notice, or refused: never ignored."""

from pathlib import Path

import numpy as np
import pytest
import torch

from abreast import LLM, AbreastError, SamplingParams
from abreast.cli.reference import page
from abreast.core.sizes import parse_size
from abreast.options.config import EngineConfig

from support.gguf_files import random_model, write


def config(**options):
    return EngineConfig.from_options({"model": "m", **options})


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), ("2g", 2 << 30), ("2GB", 2 * 10**9), (" 1.5 MiB", 3 << 19), ("4096", 4096)]
)
def test_sizes(text, size):
    assert parse_size(text) == config(max_memory=text).max_memory == size


def test_values_come_in_the_forms_that_programs_use():
    made = config(dtype=torch.half, max_model_len=np.int64(9), max_memory=2e9, seed=None, max_num_seqs=None)
    assert (made.dtype, made.max_model_len, made.max_memory, made.max_num_seqs) == ("float16", 9, 2 * 10**9, 256)
    assert "secret" not in repr(config(hf_token="secret"))
    with pytest.raises(AbreastError, match=r"True or False, not \*\*\*\.$"):
        config(hf_token=b"secret")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_model_len", 0),
        ("max_model_len", 1.5),
        ("max_num_seqs", True),
        ("max_memory", "lots"),
        ("max_memory", -1),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", float("nan")),
        ("num_threads", 0),
        ("dtype", "int8"),
        ("load_format", "npcache"),
        ("enable_prefix_caching", "no"),
        ("hf_overrides", print),
        ("kv_cache_dtype", "int4"),
        ("quantization", "bitsandbytes"),
        ("task", "reward"),
        ("convert", "reward"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        config(**{name: value})


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'max_model_len'"):
        config(max_model_length=5)
    with pytest.raises(TypeError, match="Did you mean 'temperature'"):
        SamplingParams(temprature=1)


def test_an_option_without_effect_gets_one_line(tiny, capsys):
    LLM(tiny, device="cpu", enforce_eager=True, dtype="half", swap_space=4, kv_cache_dtype="auto", enable_lora=False)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines if "no effect" in line] == ["swap_space", "enforce_eager", "dtype"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("temperature", -1),
        ("temperature", float("inf")),
        ("temperature", "0.5"),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("stop", ["a", ""]),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", {"a": 1}),
        ("allowed_token_ids", []),
        ("logprobs", -2),
        ("best_of", 3),
        ("use_beam_search", True),
        ("logits_processors", [print]),
        ("structured_outputs", object()),
    ],
)
def test_a_bad_sampling_parameter_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


def test_sampling_parameters_are_normalised_as_in_vllm():
    assert SamplingParams(temperature=1e-6, top_p=0.5, top_k=3, min_p=0.1) == SamplingParams(temperature=0)
    assert SamplingParams(temperature=0.001).temperature == 0.01
    params = SamplingParams(n=2, best_of=2, seed=-1, stop="x", max_tokens=None, logit_bias={"5": 1}, length_penalty=1.0)
    assert (params.seed, params.stop, params.max_tokens, params.logit_bias) == (None, ["x"], None, {5: 1.0})
    assert params.clone() == params


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs/options.md").read_text() == page(), "run `make docs`"


def test_safetensors_is_not_taken_to_mean_gguf(tmp_path):
    file = write(tmp_path / "tiny.gguf", *random_model("llama", tmp_path))
    with pytest.raises(ValueError, match=r"tiny\.gguf is in the GGUF format\. Leave out load_format"):
        LLM(file, load_format="safetensors")


def test_pipeline_layers_set_the_stages_only_if_those_are_not_given():
    assert config(pipeline_layers="1,2").pipeline_parallel_size == 2
    with pytest.raises(ValueError, match="pipeline_parallel_size is 1"):
        config(pipeline_layers="1,2", pipeline_parallel_size=1)
