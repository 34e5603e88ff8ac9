"""How far a variant's predictions are from its base's. The two never load together, so the base's wait on disk."""

import io
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from abreast.core.notices import notice
from abreast.evaluate.folder import write_atomically
from abreast.evaluate.grading import Record
from abreast.evaluate.local_task import LocalTask
from abreast.evaluate.queries import Prediction
from abreast.evaluate.tasks import Job, Task, digest

WINDOWS = 16
TOP = 1024
_LEAST_REST = 1e-6
"""Float32 logprobs do not tell a smaller remainder from none."""


def compare(base: npt.NDArray[Any], variant: npt.NDArray[Any]) -> tuple[float, float]:
    """The mean KL(base ‖ variant), and the share of places with the same likeliest token.

    Tokens that are not among the likeliest of both count as one, so the KL is never above that of the whole vocabulary.
    """
    total = 0.0
    for ours, theirs in zip(base, variant, strict=True):
        _, here, there = np.intersect1d(ours["top_tokens"], theirs["top_tokens"], return_indices=True)
        p, q = (np.exp(row["top_logprobs"][at].astype(np.float64)) for row, at in ((ours, here), (theirs, there)))
        p, q = (np.append(np.maximum(each, 1e-300), max(1 - each.sum(), _LEAST_REST)) for each in (p, q))
        total += float((p * np.log(p / q) - p + q).sum())  # the last two terms sum to 0, and cancel rounding errors
    return total / len(base), float(np.mean(base["top_tokens"][:, 0] == variant["top_tokens"][:, 0]))


def pairs(tasks: Sequence[Task]) -> Iterator[tuple[LocalTask, LocalTask]]:
    """Each base and variant that score the same text."""
    texts = [task for task in tasks if isinstance(task, LocalTask) and task.definition.scoring == "perplexity"]
    for variant in texts:
        for base in (it for it in texts if it.spec.name == variant.spec.base and it.data is variant.data):
            if [*map(base.window, base.jobs[:WINDOWS])] == [*map(variant.window, variant.jobs[:WINDOWS])]:
                yield base, variant
            else:
                notice(f"{variant.spec.name} splits {base.data.asked} into other tokens or windows, so it gets no KL.")


class Divergences:
    def __init__(self, tasks: Sequence[Task], folder: Path) -> None:
        self._folder = folder / "likeliest"
        self._bases: dict[Task, LocalTask] = {variant: base for base, variant in pairs(tasks)}
        self._wanted: dict[Task, set[Any]] = {}

    def reopen(self, done: dict[Task, set[Any]], measured: dict[Task, set[Any]]) -> None:
        """Takes out of ``done`` the variants' windows that lack a KL, and the base's that those need again."""
        for variant, base in self._bases.items():
            jobs = [job for job in base.jobs[:WINDOWS] if job.key not in measured[variant]]
            for task in (base, variant):
                self._wanted.setdefault(task, set()).update(job.key for job in jobs)
            done[variant] -= {job.key for job in jobs}
            done[base] -= {job.key for job in jobs if not self._file(base, job).exists()}

    @property
    def variants(self) -> list[Task]:
        return list(self._bases)

    def query(self, task: Task, job: Job) -> Prediction | None:
        if isinstance(task, LocalTask) and job.key in self._wanted.get(task, ()):
            return Prediction(task.window(job), min(TOP, task.vocabulary))
        return None

    def take(self, task: Task, job: Job, likeliest: npt.NDArray[Any]) -> Record:
        """Stores a base's predictions, or gives the fields of a variant's record."""
        if task not in self._bases:
            np.save(data := io.BytesIO(), likeliest)
            self._folder.mkdir(exist_ok=True)
            write_atomically(self._file(task, job), [data.getvalue()])
            return {}
        if not (path := self._file(self._bases[task], job)).exists():  # the base failed on this window
            return {}
        return dict(zip(("kl", "same_top"), compare(np.load(path), likeliest), strict=True))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, base: Task, job: Job) -> Path:
        return self._folder / f"{digest(base.spec.name, base.window(job))}.npy"
