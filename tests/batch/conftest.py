import json

import pytest

from support.processes import in_process


@pytest.fixture
def write_lines(tmp_path):
    def write(lines, name="in.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / name

    return write


@pytest.fixture
def command(tiny, capsys):
    """Runs a command in this process. ``results`` holds what it printed."""

    def call(name, *arguments, model=tiny):
        done = in_process(capsys, name, model, "--device", "cpu", *arguments)
        done.results = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
        return done

    return call
