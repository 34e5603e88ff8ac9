"""The registry: for each op, its kernel in plain torch and the memory that it needs."""

from abreast.backends.torch.ops import (
    attention,
    dense,
    encoder,
    experts,
    gather,
    latent_attention,
    lookup,
    low_rank,
    recurrent,
)
from abreast.backends.torch.ops.dense import check_op
from abreast.backends.torch.ops.frame import REGISTRY, Frame, Inputs, run_plain

__all__ = [
    "REGISTRY",
    "Frame",
    "Inputs",
    "attention",
    "check_op",
    "dense",
    "encoder",
    "experts",
    "gather",
    "latent_attention",
    "lookup",
    "low_rank",
    "recurrent",
    "run_plain",
]
