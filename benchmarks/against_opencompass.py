"""`ceval_ppl` on two subjects, by OpenCompass and by Abreast in turn: their times, and how their results differ.

    python benchmarks/against_opencompass.py path/to/bin/opencompass CEVAL_FOLDER WORK_FOLDER

CEVAL_FOLDER holds dev/ and val/. OpenCompass takes long, so a run of it that WORK_FOLDER holds is used again.
Run nothing else meanwhile.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from abreast.options.config import EngineConfig
from abreast.options.names import DEFAULT_MODEL
from abreast.runner.model import open_model

SUBJECTS = ("computer_network", "operating_system")
# On a CPU, float32 without padding is OpenCompass at its fastest.
CONFIG = """
from mmengine.config import read_base
from opencompass.models import HuggingFaceBaseModel
with read_base():
    from opencompass.configs.datasets.ceval.ceval_ppl_578f8d import ceval_datasets
datasets = [each for each in ceval_datasets if each["name"] in {subjects}]
models = [dict(type=HuggingFaceBaseModel, abbr="model", path={path!r}, max_out_len=1, batch_size=1,
               model_kwargs=dict(torch_dtype="torch.float", device_map="cpu"), run_cfg=dict(num_gpus=0))]
del ceval_datasets
"""


def timed(command, work):
    began, quiet = time.perf_counter(), {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    with (work / "log.txt").open("a") as log:
        subprocess.run(list(map(str, command)), cwd=work, env=os.environ | quiet, stdout=log, stderr=log, check=True)
    return time.perf_counter() - began


def differences(work, ours):
    (path,) = max((work / ours).iterdir()).glob("items/*/*.jsonl")
    records, prompts, choices, gap = [json.loads(line) for line in path.read_text().splitlines()], 0, 0, 0.0
    for record in records:
        predictions = max((work / "theirs").iterdir()) / f"predictions/model/ceval-{record['subject']}.json"
        other = json.loads(predictions.read_text())[str(record["index"])]
        labels = [other[f"label: {letter}"] for letter in "ABCD"]
        prompts += [record["prompt"] + ending for ending in record["endings"]] == [it["prompt"] for it in labels]
        choices += record["prediction"] == other["prediction"]
        for loss, count, label in zip(record["losses"], record["tokens"], labels, strict=True):
            gap = max(gap, abs(loss * count / (count + 1) - label["PPL"]))  # it divides by the first token too
    return f"Of {len(records)} items, {prompts} have the same prompts and {choices} the same choice", gap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("opencompass")
    parser.add_argument("ceval", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    work, model = args.work.absolute(), str(open_model(EngineConfig(DEFAULT_MODEL)).folder)
    for split, source in (("dev", "dev"), ("val", "val"), ("test", "val")):  # it opens all three, and scores val
        (folder := work / "data/ceval/formal_ceval" / split).mkdir(parents=True, exist_ok=True)
        for subject in SUBJECTS:
            shutil.copyfile(args.ceval / source / f"{subject}_{source}.csv", folder / f"{subject}_{split}.csv")
    if not (work / "seconds.json").exists():
        (work / "config.py").write_text(CONFIG.format(subjects=SUBJECTS, path=model))
        seconds = timed([args.opencompass, "config.py", "--debug", "-w", "theirs"], work)
        (work / "seconds.json").write_text(json.dumps(seconds))
    theirs = json.loads((work / "seconds.json").read_text())
    command = [sys.executable, "-m", "abreast", "eval", "--models", model, "--datasets", "ceval_ppl"]
    print(f"OpenCompass took {theirs:.0f} s.")
    for dtype in ("auto", "float32"):
        ours = timed([*command, "--data-dir", "data", "--device", "cpu", "--dtype", dtype, "--work-dir", dtype], work)
        agreement, gap = differences(work, dtype)
        print(f"With --dtype {dtype}, Abreast took {ours:.1f} s: {theirs / ours:.1f} times faster.")
        print(f"  {agreement}, and the losses differ by at most {gap:.1e}.")


if __name__ == "__main__":
    main()
