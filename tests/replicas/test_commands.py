"""The server and the commands, over two replicas."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from abreast.engine.replica import Replica
from abreast.runner.ranks import group

from support.datasets import write_data, write_lines
from support.hosts import ray_environment
from support.processes import in_process, python
from support.ranks import eventually, workers
from support.replicas import killed
from support.server import serving

pytestmark = pytest.mark.slow
BODY = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "allowed_token_ids": list(range(97, 123))}


def test_a_server_streams_through_a_death_and_tells_the_truth(tiny, llm, monkeypatch):
    def stream(prompt):
        return "".join(event["choices"][0]["text"] for event in server.events("/v1/completions", prompt=prompt, **BODY))

    def health():
        return json.loads(server.call("/health").text).get("replicas")

    def metric(name):
        return [float(it) for it in re.findall(rf"^abreast:{name}{{.*}} (\S+)$", server.call("/metrics").text, re.M)]

    monkeypatch.setattr(group, "MOST_RESTARTS", 1)
    with serving(tiny, {"data_parallel_size": 2, "speculative_config": False}) as server:
        server.llm._engine.run_worst_step()
        whole = list(map(stream, "abcd"))
        with killed(server.llm, 0, after_steps=10), ThreadPoolExecutor(4) as threads:
            assert list(threads.map(stream, "abcd")) == whole
            assert health() == ["restarting", "up"] and metric("replica_up") == [0, 1]
        assert health() == ["up", "up"] and metric("replica_failures_total") == [1, 0]
        assert metric("requests_moved_total")[0] >= 1 and metric("replica_requests") == [0, 0]
        assert server.metric("generation_tokens_total") == 8 * 40 and server.metric("request_success_total") == 8
        assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0

        workers(replica=0)[0].kill()  # while idle, and once too often
        eventually(lambda: health() == ["down", "up"])
        assert stream("a") == whole[0]
        monkeypatch.setattr(group, "MOST_RESTARTS", 0)
        workers(replica=1)[0].kill()
        assert "All 2 replicas were given up" in server.error("/v1/completions", {"prompt": "a"}, 500)["message"]
        assert "SIGKILL" in server.error("/health", None, 503)["message"]


@pytest.mark.parametrize("command", ["generate", "run-batch", "eval", "bench"])
def test_a_command_fills_every_replica_and_gives_the_results_of_one(tiny, tmp_path, capsys, monkeypatch, command):
    def run(replicas):
        out, prompts = tmp_path / f"out{replicas}.jsonl", [f"prompt {index}" for index in range(16)]
        if command == "generate":
            lines = write_lines(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
            arguments = [tiny, "-i", tmp_path / "in.jsonl", "-o", out, "--max-tokens", 20]
        elif command == "run-batch":
            request = {"method": "POST", "url": "/v1/completions"}
            lines = [request | {"custom_id": it, "body": BODY | {"prompt": it}} for it in prompts]
            write_lines(tmp_path / "in.jsonl", lines)
            arguments = ["--model", tiny, "-i", tmp_path / "in.jsonl", "-o", out]
        elif command == "eval":
            arguments = ["--models", tiny, "--datasets", "mmlu_ppl", "--data-dir", write_data(tmp_path / "data", 16)]
            arguments += ["-w", tmp_path / f"work{replicas}"]
        else:
            arguments = ["throughput", "--model", tiny, "--num-prompts", 16, "--input-len", 8, "--output-len", 20]
        flags = ["--device", "cpu", "--seed", 1, "--max-num-seqs", 4 if command == "eval" else 2, "-dp", replicas]
        done = in_process(capsys, command, *arguments, *flags)
        assert done.returncode == 0, done.stderr
        if command == "eval":
            return sorted(line for file in tmp_path.glob(f"work{replicas}/**/*.jsonl") for line in file.open())
        text = out.read_text() if out.exists() else done.stdout
        return re.findall(r'"text": ?"(?:[^"\\]|\\.)*"|output tokens: +\d+', text)

    most, queue = [0, 0], Replica._queue

    def counting(replica, request):
        queue(replica, request)
        most[replica.index] = max(most[replica.index], sum(it.width for it in replica._open))

    monkeypatch.setattr(Replica, "_queue", counting)
    alone = run(1)
    assert alone and run(2) == alone
    assert min(most) > 0 and sum(most) > (8 if command == "eval" else 4), "more than one engine's window was open"


OVER_RAY = """
    import json, sys, psutil, ray
    from abreast import LLM, SamplingParams

    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    def texts(llm):
        return [output.outputs[0].token_ids for output in llm.generate(list("abcd"), params)]

    results = [texts(LLM(sys.argv[1], device="cpu"))]
    with LLM(sys.argv[1], device="cpu", data_parallel_size=2, distributed_executor_backend="ray") as llm:
        results.append(texts(llm))
        family = psutil.Process().children(recursive=True)
        next(it for it in family if it.status() != "zombie" and "rank=0" in it.cmdline()).kill()
        results.append(texts(llm))
        while any(replica.state == "restarting" for replica in llm._engine.replicas):
            llm._engine.step()
        results.append(texts(llm))
        states = sorted((replica.failures, replica.state) for replica in llm._engine.replicas)
    print(json.dumps([results, states, ray.is_initialized()]))
"""


def test_ray_places_the_replicas_and_places_a_dead_one_again(tiny):
    with ray_environment() as env:
        done = python(OVER_RAY, tiny, env=env | {"RAY_ADDRESS": "local"})
    results, states, still_open = json.loads(done.stdout.splitlines()[-1])
    assert results == results[:1] * 4 and states == [[0, "up"], [1, "up"]] and not still_open
