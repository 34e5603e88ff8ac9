"""Measures how the columns of a matrix differ in size.

A group of inputs shares a scale, so the error of its sum is in proportion to |w| |x|. That of floats is in proportion
to the length of the vector of products. If a row's weights are of one size, the two are about sqrt(group) apart
whatever the activations are. So the weights alone say how to balance a layer.

All that is read here is a fixed part of the whole stored matrix, so every rank finds the same.
"""

from typing import NamedTuple

import numpy as np

from abreast.core.sizes import split
from abreast.core.step import Array
from abreast.weights.source import WeightSource, whole_rows
from abreast.weights.view import Weight

_RUNS, _RUN_ROWS = 8, 4
"""The sample. It gives the size of a column of normal numbers to within 0.3 bits."""
_MOST_LOSS = 4.0
"""How much the error may grow, with activations that are as much larger as their columns are smaller."""
_MOST_DEPTH = 6.5
"""In bits. Against a column that is further under the rest, one large activation alone would do harm."""
_NOISE = 1.5
"""In bits. A column that differs by less is left as it is."""
_MOST_SPREAD = 12.0
"""Of a row's root mean square over its geometric mean, after balancing. Normal numbers have 1.9."""
_FAR, _WINDOW, _MOST_OUTLIER = 6, 16, 128
"""A column that is raised by over ``_FAR`` bits is read whole, with its neighbours. A row outside the sample may have a
weight of the usual size there, which would then leave the rest of its group no bits."""
_MOST_SHIFT = 60


class ColumnSizes(NamedTuple):
    shifts: Array
    """Column j is about 2 ** shifts[j] times the usual size. All are 0 if the matrix is well-conditioned."""
    even: bool
    """Once the columns are divided by that, the weights of each row are of one size."""


def measure_columns(source: WeightSource, weight: Weight) -> ColumnSizes:
    count = 1 if weight.swapped else _RUNS  # each run of a swapped view takes a read for every stored row
    runs = split(len(weight.rows), min(count, len(weight.rows)))
    parts = (weight.part(run.start, min(run.stop, run.start + _RUNS * _RUN_ROWS // count)) for run in runs)
    sample = np.abs(np.concatenate([values for part in parts for _, values in whole_rows(source, part)]))
    # Means of logarithms, which neither a large row nor a large weight can dominate. Zeros have no size.
    present = (sample > 0) & np.isfinite(sample)
    logs = np.log2(np.where(present, sample, 1), dtype=np.float64)
    sizes = _mean(logs - _mean(logs, present, 1), present, 0)[0]
    sizes -= np.median(sizes)
    loss = np.sqrt(np.exp2(2 * sizes).mean() * np.exp2(-2 * sizes).mean())
    needed = loss > _MOST_LOSS or sizes.min() < -_MOST_DEPTH
    shifts = np.where(needed & (np.abs(sizes) > _NOISE), sizes.round().clip(-_MOST_SHIFT, _MOST_SHIFT), 0)
    logs -= shifts
    spread = np.sqrt(np.exp2(2 * (logs - _mean(logs, present, 1)), where=present, out=np.ones_like(logs)).mean())
    shifts, checked = _check_raised(source, weight, shifts.astype(np.int8))
    return ColumnSizes(shifts, bool(checked and spread <= _MOST_SPREAD and present.any(0).all()))


def _mean(values: Array, present: Array, axis: int) -> Array:
    total = np.where(present, values, 0).sum(axis, keepdims=True)
    return np.asarray(total / np.maximum(present.sum(axis, keepdims=True), 1))


def _check_raised(source: WeightSource, weight: Weight, shifts: Array) -> tuple[Array, bool]:
    """Takes back the shifts that do not suit every row, and says whether all were checked and kept."""
    starts = np.unique(np.flatnonzero(shifts < -_FAR) // _WINDOW) * _WINDOW
    if len(starts) > max(4, weight.columns // (16 * _WINDOW)):  # a rank would read much more than its share
        return shifts, False
    unsuited = np.zeros(len(shifts), bool)
    for start in starts.tolist():
        window = slice(start, start + _WINDOW)
        for _, values in whole_rows(source, weight.of_inputs(window.start, window.stop)):
            balanced = np.ldexp(np.abs(values), -shifts[window])
            unsuited[window] |= (balanced > _MOST_OUTLIER * np.median(balanced, 1, keepdims=True)).any(0)
    unsuited &= shifts < -_FAR
    return np.where(unsuited, np.int8(0), shifts), not unsuited.any()
