"""From an address to the record there, for the records that several kernels read."""

from abreast.backends.cpu import abi
from abreast.backends.cpu.kernels.intrinsics import record
from abreast.backends.cpu.registry.matrices import EMBED, QUANTIZE
from abreast.core.step import PICK

as_frame, as_matmul, as_pick = record(abi.FRAME.dtype), record(abi.MATMUL.dtype), record(PICK)
as_embed, as_quantize = record(EMBED.dtype), record(QUANTIZE.dtype)
PICK_BYTES = PICK.itemsize
