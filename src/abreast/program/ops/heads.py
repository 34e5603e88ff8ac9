"""How ranks divide heads."""

from abreast.core.sizes import ceil_div, split
from abreast.program.op import Cut


def head_cut(heads: int, ranks: int, group: int = 1) -> Cut:
    """Each rank's heads; or with a ``group``, those that it needs of the heads that each serve so many of them."""
    return tuple(range(own.start // group, ceil_div(own.stop, group)) for own in split(heads, ranks))


def column_cut(heads: Cut, head_dim: int) -> Cut:
    return tuple(range(own.start * head_dim, own.stop * head_dim) for own in heads)
