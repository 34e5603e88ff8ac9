"""However a batch is stopped, the same command ends it as an unbroken run would, and no other command harms it."""

import io
import json
import os
import random
import re
import signal
import sys
import threading

import pytest

from abreast.batch.journal import Journal
from abreast.core.step import NOT_FINITE
from abreast.engine.engine import Engine
from abreast.scheduler.scheduler import Scheduler

from support.checkpoints import edit_json
from support.processes import COMMAND, refusal, run
from support.ranks import eventually

COUNT = 12
LINES = [{"prompt_token_ids": [5, index], "max_tokens": 4, "temperature": 1} for index in range(COUNT)]
LINES[0] |= {"max_tokens": 200}
FLAGS = ["--max-num-seqs", 2, "--ignore-eos"]
STOPPED_AT_A_STEP = """
import os, sys, threading, time
from abreast.cli.main import main
from abreast.engine.engine import Engine

log, last_step, delay, number = open(sys.argv[1], "w", buffering=1), int(sys.argv[2]), *map(float, sys.argv[3:5])
step, submit, steps, lines = Engine.step, Engine.submit, [], []

def counted_step(engine):
    if len(lines) > 8:  # more than can be open at once
        steps.append(None)
    if len(steps) == last_step:
        threading.Timer(delay, os.kill, (os.getpid(), int(number))).start()
    if len(steps) > last_step + 10:
        time.sleep(0.1)  # so that the signal comes before the end
    step(engine)

def logged_submit(engine, request, flow):
    print(request.first.tokens[1], file=log)
    lines.append(None)
    submit(engine, request, flow)

Engine.step, Engine.submit = counted_step, logged_submit
sys.exit(main(sys.argv[5:]))
"""


def kept(journal):
    """The indices of the lines that have a receipt."""
    return set(map(int, re.findall(rb"^\[(\d+), \d+\]\n", journal.read_bytes(), re.M))) if journal.exists() else set()


@pytest.fixture
def computed(monkeypatch):
    """The indices of the lines that have reached an engine."""
    indices, submit = [], Engine.submit
    monkeypatch.setattr(
        Engine, "submit", lambda self, it, flow: (indices.append(it.first.tokens[1]), submit(self, it, flow))
    )
    return indices


@pytest.fixture
def interrupt(monkeypatch):
    """Makes the next run's engine fail once five results are kept, while the long first line is still open."""
    step, append, results = Engine.step, Journal.append, []

    def failing_step(engine):
        if len(results) >= 5:
            monkeypatch.setattr(Engine, "step", step)
            raise MemoryError
        if any(request.generated > 100 for request in engine._open):  # wait for the other thread
            eventually(lambda: len(results) >= 5 or engine._inbox or len(engine._open) > 1)
        step(engine)

    monkeypatch.setattr(Engine, "step", failing_step)
    monkeypatch.setattr(Journal, "append", lambda *given, **more: results.append(append(*given, **more)))


@pytest.fixture
def unfinished(command, write_lines, tmp_path, interrupt):
    """The arguments of a run that has stopped."""
    arguments = ["generate", "-i", write_lines(LINES), "-o", tmp_path / "out", *FLAGS]
    done = command(*arguments)
    assert "MemoryError" in refusal(done) and "run the same command again" in done.stderr
    return arguments


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generate", "run-batch"])
def test_killed_at_random_moments_it_gives_the_bytes_of_an_unbroken_run(command, tiny, write_lines, tmp_path, name):
    chance = random.Random(name)
    bodies = [{"max_tokens": chance.randint(1, 40), "temperature": 1, "logprobs": 1} for _ in range(200)]
    lines = [{"prompt_token_ids": [5, index], **body} for index, body in enumerate(bodies)]
    if name == "run-batch":
        bodies = [{"prompt": [5, index], **body} for index, body in enumerate(bodies)]
        lines = [{"custom_id": str(index), "url": "/v1/completions", "body": it} for index, it in enumerate(bodies)]
    flags = ["-i", write_lines(lines), "--seed", 3, "--max-num-seqs", 4, "--ignore-eos"]
    out, journal, log = tmp_path / "out", tmp_path / "out.journal", tmp_path / "log"
    unbroken = command(name, *flags, "-o", "-").stdout.encode()
    assert unbroken.count(b"\n") == 200

    ends = [
        (signal.SIGKILL, -9),
        (signal.SIGINT, 130),
        (signal.SIGKILL, -9),
        (signal.SIGTERM, 143),
        (signal.SIGKILL, -9),
    ]
    for number, status in [*ends, (0, 0)]:
        before, moment = kept(journal), [chance.randint(1, 60) if number else 10**9, chance.random() / 200]
        script = [sys.executable, "-c", STOPPED_AT_A_STEP, log, *moment, int(number)]
        done = run([*script, name, tiny, "--device", "cpu", *flags, "-o", out])
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        assert ("stopped, with" in done.stderr) == (status > 0)
        submitted = list(map(int, log.read_text().split()))
        assert before.isdisjoint(submitted) and unbroken.startswith(out.read_bytes())
        if number:
            assert kept(journal) >= before | set(range(out.read_bytes().count(b"\n")))
            assert len(set(submitted) - kept(journal)) <= 8 < len(submitted), "only the open lines may be lost"
            with journal.open("ab") as file:
                file.write(unbroken[: chance.randint(0, 50)])  # as if it had died in the middle of a write
    assert out.read_bytes() == unbroken and not journal.exists()


def test_results_behind_a_long_line_are_kept_and_unseeded_lines_draw_the_same(unfinished, command, tmp_path, computed):
    out, journal = tmp_path / "out", tmp_path / "out.journal"
    before, copy = kept(journal), journal.read_bytes()
    assert len(before) >= 5 and 0 not in before
    computed.clear()
    assert f"resuming: {len(before)} of {COUNT}" in command(*unfinished).stderr
    assert sorted(computed) == sorted(set(range(COUNT)) - before) and not journal.exists()
    first = out.read_bytes()

    journal.write_bytes(copy[: copy.index(b"]\n") + 2])  # the same run, had it stopped after one result
    out.write_bytes(first[:100])
    assert command(*unfinished, "--max-num-seqs", 7, "--num-threads", 1).returncode == 0 and out.read_bytes() == first
    assert command(*unfinished).returncode == 0 and out.read_bytes() != first  # a finished file is replaced


def test_another_run_is_refused_and_changes_nothing(unfinished, command, write_lines, folder, tmp_path):
    (tmp_path / "out").write_text("the first results")
    (tmp_path / "link").symlink_to("out")
    files = {path: path.read_bytes() for path in tmp_path.glob("out*")}
    edit_json(folder / "generation_config.json", top_k=3)
    batch = write_lines([{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}], "batch")
    others = {
        "the input's hash": command(*unfinished, "-i", write_lines(LINES[::-1], "other"), "-o", tmp_path / "link"),
        "--top-p was None, and is 0.5": command(*unfinished, "--top-p", 0.5),
        "--seed": command(*unfinished, "--seed", 1),
        "--raw": command(*unfinished, "--raw"),
        "the command was 'generate'": command("run-batch", "-i", batch, "-o", tmp_path / "out"),
        "input's hash was": command("generate", "-p", "a", "-o", tmp_path / "out"),
        "--max-model-len": command(*unfinished, "--max-model-len", 64),
        "checkpoint": command(*unfinished, "--load-format", "dummy"),
        "generation config": command(*unfinished, model=folder),
        "chat template": command(*unfinished, "--chat-template", "{{ messages }}"),
    }
    for named, done in others.items():
        assert named in refusal(done) and str(tmp_path / "out.journal") in refusal(done)
    assert {path: path.read_bytes() for path in tmp_path.glob("out*")} == files


def test_a_copy_of_the_model_and_of_the_input_resume_it(unfinished, command, folder, tmp_path, monkeypatch):
    saved = (tmp_path / "in.jsonl").read_text().replace("\n", "\r\n\r\n").encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    done = command(*unfinished, "-i", "-", model=folder)
    assert done.returncode == 0 and "resuming" in done.stderr


def test_a_default_context_is_that_of_the_stopped_run(command, write_lines, tmp_path, interrupt):
    arguments = ["generate", "-i", write_lines(LINES), "-o", tmp_path / "out", *FLAGS]
    assert command(*arguments, "--max-model-len", 150).returncode == 1
    assert command(*arguments).returncode == 0
    assert len(json.loads((tmp_path / "out").read_text().split("\n")[0])["outputs"][0]["token_ids"]) == 148


def test_two_runs_do_not_share_an_output(unfinished, command, tmp_path):
    running = Journal(tmp_path / "out.journal", "")
    before = running.path.read_bytes()
    assert "Another run is writing" in refusal(command(*unfinished))
    running.close()
    assert running.path.read_bytes() == before


def test_a_run_to_stdout_resumes_from_the_cache(command, write_lines, empty_disk_cache, interrupt, computed):
    arguments = ["generate", "-i", write_lines(LINES), "--seed", 1, *FLAGS]
    assert command(*arguments).returncode == 1
    (journal,) = empty_disk_cache.glob("batches/*")
    before, running = kept(journal), Journal(journal, "")
    unbroken = command(*arguments)
    assert "an identical one is running" in unbroken.stderr and len(unbroken.results) == COUNT
    running.close()
    assert "resuming" not in command(*arguments, "--top-k", 2).stderr and kept(journal) == before
    computed.clear()
    assert command(*arguments).stdout == unbroken.stdout and len(computed) == COUNT - len(before) < COUNT
    assert not list(empty_disk_cache.glob("batches/*"))


@pytest.mark.slow
def test_a_reader_that_stalls_holds_up_no_result(command, write_lines, tmp_path, empty_disk_cache):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []

    def read_once_all_are_kept():
        with pipe.open("rb") as file:
            eventually(lambda: any(len(kept(it)) == COUNT for it in empty_disk_cache.glob("batches/*")))
            read.extend(file)

    (reader := threading.Thread(target=read_once_all_are_kept, daemon=True)).start()
    lines = [line | {"padding": "x" * 100_000} for line in LINES]
    assert command("generate", "-i", write_lines(lines), "-o", pipe, *FLAGS).returncode == 0
    reader.join()
    assert len(read) == COUNT


def test_a_run_that_has_no_result_yet_leaves_the_old_file_and_no_journal(command, write_lines, tmp_path):
    (tmp_path / "out").write_text("old")
    assert command("generate", "-i", write_lines(LINES), "-o", tmp_path / "out", "--max-memory", "1MiB").returncode == 1
    assert [path.read_text() for path in tmp_path.glob("out*")] == ["old"]


def test_stdin_is_not_overwritten_either(command, write_lines, monkeypatch):
    with (path := write_lines(LINES)).open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "would be lost" in refusal(command("generate", "-i", "-", "-o", path))


def test_an_overflow_is_a_result_and_does_not_stop_the_run(command, write_lines, monkeypatch):
    commit = Scheduler.commit

    def overflowing(scheduler, plan, picked):
        runs = commit(scheduler, plan, picked)
        return [it._replace(failure=NOT_FINITE) if it.sequence.tokens[1] == 1 else it for it in runs]

    monkeypatch.setattr(Scheduler, "commit", overflowing)
    done = command("generate", "-i", write_lines(LINES[1:4]), *FLAGS)
    assert ["error" in result for result in done.results] == [True, False, False] and "overflowed" in refusal(done)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_output_names_the_path_and_loses_nothing(command, write_lines, empty_disk_cache):
    arguments = ["generate", "-i", write_lines(LINES), *FLAGS]
    message = refusal(command(*arguments, "-o", "/dev/full"))
    assert re.search("/dev/full cannot be written .*Free some space.*same command again", message)
    assert "resuming" in command(*arguments).stderr


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_writes_that_fail_in_a_real_process(command, tiny, write_lines, tmp_path, empty_disk_cache):
    flags = ["-i", write_lines([line | {"padding": "x" * 1000} for line in LINES]), "--seed", 1, *FLAGS]
    unbroken, whole = command("generate", *flags).stdout, [*COMMAND, "generate", tiny, "--device", "cpu", *flags]

    done = run(["sh", "-c", 'ulimit -f 12; exec "$@"', "sh", *whole, "-o", tmp_path / "out"])
    assert f"{tmp_path / 'out.journal'} cannot be written" in refusal(done) and "ulimit" in refusal(done)
    assert "resuming" in command("generate", *flags, "-o", tmp_path / "out").stderr
    assert (tmp_path / "out").read_text() == unbroken

    done = run(["sh", "-c", '"$@" > /dev/full', "sh", *whole])
    assert re.search(r"stdout.* cannot be written .*Free some space", refusal(done))
