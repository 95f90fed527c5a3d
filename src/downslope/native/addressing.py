"""Finds where the entries of a nest lie in memory, and reads and writes them."""

from typing import NamedTuple

from downslope.graph.nodes import ENTRIES
from downslope.native.ir import BITS, Value
from downslope.native.memory import LINE, Buffer, Memory
from downslope.native.plan import KernelPlan, lane_stride
from downslope.native.prefetch import picked_tables, prefetch_later_picks
from downslope.native.schedule import ROW, Entry, Statement
from downslope.native.tiles import Tile, sparse_span

_BYTES_AHEAD = 4096  # A long body leaves the processor no room to ask for the next rows itself.


class Place(NamedTuple):
    """A position along one loop axis: of the first lane, if the axis fills the lanes."""

    at: Value | int
    mask: Value | None = None


Point = dict[int, Place]


class Access(NamedTuple):
    """Where the lanes of a value lie: after one pointer, or each at its own."""

    pointers: list[Value]
    element: str
    width: int
    mask: Value | None

    @property
    def is_contiguous(self) -> bool:
        return self.width > len(self.pointers)

    def load(self) -> Value:
        first = self.pointers[0]
        if len(self.pointers) > 1:
            return first.code.gather(self.pointers, self.element, self.mask)
        return first.code.load(first, self.element, self.width, self.mask)

    def store(self, value: Value) -> None:
        if len(self.pointers) > 1:
            value.code.scatter(self.pointers, value, self.mask)
        else:
            value.code.store(self.pointers[0], value, self.mask)


class Addressing:
    """The reads and writes of one nest. `values` holds the entries that serve as indices."""

    def __init__(self, plan: KernelPlan, memory: Memory, tile: Tile) -> None:
        self.plan, self.nest, self.memory, self.tile = plan, plan.nest, memory, tile
        self.code = memory.code
        self.entries_start: Value | int = 0  # Of the sparse row in hand.
        self.tables = {} if tile.is_shuffled else picked_tables([plan])

    def enter_sparse_row(self, row: Value | int) -> Value:
        """Turn to the stored entries of one of the tile's rows, and return their number."""
        matrix = next(x.node for x in self.plan.reads if ENTRIES in x.node.shape)
        row = self.tile.data_row(self.code, row)
        self.entries_start, end = sparse_span(self.code, self.memory.source(matrix), row)
        return end - self.entries_start

    def load(self, item: Entry, point: Point, values: dict[Entry, Value], element: str) -> Value:
        buffer, access = self.memory.source(item.node), self.access(item, point, values)
        if buffer.is_data and not self.tile.is_shuffled and access.is_contiguous:
            for line in range(0, access.width * BITS[access.element] // 8, LINE):
                self.code.prefetch(self.code.offset(access.pointers[0], "i8", _BYTES_AHEAD + line))
        return access.load().to(element, buffer.signed)

    def prefetch_picks(self, point: Point) -> None:
        if not self.tables:
            return
        (axis,) = (axis for axis, n in self.nest.extents.items() if n == ENTRIES)
        entry = self.entries_start + point[axis].at
        for lane in range(self.plan.width if axis == self.plan.lane else 1):
            prefetch_later_picks(self.memory, self.tables, entry + lane)

    def access(self, item: Entry, point: Point, values: dict[Entry, Value]) -> Access:
        buffer, lane = self.memory.source(item.node), self.plan.lane
        stride = lane_stride(item, buffer, lane, self.tile.is_shuffled)
        if stride == 0 or lane is None or self.plan.width == 1:
            return Access([self.pointer(item, buffer, point, values)], buffer.element, 1, None)
        width, mask = self.plan.width, point[lane].mask
        if stride == 1:
            mask = None if self.has_room(item, buffer) else mask
            return Access([self.pointer(item, buffer, point, values)], buffer.element, width, mask)
        pointers = []
        for shift in range(width):
            at = point[lane].at + shift
            if lane == ROW and mask is not None:  # Lanes past the tile repeat its last row.
                at = self.code.intrinsic("smin", at, self.tile.rows - 1)
            pointers.append(self.pointer(item, buffer, point | {lane: Place(at)}, values, shift))
        return Access(pointers, buffer.element, width, mask)

    def pointer(
        self, item: Entry, buffer: Buffer, point: Point, values: dict[Entry, Value], lane: int = 0
    ) -> Value:
        offset = self.entries_start if buffer.row_starts else 0
        for (start, terms), stride, n in zip(
            item.mapping, buffer.strides, item.node.shape, strict=True
        ):
            offset += start * stride
            for key, by in terms:
                at = point[key].at if isinstance(key, int) else values[key].lane(lane)
                if isinstance(key, Entry) and key.is_sparse_input:
                    at = self.code.intrinsic("umin", at, n - 1)  # As in `sparse_span`.
                offset += at * (by * stride)
        if item.node.per_row and not buffer.row_starts:
            row = point[ROW].at if ROW in point else 0
            row = self.tile.data_row(self.code, row) if buffer.is_data else row
            offset += row * buffer.row_stride
        return buffer.address(offset)

    def has_room(self, item: Entry, buffer: Buffer) -> bool:
        """Return whether lanes past the end of the loop fall in the buffer's padding."""
        lane = self.plan.lane
        return buffer.padded and (
            lane == ROW
            or any(
                each == (0, ((lane, 1),)) and n == self.nest.extents[lane]  # type: ignore[index]
                for each, n in zip(item.mapping, item.node.shape, strict=True)
            )
        )

    def store(
        self, statement: Statement, value: Value, point: Point, values: dict[Entry, Value]
    ) -> None:
        access = self.access(statement.target, point, values)
        value = value.to(access.element).widened(access.width)
        access.store(value + access.load() if statement.adds else value)
