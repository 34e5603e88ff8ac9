"""Which words of the command line are keys, and which are models."""

import os
from unittest import mock

import pytest

from abreast.server.settings import ServerConfig

from support.processes import in_process, refusal

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE64 = "SECRETq7Zp0Lm/x9Rt2VbN4c"


@pytest.fixture
def start(monkeypatch, capsys, tmp_path):
    """Runs the command up to where it would open the models."""
    for name in ("ABREAST_API_KEY", "ABREAST_API_KEYS", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    for folder in ("mine", "models--distilgpt2/snapshots", "manifests/registry.ollama.ai/library/llava/7b"):
        (tmp_path / folder).mkdir(parents=True)

    def run(line):
        served = []
        monkeypatch.setattr("abreast.server.run.serve", served.extend)
        with mock.patch.dict(os.environ):  # --environ sets variables
            done = in_process(capsys, "serve", *line.split())
        done.models, done.keys = [it.options.model for it in served], served and served[0].config.api_key
        assert "SECRET" not in done.stdout + done.stderr + repr(served)
        return done

    return run


@pytest.mark.parametrize(
    ("line", "models", "keys"),
    [
        ("--api-key SECRET1", [DEFAULT], 1),
        ("--api-key SECRET1 qwen3", ["qwen3"], 1),
        ("--api-key SECRET1 llava:7b", ["llava:7b"], 1),
        ("--api-key SECRET1 gpt2-medium", ["gpt2-medium"], 1),
        ("qwen3 --api-key SECRET1 user:SECRET2", ["qwen3"], 2),
        ("--api-key SECRET1 owner/name --port 1", ["owner/name"], 1),
        ("--api-key SECRET1 owner/name:Q4_K_M", ["owner/name:Q4_K_M"], 1),
        ("--api-key SECRET1 mine distilgpt2 owner/name", ["mine", "distilgpt2", "owner/name"], 1),
        ("--api-key=SECRET1 owner/name", ["owner/name"], 1),
        ("--api-key SECRET1 -- unheard-of", ["unheard-of"], 1),
        ("qwen3 --api-key SECRET1 SECRET2", ["qwen3"], 2),
        ("qwen3 gemma3 --api_key SECRET1 SECRET2 --api-key SECRET3 SECRET1", ["qwen3", "gemma3"], 3),
        ("--api-key SECRET1 --api-key SECRET2 owner/name", ["owner/name"], 2),
        ("--api-key SECRET1 SECRET2 qwen3", ["qwen3"], 2),
        ("--api-key SECRET1 SECRET2 --model qwen3", ["qwen3"], 2),
        (f"qwen3 --api-key SECRET/1 {BASE64} SECRET/a+b= sk-SECRET/3", ["qwen3"], 4),
    ],
)
def test_keys_and_models_are_told_apart(start, line, models, keys):
    done = start(line)
    assert done.models == models and len(done.keys) == keys and all("SECRET" in key for key in done.keys)
    assert (f"{keys} API keys are accepted" in done.stderr) == (keys > 1)


@pytest.mark.parametrize(
    "line",
    [
        "--api-key SECRET1 SECRET2",
        "--api-key=SECRET1 SECRET2",
        f"--api-key SECRET1 {BASE64}",
        "--api-key SECRET1 SECRET2 SECRET/3",
        "--api-key SECRET1 qwen3 SECRET2",
        "qwen3 --api-key SECRET1 gemma3",
        "qwen3 --api-key SECRET1 gemma3:4b",
        "qwen3 --api-key SECRET1 llava",
        "qwen3 --api-key SECRET1 SECRET/2",
    ],
)
def test_an_unclear_word_is_refused_and_not_shown(start, line):
    assert "abreast serve MODEL --api-key KEY1 KEY2" in refusal(start(line))


def test_a_model_in_place_of_the_key_gets_a_warning(start):
    assert "WARNING the value of --api-key looks like a model" in start("--api-key qwen3").stderr
    assert "NAME=VALUE" in refusal(start("--environ ABREAST_API_KEY=a;SECRET"))


def test_the_variables_add_up_and_a_flag_replaces_them(start, monkeypatch):
    monkeypatch.setenv("ABREAST_API_KEY", "SECRET1\r\nSECRET2\n")
    monkeypatch.setenv("VLLM_API_KEY", "SECRET,3")
    monkeypatch.setenv("ABREAST_API_KEYS", "SECRET4, SECRET5\nSECRET6,")
    for line in ("", "--api-key="):
        done = start(line)
        assert done.keys == ["SECRET1", "SECRET2", "SECRET,3", "SECRET4", "SECRET5", "SECRET6"]
        assert "counts as one key" in done.stderr
    done = start("--api-key SECRET7")
    assert done.keys == ["SECRET7"] and "in the environment are not accepted" in done.stderr
    assert ServerConfig(api_key="whole").api_key == ["whole"]


def test_a_refused_config_is_not_shown(start):
    assert "kv_transfer_config is not supported" in refusal(start('qwen3 --kv-transfer-config {"password":"SECRET"}'))
