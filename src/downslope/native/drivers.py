"""Writes the whole function for a fold or a loop: the nests, inside loops over tiles and steps."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from downslope.graph.nodes import ROW_COUNT, STEP, Node, Shape, make
from downslope.graph.programs import Fold, Loop
from downslope.native.ir import Cell, Code, Value, where
from downslope.native.memory import Buffer, ColumnLayout, Memory, element_of
from downslope.native.nests import NestWriter
from downslope.native.plan import KernelPlan, Planner
from downslope.native.prefetch import RowPrefetcher
from downslope.native.rewrites.increments import as_increments
from downslope.native.rewrites.powers import with_shared_logarithms
from downslope.native.rewrites.reciprocals import with_reciprocals
from downslope.native.rewrites.sums import for_one_row, with_packed_sums
from downslope.native.schedule import Schedule, Stage, overwritten_too_soon
from downslope.native.tiles import Tile, listed_row

Slot = IntEnum(
    "Slot",
    "POSITION STEP RECORDED STOPPED END ROWS BATCH_SIZE RECORD_EVERY ORDER FIRST LOG LOG_ROWS",
    start=0,
)
"""The fixed arguments. A fold uses ORDER; and LOG points to its spans, which END counts."""

_ONE_ROW = Tile()


class Output(NamedTuple):
    name: str
    shape: Shape
    per_row: bool


class _Driver:
    def __init__(
        self, dtype: type, layouts: dict[str, ColumnLayout], is_shuffled: bool, one_row: bool
    ) -> None:
        self.code = Code()
        self.memory = Memory(self.code, dtype, layouts, len(Slot))
        self.planner = Planner(self.memory, is_shuffled, one_row)
        self.real = element_of(dtype)
        self.recording: Value | None = None
        self.order = self.code.arena  # Where position 0 of the order would be, if there is one.

    def argument(self, slot: int, element: str = "i64") -> Value:
        return self.code.load(self.memory.slot(slot), element)

    def run(
        self, plans: Iterable[KernelPlan], stage: Stage, tile: Tile = _ONE_ROW, real: str = ""
    ) -> None:
        chosen = (plan for plan in plans if plan.nest.stage == stage)
        for optional, group in itertools.groupby(chosen, lambda plan: plan.nest.optional):
            with self.code.when(self.recording, rare=True) if optional else nullcontext():  # type: ignore[arg-type]
                for plan in group:
                    NestWriter(plan, self.memory, tile, real or self.real).write()

    def give(self, variable: Node, value: Value) -> None:
        if variable in self.memory.buffers:
            self.code.store(self.memory.buffers[variable].pointer, value)

    def tile(self, at: Value, count: Value | int, epoch_start: Value | int) -> Tile:
        if not self.planner.is_shuffled:
            return Tile(count, at - epoch_start)
        if self.planner.one_row:
            return Tile(count, listed_row(self.code, self.order, at), is_shuffled=True)
        return Tile(count, order=self.code.offset(self.order, "i32", at), is_shuffled=True)

    def run_rows(
        self,
        plans: list[KernelPlan],
        at: Value,
        count: Value | int,
        epoch_start: Value | int,
        end: Value,
    ) -> None:
        if self.planner.is_shuffled:
            RowPrefetcher(self.memory, plans, self.order, end).ahead_of(at, count)
        self.run(plans, Stage.ROWS, self.tile(at, count, epoch_start))

    def tiles(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value | int]]:
        if self.planner.one_row:
            yield start, 1
            return
        with self.code.loop(start, stop, self.memory.tile) as at:
            yield at, self.code.intrinsic("smin", stop - at, self.memory.tile)


def output_name(position: int) -> str:
    return f"output {position}"


class FoldDriver(_Driver):
    def __init__(self, fold: Fold, layouts: dict[str, ColumnLayout]) -> None:
        super().__init__(fold.dtype, layouts, fold.ordered, one_row=False)
        schedule = Schedule()
        self.results = []
        outputs = with_reciprocals(fold.outputs)
        outputs = with_shared_logarithms(outputs) if self.real == "double" else outputs
        for position, node in enumerate(outputs):
            output = Output(output_name(position), node.shape, node.per_row)
            schedule.write(output, node, Stage.ROWS if node.per_row else Stage.AFTER)
            if node.per_row:
                self.memory.buffers[output] = self.memory.column(output.name, node.shape)
            else:
                self.memory.allocate(output, node.shape, np.dtype(np.float64))
                self.results.append(output)
        plans = self.planner.plan_all(schedule.finish())

        self.run(plans, Stage.BEFORE)
        self.run(plans, Stage.CLEAR)
        spans, self.order = self.argument(Slot.LOG, "ptr"), self.argument(Slot.ORDER, "ptr")
        with self.code.loop(0, self.argument(Slot.END)) as span:
            start, stop = (
                self.code.load(self.code.offset(spans, "i64", span * 2 + i), "i64") for i in (0, 1)
            )
            for first, count in self.tiles(start, stop):
                self.run_rows(plans, first, count, 0, stop)
        self.run(plans, Stage.AFTER, real="double")
        self.memory.keep(lambda key: isinstance(key, Output))


class LoopDriver(_Driver):
    def __init__(
        self, loop: Loop, layouts: dict[str, ColumnLayout], is_shuffled: bool, one_row: bool
    ) -> None:
        super().__init__(loop.dtype, layouts, is_shuffled, one_row)
        self.loop = _rewritten(loop, one_row)
        self.records = [Output(output_name(i), x.shape, False) for i, x in enumerate(loop.records)]
        for variable, _ in loop.updates:
            self.memory.source(variable)
        for record in self.records:
            packed = tuple(math.prod(record.shape[axis + 1 :]) for axis in range(len(record.shape)))
            self.memory.buffers[record] = Buffer(self.code.arena, "double", packed)
        nests = self.schedule(staged=False).finish()
        if any(overwritten_too_soon(nests)):
            nests = self.schedule(staged=True).finish()
        self.plans = self.planner.plan_all(nests)
        self.stop = Output("stop", (), False)
        stopping = Schedule(one_row)
        if loop.stop is not None:
            stopping.write(self.stop, loop.stop, Stage.AFTER)
            self.memory.allocate(self.stop, (), np.dtype(np.uint8))
        self.stop_plans = self.planner.plan_all(stopping.finish())
        self.write_steps()
        state = {variable for variable, _ in loop.updates}
        self.memory.keep(lambda key: key in state or (isinstance(key, Node) and key.over_rows))

    def schedule(self, staged: bool) -> Schedule:
        """Schedule a step. With `staged`, the new state is complete before any is stored."""
        schedule = Schedule(self.planner.one_row)
        updates = dict(self.loop.updates)
        tables = {variable for _, variables in self.loop.sparse for variable in variables}
        for scattered, variables in self.loop.sparse:
            touched = [(variable, updates.pop(variable)) for variable in variables]
            change = as_increments(scattered, touched, tables) if self.planner.one_row else None
            if change:
                schedule.add_into(variables[0], *change)
            else:
                schedule.touch(scattered, touched)
        for variable, value in updates.items():
            if staged:
                value = make("map", "float", (value,), value.shape, "float", value.per_row)
                schedule.kept_apart.add(value)
            schedule.write(variable, value, Stage.COMMIT)
        for record, value in zip(self.records, self.loop.records, strict=True):
            schedule.write(record, value, Stage.AFTER, optional=True)
        return schedule

    def write_steps(self) -> None:
        code = self.code
        carried = {slot: Cell(self.argument(slot)) for slot in list(Slot)[: Slot.END]}
        position, step, recorded, stopped = carried.values()
        end, rows, batch_size, every = (
            self.argument(slot) for slot in list(Slot)[Slot.END : Slot.ORDER]
        )
        log, log_rows = self.argument(Slot.LOG, "ptr"), self.argument(Slot.LOG_ROWS)
        self.order = code.offset(
            self.argument(Slot.ORDER, "ptr"), "i32", 0 - self.argument(Slot.FIRST)
        )
        epoch_start = Cell(position.get() - position.get() % rows)
        batch_start = Cell(position.get() - position.get() % rows % batch_size)
        until_record = Cell(every - step.get() % every)

        with code.forever() as done:
            here, start, origin = position.get(), batch_start.get(), epoch_start.get()
            code.jump(done, unless=(here < end) & (recorded.get() < log_rows))
            batch_end = code.intrinsic("smin", start + batch_size, origin + rows)
            self.recording = until_record.get().equals(1)
            self.give(ROW_COUNT, batch_end - start)
            self.give(STEP, step.get())
            self.point_records_at(log, recorded.get())

            self.run(self.plans, Stage.BEFORE)
            with code.when(here.equals(start)):  # Otherwise it resumes a batch that was cut.
                self.run(self.plans, Stage.CLEAR)
            reached = code.intrinsic("smin", batch_end, end)
            for at, count in self.tiles(here, reached):
                self.run_rows(self.plans, at, count, origin, end)
            position.set(reached)
            code.jump(done, unless=reached.equals(batch_end))
            only_row = self.tile(start, 1, origin)
            self.run(self.plans, Stage.AFTER, only_row)
            for at, count in self.tiles(start, batch_end) if self.loop.sparse else ():
                self.run(self.plans, Stage.TOUCH, self.tile(at, count, origin))
            self.run(self.plans, Stage.COMMIT, only_row)

            step.set(step.get() + 1)
            batch_start.set(batch_end)
            epoch_start.set(where(batch_end.equals(origin + rows), batch_end, origin))
            until_record.set(where(self.recording, every, until_record.get() - 1))
            if self.records:
                recorded.set(recorded.get() + self.recording.to("i64"))
            if self.loop.stop is not None:
                self.give(STEP, step.get())
                for stage in (Stage.BEFORE, Stage.AFTER):
                    self.run(self.stop_plans, stage)
                stopped.set(code.load(self.memory.buffers[self.stop].pointer, "i8").to("i64"))
                code.jump(done, unless=stopped.get().equals(0))
        for slot, cell in carried.items():
            code.store(self.memory.slot(slot), cell.get())

    def point_records_at(self, log: Value, row: Value) -> None:
        sizes = [math.prod(record.shape) for record in self.records]
        for record, offset in zip(
            self.records, itertools.accumulate(sizes, initial=0), strict=False
        ):
            self.memory.buffers[record].pointer = self.code.offset(
                log, "double", row * sum(sizes) + offset
            )


def _rewritten(loop: Loop, one_row: bool) -> Loop:
    state = [value for _, value in loop.updates]
    scattered = [node for node, _ in loop.sparse]
    roots = with_reciprocals([*state, *loop.records, *scattered])
    new = iter((for_one_row if one_row else with_packed_sums)(roots, len(state)))
    return replace(
        loop,
        updates=tuple((variable, next(new)) for variable, _ in loop.updates),
        records=tuple(next(new) for _ in loop.records),
        sparse=tuple((next(new), variables) for _, variables in loop.sparse),
    )
