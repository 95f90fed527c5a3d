"""Picks, for each nest, the axis that fills vector lanes and the block that stays in registers."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from downslope.graph import build
from downslope.graph.nodes import ENTRIES, Node, Type
from downslope.native import lowering
from downslope.native.jit import vector_registers
from downslope.native.memory import Buffer, Memory
from downslope.native.schedule import ROW, Entry, Nest, Stage, Statement

# Costs, in vector instructions.
_SCATTERED_ENTRY = 2.0  # Reading or writing one entry that is not next to the previous one.
_INDEXED_ENTRY = 5.0  # The same, at a place that must first be taken out of a vector.
_SUM_ACROSS_LANES = 8.0
_TYPICAL_EXTENT = 64  # Of rows in a tile, and of entries in a sparse row.
_LARGEST_UNROLLED_BODY = 12
_LARGEST_DOUBLED_BODY = 120  # In a longer one, masks are a small part and compiling is not.
_CHAINS, _MAX_LANES = 4, 32  # More chains gain nothing, and more lanes exceed a usual batch.
_MIN_CHAINS = 2  # Of each function, where several share a nest.
_FIRST_CACHE, _SECOND_CACHE = 40_000, 600_000  # Bytes of them that a tile can count on.


class Repacked(NamedTuple):
    """A copy of an operand, laid out for the nest that reads it many times."""

    of: Entry
    inner: int
    shape: tuple[int, ...]
    per_row: bool
    type: Type


@dataclass
class KernelPlan:
    nest: Nest
    body: list[Entry]
    lane: int | None = None
    width: int = 1
    unroll: dict[int, int] = field(default_factory=dict)
    reads: dict[Entry, Entry] = field(default_factory=dict)  # Where to read each stored entry.

    @property
    def is_light(self) -> bool:
        """Whether the body is short enough to write out several times."""
        return _work(self) <= _LARGEST_UNROLLED_BODY

    @property
    def has_unmasked_loop(self) -> bool:
        """Whether a second copy of the body repays itself. A mask costs a blend for each sum."""
        return self.is_light or (bool(self.nest.reduced) and _work(self) <= _LARGEST_DOUBLED_BODY)


def is_literal(node: Node) -> bool:
    return node.kind == "constant" and node.size == 1


def _work(plan: KernelPlan) -> int:
    return sum(lowering.cost(x.node.detail) for x in plan.body if x in plan.nest.computes)


def lane_stride(item: Entry, buffer: Buffer, lane: int | None, is_shuffled: bool) -> int | None:
    """Return how far apart neighbouring lanes are in memory; None if that is not a constant."""
    if any(lane in index.axes() for index in item.indices):
        return None
    steps = [
        (stride, by)
        for (_, terms), stride in zip(item.mapping, buffer.strides, strict=True)
        for key, by in terms
        if key == lane
    ]
    if lane == ROW and item.node.per_row:
        if buffer.is_data and is_shuffled:
            return None
        steps.append((buffer.row_stride, 1))
    if not all(isinstance(stride, int) for stride, _ in steps):
        return None
    return sum(stride * by for stride, by in steps if isinstance(stride, int))


class Planner:
    def __init__(self, memory: Memory, is_shuffled: bool, one_row: bool) -> None:
        self.memory, self.is_shuffled, self.one_row = memory, is_shuffled, one_row
        self.plans: list[KernelPlan] = []

    def plan_all(self, nests: list[Nest]) -> list[KernelPlan]:
        plans = [KernelPlan(nest, nest.body()) for nest in nests]
        for plan in plans:
            stored = [
                x for x in plan.body if x not in plan.nest.computes and not is_literal(x.node)
            ]
            plan.reads = {item: item for item in stored}
        # Once only, since buffers are made to its size.
        self.memory.tile = self.memory.tile or (1 if self.one_row else self.tile_rows(plans))
        self.plans = []
        for plan in plans:
            self.plan(plan)
        return sorted(self.plans, key=lambda plan: plan.nest.stage)

    def tile_rows(self, plans: list[KernelPlan]) -> int:
        """Return as many rows as stay in the first-level cache, or else in the second."""
        arrays = {item.node for plan in plans for item in plan.reads if item.node.per_row}
        row_bytes = max(sum(abs(node.size) for node in arrays), 1) * self.memory.dtype.itemsize
        rows = max(
            min(_FIRST_CACHE // row_bytes, 256),
            min(_SECOND_CACHE // row_bytes, 64),
            2 * self.memory.lanes,
        )
        return 1 << rows.bit_length() - 1

    def plan(self, plan: KernelPlan) -> None:
        nest = plan.nest
        plan.lane = min([*reversed(nest.extents), None], key=lambda lane: self.cost(plan, lane))
        if plan.lane is not None:
            plan.width = self.memory.width(nest.extents[plan.lane])
        for item in plan.reads:
            if self.is_scattered(item, plan.lane) and self.is_reused(item, nest):
                plan.reads[item] = self.repack(item, plan)
        for statement in nest.statements:
            self.allocate(statement.target, plan.lane)
        if nest.is_long and plan.lane is not None:
            plan.width = self.interleaved(plan, nest.extents[plan.lane])
        plan.unroll = self.block(plan)
        self.plans.append(plan)

    def interleaved(self, plan: KernelPlan, extent: int) -> int:
        """Return a width of several registers, so that chains of dependencies overlap."""
        longs = (x.node for x in plan.nest.computes if lowering.is_long(x.node.detail))
        registers = max(_CHAINS // len({node.inputs for node in longs}), _MIN_CHAINS)
        widest = min(registers * plan.width, _MAX_LANES)
        return max(plan.width, math.gcd(extent or self.memory.tile, widest))

    def allocate(self, target: Entry, lane: int | None) -> None:
        node = target.node
        if node not in self.memory.buffers:
            places = [axis for axis, x in enumerate(target.mapping) if (lane, 1) in x.terms]
            inner = ROW if lane == ROW else next(iter(places), None)
            dtype = self.memory.dtype if isinstance(node, Repacked) else self.memory.dtype_of(node)
            self.memory.allocate(node, node.shape, dtype, node.per_row and not self.one_row, inner)

    def points(self, nest: Nest, axes: set[int] | None = None) -> int:
        chosen = (n for axis, n in nest.extents.items() if axes is None or axis in axes)
        return math.prod(n if n > 0 else _TYPICAL_EXTENT for n in chosen)

    def is_scattered(self, item: Entry, lane: int | None) -> bool:
        if item.node not in self.memory.buffers and getattr(item.node, "kind", "") not in (
            "input",
            "constant",
        ):
            return False  # Not laid out yet, so it will be laid out to suit.
        return lane_stride(item, self.memory.source(item.node), lane, self.is_shuffled) not in (
            0,
            1,
        )

    def is_reused(self, item: Entry, nest: Nest) -> bool:
        regular = not item.indices and ENTRIES not in item.node.shape and item.node.type == "float"
        return (
            regular
            and nest.stage != Stage.TOUCH
            and 2 * self.points(nest, item.axes()) < self.points(nest)
        )

    def cost(self, plan: KernelPlan, lane: int | None) -> float:
        nest = plan.nest
        targets = [statement.target for statement in nest.statements]
        points = self.points(nest)
        instructions = _work(plan) + len(plan.reads) + len(targets)
        if lane is None:
            return points * instructions
        clashes = nest.irregular and any(self.writes_twice(target, lane) for target in targets)
        if clashes or (lane == ROW and ENTRIES in nest.extents.values()):
            return math.inf
        extent = self.points(nest, {lane})
        cost = points / extent * math.ceil(extent / self.memory.width(extent)) * instructions
        for item in plan.reads:
            if self.is_scattered(item, lane):
                once = self.is_reused(item, nest)
                each = _INDEXED_ENTRY if item.indices else _SCATTERED_ENTRY
                cost += each * self.points(nest, item.axes() if once else None)
        for target in targets:
            each = _SCATTERED_ENTRY * self.is_scattered(target, lane)
            cost += self.points(nest, target.axes()) * (
                each if lane in target.axes() else _SUM_ACROSS_LANES
            )
        return cost

    @staticmethod
    def writes_twice(target: Entry, lane: int) -> bool:
        """Return whether two lanes could write to one place."""
        return any(lane in index.axes() for index in target.indices)

    def repack(self, item: Entry, plan: KernelPlan) -> Entry:
        nest, axes = plan.nest, item.axes()
        own = sorted(axes - {ROW})
        shape = tuple(nest.extents[axis] for axis in own)
        assert plan.lane is not None
        packed = Repacked(item, plan.lane, shape, item.node.per_row, "float")
        copy = Entry(packed, tuple(map(build.along, own)))
        hoisted = nest.stage == Stage.ROWS and not item.node.per_row
        if packed not in self.memory.buffers:
            self.allocate(copy, plan.lane)
        elif hoisted:
            return copy
        copying = replace(
            nest,
            stage=Stage.BEFORE if hoisted else nest.stage,
            extents={axis: n for axis, n in nest.extents.items() if axis in axes},
            statements=[Statement(copy, item)],
            reduced=frozenset(),
            computes=set(),
            upper=False,
            irregular=False,
            optional=nest.optional and not hoisted,
        )
        self.plan(KernelPlan(copying, [item], reads={item: item}))
        return copy

    def block(self, plan: KernelPlan) -> dict[int, int]:
        """Unroll so that one read serves many accumulators, and that their additions overlap."""
        nest = plan.nest
        unroll = dict.fromkeys(nest.extents, 1)
        if (
            not nest.reduced
            or not plan.is_light
            or nest.irregular
            or ENTRIES in nest.extents.values()
        ):
            return unroll

        def most(axis: int) -> int:
            if axis == ROW:
                return 2 if axis == plan.lane and len(nest.extents) > 2 else 4
            return min(8, math.ceil(nest.extents[axis] / (plan.width if axis == plan.lane else 1)))

        def reads_per_point(factors: dict[int, int]) -> float:
            return sum(
                1 / math.prod(n for axis, n in factors.items() if axis not in x) for x in read_axes
            )

        read_axes = [item.axes() for item in plan.reads]
        per_point = sum(2 if each.how.startswith("arg") else 1 for each in nest.statements)
        budget = vector_registers()[1] // 2 // per_point
        kept = [axis for axis in reversed(nest.extents) if axis not in nest.reduced]
        while True:
            grown = [unroll | {axis: min(2 * unroll[axis], most(axis))} for axis in kept]
            options = [x for x in grown if x != unroll and math.prod(x.values()) <= budget]
            if not options:
                break
            unroll = min(options, key=reads_per_point)
        inner = max(nest.reduced)
        long = inner == ROW or nest.extents[inner] >= 8 * (plan.width if inner == plan.lane else 1)
        if long and all(each.how in ("sum", "set") for each in nest.statements):
            unroll[inner] = max(1, min(most(inner), 4 // (per_point * math.prod(unroll.values()))))
        return unroll
