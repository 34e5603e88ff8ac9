"""Functions of vectors. They call no C library, whose results differ between systems."""

import math
from collections.abc import Callable
from typing import Any

from abreast.backends.cpu.kernels.intrinsics import (
    first,
    fma,
    from_bits,
    inline,
    load,
    maximum,
    store,
    to_bits,
    two_to_low_bits,
    where,
)

Vector = Any
Pointer = Any
Kernel = Callable[[int, int, int, int, int], None]
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's low bits
_LN2_HIGH = 0.693359375  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)
_LN2 = math.log(2)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def load_first(pointer: Pointer, index: int, count: int, fill: float) -> Vector:
    return where(first(count), load(pointer, index), fill)


@inline
def store_first(pointer: Pointer, index: int, count: int, values: Vector) -> None:
    store(pointer, index, where(first(count), values, load(pointer, index)))


@inline
def exp(x: Vector) -> Vector:
    """Within 3e-7 of the true value. It is 0 below -80, which keeps slow subnormals out of later products."""
    inside = where(x > 88.0, 88.0, maximum(-80.0, x))
    rounded = fma(inside, _LOG2_E, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, inside))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return where(x < -80.0, 0.0, series * two_to_low_bits(rounded))


@inline
def softplus(x: Vector) -> Vector:
    """max(x, 0) + ln(1 + e) for e = exp(-|x|). That logarithm is 2 atanh z, where z = e / (2 + e) is at most 1/3."""
    e = exp(0.0 - maximum(x, 0.0 - x))
    z = e / (2.0 + e)
    s = z * z
    series = fma(fma(fma(fma(fma(fma(s, 2 / 13, 2 / 11), s, 2 / 9), s, 2 / 7), s, 2 / 5), s, 2 / 3), s, 2.0)
    return fma(z, series, maximum(0.0, x))


def _gelu(x: Vector) -> Vector:
    """max(x, 0) - |x| p, where p is the normal distribution's tail beyond |x|. It is within 2e-7, before rounding.

    The first polynomial is fitted to log2 p from 0 to 6, and falls on up to 10. The second is 2 ** f from -1/2 to 1/2.
    """
    size = maximum(x, 0.0 - x)
    t = where(size < 10.0, size, 10.0)
    power = fma(fma(fma(t, 2.5032787e-05, -0.000699154685), t, 0.00785377855), t, -0.053070292)
    power = fma(fma(fma(power, t, -0.45901407), t, -1.15112884), t, -0.999999548)
    rounded = power + ROUNDER
    f = power - (rounded - ROUNDER)
    series = fma(fma(fma(fma(f, 0.00133908634, 0.00967603192), f, 0.0555035711), f, 0.240221075), f, 0.693147188)
    return maximum(0.0, x) - t * fma(series, f, 1.00000008) * two_to_low_bits(rounded)


@inline
def log(x: float) -> float:
    """Of a number of at least 1: its exponent, and the series of 2 atanh for the rest."""
    exponent = (to_bits(x) >> 23) - 127
    rest = x / from_bits((exponent + 127) << 23)
    z = (rest - 1.0) / (rest + 1.0)
    series = 0.0
    for power in range(25, 0, -2):
        series = series * z * z + 1.0 / power
    result: float = exponent * _LN2 + 2.0 * z * series
    return result


_FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "sigmoid": lambda x: 1.0 / (1.0 + exp(0.0 - x)),
    "silu": lambda x: x / (1.0 + exp(0.0 - x)),
    "gelu": _gelu,
    # (1 + tanh z) / 2 is the sigmoid of 2z.
    "gelu_tanh": lambda x: x / (1.0 + exp(x * fma(x * x, -0.044715 * _TANH_SLOPE, -_TANH_SLOPE))),
    "relu": lambda x: maximum(0.0, x),
    "relu2": lambda x: maximum(0.0, x) * maximum(0.0, x),
    "tanh": lambda x: 2.0 / (1.0 + exp(x * -2.0)) - 1.0,
    # If neither comparison holds, one of the two is NaN, and the sum passes it on.
    "minimum": lambda x, y: where(x < y, x, where(x >= y, y, x + y)),
    "maximum": lambda x, y: where(x < y, y, where(x >= y, x, x + y)),
    "clamp": lambda x, low, high: where(x > high, high, maximum(low, x)),
}
FUNCTIONS = {name: inline(function) for name, function in _FUNCTIONS.items()} | {"exp": exp, "softplus": softplus}
"""Those of the elementwise op's formulas."""
