"""Ranks under a real Ray, on loopback. Each Ray runs in processes of its own."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import abreast as package

from support.hosts import background, ray_environment, ray_node
from support.processes import COMMAND, abreast, python, refusal, run
from support.ranks import alive, eventually, free_port, listening, workers

RAY = ["--distributed-executor-backend", "ray", "--device", "cpu"]
BENCH = ["bench", "throughput", "--num-prompts", 2, "--input-len", 8, "--output-len", 4, "--tensor-parallel-size", 2]
pytestmark = pytest.mark.slow


@pytest.fixture
def env():
    with ray_environment() as variables:
        yield variables


@pytest.fixture(scope="module")
def cluster():
    """One node with two CPUs and one make-believe GPU."""
    with ray_environment() as variables:
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        port = free_port()
        with ray_node(f"--head --port={port} --num-cpus=2 --num-gpus=1 --include-dashboard=false", variables) as node:
            yield variables, port, node


def test_bench_starts_a_local_ray_from_a_folder_with_a_stale_package(tiny, tmp_path, env):
    (tmp_path / "abreast").mkdir()
    (tmp_path / "abreast/__init__.py").write_text("raise SystemExit('stale')")
    (Path(env["RAY_TMPDIR"]) / "ray").mkdir()
    (Path(env["RAY_TMPDIR"]) / "ray/ray_current_cluster").write_text(
        f"127.0.0.1:{free_port()}"
    )  # of one that has ended
    command = [Path(sys.executable).with_name("abreast"), *BENCH, "--model", tiny, *RAY]
    done = run(command, cwd=tmp_path, env=env)
    assert "Total num output tokens:  8" in done.stdout and "over gloo" in done.stderr, done.stderr


def test_a_local_ray_keeps_to_loopback_and_goes_with_a_killed_parent(tiny, env):
    with background(
        [*COMMAND, "chat", tiny, "-tp", 2, *RAY], env, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as chat:
        next(line for line in chat.stderr if "memory plan" in line)
        parent = psutil.Process(chat.pid)
        family = parent.children(recursive=True)
        assert listening([parent, *family]) == {"127.0.0.1"}
        workers(parent)[1].suspend()
        # Ray's own two agents go on for a minute or two, trying to report the death to the part that died.
        agents = [
            each
            for each in family
            if alive(each) and re.search(r"Agent|(agent|agent/main)\.py", str(each.cmdline()[:3]))
        ]
        chat.kill()
        eventually(lambda: not any(alive(each) for each in family if each not in agents))
        for each in filter(alive, agents):
            each.kill()
        assert len(agents) <= 2


def test_the_callers_own_copy_is_what_runs(tiny, tmp_path, cluster):
    """As from a source checkout that the cluster has never seen. Its ranks would otherwise differ in their code."""
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "src/abreast")
    path = copy / "backends/cpu/executor.py"
    path.write_text(path.read_text().replace('f"cpu (', 'f"edited ('))
    stages = [*BENCH[:-2], "--pipeline-parallel-size", 2]
    done = run([*COMMAND, *stages, "--model", tiny, *RAY], cwd=tmp_path / "src", env=cluster[0])
    assert "in stages of 1 and 1 layers" in done.stderr, done.stderr
    assert done.returncode == 0 and "2 ranks of edited (" in done.stderr and "local Ray" not in done.stderr, done.stderr


def test_rays_own_process_does_not_import_abreast(tmp_path):
    from ray import cloudpickle

    from abreast.runner.ranks.ray_cluster import _make_task

    (tmp_path / "task").write_bytes(cloudpickle.dumps(_make_task()))
    python("import pickle, sys; sys.modules['abreast'] = None; pickle.load(open(sys.argv[1], 'rb'))", tmp_path / "task")


RECOVERS = """
    import json, os, signal, sys, psutil, ray
    from abreast import LLM, SamplingParams

    ray.init(address=sys.argv[2])
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, allowed_token_ids=list(range(97, 123)))
    texts = ["".join(LLM(sys.argv[1], device="cpu").stream("a", params))]
    options = dict(device="cpu", tensor_parallel_size=3, worker_use_ray=True, distributed_timeout_seconds=20)
    with LLM(sys.argv[1], **options) as llm:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            stream = llm.stream("a", params)
            head = next(stream) + next(stream)
            family = psutil.Process(int(sys.argv[3])).children(recursive=True)
            next(it for it in family if it.status() != "zombie" and "rank=1" in it.cmdline()).send_signal(number)
            texts.append(head + "".join(stream))
    groups = [group["state"] for group in ray.util.placement_group_table().values()]
    print(json.dumps([texts, ray.is_initialized(), sorted(set(groups))]))
"""


def test_in_the_users_own_session_more_ranks_than_cpus_recover_and_leave_nothing(tiny, cluster):
    env, port, node = cluster
    done = python(RECOVERS, tiny, f"localhost:{port}", node.pid, env=env)
    texts, still_open, groups = json.loads(done.stdout.splitlines()[-1])
    assert texts == texts[:1] * 3 and done.stderr.count("Restarting") == 2 and still_open and groups == ["REMOVED"]
    eventually(lambda: not workers(node), 10)


def test_too_few_gpus_give_what_is_needed_and_what_each_node_has(tiny, cluster):
    env, port, _ = cluster
    flags = "-p a -tp 2 --distributed-executor-backend ray --distributed-timeout-seconds 2".split()  # noqa: SIM905
    message = refusal(abreast("generate", tiny, *flags, env=env | {"RAY_ADDRESS": f"localhost:{port}"}))
    assert "within 2 s for 2 ranks of 1 GPU each: 127.0.0.1 has 1 free of 1" in message


def test_a_ray_that_is_not_there_is_named(tiny, tmp_path, env):
    def attempt(**variables):
        return refusal(
            abreast("generate", tiny, "-p", "a", *RAY, "--distributed-timeout-seconds", 1, env=env | variables)
        )

    assert "No Ray cluster answers at 127.0.0.1" in attempt(RAY_ADDRESS=f"127.0.0.1:{free_port()}")
    assert "ray job submit" in attempt(RAY_ADDRESS="ray://127.0.0.1:1")
    (tmp_path / "ray.py").write_text("raise ImportError('No module named ray')")
    assert "abreast[cluster]" in attempt(PYTHONPATH=tmp_path)


WATCH = """
import os, sys

def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        place = arguments[1] if event == "socket.connect" else arguments
        if isinstance(place, tuple):
            with open(os.environ["CALLS"], "a") as calls:
                print(place[0], file=calls)

sys.addaudithook(watch)
"""


def test_a_local_ray_calls_nothing_outside(tiny, tmp_path, env):
    """In a network namespace that has only loopback, where each Python process notes what it tries to reach."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("a network namespace cannot be made here: that takes root and iproute2")
    (Path(env["HOME"]) / "ray_bootstrap_config.yaml").unlink()
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    env |= {
        "CALLS": tmp_path / "calls",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    }
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    done = run([*isolated, *COMMAND, "generate", tiny, "-p", "a", "--max-tokens", 2, *RAY], env=env)
    assert done.returncode == 0 and "starting a local Ray" in done.stderr, done.stderr
    hosts = set((tmp_path / "calls").read_text().split())
    assert "127.0.0.1" in hosts and hosts <= {"127.0.0.1", "localhost", "::1", socket.gethostname()}
