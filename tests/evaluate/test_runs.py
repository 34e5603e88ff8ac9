"""Scores, failures and reports."""

import csv
import html.parser
import json
import math

import numpy as np
import pytest

from abreast import __version__
from abreast.core.step import NOT_FINITE
from abreast.engine.engine import Engine
from abreast.evaluate.definition import built_in
from abreast.evaluate.summary import summarise

from support.checkpoints import BOS, own_logprobs
from support.datasets import as_csv, task, write, write_newer_data
from support.endpoints import stand_in


def loss(llm, ids, start=1):
    return -own_logprobs(llm, ids)[range(len(ids) - 1), ids[1:]][start - 1 :].sum()


def test_every_dataset_runs_and_has_its_row(evaluate, roomy, data):
    write_newer_data(data)
    with stand_in(lambda _: "[[7]]") as judge:
        more = "--max-out-len", 3, "--limit", 1, "--allow-code-execution", "--judge", judge.url, "--seed", 5
        done = evaluate("--models", roomy, "--datasets", *built_in(), "--data-dir", data, *more)
    assert (done.status, done.loads) == (0, 1), done.err
    assert {row["dataset"] for row in done.scores} > set(built_in())
    assert all(list(row)[:6] == ["model", "dataset", "metric", "value", "items", "stderr"] for row in done.scores)
    partial = {row["dataset"]: row["partial"] for row in done.scores}
    assert (partial["mmlu_ppl"], partial["needle"]) == (
        "1 of 57 subjects, 1 of 4 items",
        "1 of 6 subjects, 1 of 20 items",
    )
    run = json.loads((done.folder / "run.json").read_text())
    assert (run["version"], run["seed"], run["limit"]) == (__version__, 5, 1) and "--max-out-len 3" in run["command"]
    assert "2 of 52 subjects" in done.out and "ceval_ppl/stem" not in done.out


def test_losses_are_those_of_each_string_alone(evaluate, llm, tiny, data):
    for name in ("hellaswag_ppl", "hellaswag", "ceval_ppl"):
        record = evaluate("--models", tiny, "--datasets", name, "--data-dir", data).records[-1]
        start = len(record["prompt"]) + 1 if name == "hellaswag" else 1
        strings = [[BOS, *(record["prompt"] + ending).encode()] for ending in record["endings"]]
        totals = [loss(llm, ids, start) for ids in strings]
        means = [total / (len(ids) - start) for total, ids in zip(totals, strings, strict=True)]
        assert record["losses"] == pytest.approx(means, rel=1e-9)
        ranked = [it / max(1, len(text) - 1) for it, text in zip(totals, record["endings"], strict=True)]
        assert record["prediction"] == "ABCD"[np.argmin(ranked if name == "hellaswag" else means)]


def test_perplexity_is_over_all_tokens_of_windows_that_do_not_overlap(evaluate, llm, tiny, data):
    (row,) = evaluate("--models", tiny, "--datasets", "wikitext2_ppl", "--data-dir", data).scores
    ids = [BOS, *"\n\n".join(["", " = Title = \n", "", *[" Some text , again . \n"] * 70]).encode()]
    assert row["value"] == pytest.approx(math.exp((loss(llm, ids[:1024]) + loss(llm, ids[1024:])) / (len(ids) - 2)))
    assert row["items"] == 2
    short = evaluate("--models", tiny, "--datasets", "wikitext2_ppl", "--data-dir", data, "--max-seq-len", 512)
    assert "windows of 512, not 1024" in short.out


def test_a_template_that_prints_the_date_and_opens_the_thinking(evaluate, tiny, data):
    template = "{{ strftime_now('%Y') }}{{ messages[-1].content }}<think>\n"
    done = evaluate(
        *("--models", tiny, "--datasets", "ceval_gen", "--data-dir", data, "--chat-template", template),
        *("--generation-kwargs", "allowed_token_ids=[65]", "--max-out-len", 1),
    )
    assert {(it["prompt"][:4], it["reply"], it["prediction"]) for it in done.records} == {("2024", "A", None)}


def test_subjects_count_alike_and_a_group_needs_all_its_own(tiny, tmp_path):
    text = 'scoring = "exact"\nweighted = true\nfiles = ["{subject}.csv"]\n'
    text += '[subjects]\na = ["A", "g"]\nb = ["B", "g", "h"]\n'
    for name, count in (("a", 2), ("b", 4)):
        write(tmp_path / f"{name}.csv", "question,answer\n" + "q,a\n" * count)
    made = task(tiny, write(tmp_path / "set.toml", text + 'c = ["C", "h"]'))
    marks = [("a", 1, "a"), ("a", 0, None), ("b", 1, "a"), ("b", 0, "x"), ("b", 0, "x"), ("b", 0, "x")]
    records = [{"subject": it[0], "scores": {"accuracy": it[1]}, "prediction": it[2], "truncated": []} for it in marks]
    records = [record | {"index": index} for index, record in enumerate(records)]
    records[-1]["truncated"] = ["reply"]
    scores = {score.part: score for score in summarise(made, records)}
    assert {part: round(score.value, 1) for part, score in scores.items()} == {
        "a": 50, "b": 25, "g": 37.5, "weighted": 33.3, "": 37.5
    }  # fmt: skip
    assert scores["g"].error == pytest.approx(math.hypot(50, 25) / 2) and scores["g"].partial == ""
    assert (scores[""].unparsed, scores[""].truncated, scores[""].partial) == (1, 1, "2 of 3 subjects")


def test_a_fault_in_any_file_or_model_is_refused_before_the_first_loads(evaluate, tiny, folder, data):
    (missing := data / "mmlu/dev/college_biology_dev.csv").unlink()
    (folder / "tokenizer.json").write_text("{")
    for more, message in [
        (["--datasets", "mmlu_ppl"], str(missing)),
        (["--datasets", "ceval"], "Did you mean 'ceval_"),
        (["--models", folder], "tokenizer.json"),
        (["--models", "hf_none"], "no config hf_none.py under"),
        (["--model-kwargs", "dtype"], "key=value"),
        (["--generation-kwargs", "eos_token_id=999"], "no token 999"),
        (["--generation-kwargs", "top_k=1", "{bad"], "key=value"),
        (["--generation-kwargs", 'structured_outputs={"regex": "("}'], "cannot be enforced"),
        (["--max-model-len", 300, "--min-out-len", 250], "fewer than min_out_len"),
        (["--output-json", "no/scores.json"], "there is no folder"),
        (["--work-dir", data / "gsm8k/test.jsonl"], "cannot hold results"),
        (["--reuse", "never"], "never/run.json"),
        (["--limit", 0], "at least 1"),
        (["--slurm"], "inside the job"),
    ]:
        done = evaluate("--models", tiny, "--datasets", "ceval_gen", "--data-dir", "data", *more)
        assert done.status in (1, 2) and message in done.err and not done.loads and not done.folder, done.err


def test_a_later_model_that_does_not_fit_is_refused_before_the_first_runs(evaluate, tiny, data, tmp_path):
    text = f"models = [dict(abbr='big', path={str(tiny)!r}, model_kwargs=dict(max_memory='1MiB'))]"
    done = evaluate("--models", tiny, write(tmp_path / "big.py", text), "--datasets", "hellaswag", "--data-dir", data)
    assert done.status == 1 and "max_memory" in done.err and not done.records


def test_a_dry_run_prints_prompts_and_writes_nothing(evaluate, tiny, data):
    done = evaluate("--models", tiny, "--datasets", "mmlu_ppl", "--data-dir", data, "--dry-run")
    assert (done.status, done.loads, done.folder) == (0, 0, None) and "v1?\nA. w" in done.out


def test_a_failed_item_is_counted_apart_fails_the_command_and_is_tried_again(evaluate, tiny, data, monkeypatch):
    command = "--models", tiny, "--datasets", "ceval_ppl", "--data-dir", data
    whole, advance, calls = evaluate(*command), Engine._advance, []

    def fail_once(engine, progress):
        calls.append(None)
        advance(engine, progress._replace(failure=NOT_FINITE) if len(calls) == 1 else progress)

    monkeypatch.setattr(Engine, "_advance", fail_once)
    done = evaluate(*command)
    assert done.status == 1 and "item 0 of ceval_ppl computer_network" in done.err and "overflowed" in done.err
    assert "1 failed" in done.out and sum("error" in record for record in done.records) == 1
    again = evaluate(*command, "--reuse", "--debug")
    assert (again.status, again.records, again.err.count('"losses"')) == (0, whole.records, 1)


def test_text_stays_text_in_the_reports(evaluate, tiny, tmp_path):
    nasty = '<script>alert(1)</script><img src=x onerror="y">'
    write(tmp_path / "@SUM(1)|x.csv", as_csv([["question", "answer"], [nasty, nasty]]))
    models = [{"abbr": name, "path": str(tiny)} for name in ("=1+1", nasty + "\n\x1b[2J")]
    done = evaluate("--models", write(tmp_path / "m.py", f"models = {models}"), "--datasets", "@SUM(1)|x.csv")
    assert done.status == 0 and "\x1b" not in done.out and "All models" in done.out
    with (done.folder / "summary.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1][:3] == ["'=1+1", "overall", "'@SUM(1)|x.csv"]
    markdown = (done.folder / "summary.md").read_text()
    assert r"\<script\>" in markdown and r"\|x.csv" in markdown
    page, tags, texts = html.parser.HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), texts.append
    page.feed((done.folder / "report.html").read_text())
    assert not {"img", "link"} & set(tags) and tags.count("script") == 1  # the page's own
    assert tags.count("rect") == 2 and texts.count(nasty) == 4
