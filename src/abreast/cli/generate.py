"""``abreast generate``"""

import argparse
import contextlib
import sys
from pathlib import Path

from abreast.cli import flags
from abreast.cli.prompt_file import Item, read_prompt_file
from abreast.core.errors import ConfigError
from abreast.system.files import check_destination

SUMMARY = "Reply to one prompt, or to each line of a JSONL file."
_RESULT_FLAGS = ("n", "logprobs", "prompt_logprobs", "truncate_prompt_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", "-p", metavar="TEXT", help="one prompt; the reply is streamed as plain text")
    source.add_argument(
        *("--prompts", "--input", "-i"),
        metavar="FILE",
        type=Path,
        help='JSONL, or - for stdin. A line is {"prompt": ...}, {"messages": [...]} or {"prompt_token_ids": [...]}, '
        "with any sampling parameters. The results are JSONL, in the same order",
    )
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="write the results here, as JSONL")
    parser.add_argument("--json", action="store_true", help="give the result of --prompt as JSON too")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    flags.add_sampling_flags(parser, (*flags.REPLY_FLAGS, *_RESULT_FLAGS))
    flags.add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    config, options = flags.engine_config(args), flags.sampling_options(args)
    if args.raw and args.system:
        raise ConfigError("--system needs the chat template, which --raw turns off. Leave out one of the two.")
    if args.prompt == "":
        raise ConfigError("The prompt is empty. Give --prompt some text.")
    items = [Item(1, {"prompt": args.prompt})] if args.prompts is None else read_prompt_file(args.prompts, options)
    check_destination(args.output, args.prompts)
    from abreast.cli.batch import Batch
    from abreast.engine.engine import Engine

    engine = Engine(config, for_chat=bool(args.system))
    batch = Batch(engine, options, args.raw, args.system)
    detailed = options.get("n", 1) > 1 or "logprobs" in options or "prompt_logprobs" in options
    if args.prompts is None and not (args.json or args.output or detailed):
        batch.stream(items[0])
        return 0
    with args.output.open("w", encoding="utf-8") if args.output else contextlib.nullcontext(sys.stdout) as results:
        batch.run(items, results)
    return 0
