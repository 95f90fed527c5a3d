"""Bursts of schedule-free steps from a given point, and the search for their rate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from downslope.methods.schedule_free.rule import ScheduleFree
from downslope.methods.sgd.looping import Looping
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.step import RATE
from downslope.problem.objective import Objective
from downslope.problem.work import work_per_row

_BATCH, _LEAST_BATCH = 128, 16  # Rows that make an update of every parameter a small cost.
_USUAL_STEPS, _LEAST_STEPS = 32, 8  # In an epoch. On few rows, smaller batches generalise better.
_FIRST_RATE, RATE_FACTOR = 0.1, 3.0  # In units; the best rate is nearly always within a factor.
_CLEAR_GAIN = 0.1  # A higher rate must gain so much more.
_TRIAL_STEPS, _TRIAL_ROWS, _MOST_TRIALS = 50, 4096, 8


class Launch(NamedTuple):
    theta: np.ndarray
    units: np.ndarray
    rate: float = _FIRST_RATE
    loss: float = np.inf  # After a trial.


def batch_size_for(objective: Objective) -> int:
    """Where a row touches few parameters, a batch is large enough to touch about as many as it
    updates. So a step costs what it touches, and a penalty still reaches every entry.
    """
    rows = objective.rows
    if objective.model.mixes_rows:
        return rows.count
    repaying = objective.parameters.size / work_per_row([objective.graph.unweighted], rows)
    usual = np.clip(rows.count / _USUAL_STEPS, _LEAST_BATCH, _BATCH)
    return int(max(usual, min(repaying, rows.count / _LEAST_STEPS)))


class Bursts(Looping):
    """One compiled loop serves every trial and stage."""

    def __init__(self, training: Objective, batch_size: int | None, seed: int) -> None:
        graph = step_graph(ScheduleFree(1.0), training, records=False)
        super().__init__(graph, training, batch_size or batch_size_for(training), "shuffle", seed)
        self.load(graph.settings(graph.rule, 0))
        trial_rows = max(_TRIAL_ROWS, _LEAST_STEPS * self.cursor.batch_size)
        self.trial_loss = training.part(trial_rows, np.random.default_rng(seed)).value
        self.steps = 0

    def launch(self, launch: Launch) -> None:
        values = self.graph.first_values(launch.theta)
        for block in self.graph.blocks:
            values[block.state[-1].detail] = block.of(launch.units)
        self.load(values | {RATE.detail: launch.rate})
        self.cursor.step = 0

    def take(self, steps: int, on_pause: Callable[[], None] | None = None) -> np.ndarray:
        for _ in self.pauses(self.position_after(steps)):
            if on_pause:
                on_pause()
        self.steps += steps
        layout = self.graph.layout
        return np.clip(self.theta, layout.low, layout.high) if layout.is_bounded else self.theta

    def tuned(self, launch: Launch) -> Launch:
        """With the rate that beats its neighbours in a short trial, each on the same rows."""
        position, tried = self.cursor.position, dict[int, Launch]()
        best, before = 0, self.trial_loss(launch.theta)
        while len(tried) < _MOST_TRIALS:
            power = next((x for x in (best, best - 1, best + 1) if x not in tried), None)
            if power is None:
                break
            trial = launch._replace(rate=launch.rate * RATE_FACTOR**power)
            self.launch(trial)
            loss = self.trial_loss(self.take(_TRIAL_STEPS))
            tried[power] = trial._replace(loss=loss if np.isfinite(loss) else np.inf)
            # A short trial favours high rates, which later saturate units or leave them dead.
            margin = _CLEAR_GAIN * max(before - tried[best].loss, 0) if power > best else 0
            if tried[power].loss + margin < tried[best].loss or tried[best].loss == np.inf:
                best = power
            self.cursor.position = position
        return tried[best]
