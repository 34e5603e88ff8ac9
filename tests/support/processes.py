"""Runs the command, or a script, as a user would."""

import os
import subprocess
import sys
import textwrap

COMMAND = [sys.executable, "-m", "abreast"]


def run(command, stdin=b"", env=None, **options):
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, env=environment, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
    return done


def abreast(*arguments, **options):
    return run([*COMMAND, *arguments], **options)


def in_process(capsys, *arguments):
    """As ``abreast``, but without the cost of a process. An error that would print a traceback is raised instead."""
    from abreast.cli.main import main

    capsys.readouterr()
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stopped:
        status = stopped.code
    return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())


def python(script, *arguments, **options):
    done = run([sys.executable, "-c", textwrap.dedent(script), *arguments], **options)
    assert done.returncode == 0, done.stderr
    return done


def refusal(done):
    """The one-paragraph error of a command that failed."""
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr
    last = done.stderr.strip().splitlines()[-1]
    assert last.startswith("abreast: error: "), done.stderr
    return last
