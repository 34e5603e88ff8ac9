"""The speed of streams over many LoRA adapters, against the same streams on an engine without any."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from abreast import LLM, LoRARequest, SamplingParams
from abreast.engine import calls
from abreast.options.names import DEFAULT_MODEL
from abreast.program.adapters import adaptable

PROMPT, TURN, TURNS = 32, 8, 8


def write_adapter(folder, program, rank, seed):
    """Random, in float32 as PEFT saves them, for every linear layer but the head."""
    rng, tensors, head = np.random.default_rng(seed), {}, {it.name for op in program.head for it in op.weights}
    for name, weight in adaptable(program).items():
        if name not in head:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for side, shape in ("A", (rank, weight.columns)), ("B", (len(weight.rows), rank)):
                tensors[f"{module}.lora_{side}.weight"] = rng.standard_normal(shape, np.float32) / np.float32(100)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, seed + 1, folder)


def timed(work, clock):
    time.sleep(0.01)  # the other engine's threads go to sleep
    began = clock()
    work()
    return clock() - began


def one_round(sides, prompts, clock):
    """Each side's tokens a second in prefill and in decoding. They take turns, so that both meet the same machine."""
    params = SamplingParams(max_tokens=4 + TURN * TURNS, temperature=0, ignore_eos=True)
    engines, prefill, decoding = [llm._engine for llm, _ in sides], [], [0.0] * len(sides)
    for engine, (_, adapters) in zip(engines, sides, strict=True):
        requests, _ = calls.prepare(engine, prompts, params, lora_request=adapters)
        for request in requests:
            engine.submit(request)
        seconds = timed(lambda: engine.wait(lambda: all(it.generated for it in requests)), clock)  # noqa: B023
        prefill.append(len(prompts) * PROMPT / seconds)
    counts = [0] * len(sides)

    def decode(side):
        for _ in range(TURN):
            engines[side].step()
            counts[side] += engines[side].stepped

    for _ in range(TURNS):
        for side in range(len(sides)):
            decoding[side] += timed(lambda: decode(side), clock)  # noqa: B023
    for engine in engines:
        engine.wait(lambda: not engine.busy)  # noqa: B023
    return prefill, [count / seconds for count, seconds in zip(counts, decoding, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    for name, default in {"streams": 16, "adapters": 8, "rank": 16, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--num-threads", type=int, help="with 1, the thread's CPU time is measured")
    args = parser.parse_args()
    options = {"quantization": args.quantization, "num_threads": args.num_threads, "speculative_config": False}
    options |= {"device": "cpu", "max_model_len": 512, "max_num_seqs": args.streams}
    plain = LLM(args.model, **options)
    adapted = LLM(args.model, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank, **options)
    program, rng = plain._engine.model.program, np.random.default_rng(0)
    clock = time.thread_time if args.num_threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as root:
        adapters = [write_adapter(Path(root, str(seed)), program, args.rank, seed) for seed in range(args.adapters)]
        sides = [(plain, None), (adapted, [adapters[index % len(adapters)] for index in range(args.streams)])]
        prompts = rng.integers(0, plain._engine.model.sampleable, (1 + args.rounds, args.streams, PROMPT)).tolist()
        _, *rounds = [one_round(sides, own, clock) for own in prompts]  # the first fills the slots
    print(f"| {args.streams} streams | base | {args.adapters} adapters of rank {args.rank} | share | its range |")
    print("|---|---|---|---|---|")
    for name, pairs in zip(("prefill, tokens/s", "decoding, tokens/s"), zip(*rounds, strict=True), strict=True):
        (base, own), shares = map(statistics.median, zip(*pairs, strict=True)), [own / base for base, own in pairs]
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"| {name} | {base:.0f} | {own:.0f} | {statistics.median(shares):.0%} | {spread} |")


if __name__ == "__main__":
    main()
