"""``abreast eval``"""

import argparse
from pathlib import Path
from typing import Any

from abreast.cli import flags
from abreast.core.errors import ConfigError
from abreast.core.notices import each_once
from abreast.options.command import typed
from abreast.options.foreign import EVAL_OPTIONS
from abreast.options.kinds import MAPPING, whole
from abreast.system.files import check_destination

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
    **dict.fromkeys(("batch_size", "max_num_workers"), "accepted; the engine batches by itself"),
    **dict.fromkeys(("max_workers_per_gpu", "pad_token_id"), argparse.SUPPRESS),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument
    add("--models", metavar="M", help="Hub ids, folders, OpenCompass model files, or those files' names", **many)
    add(
        "--datasets", metavar="D", help="names such as ceval_ppl; CSV, TSV or JSONL files; or .toml definitions", **many
    )
    add("--data-dir", type=_folder, help="where the benchmarks' files are (default: download them)")
    add("--config-dir", type=_folder, help="where to look for model files, before ./configs and OpenCompass's own")
    add("-w", "--work-dir", type=_path, default=Path("outputs/default"), help="holds a folder for each run")
    add("-r", "--reuse", nargs="?", const="latest", metavar="RUN", help="resume the last run, or the one named")
    add("--limit", type=typed(whole(1)), metavar="N", help="the items of each subject, or the windows of text")
    add("--dry-run", action="store_true", help="check everything, print the first prompts, and load no model")
    add("--debug", action="store_true", help="print each item's result as it finishes")
    add("--output-json", type=_path, metavar="FILE", help="write the scores here too")

    add = parser.add_argument_group(
        "as in OpenCompass", "They apply to every model, and win over its file."
    ).add_argument
    absent: dict[str, Any] = {"default": argparse.SUPPRESS}
    add("--hf-path", "--model", dest="models", metavar="M", help="the same as --models", **many)
    add(
        "--hf-type",
        choices=("base", "chat"),
        help="chat asks for replies through the template (default: if it has one)",
    )
    add("--tokenizer-path", dest="model.tokenizer_path", metavar="X", help="the same as --tokenizer", **absent)
    add("--stop-words", dest="model.stop_words", nargs="+", metavar="TEXT", help="text that ends a reply", **absent)
    add("-a", "--accelerator", dest="model.accelerator", metavar="X", help="accepted; Abreast runs the model", **absent)
    add("--peft-path", dest="model.peft_path", metavar="X", help="the same as --lora-path", **absent)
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
    flags.add_foreign_flags(parser, EVAL_OPTIONS)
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


def run(args: argparse.Namespace) -> int:
    from abreast.evaluate import data, definition, model_specs, session

    if not args.models or not args.datasets:
        raise ConfigError(
            "Name a model and a dataset, as in `abreast eval --models gpt2 --datasets wikitext2_ppl`. The datasets "
            f"are {', '.join(definition.built_in())}, or a file of your own."
        )
    for name in (*args.datasets, *args.models):
        check_destination(args.output_json, Path(name))
    with each_once():
        flags.check_foreign_flags(args, EVAL_OPTIONS)
        chat = None if args.hf_type is None else args.hf_type == "chat"
        overrides = model_specs.Overrides(_model_keys(args), flags.given(args, "engine."), chat)
        specs = model_specs.find_model_specs(args.models, args.config_dir, overrides)
        places = data.DataLocations(args.data_dir, specs[0].config.hf_token, specs[0].config.download_dir)
        names = dict.fromkeys(args.datasets)
        datasets = [data.open_dataset(name, places, args.custom_dataset_infer_method) for name in names]
        if args.dry_run:
            session.preview(specs, datasets, args.limit)
        else:
            settings = session.Settings(args.work_dir, args.reuse, args.limit, args.debug, args.output_json)
            session.evaluate(specs, datasets, settings)
    return 0
