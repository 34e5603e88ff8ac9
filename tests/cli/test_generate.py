"""``abreast generate``, and what all commands share."""

import json
import re

import pytest

from abreast import SamplingParams
from abreast.batch.defaults import reply_params
from abreast.cli.main import main

from support.checkpoints import edit_json
from support.processes import COMMAND, abreast, in_process, refusal, run

FLAGS = ["--device", "cpu", "--temperature", "0", "--max_tokens=6"]
GREEDY = SamplingParams(temperature=0, max_tokens=6)
HELLO = [{"role": "user", "content": "你好"}]


@pytest.fixture
def generate(tiny, capsys):
    def call(*arguments):
        status = main(["generate", str(tiny), *FLAGS, *map(str, arguments)])
        return status, *capsys.readouterr()

    return call


def test_one_prompt_goes_through_the_template_unless_raw(generate, llm):
    assert generate("--prompt", "你好")[:2] == (0, llm.chat(HELLO, GREEDY)[0].outputs[0].text + "\n")
    assert generate("--prompt", "你好", "--raw")[1] == llm.generate("你好", GREEDY)[0].outputs[0].text + "\n"
    result = json.loads(generate("--prompt", "a", "--raw", "--temperature", 1, "--seed", 3, "--n", 2)[1])
    expected = llm.generate("a", SamplingParams(seed=3, n=2, max_tokens=6))[0].outputs
    assert [each["token_ids"] for each in result["outputs"]] == [each.token_ids for each in expected]


@pytest.mark.parametrize(
    ("model", "chosen", "temperature"),
    [
        ({}, {"seed": None}, 0),
        ({"temperature": 0.6}, {}, 0.6),
        ({}, {"top_p": 0.9}, 1),
        ({"temperature": 0}, {"n": 2}, 1),
        ({"temperature": 0, "top_p": 0.9}, {"seed": None}, 0),
        ({"temperature": 0.6}, {"temperature": 0, "seed": 1}, 0),
    ],
)
def test_flags_default_to_the_generation_config_and_the_context(model, chosen, temperature):
    params = reply_params(model, chosen)
    assert (params.temperature, params.max_tokens) == (temperature, None)


def test_a_file_of_prompts_keeps_its_order_and_a_bad_one_fails_alone(generate, llm, tmp_path):
    lines = [
        {"id": 7, "prompt": "你好"},
        {"messages": HELLO, "max_tokens": 2, "logprobs": 1},
        {"prompt": "x" * 5000},
        {"prompt_token_ids": [320]},
        "你好",
        *[{"prompt_token_ids": [5, index]} for index in range(20)],
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    status, out, err = generate("--prompts", tmp_path / "in", "--output", tmp_path / "out", "--max-num-seqs", 2)
    results = [json.loads(line) for line in (tmp_path / "out").read_text().split("\n")[:-1]]
    tokens = [result["outputs"][0]["token_ids"] if "outputs" in result else None for result in results]
    hello = llm.chat(HELLO, GREEDY)[0].outputs[0].token_ids
    assert tokens[:5] == [hello, hello[:2], None, None, hello] and results[0]["id"] == 7
    assert tokens[5:] == [each.outputs[0].token_ids for each in llm.generate(lines[5:], GREEDY)]
    assert results[1]["outputs"][0]["logprobs"][0][str(hello[0])]["rank"] == 1 and "0 to 319" in results[3]["error"]
    assert (status, out) == (1, "") and "2 of 25 prompts failed" in err and "line 3" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "gbk"])
def test_a_file_as_people_save_it(generate, tmp_path, encoding):
    (tmp_path / "clean").write_text('{"prompt": "你好，世界"}\n{"prompt": "再见"}\n')
    (tmp_path / "saved").write_bytes('{"prompt": "你好，世界"} \r\n\r\n{"prompt": "再见"}'.encode(encoding))
    assert generate("-i", tmp_path / "saved")[:2] == generate("-i", tmp_path / "clean")[:2]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b'{"prompt": "a"}\n{"prompt": \n{"text": "b"}', "Line 2: it is not JSON.* Line 3: it needs exactly one of"),
        (b'{"prompt": "a", "top_p": 7}', "Line 1: top_p"),
        (b'{"prompt": "a", "score": 1e999}', "Line 1: the number '1e999'"),
        (b'{"prompt": 5}', "must be a string"),
        (b'[\n {"prompt": "a"}\n]', "one object a line"),
        ('{"prompt": "a"}\n{"prompt": "déjà été"}'.encode("cp1252"), r"not UTF-8 text \(see line 2"),
        (b"\n", "no prompts"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_loads(generate, tmp_path, data, named):
    (tmp_path / "in").write_bytes(data)
    (tmp_path / "out").write_text("earlier results")
    status, _, err = generate("-i", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1 and re.search(named, err) and "memory plan" not in err
    assert (tmp_path / "out").read_text() == "earlier results"


def test_the_input_is_never_overwritten(generate, tmp_path):
    (tmp_path / "in").write_text('"a"')
    assert "would be lost" in generate("-i", tmp_path / "in", "-o", tmp_path / "in")[2]
    assert "no folder" in generate("-i", tmp_path / "in", "-o", tmp_path / "no/out")[2]
    assert (tmp_path / "in").read_text() == '"a"'


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("generate M --prompt a --max-model-length 5", "Did you mean '--max-model-len'"),
        ("generate M --prompt a --top-p 3", "top_p must be"),
        ("generate M --prompt a --max-memory plenty", "2GiB"),
        ("generate M --prompt a --max-memory 1MiB", "max_memory="),
        ("generate M --prompt a --kv-cache-dtype int4", "int4"),
        ("generate M --prompt a --hf-overrides {", "JSON"),
        ("generate M --prompt a --model other", "twice"),
        ("generate M --prompts /no/such/file", "cannot be read"),
        ("generate M", "--prompt"),
        ("chat /no/such/folder", "no folder"),
        ("talk", "chat"),
    ],
)
def test_an_error_is_a_paragraph_without_a_traceback(tiny, capsys, arguments, named):
    assert named in refusal(in_process(capsys, *(tiny if word == "M" else word for word in arguments.split())))


def test_the_process_exits_with_the_status_of_an_error():
    done = abreast("chat", "/no/such/folder")
    assert "no folder" in refusal(done) and done.returncode == 1


def test_failed_results_run_again_without_their_old_error(generate, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"prompt": "x" * 100, "tags": [{"a": [1]}, 2]}))
    assert generate("-i", tmp_path / "in", "-o", tmp_path / "failed", "--max-model-len", 32)[0] == 1
    again = generate("-i", tmp_path / "failed")
    assert again[:2] == generate("-i", tmp_path / "in")[:2] and json.loads(again[1])["tags"] == [{"a": [1]}, 2]


def test_a_system_prompt_is_not_dropped_in_silence(generate, tmp_path):
    (tmp_path / "in").write_text('{"prompt_token_ids": [5]}')
    assert "--system cannot be added" in generate("-i", tmp_path / "in", "--system", "Be brief.")[2]


def test_with_a_broken_template_a_prompt_is_continued(generate, folder, capsys):
    edit_json(folder / "tokenizer_config.json", chat_template="{% for %}")
    done = in_process(capsys, "generate", folder, *FLAGS, "--prompt", "a")
    assert done.stdout == generate("--prompt", "a", "--raw")[1] and "chat does not" in done.stderr


def test_a_dict_flag_takes_the_spelling_of_the_messages(generate):
    assert generate("--prompt", "a", "--hf-overrides", "{'rope_scaling': None}")[0] == 0


def test_a_closed_stdout_does_not_stop_results_going_to_a_file(tiny, tmp_path):
    done = run(["sh", "-c", '"$@" >&-', "sh", *COMMAND, "generate", tiny, *FLAGS, "-p", "a", "-o", tmp_path / "out"])
    assert done.returncode == 0 and json.loads((tmp_path / "out").read_text())["outputs"]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("generation_config.json", "[" * 100_000, "nests too deeply"),
        ("generation_config.json", '{"a": ' + "9" * 5000 + "}", "huge number"),
    ],
    ids=["deep", "long"],
)
def test_json_that_python_cannot_hold_is_named(folder, capsys, name, text, named):
    (folder / name).write_text(text)
    assert named in refusal(in_process(capsys, "generate", folder, "--prompt", "a"))


@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 1e308}, {"type": "yarn", "beta_fast": 1e308}])
def test_a_huge_rope_setting_is_named(generate, scaling):
    assert "must be a number" in generate("--prompt", "a", "--hf-overrides", json.dumps({"rope_scaling": scaling}))[2]
