"""Reasoning holds no answer, whatever marks it."""

import json

import pytest

from abreast.evaluate import judging
from abreast.evaluate.queries import Reply
from abreast.text.reply import ReplyText

from support.checkpoints import edit_json, write_config_only
from support.datasets import write
from support.template_shapes import SHAPES, template

_MISTRAL = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"


@pytest.mark.parametrize(
    ("source", "thought", "answer"),
    [
        (
            SHAPES["gpt-oss"][0],
            "<|channel|>analysis<|message|>The answer is A.",
            "<|end|><|start|>assistant<|channel|>final<|message|>B",
        ),
        (SHAPES["gemma4"][0], "<|channel>thought\nThe answer is A.", "<channel|>B"),
        (template("", _MISTRAL, opened="[THINK]"), "The answer is A.", "[/THINK]B"),
    ],
    ids=["gpt-oss", "gemma4", "opened by the prompt"],
)
def test_a_letter_in_a_models_own_markup_is_not_scored(evaluate, tmp_path, monkeypatch, source, thought, answer):
    model = write_config_only(tmp_path / "model")
    edit_json(model / "tokenizer_config.json", chat_template=source)
    scripts, add = [thought + answer, thought], ReplyText.add

    def scripted(text, *_, **__):
        """The model's one token stands for a whole reply, at a byte a token."""
        for token in scripts.pop().encode():
            add(text, token)

    monkeypatch.setattr(ReplyText, "add", scripted)
    rows = write(tmp_path / "a.jsonl", 2 * json.dumps({"question": "?", "A": "x", "B": "y", "answer": "B"}))
    done = evaluate("--models", model, "--load-format", "dummy", "--datasets", rows, "--max-out-len", 1)
    assert {it["prediction"] for it in done.records} == {"B", None}, done.err
    assert all(it["reply"].startswith("<think>\nThe answer is A.") for it in done.records)


def test_a_judge_whose_thinking_does_not_end_gives_no_mark():
    assert judging.judged("rating", {}, "judge", "", "Rate it.<think>\n", Reply("[[9]]?", True))["prediction"] is None
