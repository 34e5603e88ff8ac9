"""``abreast bench``. It takes the flags of vLLM's old benchmark scripts and of ``vllm bench``."""

import argparse
import json
import random
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.api.beam_params import MAX_BEAMS
from abreast.api.sampling_params import MAX_CHOICES
from abreast.cli import bench_serve, flags
from abreast.cli.foreign_flags import add_foreign_flags
from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.options.command import add_command, typed
from abreast.options.foreign import BENCH_OPTIONS
from abreast.options.kinds import choice, real, whole
from abreast.system.writes import check_destination, writing

if TYPE_CHECKING:
    from abreast.bench.engines import BenchEngine

SUMMARY = "Measure throughput or latency, offline or of a server."
_COUNT, _COUNT_OR_ZERO = ({"type": typed(whole(least)), "metavar": "N"} for least in (1, 0))
_BACKENDS = choice("abreast", "cpu", "torch", "hf", "vllm-chat", vllm="abreast", auto="abreast")
_DATASETS = choice("random", "sharegpt", "prefix_repetition")


def add_arguments(bench: argparse.ArgumentParser) -> None:
    kinds = bench.add_subparsers(metavar="KIND", required=True)

    parser = _offline_command(kinds, "throughput", "Time one call with many prompts.", _throughput)
    parser.add_argument("--num-prompts", default=1000, help="default: 1000", **_COUNT)
    parser.add_argument("--input-len", "--random-input-len", help="tokens in a random prompt", **_COUNT)
    parser.add_argument("--output-len", "--random-output-len", help="tokens in a reply", **_COUNT)
    parser.add_argument("--dataset-name", type=typed(_DATASETS), metavar="NAME", help=_DATASETS.expects)
    parser.add_argument("--dataset-path", "--dataset", type=Path, metavar="FILE", help="a ShareGPT file")
    parser.add_argument("--prefix-len", "--random-prefix-len", default=0, help="shared tokens", **_COUNT_OR_ZERO)
    parser.add_argument(
        "--random-range-ratio", type=typed(real(0, 1)), default=0.0, metavar="SHARE", help="lengths vary by this share"
    )
    for name, default in (("prefix-len", 256), ("suffix-len", 256), ("num-prefixes", 10), ("output-len", 128)):
        parser.add_argument(f"--prefix-repetition-{name}", default=default, help=f"default: {default}", **_COUNT)

    parser = _offline_command(kinds, "latency", "Time one batch from start to end, many times.", _latency)
    for name, default in (("input-len", 32), ("output-len", 128), ("batch-size", 8), ("num-iters", 30)):
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}", **_COUNT)
    parser.add_argument("--num-iters-warmup", default=10, help="default: 10", **_COUNT_OR_ZERO)
    bench_serve.add_arguments(add_command(kinds, "serve", bench_serve.SUMMARY, bench_serve.run))


def _offline_command(kinds: Any, name: str, summary: str, measure: Any) -> Any:
    parser = add_command(kinds, name, summary, run)
    parser.add_argument(
        "--backend",
        type=typed(_BACKENDS),
        default="abreast",
        metavar="NAME",
        help="abreast (or vllm), one of its backends cpu and torch, or hf for transformers",
    )
    parser.add_argument("--n", type=typed(whole(1, MAX_CHOICES)), default=1, help="replies to each prompt")
    parser.add_argument("--use-beam-search", action="store_true", help="of width --n")
    parser.add_argument("--hf-max-batch-size", default=16, help="for --backend hf (default: 16)", **_COUNT)
    parser.add_argument("--disable-detokenize", action="store_true", help="make no text")
    parser.add_argument("--output-json", type=Path, metavar="FILE", help="write the figures here too")
    add_foreign_flags(parser, BENCH_OPTIONS)
    flags.add_engine_flags(parser, without=["backend", "lora_modules"])
    parser.set_defaults(measure=measure)
    return parser


def run(args: argparse.Namespace) -> int:
    flags.check_foreign_flags(args, BENCH_OPTIONS)
    check_destination(args.output_json, getattr(args, "dataset_path", None))
    figures = args.measure(args, random.Random(flags.given(args, "engine.").get("seed", 0)))
    if args.output_json:
        with writing(args.output_json):
            args.output_json.write_text(json.dumps(figures, indent=4) + "\n")
    return 0


def _start_engine(args: argparse.Namespace, **defaults: Any) -> "BenchEngine":
    if args.use_beam_search and (args.backend == "hf" or args.n > MAX_BEAMS):
        raise ConfigError(f"--use-beam-search takes an --n of at most {MAX_BEAMS}, and not --backend hf. Leave it out.")
    config = flags.engine_config(
        args, seed=0, backend=args.backend if args.backend in ("cpu", "torch") else "auto", **defaults
    )
    from abreast.bench import engines

    if args.backend == "hf":
        return engines.Transformers(config, args.n, args.hf_max_batch_size)
    return engines.OwnEngine(config, args.n, not args.disable_detokenize, args.use_beam_search)


def _throughput(args: argparse.Namespace, rng: random.Random) -> dict[str, Any]:
    from abreast.bench import measure, workloads

    dataset = args.dataset_name or ("sharegpt" if args.dataset_path else None)
    if dataset is None and not (args.input_len and args.output_len):
        raise ConfigError("Give --input-len and --output-len for random prompts, or a ShareGPT file as --dataset-path.")
    if (dataset == "sharegpt") != (args.dataset_path is not None):
        raise ConfigError("--dataset-path and --dataset-name sharegpt go together. Random prompts need no file.")
    if dataset == "sharegpt":
        if args.input_len:
            raise ConfigError("The prompts of a ShareGPT file have their own lengths. Leave out --input-len.")
        pairs, engine = workloads.read_sharegpt(args.dataset_path), _start_engine(args)
        if engine.model.tokenizer is None:
            raise ConfigError("A ShareGPT file needs a tokenizer. Leave out --skip-tokenizer-init.")
        sizes = args.num_prompts, args.output_len, engine.context
        jobs = workloads.sharegpt_jobs(rng, pairs, engine.model.tokenizer, *sizes, args.backend == "vllm-chat")
        return measure.throughput(engine, jobs)

    if args.backend == "vllm-chat":
        notice("--backend vllm-chat has no effect: random prompts are token ids, and get no chat template.")
    lengths, prefix, prefixes = (args.input_len or 1024, args.output_len or 128), args.prefix_len, 1
    if dataset == "prefix_repetition":
        if args.input_len or args.output_len or args.prefix_len:
            notice(
                "--input-len, --output-len and --prefix-len have no effect: the --prefix-repetition flags set those."
            )
        lengths = args.prefix_repetition_suffix_len, args.prefix_repetition_output_len
        prefix, prefixes = args.prefix_repetition_prefix_len, args.prefix_repetition_num_prefixes
    engine, spread = _start_engine(args), args.random_range_ratio
    measure.check_fit(engine, prefix + sum(round(length * (1 + spread)) for length in lengths))
    tokens = measure.ordinary_tokens(engine)
    jobs = workloads.random_jobs(rng, tokens, args.num_prompts, lengths, spread, prefix, prefixes)
    return measure.throughput(engine, jobs)


def _latency(args: argparse.Namespace, rng: random.Random) -> dict[str, Any]:
    from abreast.bench import measure, workloads

    engine, lengths = _start_engine(args, enable_prefix_caching=False), (args.input_len, args.output_len)
    measure.check_fit(engine, sum(lengths))
    jobs = workloads.random_jobs(rng, measure.ordinary_tokens(engine), args.batch_size, lengths)
    return measure.latency(engine, jobs, args.num_iters_warmup, args.num_iters)
