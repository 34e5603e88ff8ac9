"""A checkpoint that changes between its audit and the reading of its weights is an error."""

import os
import shutil
from pathlib import Path

import pytest

from abreast import LLM, AbreastError
from abreast.runner import start as starting

from support.checkpoints import shards

QUANTIZED = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/quantized/*/config.json"))


def overwrite(path):
    """In place, and with the old time of modification."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\1\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(path):
    overwrite(other := Path(shutil.copy2(path, path.with_suffix(".new"))))
    other.replace(path)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture
def refused(monkeypatch):
    def start(folder, change, **options):
        def plan(*given, plan=starting.plan_memory):
            change(shards(folder)[-1])
            return plan(*given)

        monkeypatch.setattr(starting, "plan_memory", plan)
        with pytest.raises(AbreastError, match=r"safetensors has changed since the model was opened"):
            LLM(folder, device="cpu", **options)

    return start


@pytest.mark.parametrize("change", [overwrite, replace, cut_short])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_however_it_changes(folder, refused, change, backend):
    refused(folder, change, backend=backend)


@pytest.mark.parametrize("stored", QUANTIZED, ids=lambda path: path.name)
def test_a_quantized_one_too(tmp_path, refused, stored):
    refused(shutil.copytree(stored, tmp_path / "model"), overwrite, backend="torch", skip_tokenizer_init=True)
