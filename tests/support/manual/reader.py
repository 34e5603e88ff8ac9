"""Follows one page from top to bottom, in an empty folder and with a home, a Hub and caches of its own."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from support.manual import rules
from support.manual.pages import programs
from support.ranks import eventually

_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "LANG", "NUMBA_CPU_NAME", "OMP_WAIT_POLICY", "TMPDIR")
_TYPED = "Name a river.\n"
_SECONDS = 600


class Machine:
    """What all pages share. Only the compiled kernels come from outside it."""

    def __init__(self, root, stand_ins, hub_port, kernels):
        self.stand_ins, self.root, self._hub_port = stand_ins, root, hub_port
        self._servers, self._port = contextlib.ExitStack(), None
        python = shlex.quote(sys.executable)
        curl = f"{shutil.which('curl')} -q --fail-with-body -sS --connect-to ::127.0.0.1:${{EXAMPLE_PORTS##* }}"
        tools = {"abreast": f"{python} -m abreast", "python": python, "python3": python, "curl": curl}
        for folder in ("bin", "home", "cache"):
            (root / folder).mkdir()
        for name, command in tools.items():
            (root / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (root / "bin" / name).chmod(0o755)
        (root / "cache/kernels").symlink_to(kernels)

    def close(self):
        self._servers.close()

    def start(self, command, folder, port=None, **streams):
        """``port`` is that of the server which it may reach, besides the Hub."""
        inherited = [os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(os.pathsep) if it]
        environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ} | {
            "PATH": self.root / "bin",
            "HOME": self.root / "home",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("guard")), *inherited]),
            "EXAMPLE_PORTS": f"{self._hub_port} {port or self._hub_port}",
            "HF_HOME": self.root / "home/hub",
            "HF_ENDPOINT": f"http://127.0.0.1:{self._hub_port}",
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "OLLAMA_MODELS": self.stand_ins.ollama,
            "ABREAST_CACHE_DIR": self.root / ("empty" if "cache clear" in command else "cache"),  # spares the kernels
            "CUDA_VISIBLE_DEVICES": "",
        }
        environment = {name: str(value) for name, value in environment.items()}
        shell = [shutil.which("bash"), "--norc", "-o", "pipefail", "-c", command]
        return subprocess.Popen(shell, cwd=folder, env=environment, text=True, start_new_session=True, **streams)

    @contextlib.contextmanager
    def serving(self, command, folder):
        """Yields the port, or None for a Unix socket. Then it ends the server as an operator would."""
        log = folder / "server.log"
        unix_socket = re.search(r"--uds (\S+)", command)
        command += "" if unix_socket else " --host 127.0.0.1 --port 0"
        with log.open("w") as file:
            process = self.start(command, folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        with _ended(process):
            eventually(lambda: "serving at" in log.read_text() or process.poll() is not None, _SECONDS)
            assert process.poll() is None, log.read_text()
            port = None if unix_socket else re.search(r"serving at http://127.0.0.1:(\d+)", log.read_text())[1]
            target = f"--unix-socket {unix_socket[1]} http://localhost" if unix_socket else f"http://127.0.0.1:{port}"
            assert self.start(f"curl {target}/health", folder, port).wait(_SECONDS) == 0, log.read_text()
            yield port
            process.terminate()
            assert process.wait(_SECONDS) == 0, log.read_text()

    def shared_server(self):
        """For the clients of a page that has started none."""
        if self._port is None:
            self._port = self._servers.enter_context(self.serving("abreast serve smollm2", self.root))
        return self._port


@contextlib.contextmanager
def _ended(process):
    with process:
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Reader(contextlib.ExitStack):
    """A server runs until the page starts another, and the page's clients talk to it."""

    def __init__(self, machine, page, folder):
        super().__init__()
        self._machine, self._page, self._folder, self._port = machine, page, folder, None

    def follow(self, example):
        assert not rules.hazard(example), rules.hazard(example)
        self._page.write_files(example, self._folder)
        self._machine.stand_ins.provide(example.text, self._folder)
        text = example.text
        arguments = None if example.is_python else rules.abreast_arguments(programs(text)[-1])
        if arguments and arguments[0] == "serve" and not any(it.startswith("--help") for it in arguments):
            self._port = None
            self.close()
            self._port = self.enter_context(self._machine.serving(text.removesuffix("&"), self._folder))
            return
        port = (self._port or self._machine.shared_server()) if rules.OWN_SERVER.search(text) else None
        text = rules.OWN_SERVER.sub(f"127.0.0.1:{port}", text)
        if example.is_python:
            (self._folder / "example.py").write_text(text)
            text = "python example.py"
        elif arguments and arguments[0] == "eval":  # in place of downloading the benchmarks
            text += f" --data-dir {shlex.quote(str(self._machine.stand_ins.files / 'data'))}"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._machine.start(text, self._folder, port, **pipes)
        with _ended(process):
            out, errors = process.communicate(_TYPED, _SECONDS)
        assert process.returncode == 0, f"exit status {process.returncode}\n{out[-1000:]}{errors[-2000:]}"
        if example.output is not None and text.endswith(".py"):  # other outputs depend on the machine or the model
            assert sorted(out.splitlines()) == sorted(example.output.splitlines()), out
        print(out[-1000:])
