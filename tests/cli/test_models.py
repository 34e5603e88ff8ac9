"""``pull``, ``list`` and ``rm``, against a stand-in for the Hub and a made-up store of Ollama's."""

import gc
import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants, scan_cache_dir

from abreast.cli import default_model
from abreast.core.sizes import GIB, format_size
from abreast.system import host

from support.checkpoints import edit_json, shards
from support.gguf_files import random_model, write
from support.hub import COMMIT, serving_hub
from support.processes import in_process, refusal

ASK = "--prompt", "a", "--max-tokens", 1, "--device", "cpu"


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder, parts = tmp_path_factory.mktemp("ggufs"), random_model("llama", tmp_path_factory.mktemp("fixture"))
    write(folder / "tiny-Q4_K_M.gguf", *parts)
    write(folder / "tiny-UD-Q4_K_M.gguf", parts[0] | {"general.name": "other"}, parts[1])
    write(folder / "tiny-Q8_0.gguf", *parts, split_max_tensors=20)
    write(folder / "tiny-Q2_K.gguf", parts[0] | {"llama.block_count": 3}, parts[1])
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch, capsys, empty_disk_cache):
    def command(*words):
        if words[0] == "rm":
            gc.collect()  # a model that ran in this process still has its files open
        return in_process(capsys, *words)

    with serving_hub(folder) as server:
        settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        server.run, server.cache = command, tmp_path / "hub"
        server.listed = lambda: {it["name"]: it for it in json.loads(command("list", "--json").stdout)}
        gc.freeze()  # so that collecting is quick
        yield server
        gc.unfreeze()


def test_a_model_is_pulled_started_listed_and_removed(hub, folder, empty_disk_cache):
    assert "abreast pull" in hub.run("list").stderr
    (folder / "pytorch_model.bin").write_text("not wanted")
    done = hub.run("pull", "me/tiny", "me/absent", "me/tiny-copy")
    assert done.returncode == 1 and "no model me/absent" in done.stderr and done.stdout.count(" is downloaded") == 2
    hub.seen.clear()
    assert hub.run("generate", "me/tiny", *ASK).returncode == 0 and hub.seen == []

    size = sum(it.stat().st_size for it in folder.iterdir() if it.suffix != ".bin")
    packed = sum(it.stat().st_size for it in empty_disk_cache.glob("[wc]*/*/*"))
    assert hub.listed()["me/tiny"] == {"name": "me/tiny", "source": "hub", "size": size, "packed": packed, "note": ""}
    row = f"me/tiny {format_size(size)} {format_size(packed)} hub"
    assert packed and hub.run("list").stdout.splitlines()[1].split() == row.split()

    for wrong in ("tiny", "me/tin", "me", "", "me/tiny:Q4_K_M", "*"):
        assert "There is no model" in refusal(hub.run("rm", "me/tiny-copy", wrong))
    assert "belongs to me/tiny" in refusal(hub.run("rm", hub.cache / "models--me--tiny/snapshots" / COMMIT))
    assert len(hub.listed()) == 2
    said = hub.run("rm", "ME/Tiny", "me/tiny").stdout
    assert f"freed {format_size(size)}" in said and f"freed {format_size(packed)}" in said and "other Hugging" in said
    assert [it.repo_id for it in scan_cache_dir(hub.cache).repos] == ["me/tiny-copy"]  # it has the same commit
    assert not list(empty_disk_cache.glob("[wc]*/*/*"))


def test_what_cannot_run_is_refused_before_its_weights_download(hub, folder, ggufs):
    edit_json(folder / "config.json", model_type="unheard_of")
    assert "unheard_of" in refusal(hub.run("pull", "me/tiny"))
    assert not [path for path in hub.seen if path.endswith(".safetensors")]
    assert hub.listed()["me/tiny"]["note"] == "no weights"
    hub.folder = ggufs
    assert "lacks blk.2" in refusal(hub.run("pull", "me/tiny-gguf:Q2_K")) and list(hub.listed()) == ["me/tiny"]


@pytest.mark.slow
def test_one_gguf_model_goes_and_the_others_stay(hub, ggufs):
    hub.folder, names = ggufs, [f"me/tiny:{tag}" for tag in ("Q4_K_M", "Q8_0", "UD-Q4_K_M")]
    assert hub.run("pull", "me/tiny", "me/tiny:q8_0", names[2]).returncode == 0
    assert hub.run("generate", names[0], *ASK).returncode == 0
    listed, split = hub.listed(), sum(it.stat().st_size for it in ggufs.glob("*Q8_0*"))
    assert list(listed) == names and listed[names[1]]["size"] == split
    assert [bool(it["packed"]) for it in listed.values()] == [True, False, False]
    assert "stands for several" in refusal(hub.run("rm", "me/tiny"))
    assert f"freed {format_size(split)}" in hub.run("rm", "hf.co/me/tiny:q8_0").stdout
    assert hub.run("rm", "me/tiny:tiny-Q4_K_M.gguf").returncode == 0
    assert "There is me/tiny:UD-Q4_K_M" in refusal(hub.run("rm", names[0]))
    hub.seen.clear()
    assert hub.run("pull", names[2]).returncode == 0 and hub.seen == []
    assert not scan_cache_dir(hub.cache).warnings and len(list(hub.cache.glob("models--*/blobs/*"))) == 1
    assert hub.run("rm", "me/tiny").returncode == 0 and not list(hub.cache.glob("models--*"))


def test_a_broken_download_is_shown_and_can_be_removed(hub, folder):
    hub.broken = [shards(folder)[1].name]
    assert hub.run("pull", "me/tiny").returncode == 1 and hub.listed()["me/tiny"]["note"] == "incomplete"
    next(hub.cache.glob("*/snapshots/*/config.json")).resolve().unlink()
    assert "damaged" in hub.listed()["me/tiny"]["note"]
    assert hub.run("rm", "me/tiny").returncode == 0 and hub.listed() == {}


def test_a_model_in_use_is_kept(hub):
    hub.run("pull", "me/tiny")
    with next(hub.cache.glob("*/snapshots/*/*.safetensors")).open() as weights:
        user = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[weights.fileno()])
    with user:
        assert f"in use by process {user.pid}" in refusal(hub.run("rm", "me/tiny"))
        user.communicate(b"\n")
    assert hub.run("rm", "me/tiny").returncode == 0


@pytest.mark.slow
def test_of_a_folder_and_of_ollamas_model_only_the_packed_weights_go(hub, folder, ggufs, tmp_path):
    store, digest = tmp_path / "ollama", "ab" * 32
    (manifest := store / "manifests/registry.ollama.ai/library/tiny/latest").parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    manifest.with_name("cloud").write_text('{"layers": null}')
    (store / "blobs").mkdir()
    blob = shutil.copy(ggufs / "tiny-Q4_K_M.gguf", store / "blobs" / f"sha256-{digest}")
    before = sorted([*store.rglob("*"), *folder.rglob("*")])
    for name, kept in [(folder, "is your own"), ("tiny", "ollama rm tiny:latest")]:
        assert "needs no download" in hub.run("pull", name).stdout and kept in refusal(hub.run("rm", name))
        assert hub.run("generate", name, *ASK).returncode == 0
        assert [it["name"] for it in hub.listed().values() if it["packed"]] in ([str(folder)], ["tiny:latest"])
        said = hub.run("rm", name).stdout
        assert "Deleted the packed weights" in said and kept in said
    assert [(it["name"], it["size"], it["packed"]) for it in hub.listed().values()] == [
        ("tiny:latest", blob.stat().st_size, 0)
    ]
    assert sorted([*store.rglob("*"), *folder.rglob("*")]) == before


def test_the_default_model_is_introduced_once_and_only_when_none_is_named(hub, monkeypatch):
    monkeypatch.setattr("abreast.cli.flags.DEFAULT_MODEL", "me/tiny")
    monkeypatch.setattr(host, "memory", lambda: host.Memory(16 * GIB, 12 * GIB, "RAM"))
    unnamed, named = hub.run("generate", *ASK), hub.run("generate", "me/tiny", *ASK)
    assert unnamed.stderr.count("demonstration") == 1 and "Qwen/Qwen3-4B-Instruct-2507" in unnamed.stderr
    assert unnamed.stdout == named.stdout and "demonstration" not in named.stderr
    assert "Qwen/Qwen3-0.6B" in hub.run("generate", *ASK, "--max-memory", "3GiB").stderr


def test_a_larger_machine_is_offered_a_larger_model():
    offered = [default_model.best_fit(size * GIB, on_gpu=True) for size in (1, 2, 6, 21)]
    assert offered == [None, "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B"]
    assert default_model.best_fit(512 * GIB, on_gpu=False) == "Qwen/Qwen3-4B-Instruct-2507"


def test_a_model_of_the_hub_is_no_adapter(hub, tiny):
    assert "abreast chat me/tiny" in refusal(hub.run("chat", tiny, "--lora-path", "me/tiny"))
    assert "ollama pull llama3.2" in refusal(hub.run("chat", "llama3.2"))


def test_asking_for_a_saved_token_that_is_not_there(hub, monkeypatch, tmp_path):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "none"))
    assert "none is saved" in refusal(hub.run("pull", "me/tiny", "--hf-token"))
