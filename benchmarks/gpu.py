"""Llama-2-7B's shape with random weights on one GPU, beside transformers and the GPU's measured bandwidth.

    python benchmarks/gpu.py [--layers N] [--device cuda:1]

It needs no network, and exits with 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from random_checkpoints import LLAMA_2_7B

from abreast import LLM, SamplingParams
from abreast.backends.torch.device import gpu_name
from abreast.program.ops import Linear

PROMPT, REPLY = 128, 128
BANDWIDTH_TARGET, THROUGHPUT_TARGET = 0.7, 5


def seconds(work, device, rounds=3):
    times = []
    for _ in range(1 + rounds):
        began = time.perf_counter()
        work()
        torch.ones(1, device=device).item()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def bandwidth(device):
    """Bytes read and written a second, by a copy far larger than the GPU's cache."""
    source, target = torch.zeros(2, 1 << 29, dtype=torch.uint8, device=device)
    return 2 * 20 * len(source) / seconds(lambda: [target.copy_(source) for _ in range(20)], device)


def prompts(count):
    return torch.randint(100, 30_000, (count, PROMPT))


def replies(count):
    """Of mixed lengths, as real traffic has."""
    return torch.randint(REPLY // 8, 2 * REPLY, (count,), generator=torch.Generator().manual_seed(0)).tolist()


def measure(generate, args):
    """Tokens a second in one stream's decoding, and from a whole batch job."""
    short, long = (seconds(lambda n=n: generate(prompts(1), [n]), args.device, 1) for n in (1, REPLY + 1))
    generate(prompts(args.requests), [2] * args.requests)
    began = time.perf_counter()
    generate(prompts(args.requests), replies(args.requests))
    return REPLY / (long - short), sum(replies(args.requests)) / (time.perf_counter() - began)


def ours(folder, args, **options):
    with LLM(folder, device=args.device, load_format="dummy", skip_tokenizer_init=True, **options) as llm:

        def generate(ids, lengths):
            params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
            llm.generate(ids.tolist(), params, use_tqdm=False)

        executor = llm._engine.executor
        read = sum(executor.sizes.of(op.weight) for op in executor.program.ops if isinstance(op, Linear))
        return *measure(generate, args), read


def theirs(config, args):
    with torch.device(args.device):
        model = transformers.LlamaForCausalLM._from_config(transformers.LlamaConfig(**config), dtype=torch.float16)

    def generate(ids, lengths):
        for first in range(0, len(ids), args.hf_batch):
            batch, most = (
                ids[first : first + args.hf_batch].to(args.device),
                max(lengths[first : first + args.hf_batch]),
            )
            options = {"min_new_tokens": most, "max_new_tokens": most, "do_sample": False, "pad_token_id": 0}
            model.generate(input_ids=batch, attention_mask=torch.ones_like(batch), **options).cpu()

    return *measure(generate, args), 2 * (model.num_parameters() - model.get_input_embeddings().weight.numel())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a GPU with under 24 GiB")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--hf-batch", type=int, default=32, help="the static batch of transformers")
    args = parser.parse_args()
    config = LLAMA_2_7B | {"num_hidden_layers": args.layers, "dtype": "float16"}
    speed = bandwidth(args.device)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {"backend": "torch", "max_model_len": 1024}
        rows = {"Abreast": ours(folder, args, **options)}
        rows["Abreast, deterministic"] = ours(folder, args, deterministic=True, **options)
    gc.collect()
    rows["transformers"] = theirs({name: it for name, it in config.items() if name != "model_type"}, args)

    print(f"{gpu_name(torch.device(args.device))}, {speed / 1e9:.0f} GB/s; {args.layers} layers in float16.\n")
    print("| | 1 stream, tokens/s | share of the bandwidth | batch, tokens/s | ratio |\n|---|---|---|---|---|")
    peer = rows["transformers"][1]
    for name, (single, batch, read) in rows.items():
        print(f"| {name} | {single:.0f} | {single * read / speed:.0%} | {batch:.0f} | {batch / peer:.1f} |")
    single, batch, read = rows["Abreast"]
    if single * read / speed < BANDWIDTH_TARGET or batch / peer < THROUGHPUT_TARGET:
        sys.exit(
            f"The targets are {BANDWIDTH_TARGET:.0%} of the bandwidth, and {THROUGHPUT_TARGET} times transformers."
        )


if __name__ == "__main__":
    main()
