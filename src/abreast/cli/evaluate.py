"""``abreast eval``"""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.cli import flags
from abreast.cli.foreign_flags import add_foreign_flags
from abreast.core.errors import ConfigError
from abreast.core.notices import each_once, notice
from abreast.options.command import typed
from abreast.options.foreign import EVAL_OPTIONS
from abreast.options.kinds import MAPPING, whole
from abreast.system.writes import check_destination

if TYPE_CHECKING:
    from abreast.evaluate.data import Dataset
    from abreast.evaluate.model_specs import ModelSpec

SUMMARY = "Score models on benchmarks, or on your own questions."

_PAIRS = {
    "model_kwargs": "engine options",
    "generation_kwargs": "sampling options, such as do_sample=True; replies are greedy by default",
    "tokenizer_kwargs": argparse.SUPPRESS,
}
_NUMBERS = {
    "max_out_len": "the most tokens in a reply (default: the dataset's, the model file's, or 256)",
    "min_out_len": "the fewest tokens in a reply",
    "max_seq_len": "the most tokens in a prompt; shots are dropped to fit",
    "hf_num_gpus": "the GPUs to use, unless -tp is given",
    **dict.fromkeys(("batch_size", "max_num_workers", "max_workers_per_gpu", "pad_token_id"), argparse.SUPPRESS),
}
_SCORERS = ("contains", "exact", "numeric", "regex", "math", "judge", "rating")
_ENDPOINT_NUMBERS = (
    ("--concurrency", "max_workers", 1, "the requests that are open at once (default: 8)"),
    ("--retry", "retry", 0, "how often a request is tried again (default: 8)"),
)
_JUDGE_OPTIONS = (
    *("device", "backend", "max_memory", "gpu_memory_utilization", "num_threads", "tensor_parallel_size"),
    *("hf_token", "download_dir", "seed"),
)
"""The engine's flags that also apply to a judge: those of the machine, and not those of the model under test."""
_VARIANT_TEXT = "wikitext2_ppl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument
    add(
        "--models",
        metavar="MODEL",
        help="Hub ids, folders, endpoints' URLs, or OpenCompass's model files or their names",
        **many,
    )
    add(
        "--variants",
        metavar="VARIANT",
        help="to compare with the model: int8, int4, a GGUF file, an adapter, or K=V options",
        **many,
    )
    add(
        "--datasets",
        metavar="DATASET",
        help="names such as ceval_ppl; CSV, TSV, JSONL or .xlsx files; or .toml definitions",
        **many,
    )
    add("--text", metavar="FILE", help="plain text of your own, for its perplexity and the variants' KL", **many)
    add("--data-dir", type=_folder, metavar="DIR", help="where the benchmarks' files are (default: download them)")
    add(
        "--config-dir",
        type=_folder,
        metavar="DIR",
        help="where to look for model files, before ./configs and OpenCompass's own",
    )
    add("-w", "--work-dir", type=_path, default=Path("outputs/default"), metavar="DIR", help="holds each run's folder")
    add("-r", "--reuse", nargs="?", const="latest", metavar="RUN", help="resume the last run, or the one named")
    add("--limit", type=typed(whole(1)), metavar="N", help="the items of each subject, or the windows of text")
    add("--dry-run", action="store_true", help="check everything, print the first prompts, and load no model")
    add("--debug", action="store_true", help="print each item's result as it finishes")
    add("--output-json", type=_path, metavar="FILE", help="write the scores here too")

    add = parser.add_argument_group("prompts and scoring").add_argument
    add("--num-fewshot", type=typed(whole(0)), metavar="N", help="the shots before a question (default: the dataset's)")
    add("--system", "--system-instruction", metavar="TEXT", help="the system prompt")
    add(
        "--samples",
        "--dataset-num-runs",
        type=typed(whole(1)),
        metavar="N",
        help="the replies to each item; adds pass@N",
    )
    add(
        "--scorer", choices=_SCORERS, help="for your own open answers (default: contains, or the judge if there is one)"
    )
    add(
        "--answer-pattern",
        metavar="REGEX",
        help="finds the answer in a reply, as its first group; implies --scorer regex",
    )
    add("--judge", metavar="MODEL", help="the model or endpoint that marks mt_bench and your own open answers")
    add("--allow-code-execution", action="store_true", help="run the code that the model writes; this is not sandboxed")

    add = parser.add_argument_group("endpoints", "They win over a model's file.").add_argument
    absent: dict[str, Any] = {"default": argparse.SUPPRESS}
    add("--api-key", dest="endpoint.key", metavar="KEY", help="the key (default: OPENAI_API_KEY)", **absent)
    add("--judge-api-key", dest="judge.key", metavar="KEY", help="the judge's key (default: OPENAI_API_KEY)", **absent)
    for flag, key, least, text in _ENDPOINT_NUMBERS:
        add(flag, dest=f"endpoint.{key}", type=typed(whole(least)), metavar="N", help=text, **absent)

    add = parser.add_argument_group(
        "as in OpenCompass", "They apply to every model, and win over its file."
    ).add_argument
    add("--hf-path", "--model", dest="models", metavar="MODEL", help="the same as --models", **many)
    add(
        "--hf-type",
        choices=("base", "chat"),
        help="chat asks for replies through the template (default: if it has one)",
    )
    add("--tokenizer-path", dest="model.tokenizer_path", metavar="MODEL", help="the same as --tokenizer", **absent)
    add("--stop-words", dest="model.stop_words", nargs="+", metavar="TEXT", help="text that ends a reply", **absent)
    add("-a", "--accelerator", dest="model.accelerator", help=argparse.SUPPRESS, **absent)
    add("--peft-path", dest="model.peft_path", metavar="ADAPTER", help="the same as --lora-path", **absent)
    for name, text in _PAIRS.items():
        add(flags.flag_of(name), dest=f"model.{name}", nargs="+", action="extend", metavar="K=V", help=text, **absent)
    for name, text in _NUMBERS.items():
        add(flags.flag_of(name), dest=f"model.{name}", type=typed(whole(0)), metavar="N", help=text, **absent)
    add("--custom-dataset-path", dest="datasets", metavar="FILE", help="the same as --datasets", **many)
    add(
        "--custom-dataset-infer-method",
        choices=("gen", "ppl"),
        default="gen",
        help="for your own multiple choice: read the letter from a reply (gen), or compare losses (ppl)",
    )
    add_foreign_flags(parser, EVAL_OPTIONS)
    flags.add_engine_options(parser, without=["model"])


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _folder(text: str) -> Path:
    if not (path := _path(text)).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.absolute()}")
    return path


def _pairs(name: str, words: list[str]) -> dict[str, Any]:
    """``k=v`` words, or one dict."""
    options: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if isinstance(whole_dict := _value(word), dict):
            options |= whole_dict
        elif key.isidentifier() and equals:
            options[key] = _value(text)
        else:
            raise ConfigError(f"{flags.flag_of(name)} takes words such as key=value, not {word!r}.")
    return options


def _value(text: str) -> Any:
    try:
        return MAPPING.from_text({"true": "True", "false": "False", "none": "None"}.get(text.lower(), text))
    except (ValueError, TypeError):
        return text


def _model_keys(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that override a model's file, under that file's keys."""
    keys = flags.given(args, "model.")
    keys |= {name: _pairs(name, keys[name]) for name in _PAIRS if name in keys}
    if "hf_num_gpus" in keys:
        keys["run_cfg"] = {"num_gpus": keys.pop("hf_num_gpus")}
    return keys


def _judge(args: argparse.Namespace) -> "ModelSpec | None":
    from abreast.evaluate.model_specs import Overrides, find_model_specs

    if args.judge is None:
        return None
    engine = {name: value for name, value in flags.given(args, "engine.").items() if name in _JUDGE_OPTIONS}
    endpoint = {name: value for name, value in flags.given(args, "endpoint.").items() if name != "key"}
    overrides = Overrides({}, engine, None, endpoint | flags.given(args, "judge."))
    judge, *others = find_model_specs([args.judge], args.config_dir, overrides)
    if others:
        raise ConfigError(f"{args.judge} defines {1 + len(others)} models, and a judge is one. Give a file with one.")
    return judge


def _datasets(args: argparse.Namespace, specs: "list[ModelSpec]") -> "list[Dataset]":
    from abreast.evaluate import data, definition, divergence

    if args.answer_pattern and args.scorer not in (None, "regex"):
        raise ConfigError(f"--answer-pattern is for --scorer regex, and not {args.scorer}. Leave out one.")
    if args.samples is None and len({spec.samples or 1 for spec in specs}) > 1:
        raise ConfigError("The models ask for different numbers of replies to an item. Give one for all, as --samples.")
    places = data.DataLocations(args.data_dir, specs[0].config.hf_token, specs[0].config.download_dir)
    choices = data.Choices(
        method=args.custom_dataset_infer_method,
        scorer="regex" if args.answer_pattern else args.scorer,
        pattern=args.answer_pattern,
        shots=args.num_fewshot,
        system=args.system,
        samples=args.samples or specs[0].samples,
        has_judge=args.judge is not None,
        runs_code=args.allow_code_execution or args.dry_run,
    )
    datasets = [data.open_dataset(name, places, choices) for name in dict.fromkeys(args.datasets)]
    datasets += [data.open_text(name) for name in dict.fromkeys(args.text) if name not in args.datasets]
    scorers = {it.definition.scoring for it in datasets}
    if args.judge and not scorers & {*definition.BY_JUDGE}:
        notice("--judge has no effect: it marks only mt_bench and your own open answers.")
    if args.variants and "perplexity" not in scorers:
        try:
            datasets.append(dataclasses.replace(data.open_dataset(_VARIANT_TEXT, places), limit=divergence.WINDOWS))
        except ConfigError as error:
            fix = "Or give a text file of your own as --text."
            if not datasets:
                raise ConfigError(f"{error} {fix}") from None
            notice(f"the variants get no KL: {error}", fix)
    return datasets


def run(args: argparse.Namespace) -> int:
    from abreast.cli import misplaced
    from abreast.evaluate import definition, model_specs, session, variants

    if not args.models or not (args.datasets or args.text or args.variants):
        raise ConfigError(
            "Name a model and a dataset, as in `abreast eval --models gpt2 --datasets wikitext2_ppl`. The datasets "
            f"are {', '.join(definition.built_in())}, or a file of your own."
        )
    misplaced.check_evaluated(args)
    for name in (*args.datasets, *args.text, *args.models):
        check_destination(args.output_json, Path(name))
    with each_once():
        flags.check_foreign_flags(args, EVAL_OPTIONS)
        chat = None if args.hf_type is None else args.hf_type == "chat"
        engine, endpoint = flags.given(args, "engine."), flags.given(args, "endpoint.")
        overrides = model_specs.Overrides(_model_keys(args), engine, chat, endpoint)
        specs = model_specs.find_model_specs(args.models, args.config_dir, overrides)
        specs, judge = variants.with_variants(specs, args.variants, _value), _judge(args)
        datasets = _datasets(args, specs)
        if args.dry_run:
            session.preview(specs, judge, datasets, args.limit)
        else:
            settings = args.work_dir, args.reuse, args.limit, args.debug, args.output_json, args.command_line
            session.evaluate(specs, judge, datasets, session.Settings(*settings))
    return 0
