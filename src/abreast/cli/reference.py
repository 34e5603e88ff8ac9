"""Prints docs/options.md from the definitions of the options. ``make docs`` runs it."""

import dataclasses
from collections.abc import Mapping

from abreast.api.beam_params import BeamSearchParams
from abreast.api.sampling_params import SamplingParams
from abreast.api.structured import StructuredOutputsParams
from abreast.cli.run_batch import RUN_BATCH_OPTIONS
from abreast.evaluate import opencompass
from abreast.evaluate.definition import Definition
from abreast.options import foreign
from abreast.options.config import EngineConfig
from abreast.options.foreign.server import SERVER_OPTIONS
from abreast.server.settings import MAX_LOGPROBS, ServerConfig


def _own(owner: type) -> str:
    rows = ["| option | default | meaning |", "|---|---|---|"]
    for field in (field for field in dataclasses.fields(owner) if field.metadata["doc"]):
        default = "" if field.default in (None, "", (), dataclasses.MISSING) else f"`{field.default}`"
        choices = ", ".join(f"`{name}`" for name in field.metadata["kind"].choices)
        meaning = f"{field.metadata['doc']} One of {choices}." if choices else field.metadata["doc"]
        rows.append(f"| `{field.name}` | {default} | {meaning} |")
    return "\n".join(rows)


def _foreign(table: Mapping[str, foreign.Foreign]) -> str:
    groups: dict[tuple[bool, str], list[str]] = {}
    for name, option in table.items():
        groups.setdefault((option.refused, option.why), []).append(f"`{name}`")
    rows = [
        f"| {', '.join(names)} | {'refused' if refused else 'accepted'} | {why} |"
        for (refused, why), names in sorted(groups.items(), key=lambda group: group[0][0])
    ]
    return "\n".join(["| options | outcome | why |", "|---|---|---|", *rows])


def page() -> str:
    return f"""\
# Options

<!-- Made by `make docs` from the definitions in the source. Edit those. -->

## Engine

Keywords of `LLM(...)`. Each is also a flag of every command: `max_model_len` is `--max-model-len`, and a switch that is
on by default is turned off with `--no-...`. A size is bytes, or text: `2GiB` and `2G` are powers of 1024, and `2GB` of
1000.

{_own(EngineConfig)}

## Sampling

Keywords of `SamplingParams(...)`, and fields of a line for `abreast generate`.

{_own(SamplingParams)}

## Structured output

Constrained decoding. Keywords of `StructuredOutputsParams(...)`. Give exactly one of the first five.

{_own(StructuredOutputsParams)}

## Beam search

Arguments of `BeamSearchParams(...)`.

{_own(BeamSearchParams)}

## Server

Flags of `abreast serve`, besides the engine's. There, `max_logprobs` is {MAX_LOGPROBS} by default.

{_own(ServerConfig)}

## Dataset definitions

Keys of a definition's `.toml` file, besides `extends`. See [Evaluation](evaluation-datasets.md#definitions).

{_own(Definition)}

## Options of other tools

An option that cannot change the result is accepted with a notice. One that would change it is refused, unless its
value asks for nothing.

### Engine

{_foreign(foreign.ENGINE_OPTIONS)}

### Sampling

{_foreign(foreign.SAMPLING_OPTIONS)}

### Methods of `LLM` and `AsyncLLM`

{_foreign(foreign.CALL_OPTIONS)}

### Server

Flags of `abreast serve` and `abreast run-batch`.

{_foreign(SERVER_OPTIONS | RUN_BATCH_OPTIONS)}

### Evaluation

Flags, keys of a model file, and entries of `model_kwargs` and `generation_kwargs`.

{_foreign(foreign.EVAL_OPTIONS | opencompass.MODEL_KEYS | opencompass.ENGINE_KEYS | opencompass.SAMPLING_KEYS)}

Keys of an API model's file.

{_foreign(opencompass.API_KEYS)}

### Benchmarks

{_foreign(foreign.BENCH_OPTIONS | foreign.SERVE_BENCH_OPTIONS)}
"""


if __name__ == "__main__":
    print(page(), end="")
