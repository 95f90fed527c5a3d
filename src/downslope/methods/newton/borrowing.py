"""The last steps of a linear model, with the slope of all the rows and the curvature of a batch.

The batch is part of the rows, so it can understate the distance to the optimum only by the root of
their ratio. Where it misleads, the steps shrink too slowly, and true Hessians take over.
"""

import math
from dataclasses import replace

import numpy as np

from downslope.methods.newton.curvature import is_linear
from downslope.methods.newton.pieces import row_width
from downslope.methods.newton.steps import Stepper
from downslope.methods.newton.surface import Point, Surface
from downslope.methods.newton.trust_region import Goal, Outcome
from downslope.problem.losses import Squared
from downslope.problem.objective import Objective
from downslope.problem.partitions import Partitions

_ROWS_PER_PARAMETER = 100  # Of a batch. Each step then leaves about a tenth of the distance.
_SLOWEST_RATE = 0.3  # The share of the distance that a step may leave.
# Where Hessians take as long as the further gradients do. Least squares needs only one.
_FEWEST_PARAMETERS, _FEWEST_FOR_LEAST_SQUARES = 12, 64
_LEAST_KEPT = 0.6  # Of the curvature, over a step. Where the loss falls without end, it is 1/e.


def can_borrow(objective: Objective, batch_rows: int) -> bool:
    if isinstance(objective.rows, Partitions):  # Each further pass is a round over the cluster.
        return False
    graph, size = objective.graph, objective.parameters.size
    fewest = _FEWEST_FOR_LEAST_SQUARES if isinstance(graph.loss, Squared) else _FEWEST_PARAMETERS
    has_rows = batch_rows >= _ROWS_PER_PARAMETER * size
    return size >= fewest and has_rows and is_linear(graph) and row_width(graph) >= fewest


def steady_point(objective: Objective, batch: Outcome) -> Point | None:
    """The end of a batch's last step, if the curvature there can stand for that of all the rows."""
    before, surface = batch.point, batch.surface
    is_plain = surface.objective.graph is objective.graph and before.basis is None
    if not (is_plain and batch.step and can_borrow(objective, before.count)):
        return None
    point = surface.at(batch.step.to)
    if not (point.is_finite and point.quadratic.is_precise):
        return None
    kept = np.linalg.svdvals(point.quadratic.root @ before.quadratic.inverse)[-1] ** 2
    return point if kept > _LEAST_KEPT else None


def descend(objective: Objective, lender: Point, goal: Goal) -> Outcome:
    """Its verdict is "stalled" where the lender's curvature will not do."""
    surface = Surface(objective, borrowed=True)  # With a variable, it is not used for errors.
    point, before = _at(objective, lender.theta, lender), math.inf
    while point.is_finite and point.quadratic.is_precise and point.dispersion:
        step = Stepper(surface, point).newton
        distance = math.sqrt(2 * max(step.drop, 0) / point.dispersion)
        if distance <= goal.distance * (1 - _SLOWEST_RATE):
            return Outcome("converged", point, surface, distance=distance)
        if not distance < _SLOWEST_RATE * before:
            break
        trial, before = _at(objective, step.to, lender), distance
        if not (trial.is_finite and trial.total <= point.total + point.noise):
            break
        point = trial
        if goal.on_step and goal.on_step(point):
            return Outcome("interrupted", point, surface)
    return Outcome("stalled", point, surface)


def _at(objective: Objective, theta: np.ndarray, lender: Point) -> Point:
    count, layout = objective.count, objective.parameters
    loss, slope = objective.value_and_smooth_gradient(theta)
    slope[layout.low == layout.high] = 0
    sums = lender.sums._replace(
        totals=[each * count / lender.count for each in lender.sums.totals],
        gradient=slope * count,
        hessian=lender.sums.hessian * (count / lender.count),
    )
    is_finite = math.isfinite(loss + slope.sum())
    return replace(
        lender, theta=theta, total=loss * count, count=count, sums=sums, is_finite=is_finite
    )
