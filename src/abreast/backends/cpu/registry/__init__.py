"""Each op on the CPU: its kernels, the record that they read, the memory that they need, and its self-test."""

from abreast.backends.cpu.registry import (
    attention,
    encoder,
    experts,
    latent_attention,
    low_rank,
    matrices,
    recurrent,
    rows,
)
from abreast.backends.cpu.registry.entries import entry

__all__ = ["attention", "encoder", "entry", "experts", "latent_attention", "low_rank", "matrices", "recurrent", "rows"]
