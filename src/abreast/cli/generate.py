"""``abreast generate``"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from abreast.batch.lines import Line
from abreast.batch.prompt_file import read_prompt_file
from abreast.cli import flags
from abreast.core.errors import ConfigError
from abreast.options.config import EngineConfig
from abreast.server.settings import ServerConfig
from abreast.system.writes import check_destination, writing_stdout

if TYPE_CHECKING:
    from abreast.batch.prompt_requests import Prompting

SUMMARY = "Reply to one prompt, or to each line of a JSONL file."
_RESULT_FLAGS = ("n", "logprobs", "prompt_logprobs", "truncate_prompt_tokens")
_SAMPLING_FLAGS = (*flags.REPLY_FLAGS, *_RESULT_FLAGS)
_SERVER_FLAGS = ("tool_call_parser", "reasoning_parser")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", "-p", metavar="TEXT", help="one prompt; the reply is streamed as plain text")
    source.add_argument(
        *("--prompts", "--input", "-i"),
        metavar="FILE",
        type=Path,
        help='JSONL, or - for stdin. A line is {"prompt": ...}, {"messages": [...]} or {"prompt_token_ids": [...]}, '
        "with any sampling parameters or fields of the server's requests. The results are JSONL, in the same order",
    )
    parser.add_argument(
        "--output", "-o", metavar="FILE", type=Path, help="write the results here, as JSONL; an unfinished run resumes"
    )
    parser.add_argument("--json", action="store_true", help="give the result of --prompt as JSON too")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    flags.add_sampling_flags(parser, _SAMPLING_FLAGS)
    flags.add_options(
        parser.add_argument_group("for lines with the server's fields"), ServerConfig, _SERVER_FLAGS, "server."
    )
    flags.add_engine_flags(parser, without=["lora_modules"])


def run(args: argparse.Namespace) -> int:
    config, options = flags.engine_config(args), flags.sampling_options(args)
    if args.raw and args.system:
        raise ConfigError("--system needs the chat template, which --raw turns off. Leave out one of the two.")
    if args.prompt == "":
        raise ConfigError("The prompt is empty. Give --prompt some text.")
    server = ServerConfig(**flags.given(args, "server."))
    lines = [Line(1, {"prompt": args.prompt})]
    if args.prompts is not None:
        lines = read_prompt_file(args.prompts, options, args.raw)
    destination = None if str(args.output) == "-" else args.output
    check_destination(destination, args.prompts)
    from abreast.batch.prompt_requests import Prompting

    prompting = Prompting(options, args.raw, args.system, {name: getattr(server, name) for name in _SERVER_FLAGS})
    detailed = options.get("n", 1) > 1 or "logprobs" in options or "prompt_logprobs" in options
    if args.prompts is None and not (args.json or args.output or detailed):
        _stream(config, prompting, lines[0])
        return 0
    from abreast.batch.places import Output
    from abreast.batch.prompts import Prompts
    from abreast.batch.run import Batch, run_batch

    shaping = {name: options.get(name) for name in _SAMPLING_FLAGS} | {"raw": args.raw, "system": args.system}
    settings = {flags.flag_of(name): value for name, value in {**shaping, **prompting.server}.items()}
    answering = functools.partial(Prompts, prompting, lines)
    batch = Batch(lines, {"the command": "generate", **settings}, answering, Output(destination), bool(args.system))
    run_batch(config, batch)
    return 0


def _stream(config: EngineConfig, prompting: "Prompting", line: Line) -> None:
    from abreast.chat.terminal import show
    from abreast.engine import calls
    from abreast.engine.replicas import start_engine

    engine = start_engine(config, for_chat=bool(prompting.system))
    for chunk in itertools.chain(calls.stream(engine, prompting.request(engine, line.fields)), "\n"):
        with writing_stdout():
            show(chunk)
