"""Made-up questions in the layouts of the real benchmarks."""

import csv
import io
import json

from abreast.evaluate.data import DataLocations, open_dataset
from abreast.evaluate.model_specs import Overrides, find_model_specs
from abreast.evaluate.run import plan_tasks

SUBJECTS = ("computer_network", "law")


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_lines(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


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


def task(model, name, data_dir=None, limit=None, chat=None, engine=None, **keys):
    specs = find_model_specs([str(model)], None, Overrides(keys, engine or {}, chat))
    return plan_tasks(specs, [open_dataset(str(name), DataLocations(data_dir))], limit)[0]
