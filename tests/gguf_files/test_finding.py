"""Files, folders, split files, a stand-in for the Hub on loopback, and a made-up store of Ollama's."""

import hashlib
import json
import shutil

import pytest

from abreast.checkpoint.gguf.files import choose
from abreast.core.errors import CheckpointError, WeightsNotReady
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from support.gguf_files import write
from support.hub import COMMIT, serving_hub
from support.processes import in_process

PUBLISHED = [f"M-7B-{it}.gguf" for it in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q6_K", "Q6_K_L", "IQ4_XS", "Q8_0")]
PUBLISHED += ["mmproj-F16.gguf", "imatrix_unsloth.gguf", *(f"BF16/M-7B-BF16-0000{it}-of-00002.gguf" for it in "12")]


def opened(name, fetch=True, **options):
    return open_model(EngineConfig(str(name), **options), fetch=fetch)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        *((None, "M-7B-Q4_K_M.gguf"), ("q4_k_m", "M-7B-Q4_K_M.gguf"), ("UD-Q4_K_M", "M-7B-UD-Q4_K_M.gguf")),
        *(("Q4_K_XL", "M-7B-UD-Q4_K_XL.gguf"), ("Q6_K", "M-7B-Q6_K.gguf"), ("m-7b-q8_0.gguf", "M-7B-Q8_0.gguf")),
        *(("BF16", "BF16/M-7B-BF16-00001-of-00002.gguf"), ("F16", None), ("Q4_K", None), ("Q4_XS", None)),
    ],
)
def test_a_tag_chooses_one_file(tag, expected):
    if expected:
        assert choose("repo", PUBLISHED, tag) == expected
    else:
        with pytest.raises(CheckpointError, match=f"matches '{tag}'.*M-7B-Q8_0.gguf"):
            choose("repo", PUBLISHED, tag)


def test_a_folder(file, tmp_path):
    (tmp_path / "mmproj-tiny-F16.gguf").write_text("not read")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    other = shutil.copy(file, tmp_path / "tiny.Q5_0.gguf")
    assert opened(tmp_path).checkpoint.path == file and opened(f"{tmp_path}:q5_0").checkpoint.path == other
    file.rename(tmp_path / "tiny.Q6_K.gguf")
    with pytest.raises(CheckpointError, match=r"several GGUF files.*tiny\.Q5_0\.gguf, tiny\.Q6_K\.gguf\.$"):
        opened(tmp_path)
    with pytest.raises(CheckpointError, match=r"no file .*Did you mean 'tiny\.Q6_K\.gguf'"):
        opened(tmp_path / "tiny-Q6_K.gguf")


@pytest.mark.parametrize("tag", [None, "Q4_K_M"])
def test_of_different_models_none_is_chosen_for_its_shorter_name(tag):
    names = ["Phi-4-Q4_K_M.gguf", "Qwen3-8B-Q4_K_M.gguf", "Qwen3-8B-Q8_0.gguf"]
    with pytest.raises(CheckpointError, match=r"Name one.*Phi-4-Q4_K_M\.gguf, Qwen3-8B-Q4_K_M\.gguf"):
        choose("models", names, tag)
    assert choose("models", names, "8B-Q4_K_M") == names[1]


def test_a_folder_without_a_model_of_its_own(folder, file, tmp_path):
    with pytest.raises(CheckpointError, match=r"no GGUF file of a language model\. Leave out load_format='gguf'\.$"):
        opened(folder, load_format="gguf")
    with pytest.raises(CheckpointError, match=r"is a file.*Leave out ':Q8_0'"):
        opened(f"{file}:Q8_0")
    (below := tmp_path / "download/Q4_K_M").mkdir(parents=True)
    inside = shutil.copy(file, below / file.name)
    with pytest.raises(CheckpointError, match=f"Did you mean {inside}"):
        opened(below.parent)
    assert opened(below.parent, load_format="gguf").checkpoint.path == inside
    inside.rename(below / "mmproj-F16.gguf")
    with pytest.raises(CheckpointError, match=r"mmproj-F16\.gguf only goes with one"):
        opened(below)


def test_safetensors_win_unless_gguf_is_asked_for(folder, file):
    inside = shutil.copy(file, folder / "model.gguf")
    assert opened(folder).checkpoint.path == folder
    assert opened(folder, load_format="gguf", quantization="gguf").checkpoint.path == inside


def test_split_files(parts, file, tmp_path):
    (tmp_path / "split").mkdir()
    write(tmp_path / "split/m.gguf", *parts, split_max_tensors=15, small_first_shard=True)
    first, *others = sorted((tmp_path / "split").iterdir())
    assert len(others) == 3
    for name in (first, others[1], first.parent):
        assert opened(name).source.fingerprint() == opened(file).source.fingerprint()
    with pytest.raises(CheckpointError, match="is one of 4 files"):
        opened(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(others[0], others[1])
    with pytest.raises(CheckpointError, match="is not part 3"):
        opened(first)
    others[1].unlink()
    with pytest.raises(CheckpointError, match=r"00003-of-00004\.gguf is missing"):
        opened(first)


@pytest.fixture
def hub(parts, tmp_path, monkeypatch):
    from huggingface_hub import constants

    (folder := tmp_path / "repository").mkdir()
    write(folder / "tiny-Q4_K_M.gguf", *parts)
    write(folder / "tiny-Q8_0.gguf", *parts, split_max_tensors=20)
    write(folder / "tiny-Q2_K.gguf", parts[0] | {"llama.block_count": 3}, parts[1])
    (folder / "mmproj-F16.gguf").write_text("not wanted")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with serving_hub(folder) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        server.open = lambda name, fetch=True, **options: opened(name, fetch, hf_token=False, **options)
        server.held = lambda: sorted(path.name for path in (tmp_path / "hub").glob("*/snapshots/*/*"))
        yield server


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("me/tiny", ["tiny-Q4_K_M.gguf"]),
        ("hf.co/me/tiny:Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("me/tiny:q8_0", [f"tiny-Q8_0-0000{part}-of-00002.gguf" for part in "12"]),
    ],
)
def test_only_that_file_downloads_and_then_the_network_is_left_alone(hub, name, files):
    model = hub.open(name)
    assert hub.held() == files and model.checkpoint.revision == COMMIT and model.tokenizer.encode("a") == [256, 97]
    assert {path.rpartition("/")[2] for path in hub.seen if "/resolve/" in path} == set(files)
    hub.seen.clear()
    assert hub.open(name).checkpoint.path == model.checkpoint.path == hub.open(name, revision=COMMIT).checkpoint.path
    assert hub.seen == []


def test_a_file_is_judged_by_its_header_before_it_downloads(hub):
    with pytest.raises(CheckpointError, match=r"me/tiny/tiny-Q2_K\.gguf .* lacks blk\.2"):
        hub.open("me/tiny:Q2_K")
    with pytest.raises(CheckpointError, match=r"matches 'Q5_0'.*tiny-Q4_K_M\.gguf"):
        hub.open("me/tiny:Q5_0")
    with pytest.raises(WeightsNotReady, match="not downloaded yet"):
        hub.open("me/tiny:Q8_0", fetch=False)
    assert hub.open("me/tiny:Q8_0", load_format="dummy").program.context == 1024 and hub.held() == []


def test_doctor_does_not_download(hub, capsys):
    done = in_process(capsys, "doctor", "me/tiny:Q8_0")
    assert done.returncode == 0 and "not downloaded yet" in " ".join(done.stdout.split()) and hub.held() == []


def test_another_type_in_the_cache_does_not_change_the_usual_one(hub):
    hub.open("me/tiny:Q8_0")
    assert hub.open("me/tiny").checkpoint.path.name == "tiny-Q4_K_M.gguf"


def pull(store, name, **layers):
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    digests = {kind: hashlib.sha256(data).hexdigest() for kind, data in layers.items()}
    for kind, digest in digests.items():
        (store / "blobs" / f"sha256-{digest}").write_bytes(layers[kind])
    listed = [{"mediaType": f"application/vnd.ollama.image.{it}", "digest": f"sha256:{digests[it]}"} for it in layers]
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed or None}))
    return manifest


def test_a_model_of_ollama_runs_by_its_name_and_the_store_is_only_read(store, file):
    layers = {"model": file.read_bytes(), "template": b"{{ .Prompt }}", "params": b'{"temperature": 0.25, "stop": []}'}
    for name in ("registry.ollama.ai/library/tiny3.2/latest", "registry.ollama.ai/me/own/v1", "hf.co/me/Tiny/Q4_K_M"):
        pull(store, name, **layers)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    for name in ("tiny3.2", "Tiny3.2:latest", "me/own:v1", "hf.co/me/tiny:q4_k_m"):
        model = opened(name)
        assert model.checkpoint.path.parent == store / "blobs" and model.defaults.sampling == {"temperature": 0.25}
    assert opened(model.checkpoint.path).tokenizer.chat_template  # as a rank opens it
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*")}


def test_what_ollama_has_that_cannot_run(store, file):
    library = "registry.ollama.ai/library"
    pull(store, f"{library}/tuned/latest", model=file.read_bytes(), adapter=b"GGUF")
    pull(store, f"{library}/large/cloud")
    pull(store, f"{library}/odd/latest").write_text('{"layers": [{"digest": "sha256:../../file"}]}')
    for name, named in [
        ("tuned", "LoRA adapter"),
        ("large:cloud", "Ollama's cloud"),
        ("large", "Its store has large:cloud"),
        ("odd", "no manifest"),
        ("absent:8b", "ollama pull absent:8b.*OLLAMA_MODELS"),
    ]:
        with pytest.raises(CheckpointError, match=named):
            opened(name)
