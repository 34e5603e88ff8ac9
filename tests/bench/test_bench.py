"""``abreast bench``: what it runs and counts. No test here judges a time."""

import json
import random
import re

import pytest

from abreast.bench.workloads import random_jobs, read_sharegpt
from abreast.cli.main import main

OLD_FLAGS = (
    "--backend vllm --seed 1 --trust-remote-code --dtype half --gpu-memory-utilization 0.8 --enforce-eager -tp 1 "
    "--kv-cache-dtype auto --num-scheduler-steps 8 --use-v2-block-manager --enable-prefix-caching --load-format auto "
    "--enable-chunked-prefill --max-num-batched-tokens 64 --disable-async-output-proc --async-engine "
    "--disable-frontend-multiprocessing --max-model-len 512"
)


@pytest.fixture
def bench(tiny, tmp_path, capsys):
    def call(kind, flags):
        figures = tmp_path / "figures.json"
        status = main(
            ["bench", kind, "--model", str(tiny), "--device", "cpu", "--output-json", str(figures), *flags.split()]
        )
        out, err = capsys.readouterr()
        return (out, json.loads(figures.read_text())) if status == 0 else err

    return call


@pytest.mark.parametrize("flags", [OLD_FLAGS, "--backend torch", "--backend hf --hf-max-batch-size 2"])
def test_throughput_has_vllms_line_and_keys(bench, flags):
    out, figures = bench("throughput", f"--num-prompts 3 --input-len 20 --output-len 7 --n 2 {flags}")
    assert re.fullmatch(
        r"Throughput: [\d.]+ requests/s, [\d.]+ total tokens/s, [\d.]+ output tokens/s\n"
        r"Total num prompt tokens:  60\nTotal num output tokens:  42\n",
        out,
    )
    seconds = figures["elapsed_time"]
    rates = {"requests_per_second": 3 / seconds, "tokens_per_second": 102 / seconds}
    assert figures == {"elapsed_time": seconds, "num_requests": 3, "total_num_tokens": 102, **rates}


def test_latency_has_vllms_lines_and_keys(bench):
    out, figures = bench("latency", "--input-len 5 --output-len 3 --batch-size 2 --num-iters-warmup 1 --num-iters 3")
    assert out.startswith("Avg latency: ") and "99% percentile latency" in out
    assert list(figures["percentiles"]) == ["10", "25", "50", "75", "90", "99"]
    assert figures["percentiles"]["50"] == sorted(figures["latencies"])[1]
    assert figures["avg_latency"] == pytest.approx(sum(figures["latencies"]) / 3)


def test_sharegpt_takes_the_first_two_turns_of_what_fits(bench, tmp_path):
    turns = [
        ["abcde", "fghijk", "unused"],
        ["a", "too short a prompt"],
        ["lonely"],
        ["x" * 2000, "too long"],
        ["abcdefg", "hijk"],
    ]
    entries = [{"conversations": [{"from": "someone", "value": text} for text in each]} for each in turns]
    (tmp_path / "share.json").write_text(json.dumps(entries), "utf-8-sig")
    for flag in ("--dataset", "--dataset-name sharegpt --dataset-path"):
        out, figures = bench("throughput", f"{flag} {tmp_path}/share.json --num-prompts 9")
        assert figures["num_requests"] == 2 and "prompt tokens:  14" in out and "output tokens:  12" in out


def test_turns_are_taken_by_role(tmp_path):
    def entry(*roles, key="conversations", role="from", text="value"):
        return {key: [{role: name, text: f"{name} {place}"} for place, name in enumerate(roles)]}

    entries = [
        entry("system", "human", "gpt"),
        entry("gpt", "human", "gpt"),
        entry("human", "human"),
        entry("system", "User", "assistant", key="messages", role="role", text="content"),
    ]
    (path := tmp_path / "share.json").write_text(json.dumps(entries))
    assert read_sharegpt(path) == [("human 1", "gpt 2"), ("human 1", "gpt 2"), ("User 1", "assistant 2")]


def test_random_prompts_differ_after_their_shared_prefix():
    jobs = random_jobs(random.Random(0), range(200), 200, (10, 20), spread=0.5, prefix=4)
    assert len({tuple(job.prompt[:4]) for job in jobs}) == 1 and len({job.prompt[4] for job in jobs}) == 200
    assert {len(job.prompt) - 4 for job in jobs} == set(range(5, 16))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--input-len and --output-len"),
        ("--input-len 1000 --output-len 100", "context is 1024"),
        ("--input-len 1 --output-len 1 --use-beam-search --n 257", "beam"),
        ("--input-len 1 --output-len 1 --lora-path x", "There is no folder"),
        ("--dataset /no/such.json", "cannot be read"),
    ],
)
def test_what_cannot_be_measured_is_refused(bench, flags, named):
    assert named in bench("throughput", flags)
