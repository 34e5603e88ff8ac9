"""What a run on a GPU takes beyond the plain ops. Like the rest of the plan, it needs no torch."""

from dataclasses import replace

from abreast.backends.base import Limits
from abreast.backends.cuda.abi import BLOCK, RESULT_WORDS, SCRATCH_BYTES, layouts
from abreast.backends.narrowing import has_tail
from abreast.backends.torch.footprint import TorchFootprint
from abreast.backends.torch.ops.attention import MOST_KEYS
from abreast.core.feed import FEED, Feeding
from abreast.core.sizes import MIB, ceil_div, round_up
from abreast.core.step import EDIT, PAGE, PICK, SAMPLER_BYTES, mask_bytes
from abreast.program.op import Access, Value
from abreast.program.ops import BETWEEN_RANKS, Gather
from abreast.program.program import Program
from abreast.program.stages import stages

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_PROMPT_BUCKETS = (16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
"""A larger step keeps the GPU busy for as long as the next one takes to launch, so padding it would only cost."""
_MOST_KEPT_EDITS = 16384
"""For one sequence. Few texts have more distinct tokens."""
TABLE_HEAD = 4
"""The words before the edits of a kept table. The first is their number."""
_ROUNDING = 2 * MIB
"""torch's allocator rounds each large block up to a multiple of this."""
_GRAPH_BYTES_PER_OP = 32 << 10
_GRAPH_BYTES_PER_LOGIT = 16
_NCCL_BYTES = 512 * MIB
_NCCL_LINK_BYTES = 256 * MIB
"""For each neighbouring pipeline stage."""
_LIBRARY_BYTES = 352 * MIB
"""What cuBLAS and torch take on a GPU, beyond the allowance for any device."""


def head_inputs(program: Program) -> set[Value]:
    """The values that the body leaves for the head."""
    return {value for op in program.head for value in op.inputs} & {op.output for op in program.body if op.output}


class GpuFootprint:
    plain_attention = False
    """Attention's kernel is off."""

    def __init__(self, plain: TorchFootprint, graphs: bool) -> None:
        self._plain, self._program, self._graphs = plain, plain.program, graphs and not plain.program.pools
        self.weights, self.least, self.pages = plain.weights, plain.least_on_gpu, plain.pages
        self.adapters = plain.adapters
        large = [it for it in stages(plain.program.ops) if sum(plain.of(w) for op in it for w in op.weights) > MIB]
        # Linear layers that read one value share one allocation, and each layer of experts has its own.
        self._fixed = _ROUNDING * sum(len(it if it[0].depth > 1 else {op.inputs for op in it}) for it in large)
        self._fixed += _NCCL_BYTES if any(isinstance(op, Gather) for op in plain.program.ops) else 0
        self._fixed += sum(_NCCL_LINK_BYTES for width in plain.program.message_widths if width)
        self._has_peers = any(isinstance(op, BETWEEN_RANKS) for op in plain.program.ops)
        self._blocks = sum(ceil_div(layout.queries, 16) for layout in layouts(plain.program))

    def buckets(self, limits: Limits) -> list[int]:
        """The batch sizes that have a graph. The largest holds all running sequences, if they are not too many.

        In a graph, plain attention reads the longest context for every row. That pays only while it is one piece.
        """
        most = min(limits.sequences, limits.tokens, _BUCKETS[-1])
        if self.plain_attention:
            most = min(most, MOST_KEYS // round_up(limits.context, PAGE))
        return [*(rows for rows in _BUCKETS if rows < most), most] if most else []

    def prompt_buckets(self, limits: Limits) -> list[int]:
        """The counts of tokens that have a graph for steps with prompts or drafts. It holds the body alone."""
        most = min(limits.tokens, _PROMPT_BUCKETS[-1])
        if self.plain_attention or has_tail(self._program.body) or most < 3 or limits.context <= PAGE:
            return []
        return [*(rows for rows in _PROMPT_BUCKETS if rows < most), most]

    def feeding(self, limits: Limits) -> Feeding | None:
        """None if tokens cannot be fed forward: there are none, or the host looks them up, sends a step twice, or has
        other ranks.
        """
        program = self._program
        if program.pools or program.on_demand or has_tail(program.body) or self._has_peers or program.vocabulary < 2:
            return None
        return Feeding(limits.sequences, round_up(min(program.vocabulary, 2 * limits.context, _MOST_KEPT_EDITS), 4))

    def edit_tables(self, limits: Limits) -> int:
        feeding = self.feeding(limits)
        return feeding.tables * (4 * TABLE_HEAD + (EDIT.itemsize + 4) * feeding.rows) if feeding else 0

    def step_buffer(self, limits: Limits) -> int:
        """The scheduler bounds biases. A sequence has one mask, and an edit for each token of its history."""
        vocabulary, groups = self._program.vocabulary, len(self.pages)
        per_token = 4 * (6 + groups + bool(self.adapters)) + PICK.itemsize + 2 * BLOCK.itemsize * self._blocks
        per_sequence = 4 * groups * ceil_div(limits.context, PAGE) + EDIT.itemsize * min(limits.context, vocabulary)
        per_sequence += mask_bytes(vocabulary)
        if feeding := self.feeding(limits):
            per_sequence += FEED.itemsize + 4 * feeding.rows
        fixed = SAMPLER_BYTES + 2 * EDIT.itemsize * vocabulary + 1024
        return limits.tokens * per_token + (min(limits.sequences, limits.tokens) + 1) * per_sequence + fixed

    def scratch(self, limits: Limits) -> int:
        size = self._plain.scratch(limits) + self.step_buffer(limits) + 4 * RESULT_WORDS * limits.tokens
        size += self.edit_tables(limits)
        decoding, prompts = self.buckets(limits), self.prompt_buckets(limits)
        if self._graphs and (sizes := decoding + prompts):  # they share one pool, which no other step can use
            largest = replace(limits, tokens=max(sizes), head_rows=min(limits.head_rows, max(decoding, default=0)))
            size += 4 * max(prompts, default=0) * sum(value.width for value in head_inputs(self._program))
            size += self._plain.step(
                largest, _GRAPH_BYTES_PER_LOGIT, lambda op: self.plain_attention or op.access is not Access.READS
            )
            size += SCRATCH_BYTES + len(sizes) * len(self._program.ops) * _GRAPH_BYTES_PER_OP
        return size + self._fixed + SCRATCH_BYTES + _LIBRARY_BYTES
