"""The test suite's cases that take ``--device``. They are mostly small and in float32, with many edge cases."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from gpu_check.worker import ABSENT, Skipped

TESTS = Path(__file__).resolve().parent.parent
NEEDS = {"backends/test_formats.py": "gguf"}
"""The files that import a package which the machine may lack."""
_PER_PART = 6


def _device_tests(path):
    """Those that reach the device, by a fixture of a conftest or through the file's own."""
    functions = [it for it in ast.parse(path.read_text()).body if isinstance(it, ast.FunctionDef)]
    fixtures = {it.name: {argument.arg for argument in it.args.args} for it in functions}

    def reaches(name):
        return any(map(reaches, fixtures[name])) if name in fixtures else name in ("gpu", "start", "pytestconfig")

    return [name for name in fixtures if name.startswith("test_") and reaches(name)]


def parts():
    """A file's name, and some of its tests. Each part is a check, so that they compile side by side."""
    for path in sorted(it for folder in ("backends", "cuda") for it in TESTS.glob(f"{folder}/test_*.py")):
        for_cpus = path.stem in ("test_balance", "test_fixed_point", "test_other_cpus")
        names = [] if for_cpus else _device_tests(path)
        for first in range(0, len(names), _PER_PART):
            yield path.relative_to(TESTS).as_posix(), names[first : first + _PER_PART]


def run_pytest(tests, device, rehearsal):
    """A rehearsal only collects them, since `make test-all` runs them on the CPU."""
    hidden = ABSENT if rehearsal else ()
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import pytest; sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, *(f"tests/{test}" for test in tests), "--device", device, "-m", ""]
    command += ["-q", "--tb=short", "-p", "no:cacheprovider", *(["--collect-only"] if rehearsal else [])]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        command, cwd=TESTS.parent, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def run(trial, file, *names):
    if file in NEEDS and not importlib.util.find_spec(NEEDS[file]):
        raise Skipped(f"It takes the {NEEDS[file]} package.")
    done = run_pytest([f"{file}::{name}" for name in names], trial.device, trial.rehearsal)
    lines = (done.stdout.strip() or done.stderr.strip()).splitlines() or [f"pytest ended with {done.returncode}."]
    trial.record(result=lines[-1], failed_tests=[line for line in lines if line.startswith(("FAILED", "ERROR"))][:50])
    if done.returncode:
        trial.record(output=(done.stdout + done.stderr)[-6000:])
    trial.expect(done.returncode == 0, lines[-1])
