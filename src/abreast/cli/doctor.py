"""``abreast doctor``"""

import argparse
import json
import shutil
import textwrap
from typing import Any

from abreast.cli import flags
from abreast.core.errors import ConfigError
from abreast.doctor.findings import Finding, notices_as
from abreast.options.command import typed

SUMMARY = "Say whether a model will run here, and if not, why. It downloads and loads no weights."
_INDENT = " " * 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--assume", metavar="4x24GiB", type=_gpus, help="plan for these GPUs instead of this machine")
    flags.add_engine_flags(parser, default="none, which checks the machine alone")


def _gpus(text: str) -> Any:
    from abreast.doctor.assumed import GPUS

    return typed(GPUS)(text)


def run(args: argparse.Namespace) -> int:
    from abreast.doctor import machine, model

    findings: list[Finding] = []
    given = flags.given(args, "engine.")
    with notices_as("options", findings):
        config, named = flags.engine_config(args), flags.named_model(args) is not None
    if args.assume and not named:
        raise ConfigError("--assume plans the memory of a model. Name one.")
    if args.assume:
        config = args.assume.settle(config, ranks_given="tensor_parallel_size" in given)
    else:
        findings += machine.examine(config)
    if named:
        model.examine(config, args.assume, findings)
    else:
        model.examine_without_model(config, findings)

    starts = all(finding.status != "failure" for finding in findings)
    if args.json:
        print(json.dumps({"starts": starts, "findings": [finding._asdict() for finding in findings]}, indent=2))
    else:
        _show(findings)
        subject, place = config.model if named else "A model that fits", "on those GPUs" if args.assume else "here"
        print(f"\n{subject} would {'' if starts else 'not '}start {place}.")
    return 0 if starts else 1


def _show(findings: list[Finding]) -> None:
    width = max(60, shutil.get_terminal_size((10_000, 0)).columns)
    for finding in findings:
        lines = [(f"{finding.status:<9}{finding.check:<13}", finding.detail), (_INDENT, f"Fix: {finding.fix}")]
        for lead, text in lines if finding.fix else lines[:1]:
            print(textwrap.TextWrapper(width, lead, _INDENT, break_long_words=False, break_on_hyphens=False).fill(text))
