"""`make gpu-check` itself: it must not be what fails when a GPU is at hand."""

import getpass
import json
import os
import socket
import sys
from pathlib import Path

import pytest

from gpu_check import suites
from gpu_check.worker import Trial
from support.processes import run

ROOT = Path(__file__).parents[2]
CHECKS = """
import getpass, os, signal, socket, time
from gpu_check.worker import Skipped

def machine(trial): trial.record(free_gib=16, versions={"torch": "2.11.0+cu130"})
def passes(trial): trial.figure("share", 0.5, target=0.4)
def fails(trial):
    trial.expect(False, "A kernel is off.")
    raise OSError(f"{__file__} of {getpass.getuser()} on {socket.gethostname()} at 10.1.2.3")
def crashes(trial): trial.record(got_to=1); os.kill(os.getpid(), signal.SIGSEGV)
def hangs(trial): time.sleep(600)
def skips(trial): raise Skipped("It takes two.")
def terminates(trial): os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)
def slow_at_first(trial):
    if not os.path.exists(mark := __file__ + ".began"):
        open(mark, "w").close(); time.sleep(600)
"""
MAIN = """
import sys
from gpu_check import __main__ as command, catalogue, pool
pool.HANG_SECONDS, names = float(sys.argv.pop()), sys.argv.pop().split()
catalogue.MACHINE = catalogue.MACHINE._replace(function="made_up.machine")
catalogue.checks = lambda: [
    catalogue.Check(it, f"made_up.{it.strip('!+')}", gib=99 if "+" in it else 2, alone="!" in it) for it in names
]
sys.exit(command.main())
"""


def check(folder, *arguments):
    paths = [*(ROOT / name for name in ("src", "tests", "benchmarks")), folder]
    command = [sys.executable, *arguments[:2], "--report", folder / "report.json", "--workers", 1, *arguments[2:]]
    done = run(command, env={"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": ""})
    report = json.loads((folder / "report.json").read_text())
    return done, report, {name: result["status"] for name, result in report["checks"].items()}


def made_up(folder, names, seconds=100, hang=100):
    (folder / "made_up.py").write_text(CHECKS)
    return check(folder, "-c", MAIN, "--seconds", seconds, names, hang)


def test_it_goes_on_after_a_failure_and_a_crash_and_keeps_nothing_private(tmp_path):
    done, report, statuses = made_up(tmp_path, "fails crashes skips passes+ passes")
    assert list(statuses.values()) == ["passed", "failed", "crashed", "skipped", "skipped", "passed"]
    assert (done.returncode, report["outcome"], report["failed"]) == (1, "failed", ["fails", "crashes"])
    assert report["figures"] == {"share": {"value": 0.5, "target": 0.4}} and "2.11.0+cu130" in str(report["versions"])
    crash, failure = (report["checks"][name] for name in ("crashes", "fails"))
    assert crash["got_to"] == 1 and "SIGSEGV" in crash["detail"] and "in crashes" in crash["detail"]
    assert failure["detail"].startswith("A kernel is off. OSError: .../made_up.py of <user> on <host> at <address>")
    private = tmp_path.name, str(ROOT), f" {getpass.getuser()} ", f" {socket.gethostname()} "
    assert not [text for text in private if text in json.dumps(report)]


def test_told_to_end_it_says_what_it_did_not_reach(tmp_path):
    done, report, statuses = made_up(tmp_path, "terminates passes")
    assert list(statuses.values()) == ["passed", "cut short", "not reached"]
    assert (done.returncode, report["unfinished"]) == (2, ["terminates", "passes"])
    assert "Cut short: terminates\nNot reached: passes\nIncomplete" in done.stdout


def test_it_finds_the_tests_that_reach_the_device_through_a_fixture_of_their_file():
    found = {(file, name) for file, names in suites.parts() for name in names}
    assert ("backends/test_pick.py", "test_masks_and_bans") in found
    assert not {"cuda/test_compiles.py", "cuda/test_gpu_check.py"} & {file for file, _ in found}


@pytest.mark.slow
def test_those_tests_import_no_package_that_a_machine_with_a_gpu_often_lacks():
    done = suites.run_pytest(sorted({file for file, _ in suites.parts()} - set(suites.NEEDS)), "cpu", rehearsal=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_hang_is_ended_and_shown(tmp_path):
    _, report, statuses = made_up(tmp_path, "hangs passes", hang=5)
    assert list(statuses.values()) == ["passed", "hung", "passed"] and "in hangs" in report["checks"]["hangs"]["detail"]


@pytest.mark.slow
def test_timings_come_halfway_and_then_the_rest_until_the_time_is_up(tmp_path):
    done, _, statuses = made_up(tmp_path, "slow_at_first hangs skips passes!", seconds=14)
    assert list(statuses.values()) == ["passed", "passed", "cut short", "not reached", "passed"]
    assert done.stdout.index("passed     passes!") < done.stdout.index("passed     slow_at_first")


@pytest.mark.slow
def test_with_no_gpu_the_report_says_so(tmp_path):
    done, report, statuses = check(tmp_path, "-m", "gpu_check")
    assert (done.returncode, report["failed"]) == (1, ["machine"]) and "sees 0 GPUs" in done.stdout
    assert len(report["unfinished"]) == len(statuses) - 1 > 100 and report["versions"]["torch"]


@pytest.mark.slow
def test_the_rehearsal_runs_a_check_of_each_kind(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    # The interpreter multiplies with NumPy, so the bits would follow the kernels that OpenBLAS picks for this CPU.
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    done, report, statuses = check(tmp_path, "-m", "gpu_check", "--rehearse")
    assert done.returncode == 0 and set(statuses.values()) == {"passed"} and len(statuses) == 11, done.stdout
    assert sorted(it["target"] for it in report["figures"].values() if "target" in it) == [0.8, 0.9]
    model = report["checks"]["model: llama-8b, i4, float16"]
    assert all(model["graphs_replayed"].values()) and model["steps_in_flight"] == 2
    assert model["kernel_times"] and 0 < model["errors"][0]["error"][0] < 0.01


@pytest.fixture
def trial(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return Trial(lambda message: None, tmp_path, {"bfloat16": False})


@pytest.mark.slow
def test_a_kernel_that_is_one_percent_off_fails(trial, monkeypatch):
    from abreast.backends.cuda.kernels import matmul

    from gpu_check import kernels

    monkeypatch.setattr(matmul, "matmul", lambda *given, right=matmul.matmul, **named: right(*given, **named) * 1.01)
    with pytest.raises(AssertionError, match="too far off"):
        kernels.matmul(trial, "dense", "float16")


@pytest.mark.slow
def test_an_engine_that_has_fallen_back_fails(trial, tiny, monkeypatch):
    from abreast.backends.cuda.self_test import SelfTest

    from gpu_check.engines import engine, fully_tuned

    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"rope"})
    with engine(trial, tiny, max_model_len=32, max_num_seqs=1) as llm, fully_tuned(trial, llm):
        pass
    assert "'attention'" in trial.faults[0] and "'rope'" not in trial.faults[0]
    assert trial.faults[1:] == ["No step is planned ahead.", "No decoding step replayed a CUDA graph."]
