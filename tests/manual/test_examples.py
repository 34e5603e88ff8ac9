"""The commands and code blocks of the README and the docs. support/manual/rules.py says which of them run."""

import ast
import contextlib
import csv
import io
import json
import os
import re
import shutil
import time

import pytest
import yaml

from abreast.cli.main import build_parser
from abreast.evaluate.definition import tomllib  # tomli, on Python 3.10

from support.manual import rules
from support.manual.guard.sitecustomize import refuses
from support.manual.pages import OUTPUTS, PAGES, SHELLS, Example, Page, programs

PARSER = build_parser()
READ = {path.name: Page(path.read_text(encoding="utf-8")) for path in PAGES}


def read_json(text):
    text = text.replace("{...}", "{}")
    try:
        return json.loads(text)
    except ValueError:
        return [json.loads(line) for line in text.splitlines()]


def read_csv(text):
    assert len({len(row) for row in csv.reader(io.StringIO(text))}) == 1


READERS = {"python": ast.parse, "py": ast.parse, "json": read_json, "csv": read_csv, "toml": tomllib.loads}
READERS |= {"yaml": lambda text: list(yaml.safe_load_all(text))}


def parse_error(capsys, command):
    """A `--config` file that the page does not show is taken as empty."""
    command = re.sub(r"(?<=--config )\S+", lambda it: it[0] if os.path.isfile(f"./{it[0]}") else os.devnull, command)
    capsys.readouterr()
    for arguments in map(rules.abreast_arguments, programs(command)):
        if arguments is not None:
            with contextlib.suppress(SystemExit):
                PARSER.parse_args(arguments)
    return capsys.readouterr().err


@pytest.mark.parametrize("name", READ)
def test_every_block_is_well_formed_and_is_run_or_excused(name):
    for block in READ[name].blocks:
        if block.language in READERS:
            READERS[block.language](block.text)
        else:
            assert block.language in SHELLS + OUTPUTS or block.excuse, (
                f"line {block.line}: nothing checks {block.language}"
            )
    unsafe = {str(it): rules.hazard(it) for it in READ[name].examples if not rules.excuse(it) and rules.hazard(it)}
    assert unsafe == {}


@pytest.mark.parametrize("name", READ)
def test_every_abreast_command_parses(name, tmp_path, monkeypatch, capsys):
    """So does one within a sentence, where it may stop short of its required arguments and say N for a number."""
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "DATA"):
        (tmp_path / folder).mkdir()
    page, errors = READ[name], {}
    commands = [it for it in page.examples if not it.is_python]
    for example in commands:
        page.write_files(example, tmp_path)
        errors[example.text] = parse_error(capsys, example.text)
    for text in page.mentions:
        error = parse_error(capsys, re.sub(r"\bN\b", "2", text.removesuffix("...")))
        errors.setdefault(text, "" if "required" in error else error)
    assert {text: error for text, error in errors.items() if error} == {}


def test_examples_are_found_in_each_form():
    page = Page(
        "Try `abreast list`.\n\n<!-- not run: too large -->\n```sh\nabreast chat big  # a comment\n```\n\n"
        '- A list:\n\n  ```sh\n  # only a comment\n  curl URL \\\n  -d \'{\n  "a": "# b"}\'\n  ```\n\n'
        "```python\n# a.py\nprint(1)\n```\n\n```console\n$ python a.py\n1\n```\n\n```python\nprint(2)\n```\n\n"
        "```sh\ncat > a.yaml <<'END'\nseed: 1\nEND\necho\n```\n\n```text\nabreast: a notice\nabreast doctor\n```\n"
    )
    assert page.mentions == ["abreast list"] and page.examples == [
        Example(5, "abreast chat big", excuse="too large"),
        Example(12, """curl URL  -d '{\n"a": "# b"}'"""),
        Example(23, "python a.py", output="1\n"),
        Example(27, "print(2)\n", is_python=True),
        Example(35, "echo"),
        Example(40, "abreast doctor"),
    ]
    assert [it.files for it in page.blocks if it.files] == [{"a.py": "# a.py\nprint(1)\n"}, {"a.yaml": "seed: 1\n"}]


@pytest.mark.parametrize(
    "command",
    [
        "curl http://127.0.0.1:11434/api/tags",
        "abreast chat --url https://example.invalid/v1",
        "abreast chat --dist-init-addr 192.0.2.1:29500",
        "HF_HOME=models abreast rm smollm2",
        "abreast rm smollm2 --download-dir /srv/models",
        "abreast list && rm -r models",
        "echo $(id)",
        "python -m http.server",
    ],
)
def test_a_command_that_could_reach_outside_is_not_run(command):
    assert rules.hazard(Example(1, command))


def test_the_guard_allows_only_the_tests_own_servers():
    def allowed(event, address):
        return not refuses(f"socket.{event}", (None, address), ports=[40000])

    assert allowed("connect", ("127.0.0.1", 40000)) and allowed("bind", ("127.0.0.1", 0))
    assert not any(allowed("connect", it) for it in [("127.0.0.1", 8000), ("192.0.2.1", 40000), "/run/other.sock"])
    assert not any(allowed("bind", it) for it in [("0.0.0.0", 0), ("", 0), ("127.0.0.1", 8000)])
    assert refuses("socket.getaddrinfo", ("example.invalid", 443), ports=[])


@pytest.fixture(
    scope="module", params=["tiny", pytest.param("published", marks=[pytest.mark.exhaustive, pytest.mark.hub])]
)
def models(request):
    return request.param


@pytest.fixture(scope="module")
def machine(models, tmp_path_factory, disk_cache_of_this_run):
    from support.manual.reader import Machine
    from support.manual.stand_ins import StandIns, serving_any_model

    root, kernels = tmp_path_factory.mktemp(models), disk_cache_of_this_run / "kernels"
    kernels.mkdir(exist_ok=True)
    stand_ins = StandIns(root, published=models == "published")
    with serving_any_model(stand_ins) as port, contextlib.closing(Machine(root, stand_ins, port, kernels)) as made:
        yield made
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not (shutil.which("bash") and shutil.which("curl")), reason="the examples need bash and curl")
@pytest.mark.parametrize("name", [name for name, page in READ.items() if not all(map(rules.excuse, page.examples))])
def test_the_examples_run(name, models, machine, tmp_path):
    """CI runs the quick ones on tiny random models. `make test-all` runs all, on SmolLM2 and MiniLM as published."""
    from support.manual.reader import Reader

    failures = []
    with Reader(machine, READ[name], tmp_path) as reader:
        for example in READ[name].examples:
            if not rules.excuse(example) and (models == "published" or not rules.COSTLY.search(example.text)):
                start = time.monotonic()
                try:
                    reader.follow(example)
                except AssertionError as error:
                    failures.append(f"{name}, {example}: {error}")
                print(f"{time.monotonic() - start:5.1f} s for {example}")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
