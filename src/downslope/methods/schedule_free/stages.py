"""The policy: choose a start and a rate, descend to a plateau, and go on with shorter steps."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from downslope.methods.journal import Entry, Journal
from downslope.methods.lbfgs.search import Search
from downslope.methods.lbfgs.space import Space
from downslope.methods.newton.information import attach_information_if_at_optimum
from downslope.methods.schedule_free.bursts import RATE_FACTOR, Bursts, Launch
from downslope.methods.schedule_free.starts import (
    shared_start,
    without_random_draws,
    without_symmetry,
)
from downslope.methods.schedule_free.tables import has_smooth_tables, with_lost_groups_refitted
from downslope.methods.schedule_free.units import Gauge
from downslope.methods.sgd.stops import Plateau, PlateauWatch
from downslope.methods.solution import Progress, Run, Solution, Status, Trail
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET
from downslope.problem.work import work_per_row

NAME = "Auto: schedule-free Adam"
_TOLERANCE = 1e-3
_ROUGH_TOLERANCE = 0.05  # From here on, steps on all rows gain more in a pass.
_PATIENCE_STEPS, _LEAST_PATIENCE, _MOST_PATIENCE = 200, 3, 20  # The last two are in epochs.
_JUDGED_ROWS = 1 << 14  # They show a scaled problem's progress as well as all rows do.
_STALE = 10  # Units are measured anew once the errors have shrunk so many times.
_MOST_STAGES = 30  # By then the rate has fallen to nothing.
_POLISH_TOLERANCE, _MOST_POLISH_STEPS = 1e-6, 1000


Ending = Literal["flat", "stale", "blown up", "called off"]


def solve(objective: Objective, run: Run) -> Solution:
    return Adaptive().minimise(objective, run)


@dataclass(frozen=True)
class Adaptive:
    """Descent with no learning rate. What is left as None is chosen from the problem.

    Args:
        epochs: A budget.
        patience, validation: As in `Plateau`.
        least_gain: What the loss must fall by in an epoch, on average, for a stage to go on.
        units: Each entry's typical size, from a caller that has scaled the problem and drawn a
            sound start. The descent is then a single stage.
    """

    batch_size: int | None = None
    epochs: int | None = None
    patience: int | None = None
    validation: float | None = None
    least_gain: float | None = None
    units: np.ndarray | None = None

    def minimise(self, objective: Objective, run: Run) -> Solution:
        with np.errstate(all="ignore"):
            solution = _Stages(self, objective, run).solution()
        if run.errors and solution.status != "failed":
            attach_information_if_at_optimum(solution, objective, run)
        return solution


def _negligible_gain(objective: Objective, share: float) -> tuple[float, float]:
    """As a share of the loss, plus an amount for losses that may tend to zero."""
    loss = objective.graph.loss
    if loss.target == "counts":  # Its size is that of a constant; a row's deviance is about one.
        return 0.0, share / 2
    if loss.of_residual:
        y = objective.sample(1000).rows.columns[TARGET].astype(np.float64)
        return share, 1e-6 * float(np.nanmean(loss(np.nanmedian(y, axis=0), y)))
    return share, 1e-5 if loss.target.endswith("classes") else 0.0


class _Stages:
    def __init__(self, method: Adaptive, objective: Objective, run: Run) -> None:
        self.method, self.objective, self.run = method, objective, run
        self.rng = np.random.default_rng(run.seed)
        self.start = shared_start(objective, run.seed)
        self.training, self.judge = Plateau(1, method.validation).split(objective, run.seed)
        if method.units is not None and method.validation is None:
            enough = max(_JUDGED_ROWS, objective.count // 8)
            self.judge = (
                objective.part(enough, self.rng) if 2 * enough < objective.count else objective
            )
        self.bursts = Bursts(self.training, method.batch_size, run.seed)
        self.best, self.least = self.start, self.judge.value(self.start)
        # Tables of parameters have a well-defined optimum, which noisy steps near only slowly.
        self.will_polish = method.units is None and has_smooth_tables(objective.graph)
        self.watch = self._new_watch()
        self.journal, self.epochs = Journal(Entry(0, 0.0, self.least, self.start)), 0
        self.verdict = "the loss stopped falling; the best point is returned"
        self.status: Status = "stopped"
        self.is_called_off = False
        self.notes: list[str] = []

    def _new_watch(self) -> PlateauWatch:
        method, epochs = self.method, _PATIENCE_STEPS // self.bursts.steps_per_epoch
        patience = method.patience or min(max(epochs, _LEAST_PATIENCE), _MOST_PATIENCE)
        if method.least_gain is None:
            share = _ROUGH_TOLERANCE if self.will_polish else _TOLERANCE
            tolerance, slack = _negligible_gain(self.objective, share)
        else:
            tolerance, slack = 0.0, method.least_gain * patience
        return PlateauWatch(Plateau(patience, None, tolerance), self.judge.value, slack)

    def solution(self) -> Solution:
        if not np.isfinite(self.least):
            raise self.objective.not_finite_error(self.start)
        if self.method.units is None:
            self._descend_in_stages()
        else:
            launch = self.bursts.tuned(Launch(self.start, self.method.units))
            while self._stage(launch, None) == "blown up" and launch.rate > 0:
                launch = Launch(self.best, launch.units, launch.rate / RATE_FACTOR)
        return self._solution(self.best, self.status, self.verdict)

    def _descend_in_stages(self) -> None:
        gauge = Gauge(self.training, self.rng)
        launch = self._first_launch(gauge)
        if launch.loss and not self.training.gradient(launch.theta).any():
            self.status = "failed"
            self.verdict = "the loss has no slope at or near the start. Give other values in init"
            return
        for _ in range(_MOST_STAGES):
            before, ending = self.least, self._stage(launch, gauge)
            if ending == "called off":
                return
            if ending == "flat" and self.will_polish and self.best is not self.start:
                self._polish()
                return
            # With a rate that is too high, the loss stays above its best and gains nothing either.
            is_calm = not self.watch.gains(self.least, self.watch.latest)
            if ending == "flat" and is_calm and not self.watch.gains(self.least, before):
                break
            if ending == "stale":
                launch = self.bursts.tuned(Launch(self.best, gauge.units(self.best)))
            else:
                launch = Launch(self.best, launch.units, launch.rate / RATE_FACTOR)
        if self.best is self.start and ending == "blown up":
            self.status = "failed"
            self.verdict = "every step from the start, however short, made the loss infinite or NaN"

    def _first_launch(self, gauge: Gauge) -> Launch:
        def launch_from(theta: np.ndarray) -> Launch:
            theta = gauge.centred(theta)
            units = gauge.units(theta)
            theta = without_symmetry(self.training, theta, units, self.rng)
            return self.bursts.tuned(Launch(theta, units))

        given = launch_from(self.start)
        cleared = without_random_draws(self.objective.parameters, self.start)
        # Random weights that are far beyond their units saturate a network, or swamp it.
        saturates = (abs(self.start - cleared) > _STALE * given.units).any()
        swamps = gauge.typical_error(given.theta) > _STALE * gauge.typical_error(
            gauge.centred(cleared)
        )
        if not saturates and not swamps:
            return given
        fresh = launch_from(cleared)
        if not fresh.loss < min(given.loss, self.least):
            return given
        self.notes.append(
            "The random starting values did not suit the data's scale, so were redrawn."
        )
        return fresh

    def _stage(self, launch: Launch, gauge: Gauge | None) -> Ending:
        # A watch of its own, since a launch first jolts the loss upward.
        bursts = self.bursts
        self.watch = watch = self._new_watch()
        bursts.launch(launch)
        first_error = gauge.typical_error(launch.theta) if gauge else 0.0
        on_pause = self._report if self.run.on_progress else None
        while True:
            theta = bursts.take(bursts.steps_per_epoch, on_pause)
            flat = watch(theta)
            if not np.isfinite(watch.latest):
                return "blown up"
            if self._note(theta, watch.latest):
                return "called off"
            if flat:
                return "flat"
            if self.epochs == self.method.epochs:
                self.status, self.verdict = (
                    "budget",
                    "the budget ran out with the loss still falling",
                )
                return "called off"
            if gauge and theta is self.best and _STALE * gauge.typical_error(theta) < first_error:
                return "stale"

    def _polish(self) -> None:
        """L-BFGS steps on all rows."""
        exact = self.training.on(self.training.rows, dtype=np.float64)
        work = work_per_row([exact.graph.unweighted], exact.rows) * exact.count

        def descend(theta: np.ndarray) -> np.ndarray:
            def on_step(search: Search) -> bool:
                self.bursts.steps += 1
                return self._note(space.theta_of(search.point.position).copy(), search.point.loss)

            space = Space(exact, theta)
            search = Search(space, work, _MOST_POLISH_STEPS, on_step)
            search.descend(0.0, _POLISH_TOLERANCE)
            return space.theta_of(search.point.position).copy()

        descend(self.best)
        if not self.is_called_off:
            theta = with_lost_groups_refitted(exact, self.best, descend)
            if theta is not self.best and not self.is_called_off:
                self._note(theta, exact.value(theta))

    def _note(self, theta: np.ndarray, loss: float) -> bool:
        """Take note of an epoch's end. Returns whether the callback ends the fit."""
        self.epochs += 1
        if loss < self.least:
            self.best, self.least = theta, loss
        self.journal.add(Entry(self.bursts.steps, self.epochs, loss, theta))
        self._report()
        if self.run.on_epoch is None:
            return False
        loss = loss if self.method.validation is None else self.bursts.trial_loss(theta)
        if self.run.on_epoch(self._progress(loss)):
            self.is_called_off, self.verdict = True, "the callback ended the fit"
        return self.is_called_off

    def _report(self) -> None:
        if self.run.on_progress:
            self.run.on_progress(self._progress(self.least))

    def _progress(self, loss: float) -> Progress:
        def snapshot() -> Solution:
            return self._solution(self.best, "running", "the fit is under way")

        return Progress(None, loss, snapshot, self._trail)

    def _trail(self) -> Trail:
        return self.journal.trail(Entry(self.bursts.steps, self.epochs, self.least, self.best))

    def _solution(self, theta: np.ndarray, status: Status, verdict: str) -> Solution:
        loss = self.least if self.judge is self.objective else self.objective.value(theta)
        steps, trail = self.bursts.steps, self._trail()
        return Solution(theta, loss, status, verdict, NAME, steps, trail, notes=self.notes)
