"""``abreast chat``, through a pipe and through a terminal."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pytest

from support.checkpoints import edit_json
from support.processes import refusal, run

# The command itself, noting each prompt that reaches the engine.
SPY = """
import json, sys
from abreast.cli.main import main
from abreast.engine.engine import Engine

submit = Engine.submit
def noted(engine, request, flow):
    with open(sys.argv[1], "a") as log:
        print(json.dumps(request.prompt), file=log)
    submit(engine, request, flow)
Engine.submit = noted
sys.exit(main(["chat", *sys.argv[2:]]))
"""
SAY_X = ["--logit-bias", '{"120": 100}', "--device", "cpu"]


def prompts(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def piped(tiny, tmp_path):
    def chat(data, *flags, model=tiny):
        done = run([sys.executable, "-c", SPY, tmp_path / "log", model, *SAY_X, "--max-tokens", 2, *flags], stdin=data)
        assert "Traceback" not in done.stderr
        return done, prompts(tmp_path / "log")

    return chat


def test_turns_and_commands(piped):
    done, seen = piped(b"a\n\nb\n/system be kind\n/clear\nc\n/claer\n/system off\n//d\n/exit\nnever\n", "--system", "S")
    assert (done.returncode, done.stdout) == (0, "xx\n" * 4) and "Did you mean '/clear'" in done.stderr
    assert seen == [
        "<s>[system]S<eot>[user]a<eot>[assistant]",
        "<s>[system]S<eot>[user]a<eot>[assistant]xx<eot>[user]b<eot>[assistant]",
        "<s>[system]be kind<eot>[user]c<eot>[assistant]",
        "<s>[user]c<eot>[assistant]xx<eot>[user]/d<eot>[assistant]",
    ]


@pytest.mark.parametrize(
    "data",
    [
        "你好\n🙂".encode(),
        "你好\r\n🙂\r\n".encode("utf-8-sig"),
        "你好\r\n🙂".encode("utf-16"),
        "你好你".encode()[:-1] + "\n🙂".encode(),
    ],
    ids=["utf-8", "bom", "utf-16", "half a character"],
)
def test_piped_text_as_it_really_comes(piped, data):
    done, seen = piped(data)
    assert done.returncode == 0 and seen[-1] == "<s>[user]你好<eot>[assistant]xx<eot>[user]🙂<eot>[assistant]"


def test_old_turns_go_when_the_context_fills_but_not_for_a_line_that_cannot_fit(piped):
    done, seen = piped(b"1\n2\n3\n4\n" + b"y" * 200 + b"\n5\n", "--max-model-len", 80, "--system", "S")
    assert (done.returncode, done.stdout) == (1, "xx\n" * 5)
    assert "oldest turn was dropped" in done.stderr and "max_model_len" in done.stderr
    assert re.findall(r"\](\w)<", seen[-1]) == ["S", "3", "4", "5"]


def test_a_model_without_a_template_is_refused_before_it_loads(piped, folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    done, _ = piped(b"hi\n", model=folder)
    assert "--chat-template" in refusal(done) and "memory plan" not in done.stderr


class Terminal:
    def __init__(self, command):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        subprocess.run(["stty", "-iutf8"], stdin=slave, check=True)
        self.process = subprocess.Popen(
            list(map(str, command)),
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self.unread = b""

    def expect(self, text):
        deadline = time.monotonic() + 90
        while text.encode() not in self.unread:
            assert time.monotonic() < deadline, self.unread
            if select.select([self.master], [], [], 1)[0]:
                self.unread += os.read(self.master, 65536)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode(errors="replace")

    def type(self, keys):
        self.expect(">>>")
        os.write(self.master, keys if isinstance(keys, bytes) else keys.encode())


@pytest.fixture
def terminal(tmp_path):
    opened = []

    def start(*arguments):
        opened.append(Terminal([sys.executable, "-c", SPY, tmp_path / "log", *arguments]))
        return opened[-1]

    yield start
    for each in opened:
        each.process.kill()
        each.process.wait()
        os.close(each.master)


def test_editing_goes_by_whole_characters_and_the_cache_is_reused(terminal, tiny, tmp_path):
    chat = terminal(tiny, *SAY_X, "--max-tokens", 2)
    up, left = "\x1b[A", "\x1b[D"
    for keys in ["你好\x7f\r", "a👨‍👩‍👧\x7f\r", f"🇨🇳{left}b\r", f"{up}{up}{up}们\r", b"c\xe4\xbd\r"]:
        chat.type(keys)
        status = chat.expect("prompt tokens cached")
    chat.type("\x04")
    assert chat.process.wait(30) == 0
    assert re.findall(r"\[user\](.*?)<eot>", prompts(tmp_path / "log")[-1]) == ["你", "a", "b🇨🇳", "你们", "c"]
    cached, total = map(int, re.search(r"(\d+) of (\d+)", status).groups())
    assert cached > total / 2


def test_ctrl_c_stops_the_reply_and_not_the_program(terminal, folder, tmp_path):
    edit_json(folder / "config.json", max_position_embeddings=200_000)
    chat = terminal(folder, "--logit-bias", '{"27": 100}', "--device", "cpu")
    for question in ("one\r", "two\r"):
        chat.type(question)
        chat.expect(r"\x1b\x1b")  # the model's escape characters stay text
        os.write(chat.master, b"\x03")
        chat.expect("stopped")
    chat.type("half a thought\x03")
    chat.expect("/exit")
    chat.type("/exit\r")
    assert chat.process.wait(30) == 0 and "[assistant]\x1b\x1b" in prompts(tmp_path / "log")[1]
