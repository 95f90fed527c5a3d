"""Solves a sequence of objectives, each from the optimum of the last, that ends in the true one.

The stages have ever more rows (progressive sampling) and ever narrower smoothing and barriers.
"""

import math
from collections.abc import Sequence

import numpy as np

from downslope.methods.monitor import Monitor
from downslope.methods.plan import Plan
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, Outcome, minimise, minimise_with
from downslope.methods.trust_region.iteration import MANY_ROWS
from downslope.methods.trust_region.relaxations import SHRINKING, Relaxation
from downslope.methods.trust_region.sampling import (
    Freezer,
    is_informative,
    is_too_slow,
    subsampled_evaluator,
)
from downslope.methods.trust_region.working_set import WorkingSet, working_rows
from downslope.problem.objective import Objective

_MAX_STAGE_EVALUATIONS = 400
_NEGLIGIBLE = 1e-7  # Of the loss: what a relaxation may cost, if narrower ones cannot be solved.
_FINAL = (Ending.NOT_FINITE, Ending.UNBOUNDED, Ending.CALLBACK, Ending.PLATEAU)


class Continuation:
    """The relaxations keep their widths from one sample to the next."""

    def __init__(
        self, objective: Objective, monitor: Monitor, relaxations: Sequence[Relaxation] = ()
    ) -> None:
        self.objective, self.monitor, self.relaxations = objective, monitor, relaxations
        self.is_on_sample = self.uses_working_sets = False

    def over_samples(
        self, theta: np.ndarray, options: DescentOptions, sizes: Sequence[int], plan: Plan
    ) -> Outcome:
        """Solve on random samples of these sizes, and then on all the rows."""
        objective, monitor = self.objective, self.monitor
        rng, settled = np.random.default_rng([monitor.run.seed, monitor.steps]), None
        self.is_on_sample, self.uses_working_sets = True, plan.working_sets
        freezer = Freezer(objective)
        for stage, part in enumerate(objective.parts(sizes, rng)):
            count = part.count
            # A sample's optimum lies about √size of its errors from the next one's: near enough.
            steps = min(max(8, objective.count // (8 * count)), 200) if stage else 200
            own = options._replace(
                tolerance=4 * math.sqrt(len(theta)) if stage else 0.3,
                max_steps=min(steps, monitor.steps_left // 4),
                max_evaluations=_MAX_STAGE_EVALUATIONS,
                freeze=freezer,
            )
            solve = self._over_working_sets if settled else self.over_widths
            outcome, settled = solve(part, theta, own), None
            if outcome.ending is Ending.CALLBACK:
                return outcome
            if outcome.ending in _FINAL or not is_informative(outcome):
                continue
            theta, options = outcome.theta, options._replace(first_radius=1.0)
            is_short = outcome.record["reduction"] <= 0.1 * outcome.dispersion * count
            if outcome.ending is Ending.CONVERGED and is_short:  # So it can be taken unchecked.
                theta, settled = outcome.record["target"], outcome
        self.is_on_sample = False
        if (
            plan.subsample_hessian
            and settled
            and (evaluator := subsampled_evaluator(objective, settled))
        ):
            outcome = minimise_with(evaluator, theta, options, monitor, is_too_slow)
            if outcome.ending in (Ending.CONVERGED, Ending.CALLBACK):
                return outcome
            theta = outcome.theta
        return (self._over_working_sets if settled else self.over_widths)(objective, theta, options)

    def _over_working_sets(
        self, objective: Objective, theta: np.ndarray, options: DescentOptions
    ) -> Outcome:
        """From near the optimum, solve on the rows at corners, until no others prove to matter."""
        count = working_rows(objective.count, len(theta))
        if not (self.uses_working_sets and 4 * count < objective.count):
            return self.over_widths(objective, theta, options)
        working, widths = WorkingSet(objective), [each.widths for each in self.relaxations]
        working.visit(theta, count)
        while 4 * len(working.rows) < objective.count:
            reduced, before = working.reduced(), working.loss
            outcome = self.over_widths(
                reduced, theta, options._replace(freeze=None), objective.count
            )
            if outcome.ending is Ending.CALLBACK:
                return outcome
            if outcome.ending is Ending.CONVERGED:
                working.visit(outcome.theta, count // 2)
                # A convex loss lies above the reduced one, so their gap bounds the loss's excess.
                gap = abs(working.loss - reduced.value(outcome.theta))
                if gap <= self._allowed_cost(objective.count) * abs(working.loss):
                    return outcome.extended_to(objective, working.loss)
                theta = outcome.theta if working.loss < before else theta
            if outcome.ending is not Ending.CONVERGED or not working.loss < before:
                working.visit(theta, count := 2 * count)
            for each, width in zip(self.relaxations, widths, strict=True):
                each.widths = width
        return self.over_widths(objective, theta, options)

    def over_widths(
        self, objective: Objective, theta: np.ndarray, options: DescentOptions, rows: int = 0
    ) -> Outcome:
        """Shrink the widths until the relaxed objective is all but the true one at its optimum.

        `rows` is the number that it stands for, if that is not its own.
        """
        rows = rows or objective.count
        if not self.relaxations:
            return minimise(objective, theta, options, self.monitor)
        rough = options._replace(
            tolerance=max(options.tolerance / 30, 1e-3),
            max_evaluations=min(options.max_evaluations, _MAX_STAGE_EVALUATIONS * 4),
        )
        can_be_exact = all(each.is_reached for each in self.relaxations)
        previous, sound = None, None
        while True:
            relaxed = objective
            for each in self.relaxations:
                relaxed = each.relaxed(relaxed)
            is_last = all(each.is_at_floor for each in self.relaxations)
            outcome = minimise(
                relaxed, theta, options if is_last and can_be_exact else rough, self.monitor
            )
            if outcome.ending is Ending.NOT_FINITE and previous is not None:
                theta, previous = previous, None  # The extrapolation landed on a barrier.
                continue
            if outcome.ending in _FINAL or (is_last and can_be_exact):
                return outcome
            theta, loss = outcome.theta, objective.value(outcome.theta)
            # Relaxing changes the loss by about as much as it costs in the true objective.
            cost = abs(outcome.loss - loss)
            if outcome.ending is not Ending.CONVERGED and sound:  # Rounding error has won.
                return sound
            if outcome.ending is Ending.CONVERGED and cost <= _NEGLIGIBLE * abs(loss):
                sound = outcome
            is_near = cost <= self._allowed_cost(rows) * abs(loss)
            if is_last or (is_near and (self.is_on_sample or not can_be_exact)):
                return outcome
            if not self.monitor.steps_left or objective.visits[0] >= options.max_visits:
                outcome.ending, outcome.is_regular = Ending.STEP_LIMIT, False
                return outcome
            for each in self.relaxations:
                each.shrink(theta, rows)
            theta, previous = _extrapolated(objective, theta, previous, loss), theta

    def _allowed_cost(self, rows: int) -> float:
        """Return a share of the loss: a sample's own noise, or far less than a standard error."""
        if self.is_on_sample:
            return self.objective.parameters.size / rows
        return min(1e-8, 1e-3 / rows) if rows > MANY_ROWS else 1e-11


def _extrapolated(
    objective: Objective, theta: np.ndarray, previous: np.ndarray | None, loss: float
) -> np.ndarray:
    """Return the next stage's start. While the same rows lie within the widths, the optimum is
    linear in them."""
    if previous is None:
        return theta
    guess, layout = theta + (theta - previous) / SHRINKING, objective.parameters
    guess = np.clip(np.where(guess * theta > 0, guess, 0), layout.low, layout.high)
    return guess if objective.value(guess) < loss else theta
