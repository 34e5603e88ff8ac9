"""Finding a model, against a stand-in for the Hub on loopback."""

import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file

from abreast import LLM, AbreastError
from abreast.checkpoint.hub import HubRepo

from support.checkpoints import shards
from support.hub import COMMIT, serving_hub
from support.processes import abreast, refusal


@pytest.fixture
def hub(folder, tmp_path):
    (folder / "pytorch_model.bin").write_text("not wanted")
    (folder / "modeling.py").write_text("not wanted")
    with serving_hub(folder) as server:

        def generate(model, **env):
            env = {"HF_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path / "hub", "HF_ENDPOINT": server.url, **env}
            return abreast(
                "generate", model, "--prompt", "a", "--max-tokens", 1, env={"HF_TOKEN": "", **env}, cwd=tmp_path
            )

        server.generate = generate
        yield server


def test_only_what_is_needed_downloads_and_then_the_network_is_left_alone(hub):
    first = hub.generate("me/tiny")
    assert first.returncode == 0 and "downloading me/tiny" in first.stderr
    assert not [path for path in hub.seen if path.endswith((".bin", ".py"))]
    hub.seen.clear()
    assert hub.generate("me/tiny").returncode == 0 and hub.seen == []


@pytest.mark.slow
def test_an_adapter_downloads_and_finds_its_base(hub, tiny, tmp_path):
    from support.adapters import write_adapter

    write_adapter(tiny, adapter := tmp_path / "adapter")
    (adapter / "optimizer.pt").write_text("not wanted")
    hub.folder = adapter
    first, local = hub.generate("me/tiny"), hub.generate(adapter)
    assert first.returncode == 0 and " + adapters " in first.stderr and " + adapters " in local.stderr
    assert {path.split("/")[-1] for path in hub.seen if "/resolve/" in path} == {it.name for it in adapter.glob("ad*")}
    hub.seen.clear()
    assert hub.generate("me/tiny").returncode == 0 and hub.seen == []


@pytest.mark.parametrize("with_index", [True, False])
def test_copies_of_the_weights_in_other_layouts_are_not_downloaded(hub, with_index):
    hub.copies = ["original/model.safetensors", "metal/model.bin", "consolidated.safetensors", "params.json"]
    if not with_index:
        (hub.folder / "model.safetensors.index.json").unlink()
    assert hub.generate("me/tiny").returncode == 0


@pytest.mark.parametrize(("name", "named"), [("chatglm", "first generation.*chatglm3"), ("PanguAlpha", "PanGu")])
def test_models_that_do_not_run_are_refused_by_name(name, named):
    with pytest.raises(AbreastError, match=named):
        LLM(name)


def test_an_interrupted_download_is_taken_up_again(hub):
    for name in ("tokenizer_config.json", shards(hub.folder)[1].name):
        hub.broken = [name]
        refusal(hub.generate("me/tiny"))
    hub.broken = []
    assert hub.generate("me/tiny").returncode == 0


def test_a_gated_model_asks_for_a_token_and_takes_one(hub):
    message = refusal(hub.generate("llama2"))
    assert "meta-llama/Llama-2-7b-chat-hf is gated" in message and "HF_TOKEN" in message
    assert hub.generate("llama2", HF_TOKEN="right").returncode == 0


def test_an_unknown_name_mentions_the_folder_that_may_have_been_meant(hub):
    message = refusal(hub.generate("modle"))
    assert "no local folder" in message and "Did you mean 'model'" in message


def test_an_unreachable_hub_suggests_a_mirror(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message = refusal(hub.generate("me/tiny", HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert "cannot be reached" in message and "HF_ENDPOINT" in message and "local folder" in message
    assert "HF_HUB_OFFLINE" in refusal(hub.generate("me/tiny", HF_HUB_OFFLINE=1))


def test_a_mistyped_path_is_not_sent_to_the_hub(folder):
    for path, named in [
        (folder.parent / "modle", "no folder .*Did you mean 'model'"),
        ("./no/such/folder", "no folder"),
        (folder / "config.json", "is a file"),
        (folder.parent, f"holds no config.json.*Did you mean {folder}"),
    ]:
        with pytest.raises(AbreastError, match=named):
            LLM(path)


def test_a_cache_that_another_program_half_filled_is_completed(hub, tmp_path):
    root = tmp_path / "hub/models--me--tiny"
    snapshot = root / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(COMMIT)
    for name in ("config.json", "tokenizer.json"):
        (snapshot / name).write_bytes((hub.folder / name).read_bytes())
    assert hub.generate("me/tiny").returncode == 0
    assert (snapshot / "generation_config.json").exists() and (snapshot / "tokenizer_config.json").exists()
    shutil.rmtree(root / ".no_exist")
    assert hub.generate("me/tiny", HF_HUB_OFFLINE=1).returncode == 0


def test_a_repository_with_only_a_bin_file_and_one_with_only_gguf(hub):
    tensors = {name: tensor for path in shards(hub.folder) for name, tensor in load_file(path).items()}
    torch.save(tensors, hub.folder / "pytorch_model.bin")
    for path in hub.folder.glob("model*.safetensors*"):
        path.unlink()
    assert hub.generate("me/tiny").returncode == 0
    hub.seen.clear()
    assert hub.generate("me/tiny").returncode == 0 and hub.seen == []
    (hub.folder / "config.json").rename(hub.folder / "model.gguf")
    assert "GGUF" in refusal(hub.generate("me/tiny-gguf"))


@pytest.mark.parametrize(("size", "named"), [(2048, r"me/tiny \(2(\.0)? KiB\)"), (0, "me/tiny")])
def test_a_size_that_the_hub_does_not_give_is_left_out(tmp_path, size, named):
    with pytest.raises(AbreastError, match=f"The weights of {named} are not downloaded"):
        HubRepo("me/tiny", None, str(tmp_path), None, "").announce_download("me/tiny", size, now=False)
