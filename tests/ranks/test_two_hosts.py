"""Two hosts, made as network namespaces, and the link between them cut. ``make two-hosts`` runs this file."""

import contextlib
import json
import subprocess
import sys

import psutil
import pytest

from abreast import SamplingParams

from support.hosts import background, ray_environment, ray_node, two_hosts
from support.processes import run
from support.ranks import alive, eventually, workers

pytestmark = pytest.mark.slow
TIMEOUT = 16
PARAMS = {"seed": 1, "max_tokens": 20, "logprobs": 1, "ignore_eos": True}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
CLIENT = f"""
import json, sys, time
from abreast import LLM, AbreastError, SamplingParams

options = dict(json.loads(sys.argv[2]), device="cpu", tensor_parallel_size=2, distributed_timeout_seconds={TIMEOUT})
llm = LLM(sys.argv[1], **options)
reply = llm.generate("a", SamplingParams(**{PARAMS}))[0].outputs[0]
stream = llm.stream("b", SamplingParams(max_tokens=900, ignore_eos=True))
next(stream)
print(json.dumps([reply.token_ids, reply.cumulative_logprob]), flush=True)
input()
began = time.monotonic()
try:
    list(stream)
except AbreastError as error:
    print(json.dumps([time.monotonic() - began, str(error)]), flush=True)
"""


@pytest.mark.parametrize("through", ["ray", "nnodes"])
def test_one_model_runs_on_both_and_a_cut_link_is_named(llm, tiny, through):
    with contextlib.ExitStack() as stack:
        (alpha, beta), env = stack.enter_context(two_hosts()), stack.enter_context(ray_environment())

        def client(host, **options):
            command = [*host.prefix, sys.executable, "-c", CLIENT, tiny, json.dumps(options)]
            return stack.enter_context(background(command, env, **PIPES))

        if through == "ray":
            head = f"--head --port=6379 --include-dashboard=false --num-cpus=1 --node-ip-address={alpha.address}"
            stack.enter_context(ray_node(head, env, alpha.prefix))
            joining = f"--address={alpha.address}:6379 --num-cpus=1 --node-ip-address={beta.address}"
            far = stack.enter_context(ray_node(joining, env, beta.prefix))
            env |= {"RAY_ADDRESS": f"{alpha.address}:6379"}
            first = client(alpha, distributed_executor_backend="ray")
        else:
            layout = {"nnodes": 2, "dist_init_addr": f"{alpha.address}:29500"}
            far = psutil.Process(client(beta, node_rank=1, **layout).pid)
            first = client(alpha, **layout)

        alone = llm.generate("a", SamplingParams(**PARAMS))[0].outputs[0]
        assert json.loads(first.stdout.readline() or first.stderr.read()) == [alone.token_ids, alone.cumulative_logprob]
        ((rank, worker),) = workers(far).items()
        beta.ip("link set wire down")
        out, err = first.communicate("\n", timeout=4 * TIMEOUT)
        seconds, message = json.loads(out)
        print(f"after {seconds:.0f} s: {message}")
        assert message.startswith(f"Rank {rank} on beta ({beta.address}) gave no sign of life"), err
        assert "could not be restarted" in message and seconds < 2 * TIMEOUT
        eventually(lambda: not alive(worker), 3 * TIMEOUT)


def test_a_script_runs_on_both(tmp_path):
    (tmp_path / "script.py").write_text(
        "import abreast.distributed\nworld = abreast.distributed.init()\nprint(world.all_gather(world.local_rank))"
    )
    with two_hosts() as (alpha, beta):
        launch = [
            sys.executable,
            "-m",
            "abreast",
            "launch",
            "--nproc_per_node=2",
            f"--ips={alpha.address},{beta.address}",
        ]
        with background([*beta.prefix, *launch, "script.py"], cwd=tmp_path, **PIPES) as far:
            near = run([*alpha.prefix, *launch, "script.py"], cwd=tmp_path)
            lines = sorted((near.stdout + far.communicate()[0]).splitlines())
    assert lines == [f"[rank {rank}] [0 1 0 1]" for rank in range(4)], near.stderr
