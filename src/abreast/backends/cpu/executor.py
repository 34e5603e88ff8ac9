"""Runs a program on the CPU."""

import time
import weakref

import numpy as np

from abreast.backends.base import Info, Limits, LocalExecutor, Shard
from abreast.backends.cpu import abi
from abreast.backends.cpu.compiler.load import load_kernels
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.memory import address
from abreast.backends.cpu.quantize_rows import with_quantized_rows
from abreast.backends.cpu.registry import entry
from abreast.backends.cpu.runtime import exchange, pool
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.gather import gather
from abreast.backends.cpu.runtime.layout import SCRATCH, Layout
from abreast.backends.cpu.runtime.messages import Messages
from abreast.backends.cpu.runtime.query_blocks import block_size, partial_results, query_blocks
from abreast.backends.cpu.runtime.rope_tables import RopeTables
from abreast.backends.cpu.runtime.streamed import StreamedOps
from abreast.backends.cpu.runtime.tables import SAMPLER, Segment, Tables
from abreast.backends.cpu.weights.adapters import BODY_TILES, HAS_ADAPTER, HEAD_TILES, write_tiles
from abreast.backends.cpu.weights.fixed_point import method_of
from abreast.backends.cpu.weights.packed import PackedWeights
from abreast.backends.narrowing import Narrowed, carried, tail_start
from abreast.backends.pages import PageBytes
from abreast.core.sizes import split
from abreast.core.step import Array, Picked, Step
from abreast.distributed.shared import SharedMemory
from abreast.program.kv_dtype import method_suffix
from abreast.program.op import Axis, PagedLatent, Routing, Value
from abreast.program.ops import Gather
from abreast.program.program import Program
from abreast.weights.adapter import NO_ADAPTER, Layers
from abreast.weights.source import table_rows, to_float32

MULTIPLIES_PER_CALL = 2e10
"""For each thread: about half a second. Python sees Ctrl-C only between calls, so a longer step is cut into several."""


def _overflow_advice(program: Program) -> str:
    if program.kv_cache_dtype != "auto":
        return "That happened even in float32's range, so the weights are probably damaged. Download them again."
    latent = any(isinstance(cache, PagedLatent) for cache in program.caches)
    fix = "backend='torch' with dtype='float32' or 'bfloat16'" if latent else "kv_cache_dtype='float32'"
    return f"The cpu backend keeps keys and values in float16, which ends at 65504. Use {fix}."


class CpuExecutor(LocalExecutor):
    footprint: Layout

    def __init__(self, shard: Shard, threads: int, target: Target) -> None:
        super().__init__(shard)
        program, source, _, transport, _ = shard
        self._threads, self._target, self._lowered = threads, target, with_quantized_rows(program, source)
        self.workers = pool.Workers(threads)
        """Before ``load``, it may be replaced by those of another executor with as many threads."""
        compressed = any(op.compress for op in program.ops if isinstance(op, Gather))
        self._shared = transport if isinstance(transport, SharedMemory) and not compressed else None
        self._exchange: exchange.Exchange | None = None
        self._weights = PackedWeights(program, source, threads)
        # The exchange's two sides; or the pieces of a gather, with the copies that compressing makes of them.
        self.footprint = Layout(self._lowered, self._weights, threads, gather_copies=2 if self._shared else 3)
        self._carried = carried(self.footprint.body)
        self._multiplies = sum(
            len(op.weights[0].rows) * op.weights[0].columns * op.depth for op in program.body if op.axis is Axis.OUTPUTS
        )
        self._by_sequence = any(op.axis is Axis.SEQUENCES for op in program.body)
        self._fewest_heads = min((cache.heads for cache in program.caches), default=0)
        self._block = min((block_size(op) for op in program.body if op.axis is Axis.QUERIES), default=abi.QUERY_BLOCK)
        self.kernels = {name for op in self._lowered.ops for name in entry(op).kernels(op, source)}
        self.kernels |= {SAMPLER, *pool.KERNELS, *(exchange.KERNELS if self._shared else ())}
        summary = f"cpu ({target.label}, {threads} thread{'s' if threads > 1 else ''}{method_suffix(program)})"
        method, advice = method_of(program, source), _overflow_advice(program)
        self.info = Info(summary, target.arithmetic, method, advice, drafts_pay=True)

    @property
    def gather_progress(self) -> int:
        return self._exchange.progress if self._exchange else super().gather_progress

    @property
    def loaded_bytes(self) -> int:
        return self._weights.done

    def load(self, limits: Limits) -> None:
        self.limits, layout, threads = limits, self.footprint, self._threads
        kernels = load_kernels(self.kernels, self._target)
        rank, ranks = (self.transport.rank, self.transport.size) if self.transport else (0, 1)
        about = f"rank {rank} of {ranks}, " if ranks > 1 else ""
        about += "of a pipeline stage, " if self.program.whole else ""
        self._weights.load(limits.resident, f"{about}for {self._target.label}", ranks)
        self.weights_mapped = self._weights.mapped
        self._buffers, self._cache = layout.allocate_buffers(limits), layout.allocate_cache(limits)
        self._messages = Messages(self.program, self._buffers, limits.tokens)
        self._rope_tables = RopeTables(self._buffers)
        if self._shared:
            self._exchange = exchange.Exchange(self._shared, exchange.side_bytes(self.program, limits))
        layers = {layer: pages for _, own, block in self._cache for layer, pages in zip(own, block, strict=True)}
        at = Addresses(self._lowered, self.source, kernels, threads, self._weights, self._buffers, layers)
        self._tables = Tables(layout, at, self.sampleable, self._exchange)
        frame = np.zeros(1, abi.FRAME.dtype)
        self._frame, self._partial_results = frame[0], partial_results(limits, threads)
        self._frame["scratch"], self._frame["scratch_row"] = at.rows(scratch=SCRATCH).values()
        self._pool = pool.Pool(self.workers, kernels, self._tables.stages, self._tables.calls, frame)
        self._stop_pool = weakref.finalize(self, self._pool.close)
        self._streamed = self._weights.stream and StreamedOps(self._weights.stream, at, self._tables, self._pool)

    def load_adapter(self, slot: int, layers: Layers) -> None:
        self.footprint.slots.put(self._buffers, slot, layers)

    def page_bytes(self) -> PageBytes:
        groups = range(len(self.program.windows))
        pages = [[block.swapaxes(0, 1) for own, _, block in self._cache if own == group] for group in groups]
        return PageBytes([*pages, [self._buffers[state] for state in self.program.recurrent]])

    def incoming(self, rows: int) -> Array:
        return self._messages.incoming[:rows].reshape(-1).view(np.uint8)

    def outgoing(self, rows: int) -> Array:
        self._messages.pack(rows)
        return self._messages.outgoing[:rows].reshape(-1).view(np.uint8)

    def run_checked(self, step: Step) -> Picked:
        """A step that only decodes is one native call, since each call pushes Python's own memory out of the cache."""
        rows, body, head = len(step.tokens), self._tables.body, self._tables.head
        plain = len(body) == len(head) == self._calls(rows) == 1 and self.program.logits.width
        plain = plain and not self.program.pools
        if not (plain and rows == len(step.picks) <= self.limits.head_rows):
            return super().run_checked(step)
        picked = Picked.blank(step.picks)
        self._begin(step)
        self._describe_picks(step, step.picks)
        self._set_up_sampler(step, slice(rows), picked)
        self._pool.run(0, head[0].last + 1)
        self.moved = time.monotonic()
        return picked

    def _calls(self, rows: int) -> int:
        return 1 + int(rows * self._multiplies / (MULTIPLIES_PER_CALL * self._threads))

    def _begin(self, step: Step) -> None:
        self._weights.check()
        for group, source, copy in step.copies.tolist():
            for block in (block for own, _, block in self._cache if own == group):
                block[:, copy] = block[:, source]
        self._rope_tables.cover(step.positions)
        self._messages.unpack(len(step.tokens))
        for op in self.program.lookups:
            out = self._buffers[op.out][:, : op.out.width]
            for first, rows in table_rows(self.source, op.table.weight, step.tokens):
                out[first : first + len(rows)] = to_float32(rows)
        self._describe(step)

    def _describe(self, step: Step) -> None:
        """To the kernels."""
        self._blocks = query_blocks(step, self._fewest_heads, self._threads, self._partial_results, self._block)
        frame, blocks, (_, sequences, width) = self._frame, self._blocks, step.tables.shape
        frame["rows"], frame["blocks"], frame["block_count"] = len(step.tokens), address(blocks), len(blocks)
        frame["tokens"], frame["positions"], frame["slots"] = map(address, (step.tokens, step.positions, step.slots))
        frame["tables"], frame["table_row"], frame["sequences"] = address(step.tables), 4 * width, sequences
        if self.program.is_encoder or len(step.types):
            self._types = step.types if len(step.types) else np.zeros_like(step.tokens)
            frame["types"] = address(self._types)
        if self._by_sequence:
            frame["first_rows"], frame["state_in"] = address(step.starts), address(step.state_in)
            frame["state_out"] = address(step.state_out)
        if self.program.low_rank:
            write_tiles(self._buffers[BODY_TILES], step.adapters)
        if HAS_ADAPTER in self._buffers:
            marks = self._buffers[HAS_ADAPTER].view(np.int32)[0, : len(step.tokens)]
            marks[:] = step.adapters != NO_ADAPTER if len(step.adapters) else 0

    def _describe_picks(self, step: Step, picks: Array) -> None:
        self._frame["rows"], self._frame["picks"] = len(picks), address(picks)
        if self.program.low_rank:
            write_tiles(self._buffers[HEAD_TILES], step.adapters[picks["row"]] if len(step.adapters) else step.adapters)

    def run_body(self, step: Step) -> None:
        self._begin(step)
        self._run_in_calls(self._tables.body, step)

    def run_narrowing(self, step: Step, rest: Narrowed) -> None:
        self._begin(step)
        front, tail = self._tables.cut_body(tail_start(self.footprint.body.stages))
        self._run_in_calls(front, step)
        if len(rest.rows):
            for buffer in (self._buffers[0, index] for index in self._carried):
                for place, row in enumerate(rest.rows.tolist()):  # one by one, which needs no memory
                    buffer[place] = buffer[row]
            self._describe(rest.step)
            self._run_in_calls(tail, rest.step)

    def _run_in_calls(self, segments: list[Segment], step: Step) -> None:
        rows = len(step.tokens)
        if len(segments) == 1:
            first, stages = segments[0].first, segments[0].last - segments[0].first
            parts = split(stages, min(stages, self._calls(rows)))
            segments = [Segment(first + part.start, first + part.stop) for part in parts]
        self._run_segments(segments, step, rows)

    def run_head(self, step: Step, picks: slice) -> None:
        self._describe_picks(step, step.picks[picks])
        self._run_segments(self._tables.head, step, picks.stop - picks.start)

    def _run_segments(self, segments: list[Segment], step: Step, rows: int) -> None:
        streamed = self._streamed
        if streamed:
            streamed.look_ahead(segments, step)
        for index, segment in enumerate(segments):
            first, last, op = segment
            self._pool.run(first, last)
            self.moved = time.monotonic()
            if isinstance(op, Gather) and self.transport:
                x, out = (self._buffers[it][: rows * it.depth, : it.width] for it in (op.x, op.out))
                gather(op, x, out, step.positions if op.by == "positions" else step.tokens, self.transport)
            elif op and streamed and isinstance(op.output, Routing):
                streamed.look_ahead(segments[index + 1 :], step)
            elif op and streamed:
                streamed.run(segment, step)

    def read(self, value: Value) -> Array:
        return self._buffers[value][: self._frame["rows"], : value.width].copy()

    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        self._set_up_sampler(step, picks, picked)
        stage = self._tables.head[-1].last
        self._pool.run(stage, stage + 1)

    def _set_up_sampler(self, step: Step, picks: slice, picked: Picked) -> None:
        frame = self._frame
        frame["edits"], frame["masks"] = address(step.edits), address(step.masks)
        frame["mask_row"] = 4 * step.masks.shape[1]
        frame["words"], frame["starts"] = address(picked.words), address(picked.starts[picks])

    def close(self) -> None:
        if self.draft:
            self.draft.close()
        if hasattr(self, "_stop_pool"):
            self._stop_pool()
        if hasattr(self, "_weights"):
            self._weights.close()
        for name in ("_pool", "_streamed", "_tables", "_weights", "_buffers", "_cache", "_rope_tables", "_messages"):
            vars(self).pop(name, None)
