"""Data from the official repositories, against a stand-in for the Hub on loopback."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from abreast.evaluate.definition import built_in, read_definition

from support.datasets import NEWER, as_csv, as_lines, questions
from support.processes import abreast, refusal


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink := io.BytesIO())
    return sink.getvalue()


def repositories():
    def subjects(name):
        return read_definition(built_in()[name]).subjects

    rows, files, part = questions(5, "hub"), {}, "-00000-of-00001.parquet"
    lettered = parquet([dict(zip(["question", *"ABCD", "answer"], row, strict=True)) for row in rows])
    listed = parquet([{"question": row[0], "choices": row[1:5], "answer": 2} for row in rows])
    files |= {
        f"ceval/ceval-exam/{it}/{split}{part}": lettered for it in subjects("ceval_ppl") for split in ("dev", "val")
    }
    files |= {f"cais/mmlu/{it}/{split}{part}": listed for it in subjects("mmlu_ppl") for split in ("dev", "test")}
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as made:
        for name in (f"{split}/{it}.csv" for it in subjects("cmmlu_ppl") for split in ("dev", "test")):
            made.writestr(name, as_csv([["Question", *"ABCD", "Answer"], *rows]))
    arc = {"question": "Hub ARC?", "choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"}
    swag = {"activity_label": "Tea", "ctx_a": "[header] Brew [title] Boil.", "ctx_b": "then", "label": "1"}
    return files | {
        f"TIGER-Lab/MMLU-Pro/data/test{part}": parquet(NEWER["mmlu_pro"]),
        f"TIGER-Lab/MMLU-Pro/data/validation{part}": parquet(NEWER["mmlu_pro_shots"]),
        **{f"allenai/ai2_arc/ARC-{it}/test{part}": parquet([arc]) for it in ("Challenge", "Easy")},
        "Idavidrein/gpqa/gpqa_diamond.csv": as_csv(NEWER["gpqa"]).encode(),
        "HuggingFaceH4/MATH-500/test.jsonl": as_lines(NEWER["math"]).encode(),
        "Maxwell-Jia/AIME_2024/aime_2024_problems.parquet": parquet([{"Problem": "Hub 24?", "Answer": 24}]),
        "math-ai/aime25/test.jsonl": as_lines([{"problem": "Hub 25?", "answer": 25}]).encode(),
        "google/IFEval/ifeval_input_data.jsonl": as_lines(NEWER["ifeval"]).encode(),
        f"openai/openai_humaneval/openai_humaneval/test{part}": parquet(NEWER["humaneval"]),
        "HuggingFaceH4/mt_bench_prompts/raw/question.jsonl": as_lines(
            [{"category": "math", "prompt": ["Hub MT?", "And?"]}]
        ).encode(),
        "lmlmcat/cmmlu/cmmlu_v1_0_1.zip": archive.getvalue(),
        f"openai/gsm8k/main/test{part}": parquet([{"question": "Hub sum?", "answer": "#### 7"}]),
        "EdinburghNLP/xsum/default/validation/0000.parquet": parquet([{"document": "Hub news", "summary": "s"}]),
        f"Rowan/hellaswag/data/validation{part}": parquet([swag | {"endings": ["[step] a", "b", "c", "d"]}]),
        f"Salesforce/wikitext/wikitext-2-raw-v1/test{part}": parquet([{"text": it} for it in ("", " Hub \n", "x")]),
    }


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        repository, _, rest = self.path.removeprefix("/datasets/").partition("/resolve/")
        body = self.server.files.get(f"{repository}/{rest.partition('/')[2]}", b"")
        self.send_response(self.server.refuses or (200 if body else 404))
        headers = {
            "X-Repo-Commit": "a" * 40,
            "ETag": f'"{hashlib.sha1(body).hexdigest()}"',
            "Content-Length": len(body),
        }
        for name, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(roomy, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.refuses = repositories(), None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        command = "eval", "--models", roomy, "--judge", roomy, "--dry-run", "--limit", 1, "--datasets"
        server.preview = lambda *names: abreast(*command, *names, env=env, cwd=tmp_path)
        yield server
        server.shutdown()


def test_every_dataset_downloads_and_is_then_read_from_the_cache(hub):
    done = hub.preview(*built_in())
    assert done.returncode == 0, done.stderr
    for text in ("ceval_ppl: 52 items", "cmmlu_ppl: 67 items", "mmlu_ppl: 57 items", "Answer: C\n\nhub0?"):
        assert text in done.stdout
    for text in ("Question: Hub sum?", "Document：Hub news", "Tea: Brew. Boil. Then\n", "\n\n Hub \n\n\nx"):
        assert text in done.stdout
    for text in ('Hub ARC?\nAnswer:\n--- then each of [" x", " y", " z"]', "Hub 24?", "Hub 25?", "Hub MT?"):
        assert text in done.stdout
    hub.refuses = 401
    assert hub.preview(*built_in()).stdout == done.stdout


def test_a_hub_that_has_no_data_points_to_data_dir(hub):
    hub.refuses = 403
    message = refusal(hub.preview("gsm8k_gen"))
    assert "openai/gsm8k" in message and "--data-dir with a folder that holds gsm8k/test.jsonl" in message
