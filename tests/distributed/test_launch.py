"""Users' scripts: under our launcher on one host and on several, under torchrun, and when a rank fails."""

import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch

from abreast.cli.main import main

from support.hosts import background
from support.processes import COMMAND, abreast, refusal, run
from support.ranks import alive, eventually, free_port, listening

CHECKS = Path(__file__).parent.parent / "support/collectives.py"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def script(body, start="world = abreast.distributed.init()"):
    Path("script.py").write_text(f"import os, sys, time, abreast.distributed\n{start}\n{textwrap.dedent(body)}")
    return "script.py"


def on_nodes(count, path, present=None):
    """One rank on each of several nodes, all on loopback."""
    flags = ["launch", "--nnodes", count, "--master", f"127.0.0.1:{free_port()}"]
    nodes = [
        subprocess.Popen(list(map(str, [*COMMAND, *flags, "--rank", n, path])), text=True, **PIPES)
        for n in present or range(count)
    ]
    return [(*node.communicate(), node.returncode) for node in nodes]


def test_collectives_over_shared_memory():
    done = abreast("launch", "--nproc-per-node", 3, CHECKS)
    assert (done.stdout.count("all is well"), done.returncode) == (3, 0), done.stderr


@pytest.mark.slow
def test_collectives_over_several_nodes():
    for out, err, status in on_nodes(3, CHECKS):
        assert status == 0 and "all is well" in out, err


@pytest.mark.slow
def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    # torchrun's own store listens on every address, so it gets a network of its own.
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if run(["sh", "-c", "unshare -rn ip link set lo up"]).returncode:
        pytest.skip("a network namespace cannot be made here")
    done = run([*private, *torchrun, script("sys.stdout.write(f'{world.all_gather(world.local_rank)}\\n')")])
    assert done.stdout == "[0 1]\n" * 2, done.stderr


def test_paddles_flags_a_log_a_rank_and_the_scripts_own_arguments(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "torch.py").write_text("raise ImportError")
    path = script("print('你好', world.all_reduce(1), os.environ['PADDLE_TRAINER_ID'], sys.argv[1:], end='')")
    done = abreast(
        "launch", "--gpus", "0,1", "--log_dir=mine", path, "--log_dir", "x", "-h", env={"PYTHONPATH": tmp_path}
    )
    lines = [f"你好 2 {rank} ['--log_dir', 'x', '-h']" for rank in range(2)]
    assert [(tmp_path / f"mine/workerlog.{rank}").read_text() for rank in range(2)] == lines
    assert sorted(done.stdout.splitlines()) == [f"[rank {rank}] {line}" for rank, line in enumerate(lines)]


@pytest.mark.parametrize(("gpus", "flags", "count"), [(0, [], 1), (4, [], 4), (4, ["--nproc_per_node", "2"], 2)])
def test_by_default_one_process_a_gpu(monkeypatch, capsys, gpus, flags, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(
        "abreast.distributed.launch.run_ranks", lambda command, variables, logs, share_memory: len(variables)
    )
    assert main(["launch", *flags, script("")]) == count
    if gpus:
        assert main(["launch", "--nproc-per-node=5", "script.py"]) == 1
        assert "need 5 GPUs, and torch sees 4" in capsys.readouterr().err


def test_the_failing_ranks_error_comes_first_and_the_others_are_stopped():
    body = """
        if world.rank == 2:
            time.sleep(0.2)
            raise ZeroDivisionError("the real cause")
        time.sleep(600) if world.rank == 3 else world.barrier()
    """
    done = abreast("launch", "--nproc-per-node", 4, script(body))
    lines = done.stderr.splitlines()
    assert done.returncode == 1 and lines[0].startswith("[rank 2] Traceback") and done.stderr.count("Traceback") == 1
    assert lines[-5] == "[rank 2] ZeroDivisionError: the real cause" and "log/workerlog.2" in lines[-4]
    assert "rank 0 called barrier(), but rank 2 has ended" in lines[-3] and lines[-1] == "  rank 3 was stopped."


@pytest.mark.parametrize(
    ("body", "start", "status", "said"),
    [
        (
            "world.rank or world.all_gather([1])",
            None,
            1,
            "rank 0 called all_gather(int64[1], axis=0), but rank 1 has ended",
        ),
        ("world.rank or world.send(1, 1)", None, 1, "rank 0 called send(int64[], dst=1), but rank 1 has ended"),
        ("", "os.environ['RANK'] == '1' or abreast.distributed.init()", 1, "rank 1 has ended"),
        ("os.kill(os.getpid(), 9) if world.rank else world.barrier()", None, 137, "rank 1 was killed by SIGKILL"),
        pytest.param(
            "time.sleep(600) if world.rank else world.barrier()",
            "world = abreast.distributed.init(3)",
            1,
            "rank 1 did not come within 3 s",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_rank_that_is_missing_is_named(body, start, status, said):
    done = abreast("launch", "--nproc-per-node", 2, script(body, *[start] * bool(start)))
    assert done.returncode == status and said in done.stderr


@pytest.mark.slow
def test_between_nodes_too():
    (_, err, status), _ = on_nodes(2, script("world.rank or world.barrier()"))
    assert status == 1 and "rank 0 called barrier(), but rank 1 has ended" in err
    ((_, err, _),) = on_nodes(3, script("", "abreast.distributed.init(1)"), present=[0])
    assert "ranks 1 and 2 of 3 did not join within 1 s" in err
    ((_, err, _),) = on_nodes(3, "script.py", present=[2])
    assert "rank 0 could not be reached at 127.0.0.1" in err


@pytest.mark.slow
def test_two_ranks_send_on_after_rank_0_and_its_store_have_ended():
    body = """
        if world.rank:
            time.sleep(3)
            print(world.recv(1) if world.rank == 2 else world.send(7, 2))
    """
    outs, errs, _ = zip(*on_nodes(3, script(body)), strict=True)
    assert "[rank 2] 7" in outs[2] and "TCPStore" not in "".join(errs)


def test_a_killed_launcher_takes_its_ranks_along():
    command = [*COMMAND, "launch", "--nproc-per-node", 2, script("print('ready'); time.sleep(600)")]
    with background(command, **PIPES) as launcher:
        launcher.stdout.readline()
        ranks = psutil.Process(launcher.pid).children()
        assert len(ranks) == 2 and not listening(ranks)
        launcher.kill()
        eventually(lambda: not any(map(alive, ranks)), 5)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("missing.py", "no script"),
        ("--nproc-per-node 0 script.py", "from 1 to"),
        ("--nproc-per-nod=2 script.py", "Did you mean '--nproc-per-node'"),
        ("--nnodes 2 script.py", "--master HOST:PORT"),
        ("--nnodes 2 --master 127.0.0.1:9 --rank 2 script.py", "from 0 to 1"),
        ("--master nowhere script.py", "host:port"),
        ("--log-dir script.py/logs script.py", "--log-dir"),
    ],
)
def test_a_bad_command_is_refused(arguments, named):
    script("")
    assert named in refusal(abreast("launch", *arguments.split()))


def test_after_a_call_on_the_wrong_group_no_rank_gets_a_result():
    body = """
        pair = world.subgroup([0, 1])
        for group in (pair if world.rank == 0 else world, world):
            try:
                print("result", group.all_reduce([1]))
            except abreast.distributed.CollectiveError as error:
                print(error)
    """
    done = abreast("launch", "--nproc-per-node", 3, script(body))
    assert done.returncode == 0 and "result" not in done.stdout and "on the group [0, 1]" in done.stdout


def test_a_rank_that_wraps_the_loss_of_another_is_not_blamed():
    body = """
        import atexit
        if world.rank:
            atexit.register(lambda: (os.close(int(os.environ["ABREAST_SEGMENT"].split(":")[0])), time.sleep(0.5)))
            raise ValueError("real cause")
        try:
            world.barrier()
        except Exception as error:
            raise RuntimeError("wrapped") from error
    """
    done = abreast("launch", "--nproc_per_node", 2, "--run_mode", "collective", script(body))
    assert done.stderr.startswith("[rank 1] Traceback") and "rank 0 also failed: RuntimeError: wrapped" in done.stderr


@pytest.mark.parametrize("number", [2, 9])
def test_ranks_under_a_shell_script_may_finish_or_end_with_the_launcher(number):
    script("try:\n    print('ready'); time.sleep(600)\nfinally:\n    time.sleep(0.3); print('saved')")
    Path("run.sh").write_text(f"{sys.executable} script.py; echo done")
    with background([*COMMAND, "launch", "--nproc-per-node", 2, "run.sh"], start_new_session=True, **PIPES) as launcher:
        assert "ready" in launcher.stdout.readline() and "ready" in launcher.stdout.readline()
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(number)
        assert launcher.communicate()[0].count("saved") == (2 if number == 2 else 0)
        eventually(lambda: not any(map(alive, family)), 5)
