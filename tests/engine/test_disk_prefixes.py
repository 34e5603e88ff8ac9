"""The prefix cache on disk spares a prompt's computation after a restart, and changes no bit."""

import errno
import shutil
import stat
import threading

import numpy as np
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.backends.pages import PageBytes
from abreast.cli.main import main
from abreast.scheduler import disk_prefixes
from abreast.system.prefix_files import PrefixFiles

from support.cases import CASES
from support.checkpoints import random_ids, write_checkpoint
from support.engines import assert_idle, bits
from support.processes import python

PROMPT, OTHER = random_ids(400), random_ids(400, 1)
PARAMS = SamplingParams(max_tokens=5, seed=0, logprobs=2, ignore_eos=True)
WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


@pytest.fixture(autouse=True)
def root(empty_disk_cache):
    return empty_disk_cache / "prefixes"


def started(folder, **options):
    return LLM(folder, **{"device": "cpu", "prefix_cache_disk_bytes": "64MiB"} | options)


def run(folder, prompt=PROMPT, **options):
    """The tokens that a new engine has not had to compute, and its output."""
    with started(folder, **options) as llm:
        (output,) = llm.generate([prompt], PARAMS)
        assert_idle(llm)
    return output.num_cached_tokens, bits(output)


def entries(root):
    """The start of a prompt comes first."""
    return sorted(root.glob("*/*.[0-9]"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("kind", ["dense", "windowed", "qwen3_5_text", "rwkv", "torch"])
def test_after_a_restart_a_prompt_is_read_back(tiny, tmp_path, kind):
    folder, options = tiny, {}
    if kind == "windowed":
        folder = write_checkpoint(tmp_path / kind, "qwen2", **WINDOWED)
    elif kind != "dense":
        folder = CASES["qwen3_5_text" if kind == "torch" else kind].write_published(tmp_path / kind)
        options = {"backend": "torch"} if kind == "torch" else {}
    cached, expected = run(folder, **options)
    again, found = run(folder, **options)
    assert (cached, again) == (0, 384)
    if kind == "torch":  # whose bits depend on where a step begins
        assert found[1][0][0] == expected[1][0][0]
        return
    assert found == expected
    branch = PROMPT[:345] + OTHER[:30]
    assert run(folder, branch) == (336, run(folder, branch, prefix_cache_disk_bytes=None)[1])


def test_another_process_finds_what_one_has_left_without_closing(tiny):
    options = {"model": str(tiny), "device": "cpu", "prefix_cache_disk_bytes": "1GiB", "num_threads": 1}
    python(f"from abreast import LLM; llm = LLM(**{options}); llm.generate([{PROMPT}])")
    assert run(tiny, max_model_len=512)[0] == 384


def test_whatever_shapes_a_page_is_in_its_key(tiny, folder, tmp_path):
    from support.adapters import write_adapter

    run(folder)
    adapters = [write_adapter(tiny, tmp_path / f"adapter{seed}", seed).path for seed in range(2)]
    changes = [{"quantization": "int8"}, {"dtype": "float32"}, {"backend": "torch"}]
    changes += [{"hf_overrides": {"rms_norm_eps": 0.1}}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}]
    assert [run(folder, **it)[0] for it in [*changes, *({"lora_path": path} for path in adapters)]] == [0] * 7
    assert run(folder)[0] == run(folder, lora_path=adapters[0])[0] == 384
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"\0\0")
    assert run(folder)[0] == 0


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "delete"])
def test_a_damaged_entry_is_computed_and_written_again(tiny, root, damage):
    expected = run(tiny)[1]
    for path in entries(root)[10::5]:
        data = path.read_bytes()
        flipped = data[:900] + bytes([data[900] ^ 1]) + data[901:]
        path.write_bytes({"flip": flipped, "cut": data[:-1], "swap": entries(root)[-1].read_bytes()}.get(damage, b""))
        if damage == "delete":
            path.unlink()
    assert [run(tiny), run(tiny)] == [(160, expected), (384, expected)]


def test_the_limit_holds_and_the_end_of_the_least_recent_prompt_goes_first(tiny, root):
    run(tiny)
    size = entries(root)[0].stat().st_size // 4096 * 4096 + 4096
    run(tiny, OTHER, prefix_cache_disk_bytes=40 * size)
    assert len(entries(root)) <= 40
    assert run(tiny, OTHER)[0] == 384 and 160 <= run(tiny)[0] <= 240
    shutil.rmtree(root)
    assert [run(tiny, prefix_cache_disk_bytes=8 * size)[0] for _ in range(2)] == [0, 128] and len(entries(root)) == 8


def test_writers_share_the_limit_and_readers_see_only_whole_entries(root):
    def work(key):
        files, out = PrefixFiles(key * 24, "a test", 20 * 4096), np.zeros(4000, np.uint8)
        for index in range(60):
            files.write(f"{index}.0", np.full(4000, index, np.uint8), index + 1)
            whole = not files.read(f"{index}.0", out) or out[7] == index
            with files._locked():
                seen.append(whole and len(entries(root)) <= 20)

    seen, threads = [], [threading.Thread(target=work, args=[key]) for key in "aab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [True] * 180 and 10 < len(entries(root)) <= 20


def test_it_is_private_and_listed_and_cleared(tiny, root, capsys):
    with started(tiny) as llm:
        llm.generate([PROMPT[:200]], PARAMS)
    assert not entries(root)
    run(tiny)
    assert {stat.S_IMODE(it.stat().st_mode) for it in (root, *root.rglob("*"))} == {0o700, 0o600}
    assert main(["cache", "list", "prefixes"]) == 0 and f"{tiny}: prompts' prefixes" in capsys.readouterr().out
    with started(tiny) as llm:
        llm.generate([PROMPT], PARAMS)
        llm._engine.scheduler.disk._writer.submit(int).result()
        assert main(["cache", "clear", "prefixes"]) == 0 and not entries(root)
        llm.generate([PROMPT], PARAMS)  # from memory, and so the disk gets it again
    assert run(tiny)[0] == 384


def test_a_process_that_is_killed_in_the_middle_of_a_write_leaves_nothing_in_the_way(tiny, root):
    expected = run(tiny)[1]
    folder = entries(root)[0].parent
    entries(root)[20].rename(folder / "unfinished")
    for name in (folder / "unfinished", folder / "manifest.json", root / "used"):
        name.write_bytes(name.read_bytes()[:5])
    assert [run(tiny), run(tiny)] == [(320, expected), (384, expected)]
    assert not (folder / "unfinished").exists() and str(tiny) in (folder / "manifest.json").read_text()


def test_a_full_disk_costs_only_the_recomputation(tiny, root, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = run(tiny, prefix_cache_disk_bytes=None)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.replace", full)
        assert run(tiny, max_num_batched_tokens=64) == expected
    assert capsys.readouterr().err.count("No space left on device") == 1
    assert [it.name for it in root.glob("*/*")] == ["manifest.json"]


def test_a_page_that_is_evicted_while_it_is_copied_is_not_written(tiny, root, monkeypatch):
    copying, evicted, read = threading.Event(), threading.Event(), PageBytes.read

    def late(*arguments):
        copying.set()
        evicted.wait(60)
        read(*arguments)

    expected = run(tiny, prefix_cache_disk_bytes=None)
    monkeypatch.setattr(PageBytes, "read", late)
    with started(tiny, max_model_len=416, max_num_seqs=1, kv_cache_memory_bytes=26 * 6144) as llm:
        llm.generate([PROMPT], PARAMS)
        assert copying.wait(60)
        llm.generate([random_ids(200, seed) for seed in range(2, 9)], PARAMS)
        evicted.set()
    assert run(tiny) == expected


def test_a_stream_goes_on_while_a_prefix_is_read(tiny, monkeypatch):
    expected = run(tiny)[1]
    monkeypatch.setattr(disk_prefixes, "_READ_SECONDS", 1e-9)
    with started(tiny, speculative_config=False) as llm:
        scheduler, lengths = llm._engine.scheduler, []

        def read(sequence, read=scheduler.disk.read):
            lengths.append(sum(len(it.tokens) for it in scheduler.running))
            return read(sequence)

        monkeypatch.setattr(scheduler.disk, "read", read)
        outputs = llm.generate([[1], PROMPT], [SamplingParams(max_tokens=40, ignore_eos=True), PARAMS])
        assert (outputs[1].num_cached_tokens, bits(outputs[1])) == (384, expected)
        assert len(set(lengths)) >= 12 and scheduler.preemptions == 0
        assert_idle(llm)


def test_what_cannot_work_is_refused(tiny, root):
    with pytest.raises(AbreastError, match="Leave out tensor_parallel_size, or prefix_cache_disk_bytes"):
        started(tiny, tensor_parallel_size=2)
    with pytest.raises(AbreastError, match="needs enable_prefix_caching"):
        started(tiny, enable_prefix_caching=False)
    root.write_text("")
    with pytest.raises(AbreastError, match=r"cannot be kept in .*Set ABREAST_CACHE_DIR"):
        started(tiny)
