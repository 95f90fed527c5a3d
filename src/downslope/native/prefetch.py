"""Asks early for shuffled rows, which the processor cannot foresee."""

import math

from downslope.graph.nodes import ENTRIES, Node
from downslope.native.ir import BITS, Value
from downslope.native.memory import LINE, Buffer, Memory
from downslope.native.nests import Tile, data_row, sparse_span
from downslope.native.plan import KernelPlan

_ROWS_AHEAD = 16
_MAX_LINES = 32  # Of one row: by then the processor has seen where it is going.
_LARGEST_CACHED_TABLE = 1 << 16  # Entries.


class Prefetcher:
    def __init__(self, memory: Memory, plans: list[KernelPlan], order: Value, end: Value) -> None:
        self.memory, self.code, self.order, self.end = memory, memory.code, order, end
        self.columns = [
            x for x in memory.buffers if isinstance(x, Node) and x.kind == "input" and x.per_row
        ]
        # For the positions of each sparse matrix, the large arrays that they pick from.
        self.tables: dict[Node, dict[Node, None]] = {}
        for plan in (each for each in plans if not each.nest.optional):
            for item in (*plan.reads, *(each.target for each in plan.nest.statements)):
                for index in item.indices[:1]:
                    if ENTRIES in index.node.shape and item.node.size > _LARGEST_CACHED_TABLE:
                        self.tables.setdefault(index.node, {})[item.node] = None

    def ahead_of(self, at: Value, count: Value | int) -> None:
        """Once for each row of a tile."""
        lead = self.code.intrinsic("smax", self.code.typed(count, "i64"), _ROWS_AHEAD)
        with self.code.loop(at, at + count) as position:
            for node in self.columns:
                buffer = self.memory.buffers[node]
                if ENTRIES in node.shape:
                    self.sparse(buffer, position + lead)
                else:
                    self.dense(node, buffer, position + lead)
            for positions, tables in self.tables.items():
                self.picked(self.memory.buffers[positions], list(tables), position + 2)

    def row(self, position: Value) -> Value | int:
        within = self.code.intrinsic("smin", position, self.end - 1)
        return data_row(self.code, Tile(order=self.order), within)

    def touch(self, buffer: Buffer, offset: Value | int) -> None:
        self.code.prefetch(self.code.offset(buffer.pointer, buffer.element, offset))

    def dense(self, node: Node, buffer: Buffer, position: Value) -> None:
        is_one_piece = all(isinstance(x, int) for x in buffer.strides) and buffer.row_stride != 1
        per_line = 8 * LINE // BITS[buffer.element]
        size = min(math.prod(node.shape) if is_one_piece else 1, _MAX_LINES * per_line)
        for offset in sorted({*range(0, size, per_line), size - 1}):
            self.touch(buffer, self.row(position) * buffer.row_stride + offset)

    def sparse(self, buffer: Buffer, position: Value) -> None:
        assert buffer.row_starts is not None
        self.touch(buffer.row_starts, self.row(position + _ROWS_AHEAD))
        first, last = sparse_span(self.code, buffer, self.row(position))
        per_line = 8 * LINE // BITS[buffer.element]
        with self.code.loop(first, last + (per_line - 1), per_line) as entry:
            self.touch(buffer, entry)

    def picked(self, positions: Buffer, tables: list[Node], position: Value) -> None:
        code = self.code
        with code.loop(*sparse_span(code, positions, self.row(position))) as entry:
            index = code.load(
                code.offset(positions.pointer, positions.element, entry), positions.element
            )
            for buffer in (self.memory.buffers[table] for table in tables):
                self.touch(buffer, index.to("i64") * buffer.strides[0])
