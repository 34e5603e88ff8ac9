"""Runs hand-made programs on a backend, with weights from memory."""

import zlib
from dataclasses import replace

import numpy as np

from abreast.backends.base import Limits
from abreast.core.step import EDIT, NO_LOGPROBS, NO_MASK, PAGE, PICK, SAMPLE, Step
from abreast.weights.source import Block, WeightSource, from_float32, rows_per_block, to_float32


class MemoryWeights(WeightSource):
    """Random unless given. ``weights[name]`` is what a backend gets, as float64."""

    def __init__(self, program, dtype, given=None):
        self._dtype, self._arrays = dtype, {}
        for weight in program.weights():
            rng = np.random.default_rng(zlib.crc32(weight.name.encode()))
            values = (given or {}).get(weight.name, rng.standard_normal(weight.shape))
            self._arrays[weight.name] = from_float32(np.array(values, np.float32), dtype)

    def __getitem__(self, name):
        return to_float32(self._arrays[name]).astype(np.float64)

    def dtype(self, weight):
        return self._dtype

    def identity(self, weight):
        return weight

    def blocks(self, weight):
        stored, (rows, own) = self._arrays[weight.name].reshape(weight.read_as or weight.shape), weight.stored_rows()
        matrix = (stored.T if weight.transposed else stored.reshape(len(stored), -1))[rows][own]
        step = rows_per_block(weight.columns)
        for row in range(0, len(matrix), step):
            yield Block(row, 0, matrix[row : row + step])


def make_picks(rows, **fields):
    picks = np.zeros(len(rows), PICK)
    defaults = {"row": rows, "target": SAMPLE, "top": NO_LOGPROBS, "mask": NO_MASK, "top_p": 1}
    for name, value in (defaults | fields).items():
        picks[name] = value
    return picks


def make_step(spans, picks=None, copies=(), edits=(), masks=()):
    """A span is its tokens, its first position and its pages, all in one group. By default every row is picked."""
    tokens = [token for ids, _, _ in spans for token in ids]
    places = [(first + index, pages) for ids, first, pages in spans for index in range(len(ids))]
    width = max(len(pages) for _, _, pages in spans)
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array([position for position, _ in places], np.int32),
        slots=np.array([[pages[position // PAGE] * PAGE + position % PAGE for position, pages in places]], np.int32),
        starts=np.cumsum([0, *(len(ids) for ids, _, _ in spans)], dtype=np.int32),
        tables=np.array([[[*pages, *[0] * (width - len(pages))] for _, _, pages in spans]], np.int32),
        copies=np.array([(0, *pair) for pair in copies], np.int32).reshape(-1, 3),
        picks=make_picks(range(len(tokens))) if picks is None else picks,
        edits=np.array(list(edits), EDIT),
        masks=np.array(masks, np.int32) if len(masks) else np.zeros((0, 0), np.int32),
    )


def in_groups(*steps):
    """Joins steps that differ only in their pages, one for each group of the KV cache."""
    slots, tables = (np.concatenate([getattr(step, name) for step in steps]) for name in ("slots", "tables"))
    copies = [(group, *pair) for group, step in enumerate(steps) for _, *pair in step.copies]
    return replace(steps[0], slots=slots, tables=tables, copies=np.array(copies, np.int32).reshape(-1, 3))


LIMITS = Limits(tokens=700, head_rows=700, context=700, pages=(100,))


def outputs(backend, step):
    """The program's last value, for each picked row."""
    backend.run_body(step)
    backend.run_head(step, slice(0, len(step.picks)))
    return backend.read(backend.program.logits)


def prompt_step(count, **options):
    return make_step([(range(count), 0, range(1, count // PAGE + 2))], **options)
