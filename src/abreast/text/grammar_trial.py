"""Compiles a grammar in a child process first. One that hangs or overflows the stack kills only the child."""

import subprocess
import sys
import threading

from abreast.system.children import die_with_parent, python_command

SECONDS = 5
_CHILDREN = threading.Semaphore(2)


def trial_fault(source: str) -> str | None:
    """Errors that llguidance can report are left to the real compile."""
    nowhere = subprocess.DEVNULL
    try:
        with _CHILDREN:
            done = subprocess.run(python_command(__name__), input=source.encode(), stderr=nowhere, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return f"compiling it takes over {SECONDS} s"
    return "it is nested too deeply" if done.returncode < 0 else None


def main() -> None:
    die_with_parent()
    import llguidance

    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0)
    matcher.compute_bitmask()
