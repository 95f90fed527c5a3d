"""Drives a hand-set method's loop: budgets, row orders, stop rules, and the verdict."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.programs import CUT, Cursor
from downslope.methods.newton.information import attach_information_if_at_optimum
from downslope.methods.newton.starts import known_start
from downslope.methods.recording import Recorder
from downslope.methods.sampling import Orders
from downslope.methods.solution import Bookmark, Progress, Run, Solution, Status, Trail
from downslope.methods.step import StepGraph
from downslope.methods.stops import GradientNorm, GradientWatch, Plateau, PlateauWatch, Watch
from downslope.problem.engines import work_per_row
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET

if TYPE_CHECKING:
    from downslope.methods.rules import Descent

_DEFAULT_EPOCHS = 10
_PAUSE_SECONDS = 0.05  # Between returns to Python, for Ctrl-C and progress.
_FIRST_WORK = 1 << 22  # Operations before the first return, when the speed is not yet known.
_BLOW_UP = 100  # Times the loss of a model that knows nothing: beyond any noise of a working rate.


def descend(
    method: Descent, objective: Objective, run: Run, graph: StepGraph | None = None
) -> Solution:
    """`graph` saves building it again, for runs that differ only in rate, batch size or seed."""
    descent = Descending(method, objective, run, graph)
    solution = descent.finish(*descent.advance())
    if run.errors and solution.status != "diverged":
        attach_information_if_at_optimum(solution, objective, run)
    return solution


class Descending:
    """One run of a hand-set method."""

    def __init__(
        self, method: Descent, objective: Objective, run: Run, graph: StepGraph | None = None
    ) -> None:
        self.method, self.objective, self.run = method, objective, run
        mark = run.bookmark
        self.seed = mark.seed if mark else run.seed
        self.training, self.watches = self._watches()
        rows = self.training.rows.count
        batch = min(method.batch_size, rows)
        if objective.model.mixes_rows and (
            batch < objective.rows.count or method.sampling == "replace"
        ):
            raise ValueError(
                f"The model's result for a row depends on other rows ({objective.model.untraced}), so "
                f"it cannot be fitted in batches. Use batch_size={objective.rows.count}, or the default method."
            )
        self.cursor = cursor = Cursor(rows, batch)
        self.steps_per_epoch = -(-rows // batch)
        if mark:
            same_epochs = mark.rows == rows and mark.position % rows % batch == 0
            cursor.position = (
                mark.position if same_epochs else -(-mark.position // mark.rows) * rows
            )
            cursor.step = mark.step
        budget = self._budget()
        self.begin, self.end = cursor.position, self._position_after(budget)
        self.average_from = budget // 2 if method.average is True else int(method.average)
        self.average_from = mark.average_from if mark else self.average_from
        ordered = method.sampling == "replace" or (method.sampling != "sequential" and batch < rows)
        self.orders = Orders(method.sampling, rows, self.seed) if ordered else None

        with objective.engine.preparing():
            self.graph = graph or StepGraph(method, self.training)
        self.kernel = objective.engine.loop_kernel(
            self.graph.loop, self.training.rows, ordered, batch == 1
        )
        values = mark.values if mark else self.graph.first_values(known_start(objective, self.seed))
        for name, value in (values | self.graph.settings(method, self.average_from)).items():
            if name in self.kernel.values:
                self.kernel.values[name][...] = value
        self.start = self.sound = self.theta
        self.recorder = Recorder(self.graph, cursor, method.record, None if method.stop else budget)
        self.opening, self.last = np.full((2, 1, self.recorder.log.shape[1]), np.nan)

    def _watches(self) -> tuple[Objective, list[Watch]]:
        training, watches = self.objective, list[Watch]()
        for rule in self.method.stop:
            if isinstance(rule, Plateau):
                training, judge = rule.split(training, self.seed)
                watches.append(PlateauWatch(rule, judge.value))
        norms = [
            GradientWatch(rule, training)
            for rule in self.method.stop
            if isinstance(rule, GradientNorm)
        ]
        return training, [*watches, *norms]

    def _budget(self) -> int:
        epochs, steps = self.method.epochs, self.method.steps
        if epochs is None and steps is None:
            epochs = _DEFAULT_EPOCHS
        limits = (steps, None if epochs is None else epochs * self.steps_per_epoch)
        return min(1 << 62, *(limit for limit in limits if limit is not None))

    def _position_after(self, steps: int) -> int:
        cursor = self.cursor
        epoch, within = divmod(cursor.position, cursor.rows)
        epochs, batches = divmod(within // cursor.batch_size + steps, self.steps_per_epoch)
        return min((epoch + epochs) * cursor.rows + batches * cursor.batch_size, 1 << 62)

    def _batch_start(self, position: int) -> int:
        return position - position % self.cursor.rows % self.cursor.batch_size

    @property
    def theta(self) -> np.ndarray:
        return self.graph.theta(self.kernel.values)

    def advance(self) -> tuple[Status, str]:
        cursor, run = self.cursor, self.run
        step_work = work_per_row([new for _, new in self.graph.loop.updates], self.training.rows)
        stretch = _FIRST_WORK / (
            step_work + (0 if self.graph.sparse else self.start.size / cursor.batch_size)
        )
        stretch = stretch if self.objective.engine.compiles(self.graph.loop.records) else 1
        while cursor.position < self.end:
            before, began = cursor.position, time.perf_counter()
            self._run_to(self._next_pause(int(stretch)))
            speed = (cursor.position - before) / max(time.perf_counter() - began, 1e-6)
            stretch = max(min(speed * _PAUSE_SECONDS, 16 * stretch), 1)
            if cursor.position != self._batch_start(cursor.position):
                continue
            theta = self.theta
            if not np.isfinite(theta).all():
                return "diverged", f"the parameters were no longer finite by step {cursor.step:,}"
            self.sound = theta
            if cursor.stopped:
                return "stopped", "the parameters entered the box"
            if run.on_progress:
                run.on_progress(self._progress())
            if cursor.position % cursor.rows == 0:
                reasons = [watch(theta) for watch in self.watches]
                if run.on_epoch and run.on_epoch(self._progress()):
                    reasons.append("the callback ended the fit")
                for reason in filter(None, reasons):
                    return "stopped", reason
        return "budget", "the budget ran out; a hand-set method does not check for a minimum"

    def _next_pause(self, stretch: int) -> int:
        cursor = self.cursor
        limit = min(cursor.position + stretch, self.end)
        if self.watches or self.run.on_epoch:
            limit = min(limit, (cursor.position // cursor.rows + 1) * cursor.rows)
        if self.orders:
            limit = min(limit, self.orders.around(cursor.position)[1] + self.orders.length)
        if self._batch_start(limit) > cursor.position:
            return self._batch_start(limit)
        return min(cursor.position + max(stretch // CUT, 1) * CUT, self._position_after(1))

    def _run_to(self, end: int) -> None:
        cursor, start = self.cursor, self.cursor.position
        order, first = self.orders.around(start) if self.orders else (None, 0)
        is_first = cursor.step == self.recorder.start_step
        final_batch = self._batch_start(self.end - 1)
        if is_first or start >= final_batch:  # These two steps are always recorded.
            own = replace(cursor, record_every=1, recorded=0)
            self.kernel(own, min(end, self._position_after(1)), order, first, self.last)
            if own.recorded and own.step % cursor.record_every == 0:
                self.recorder.log[cursor.recorded], cursor.recorded = (
                    self.last[0],
                    cursor.recorded + 1,
                )
            if is_first:
                self.opening = self.last.copy()
            cursor.position, cursor.step, cursor.stopped = own.position, own.step, own.stopped
        else:
            self.kernel(cursor, min(end, final_batch), order, first, self.recorder.log)
            self.last[:] = np.nan
        self.recorder.make_room()
        self.recorder.count_rows(start, cursor.position, order, first)
        self.objective.visits[0] += cursor.position - start

    def _progress(self) -> Progress:
        done = (self.cursor.position - self.begin) / (self.end - self.begin)
        snapshot = lambda: self._solution(self.theta, "running", "the fit is under way")  # noqa: E731
        return Progress(done, self.recorder.latest_loss, snapshot, self._trail)

    def _trail(self) -> Trail:
        trail = self.recorder.trail(self.start, self.opening, self.last, self.steps_per_epoch)
        if self.method.average is False and np.isnan(trail.theta[-1]).all():
            trail.theta[-1] = self.theta
        return trail

    def _solution(self, theta: np.ndarray, status: Status, verdict: str) -> Solution:
        cursor = self.cursor
        values = {
            old.detail: self.kernel.values[old.detail].copy() for old, _ in self.graph.loop.updates
        }
        mark = Bookmark(
            self.seed, cursor.position, cursor.step, values, cursor.rows, self.average_from
        )
        loss, trail = self.objective.value(theta), self._trail()
        if len(trail.step) == 1:
            trail.loss[0], trail.gradient_norm[0] = (
                loss,
                np.linalg.norm(self.objective.gradient(theta)),
            )
        return Solution(
            theta, loss, status, verdict, repr(self.method), cursor.step, trail, bookmark=mark
        )

    def finish(self, status: Status, verdict: str) -> Solution:
        best = next((watch.best for watch in self.watches if watch.best is not None), None)
        for watch in self.watches[:1] if best is not None and status == "budget" else ():
            watch(self.theta)  # The budget may have ended within an epoch.
            best = watch.best
        solution = self._solution(self.theta if best is None else best, status, verdict)
        if status != "diverged" and not self._blew_up(solution):
            return solution
        if status != "diverged":
            verdict = f"the loss grew to {solution.loss:.3g}"
        trail = solution.trail
        assert trail is not None
        # A recorded loss belongs to the point before its step, so the entry before is tried too.
        promising = np.argsort(trail.loss)[:2]
        points = [self.start, self.sound, *trail.theta[promising], *trail.theta[promising - 1]]
        losses = np.nan_to_num(
            [self.objective.value(point) for point in points], nan=np.inf, posinf=np.inf
        )
        if not np.isfinite(losses[0]):
            raise self.objective.not_finite_error(self.start)
        advice = (
            "Lower the learning rate, by ten times at first; columns of very different sizes need "
            "a very low one. The default method needs none."
        )
        least = int(np.argmin(losses))
        return replace(
            solution,
            theta=points[least],
            loss=float(losses[least]),
            status="diverged",
            verdict=f"{verdict}. {advice}",
            bookmark=None,
        )

    def _blew_up(self, solution: Solution) -> bool:
        assert solution.trail is not None
        if not np.isfinite(solution.loss):
            return True
        opening = solution.trail.loss[0]
        if solution.loss - opening <= abs(opening):
            return False
        # A start near a perfect fit has a tiny loss, so the yardstick pairs rows with wrong targets.
        sample = self.objective.sample(1000, native=False)
        columns = dict(sample.rows.columns)
        if TARGET in columns:
            columns[TARGET] = np.random.default_rng(0).permutation(columns[TARGET])
        ignorant = sample.on(Rows(columns, sample.count)).value(self.start)
        start = self.objective.value(self.start)
        return solution.loss - start > _BLOW_UP * np.fmax(abs(start), abs(ignorant)) > 0
