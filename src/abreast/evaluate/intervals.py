"""95% confidence intervals, and the tests that go with them."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ALPHA = 0.05
_Z = statistics.NormalDist().inv_cdf(1 - ALPHA / 2)
Strata = Sequence[Sequence[float]]
"""The values of each subject. Subjects have equal weight, however many values they have."""


class Interval(NamedTuple):
    low: float
    high: float


def mean(strata: Strata) -> float:
    return math.fsum(map(statistics.fmean, strata)) / len(strata)


def standard_error(strata: Strata) -> float | None:
    """A subject with one item gives none."""
    if min(map(len, strata)) < 2:
        return None
    return math.hypot(*(float(np.std(it, ddof=1)) / math.sqrt(len(it)) for it in strata)) / len(strata)


def _effective_size(strata: Strata) -> float:
    """Kish's: how many items of equal weight would give the mean as precisely."""
    return len(strata) ** 2 / math.fsum(1 / len(values) for values in strata)


def wilson(strata: Strata) -> Interval:
    """For values of 0 or 1. It has a width even if all are 0."""
    share, size = mean(strata), _effective_size(strata)
    centre, reach = share + _Z**2 / (2 * size), _Z * math.sqrt(share * (1 - share) / size + (_Z / (2 * size)) ** 2)
    low, high = ((centre + sign * reach) / (1 + _Z**2 / size) for sign in (-1, 1))
    return Interval(low if share else 0.0, high if share < 1 else 1.0)


def student(strata: Strata) -> tuple[Interval, float] | None:
    """The t interval of the mean, and the p-value of its being 0. One value gives none."""
    values = [value for each in strata for value in each]
    if len(values) < 2:
        return None
    centre, freedom = mean(strata), len(values) - 1
    error = float(np.std(values, ddof=1)) / math.sqrt(_effective_size(strata))
    reach = _quantile(freedom) * error
    p = _tails(abs(centre) / error, freedom) if error else float(not centre)
    return Interval(centre - reach, centre + reach), p


def sign_test(wins: int, losses: int) -> float:
    """The exact two-sided p-value. On items that are right or wrong, this is McNemar's test."""
    count, ways, total = wins + losses, 1, 0
    for taken in range(min(wins, losses) + 1):
        total, ways = total + ways, ways * (count - taken) // (taken + 1)
    return min(1.0, 2 * total / (1 << count))


def _tails(t: float, freedom: int) -> float:
    """P(|T| > t), by the finite series for whole degrees of freedom (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    angle, odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    powers = np.arange(2 + odd, freedom - 1, 2)
    series = 1 + float(np.cumprod((powers - 1) / powers * math.cos(angle) ** 2).sum())
    if not odd:
        return max(0.0, 1 - math.sin(angle) * series)
    return max(0.0, 1 - 2 / math.pi * (angle + (math.sin(angle) * math.cos(angle) * series if freedom > 1 else 0)))


@functools.cache
def _quantile(freedom: int) -> float:
    low, high = _Z, 13.0
    for _ in range(48):
        middle = (low + high) / 2
        low, high = (middle, high) if _tails(middle, freedom) > ALPHA else (low, middle)
    return high
