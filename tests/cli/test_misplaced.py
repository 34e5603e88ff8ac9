"""A link, a file or an adapter in the wrong place is refused without the network, with the command that works."""

import json
import re
import socket

import pytest

from abreast.checkpoint.mistaken_names import recognise

from support.processes import in_process, refusal

HUB = "https://huggingface.co"


@pytest.fixture(autouse=True)
def place(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went to the network"))
    (tmp_path / "model").symlink_to(tiny)
    (tmp_path / "flags.yaml").touch()
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_model.safetensors").touch()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "gone")}
    (tmp_path / "lora/adapter_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("line", "works"),
    [
        (f"chat {HUB}/me/big", "chat me/big"),
        (f"chat {HUB}/gpt2/tree/main", "chat gpt2"),
        (f"serve {HUB}/me/big/tree/v2?library=x", "serve me/big --revision v2"),
        (f"serve model {HUB}/me/big/blob/main/config.json", "serve me/big"),
        ("chat huggingface.co/me/big/tree/main", "chat me/big"),
        ("chat hf://me/big", "chat me/big"),
        ("doctor https://hf-mirror.com/me/big/", "doctor me/big"),
        (f"pull {HUB}/me/big/resolve/main/Q8/b-Q8_0.gguf?download=true", "pull me/big:Q8/b-Q8_0.gguf"),
        (f"eval --datasets a --models {HUB}/me/big", "eval --models me/big ..."),
        ("eval --datasets a --models localhost:8000", "eval --models http://localhost:8000 ..."),
        ("generate -p a https://example.com/b.gguf?token=hunter2", "generate ./b.gguf ..."),
        ("chat https://ollama.com/library/qwen3:4b", "chat qwen3:4b"),
        ("chat http://me:hunter2@localhost:8000/v1", "chat --url http://localhost:8000/v1"),
        ("serve 127.0.0.1:8000", "chat --url http://127.0.0.1:8000"),
        ("bench latency http://localhost:8000", "bench serve --base-url http://localhost:8000"),
        ("chat file:///models/a", "chat /models/a"),
        ("chat model/config.json", "chat {}/model"),
        ("chat --model model/model-00001-of-00002.safetensors", "chat {}/model"),
        ("chat model --tokenizer model/tokenizer.json", "chat model --tokenizer {}/model"),
        ("serve flags.yaml", "serve --config flags.yaml"),
        ("chat lora", "chat MODEL --lora-path lora"),
        ("serve model sql=lora", "serve MODEL --lora-modules sql=lora"),
        ("chat lora --lora-path model", "chat model --lora-path lora"),
        ("chat --lora-path model", "chat model"),
        ("chat model --lora-path qwen3:4b", "chat qwen3:4b"),
        ("chat model --lora-path sql=lora", "chat model --lora-path lora"),
        ("chat model --lora-path lora/adapter_model.safetensors", "chat model --lora-path {}/lora"),
        (f"serve model --lora-modules a={HUB}/me/lora", "serve model --lora-modules a=me/lora"),
        ("eval --datasets a --models lora --peft-path model", "eval --models model --peft-path lora ..."),
    ],
)
def test_the_error_has_the_command_that_works(capsys, tmp_path, line, works):
    message = refusal(in_process(capsys, *line.split()))
    assert re.findall("`abreast (.*?)`", message) == [works.format(tmp_path)] and "hunter2" not in message


@pytest.mark.parametrize(
    ("name", "said"),
    [(f"{HUB}/datasets/me/a", "not a model's"), ("s3://a/b", "Download the model"), ("http://[", "is a URL")],
)
def test_a_link_that_no_command_takes(capsys, name, said):
    assert said in refusal(in_process(capsys, "chat", name))


def test_names_that_work_are_left_alone(tmp_path):
    (manifest := tmp_path / "manifests/modelscope.cn/me/big/latest").parent.mkdir(parents=True)
    manifest.touch()
    names = "me/big", "hf.co/me/big:Q8/b.gguf", "qwen3:4b", "phi:2", "model", "model:Q8_0", "modelscope.cn/me/big"
    assert [name for name in names if recognise(name)] == []
