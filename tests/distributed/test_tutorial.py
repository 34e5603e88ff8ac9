"""Runs every example of docs/collectives.md, and compares what it prints."""

import re
import sys
from pathlib import Path

import pytest

from support.processes import run

PAGE = (Path(__file__).parents[2] / "docs/collectives.md").read_text()
SCRIPTS = {name: code for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL)}
RUNS = re.findall(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL)
CASES = [  # several ranks that each import torch take long
    pytest.param(command, out, id=command, marks=[pytest.mark.slow] if "torch" in SCRIPTS[command.split()[-1]] else [])
    for command, out in RUNS
]


@pytest.mark.parametrize(("command", "printed"), CASES)
def test_an_example_prints_what_the_page_says(tmp_path, command, printed):
    program, *arguments = command.split()
    (tmp_path / arguments[-1]).write_text(SCRIPTS[arguments[-1]])
    done = run([Path(sys.executable).with_name(program), *arguments], cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (sorted(done.stdout.splitlines()), done.returncode) == (printed.splitlines(), 0), done.stderr


def test_every_script_is_run():
    assert len(SCRIPTS) == PAGE.count("```python") and {command.split()[-1] for command, _ in RUNS} == SCRIPTS.keys()
