"""Resuming a run."""

import json
import random
import re
import shutil
import subprocess
import time
from pathlib import Path

import filelock
import pytest

from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.core.errors import BackendError
from abreast.runner import select

from support.checkpoints import edit_json, edit_tensors, write_config_only
from support.datasets import write, write_data
from support.processes import COMMAND

STORED = Path(__file__).parent.parent / "fixtures" / "work_folder_1"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def results(folder):
    """Without the two files that give the run's date and command."""
    return {path: data for path, data in contents(folder).items() if path.name not in ("run.json", "report.html")}


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_gives_the_files_of_an_unbroken_one(evaluate, tiny, tmp_path):
    data, rng = write_data(tmp_path / "data", items=150), random.Random(0)
    command = ["--models", tiny, "--datasets", "ceval_ppl", "ceval_gen", "--data-dir", data, "--max-out-len", 12]
    command += ["--generation-kwargs", "do_sample=True", "--max-num-seqs", 4]
    unbroken, broken = evaluate(*command).folder, tmp_path / "broken"

    def lines():
        return sum(path.read_bytes().count(b"\n") for path in broken.glob("*/items/*/*.jsonl"))

    for reached in (rng.randint(1, 150), rng.randint(301, 400)):
        arguments = [*COMMAND, "eval", *map(str, command), "--device", "cpu", "-w", broken, "--reuse"]
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            while lines() < reached and process.poll() is None:
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -9
    last = max(broken.glob("*/items/*/*gen*.jsonl"))
    last.write_bytes(last.read_bytes()[:-40])  # as if it had died in the middle of a line
    kept = lines()
    done = evaluate(*command, "-w", broken, "--reuse", "--debug", "--num-threads", 1)
    assert done.err.count('"prediction"') == 600 - kept < 301
    (resumed,) = broken.iterdir()
    assert results(resumed) == results(unbroken)


@pytest.mark.skipif(not Target.host().multiplies_bytes, reason="this CPU has one way to quantize")
def test_results_of_another_quantizer_are_refused(evaluate, tiny, data):
    command = ["--models", tiny, "--datasets", "ceval_ppl", "--data-dir", data, "--limit", 1, "-q", "int8"]
    evaluate(*command)
    for more in (["--dtype", "float32"], ["--no-tuned-kernels"]):
        done = evaluate(*command, "--reuse", *more)
        assert done.status == 1 and "arithmetic was 'cpu, 8-bit activations'" in done.err, done.err


@pytest.mark.parametrize(("working", "fix"), [([PORTABLE], "--dtype float32"), ([], "--backend torch --device cpu")])
def test_a_fallback_gives_no_results_under_the_name_of_what_failed(evaluate, tiny, data, monkeypatch, working, fix):
    def tested(shard, forms, threads, target, real=select.tested_executor):
        if target not in working:
            raise BackendError("the kernels disagree")
        return real(shard, forms, threads, target)

    monkeypatch.setattr(select, "tested_executor", tested)
    monkeypatch.setattr(Target, "multiplies_bytes", property(lambda target: target != PORTABLE))
    command = ["--models", tiny, "--datasets", "ceval_ppl", "--data-dir", data, "--limit", 1, "-q", "int8"]
    done = evaluate(*command)
    assert (done.status, done.records) == (1, []) and "recorded as 'cpu, 8-bit activations'" in done.err, done.err
    assert f"add {fix}," in done.err and evaluate(*command, *fix.split()).status == 0


def test_results_of_another_model_prompt_or_setting_are_refused(evaluate, folder, tiny, data):
    command = ["--datasets", "ceval_gen", "--data-dir", data, "--max-out-len", 4, "--limit", 2]
    run = evaluate("--models", folder, *command).folder
    before = contents(run)

    def refused(message, *more, model=folder):
        done = evaluate("--models", model, *command, "--reuse", *more)
        assert (done.status, done.loads) == (1, 0) and message in done.err and contents(run) == before, done.err

    refused("does not ask for", model=tiny)
    refused("checkpoint was", "-q", "int8")
    refused("arithmetic was 'cpu'", "--backend", "torch")
    refused("architecture was", "--hf-overrides", '{"rms_norm_eps": 0.1}')
    refused("leaves out", "--limit", 1)
    for more in (["--max-out-len", 5], ["--hf-type", "base"], ["--stop-words", "x"], ["--max-seq-len", 300]):
        refused("another prompt, answer or setting", *more)
    with filelock.FileLock(run / ".lock"):
        refused("Another run is writing")
    shots = data / "ceval/formal_ceval/dev/law_dev.csv"
    shots.write_text(shots.read_text().replace("d0?", "e0?"))
    refused("item 0 of ceval_gen law")
    edit_tensors(folder, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    refused("checkpoint was")


def test_a_reply_that_a_shorter_context_cut_is_not_reused(evaluate, tiny, data):
    command = "--models", tiny, "--datasets", "Xsum_gen", "--data-dir", data
    assert evaluate(*command, "--max-model-len", 250).status == 0
    assert "another prompt, answer or setting" in evaluate(*command, "--reuse").err


def test_a_run_can_grow_and_a_finished_one_loads_no_model(evaluate, tiny, data):
    command = "--models", tiny, "--datasets", "ceval_ppl", "--data-dir", data
    evaluate(*command, "--limit", 1)
    grown = evaluate(*command, "--datasets", "hellaswag", "--reuse").folder
    assert evaluate(*command, "--datasets", "hellaswag", "--reuse", grown.name).loads == 0
    assert results(grown) == results(evaluate(*command, "--datasets", "hellaswag").folder)


@pytest.mark.parametrize(("change", "message"), [({"format": 2}, "Upgrade"), ({"tasks": [{}]}, "damaged")])
def test_a_manifest_that_cannot_be_read_is_refused(evaluate, tiny, data, change, message):
    command = "--models", tiny, "--datasets", "hellaswag", "--data-dir", data
    edit_json(evaluate(*command).folder / "run.json", **change)
    assert message in evaluate(*command, "--reuse").err


def test_a_folder_of_format_1_opens_whole(evaluate, data, tmp_path):
    write_config_only(tmp_path / "model")
    before = contents(shutil.copytree(STORED, tmp_path / "outputs/default/run"))
    done = evaluate(
        *("--models", "model", "--load-format", "dummy", "--data-dir", data, "--limit", 1, "--max-out-len", 2),
        *("--datasets", "mmlu_ppl", "hellaswag", "Xsum_gen", "wikitext2_ppl", "--reuse"),
    )
    assert (done.status, done.loads) == (0, 0), done.err
    after, items = contents(done.folder), {path for path in before if path.suffix == ".jsonl"}
    assert len(items) == 4 and all(after[path] == before[path] for path in items)
    for old, new in zip(*(json.loads(it[Path("summary.json")]) for it in (before, after)), strict=True):
        assert old.items() <= new.items()
    old, new = (json.loads(it[Path("run.json")]) for it in (before, after))
    assert (old["format"], old["models"]) == (new["format"], new["models"])
    assert all(one.items() <= other.items() for one, other in zip(old["tasks"], new["tasks"], strict=True))


def test_the_replies_of_format_1_to_a_users_own_file_are_kept_and_scored_again(evaluate, tmp_path):
    write_config_only(tmp_path / "model")
    write(
        tmp_path / "own.csv", "question,answer\nThe capital of France?,Paris\nHow many legs has a spider?,8\nAnd?,x\n"
    )
    shutil.copytree(STORED.with_name("work_folder_1_own"), tmp_path / "outputs/default/run")
    command = "--models", "model", "--load-format", "dummy", "--datasets", "own.csv", "--max-out-len", 12, "--reuse"
    command += "--generation-kwargs", 'structured_outputs={"choice":["In Paris"]}'
    done = evaluate(*command, "--limit", 2)
    assert (done.status, done.loads) == (0, 0) and "changed 1 of their scores" in done.err, done.err
    assert [(it["reply"], it["scores"]["accuracy"]) for it in done.records] == [("In Paris", 1), ("In Paris", 0)]
    strict = evaluate(*command, "--limit", 2, "--scorer", "exact")
    assert (strict.loads, strict.scores[0]["value"], strict.scores[0]["scorer"]) == (0, 0, "exact")
    assert "1 of 2 replies hold the right answer among other words" in strict.err
    assert evaluate(*command, "--debug").err.count('"reply"') == 1


def test_replies_stored_when_a_fraction_was_read_as_its_denominator_are_scored_again(evaluate, tiny, tmp_path):
    write(tmp_path / "halves.toml", 'scoring = "number"\nfiles = ["halves.csv"]\nhuman = "{question}"\n')
    command = "--models", tiny, "--datasets", tmp_path / "halves.toml", "--max-out-len", 12, "--reuse"
    command += "--generation-kwargs", 'structured_outputs={"choice":["0.5"]}'
    for answer, loads, right in (("2", 1, 0), ("1/2", 0, 1)):
        write(tmp_path / "halves.csv", f"question,answer\nHalve 1.,{answer}\n")
        done = evaluate(*command)
        assert (done.status, done.loads) == (0, loads), done.err
        assert [(it["gold"], it["scores"]["accuracy"]) for it in done.records] == [(answer, right)]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_names_the_path_and_the_fix_and_loses_nothing(evaluate, tiny, data, tmp_path, monkeypatch):
    command = ["--models", tiny, "--datasets", "ceval_ppl", "--data-dir", data, "--limit", 2, "--reuse"]
    unbroken, work = evaluate(*command).folder, tmp_path / "work"
    open_path = Path.open

    for name in ("run.json", ".jsonl", ".jsonl.part", "report.html", "scores.json"):

        def open_on_a_full_disk(path, mode="r", *rest, name=name, **more):
            full = name in path.name and mode in ("ab", "wb")
            return open_path(Path("/dev/full") if full else path, mode, *rest, **more)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_on_a_full_disk)
            done = evaluate(*command, "-w", work)
        named = re.escape(f"{tmp_path}/") + r"\S*" + re.escape(name.removesuffix(".part"))
        assert done.status == 1 and re.search(f"{named} cannot be written .*Free some space.*--reuse", done.err)
    done = evaluate(*command, "-w", work)
    assert (done.status, done.loads) == (0, 0) and results(max(work.iterdir())) == results(unbroken)
