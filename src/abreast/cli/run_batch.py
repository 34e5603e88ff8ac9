"""``abreast run-batch``. It takes the flags of ``vllm run-batch``."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from abreast.cli import flags
from abreast.cli.foreign_flags import add_foreign_flags
from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.options.command import typed
from abreast.options.foreign import Foreign
from abreast.options.foreign.server import SERVER_OPTIONS
from abreast.options.kinds import whole
from abreast.server.served import served_models
from abreast.server.settings import MAX_LOGPROBS, ServerConfig
from abreast.system.files import read_user_text
from abreast.system.writes import check_destination

if TYPE_CHECKING:
    from abreast.server.service import Service

SUMMARY = "Answer a file in the format of OpenAI's Batch API, as the server would."
_SHAPING_OPTIONS = ("response_role", "tool_call_parser", "reasoning_parser", "ignore_eos")
"""The server's options that change a reply."""
_SERVER_OPTION_NAMES = (
    *_SHAPING_OPTIONS,
    "default_chat_template_kwargs",
    *("served_model_name", "dyn_max_beam_size", "host", "port"),
    *("disable_log_stats", "enable_log_requests", "disable_log_requests", "max_log_len"),
)
RUN_BATCH_OPTIONS = {"enable_force_include_usage": Foreign("every result has its usage", switch=True)}
_FOREIGN = RUN_BATCH_OPTIONS | {
    name: option for name, option in SERVER_OPTIONS.items() if name != "enable_prompt_tokens_details"
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", required=True, metavar="FILE", help="a JSONL file, a URL to GET, or - for stdin")
    add("-o", "--output-file", required=True, metavar="FILE", help="a JSONL file, a URL to PUT, or - for stdout")
    add("--output-tmp-dir", type=Path, metavar="DIR", help="keeps the results for a URL or stdout until all are there")
    add("--max-inflight", type=typed(whole(1)), metavar="N", help="the most lines that are open at once")
    add(
        "--enable-prompt-tokens-details",
        action=argparse.BooleanOptionalAction,
        help="count cached tokens in usage; that count differs from run to run",
    )
    add("--enable-metrics", action=argparse.BooleanOptionalAction, help="serve Prometheus metrics at --host and --port")
    add("--url", dest="server.host", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    flags.add_options(parser.add_argument_group("server options"), ServerConfig, _SERVER_OPTION_NAMES, "server.")
    add_foreign_flags(parser, _FOREIGN)
    flags.add_engine_flags(parser, without=_SERVER_OPTION_NAMES)


def run(args: argparse.Namespace) -> int:
    from abreast.batch.places import Output, download, is_url, without_query
    from abreast.batch.request_file import read_requests

    flags.check_foreign_flags(args, _FOREIGN)
    options = flags.engine_config(args, max_logprobs=MAX_LOGPROBS)
    config = ServerConfig(**flags.given(args, "server."))
    source, target = args.input_file, args.output_file
    if is_url(source):
        lines = read_requests(download(source), without_query(source))
    else:
        lines = read_requests(read_user_text(Path(source)), source)
    url = target if is_url(target) else None
    output = Output(None if url or target == "-" else Path(target), url, args.output_tmp_dir)
    check_destination(output.path, None if is_url(source) else Path(source))
    if output.folder and not output.folder.is_dir():
        raise ConfigError(f"There is no folder {output.folder.absolute()}, which --output-tmp-dir names. Make it.")
    from abreast.batch.responses import Responses
    from abreast.batch.run import Batch, run_batch
    from abreast.engine.async_llm import AsyncLLM

    names, cached_tokens = served_models(options, config, ())[0].names, bool(args.enable_prompt_tokens_details)
    settings = {flags.flag_of(name): getattr(config, name) for name in _SHAPING_OPTIONS}
    settings |= {"the command": "run-batch", "--served-model-name": names}
    if config.default_chat_template_kwargs:
        settings["--default-chat-template-kwargs"] = config.default_chat_template_kwargs
    settings["--enable-prompt-tokens-details"] = cached_tokens
    with contextlib.ExitStack() as stack:

        def answering(llm: AsyncLLM) -> Responses:
            responses = Responses(llm, config, names, cached_tokens)
            if args.enable_metrics:
                _serve_metrics(responses.service, stack)
            return responses

        run_batch(options, Batch(lines, settings, answering, output, most_open=args.max_inflight))
    return 0


def _serve_metrics(service: "Service", stack: contextlib.ExitStack) -> None:
    from prometheus_client import start_http_server

    host, port = service.config.host, service.config.port
    try:
        server, _ = start_http_server(port, host, service.metrics.registry)
    except OSError as error:
        raise ConfigError(
            f"The metrics cannot be served on {host}:{port} ({error.strerror}). Give another --host or --port."
        ) from None
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    notice(f"the metrics are at http://{host}:{server.server_port}/metrics")
