"""Adapters in the server, run-batch and eval."""

import json
import shutil
from pathlib import Path

import pytest

from abreast import SamplingParams

from support.checkpoints import edit_json
from support.processes import in_process
from support.server import CHAT, COMPLETE, HELLO, assert_released, command, serving

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
BODY = {"prompt": "a prompt that fills over a page", "return_token_ids": True, **GREEDY}


@pytest.fixture(scope="module")
def wanted(lora_llm, adapters):
    """The tokens of the base, and of each adapter."""
    outputs = lora_llm.generate([BODY["prompt"]] * 5, SamplingParams(**GREEDY), lora_request=[None, *adapters])
    return [output.outputs[0].token_ids for output in outputs]


def tokens(server, model):
    reply = server.json(COMPLETE, model=model, **BODY)
    assert reply["model"] == model
    return reply["choices"][0]["token_ids"]


def test_adapters_are_served_as_models(tiny, adapters, lora_llm, wanted):
    with serving(tiny, {"lora_modules": {"one": adapters[0].path, "two": adapters[1].path}}) as server:
        cards = [(it.id, it.root, getattr(it, "parent", None)) for it in server.openai().models.list()]
        assert cards == [
            ("tiny", str(tiny), None),
            ("one", adapters[0].path, "tiny"),
            ("two", adapters[1].path, "tiny"),
        ]
        assert server.openai().models.retrieve("two").parent == "tiny"
        assert [tokens(server, name) for name in ("tiny", "one", "two")] == wanted[:3]
        (own,) = lora_llm.chat(HELLO, SamplingParams(**GREEDY), lora_request=adapters[1])
        reply = server.json(CHAT, model="two", messages=HELLO, return_token_ids=True, **GREEDY)
        assert reply["choices"][0]["token_ids"] == own.outputs[0].token_ids
        assert "'one' or 'two'" in server.error(COMPLETE, BODY | {"model": "three"}, 404)["message"]
        for route in LOAD, UNLOAD:
            error = server.error(route, {"lora_name": "one", "lora_path": adapters[2].path}, 404)
            assert "--allow-runtime-lora-updating" in error["message"]
        assert tokens(server, "one") == wanted[1]
        assert_released(server)


def test_loading_and_unloading(tiny, adapters, copied, wanted):
    body = {"lora_name": "new", "lora_path": copied.path}
    with serving(tiny, {"enable_lora": True}, allow_runtime_lora_updating=True) as server:
        assert server.call(LOAD, body).text == "Success: LoRA adapter 'new' added successfully."
        assert tokens(server, "new") == wanted[1]
        shutil.copytree(adapters[3].path, copied.path, dirs_exist_ok=True)
        assert "already loaded" in server.error(LOAD, body)["message"] and tokens(server, "new") == wanted[1]
        assert server.call(LOAD, body | {"load_inplace": True}).status == 200 and tokens(server, "new") == wanted[4]
        for changes, said in [
            ({"lora_name": "tiny"}, "base model"),
            ({"lora_name": ""}, "lora_name"),
            ({"lora_name": "b", "lora_path": adapters[1].path}, "max_lora_rank=20"),
            ({"lora_name": "b", "lora_path": f"{copied.path}/none"}, "There is no folder"),
        ]:
            assert said in server.error(LOAD, body | changes)["message"]
        assert server.call(UNLOAD, {"lora_name": "new"}).status == 200
        server.error(UNLOAD, {"lora_name": "new"}, 404)
        server.error(COMPLETE, BODY | {"model": "new"}, 404)
        assert_released(server)


@pytest.mark.slow
def test_vllms_flags_and_variable(tiny, adapters, wanted, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    as_json = json.dumps({"name": "b", "path": adapters[1].path, "base_model_name": "mine"})
    flags = "--enable-lora", "--lora-modules", f"a={adapters[0].path}", as_json, "--max-loras", 1, "--max-cpu-loras", 2
    with command(tmp_path / "log", tiny, *flags, "--max-lora-rank", 32) as server:
        assert server.call(LOAD, {"lora_name": "c", "lora_path": adapters[2].path}).status == 200
        assert [tokens(server, name) for name in "abc"] == wanted[1:4]
        assert server.openai().models.retrieve("b").parent == "mine"


def test_lines_of_run_batch_choose_their_adapters(tiny, adapters, wanted, tmp_path, capsys):
    lines = [{"custom_id": it, "url": COMPLETE, "body": BODY | {"model": it}} for it in (str(tiny), "a", "b")]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    modules = "--lora-modules", f"a={adapters[0].path}", "--lora-modules", f"b={adapters[1].path}"
    done = in_process(capsys, "run-batch", tiny, "--device", "cpu", "-i", tmp_path / "in", "-o", "-", *modules)
    replies = [json.loads(line)["response"]["body"] for line in done.stdout.splitlines()]
    assert [reply["choices"][0]["token_ids"] for reply in replies] == wanted[:3]


@pytest.mark.slow
def test_eval_compares_an_adapter_with_its_base(tiny, copied, tmp_path, capsys):
    items = [{"question": f"{n} + 1?", "A": str(n + 1), "B": str(n), "answer": "A"} for n in range(3)]
    (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, items)))

    def run(folder, *flags):
        usual = "--device", "cpu", "--datasets", data, "--custom-dataset-infer-method", "ppl", "-w", tmp_path / folder
        done = in_process(capsys, "eval", *usual, "--models", *flags)
        files = tmp_path.glob(f"{folder}/*/items/*/*.jsonl")
        done.losses = {str([json.loads(line)["losses"] for line in it.read_text().splitlines()]) for it in files}
        return done

    both = run("both", tiny, "--lora-modules", f"tuned={copied.path}")
    assert both.returncode == 0 and "tuned" in both.stdout and len(both.losses) == 2
    base, adapted = run("base", tiny), run("adapted", tiny, "--peft-path", copied.path)
    assert base.losses | adapted.losses == both.losses and run("model", copied.path).losses == adapted.losses

    assert "holds results of another" in run("base", tiny, "--peft-path", copied.path, "--reuse").stderr
    assert run("adapted", tiny, "--peft-path", copied.path, "--reuse").returncode == 0
    edit_json(Path(copied.path, "adapter_config.json"), lora_alpha=13)
    assert "holds results of another" in run("adapted", tiny, "--peft-path", copied.path, "--reuse").stderr
