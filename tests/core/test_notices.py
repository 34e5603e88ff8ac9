"""What a redirected stderr gets."""

import logging

from abreast.core import logged_bar
from abreast.core.notices import notice, progress


def test_bars_that_overlap_are_whole_lines(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logged_bar, "_INTERVAL_SECONDS", 0)
    with progress("outer", 2, delay=0) as outer:
        with progress("inner", 1, delay=0, leave=False, bar_format="{desc}: {n}") as inner:
            inner.update()
        outer.update(2)
    said = capsys.readouterr().err
    assert "inner: 0\ninner: 1\nouter: 100% 2/2" in said and all(it.isprintable() for it in said.split("\n"))
    assert not [it for it in caplog.records if it.name == "abreast"]


def test_a_quick_job_shows_no_bar(capsys):
    with progress("quick", 1, delay=60) as bar:
        bar.update()
    assert capsys.readouterr().err == ""


def test_a_notice_cannot_command_the_terminal(capsys):
    notice("模型\u3000\x1b[2J\x9b\r\nnext")
    logging.getLogger("abreast").error("a\nb")
    assert capsys.readouterr().err == "abreast: 模型\u3000\\x1b[2J\\x9b next\nabreast: a\\nb\n"
