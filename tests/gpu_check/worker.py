"""A process that runs one check after another."""

import faulthandler
import gc
import importlib
import json
import logging
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from abreast.core.notices import hide_bars, logger
from abreast.system.children import die_with_parent

ABSENT = "fastapi", "gguf", "llguidance", "prompt_toolkit", "pydantic", "ray", "starlette", "uvicorn", "wcwidth"
"""A machine with a GPU often has torch and transformers, and none of these. A rehearsal hides them."""


class Skipped(Exception):
    """This machine cannot run the check."""


class Trial(logging.Handler):
    """What a check is given. Facts are sent at once, so that they outlast a crash. So are the engine's notices."""

    def __init__(self, send, folder, machine):
        super().__init__()
        self._send, self.folder, self.machine = send, folder, machine
        self.rehearsal = os.environ["TRITON_INTERPRET"] == "1"
        self.device = "cpu" if self.rehearsal else "cuda"
        self._facts, self.faults = {}, []

    def emit(self, record):
        self.extend("notices", [record.getMessage()])

    def record(self, **facts):
        self._facts |= facts
        self._send({"facts": facts})

    def extend(self, name, items):
        self.record(**{name: [*self._facts.get(name, ()), *items]})

    def figure(self, name, value, **target):
        """For the head of the report."""
        self.record(figures=self._facts.get("figures", {}) | {name: {"value": round(value, 3), **target}})

    def expect(self, holds, fault):
        """Otherwise the check goes on, and fails at its end."""
        self.faults += [] if holds else [fault]

    @property
    def notices(self):
        return self._facts.get("notices", [])

    def size(self, real, rehearsed):
        return rehearsed if self.rehearsal else real

    def dtype(self, name, overflows_float16=False):
        """Triton's interpreter is wrong in bfloat16, and GPUs before Ampere have none."""
        if name == "bfloat16" and not self.machine["bfloat16"]:
            return "float32" if overflows_float16 else "float16"
        return name


def prepare_rehearsal():
    from support.interpreter import define_kernels

    define_kernels()
    from gpu_check.rehearsal import spare_the_interpreter

    spare_the_interpreter()


def attempt(trial, function, arguments, gib):
    """The status, and the detail."""
    try:
        if gib > trial.machine.get("free_gib", gib):
            raise Skipped(f"It takes {gib} GiB of the GPU.")
        module, _, name = function.rpartition(".")
        getattr(importlib.import_module(module), name)(trial, *arguments)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        trial.faults.append(f"{type(error).__name__}: {str(error)[:1500]}\n{traceback.format_exc(-8)[-4000:]}")
    return "failed" if trial.faults else "passed", " ".join(trial.faults)


def gpu_is_spent():
    """After an illegal address, for one, it is of no use to this process. Otherwise this frees what the check took."""
    gc.collect()
    if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return True
    return torch.cuda.memory_reserved() > 1 << 29


def main():
    die_with_parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    hide_bars()
    os.set_inheritable(pipe := int(sys.argv[1]), False)

    def send(message):
        with open(pipe, "w", closefd=False) as stream:
            print(json.dumps(message, default=str), file=stream)

    if os.environ["TRITON_INTERPRET"] == "1":
        sys.modules.update(dict.fromkeys(ABSENT))
        prepare_rehearsal()
    for function, arguments, given in map(json.loads, sys.stdin):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            # Kernels that were timed beside other checks must not be chosen for a later one, or for the user's models.
            os.environ["ABREAST_CACHE_DIR"] = f"{folder}/cache"
            logger.addHandler(trial := Trial(send, Path(folder), given["machine"]))
            status, detail = attempt(trial, function, arguments, given["gib"])
            logger.removeHandler(trial)
        send({"status": status, "detail": detail, "spent": gpu_is_spent()})


if __name__ == "__main__":
    from gpu_check import worker  # so that the checks' Skipped is this one

    worker.main()
