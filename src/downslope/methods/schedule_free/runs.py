"""Runs of schedule-free steps from a given point, and the search for their rate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from downslope.methods.monitor import Monitor
from downslope.methods.schedule_free.rule import ScheduleFreeRule
from downslope.methods.sgd.looping import Looping
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.step import RATE
from downslope.problem.objective import Objective
from downslope.problem.work import work_per_row

_MIN_BATCH, _MAX_BATCH = 16, 128  # Rows that make an update of every parameter a small cost.
_USUAL_STEPS, _MIN_STEPS = 32, 8  # In an epoch. On few rows, smaller batches generalise better.
_FIRST_RATE, RATE_FACTOR = 0.1, 3.0  # In scales; the best rate is nearly always within a factor.
_CLEAR_GAIN = 0.1  # A higher rate must gain so much more.
_TRIAL_STEPS, _TRIAL_ROWS, _MAX_TRIALS = 50, 4096, 8


class RunSettings(NamedTuple):
    theta: np.ndarray
    scales: np.ndarray
    rate: float = _FIRST_RATE
    loss: float = np.inf  # After a trial.


def _batch_size(objective: Objective) -> int:
    """Return a batch size at which updating all parameters costs no more than the rows do.

    So where a row touches few parameters, a step costs about what it touches, and a penalty still
    reaches every entry.
    """
    rows = objective.rows
    if objective.model.mixes_rows:
        return rows.count
    repaying = objective.parameters.size / work_per_row([objective.graph.unweighted], rows)
    usual = np.clip(rows.count / _USUAL_STEPS, _MIN_BATCH, _MAX_BATCH)
    return int(max(usual, min(repaying, rows.count / _MIN_STEPS)))


class ScheduleFreeLoop(Looping):
    """One compiled loop for every trial and stage. It counts its steps on the monitor."""

    def __init__(self, training: Objective, monitor: Monitor, batch_size: int | None) -> None:
        self.monitor, seed = monitor, monitor.run.seed
        graph = step_graph(ScheduleFreeRule(1.0), training, records=False)
        super().__init__(graph, training, batch_size or _batch_size(training), "shuffle", seed)
        self.load(graph.settings(graph.rule, 0))
        trial_rows = max(_TRIAL_ROWS, _MIN_STEPS * self.cursor.batch_size)
        self.trial_loss = training.part(trial_rows, np.random.default_rng(seed)).value

    def restart(self, settings: RunSettings) -> None:
        values = self.graph.first_values(settings.theta)
        for block in self.graph.blocks:
            values[block.state[-1].detail] = block.of(settings.scales)
        self.load(values | {RATE.detail: settings.rate})
        self.cursor.step = 0

    def take(self, steps: int, on_pause: Callable[[], object] | None = None) -> np.ndarray:
        """Take so many steps, or as many as the budget allows, and return the averaged point."""
        steps = min(steps, self.monitor.steps_left)
        for _ in self.pauses(self.position_after(steps)):
            if on_pause:
                on_pause()
        self.monitor.steps += steps
        layout = self.graph.layout
        return np.clip(self.theta, layout.low, layout.high) if layout.is_bounded else self.theta

    def with_best_rate(self, settings: RunSettings) -> RunSettings:
        """Find the rate that beats its neighbours in short trials, each on the same rows.

        A trial's progress is thrown away, so trials take at most half of the steps that are left.
        """
        position, tried = self.cursor.position, dict[int, RunSettings]()
        best, before = 0, self.trial_loss(settings.theta)
        for _ in range(min(_MAX_TRIALS, self.monitor.steps_left // (2 * _TRIAL_STEPS))):
            power = next((x for x in (best, best - 1, best + 1) if x not in tried), None)
            if power is None:
                break
            trial = settings._replace(rate=settings.rate * RATE_FACTOR**power)
            self.restart(trial)
            loss = self.trial_loss(self.take(_TRIAL_STEPS))
            tried[power] = trial._replace(loss=loss if np.isfinite(loss) else np.inf)
            # A short trial favours high rates, which later saturate units or leave them dead.
            margin = _CLEAR_GAIN * max(before - tried[best].loss, 0) if power > best else 0
            if tried[power].loss + margin < tried[best].loss or tried[best].loss == np.inf:
                best = power
            self.cursor.position = position
        return tried.get(best, settings._replace(loss=before))
