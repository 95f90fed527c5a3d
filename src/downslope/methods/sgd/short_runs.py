"""Very short runs that differ only in their learning rate, as a study has by the hundred.

Such a run takes microseconds, and setting up a whole fit around it ten times as long. So these
share one set-up, keep no history, and leave anything but a plain success to a whole fit.
"""

import time
from typing import NamedTuple

import numpy as np

from downslope.graph.programs import Cursor
from downslope.methods.sgd.descent import DescentLoop
from downslope.methods.sgd.looping import FOREVER
from downslope.methods.sgd.rules import Descent
from downslope.methods.sgd.step import RATE, StepGraph
from downslope.methods.sgd.stops import Box
from downslope.methods.solution import Run
from downslope.problem.objective import Objective

DOUBTFUL = "doubtful"  # The run did not go downhill, so a whole fit must judge it.
_MAX_ROWS = 20_000  # On more, the final pass over the rows outweighs the set-up.
_MAX_STRETCHES = 8  # Of those before a loop's first pause: a few milliseconds in all.


class RunOutcome(NamedTuple):
    steps: int
    passes: float
    seconds: float
    loss: float
    status: str


def is_short_run(method: Descent, objective: Objective) -> bool:
    """Return whether `ShortRuns` can take it. Stop rules but a box need Python each epoch."""
    is_plain = all(isinstance(rule, Box) for rule in method.stop) and method.steps != 0
    is_small = objective.count <= _MAX_ROWS and objective.parameters.size > 0
    return is_plain and is_small and method.epochs != 0 and not callable(method.learning_rate)


class ShortRuns:
    def __init__(self, method: Descent, objective: Objective, seed: int, graph: StepGraph) -> None:
        self.objective, visits = objective, objective.visits[0]
        self.descent = descent = DescentLoop(method, objective, Run(seed), graph)
        self.searched = objective.visits[0] - visits  # Rows read to find starting values.
        self.first_values = [(array, array.copy()) for array in descent.kernel.values.values()]
        reach = descent.batch_start(int(_MAX_STRETCHES * descent.stretch))
        self.limit = min(descent.end, reach)
        if not method.stop and reach < descent.end:
            self.limit = 0
        # The first batch's loss is the same at any rate.
        self.log = np.full_like(descent.log.rows[:1], np.nan)
        self._advance(min(self.limit, descent.position_after(1)), record_every=1)
        self.first_loss = self.log[0, 0]

    def _advance(self, limit: int, record_every: int = FOREVER) -> Cursor:
        descent = self.descent
        cursor = Cursor(descent.cursor.rows, descent.cursor.batch_size, record_every=record_every)
        while cursor.position < limit and not cursor.stopped:
            order, first = descent.orders.around(cursor.position) if descent.orders else (None, 0)
            end = limit if order is None else min(limit, first + len(order))
            descent.kernel(cursor, end, order, first, self.log)
        return cursor

    def run(self, rate: float) -> RunOutcome | None:
        """Return what a whole fit would report, or None if the run is a long one."""
        objective, descent = self.objective, self.descent
        began = time.perf_counter() - objective.engine.compiling[0]
        for array, first in self.first_values:
            array[...] = first
        descent.load({RATE.detail: rate})
        cursor = self._advance(self.limit)
        if not cursor.stopped and cursor.position < descent.end:
            return None
        theta = descent.theta
        loss = objective.value(theta)
        status = "stopped" if cursor.stopped else "budget"
        if not -np.inf < loss <= self.first_loss or not np.isfinite(theta).all():
            status = DOUBTFUL
        passes = (self.searched + cursor.position + objective.count) / objective.count
        seconds = time.perf_counter() - objective.engine.compiling[0] - began
        return RunOutcome(cursor.step, passes, seconds, loss, status)
