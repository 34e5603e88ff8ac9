"""The journal alone: whatever happens to its file, it gives back only results as they were appended."""

import contextlib
import shutil
from pathlib import Path

import pytest

from abreast.batch import journal as module
from abreast.batch.journal import Journal
from abreast.core.errors import ConfigError

RESULTS = {2: '{"text": "你好"}'.encode(), 0: b'{"text": "[1, 0]"}', 11: b'{"text": "%b"}' % (b"long " * 20)}
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "journal_1"


@pytest.fixture(autouse=True)
def results_span_several_chunks(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 40)
    monkeypatch.setattr(module.os, "fsync", lambda _: None)  # hundreds of journals are opened here


def opened(path):
    return contextlib.closing(Journal(path, "try again"))


def contents(journal):
    return {index: b"".join(journal.read(index))[:-1] for index in range(100) if index in journal}


@pytest.fixture
def path(tmp_path):
    with opened(tmp_path / "journal") as journal:
        journal.begin({"a": 1}, "tiny", 7)
        journal.append(5, [b'{"error": "too long"}'], failed=True)
        for index, result in RESULTS.items():
            journal.append(index, [result[:5], result[5:]], failed=False)
    return journal.path


def test_the_first_format_is_still_read(tmp_path):
    with opened(Path(shutil.copy(FORMAT_1, tmp_path))) as journal:
        journal.check({"a": 1})
        assert contents(journal) == RESULTS and journal.header["seed"] == 7


def test_cut_at_any_byte_it_keeps_the_whole_results_and_goes_on(path):
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        expected = dict(list(RESULTS.items())[: whole[:length].count(b"]\n")])
        with opened(path) as journal:
            assert contents(journal) == expected
            journal.begin({"a": 1}, "tiny", 7)
            journal.append(3, [b"{}"], failed=False)
        with opened(path) as journal:
            assert contents(journal) == expected | {3: b"{}"}


def test_a_changed_byte_costs_only_the_results_next_to_it(path):
    whole = path.read_bytes()
    for place in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with opened(path) as journal:
            found = contents(journal)
            assert found.items() <= RESULTS.items() and len(found) >= (1 if whole[place] == ord("\n") else 2)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"my notes", "not the journal"),
        (b'{"prompt": "a"}\n', "not the journal"),
        (b'{"abreast_journal": 1}\n', "damaged"),
        (b'{"abreast_journal": 2}\n', "Upgrade"),
    ],
)
def test_a_file_that_it_cannot_read_is_left_alone(path, data, named):
    path.write_bytes(data)
    with pytest.raises(ConfigError, match=named):
        Journal(path, "")
    assert path.read_bytes() == data
