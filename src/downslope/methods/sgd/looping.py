"""Runs a step graph over the rows, in stretches short enough for Ctrl-C and progress."""

import time
from collections.abc import Iterator, Mapping

import numpy as np

from downslope.graph.programs import CUT, Cursor
from downslope.methods.sgd.sampling import Orders
from downslope.methods.sgd.step import StepGraph
from downslope.problem.objective import Objective
from downslope.problem.work import work_per_row

FOREVER = 1 << 62  # Steps or rows: beyond any run, and safe to add to in 64 bits.
_PAUSE_SECONDS = 0.05
_FIRST_WORK = 1 << 22  # Operations before the first pause, when the speed is not yet known.
_NO_LOG = np.empty((1, 0))


class Looping:
    """A compiled loop and its place in the rows. A stretch is the rows between two pauses."""

    def __init__(
        self, graph: StepGraph, training: Objective, batch_size: int, sampling: str, seed: int
    ) -> None:
        self.graph, self.training = graph, training
        rows, engine = training.rows.count, training.engine
        batch = min(batch_size, rows)
        self.cursor = Cursor(rows, batch)
        self.steps_per_epoch = -(-rows // batch)
        ordered = sampling == "replace" or (sampling != "sequential" and batch < rows)
        compiles = engine.compiles(graph.new_values)
        self.orders = Orders(sampling, rows, seed, compiles, batch) if ordered else None
        self.kernel = engine.loop_kernel(graph.loop, training.rows, ordered, batch)
        self.first_stretch = 1.0
        if compiles:
            update_work = 0 if graph.sparse else graph.layout.size / batch
            row_work = work_per_row(graph.new_values, training.rows)
            self.first_stretch = _FIRST_WORK / (row_work + update_work)
        self.stretch = self.first_stretch

    @property
    def theta(self) -> np.ndarray:
        return self.graph.theta(self.kernel.values)

    def load(self, values: Mapping[str, np.ndarray | float]) -> None:
        """Set those of the loop's variables that `values` names."""
        for name, array in self.kernel.values.items():
            if name in values:
                array[...] = values[name]

    def position_after(self, steps: int) -> int:
        cursor = self.cursor
        epoch, within = divmod(cursor.position, cursor.rows)
        epochs, batches = divmod(within // cursor.batch_size + steps, self.steps_per_epoch)
        return min((epoch + epochs) * cursor.rows + batches * cursor.batch_size, FOREVER)

    def batch_start(self, position: int) -> int:
        return position - position % self.cursor.rows % self.cursor.batch_size

    def pauses(self, end: int, each_epoch: bool = False) -> Iterator[None]:
        """Run to the position `end`, and yield now and then between two steps."""
        cursor = self.cursor
        while cursor.position < end:
            before, began = cursor.position, time.perf_counter()
            epoch_end = (before // cursor.rows + 1) * cursor.rows
            self._run_stretch(min(end, epoch_end) if each_epoch else end)
            self.training.visits[0] += cursor.position - before
            speed = (cursor.position - before) / max(time.perf_counter() - began, 1e-6)
            self.stretch = max(min(speed * _PAUSE_SECONDS, 16 * self.stretch), 1)
            if cursor.position == self.batch_start(cursor.position):
                yield

    def _run_stretch(self, limit: int) -> None:
        order, first = self.orders.around(self.cursor.position) if self.orders else (None, 0)
        if order is not None:
            limit = min(limit, first + len(order))
        self._run_to(self._next_pause(limit), order, first)

    def _next_pause(self, limit: int) -> int:
        position, stretch = self.cursor.position, int(self.stretch)
        between_steps = self.batch_start(min(position + stretch, limit))
        if between_steps > position:
            return between_steps
        return min(position + max(stretch // CUT, 1) * CUT, self.position_after(1))

    def _run_to(self, end: int, order: np.ndarray | None, first: int) -> None:
        """Call the loop once. It may stop short of `end`."""
        self.kernel(self.cursor, end, order, first, _NO_LOG)
