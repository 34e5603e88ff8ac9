"""What families write their layer loops with."""

from abreast.models.blocks.decoder import Blocks

__all__ = ["Blocks"]
