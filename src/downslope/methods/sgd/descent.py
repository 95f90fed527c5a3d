"""One run of a hand-set method: its budget, its stop rules and its resume state."""

import math
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from downslope.methods.finish import finish
from downslope.methods.monitor import Monitor
from downslope.methods.sgd.divergence import has_diverged
from downslope.methods.sgd.looping import FOREVER, Looping
from downslope.methods.sgd.recording import LoopLog
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.step import Rule, StepGraph
from downslope.methods.sgd.stops import GradientNorm, Plateau, PlateauWatch
from downslope.methods.solution import FlatHistory, ResumeState, Run, Solution
from downslope.methods.starts.multistart import known_start
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective

_DEFAULT_EPOCHS = 10
_STEPS_TO_FIRST_TEST = 1024


class HandSetMethod(Rule, Protocol):
    """An update rule with the settings of a run, as `Descent` documents them."""

    batch_size: int
    sampling: str
    epochs: int | None
    steps: int | None
    record: str | int | None


class DescentLoop(Looping):
    """One run of a hand-set method, from its start or from `run.resume_state`.

    Variables that the resume state leaves out begin as in a fresh run. `graph` saves building it
    again, for runs that differ only in their rate, batch size or seed.
    """

    def __init__(
        self, method: HandSetMethod, objective: Objective, run: Run, graph: StepGraph | None = None
    ) -> None:
        self.method, self.objective = method, objective
        self.monitor = Monitor(objective, run, repr(method))
        state = run.resume_state
        self.seed = state.seed if state else run.seed
        training, self.plateau = objective, None
        for rule in method.stop:
            if isinstance(rule, Plateau):
                training, validation = rule.split(objective, self.seed)
                self.plateau = PlateauWatch(rule, validation.value)
        self.norms = [rule for rule in method.stop if isinstance(rule, GradientNorm)]
        _refuse_to_split_mixed_rows(method, objective, training)
        graph = graph or step_graph(method, training)
        super().__init__(graph, training, method.batch_size, method.sampling, self.seed)

        budget = self._budget()
        self.average_from = budget // 2 if method.average is True else int(method.average)
        values = state.values if state else {}
        if any(block.params.detail not in values for block in graph.blocks):
            values = graph.first_values(known_start(objective, self.seed)) | values
        if state:
            self._go_to(state)
        self.load(values | graph.settings(method, self.average_from))
        self.begin, self.end = self.cursor.position, self.position_after(budget)
        self.last_step = min(self.cursor.step + budget, FOREVER)
        self.start = self.last_finite = self.theta
        if self.plateau:
            self.plateau.begin(self.start, values)
            if self.plateau.rule.validation is not None:
                self._note_validation(self.plateau.loss(self.start))
        self.ends_at_best = self.plateau is not None
        self.stop_reason = ""
        self.log = LoopLog(graph, self.cursor, method.record, None if method.stop else budget)

    def solve(self) -> Solution:
        """Run to the end. A run that diverges returns the best point that it can find again."""
        ending = self.advance()
        theta = self.theta if ending is Ending.OVERFLOWED else self.last_finite
        loss = self.objective.value(theta)
        history = self._history(loss)
        if ending is Ending.OVERFLOWED:
            step = history.step[~np.isfinite(history.theta).all(1)].min(initial=self.cursor.step)
            return self._finish(ending, *self._best_known(history), history, step=step)
        if has_diverged(self.objective, self.start, history.loss[0], loss):
            return self._finish(Ending.DIVERGED, *self._best_known(history), history, peak=loss)
        if self.plateau and self.ends_at_best:
            theta = self.plateau.best_with(theta)
            loss = self.objective.value(theta)
        return self._finish(ending, theta, loss, history, reason=self.stop_reason)

    def advance(self) -> Ending:
        """Take steps until the budget, a stop rule, the callback or an overflow ends them."""
        cursor, run = self.cursor, self.monitor.run
        each_epoch = bool(self.plateau or self.norms or run.on_epoch)
        while cursor.position < self.end:
            test_at = min(self.position_after(self._steps_to_next_test()), self.end)
            for _ in self.pauses(test_at, each_epoch):
                ends_epoch = each_epoch and cursor.position % cursor.rows == 0
                if ends_epoch or cursor.position == test_at or cursor.stopped:
                    if not np.isfinite(theta := self.theta).all():
                        return Ending.OVERFLOWED
                    self.last_finite = theta
                if cursor.stopped:
                    return self._stop_here("the parameters entered the box")
                if ends_epoch:
                    if ending := self._end_epoch(self.last_finite):
                        return ending
                elif run.on_progress and np.isfinite(self.theta).all():
                    self._report(ends_epoch=False)
        return Ending.BUDGET

    def _steps_to_next_test(self) -> int:
        """Return when to test for overflow. The clock has no say, so a run is reproducible.

        Tests thin out quickly while the run is brief, and then as it grows by half.
        """
        taken, batch_size = self.cursor.step - self.log.start_step, self.cursor.batch_size
        steps = min(max(_STEPS_TO_FIRST_TEST, 15 * taken), self.first_stretch / batch_size)
        if self.graph.sparse:  # A test reads every parameter, and a step only a few.
            steps = max(steps, self.graph.layout.size / batch_size)
        return math.ceil(max(steps, taken / 2))

    def _budget(self) -> int:
        epochs, steps = self.method.epochs, self.method.steps
        if epochs is None and steps is None:
            epochs = _DEFAULT_EPOCHS
        limits = (steps, None if epochs is None else epochs * self.steps_per_epoch)
        return min(FOREVER, *(limit for limit in limits if limit is not None))

    def _go_to(self, state: ResumeState) -> None:
        """Resume. With other rows or batches, the run goes on from the start of the next epoch."""
        cursor = self.cursor
        cursor.step, self.average_from = state.step, state.average_from
        if state.rows == cursor.rows and self.batch_start(state.position) == state.position:
            cursor.position = state.position
        else:
            cursor.position = -(-state.position // state.rows) * cursor.rows

    def _end_epoch(self, theta: np.ndarray) -> Ending:
        if self.plateau:
            self.stop_reason = self.plateau(theta) or ""
            self._note_validation(self.plateau.latest)
        ending = self._report(ends_epoch=True)
        for rule in self.norms:
            if reason := rule.reason_to_stop(self.training, theta):
                return self._stop_here(reason)
        return Ending.STOP_RULE if self.stop_reason else ending

    def _note_validation(self, loss: float) -> None:
        if self.plateau and self.plateau.rule.validation is not None:
            cursor = self.cursor
            self.monitor.validation.append((cursor.step, cursor.position / cursor.rows, loss))

    def _stop_here(self, reason: str) -> Ending:
        """End by a rule that is about the present point, so that no earlier one is returned."""
        self.stop_reason, self.ends_at_best = reason, False
        return Ending.STOP_RULE

    def _run_to(self, end: int, order: np.ndarray | None, first: int) -> None:
        """Run and record. The first and the last step of a run are recorded whatever the stride."""
        cursor, log, start = self.cursor, self.log, self.cursor.position
        final_batch = self.batch_start(self.end - 1)
        is_first_or_last = cursor.step == log.start_step or start >= final_batch
        if is_first_or_last and cursor.record_every > 1:
            own = replace(cursor, record_every=1, recorded=0)
            self.kernel(own, min(end, self.position_after(1)), order, first, log.last)
            cursor.position, cursor.step, cursor.stopped = own.position, own.step, own.stopped
            if own.recorded:
                log.keep_last()
        else:
            end = end if cursor.record_every == 1 else min(end, final_batch)
            self.kernel(cursor, end, order, first, log.rows)
        log.make_room()
        log.count_rows(start, cursor.position, order, first)

    def _report(self, ends_epoch: bool) -> Ending:
        if not self.monitor.is_reported:
            return Ending.RUNNING

        def snapshot() -> Solution:
            loss = self.objective.value(theta := self.theta)
            return self._finish(Ending.RUNNING, theta, loss, self._history(loss))

        done = (self.cursor.position - self.begin) / (self.end - self.begin)
        return self.monitor.report(
            self.log.latest_loss, snapshot, self._history, ends_epoch=ends_epoch, done=done
        )

    def _history(self, loss: float = np.nan) -> FlatHistory:
        """Return the recorded steps. `loss` is needed only if no step has measured the start."""
        history = self.log.history(self.start, self.steps_per_epoch)
        if self.method.average is False and np.isnan(history.step_norm[-1]):
            history.theta[-1] = self.theta
        if len(history.step) == 1:
            history.loss[0] = loss
            history.gradient_norm[0] = np.linalg.norm(self.objective.gradient(self.start))
        return self.monitor.with_validation(history)

    def _best_known(self, history: FlatHistory) -> tuple[np.ndarray, float]:
        """Return the best of a few promising points, and its loss on all rows."""
        # A recorded loss belongs to the point before its step, so the entry before is tried too.
        promising = np.argsort(history.loss)[:2]
        points = [self.start, self.last_finite, *history.theta[np.r_[promising, promising - 1]]]
        if self.plateau:
            points.append(self.plateau.best)
        losses = np.array([self.objective.value(point) for point in points])
        if not np.isfinite(losses[0]):
            raise self.objective.not_finite_error(self.start)
        least = int(np.argmin(np.where(np.isfinite(losses), losses, np.inf)))
        return points[least], float(losses[least])

    def _finish(
        self, ending: Ending, theta: np.ndarray, loss: float, history: FlatHistory, **details: Any
    ) -> Solution:
        cursor, monitor = self.cursor, self.monitor
        monitor.steps = cursor.step
        solution = finish(
            monitor, ending, theta, loss, first_order=True, history=history, **details
        )
        if ending.status != "diverged":
            values = {x.detail: self.kernel.values[x.detail].copy() for x in self.graph.updates}
            solution.resume_state = ResumeState(
                seed=self.seed,
                position=cursor.position,
                step=cursor.step,
                values=values | (self.plateau.memory() if self.plateau else {}),
                rows=cursor.rows,
                average_from=self.average_from,
                last_step=self.last_step,
            )
        return solution


def _refuse_to_split_mixed_rows(
    method: HandSetMethod, objective: Objective, training: Objective
) -> None:
    rows = objective.rows.count
    is_whole = min(method.batch_size, training.rows.count) == rows and method.sampling != "replace"
    if objective.model.mixes_rows and not is_whole:
        raise ValueError(
            "The model's result for a row depends on other rows, so it cannot be fitted in "
            f"batches. Use batch_size={rows}, or the default method."
        )
