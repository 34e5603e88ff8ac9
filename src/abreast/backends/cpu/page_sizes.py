"""The bytes of a page of the KV cache, as the attention kernels lay it out."""

from abreast.backends.cpu import abi
from abreast.core.sizes import round_up
from abreast.core.step import PAGE
from abreast.program.op import Paged, PagedLatent


def head_bytes(cache: Paged) -> int:
    """One KV head's part of a page: a panel of keys, then panels of values, padded to whole units.

    In int8 their scales follow, and AMX may read as far as 64 columns of keys would reach.
    """
    dim, values = cache.head_dim, round_up(cache.head_dim, abi.UNIT)
    if cache.dtype == "int8":
        return PAGE * max(round_up(dim, abi.LANES) + values + 8, 64)
    return (4 if cache.dtype == "float32" else 2) * PAGE * (dim + values)


def page_bytes(cache: Paged) -> int:
    """Of one layer. Latents are one panel, which is read in whole units."""
    if isinstance(cache, PagedLatent):
        return 2 * PAGE * max(cache.head_dim, round_up(cache.latent, abi.UNIT))
    return cache.heads * head_bytes(cache)
