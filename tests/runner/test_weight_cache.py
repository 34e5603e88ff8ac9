"""Packed weights on disk, and ``abreast cache``."""

import errno
import mmap
import os
import shutil
import subprocess

import psutil
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.checkpoint.stored import StoredWeights
from abreast.cli.main import main
from abreast.system import disk_cache

from support.checkpoints import edit_tensors
from support.processes import COMMAND


@pytest.fixture(autouse=True)
def cache(llm, tmp_path, monkeypatch):
    kernels = disk_cache.root() / "kernels"
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copytree(kernels, tmp_path / "cache/kernels")
    return tmp_path / "cache"


def reply(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        return llm.generate("abc", SamplingParams(seed=1, logprobs=1))[0].outputs


def entries(cache):
    return sorted(path for path in (cache / "weights").iterdir() if path.is_dir())


def test_a_restart_maps_the_file_and_reads_no_tensor(tiny, cache, monkeypatch):
    expected = reply(tiny)
    monkeypatch.setattr(StoredWeights, "blocks", None)
    with LLM(tiny, device="cpu"):
        assert str(entries(cache)[0] / "weights.bin") in [each.path for each in psutil.Process().memory_maps()]
    assert reply(tiny) == expected


def test_each_quantization_and_shard_has_its_own_and_a_stale_one_is_replaced(folder, cache):
    before = reply(folder)
    assert reply(folder, quantization="int8") != before == reply(folder, tensor_parallel_size=2)
    assert len(entries(cache)) == 4
    # In a place that the fingerprint does not sample, and with the old time of change.
    times = {path: path.stat() for path in folder.glob("*.safetensors")}
    edit_tensors(folder, lambda tensors: [it[40].mul_(9) for name, it in tensors.items() if "up_proj" in name])
    for path, status in times.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert reply(folder) != before and len(entries(cache)) == 4


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def swap_sectors(path):
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.write(data[512:1024] + data[:512])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.bin", flip),
        ("weights.bin", swap_sectors),
        ("weights.bin", lambda path: path.write_bytes(bytes(path.stat().st_size))),
        ("weights.bin", lambda path: os.truncate(path, 5000)),
        ("weights.bin", os.unlink),
        ("manifest.json", lambda path: path.write_text("[{")),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace("[[", "[[7"))),
    ],
)
def test_a_damaged_entry_is_rebuilt(tiny, cache, name, damage):
    expected, (entry,) = reply(tiny), entries(cache)
    sound = (entry / "weights.bin").read_bytes()
    damage(entry / name)
    assert reply(tiny) == expected == reply(tiny) and (entry / "weights.bin").read_bytes() == sound


@pytest.mark.parametrize("damage", [swap_sectors, lambda path: os.truncate(path, 5000)])
def test_damage_under_a_running_model_is_repaired_unless_the_checkpoint_has_changed(folder, cache, capsys, damage):
    # With more threads, one may still be reading ahead after a step, and the system would kill it at a cut file.
    with LLM(folder, device="cpu", enable_prefix_caching=False, num_threads=1) as llm:
        ask, path = ([list(range(32))], SamplingParams(seed=1, logprobs=1)), entries(cache)[0] / "weights.bin"
        expected, sound = llm.generate(*ask)[0].outputs, path.read_bytes()
        damage(path)
        assert llm.generate(*ask)[0].outputs == expected and path.read_bytes() == sound
        assert "were damaged" in capsys.readouterr().err
        edit_tensors(folder, lambda tensors: [tensor.neg_() for tensor in tensors.values()])
        assert llm.generate(*ask)[0].outputs == expected
        damage(path)
        with pytest.raises(AbreastError, match="has changed since the model was opened"):
            llm.generate(*ask)


def test_two_first_starts_at_once(tiny, cache):
    command = [*COMMAND, "generate", tiny, "-p", "a", "--seed=1", "--max-tokens=9", "--device=cpu"]
    pair = [subprocess.Popen(command, stdout=-1, stderr=-1) for _ in "ab"]
    (first, said), (second, also) = (process.communicate() for process in pair)
    assert first.strip() and first == second and len(entries(cache)) == 1 and b"cannot" not in said + also


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_will_not_have_it_costs_a_notice_and_leaves_nothing(tiny, llm, cache, monkeypatch, capsys, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "pwrite", refuse)
    assert reply(tiny) == llm.generate("abc", SamplingParams(seed=1, logprobs=1))[0].outputs and not entries(cache)
    assert f"({os.strerror(code)}), so each start packs them again" in capsys.readouterr().err


def test_a_file_system_that_maps_no_files_is_read_from(tiny, monkeypatch):
    def anonymous_only(descriptor, *arguments, **options):
        if descriptor != -1:
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        return real(descriptor, *arguments, **options)

    expected, real = reply(tiny), mmap.mmap
    monkeypatch.setattr(mmap, "mmap", anonymous_only)
    monkeypatch.setattr(StoredWeights, "blocks", None)
    assert reply(tiny) == expected


def test_list_and_clear_also_under_a_running_model(tiny, folder, cache, capsys):
    def command(*words):
        capsys.readouterr()
        assert main(["cache", *words]) == 0
        return capsys.readouterr().out

    reply(folder, quantization="int4", dtype="float32")
    (cache / "mine.txt").write_text("not ours")
    with LLM(tiny, device="cpu", dtype="float32") as running:
        listed = command("list")
        assert f"{tiny}: packed bf16" in listed and f"{folder}: packed i4 and i8" in listed and "kernels" in listed
        assert command("clear", str(folder)).startswith("Freed") and len(entries(cache)) == 1
        command("clear")
        assert (
            command("list").split() == ["0", "bytes", "in", "all,", "in", str(cache)] and (cache / "mine.txt").exists()
        )
        assert running.generate("a")[0].finished
