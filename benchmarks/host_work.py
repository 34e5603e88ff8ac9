"""The host's work in each step on a GPU: planning, checking, packing the step, and committing and decoding its tokens.

It needs no GPU. The engine takes the GPU's path under Triton's interpreter, with the device's work stubbed.
So the calls into the driver are left out: two copies, one kernel, one graph and one event for each step.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch

from abreast import LLM, SamplingParams
from abreast.backends.cuda import abi
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.self_test import SelfTest
from abreast.checkpoint.locate import locate
from abreast.engine import calls
from abreast.options.config import EngineConfig
from abreast.options.names import DEFAULT_MODEL

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1}
"""The host's work does not depend on these."""
SAMPLED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
CASES = {
    "greedy": {"temperature": 0},
    "sampled": SAMPLED,
    "sampled, with a repetition penalty": SAMPLED | {"repetition_penalty": 1.05},
}
STEPS, WARM_UP = 192, 128


def stubbed(folder, sequences, context):
    """Its device gives random tokens, the commoner ones more often, as in text."""
    options = {"max_num_seqs": sequences, "max_model_len": context, "max_num_batched_tokens": 8192}
    with (
        mock.patch.object(SelfTest, "choose", lambda *_: {"attention", "sampling"}),
        mock.patch.object(GpuExecutor, "_run_worst_step"),
    ):
        llm = LLM(folder, backend="torch", load_format="dummy", kv_cache_memory_bytes=1 << 28, num_threads=1, **options)
    executor, vocabulary = llm._engine.executor, llm._engine.model.sampleable
    drawn = np.exp(np.random.default_rng(0).uniform(0, np.log(vocabulary), (STEPS + WARM_UP, sequences)))
    tokens, results = drawn.astype(np.int32), executor._results.words.numpy()

    def sample(*_):
        results[:sequences, abi.TOKEN], sample.turn = tokens[sample.turn % len(tokens)], sample.turn + 1

    sample.turn, executor._feed = 0, lambda feeds: None
    executor._graphs.replay = executor._graphs.replay_body = executor.run_inputs = sample
    executor.run_head = executor.pick = lambda *_: None
    return llm


def step_seconds(llm, sequences, length, style):
    """Of each step, once all the sequences decode. The prompts' tokens are uniform, so nearly all are distinct."""
    engine, seconds = llm._engine, []
    prompts = np.random.default_rng(1).integers(0, engine.model.sampleable, (sequences, length)).tolist()
    requests, _ = calls.prepare(engine, prompts, SamplingParams(max_tokens=1024, ignore_eos=True, **style))
    for request in requests:
        engine.submit(request)
    engine.wait(lambda: requests[-1].generated > WARM_UP)
    for _ in range(STEPS):
        began = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - began)
        assert engine.stepped == sequences
    for request in requests:
        engine.abort(request)
    engine.wait(lambda: not engine.busy)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose tokenizer and vocabulary to take")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--length", type=int, default=2048)
    args = parser.parse_args()
    torch.set_num_threads(1)
    place = locate(args.model, None, EngineConfig(args.model))
    source = place if isinstance(place, Path) else place.settings("config.json", "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:
        for file in source.glob("tokenizer*.json"):
            shutil.copy(file, folder)
        config = json.loads((source / "config.json").read_text()) | SMALL | {"head_dim": 16}
        Path(folder, "config.json").write_text(json.dumps(config))
        with stubbed(folder, args.sequences, args.length + 1024) as llm:
            print(f"| {args.sequences} sequences of {args.length} tokens | median, ms | mean, ms |\n|---|---|---|")
            for name, style in CASES.items():
                seconds = step_seconds(llm, args.sequences, args.length, style)
                print(f"| {name} | {1000 * statistics.median(seconds):.2f} | {1000 * statistics.mean(seconds):.2f} |")


if __name__ == "__main__":
    main()
