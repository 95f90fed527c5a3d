"""Writes one planned nest: its loops, its arithmetic and its reductions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from downslope.graph.nodes import ENTRIES, Node
from downslope.native import lowering
from downslope.native.accumulators import (
    across_copies,
    across_lanes,
    combined,
    lane_sums,
    new_accumulator,
)
from downslope.native.addressing import Addressing, Place, Point
from downslope.native.ir import Cell, Value, where
from downslope.native.memory import Memory
from downslope.native.plan import KernelPlan, is_literal
from downslope.native.rewrites.products import is_guard
from downslope.native.schedule import ROW, Entry, Statement
from downslope.native.tiles import Tile

_MAX_WRITTEN_OUT = 4  # Shorter loops are written out in full.

Block = dict[int, list[Place]]  # The places along each axis that one copy of a body covers.


class NestWriter:
    def __init__(self, plan: KernelPlan, memory: Memory, tile: Tile, real: str) -> None:
        self.plan, self.nest, self.memory, self.tile = plan, plan.nest, memory, tile
        self.code = memory.code
        self.elements = {"float": real, "index": "i64", "bool": "i1"}
        self.reducing = [
            x for x in self.nest.statements if self.nest.extents.keys() - x.target.axes()
        ]
        self.addressing = Addressing(plan, memory, tile)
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
        """Return False for a block that lies wholly below the diagonal of a symmetric matrix."""
        if not self.nest.upper or not block.keys() >= {0, 1}:
            return True
        return block[0][0].at < block[1][-1].at + (self.plan.width if self.plan.lane == 1 else 1)

    def write_block(self, outer: Block) -> None:
        points, reduced = _points(outer), sorted(self.nest.reduced)
        copies = range(math.prod(self.plan.unroll[axis] for axis in reduced))
        # By point, then by copy along the reduced axes, then by statement.
        sums = [[self.accumulators() for _ in copies] for _ in points]
        for inner in self.blocks(reduced, outer):
            known: dict[tuple, Value] = {}
            for copy, extra in enumerate(_points(inner)):
                for point, own in zip(points, sums, strict=True):
                    self.iteration(point | extra, own[copy], known)
        for point, own in zip(points, sums, strict=True):
            self.finish_all(point, own)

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
        """Write one axis as a loop over whole blocks, and then what is left."""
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
        return self.addressing.enter_sparse_row(around[ROW][0].at if ROW in around else 0)

    # One iteration

    def iteration(self, point: Point, sums: list[list[Cell]], known: dict[tuple, Value]) -> None:
        self.addressing.prefetch_picks(point)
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
                self.addressing.store(statement, values[statement.value], point, values)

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
        return self.addressing.load(self.plan.reads[item], point, values, self.elements[node.type])

    # Reductions

    def accumulators(self) -> list[list[Cell]]:
        real, width = self.elements["float"], self.plan.width
        return [new_accumulator(self.code, each.how, real, width) for each in self.reducing]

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
        for cell, before, after in zip(cells, old, combined(statement.how, old, new), strict=True):
            cell.set(after if mask is None else where(mask, after, before))

    def finish_all(self, point: Point, copies: list[list[list[Cell]]]) -> None:
        """Store the results of a point's reductions."""
        vectors: dict[Node, dict[int, Value]] = defaultdict(dict)
        for statement, *cells in zip(self.reducing, *copies, strict=True):
            result = across_copies(statement.how, cells)
            if self.adds_at_fixed_place(statement):
                vector, ((at, _),) = statement.target
                parts = vectors[vector]
                parts[at] = parts[at] + result[0] if at in parts else result[0]
            else:
                self.finish(statement, point, result)
        for vector, parts in vectors.items():
            self.finish_together(vector, parts)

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
        if self.plan.lane in self.nest.reduced:
            result = across_lanes(statement.how, result)
        indices: dict[Entry, Value] = {}
        for item in self.plan.body:
            if statement.target.indices and set(self.axes[item]) <= point.keys():
                indices[item] = self.evaluate(item, point, indices).to(
                    self.elements[item.node.type]
                )
        self.addressing.store(statement, result[-1], point, indices)


def _points(block: Block) -> list[Point]:
    return [dict(zip(block, places, strict=True)) for places in itertools.product(*block.values())]
