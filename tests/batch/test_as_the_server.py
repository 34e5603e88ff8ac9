"""A line means what it means to the server, whose replies over HTTP are the reference here."""

import contextlib
import http.server
import json
import re
import threading
import urllib.request

import pytest

from abreast.batch.journal import Journal
from abreast.server.service import Service

from support.checkpoints import EOS
from support.engines import script
from support.processes import python, refusal
from support.ranks import eventually
from support.server import CHAT, COMPLETE, HELLO, serving

CITY = {"type": "object", "properties": {"city": {"enum": ["北京", "上海"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "北京"}'}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
TEMPLATE = (
    "{{ mood }}{{ reasoning_effort }}{{ documents or '' }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CHATS = [
    {},
    {"response_format": SCHEMA, "max_tokens": 100},
    {"response_format": {"type": "json_object"}},
    {"guided_regex": "[ab]{3}"},
    {"guided_choice": ["yes", "no"], "n": 2, "temperature": 1, "seed": 4},
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200},
    {"tools": TOOLS},
    {"messages": [*HELLO, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "晴"}]},
    {"chat_template_kwargs": {"mood": "calm"}},
    {"reasoning_effort": "low", "documents": [{"text": "a"}]},
    {"max_completion_tokens": 2},
    {"add_generation_prompt": False},
    {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], "continue_final_message": True, "echo": True},
    {"logprobs": True, "top_logprobs": 2},
    {"top_p": 0, "temperature": 1, "stop": ""},
    {"use_beam_search": True, "best_of": 3, "n": 2},
]
COMPLETIONS = [
    {"response_format": SCHEMA, "max_tokens": 100},
    {"echo": True, "logprobs": 1},
    {"prompt": [5, 6, 7], "max_completion_tokens": 3},
    {"add_special_tokens": False},
]
BASE = {"temperature": 0, "max_tokens": 6}
CASES = [(CHAT, BASE | {"messages": HELLO} | it) for it in CHATS]
CASES += [(COMPLETE, BASE | {"prompt": "Once"} | it) for it in COMPLETIONS]
FLAGS = ["--chat-template", TEMPLATE, "--tool-call-parser", "hermes"]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, {"chat_template": TEMPLATE}, tool_call_parser="hermes") as client:
        yield client


def batch_of(cases):
    return [{"custom_id": f"r{at}", "method": "POST", "url": url, "body": it} for at, (url, it) in enumerate(cases)]


def without_ids(value):
    return json.loads(re.sub(r"call_[0-9a-f]{24}", "", json.dumps(value)))


def test_a_line_of_generate_gets_the_servers_reply(command, write_lines, server):
    lines = [dict(body) for _, body in CASES]
    lines[-2]["prompt_token_ids"] = lines[-2].pop("prompt")
    done = command("generate", "-i", write_lines(lines), "--raw", *FLAGS)
    assert done.returncode == 0 and "only copied" not in done.stderr, done.stderr
    for (url, body), line, result in zip(CASES, lines, done.results, strict=True):
        reply = server.json(url, **body, return_token_ids=True)
        assert result.items() >= line.items() and result["num_prompt_tokens"] == reply["usage"]["prompt_tokens"]
        for output, choice in zip(result["outputs"], reply["choices"], strict=True):
            message = choice.get("message") or {"content": choice["text"]}
            assert (output["token_ids"], output["finish_reason"]) == (choice["token_ids"], choice["finish_reason"])
            assert output["text"] == (message["content"] or "") and ("logprobs" in output) == bool(choice["logprobs"])
            assert without_ids(output.get("tool_calls")) == without_ids(message.get("tool_calls"))
    assert json.loads(done.results[1]["outputs"][0]["text"]).keys() == {"city"}
    assert done.results[5]["outputs"][0]["tool_calls"][0]["function"]["name"] == "weather"


def test_such_a_line_has_the_flags_the_defaults_and_the_keys_of_any_other(command, write_lines):
    plain = [{"prompt": "a"}, {"prompt": "a", "top_p": 0.9, "seed": 1, "n": 2}, {"prompt": "a", "max_tokens": 9}]
    plain.append({"prompt": "a", "n": 130, "seed": 1, "max_tokens": 1})  # more than a request to the server may have
    lines = [*plain, *(line | {"add_generation_prompt": True} for line in plain)]
    flags = ["--system", "Be brief.", "--max-tokens", 5, "--logprobs", 1, "--prompt-logprobs", 0, "--stop", "zz"]
    flags += ["--stop-token-ids", 7, "--logit-bias", '{"9": 2}']
    results = command("generate", "-i", write_lines(lines), *flags).results
    assert [it | {"add_generation_prompt": True} for it in results[:4]] == results[4:] and "outputs" in results[0]


def test_a_line_with_an_image_fails_alone(command, write_lines):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}
    done = command("generate", "-i", write_lines([image, {"messages": HELLO}]), "--max-tokens", 1)
    assert "reads only text" in done.results[0]["error"] and done.results[1]["outputs"]
    done = command("run-batch", "-i", write_lines(batch_of([(CHAT, image), CASES[0]])), "-o", "-")
    assert [it["response"]["status_code"] for it in done.results] == [400, 200]
    assert "reads only text" in done.results[0]["error"]["message"]


def test_a_datasets_own_columns_are_still_only_copied(command, write_lines):
    columns = {"documents": ["a"], "model": "gpt-4", "audio": "a.wav", "suffix": "}", "tools": [], "stream": True}
    history = [*HELLO, {"role": "assistant", "content": "a", "tool_calls": [{"name": "weather"}]}, *HELLO]
    lines = [{"prompt": "a"}, {"prompt": "a", **columns}, {"messages": history}]
    done = command("generate", "-i", write_lines(lines), "--max-tokens", 3)
    assert done.returncode == 0 and done.results[0] | columns == done.results[1]
    assert "'documents' is only copied" in done.stderr


def test_only_a_field_that_works_is_suggested(command, write_lines):
    line = {"prompt": "a", "function": "f", "extra_arg": 1, "temperatur": 0, "best_off": 2}
    done = command("generate", "-i", write_lines([line]), "--max-tokens", 1)
    assert re.findall("Did you mean '(.*)'", done.stderr) == ["best_of", "temperature"]


def test_reasoning_is_split_out_only_where_a_line_asks_for_parts(command, write_lines, monkeypatch):
    said, start = b"<think>hm</think>yes", Service.__init__

    def scripted(service, llm, *rest):
        start(service, llm, *rest)
        script(monkeypatch, llm, [*said, EOS])

    monkeypatch.setattr(Service, "__init__", scripted)
    lines = [{"prompt": "a", "max_completion_tokens": 50}, {"prompt": "a", "include_reasoning": True}]
    whole, parts = (
        it["outputs"][0] for it in command("generate", "-i", write_lines(lines), "--max-num-seqs", 1).results
    )
    assert whole["text"] == said.decode() and parts == whole | {"text": "yes", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": SCHEMA, "structured_outputs": {"regex": "a"}}, "cannot be used together"),
        ({"tools": [{"name": "weather"}]}, r"tools\[0\].function is missing"),
        ({"max_completion_tokens": 0}, "at least 1"),
        ({"use_beam_search": True, "min_tokens": 1}, "min_tokens does not work"),
        ({"extra_args": {"a": 1}}, "extra_args"),
        ({"logprobs": -5}, "logprobs"),
    ],
)
def test_a_wrong_field_is_refused_before_the_model_loads(command, write_lines, fields, named):
    message = refusal(command("generate", "-i", write_lines([{"prompt": "a", **fields}]), model="/no/such/model"))
    assert re.search(f"Line 1: .*{named}", message)


@pytest.mark.slow
def test_plain_prompts_do_not_import_the_web_framework(tiny, write_lines):
    source = """
        import sys
        from abreast.cli.main import main
        for given in (["-p", "a"], ["-i", sys.argv[2]]):
            assert main(["generate", sys.argv[1], "--device", "cpu", "--max-tokens", "1", *given]) == 0
        assert not {"fastapi", "pydantic"} & sys.modules.keys()
    """
    python(source, tiny, write_lines([{"id": 1, "prompt": "a", "top_p": 0.5}, "b"]))


@pytest.mark.slow
def test_run_batch_gives_the_servers_bodies_and_errors(command, write_lines, server):
    from openai.types.chat import ChatCompletion

    wrong = [{"top_p": 7}, {"n": "many"}, {"functions": [1]}, {"messages": [{"role": "user", "content": "x" * 9000}]}]
    cases = [*CASES, (COMPLETE, BASE | {"prompt": ["a", "b"]}), *((CHAT, {"messages": HELLO} | it) for it in wrong)]
    arguments = ["run-batch", "-i", write_lines(batch_of(cases)), "-o", "-", "--served-model-name", "tiny", *FLAGS]
    done = command(*arguments)
    assert f"4 of {len(cases)} prompts failed" in refusal(done)
    for index, ((url, body), result) in enumerate(zip(cases, done.results, strict=True)):
        expected = server.call(url, body)
        reply, response = json.loads(expected.text), result["response"]
        assert result.keys() == {"id", "custom_id", "response", "error"} and result["custom_id"] == f"r{index}"
        assert response.keys() == {"status_code", "request_id", "body"} and response["status_code"] == expected.status
        if expected.status == 200:
            reply |= {"id": response["body"]["id"], "created": 0}
            reply["usage"]["prompt_tokens_details"] = None
        assert without_ids(response["body"]) == without_ids(reply)
        assert (result["error"] or {}).get("message") == reply.get("error", {}).get("message")
    assert ChatCompletion.model_validate(done.results[5]["response"]["body"]).choices[0].message.tool_calls
    assert len({result["id"] for result in done.results}) == len(cases)
    assert command(*arguments, "--max-inflight", 1).stdout == done.stdout


def test_run_batch_waits_for_room_and_a_line_that_cannot_run_fails_alone(command, write_lines):
    wide = (COMPLETE, {"prompt": ["a"] * 4, "n": 128, "max_tokens": 1})  # the server's queue holds two of these
    others = [("/chat/completions", BASE | {"messages": HELLO, "stream": True}), ("/v1/embeddings", {"input": "a"})]
    others.append((CHAT, {"messages": HELLO, "model": "gpt-4o"}))
    done = command("run-batch", "-i", write_lines(batch_of([wide] * 4 + others)), "-o", "-")
    assert [it["response"]["status_code"] for it in done.results] == [200] * 5 + [404] * 2
    assert done.results[0]["response"]["body"]["choices"] != done.results[1]["response"]["body"]["choices"]
    assert "--served-model-name" in done.results[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("name", "lines", "named"),
    [
        ("run-batch", batch_of(CASES[:1]) * 2, "Line 2: line 1 has the custom_id 'r0' too"),
        ("run-batch", [{"url": CHAT, "body": {}}], "custom_id must be a string"),
        ("run-batch", [batch_of(CASES)[0] | {"method": "GET"}], "must be POST"),
        ("run-batch", [{"prompt": "a"}], "abreast generate"),
        ("generate", batch_of(CASES[:1]), "abreast run-batch"),
    ],
)
def test_a_file_of_another_form_is_refused(command, write_lines, name, lines, named):
    assert named in refusal(command(name, "-i", write_lines(lines), "-o", "-", model="/no/such/model"))


@contextlib.contextmanager
def object_store(objects):
    """It refuses a URL whose signature has expired."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(objects[self.path])

        def do_PUT(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            if "expired" not in self.path:
                objects[self.path] = data
            self.send_response(403 if "expired" in self.path else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as store:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{store.server_port}"
        store.shutdown()


@pytest.mark.slow
def test_a_failed_upload_keeps_the_results_for_the_next(command, write_lines, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    objects = {"/in": write_lines(batch_of(CASES[:3])).read_bytes()}
    with object_store(objects) as url:
        arguments = ["run-batch", "-i", f"{url}/in", "--output-tmp-dir", tmp_path]
        message = refusal(command(*arguments, "-o", f"{url}/out?expired"))
        assert "403" in message and "expired" not in message and list(tmp_path.glob("*.journal"))
        assert "resuming: 3 of 3" in command(*arguments, "-o", f"{url}/out").stderr
        assert objects["/out"].decode() == command(*arguments, "-o", "-").stdout != ""
    assert not list(tmp_path.glob("*.journal"))


def test_metrics_are_served_while_it_runs(command, write_lines, monkeypatch, caplog):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    counts = []

    def scrape():
        with urllib.request.urlopen(re.search(r"http://127.0.0.1:\d+/metrics", caplog.text)[0]) as response:
            return re.search(r"vllm:generation_tokens_total\S* 6", response.read().decode())

    monkeypatch.setattr(Journal, "finish", lambda _: counts.append(eventually(scrape)))
    flags = ["--enable-metrics", "--url", "127.0.0.1", "--port", 0, "--enable-prompt-tokens-details"]
    lines = write_lines(batch_of([(COMPLETE, BASE | {"prompt": "a", "ignore_eos": True})]))
    usage = command("run-batch", "-i", lines, "-o", "-", *flags).results[0]["response"]["body"]["usage"]
    assert counts[0] and usage["prompt_tokens_details"]
