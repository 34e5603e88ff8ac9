"""Each recurrent op on tables of inputs, at sizes that fill no vector evenly."""

from abreast.program.ops.recurrent import Conv, GatedDelta, SelectiveScan, Wkv
from abreast.weights.view import Weight

ROWS = 90


def tables(b, **widths):
    return [b.embed(name, ROWS, width) for name, width in widths.items()]


def vectors(width, *names):
    return [Weight.whole(name, width) for name in names]


def conv(b, taps=4, function="silu", width=300):
    *own, bias = vectors(width, *(f"tap {index}" for index in range(taps)), "bias")
    return b.emit(Conv, width, *tables(b, x=width), b.new_layer(), tuple(own), bias if function else None, function)


def delta(b):
    """Three heads, of which the first has one key head and the others the next."""
    *inputs, strengths = tables(b, queries=2 * 21, keys=2 * 21, values=3 * 19, steps=3, strengths=3)
    return b.emit(GatedDelta, 3 * 19, *inputs, b.new_layer(), *vectors(3, "rate", "bias"), 21, 2, 1, strengths)


def selective(b):
    inputs, (*decay, direct) = tables(b, queries=16, keys=16, values=2 * 32, steps=2), vectors(2, "rate", "bias", "D")
    return b.emit(SelectiveScan, 2 * 32, *inputs, b.new_layer(), *decay, 16, 2, 0, direct, 0.2, 1.5)


def wkv(b):
    return b.emit(Wkv, 70, *tables(b, keys=70, values=70), b.new_layer(), *vectors(70, "rate", "bonus"))


OPS = {
    "conv": conv,
    "short conv": lambda b: conv(b, 3, None, 37),
    "shift": lambda b: conv(b, 0, None, 37),
    "delta": delta,
    "selective": selective,
    "wkv": wkv,
}
