"""``--uds``"""

import os
import socket

import pytest

from abreast.core.errors import ConfigError
from abreast.server.listeners import reserve
from abreast.server.settings import ServerConfig

from support.processes import in_process, refusal

CONFIG = ServerConfig(uds="s.sock")


@pytest.fixture(autouse=True)
def short_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bound(path):
    made = socket.socket(socket.AF_UNIX)
    made.bind(path)
    return made


def is_live(path):
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(path) == 0


def test_a_stale_socket_is_replaced_and_the_file_is_removed_at_the_end():
    bound("s.sock").close()
    with reserve(CONFIG) as listen:
        listen()
        assert is_live("s.sock")
    assert os.listdir() == []


def test_of_two_servers_that_load_at_once_the_later_is_refused():
    with reserve(CONFIG) as first:
        with pytest.raises(ConfigError, match="another program"), reserve(CONFIG) as second:
            first()
            second()
        assert is_live("s.sock")


def test_a_server_that_drains_leaves_the_next_ones_socket():
    with reserve(CONFIG) as new:
        with reserve(CONFIG) as old:
            old().close()
            new()
        assert is_live("s.sock")


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("live", "another program"),
        ("file", "is not a socket"),
        ("link", "is not a socket"),
        (".", "is not a socket"),
        ("x" * 200, "200 bytes"),
        ("missing/s.sock", "a folder that exists"),
        ("file/s.sock", "a folder that exists"),
    ],
)
def test_a_path_that_cannot_work_is_refused_before_the_model_is_opened(tmp_path, capsys, path, said):
    (tmp_path / "file").write_text("mine")
    os.symlink("file", "link")
    with bound("live") as live:
        live.listen()
        assert said in refusal(in_process(capsys, "serve", "./missing", "--uds", path))
        assert is_live("live") and (tmp_path / "link").read_text() == "mine"
