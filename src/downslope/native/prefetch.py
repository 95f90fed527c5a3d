"""Asks early for memory whose use the processor cannot foresee.

That is so for shuffled rows, and for the entries of a large table that a sparse row picks.
"""

import itertools
import math
from collections.abc import Iterable

from downslope.graph.nodes import ENTRIES, Node
from downslope.native.ir import BITS, Value
from downslope.native.memory import LINE, Buffer, Memory
from downslope.native.plan import KernelPlan
from downslope.native.tiles import listed_row, sparse_span

_ROWS_AHEAD = 16
_PICKING_ROWS_AHEAD = 6  # By then, the row's own positions have arrived.
_ENTRIES_AHEAD = 256
_LINES_IN_RUN = 9  # Memory serves short runs of several rows sooner than one long run.
_MAX_LINES = 32  # Of one row: by then the processor has seen where it is going.
_LARGEST_CACHED_TABLE = 1 << 16  # Entries.

type Tables = dict[Node, dict[Node, None]]


def picked_tables(plans: Iterable[KernelPlan]) -> Tables:
    """Return, for the positions of each sparse matrix, the large arrays that they pick from."""
    tables: Tables = {}
    for plan in (each for each in plans if not each.nest.optional):
        for item in (*plan.reads, *(each.target for each in plan.nest.statements)):
            for index in item.indices[:1]:
                if index.is_sparse_input and item.node.size > _LARGEST_CACHED_TABLE:
                    tables.setdefault(index.node, {})[item.node] = None
    return tables


def prefetch_later_picks(memory: Memory, tables: Tables, entry: Value | int) -> None:
    """Ask for what a later entry of a sparse matrix picks, where rows are read as stored."""
    for node, picked in tables.items():
        positions = memory.source(node)
        later = memory.code.intrinsic("umin", entry + _ENTRIES_AHEAD, positions.entries - 1)
        _prefetch_picks(memory, picked, positions.load(later))


def _prefetch_picks(memory: Memory, tables: Iterable[Node], index: Value) -> None:
    for buffer in map(memory.source, tables):
        buffer.prefetch(index.to("i64") * buffer.strides[0])


class RowPrefetcher:
    """Asks for the rows that an `order` lists, up to position `end`."""

    def __init__(self, memory: Memory, plans: list[KernelPlan], order: Value, end: Value) -> None:
        self.memory, self.code, self.order, self.end = memory, memory.code, order, end
        self.columns = [
            x for x in memory.buffers if isinstance(x, Node) and x.kind == "input" and x.per_row
        ]
        self.tables = picked_tables(plans)

    def ahead_of(self, at: Value, count: Value | int) -> None:
        """Ask for as many later rows as a tile has."""
        lead = self.code.intrinsic("smax", self.code.typed(count, "i64"), _ROWS_AHEAD)
        with self.code.loop(at, at + count) as position:
            for node in self.columns:
                buffer = self.memory.buffers[node]
                if ENTRIES in node.shape:
                    self.sparse(buffer, position + lead)
                else:
                    self.dense(node, buffer, position + lead)
            for node, tables in self.tables.items():
                positions, row = self.memory.buffers[node], self.row(position + _PICKING_ROWS_AHEAD)
                with self.code.loop(*sparse_span(self.code, positions, row)) as entry:
                    _prefetch_picks(self.memory, tables, positions.load(entry))

    def row(self, position: Value) -> Value:
        within = self.code.intrinsic("smin", position, self.end - 1)
        return listed_row(self.code, self.order, within)

    def dense(self, node: Node, buffer: Buffer, position: Value) -> None:
        is_one_piece = all(isinstance(x, int) for x in buffer.strides) and buffer.row_stride != 1
        per_line = 8 * LINE // BITS[buffer.element]
        size = min(math.prod(node.shape) if is_one_piece else 1, _MAX_LINES * per_line)
        offsets = sorted({*range(0, size, per_line), size - 1})
        for later, run in enumerate(itertools.batched(offsets, _LINES_IN_RUN, strict=False)):
            start = self.row(position + later) * buffer.row_stride
            for offset in run:
                buffer.prefetch(start + offset)

    def sparse(self, buffer: Buffer, position: Value) -> None:
        assert buffer.row_starts is not None
        buffer.row_starts.prefetch(self.row(position + _ROWS_AHEAD))
        first, last = sparse_span(self.code, buffer, self.row(position))
        per_line = 8 * LINE // BITS[buffer.element]
        with self.code.loop(first, last + (per_line - 1), per_line) as entry:
            buffer.prefetch(entry)
