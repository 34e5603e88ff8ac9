"""From an address to the record there."""

from abreast.backends.cpu import abi
from abreast.backends.cpu.kernels.intrinsics import record
from abreast.core.step import EDIT, PICK

as_op, as_frame, as_stage, as_pool = record(abi.OP), record(abi.FRAME), record(abi.STAGE), record(abi.POOL)
as_board, as_queries, as_pick, as_edit = record(abi.BOARD), record(abi.QUERIES), record(PICK), record(EDIT)
OP_BYTES, STAGE_BYTES, QUERIES_BYTES = abi.OP.itemsize, abi.STAGE.itemsize, abi.QUERIES.itemsize
PICK_BYTES, EDIT_BYTES = PICK.itemsize, EDIT.itemsize
