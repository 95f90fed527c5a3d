"""Keeps, at a fit's end, the sums from which its standard errors will follow."""

import numpy as np

from downslope.methods.smoothing import widths_holding, with_smooth_loss
from downslope.methods.solution import Information, Kind, Run, Solution
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import Options, Outcome, minimise
from downslope.methods.trust_region.sums import BASIS, sandwich_sums
from downslope.problem.losses import Quantile
from downslope.problem.objective import Objective
from downslope.problem.penalties import Penalty
from downslope.problem.structure import structure_of

MAX_PARAMETERS = 600  # Beyond this, a Hessian costs more than it saves.
TOO_MANY = f"there are more than {MAX_PARAMETERS} parameters"
_NEAR_ENOUGH = 1.0  # Standard errors from the optimum, at which its errors still describe a fit.


def _curvature_at(objective: Objective, theta: np.ndarray) -> Outcome:
    """Evaluate the Hessian, with no step. It has converged if it is near enough for errors.

    A piecewise linear loss is smoothed over about n^(2/3) rows: a kernel estimate of the density
    of the residuals at its corners.
    """
    loss = objective.graph.loss
    if structure_of(objective.graph).is_piecewise_linear:
        tail = min(loss.q, 1 - loss.q) if isinstance(loss, Quantile) else 0.5
        share = min(tail, 3 * objective.count ** (-1 / 3) * (2 * tail) ** 0.5)
        share = min(max(share, 3 * len(theta) / objective.count), 1)
        objective = with_smooth_loss(objective, widths_holding(objective, theta, share))
    return minimise(objective, theta, Options(_NEAR_ENOUGH, 1, native=False))


def _has_curvature(outcome: Outcome, objective: Objective) -> bool:
    """Return whether an outcome's Hessian is the one that errors are defined by."""
    is_usual = bool(outcome.record["is_exact"]) == (objective.graph.loss.target == "none")
    return outcome.objective is objective and is_usual and outcome.has_own_hessian


def information_at(
    objective: Objective,
    theta: np.ndarray,
    loss: float,
    sandwich: bool,
    near: Outcome | None = None,
) -> Information | None:
    """Return the sums for the errors at `theta`. `near` is a descent that ended there."""
    if near is None or not _has_curvature(near, objective):
        near = _curvature_at(objective, theta)
    if near.ending is Ending.NOT_FINITE:
        return None
    return _information(objective, theta, loss, sandwich, near)


def _information(
    objective: Objective, theta: np.ndarray, loss: float, sandwich: bool, near: Outcome
) -> Information:
    layout, penalty, record = objective.parameters, objective.penalty, near.record
    unused = record["is_unused"]
    held, is_all_free = unused, True  # None is unused, if it is regular.
    if layout.is_bounded or penalty.has_l1:
        held = held_entries(theta, layout.low, layout.high, penalty)
        is_all_free = record["is_free"].all() and not held.any()
    elif not near.is_regular:
        held = np.zeros(len(theta), bool)
    data_loss = loss - penalty.value(theta)
    kind = kind_of_errors(objective, sandwich)
    information = Information(None, 0.0, held, unused, kind, data_loss)
    if near.is_regular and is_all_free and record["inverse_root"].size:
        information.inverse_root = record["inverse_root"].T
    else:
        root, information.resolution = near.root()
        information.root = root / objective.count**0.5
    if kind == "sandwich":
        _add_sandwich(information, near.objective, theta)
    return information


def held_entries(
    theta: np.ndarray, low: np.ndarray, high: np.ndarray, penalty: Penalty
) -> np.ndarray:
    """Return the entries that are on a bound, fixed, or set to zero by an L1 penalty."""
    return (theta <= low) | (theta >= high) | ((theta == 0) & (penalty.l1 > 0))


def kind_of_errors(objective: Objective, sandwich: bool) -> Kind:
    loss = objective.graph.loss
    if loss.is_quadratic and not sandwich:
        return "residuals" if objective.precision is None else "error bars"
    # Weights have no scale, so only the scatter of rates tells how many trials they stand for.
    is_classical = loss.is_likelihood and not (sandwich or objective.has_rates)
    return "likelihood" if is_classical else "sandwich"


def _add_sandwich(information: Information, objective: Objective, theta: np.ndarray) -> None:
    basis, count = information.inverse_root, objective.count
    if information.root is not None:
        scale = abs(information.root).max(0)
        basis = np.linalg.inv(information.root / scale) / scale[:, None]
    assert basis is not None
    halves = objective.sums(sandwich_sums(objective.graph))(theta, **{BASIS: basis})
    bread, meat = ((np.triu(x) + np.triu(x, 1).T) / count for x in halves)
    if objective.penalty.given:
        bread += basis.T @ objective.penalty.hessian(theta) @ basis
    information.bread, information.meat = bread, meat / count


def attach_information_if_at_optimum(solution: Solution, objective: Objective, run: Run) -> None:
    """Give errors to the solution of a first-order method, if it is near a minimum."""
    theta, size, rows = solution.theta, len(solution.theta), objective.count
    is_small = rows * size**2 <= 1e6
    if not is_small and objective.visits[0] < rows * max(4, size):
        solution.no_errors = (
            "a pass for the curvature would have cost a large part of so short a run"
        )
        return
    native = objective.engine.native and not is_small
    exact = objective.on(objective.rows, dtype=np.float64, native=native)
    exact.visits = [0]
    with np.errstate(all="ignore"):
        near = _curvature_at(exact, theta)
        if near.ending is Ending.CONVERGED and near.record["decrement"] <= _NEAR_ENOUGH:
            solution.information = _information(exact, theta, solution.loss, run.sandwich, near)
        else:
            solution.no_errors = "the fit did not end at an optimum; the default method finds one"
