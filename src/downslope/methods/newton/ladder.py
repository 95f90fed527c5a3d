"""Solves on a small random batch, then on one eight times larger, and so on up to all the rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from downslope.methods.newton import borrowing
from downslope.methods.newton.curvature import dependence, model_slopes
from downslope.methods.newton.surface import Point
from downslope.methods.newton.trust_region import Goal, Outcome
from downslope.problem.objective import Objective

Solver = Callable[[Objective, np.ndarray, Goal], Outcome]

_GROWTH = 8  # Faster growth often costs a third pass over all the rows.
_FEWEST_ROWS = 512
_ROWS_PER_PARAMETER = 16
_FEWEST_ROWS_TO_MOVE = 32  # An entry that fewer rows depend on would follow their noise.
_LINEAR_RANGE = 0.1  # How much its slopes may change over one standard error.
_CLEAR_SIGNAL = 20  # Standard errors from zero. If every entry has that, none needs testing.


def batch_sizes(objective: Objective) -> list[int]:
    """Those below all the rows. Few rows cost less than the steps that a ladder adds."""
    for_each_output = objective.parameters.size / objective.graph.prediction.size**0.5
    smallest = max(_FEWEST_ROWS, _ROWS_PER_PARAMETER * for_each_output)
    sizes, size = list[int](), objective.count // _GROWTH
    while size >= smallest and objective.count > 10_000 and not objective.model.mixes_rows:
        sizes.insert(0, size)
        size //= _GROWTH
    return sizes


def climb(
    objective: Objective, theta: np.ndarray, solve: Solver, goal: Goal, rng: np.random.Generator
) -> Outcome:
    size, freezer, radius = len(theta), Freezer(objective), goal.radius
    solved = None  # The last batch's outcome, if its last step was taken.
    for rung, count in enumerate(batch_sizes(objective)):
        # A batch's optimum lies about √size of its errors from the next one's: nearer is wasted.
        distance = 4 * math.sqrt(size) if rung else 0.3
        most_steps = max(8, objective.count // (_GROWTH * count)) if rung else 200
        batch_goal = replace(
            goal, distance=distance, most_steps=min(most_steps, 200), freeze=freezer, radius=radius
        )
        outcome, solved = solve(objective.part(count, rng), theta, batch_goal), None
        if outcome.verdict == "interrupted":
            return outcome
        if outcome.verdict in ("not finite", "unbounded") or not _is_informative(outcome):
            continue
        theta, radius = outcome.point.theta, 1.0
        if outcome.verdict == "converged" and outcome.step is not None and _is_short(outcome):
            theta, solved = outcome.step.to, outcome
    if solved and (lender := borrowing.steady_point(objective, solved)):
        outcome = borrowing.descend(objective, lender, goal)
        if outcome.verdict != "stalled":
            return outcome
        theta = outcome.point.theta
    return solve(objective, theta, replace(goal, radius=radius))


def _is_informative(outcome: Outcome) -> bool:
    """A batch with a handful of rare events is nearly separable, and its optimum far off."""
    point = outcome.point
    if point.is_exact or not outcome.surface.objective.graph.loss.is_likelihood:
        return True
    return (
        point.sums.totals[2]
        >= 2 * len(point.theta) / outcome.surface.objective.graph.prediction.size
    )


def _is_short(outcome: Outcome) -> bool:
    """Whether the last step can be taken unchecked: it gains a small part of the loss."""
    assert outcome.step is not None
    return outcome.step.drop <= 0.1 * outcome.point.dispersion * outcome.point.count


class Freezer:
    """Finds the entries that a batch cannot yet determine. Left free, they would wander off."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        sizes = [node.size for node in objective.graph.variables]
        self.is_curved = np.repeat(dependence(objective.graph).diagonal(), sizes)

    def __call__(self, point: Point) -> np.ndarray | None:
        theta, frozen = point.theta, np.zeros(len(point.theta), bool)
        if point.is_exact:
            return None
        if point.sums.by_entry is not None:
            frozen |= point.sums.by_entry < _FEWEST_ROWS_TO_MOVE
        errors = math.sqrt(point.dispersion) / point.quadratic.scale
        if self.is_curved.any() and (np.abs(theta) < _CLEAR_SIGNAL * errors).any():
            frozen |= self.beyond_linear_range(theta, errors)
        return None if frozen.all() else frozen

    @cached_property
    def sample(self) -> Objective:
        return self.objective.sample(256, native=False)

    def beyond_linear_range(self, theta: np.ndarray, errors: np.ndarray) -> np.ndarray:
        layout, slopes = self.objective.parameters, model_slopes(self.objective.graph)
        beyond = np.zeros(len(theta), bool)
        for each, node, here in zip(
            layout.moving, slopes, self.sample.by_row(slopes, theta), strict=True
        ):
            entries = layout.slices[each.name]
            if self.is_curved[entries.start]:
                moved = theta.copy()
                moved[entries] += errors[entries]
                (there,) = self.sample.by_row([node], np.clip(moved, layout.low, layout.high))
                change, size = (np.sum(x**2, axis=(0, 1)) for x in (there - here, here))
                beyond[entries] = ~(change <= _LINEAR_RANGE**2 * size)
        return beyond
