"""A pipeline stage's two messages. They lie at fixed addresses, so that a CUDA graph can read and write them."""

from typing import Any

import torch
from torch import Tensor

from abreast.program.program import Program


class Messages:
    def __init__(self, program: Program, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        """As zeros, since a graph's spare rows read them too."""
        with torch.inference_mode(False):  # a transport writes to them outside of it
            self.incoming, self.outgoing = (
                torch.zeros(tokens, width, dtype=dtype, device=device) for width in program.message_widths
            )

    @staticmethod
    def in_bytes(message: Tensor, rows: int, finished: bool = False) -> Any:
        """As the device's transport takes them. A stage that has ``finished`` cannot be blamed for a later time-out."""
        flat = message[:rows].view(-1).view(torch.uint8)
        if finished and flat.is_cuda:
            torch.cuda.synchronize(flat.device)
        return flat if flat.is_cuda else flat.numpy()
