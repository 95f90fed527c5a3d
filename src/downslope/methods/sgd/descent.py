"""One run of a hand-set method: its budget, stop rules, records and verdict."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from downslope.methods.newton.information import attach_information_if_at_optimum
from downslope.methods.newton.starts import known_start
from downslope.methods.sgd.divergence import ADVICE, has_blown_up
from downslope.methods.sgd.looping import FOREVER, Looping
from downslope.methods.sgd.recording import Recorder
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.step import StepGraph
from downslope.methods.sgd.stops import GradientNorm, Plateau, PlateauWatch
from downslope.methods.solution import Bookmark, Progress, Run, Solution, Status, Trail
from downslope.problem.objective import Objective

if TYPE_CHECKING:
    from downslope.methods.sgd.rules import Descent

_DEFAULT_EPOCHS = 10
# Parameters are tested for overflow at places that do not depend on the clock, so that a run that
# diverges is reproducible: after so many steps at most, then each time it has grown so much.
_FIRST_TEST, _TEST_GROWTH = 1024, 1.5


def descend(
    method: Descent, objective: Objective, run: Run, graph: StepGraph | None = None
) -> Solution:
    """`graph` saves building it again, for runs that differ only in rate, batch size or seed."""
    descent = Descending(method, objective, run, graph)
    solution = descent.finish(*descent.advance())
    if run.errors and solution.status != "diverged":
        attach_information_if_at_optimum(solution, objective, run)
    return solution


class Descending(Looping):
    """One run of a hand-set method.

    A bookmark's values may leave variables out: those begin as in a fresh run.
    """

    def __init__(
        self, method: Descent, objective: Objective, run: Run, graph: StepGraph | None = None
    ) -> None:
        self.method, self.objective, self.run = method, objective, run
        mark = run.bookmark
        self.seed = mark.seed if mark else run.seed
        training, self.plateau = objective, None
        for rule in method.stop:
            if isinstance(rule, Plateau):
                training, judge = rule.split(objective, self.seed)
                self.plateau = PlateauWatch(rule, judge.value)
        self.norms = [rule for rule in method.stop if isinstance(rule, GradientNorm)]
        _refuse_to_split_mixed_rows(method, objective, training)
        graph = graph or step_graph(method, training)
        super().__init__(graph, training, method.batch_size, method.sampling, self.seed)

        budget = self._budget()
        self.average_from = budget // 2 if method.average is True else int(method.average)
        values = mark.values if mark else {}
        if any(block.params.detail not in values for block in graph.blocks):
            values = graph.first_values(known_start(objective, self.seed)) | values
        if mark:
            self._go_to(mark)
        self.load(values | graph.settings(method, self.average_from))
        self.begin, self.end = self.cursor.position, self.position_after(budget)
        self.last_step = min(self.cursor.step + budget, FOREVER)
        self.start = self.sound = self.theta
        if self.plateau:
            self.plateau.begin(self.start, values)
        self.ends_at_best = self.plateau is not None
        self.recorder = Recorder(graph, self.cursor, method.record, None if method.stop else budget)

    def _budget(self) -> int:
        epochs, steps = self.method.epochs, self.method.steps
        if epochs is None and steps is None:
            epochs = _DEFAULT_EPOCHS
        limits = (steps, None if epochs is None else epochs * self.steps_per_epoch)
        return min(FOREVER, *(limit for limit in limits if limit is not None))

    def _go_to(self, mark: Bookmark) -> None:
        """With other rows or batches, the run goes on from the start of the next epoch."""
        cursor = self.cursor
        cursor.step, self.average_from = mark.step, mark.average_from
        if mark.rows == cursor.rows and self.batch_start(mark.position) == mark.position:
            cursor.position = mark.position
        else:
            cursor.position = -(-mark.position // mark.rows) * cursor.rows

    def advance(self) -> tuple[Status, str]:
        cursor, run = self.cursor, self.run
        each_epoch = bool(self.plateau or self.norms or run.on_epoch)
        first_test = min(self.stretch / cursor.batch_size, _FIRST_TEST)
        while cursor.position < self.end:
            taken = cursor.step - self.recorder.start_step
            steps = math.ceil(max(first_test, (_TEST_GROWTH - 1) * taken))
            test_at = min(self.position_after(steps), self.end)
            for _ in self.pauses(test_at, each_epoch):
                at_epoch_end = each_epoch and cursor.position % cursor.rows == 0
                if at_epoch_end or cursor.position == test_at or cursor.stopped:
                    if not np.isfinite(theta := self.theta).all():
                        return "diverged", self._when_it_overflowed()
                    self.sound = theta
                if cursor.stopped:
                    self.ends_at_best = False
                    return "stopped", "the parameters entered the box"
                if run.on_progress and np.isfinite(self.theta).all():
                    run.on_progress(self._progress())
                if at_epoch_end and (reason := self._reason_to_stop(self.sound)):
                    return "stopped", reason
        return "budget", "the budget ran out; a hand-set method does not check for a minimum"

    def _when_it_overflowed(self) -> str:
        trail = self._trail()
        step = trail.step[~np.isfinite(trail.theta).all(1)].min(initial=self.cursor.step)
        return f"the parameters were no longer finite by step {step:,}"

    def _reason_to_stop(self, theta: np.ndarray) -> str | None:
        flat = self.plateau(theta) if self.plateau else None
        called_off = self.run.on_epoch and self.run.on_epoch(self._progress())
        for rule in self.norms:
            if reason := rule.reason_to_stop(self.training, theta):
                self.ends_at_best = False  # The verdict is about this point.
                return reason
        return flat or ("the callback ended the fit" if called_off else None)

    def _run_to(self, end: int, order: np.ndarray | None, first: int) -> None:
        """The first and the last step of a run are always recorded."""
        cursor, recorder, start = self.cursor, self.recorder, self.cursor.position
        final_batch = self.batch_start(self.end - 1)
        is_singled_out = cursor.step == recorder.start_step or start >= final_batch
        if is_singled_out and cursor.record_every > 1:
            own = replace(cursor, record_every=1, recorded=0)
            self.kernel(own, min(end, self.position_after(1)), order, first, recorder.last)
            cursor.position, cursor.step, cursor.stopped = own.position, own.step, own.stopped
            if own.recorded:
                recorder.keep_last()
        else:
            end = end if cursor.record_every == 1 else min(end, final_batch)
            self.kernel(cursor, end, order, first, recorder.log)
        recorder.make_room()
        recorder.count_rows(start, cursor.position, order, first)

    def _progress(self) -> Progress:
        def snapshot() -> Solution:
            return self._solution(self.theta, "running", "the fit is under way")

        done = (self.cursor.position - self.begin) / (self.end - self.begin)
        return Progress(done, self.recorder.latest_loss, snapshot, self._trail)

    def _trail(self) -> Trail:
        trail = self.recorder.trail(self.start, self.steps_per_epoch)
        if self.method.average is False and np.isnan(trail.step_norm[-1]):
            trail.theta[-1] = self.theta
        return trail

    def _solution(self, theta: np.ndarray, status: Status, verdict: str) -> Solution:
        cursor = self.cursor
        values = {x.detail: self.kernel.values[x.detail].copy() for x in self.graph.updates}
        values |= self.plateau.memory() if self.plateau else {}
        mark = Bookmark(
            self.seed,
            cursor.position,
            cursor.step,
            values,
            cursor.rows,
            self.average_from,
            self.last_step,
        )
        loss, trail = self.objective.value(theta), self._trail()
        if len(trail.step) == 1:
            trail.loss[0] = loss
            trail.gradient_norm[0] = np.linalg.norm(self.objective.gradient(theta))
        return Solution(
            theta, loss, status, verdict, repr(self.method), cursor.step, trail, bookmark=mark
        )

    def finish(self, status: Status, verdict: str) -> Solution:
        solution = self._solution(self.theta, status, verdict)
        if status == "diverged":
            return self._failure(solution, verdict)
        assert solution.trail is not None
        if has_blown_up(self.objective, self.start, solution.trail.loss[0], solution.loss):
            return self._failure(solution, f"the loss grew to {solution.loss:.3g}")
        if self.plateau and self.ends_at_best:
            solution.theta = self.plateau.best_with(solution.theta)
            solution.loss = self.objective.value(solution.theta)
        return solution

    def _failure(self, solution: Solution, what_happened: str) -> Solution:
        trail = solution.trail
        assert trail is not None
        # A recorded loss belongs to the point before its step, so the entry before is tried too.
        promising = np.argsort(trail.loss)[:2]
        points = [self.start, self.sound, *trail.theta[promising], *trail.theta[promising - 1]]
        points += [self.plateau.best] if self.plateau else []
        losses = np.array([self.objective.value(point) for point in points])
        if not np.isfinite(losses[0]):
            raise self.objective.not_finite_error(self.start)
        least = int(np.argmin(np.where(np.isfinite(losses), losses, np.inf)))
        return replace(
            solution,
            theta=points[least],
            loss=float(losses[least]),
            status="diverged",
            verdict=f"{what_happened}. {ADVICE}",
            bookmark=None,
        )


def _refuse_to_split_mixed_rows(method: Descent, objective: Objective, training: Objective) -> None:
    rows = objective.rows.count
    is_whole = min(method.batch_size, training.rows.count) == rows and method.sampling != "replace"
    if objective.model.mixes_rows and not is_whole:
        raise ValueError(
            f"The model's result for a row depends on other rows ({objective.model.untraced}), so "
            f"it cannot be fitted in batches. Use batch_size={rows}, or the default method."
        )
