import json
from types import SimpleNamespace
from unittest import mock

import pytest

from abreast.cli.main import main
from abreast.evaluate import hosts

from support.checkpoints import write_checkpoint
from support.datasets import write, write_data


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A tiny model with a context that holds every benchmark's shots, at a byte a token."""
    return write_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture
def evaluate(tmp_path, capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hosts, "start_engine", start := mock.Mock(side_effect=hosts.start_engine))

    def run(*arguments):
        start.reset_mock()
        (scores := tmp_path / "scores.json").unlink(missing_ok=True)
        try:
            status = main(["eval", "--device", "cpu", "--output-json", str(scores), *map(str, arguments)])
        except SystemExit as stopped:
            status = stopped.code
        out, err = capsys.readouterr()
        folder = max(tmp_path.glob("outputs/default/*"), default=None)
        files = sorted(tmp_path.glob(f"outputs/default/{folder and folder.name}/items/*/*.jsonl"))
        return SimpleNamespace(
            status=status,
            out=out,
            err=err,
            loads=start.call_count,
            folder=folder,
            scores=json.loads(scores.read_text()) if scores.exists() else None,
            records=[json.loads(line) for path in files for line in path.read_text().split("\n") if line[-1:] == "}"],
        )

    return run


@pytest.fixture(autouse=True)
def endpoints_of_this_test(monkeypatch):
    """No key or address comes from the environment, and a retry does not wait long."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setattr("abreast.evaluate.endpoints.client.LONGEST_WAIT", 0.005)


@pytest.fixture
def sums(tmp_path):
    """A user's own file, in which the question "n?" has the answer n."""
    return write(tmp_path / "sums.csv", "question,answer\n" + "".join(f"{it}?,{it}\n" for it in range(100, 140)))
