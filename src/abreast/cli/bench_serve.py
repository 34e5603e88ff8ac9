"""``abreast bench serve``. It takes the flags of ``vllm bench serve``."""

import argparse
import functools
import json
import math
import os
import random
import time
from pathlib import Path
from typing import Any

from abreast.cli import flags
from abreast.cli.foreign_flags import add_foreign_flags
from abreast.core.errors import BackendError, ConfigError
from abreast.core.notices import notice
from abreast.options.command import typed
from abreast.options.config import EngineConfig
from abreast.options.foreign import SERVE_BENCH_OPTIONS
from abreast.options.kinds import MAPPING, Kind, choice, real, whole
from abreast.system.writes import check_destination, writing

SUMMARY = "Put load on an OpenAI-compatible server, and time its streams."
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "logprobs", "ignore_eos")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_BACKENDS = choice("openai", "openai-chat", vllm="openai", abreast="openai")
_TIMES = choice("ttft", "tpot", "itl", "e2el")
_RATE = Kind(
    "a number above 0, or inf", lambda rate: rate if rate == math.inf else real(0, above=True).convert(rate), float
)


def _commas(kind: Kind) -> Any:
    return typed(
        Kind(f"a list with commas, each {kind.expects}", list, lambda text: [typed(kind)(it) for it in text.split(",")])
    )


def _pair(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def _limit(text: str) -> tuple[str, float]:
    name, value = text.split(":")
    return choice("ttft", "tpot", "e2el").convert(name), real(0).convert(float(value))


def add_arguments(parser: Any) -> None:
    add, count = parser.add_argument, {"type": typed(whole(1)), "metavar": "N"}
    pairs = {"nargs": "+", "default": [], "type": typed(Kind("NAME=VALUE", tuple, _pair)), "metavar": "NAME=VALUE"}
    add("--base-url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", default=8000, help="default: 8000", **count)
    add("--backend", type=typed(_BACKENDS), metavar="{openai,openai-chat}", help="completions, or chat completions")
    add("--endpoint", metavar="PATH", help="default: /v1/completions, or the chat route for openai-chat")
    add("--header", help="a key also comes from OPENAI_API_KEY", **pairs)
    add("--model", help="default: the server's first")
    add("--served-model-name", metavar="NAME", help="the name to send, if not that")
    add("--tokenizer", metavar="MODEL", help="for a ShareGPT file (default: the model's)")
    add("--ready-check-timeout-sec", type=typed(real(0)), default=600.0, metavar="SECONDS", help="to wait for it")

    add("--dataset-name", type=typed(choice("random", "sharegpt")), metavar="NAME", help="random or sharegpt")
    add("--dataset-path", "--dataset", type=Path, metavar="FILE", help="a ShareGPT file")
    add("--num-prompts", default=1000, help="default: 1000", **count)
    add("--input-len", "--random-input-len", default=1024, help="words in a random prompt (default: 1024)", **count)
    add(
        "--output-len", "--random-output-len", "--sharegpt-output-len", help="tokens in a reply (default: 128)", **count
    )
    add("--random-prefix-len", default=0, type=typed(whole(0)), metavar="N", help="words that all prompts share")
    add("--random-range-ratio", type=typed(real(0, 1)), default=0.0, metavar="SHARE", help="lengths vary by this share")
    add("--seed", type=int, default=0, metavar="N", help="of the prompts and their times")
    add("--request-rate", type=typed(_RATE), default=math.inf, metavar="RATE", help="a second (default: all at once)")
    add("--burstiness", type=typed(real(0, above=True)), default=1.0, metavar="NUMBER", help="1 is a Poisson process")
    add("--max-concurrency", help="the most requests that are open", **count)
    add("--num-warmups", default=0, type=typed(whole(0)), metavar="N", help="requests to send first, untimed")
    flags.add_sampling_flags(parser, (*_SAMPLING, *_PENALTIES), "Replies are greedy unless these say otherwise.")
    add("--use-beam-search", action="store_true", help="its width is n, in --extra-body")
    add("--extra-body", type=typed(MAPPING), default={}, metavar="JSON", help="more fields for each request")

    add("--percentile-metrics", type=_commas(_TIMES), default=["ttft", "tpot", "itl"], metavar="LIST", help="also e2el")
    add("--metric-percentiles", type=_commas(real(0, 100)), default=[99.0], metavar="LIST", help="default: 99")
    add("--goodput", nargs="+", type=typed(Kind("such as ttft:200", tuple, _limit)), default=[], metavar="KEY:MS")
    add("--output-json", "--result-filename", type=Path, metavar="FILE", help="write the figures here too")
    add("--save-result", action="store_true", help="the same, under a name with the time")
    add("--result-dir", type=Path, default=Path(), metavar="DIR", help="the folder of that file")
    add("--append-result", action="store_true", help="as a line at the end of that file")
    add("--save-detailed", action="store_true", help="with each request's times")
    add("--label", metavar="TEXT", help="saved with the figures")
    add("--metadata", help="saved with the figures", **pairs)
    add("--disable-tqdm", action="store_true", help="show no progress bar")
    add_foreign_flags(parser, SERVE_BENCH_OPTIONS)


def run(args: argparse.Namespace) -> int:
    from abreast.bench import load
    from abreast.bench.client import Client

    flags.check_foreign_flags(args, SERVE_BENCH_OPTIONS)
    if args.dataset_name and (args.dataset_name == "sharegpt") != (args.dataset_path is not None):
        raise ConfigError("--dataset-path and --dataset-name sharegpt go together. Random prompts need no file.")
    stamp = time.strftime("%Y%m%d-%H%M%S")
    file_name = args.output_json or (f"serve-{stamp}.json" if args.save_result or args.append_result else None)
    destination = args.result_dir / file_name if file_name else None
    check_destination(destination, args.dataset_path)
    key = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
    client = Client(args.base_url or f"http://{args.host}:{args.port}", key | dict(args.header))
    listed = client.models(args.ready_check_timeout_sec)
    if not (name := args.served_model_name or args.model or (listed[0]["id"] if listed else "")):
        raise ConfigError(f"{client.url}/v1/models lists no model. Name one with --model.")

    rng = random.Random(args.seed)
    path = args.endpoint or ("/v1/chat/completions" if args.backend == "openai-chat" else "/v1/completions")
    fields = {"model": name, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    fields |= {"ignore_eos": True} if args.dataset_path is None else {}
    fields |= {"use_beam_search": True} if args.use_beam_search else {}
    fields |= flags.given(args, "sampling.") | args.extra_body
    calls = []
    for text, length in _prompts(args, rng, listed[0].get("root", name) if listed else name):
        prompt = {"messages": [{"role": "user", "content": text}]} if "chat/" in path else {"prompt": text}
        calls.append(functools.partial(client.stream, path, prompt | {"max_tokens": length} | fields))
    arrivals = load.Arrivals(args.request_rate, args.burstiness, args.max_concurrency or len(calls))
    load.drive(calls[args.num_prompts :], arrivals._replace(rate=math.inf), rng, show=False)
    outcomes, seconds = load.drive(calls[: args.num_prompts], arrivals, rng, not args.disable_tqdm)
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if len(errors) == len(outcomes):
        raise BackendError(f"Every request failed, the first with {errors[0]}. Check the flags and the server's log.")
    figures = load.report(outcomes, seconds, args.percentile_metrics, args.metric_percentiles, dict(args.goodput))
    if destination:
        about = {"date": stamp, "label": args.label, "model_id": name, "num_prompts": len(outcomes)}
        about |= {
            "request_rate": "inf" if arrivals.rate == math.inf else arrivals.rate,
            "max_concurrency": args.max_concurrency,
        }
        detail = {"requests": [vars(outcome) for outcome in outcomes]} if args.save_detailed else {}
        with writing(destination), destination.open("a" if args.append_result else "w") as file:
            print(json.dumps(about | dict(args.metadata) | figures | detail), file=file)
    if errors:
        notice(f"{len(errors)} requests failed, the first with {errors[0]}.")
    return int(bool(errors))


def _prompts(args: argparse.Namespace, rng: random.Random, model: str) -> list[tuple[str, int]]:
    """The prompts to time, followed by different ones for warming up."""
    from abreast.bench import workloads
    from abreast.runner.model import open_tokenizer

    count = args.num_prompts + args.num_warmups
    if args.dataset_path is None:
        lengths, words = (args.input_len, args.output_len or 128), workloads.WORDS
        jobs = workloads.random_jobs(
            rng, range(len(words)), count, lengths, args.random_range_ratio, args.random_prefix_len
        )
        return [(" ".join(words[index] for index in job.prompt), job.output_length) for job in jobs]
    pairs = workloads.read_sharegpt(args.dataset_path)
    tokenizer = open_tokenizer(EngineConfig(model=args.tokenizer or args.model or model), None, for_chat=False)
    assert tokenizer is not None
    jobs = workloads.sharegpt_jobs(rng, pairs, tokenizer, count, args.output_len, 1 << 30, as_chat=False)
    return [(tokenizer.decode(job.prompt, skip_special_tokens=True), job.output_length) for job in jobs]
