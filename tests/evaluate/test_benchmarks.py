"""The prompts and scorers of the benchmarks that need more than a letter or a number."""

import re

import pytest

from abreast import AbreastError
from abreast.evaluate.scorers import code, instructions

from support.datasets import task, write, write_lines, write_newer_data
from support.endpoints import stand_in


@pytest.fixture
def data(data):
    return write_newer_data(data)


def overall(done):
    assert done.status == 0, done.err
    return {row["metric"]: row["value"] for row in done.scores if row["level"] == "overall"}


def test_mmlu_pro_has_worked_shots_and_is_a_mean_over_items(evaluate, data):
    with stand_in(lambda call: f"The answer is ({'J' if 'about law' in call.text else 'I'}).") as server:
        done = evaluate("--models", server.url, "--datasets", "mmlu_pro", "--data-dir", data, "--num-fewshot", 1)
    options = "".join(f"{letter}. {text}\n" for letter, text in zip("ABCDEFGHIJ", "qrstuvwxyz", strict=True))
    block = f"Question:\nWhich?\nOptions:\n{options}Answer: Let's think step by step."
    assert server.calls[-1].text.endswith(f"letter choice.\n{block} The answer is (J).\n\n{block}")
    assert overall(done) == {"accuracy": pytest.approx(200 / 3)}


def test_gpqa_moves_the_right_option(roomy, data):
    items = [job.item for job in task(roomy, "gpqa", data).jobs]
    assert [it.gold for it in items] == [*"DCBA"] and {it.options[it.gold] for it in items} == {"right"}


def test_shots_and_the_system_prompt_follow_the_flags(roomy, data, sums):
    def first(name, **choices):
        made = task(roomy, name, data, chat=False, choices=choices)
        return made.prompt(made.jobs[0]).text

    assert (
        first("arc_challenge", shots=1, system="Be {A}.")
        == "Be {A}.\n\nQuestion: Hot?\nAnswer: steam\n\nQuestion: Hot?\nAnswer:"
    )
    assert first(sums, shots=2) == "100?\n100\n101?\n101\n102?"
    write_lines(data / "gsm8k/train.jsonl", [{"question": "Train?", "answer": "#### 1"}] * 5)
    assert [first("gsm8k_gen", shots=it).count("Question:") for it in (0, 2, 5)] == [1, 3, 6]
    for name, shots, message in (("ifeval", 1, "no examples"), ("mmlu_ppl", 6, "5 rows for 6"), (sums, 40, "none to")):
        with pytest.raises(AbreastError, match=message):
            first(name, shots=shots)


def test_the_needle_lies_at_every_depth_and_is_never_cut(roomy, tiny, evaluate):
    made = task(roomy, "needle")
    places = [(text := made.question(job)).index(job.item.gold) / len(text) for job in made.jobs]
    assert not any(map(made.is_cut, made.jobs)) and {int(10 * place) for place in places} == {*range(10)}
    assert "No length of needle fits" in evaluate("--models", tiny, "--datasets", "needle").err
    with stand_in(lambda call: "".join(re.findall(r"\d+", call.text[-20_000:])) or "None") as server:
        done = evaluate("--models", server.url, "--datasets", "needle", "--limit", 4)
    scores = {row["dataset"]: row["value"] for row in done.scores}
    assert scores["needle/1k"] == 100 and scores["needle/32k"] == 25


def test_ifeval_counts_prompts_and_instructions(evaluate, data):
    with stand_in(lambda call: 'Sure:\n"Yes"' if "Quote" in call.text else "One two three") as server:
        scores = overall(evaluate("--models", server.url, "--datasets", "ifeval", "--data-dir", data))
    assert list(scores.values()) == pytest.approx([0, 100 / 3, 50, 200 / 3])


@pytest.mark.parametrize(
    ("name", "arguments", "kept", "broken"),
    [
        ("keywords:existence", {"keywords": ["cat", "dog"]}, "Cats and DOGS", "cats"),
        ("keywords:frequency", {"keyword": "a", "relation": "at least", "frequency": 2}, "A a", "a"),
        ("keywords:forbidden_words", {"forbidden_words": ["cat"]}, "cats", "a Cat."),
        ("keywords:letter_frequency", {"letter": "#", "let_relation": "less than", "let_frequency": 2}, "#", "##"),
        ("language:response_language", {"language": "de"}, "Das ist nicht mein Haus.", "This is not my house."),
        (
            "length_constraints:number_sentences",
            {"relation": "less than", "num_sentences": 2},
            "Dr. Li is in.",
            "Go. Now!",
        ),
        ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb\n***", "a *** *** b"),
        ("length_constraints:number_words", {"relation": "at least", "num_words": 3}, "it's so", "so so"),
        (
            "length_constraints:nth_paragraph_first_word",
            {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
            'a\n\n"So, b',
            "so\n\nb",
        ),
        ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[a]"),
        ("detectable_content:postscript", {"postscript_marker": "P.S."}, "a\np. s. b", "PS b"),
        ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "* a\n- b\n**c**", "* a\n* b\n* c"),
        ("detectable_format:constrained_response", {}, "My answer is no.", "No."),
        ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "*a* **b**", "*a* * *"),
        (
            "detectable_format:multiple_sections",
            {"section_spliter": "Part", "num_sections": 2},
            "Part 1 Part 2",
            "Part 1 PART 2",
        ),
        ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', "{a: 1}"),
        ("detectable_format:title", {}, "<<A>>", "<< >>"),
        ("combination:two_responses", {}, "a******b", "a ****** a"),
        ("combination:repeat_prompt", {"prompt_to_repeat": "Say it."}, "say it. It", "It"),
        ("startend:end_checker", {"end_phrase": "Bye."}, '"So, bye."', "Bye. So"),
        ("startend:quotation", {}, '"a\nb"', '"'),
        (
            "change_case:capital_word_frequency",
            {"capital_relation": "at least", "capital_frequency": 2},
            "A BIG, dog",
            "A-B dog",
        ),
        ("change_case:english_capital", {}, "THIS IS THE THING THAT WE WANTED", "THIS is"),
        ("change_case:english_lowercase", {}, "this is the thing that we wanted", "das ist nicht mein haus"),
        ("punctuation:no_comma", {}, "a b", "a, b"),
    ],
)
def test_each_instruction(name, arguments, kept, broken):
    instructions.validate(listed := [(name, arguments)])
    assert [instructions.followed(text, listed, loose=False) for text in (kept, broken)] == [[True], [False]]


def test_code_runs_only_when_allowed_and_gives_pass_at_k(evaluate, data):
    replies = [
        "Here:\n```python\ndef twice(x):\n    return 2 * x\n```\nUse:\n```\ntwice(\n```",
        "    return x",
        "",
        "x =",
    ]
    with stand_in(lambda call: replies[call.number % 4] if "messages" in call.body else "    return x + x") as server:
        command = "--models", server.url, "--data-dir", data, "--generation-kwargs", "temperature=1", "--datasets"
        assert "--allow-code-execution" in evaluate(*command, "humaneval").err and not server.calls
        done = evaluate(*command, "humaneval_gen", "--allow-code-execution", "--generation-kwargs", "n=4")
        assert overall(done) == {"pass@1": 25, "pass@4": 100} and done.scores[0]["items"] == 1
        assert len({call.body.get("seed") for call in server.calls[1:]}) == 4
        assert overall(evaluate(*command, "humaneval", "--allow-code-execution")) == {"pass@1": 100}


def test_code_is_held_to_its_limits(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert code.run("import os\nassert 'OPENAI_API_KEY' not in os.environ and not os.listdir()") == "passed"
    assert code.run("bytearray(4 << 30)") == "MemoryError"
    assert code.run("raise SystemExit(0)") == "SystemExit: 0" and "before its tests" in code.run(
        "import os; os._exit(0)"
    )
    monkeypatch.setattr(code, "WALL_SECONDS", 0.2)
    assert code.run("while True: pass") == "timed out"


def test_mt_bench_is_a_conversation_and_a_judge_rates_each_turn(evaluate, data):
    def rate(call):
        return "Unsure." if "to Again." in call.text else f"Rating: [[{4 if 'Reference' in call.text else 9}]]"

    with stand_in(lambda call: f"<think>x</think>Reply to {call.text}") as model, stand_in(rate) as judge:
        command = "--models", model.url, "--datasets", "mt_bench", "--data-dir", data, "--api-key", "mine", "--reuse"
        assert "--judge" in evaluate(*command).err
        done = evaluate(*command, "--judge", judge.url)
        assert overall(done) == {"rating": 6.5} and "1 not marked by the judge" in done.scores[0]["partial"]
        assert done.scores[0]["scorer"] == f"model-labelled by {judge.url}" and "model-labelled" in done.out
        assert ["Add.", "Reply to Add.", "Double it."] in [
            [it["content"] for it in call.body["messages"]] for call in model.calls
        ]
        assert any("Double it.\n\n### Reference answer:\nsix" in call.text for call in judge.calls)
        assert {call.key for call in judge.calls} == {None} and not any("unused" in it.text for it in judge.calls)
        assert evaluate(*command, "--judge", judge.url).scores == done.scores
        assert len(model.calls) == len(judge.calls) == 4 + 2  # and a trial request for each run


def test_a_judge_marks_stored_replies_and_its_failure_loses_none(evaluate, sums, tiny, tmp_path):
    def mark(call):
        return "Not [[CORRECT]], but [[INCORRECT]]" if "101" in call.text else "[[CORRECT]]"

    with stand_in(lambda _: "Some") as model, stand_in(mark, lambda it: (400,) if "102" in it.text else None) as judge:
        command = "--models", model.url, "--datasets", sums, "--limit", 4, "--reuse"
        assert overall(evaluate(*command)) == {"accuracy": 0}
        failed = evaluate(*command, "--judge", judge.url)
        assert failed.status == 1 and "The judge failed" in failed.err
        judge.fault = lambda _: None
        assert overall(evaluate(*command, "--judge", judge.url)) == {"accuracy": 75} and len(model.calls) == 4 + 3
        local = write(
            tmp_path / "judge.py",
            f"models = [dict(path={str(tiny)!r}, gen_config=dict(structured_outputs=dict(choice=['[[8]]'])))]",
        )
        rated = evaluate(
            "--models", model.url, "--datasets", write(tmp_path / "q.csv", "question\nWhy?\n"), "--judge", local
        )
        assert overall(rated) == {"rating": 8}
