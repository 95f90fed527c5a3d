"""Keeps, at a fit's end, the sums from which its standard errors will follow."""

from dataclasses import replace

import numpy as np

from downslope.methods.newton import curvature
from downslope.methods.newton.kinks import Sharpening, is_piecewise_linear
from downslope.methods.newton.starts import MOST_PARAMETERS
from downslope.methods.newton.steps import Stepper
from downslope.methods.newton.surface import Point, Surface
from downslope.methods.solution import Information, Run, Solution
from downslope.problem.losses import Quantile, Squared
from downslope.problem.objective import Objective

TOO_MANY = f"there are more than {MOST_PARAMETERS} parameters"
_NEAR_ENOUGH = 1.0  # Standard errors from the optimum, at which its errors still describe a fit.


def _statistical_surface(objective: Objective, theta: np.ndarray) -> Surface:
    """Corners are rounded over about n^(2/3) rows: a kernel estimate of the density at them."""
    if not is_piecewise_linear(objective.graph):
        return Surface(objective)
    loss, corners = objective.graph.loss, Sharpening(objective, theta)
    tail = min(loss.q, 1 - loss.q) if isinstance(loss, Quantile) else 0.5
    share = min(tail, 3 * objective.count ** (-1 / 3) * (2 * tail) ** 0.5)
    share = min(max(share, 3 * len(theta) / objective.count), 1)
    return corners.surface(objective, corners.widths_holding(theta, share))


def information_at(
    objective: Objective,
    solution: Solution,
    sandwich: bool,
    known: tuple[Surface, Point] | None = None,
) -> Information | None:
    """`known` is a surface, and a point on it so near the solution that its sums will do."""
    theta, layout, loss = solution.theta, objective.parameters, objective.graph.loss
    # Further variables mark sums that are not those of the true loss on all the rows.
    if known is None or known[0].variables.keys() - {curvature.BASIS} or known[0].is_exact:
        surface = _statistical_surface(objective, theta)
        point = surface.at(theta)
        if not point.is_finite:
            return None
        known = surface, surface.sharpened(point)
    surface, point = known
    model = point.quadratic
    held = np.zeros(len(theta), bool)
    if layout.is_bounded or objective.penalty.has_l1:
        held = (
            (theta <= layout.low)
            | (theta >= layout.high)
            | ((theta == 0) & (objective.penalty.l1 > 0))
        )
    data_loss = solution.loss - objective.penalty.value(theta)
    root = model.root / point.count**0.5
    information = Information(
        root, surface.resolution(point), held, model.idle, "likelihood", data_loss
    )
    if not sandwich and isinstance(loss, Squared):
        information.kind = "residuals" if objective.precision is None else "error bars"
    elif sandwich or not loss.is_likelihood or objective.has_rates:
        # Weights have no scale, so only the scatter of rates tells how many trials they stand for.
        basis = model.inverse * point.count**0.5
        variables = surface.variables | {curvature.BASIS: basis}
        halves = surface.objective.sums(curvature.sandwich(surface.objective.graph))(
            theta, **variables
        )
        bread, meat = ((np.triu(x) + np.triu(x, 1).T) / point.count for x in halves)
        if objective.penalty.given:
            bread += basis.T @ objective.penalty.hessian(theta) @ basis
        information = replace(information, kind="sandwich", bread=bread, meat=meat / point.count)
    return information


def attach_information_if_at_optimum(solution: Solution, objective: Objective, run: Run) -> None:
    """For methods that do not look at the curvature themselves."""
    size, rows = len(solution.theta), objective.count
    if size > MOST_PARAMETERS:
        solution.no_errors = TOO_MANY
        return
    is_small = rows * size**2 <= 1e6
    if not is_small and objective.visits[0] < rows * max(4, size):
        solution.no_errors = (
            "a pass for the curvature would have cost a large part of so short a run"
        )
        return
    exact = objective.on(
        objective.rows, dtype=np.float64, native=objective.engine.native and not is_small
    )
    exact.visits = [0]
    solution.no_errors = "the fit did not end at an optimum; the default method finds one"
    with np.errstate(all="ignore"):
        surface = _statistical_surface(exact, solution.theta)
        point = surface.at(solution.theta)
        if not point.is_finite:
            return
        point = surface.sharpened(point)
        step = Stepper(surface, point).newton
        is_near = 2 * step.drop <= _NEAR_ENOUGH**2 * point.dispersion
        if is_near and not (point.is_exact and point.quadratic.curves_down(~point.quadratic.idle)):
            solution.information = information_at(exact, solution, run.sandwich, (surface, point))
