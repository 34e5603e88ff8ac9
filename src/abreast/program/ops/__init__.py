"""The ops. Only the number of tokens is unknown until a step runs."""

from abreast.program.ops.attention import Attend, Hadamard, Store
from abreast.program.ops.dense import Columns, Elementwise, Embed, Linear, Norm, Rope, Select
from abreast.program.ops.encoder import AttendWhole, Pool
from abreast.program.ops.experts import Dispatch, Experts, Mix, Route
from abreast.program.ops.gather import INT8_BLOCK, AllReduce, Gather
from abreast.program.ops.latent_attention import AttendLatent, HeadLinear, StoreLatent
from abreast.program.ops.lookup import Lookup
from abreast.program.ops.low_rank import AdaptedLayer, LowRank
from abreast.program.ops.pipeline import Receive, Send
from abreast.program.ops.recurrent import Conv, GatedDelta, Scan, SelectiveScan, Wkv

BETWEEN_RANKS = Gather, AllReduce, Receive, Send

__all__ = [
    "BETWEEN_RANKS",
    "INT8_BLOCK",
    "AdaptedLayer",
    "AllReduce",
    "Attend",
    "AttendLatent",
    "AttendWhole",
    "Columns",
    "Conv",
    "Dispatch",
    "Elementwise",
    "Embed",
    "Experts",
    "GatedDelta",
    "Gather",
    "Hadamard",
    "HeadLinear",
    "Linear",
    "Lookup",
    "LowRank",
    "Mix",
    "Norm",
    "Pool",
    "Receive",
    "Rope",
    "Route",
    "Scan",
    "Select",
    "SelectiveScan",
    "Send",
    "Store",
    "StoreLatent",
    "Wkv",
]
