"""The three speeds that the benchmarks compare, through the public API."""

import random
import subprocess
import sys
import time

from abreast import SamplingParams

PROMPT, REPLY, STREAMS = 128, 64, 16
CELLS = ("prefill, 128 tokens", "decode, 1 stream", "decode, 16 streams")


def seconds(llm, streams, reply):
    prompts = [{"prompt_token_ids": random.choices(range(100, 30_000), k=PROMPT)} for _ in range(streams)]
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - began


def decode_speed(llm, streams):
    """What the reply adds to a call. Tokenized prompts go in, and sampling and text are part of the time."""
    return streams * REPLY / (seconds(llm, streams, REPLY + 1) - seconds(llm, streams, 1))


def seconds_of_steps(llm, prompts, params, steps):
    """Of the last so many steps in which all the prompts decode."""
    engine, times = llm._engine, []

    def step():
        began = time.perf_counter()
        type(engine).step(engine)
        decodes = engine.stepped == len(prompts) and all(it.generated > 1 for it in engine._changed)
        times.extend([time.perf_counter() - began] if decodes else [])

    engine.step = step
    llm.generate(prompts, params, use_tqdm=False)
    del engine.step
    assert len(times) >= steps, "the streams did not decode together"
    return sum(times[-steps:])


def speeds(llm):
    return PROMPT / seconds(llm, 1, 1), decode_speed(llm, 1), decode_speed(llm, STREAMS)


def slowdown_beside_a_busy_process(llm):
    alone = seconds(llm, 1, REPLY)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return seconds(llm, 1, REPLY) / alone
        finally:
            busy.kill()
