"""Made-up questions in the layouts of the real benchmarks."""

import csv
import io
import json

from abreast.evaluate.data import Choices, DataLocations, open_dataset
from abreast.evaluate.model_specs import Overrides, find_model_specs
from abreast.evaluate.run import plan_tasks

SUBJECTS = ("computer_network", "law")
_PRO = {"question": "Which?", "options": [*"qrstuvwxy", " z "], "answer": "J", "category": "computer science"}
NEWER = {
    "mmlu_pro": [_PRO | {"cot_content": "", "category": name} for name in ("law", "computer science", "law")],
    "mmlu_pro_shots": [
        _PRO | {"cot_content": "A: Let's think step by step. The answer is (J).", "category": name}
        for name in ("law", "computer science") * 5
    ],
    "gpqa": [
        ["Pre-Revision Question", "Question", "Correct Answer", *(f"Incorrect Answer {it}" for it in "123")],
        *[["old", "Why?", "right", "w1", "w2", "w3"]] * 4,
    ],
    "math": [{"problem": "Halve 1.", "solution": "It is $\\boxed{\\frac{1}{2}}$.", "answer": "\\frac{1}{2}"}],
    "ifeval": [
        {
            "prompt": "No commas, and be brief.",
            "instruction_id_list": ["punctuation:no_comma", "length_constraints:number_words"],
            "kwargs": [{"relation": None}, {"relation": "less than", "num_words": 3}],
        },
        {"prompt": "Quote it.", "instruction_id_list": ["startend:quotation"], "kwargs": [{}]},
    ],
    "humaneval": [
        {
            "prompt": 'def twice(x):\n    """Doubles x."""\n',
            "entry_point": "twice",
            "test": "def check(candidate):\n    assert candidate(4) == 8\n",
        }
    ],
    "mt_bench": [
        {"category": "writing", "turns": ["Write.", "Again."], "reference": ["unused", "unused"]},
        {"category": "math", "turns": ["Add.", "Double it."], "reference": ["three", "six"]},
    ],
}


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_lines(path, records):
    return write(path, as_lines(records))


def questions(count, mark):
    return [[f"{mark}{number}?", "w", "x", "y", "z", "ABCD"[number % 4]] for number in range(count)]


def write_data(folder, items=4):
    for split, count in (("dev", 5), ("val", items)):
        rows = [["question", *"ABCD", "answer"], *questions(count, split[0])]
        for subject in SUBJECTS:
            write(folder / f"ceval/formal_ceval/{split}/{subject}_{split}.csv", as_csv(rows))
        split = split.replace("val", "test")
        write(folder / f"cmmlu/{split}/anatomy.csv", as_csv([["Question", *"ABCD", "Answer"], *rows[1:]]))
        write(folder / f"mmlu/{split}/college_biology_{split}.csv", as_csv(rows[1:]))
    write_lines(folder / "gsm8k/test.jsonl", [{"question": "How many?", "answer": "3 * 4\n#### 12,000"}] * 2)
    articles = [{"dialogue": "The dam {broke}.", "summary": "A dam broke."}, {"dialogue": float("nan"), "summary": "x"}]
    write_lines(folder / "Xsum/dev.jsonl", articles)
    endings = ["sits.", "rows the boat away.", "flies.", "sings a song."]
    write_lines(folder / "hellaswag/hellaswag.jsonl", [{"query": "Rowing: A man", "choices": endings, "gold": 1}] * 2)
    write(folder / "wikitext2/wiki.test.raw", " \n = Title = \n \n" + " Some text , again . \n" * 70)
    return folder


def write_newer_data(folder):
    write_lines(folder / "mmlu_pro/test.jsonl", NEWER["mmlu_pro"])
    write_lines(folder / "mmlu_pro/validation.jsonl", NEWER["mmlu_pro_shots"])
    choices = [{"text": text, "label": label} for label, text in zip("ABC", ("ice", "steam", "rock"), strict=True)]
    for name in ("c/ARC-Challenge-Test", "c/ARC-Challenge-Train", "e/ARC-Easy-Test"):
        write_lines(
            folder / f"ARC/ARC-{name}.jsonl", [{"question": {"stem": "Hot?", "choices": choices}, "answerKey": "B"}]
        )
    write(folder / "gpqa/gpqa_diamond.csv", as_csv(NEWER["gpqa"]))
    write_lines(folder / "math/test_prm800k_500.jsonl", NEWER["math"])
    write_lines(folder / "aime.jsonl", [{"origin_prompt": "Find n.", "gold_answer": "025"}])
    write_lines(folder / "aime2025/aime2025.jsonl", [{"question": "Find m.", "answer": "70"}])
    write_lines(folder / "ifeval/input_data.jsonl", NEWER["ifeval"])
    write_lines(folder / "humaneval/HumanEval.jsonl", NEWER["humaneval"])
    write_lines(folder / "mt_bench/question.jsonl", NEWER["mt_bench"])
    return folder


def task(model, name, data_dir=None, limit=None, chat=None, engine=None, choices=None, **keys):
    specs = find_model_specs([str(model)], None, Overrides(keys, engine or {}, chat))
    return plan_tasks(specs, [open_dataset(str(name), DataLocations(data_dir), Choices(**choices or {}))], limit)[0]
