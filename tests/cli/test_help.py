"""The help, the parser's errors, and completion."""

import argparse
import re
import shlex
import shutil

import pytest

from abreast.cli.help_pages import PAGES
from abreast.cli.main import build_parser
from abreast.core.near_misses import near_misses

from support.processes import COMMAND, abreast, in_process, python, refusal, run

PARSERS = {parser.command: parser for parser in build_parser().walk()}


@pytest.mark.parametrize("command", PARSERS)
def test_help_fits_one_screen_and_all_that_it_shows_works(command, capsys):
    parser, page = PARSERS[command], PAGES[command]
    done = in_process(capsys, *command.split(), "--help")
    lines = done.stdout.splitlines()
    assert done.returncode == 0 and len(lines) < 24 and max(map(len, lines)) < 80
    if parser.subcommands:
        assert list(page.common) == list(parser.subcommands)
    assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(page.common))) <= set(parser.offered_flags())
    for example in page.examples:
        words = shlex.split(re.search("abreast ([^)>]*)", example)[1])
        assert f"  {example}" in lines
        assert PARSERS[""].parse_args(words).command.startswith(command)


@pytest.mark.parametrize("command", PARSERS)
def test_the_full_help_has_every_flag_but_the_hidden_ones(command, capsys):
    text = in_process(capsys, *command.split(), "--help=all").stdout
    headings = " ".join(re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE))
    assert set(re.findall(r"(?:^| )(--?[a-zA-Z][\w-]*)", headings)) == set(PARSERS[command].offered_flags())
    assert not re.search(r" (X|\w+\.\w+_\w+)\b", headings)


def test_help_by_a_word(capsys):
    text = in_process(capsys, "serve", "--help=lora").stdout
    assert "--max-lora-rank N" in text and "--port" not in text
    assert "No option mentions" in in_process(capsys, "serve", "--help=zebra").stdout


def test_a_script_keeps_its_own_flags():
    theirs = ["--help=all", "--config", "a.yaml", "--max_len", "-O.mode=3"]
    assert PARSERS[""].parse_args(["launch", "train.py", *theirs]).arguments == theirs


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("serve --max-model-length", ["--max-model-len"]),
        ("serve --tensor-paralel-size", ["--tensor-parallel-size"]),
        ("serve --prot", ["--port"]),
        ("serve --apikey", ["--api-key"]),
        ("serve --gpu-memory-utilisation", ["--gpu-memory-utilization"]),
        ("serve --prefix-caching", ["--enable-prefix-caching"]),
        ("chat --temp", ["--temperature"]),
        ("chat --max_new_tokens", ["--max-tokens"]),
        ("chat --top", ["--top-p", "--top-k"]),
        ("run-batch -i a -o b --output", ["--output-file"]),
        ("run qwen3", ["chat"]),
        ("sevre", ["serve"]),
        ("run-batch -i a -o b --resume", []),
        ("serve --resume", []),
        ("eval --base-url", []),
        ("chat --min-model-len", []),  # the opposite
        ("chat --max-input-tokens", []),
        ("serve --api-key-file", []),
        ("serve --swap-spac", []),  # ignored
        ("serve --model-imp", []),  # refused
        ("eval --batch-siz", []),
    ],
)
def test_only_a_near_miss_that_works_is_suggested(capsys, line, meant):
    message = refusal(in_process(capsys, *line.split()))
    assert re.findall("'(.*?)'", message.partition("Did you mean")[2]) == meant


def test_a_flag_under_quite_another_name_is_explained(capsys):
    assert "--reuse" in refusal(in_process(capsys, "eval", "--resume"))
    assert "--models URL" in refusal(in_process(capsys, "eval", "--base_url=x"))
    assert "bench serve --base-url" in refusal(in_process(capsys, "bench", "latency", "--base-url", "x"))
    assert "| abreast chat" in refusal(in_process(capsys, "chat", "--quick", "Hi"))


@pytest.mark.parametrize(
    ("flag", "ours"),
    {"-t": "--num-threads", "-c": "--max-model-len", "-np": "--max-num-seqs", "-hf": "--model", "-e": "-e"}.items(),
)
def test_a_short_flag_is_not_taken_for_one_that_begins_like_it(capsys, flag, ours):
    with pytest.raises(SystemExit):
        PARSERS[""].parse_args(["serve", "gpt2", flag, "2"])
    message = capsys.readouterr().err
    assert f"{flag!r} is not an argument" in message and ours in message


def test_help_and_version_as_ollama_and_vllm_spell_them(capsys):
    for theirs, ours in {"help": "--help", "help bench serve": "bench serve --help", "-v": "--version"}.items():
        done = in_process(capsys, *theirs.split())
        assert done.returncode == 0 and done.stdout == in_process(capsys, *ours.split()).stdout


@pytest.mark.parametrize(
    ("name", "known", "expected"),
    [
        ("llama4", ["llama2", "llama3"], []),
        ("llama", ["llama2", "llama3", "tinyllama"], ["llama2", "llama3"]),
        ("Qwen/Qwen3-4B", ["Qwen/Qwen3-8B"], []),
        ("log_stats", ["disable_log_stats"], []),
        ("enable_log_stats", ["disable_log_stats"], []),
        ("maxTokens", ["max_tokens", "min_tokens"], ["max_tokens"]),
        ("max", ["max_a", "max_b", "max_c", "max_d"], []),
        ("", ["a"], []),
        ("a" * 10**6, ["a" * 10**6 + "b"], []),
    ],
    ids=range(9),
)
def test_near_misses(name, known, expected):
    assert near_misses(name, known) == expected


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "hunter2", "serve"],
        ["serve", "--apikey=hunter2"],
        ["serve", "--api-keyhunter2"],
        ["serve", "--api-key:hunter2"],
        ["serve", "--api-key hunter2"],
        ["serve", "--api-key", "a", "-hunter2"],
        ["serve", "--port", "sk-hunter2"],
        ["serve", "--hf-overrides", '{"token": "hunter2"'],
        ["serve", "--enforce-eager=sk-hunter2"],
        ["chat", "m", "--api-key", "a", "hunter2"],
        ["doctor", "m", "--api-key", "hunter2"],
        ["eval", "--judge-api-key", "a", "hunter2"],
        ["bench", "serve", "--header", "X-Auth: hunter2"],
        ["sk-hunter2"],
    ],
    ids=" ".join,
)
def test_an_error_shows_no_key(capsys, words):
    done = in_process(capsys, *words)
    assert done.returncode == 2 and refusal(done) and "unter2" not in done.stderr + done.stdout


def test_help_and_list_load_no_engine(tmp_path):
    script = """
        import contextlib, sys
        from abreast.cli.main import main
        def loaded(*words):
            with contextlib.suppress(SystemExit):
                main(words)
            return [it for it in ("yaml", "argcomplete", "numpy", "abreast.runner", "llvmlite") if it in sys.modules]
        print(loaded("--help"), loaded("list", "--download-dir", sys.argv[1]))
    """
    assert python(script, tmp_path).stdout.endswith("[] ['numpy']\n")


def completions(line, tmp_path):
    """As the shell's script asks for them."""
    asking = {"_ARGCOMPLETE": 1, "COMP_LINE": line, "COMP_POINT": len(line), "_ARGCOMPLETE_IFS": "\n"}
    places = {"_ARGCOMPLETE_STDOUT_FILENAME": tmp_path / "out", "HF_HUB_CACHE": tmp_path, "OLLAMA_MODELS": tmp_path}
    assert abreast(env=asking | places | {"ABREAST_CACHE_DIR": tmp_path}).returncode == 0
    return (tmp_path / "out").read_text().split()


@pytest.mark.slow
def test_completion_offers_the_flags_of_the_help_and_their_values(tmp_path):
    assert set(completions("abreast serve -", tmp_path)) == set(PARSERS["serve"].offered_flags())
    assert any(it.help == argparse.SUPPRESS for it in PARSERS["serve"]._actions)
    assert completions("abreast bench latency --dtype b", tmp_path) == ["bfloat16"]
    assert completions(f"abreast serve --config {tmp_path}/ou", tmp_path) == [f"{tmp_path}/out"]
    (tmp_path / "models--me--tiny/snapshots").mkdir(parents=True)
    assert completions("abreast rm ", tmp_path) == ["me/tiny"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(abreast completion bash)"; COMP_LINE="abreast chat --temp"; COMP_POINT=19; '
            'set -- $(complete -p abreast | grep -o "_python[a-z_]*"); $1 abreast; echo $COMPREPLY',
        ),
        ("fish", "abreast completion fish | source; complete -C 'abreast chat --temp'"),
    ],
)
def test_completion_in_a_shell(tmp_path, shell, script):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "abreast").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (tmp_path / "abreast").chmod(0o755)
    done = run([shell, "-c", script], env={"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": tmp_path})
    assert done.stdout.split()[:1] == ["--temperature"], done.stderr
