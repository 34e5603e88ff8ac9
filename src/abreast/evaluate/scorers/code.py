"""Runs a model's code against tests, in a child process. The limits stop accidents; they are no security boundary."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap

CPU_SECONDS = 3
WALL_SECONDS = 15
MEMORY_BYTES = 2 << 30
_FILE_BYTES = 16 << 20
_PASSED = 86
"""Not 0, which code that exits before its tests would give."""
_BLOCK = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_CHILD = f"""
import os, resource, signal, sys
signal.alarm({WALL_SECONDS} + 5)  # in case the parent is killed
for name, most in dict(CPU={CPU_SECONDS}, AS={MEMORY_BYTES}, FSIZE={_FILE_BYTES}, CORE=0).items():
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most + (name == "CPU")))
    except (ValueError, OSError):  # the limit is lower already, or macOS does not have it
        pass
source, result, leave = sys.stdin.buffer.read(), open("../result", "w"), os._exit
try:
    exec(compile(source, "solution", "exec"), {{"__name__": "solution"}})
except BaseException as error:
    result.write(f"{{type(error).__name__}}: {{error}}"[:200])
    result.close()
    leave(1)
leave({_PASSED})
"""


def from_chat(reply: str, entry_point: str) -> str:
    """The last block that defines the function, or else the first block, or else the whole reply."""
    blocks: list[str] = _BLOCK.findall(reply)
    defining = [block for block in blocks if re.search(rf"\bdef {re.escape(entry_point)}\b", block)]
    code = textwrap.dedent(defining[-1]) if defining else blocks[0] if blocks else reply
    return re.sub(r"(?m)^from __future__ .*", "", code)  # it would follow the prompt, where it is an error


def run(program: str) -> str:
    """``passed``, or why it did not."""
    environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    with tempfile.TemporaryDirectory(prefix="abreast-code-", ignore_cleanup_errors=True) as folder:
        os.mkdir(work := os.path.join(folder, "work"))
        with subprocess.Popen(
            [sys.executable, "-s", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=work,
            env=environment,
            start_new_session=True,
        ) as child:
            try:
                child.communicate(program.encode(errors="replace"), WALL_SECONDS)
            except subprocess.TimeoutExpired:
                return "timed out"
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        if child.returncode in (_PASSED, -signal.SIGXCPU):
            return "passed" if child.returncode == _PASSED else "timed out"
        with contextlib.suppress(OSError), open(os.path.join(folder, "result"), errors="replace") as file:
            if cause := file.read(200).strip(": "):
                return cause
        return f"it ended before its tests did, with status {child.returncode}"
