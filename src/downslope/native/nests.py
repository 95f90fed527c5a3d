"""Writes one planned nest: its loops, reads, arithmetic, accumulators and writes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from downslope.graph.nodes import ENTRIES, Node
from downslope.native import lowering
from downslope.native.elementary import where
from downslope.native.ir import BITS, Cell, Value, lane_sums
from downslope.native.memory import LINE, Buffer, Memory
from downslope.native.plan import KernelPlan, is_literal, lane_stride
from downslope.native.prefetch import picked_tables, prefetch_later_picks
from downslope.native.rewrites.products import is_guard
from downslope.native.schedule import ROW, Entry, Statement
from downslope.native.tiles import Tile, sparse_span

_BYTES_AHEAD = 4096  # A long body leaves the processor no room to ask for the next rows itself.
_MAX_WRITTEN_OUT = 4  # Shorter loops are written out in full.


class Place(NamedTuple):
    """A position along one loop axis: of the first lane, if the axis fills the lanes."""

    at: Value | int
    mask: Value | None = None


Point = dict[int, Place]
Block = dict[int, list[Place]]  # The places along each axis that one copy of a body covers.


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


class NestWriter:
    def __init__(self, plan: KernelPlan, memory: Memory, tile: Tile, real: str) -> None:
        self.plan, self.nest, self.memory, self.tile = plan, plan.nest, memory, tile
        self.code = memory.code
        self.elements = {"float": real, "index": "i64", "bool": "i1"}
        self.reducing = [
            x for x in self.nest.statements if self.nest.extents.keys() - x.target.axes()
        ]
        self.entries_start: Value | int = 0
        self.tables = {} if tile.is_shuffled else picked_tables([plan])
        self.axes = {item: sorted(item.axes() & self.nest.extents.keys()) for item in plan.body}
        self.operands = {item: item.operands for item in plan.body if item in self.nest.computes}

    def write(self) -> None:
        kept = [axis for axis in self.nest.extents if axis not in self.nest.reduced]
        if ENTRIES not in self.nest.extents.values() and self.plan.lane != ROW:
            # A product keeps one panel of its vector operand in cache; a plain loop reads in order.
            is_product = bool(self.nest.reduced) and len(kept) > 1
            kept.sort(key=lambda axis: (axis == self.plan.lane) != is_product)
        for outer in self.blocks(kept, {}):
            needed = self.is_needed(outer)
            if isinstance(needed, Value):
                with self.code.when(needed):
                    self.write_block(outer)
            elif needed:
                self.write_block(outer)

    def is_needed(self, block: Block) -> Value | bool:
        """A symmetric matrix needs no block that lies wholly below its diagonal."""
        if not self.nest.upper or not block.keys() >= {0, 1}:
            return True
        return block[0][0].at < block[1][-1].at + (self.plan.width if self.plan.lane == 1 else 1)

    def write_block(self, outer: Block) -> None:
        points, reduced = _points(outer), sorted(self.nest.reduced)
        copies = range(math.prod(self.plan.unroll[axis] for axis in reduced))
        # By point, then by copy along the reduced axes, then by statement.
        sums = [[list(map(self.accumulator, self.reducing)) for _ in copies] for _ in points]
        for inner in self.blocks(reduced, outer):
            known: dict[tuple, Value] = {}
            for copy, extra in enumerate(_points(inner)):
                for point, own in zip(points, sums, strict=True):
                    self.iteration(point | extra, own[copy], known)
        for point, own in zip(points, sums, strict=True):
            neighbours: dict[Node, dict[int, Value]] = defaultdict(dict)
            for statement, *cells in zip(self.reducing, *own, strict=True):
                result = _merged(statement.how, cells)
                if self.adds_at_fixed_place(statement):
                    vector, ((at, _),) = statement.target
                    parts = neighbours[vector]
                    parts[at] = parts[at] + result[0] if at in parts else result[0]
                else:
                    self.finish(statement, point, result)
            for vector, parts in neighbours.items():
                self.finish_together(vector, parts)

    # Loops

    def blocks(self, axes: Sequence[int], around: Block) -> Iterator[Block]:
        """Open loops over `axes`, and yield inside each copy of their body."""
        if not axes:
            yield {}
            return
        for places in self.strips(axes[0], around):
            for rest in self.blocks(axes[1:], around | {axes[0]: places}):
                yield {axes[0]: places} | rest

    def strips(self, axis: int, around: Block) -> Iterator[list[Place]]:
        """One axis, as a loop over whole blocks and then what is left."""
        width = self.plan.width if axis == self.plan.lane else 1
        block = width * self.plan.unroll[axis]
        extent = self.extent(axis, around)
        if isinstance(extent, int):
            yield from self.fixed_strips(extent, block, width)
            return
        start: Value | int = 0
        if self.plan.has_unmasked_loop and block > 1:
            start = extent & -block
            with self.code.loop(0, start, block) as at:
                yield [Place(at + shift) for shift in range(0, block, width)]
            block = width
        with self.code.loop(start, extent, block) as at:
            left = (extent - at).to("i32")
            yield [
                Place(
                    at + shift,
                    self.code.vector(range(shift, shift + width), "i32") < left
                    if width > 1
                    else None,
                )
                for shift in range(0, block, width)
            ]

    def fixed_strips(self, extent: int, block: int, width: int) -> Iterator[list[Place]]:
        end = extent - extent % block
        written_out = _MAX_WRITTEN_OUT if self.plan.is_light and block == width else 1
        if end <= written_out * block:
            for first in range(0, end, block):
                yield [Place(first + shift) for shift in range(0, block, width)]
        else:
            with self.code.loop(0, end, block) as at:
                yield [Place(at + shift) for shift in range(0, block, width)]
        if end < extent:
            last = self.code.vector([-(lane < extent % width) for lane in range(width)], "i1")
            yield [
                Place(first, last if first + width > extent else None)
                for first in range(end, extent, width)
            ]

    def extent(self, axis: int, around: Block) -> Value | int:
        if axis == ROW:
            return self.tile.rows
        if self.nest.extents[axis] != ENTRIES:
            return self.nest.extents[axis]
        matrix = next(
            self.memory.source(x.node) for x in self.plan.reads if ENTRIES in x.node.shape
        )
        row = self.tile.data_row(self.code, around[ROW][0].at if ROW in around else 0)
        self.entries_start, end = sparse_span(self.code, matrix, row)
        return end - self.entries_start

    # One iteration

    def iteration(self, point: Point, sums: list[list[Cell]], known: dict[tuple, Value]) -> None:
        if self.tables:
            self.prefetch_picks(point)
        values: dict[Entry, Value] = {}
        for item in self.plan.body:
            key = (item, *(id(point[axis]) for axis in self.axes[item]))
            if key not in known or self.nest.irregular:
                known[key] = self.evaluate(item, point, values).to(self.elements[item.node.type])
            values[item] = known[key]
        accumulators = iter(sums)
        for statement in self.nest.statements:
            if statement in self.reducing:
                self.accumulate(statement, next(accumulators), values[statement.value], point)
            else:
                self.store(statement, values[statement.value], point, values)

    def prefetch_picks(self, point: Point) -> None:
        (axis,) = (axis for axis, n in self.nest.extents.items() if n == ENTRIES)
        entry = self.entries_start + point[axis].at
        for lane in range(self.plan.width if axis == self.plan.lane else 1):
            prefetch_later_picks(self.memory, self.tables, entry + lane)

    def evaluate(self, item: Entry, point: Point, values: dict[Entry, Value]) -> Value:
        node = item.node
        if item in self.operands:
            args = [values[operand] for operand in self.operands[item]]
            if node.detail in ("index", "clamp"):  # float32 could not hold the extent.
                args[1] = self.code.typed(node.inputs[1].value, "i64")
            may_fuse = node not in self.nest.unfused
            if may_fuse and all(arg.width == 1 for arg in args) and is_guard(node):
                return lowering.scalar_guard(*args)
            return lowering.lower(node.detail, args, may_fuse)
        if is_literal(node):
            return self.code.typed(node.value.item(), self.elements[node.type])
        source = self.plan.reads[item]
        buffer, access = self.memory.source(source.node), self.access(source, point, values)
        if buffer.is_data and not self.tile.is_shuffled and access.is_contiguous:
            for line in range(0, access.width * BITS[access.element] // 8, LINE):
                self.code.prefetch(self.code.offset(access.pointers[0], "i8", _BYTES_AHEAD + line))
        return access.load().to(self.elements[node.type], buffer.signed)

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
                if (
                    isinstance(key, Entry)
                    and key.node.kind == "input"
                    and ENTRIES in key.node.shape
                ):
                    at = self.code.intrinsic("umin", at, n - 1)  # As in `sparse_span`.
                offset += at * (by * stride)
        if item.node.per_row and not buffer.row_starts:
            row = point[ROW].at if ROW in point else 0
            row = self.tile.data_row(self.code, row) if buffer.is_data else row
            offset += row * buffer.row_stride
        return buffer.address(offset)

    def has_room(self, item: Entry, buffer: Buffer) -> bool:
        """Whether lanes past the end of the loop fall in the buffer's padding."""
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

    # Reductions

    def accumulator(self, statement: Statement) -> list[Cell]:
        """The running value and, for argmin and argmax, its position."""
        first = {"min": math.inf, "max": -math.inf}.get(statement.how[-3:], 0)
        cells = [self.code.typed(first, self.elements["float"])]
        cells += [self.code.typed(0, "i32")] * statement.how.startswith("arg")
        return [Cell(each.widened(self.plan.width)) for each in cells]

    def accumulate(
        self, statement: Statement, cells: list[Cell], value: Value, point: Point
    ) -> None:
        lane, new = self.plan.lane, [value]
        if len(cells) > 1:
            (axis,) = self.nest.reduced
            at = self.code.typed(point[axis].at, "i64").to("i32")
            new.append(self.code.vector(range(self.plan.width), "i32") + at if axis == lane else at)
        old = [cell.get() for cell in cells]
        mask = point[lane].mask if lane in self.nest.reduced else None
        for cell, before, after in zip(cells, old, _combined(statement.how, old, new), strict=True):
            cell.set(after if mask is None else where(mask, after, before))

    def adds_at_fixed_place(self, statement: Statement) -> bool:
        """Return whether it adds up the lanes, into one entry of a vector."""
        node, mapping = statement.target
        is_fixed = statement.adds and len(mapping) == 1 and not mapping[0].terms
        is_across_lanes = self.plan.lane == ROW and self.plan.width >= self.memory.lanes
        return is_fixed and is_across_lanes and node.over_rows and node.size > 1

    def finish_together(self, vector: Node, parts: dict[int, Value]) -> None:
        """Add the sum of each part's lanes to its entry of a vector, a register at a time."""
        buffer, width = self.memory.source(vector), self.memory.width(vector.size)
        zero = self.code.typed(0, self.elements["float"]).widened(self.plan.width)
        for first in sorted({at - at % width for at in parts}):
            sums = lane_sums([parts.get(at, zero) for at in range(first, first + width)])
            place = buffer.address(first)
            before = self.code.load(place, buffer.element, width)
            self.code.store(place, sums.to(buffer.element) + before)

    def finish(self, statement: Statement, point: Point, result: list[Value]) -> None:
        while self.plan.lane in self.nest.reduced and result[0].width > 1:
            half = result[0].width // 2
            low, high = ([x.lanes(range(at, at + half)) for x in result] for at in (0, half))
            result = _combined(statement.how, low, high, break_ties=True)
        indices: dict[Entry, Value] = {}
        for item in self.plan.body:
            if statement.target.indices and set(self.axes[item]) <= point.keys():
                indices[item] = self.evaluate(item, point, indices).to(
                    self.elements[item.node.type]
                )
        self.store(statement, result[-1], point, indices)


def _points(block: Block) -> list[Point]:
    return [dict(zip(block, places, strict=True)) for places in itertools.product(*block.values())]


def _merged(how: str, copies: Sequence[list[Cell]]) -> list[Value]:
    """Combine the accumulators that unrolling has made of one."""
    result, *others = ([cell.get() for cell in cells] for cells in copies)
    for other in others:
        result = _combined(how, result, other)
    return result


def _combined(
    how: str, old: list[Value], new: list[Value], break_ties: bool = False
) -> list[Value]:
    if how == "sum":
        return [old[0] + new[0]]
    # As in NumPy, a NaN wins, and so does the first of equals.
    wins = ~(new[0] >= old[0] if how.endswith("min") else new[0] <= old[0]) & ~old[0].is_nan()
    if break_ties and len(old) > 1:
        tied = new[0].equals(old[0]) | (new[0].is_nan() & old[0].is_nan())
        wins |= tied & (new[1] < old[1])
    return [where(wins, a, b) for a, b in zip(new, old, strict=True)]
