"""Watches a whole fit, across its attempts and solvers."""

import math
import sys
from collections.abc import Callable, Iterable

import numpy as np

from downslope.methods.history import EPOCH, GRADIENT_NORM, LOSS, STEP, THETA, HistoryRecorder
from downslope.methods.solution import FlatHistory, Progress, Run, Solution
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective

_PLATEAU_GAIN = 1e-3  # Relative to the loss, over `patience` steps.

type LazyTheta = np.ndarray | Callable[[], np.ndarray]
"""A point, or a function that computes it only if it is needed."""


class Monitor:
    """Counts a fit's steps against one budget, records them, and reports them to the user.

    A solver reads `steps_left` before it takes a step, so that it can still test its last point
    for convergence. It hands over each step that it takes, and stops at any ending but `RUNNING`.

    Attributes:
        method_name: What the report says ran. A solver that takes over sets it.
        max_steps: The budget, or None for no limit.
        patience: If not zero, so many steps on all rows with little gain are a plateau.
        ending: That of the last solver to finish.
        is_watched: Whether a callback wants to see every step as it is taken.
        is_reported: Whether there is a callback or a display of progress.
    """

    def __init__(
        self,
        objective: Objective,
        run: Run,
        method_name: str,
        max_steps: int | None = None,
        patience: int = 0,
    ) -> None:
        self.objective, self.run, self.method_name = objective, run, method_name
        self.max_steps, self.patience = max_steps, patience
        self.steps, self.ending = 0, Ending.RUNNING
        self.validation: list[tuple[int, float, float]] = []  # As in `FlatHistory`.
        self.is_watched = run.on_epoch is not None
        self.is_reported = self.is_watched or run.on_progress is not None
        self._recorder = HistoryRecorder(objective.parameters.size)
        self._epoch, self._gradient_norm = 0.0, math.nan  # Of the latest step.
        self._recent_losses: list[float] = []

    @property
    def steps_left(self) -> int:
        return sys.maxsize if self.max_steps is None else max(self.max_steps - self.steps, 0)

    def start(
        self, theta: np.ndarray, loss: float, gradient: np.ndarray | float = math.nan
    ) -> None:
        """Begin an attempt. Only the first attempt's start enters the history."""
        self._recent_losses.clear()
        if self._recorder.wants(self.steps):
            self._record(theta, loss, gradient)

    def step(
        self,
        theta: LazyTheta,
        loss: float,
        gradient: np.ndarray | float = math.nan,
        on_all_rows: bool = True,
    ) -> Ending:
        """Count, record and report one step. `gradient` may be given by its norm alone.

        The callback and the test for a plateau see only steps on all rows.
        """
        self.steps += 1
        self.record(theta, loss, gradient)
        return self._judge(theta, loss, [loss], on_all_rows)

    def extend(self, log: np.ndarray, on_all_rows: bool = True) -> Ending:
        """Count, record and report a block of steps, laid out as `history` describes.

        Its steps are numbered through the whole fit, and a first row numbered `self.steps` is an
        attempt's start. The callback sees only the last row. The array is kept.
        """
        if not len(log):
            return Ending.RUNNING
        before, self.steps = self.steps, int(log.item(-1, STEP))
        self._epoch, self._gradient_norm = log.item(-1, EPOCH), log.item(-1, GRADIENT_NORM)
        self._recorder.extend(log)
        if not (self.patience or self.is_reported):
            return Ending.RUNNING
        if log.item(0, STEP) == before:
            self._recent_losses.clear()
        if self.steps == before:
            return Ending.RUNNING
        theta = log[-1, THETA : THETA + self.objective.parameters.size]
        return self._judge(theta.copy, log.item(-1, LOSS), log[:, LOSS], on_all_rows)

    def record(
        self,
        theta: LazyTheta,
        loss: float,
        gradient: np.ndarray | float = math.nan,
        epoch: float | None = None,
    ) -> None:
        """Record the point after `self.steps` steps. By default, an epoch is a pass's work."""
        objective = self.objective
        self._epoch = objective.visits[0] / objective.count if epoch is None else epoch
        self._record(theta, loss, gradient)

    def report(
        self,
        loss: float,
        snapshot: Callable[[], Solution],
        history: Callable[[], FlatHistory],
        *,
        ends_epoch: bool,
        done: float | None = None,
    ) -> Ending:
        """Show progress and, at an epoch's end, ask the callback whether to go on."""
        run, progress = self.run, Progress(done, loss, snapshot, history)
        if run.on_progress:
            run.on_progress(progress)
        if ends_epoch and run.on_epoch and run.on_epoch(progress):
            return Ending.CALLBACK
        return Ending.RUNNING

    def history(self, theta: np.ndarray, loss: float) -> FlatHistory:
        """Return the steps so far, with this point as the last."""
        log = self._recorder.ending_at(self.steps, self._epoch, loss, theta, self._gradient_norm)
        return self.with_validation(log)

    def with_validation(self, history: FlatHistory) -> FlatHistory:
        """Add the losses on held-out rows to a history, if any were measured."""
        if self.validation:
            history.validation = np.array(self.validation)
        return history

    def snapshot(self, theta: np.ndarray) -> Solution:
        """Return the fit so far, at the cost of a pass for its loss on all rows."""
        loss, running = self.objective.value(theta), Ending.RUNNING
        history = self.history(theta, loss)
        return Solution(
            theta, loss, running.status, running.message(), self.method_name, self.steps, history
        )

    def _record(self, theta: LazyTheta, loss: float, gradient: np.ndarray | float) -> None:
        if isinstance(gradient, np.ndarray):
            self._gradient_norm, vector = math.hypot(*gradient.tolist()), gradient
        else:
            self._gradient_norm, vector = gradient, None
        if self._recorder.wants(self.steps):
            point = _computed(theta)
            self._recorder.add(self.steps, self._epoch, loss, point, self._gradient_norm, vector)

    def _judge(
        self, theta: LazyTheta, loss: float, losses: Iterable[float], on_all_rows: bool
    ) -> Ending:
        if self.is_reported and self.report(
            loss,
            lambda: self.snapshot(_computed(theta)),
            lambda: self.history(_computed(theta), loss),
            ends_epoch=on_all_rows,
        ):
            return Ending.CALLBACK
        if self.patience and on_all_rows:
            recent = self._recent_losses = [*self._recent_losses, *losses][-1 - self.patience :]
            if len(recent) > self.patience and recent[0] - loss < _PLATEAU_GAIN * abs(loss):
                return Ending.PLATEAU
        return Ending.RUNNING


def _computed(theta: LazyTheta) -> np.ndarray:
    return theta() if callable(theta) else theta
