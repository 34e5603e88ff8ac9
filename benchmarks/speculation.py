"""What speculation gives on a reply that copies its prompt, and costs on one that does not.

With --questions, what a draft model gives on MT-Bench's questions (Zheng et al., 2023), and what a useless one costs.
That file is fastchat/llm_judge/data/mt_bench/question.jsonl in FastChat's repository.
"""

import argparse
import inspect
import json
import statistics
import time
from pathlib import Path

import speeds

from abreast import LLM, SamplingParams
from abreast.options.names import DEFAULT_MODEL

CODE = "\n\n".join(map(inspect.getsource, (speeds.seconds, speeds.decode_speed, speeds.speeds)))
EDIT = f"Rename the argument llm to engine in this code, and change nothing else.\n\n```python\n{CODE}```"
TURN = 16
STORY = "Tell a story about a lighthouse keeper."
CASES = {
    "editing code, greedy": (EDIT, {"temperature": 0}),
    "editing code, temperature 0.3": (EDIT, {"temperature": 0.3}),
    "a story, greedy": (STORY, {"temperature": 0, "repetition_penalty": 1.2}),
    "a story, temperature 0.8": (STORY, {"temperature": 0.8}),
}
TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


def reply_seconds(engines, text, params):
    """Of each, from the first chunk on, which includes a draft model's prefill.

    The engines take turns within the reply, so that all meet the same machine.
    """
    streams = [llm.stream([{"role": "user", "content": text}], params) for llm in engines]
    texts, seconds = [next(stream, "") for stream in streams], [0.0] * len(engines)
    going, length = dict(enumerate(streams)), 0
    while going:
        length += 4 * TURN  # characters
        for side, stream in list(going.items()):
            time.sleep(0.01)  # the others' threads go to sleep
            began = time.perf_counter()
            while side in going and len(texts[side]) < length:
                if (chunk := next(stream, None)) is None:
                    del going[side]
                texts[side] += chunk or ""
            seconds[side] += time.perf_counter() - began
    if len(set(texts)) > 1:
        raise SystemExit("speculation changed the reply")
    return seconds


def ngrams(args):
    engines = [LLM(args.model or DEFAULT_MODEL, device="cpu", speculative_config=on) for on in (False, True)]
    for name, (text, settings) in CASES.items():
        all_params = [SamplingParams(max_tokens=160, seed=seed, **settings) for seed in range(args.rounds)]
        ratios = [plain / drafted for plain, drafted in (reply_seconds(engines, text, it) for it in all_params)]
        print(f"| {name} | {statistics.median(ratios):.2f} |")


def by_turns(path):
    """The first of each category, then the second of each, and so on."""
    categories = {}
    for question in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        categories.setdefault(question["category"], []).append(question["turns"][0])
    return [text for each in zip(*categories.values(), strict=False) for text in each]


def draft_models(args):
    draft = {"model": args.draft, "quantization": args.quantization}
    useless = draft | {"load_format": "dummy"}
    settings = {
        "plain decoding": False,
        "n-grams": True,
        "n-grams and the draft model": draft,
        "a useless draft model, without n-grams": useless | {"prompt_lookup_min": 1024, "prompt_lookup_max": 1024},
    }
    options = {"device": "cpu", "max_model_len": 2048, "kv_cache_memory_bytes": "256MiB"}
    engines = [LLM(args.model or TARGET, speculative_config=it, **options) for it in settings.values()]
    params = SamplingParams(temperature=args.temperature, seed=0, max_tokens=args.max_tokens)
    rows, deadline = [], time.monotonic() + args.seconds
    for text in by_turns(args.questions):
        rows.append(reply_seconds(engines, text, params))
        if time.monotonic() > deadline:
            break
    print(f"{len(rows)} questions, up to {args.max_tokens} tokens each, at temperature {args.temperature:g}\n")
    print("| drafts | times as fast | by question | steps | accepted of drafted | draft steps |")
    print("|---|---|---|---|---|---|")
    for side, (name, llm) in enumerate(zip(settings, engines, strict=True)):
        ratio, scheduler = sum(row[0] for row in rows) / sum(row[side] for row in rows), llm._engine.scheduler
        each = [row[0] / row[side] for row in rows]
        counts = f"{scheduler._steps} | {scheduler.accepted} of {scheduler.drafted}"
        draft_steps = getattr(scheduler.proposer, "steps", 0)
        print(f"| {name} | {ratio:.2f} | {min(each):.2f} to {max(each):.2f} | {counts} | {draft_steps} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"{DEFAULT_MODEL}, or with --questions {TARGET}")
    parser.add_argument("--rounds", type=int, default=9)
    group = parser.add_argument_group("draft models")
    group.add_argument("--questions", type=Path, help="MT-Bench's question.jsonl")
    group.add_argument("--draft", default=DEFAULT_MODEL)
    group.add_argument("--quantization", default="int4", help="of the draft model")
    group.add_argument("--temperature", type=float, default=0)
    group.add_argument("--max-tokens", type=int, default=128)
    group.add_argument("--seconds", type=float, default=90, help="no question begins later than this")
    args = parser.parse_args()
    (draft_models if args.questions else ngrams)(args)


if __name__ == "__main__":
    main()
