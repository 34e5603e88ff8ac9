"""Prints docs/options.md from the definitions of the options. ``make docs`` runs it."""

import dataclasses
from collections.abc import Mapping

from abreast.api.beam_params import BeamSearchParams
from abreast.api.sampling_params import SamplingParams
from abreast.api.structured import StructuredOutputsParams
from abreast.evaluate import spellings
from abreast.evaluate.definition import Definition
from abreast.options.config import EngineConfig
from abreast.options.foreign import (
    BENCH_OPTIONS,
    ENGINE_OPTIONS,
    EVAL_OPTIONS,
    SAMPLING_OPTIONS,
    SERVE_BENCH_OPTIONS,
    Foreign,
)
from abreast.server.settings import MOST_LOGPROBS, SERVER_OPTIONS, ServerConfig

_PAGE = """\
# Options

<!-- Made by `make docs` from the definitions in the source. Edit those. -->

## Engine

Keywords of `LLM(...)`. Each is also a flag of every command: `max_model_len` is `--max-model-len`, and a switch that is
on by default is turned off with `--no-...`. A size is bytes, or text: `2GiB` and `2G` are powers of 1024, and `2GB` of
1000.

{engine}

## Sampling

Keywords of `SamplingParams(...)`, and fields of a line for `abreast generate`.

{sampling}

## Structured output

Keywords of `StructuredOutputsParams(...)`. Give exactly one of the first five.

{structured}

## Beam search

Arguments of `BeamSearchParams(...)`.

{beams}

## Server

Flags of `abreast serve`, besides the engine's. There, `max_logprobs` is {most_logprobs} by default.

{server}

## Data set definitions

Keys of a definition's `.toml` file, besides `extends`. See [Evaluation](evaluation.md#definitions).

{definition}

## Options of other tools

One that cannot change the result is accepted with a notice. One that would is refused, unless its value is neutral.

### Engine

{foreign_engine}

### Sampling

{foreign_sampling}

### Server

{foreign_server}

### Evaluation

Flags, keys of a model file, and entries of `model_kwargs` and `generation_kwargs`.

{foreign_eval}

### Benchmarks

{foreign_bench}
"""


def _own(owner: type) -> str:
    rows = ["| option | default | meaning |", "|---|---|---|"]
    for field in (field for field in dataclasses.fields(owner) if field.metadata["doc"]):
        default = "" if field.default in (None, "", (), dataclasses.MISSING) else f"`{field.default}`"
        choices = ", ".join(f"`{name}`" for name in field.metadata["kind"].choices)
        rows.append(f"| `{field.name}` | {default} | {field.metadata['doc']}{f' One of {choices}.' * bool(choices)} |")
    return "\n".join(rows)


def _foreign(table: Mapping[str, Foreign]) -> str:
    groups: dict[tuple[bool, str], list[str]] = {}
    for name, foreign in table.items():
        groups.setdefault((foreign.refused, foreign.why), []).append(f"`{name}`")
    rows = [
        f"| {', '.join(names)} | {'refused' if refused else 'accepted'} | {why} |"
        for (refused, why), names in sorted(groups.items(), key=lambda group: group[0][0])
    ]
    return "\n".join(["| options | outcome | why |", "|---|---|---|", *rows])


def page() -> str:
    return _PAGE.format(
        engine=_own(EngineConfig),
        sampling=_own(SamplingParams),
        foreign_engine=_foreign(ENGINE_OPTIONS),
        foreign_sampling=_foreign(SAMPLING_OPTIONS),
        foreign_bench=_foreign(BENCH_OPTIONS | SERVE_BENCH_OPTIONS),
        structured=_own(StructuredOutputsParams),
        beams=_own(BeamSearchParams),
        server=_own(ServerConfig),
        definition=_own(Definition),
        foreign_eval=_foreign(EVAL_OPTIONS | spellings.MODEL_KEYS | spellings.ENGINE_KEYS | spellings.SAMPLING_KEYS),
        most_logprobs=MOST_LOGPROBS,
        foreign_server=_foreign(SERVER_OPTIONS),
    )


if __name__ == "__main__":
    print(page(), end="")
