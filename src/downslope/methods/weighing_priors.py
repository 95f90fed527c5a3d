"""Weighs priors against the rows, and counts the observations that are not rows.

Where the rows' noise is unknown, it is estimated along with the parameters, by Helmert's iteration
for variance components. So a vague prior changes nothing, and a sharp one acts as a fixed value.
"""

import numpy as np

from downslope.data.messages import counted
from downslope.methods.auto import Auto
from downslope.methods.solution import Information, Run, Solution
from downslope.problem.objective import Objective
from downslope.problem.rows.error_bars import count_missing_cells
from downslope.problem.rows.reading import TARGET
lazy from downslope.methods.errors.inverse import pseudo_inverse

_MAX_ROUNDS, _TOLERANCE = 60, 1e-7
# Of the mean square of y. The noise is approached from below, so that the rows prevail in a
# conflict with a prior.
_FIRST_VARIANCE, _MIN_VARIANCE = 1e-8, 1e-20


def with_priors_weighed(objective: Objective, run: Run) -> Objective:
    """Return the objective with the strength at which each prior counts as one observation."""
    trial, floor = objective, 0.0
    strength = objective.chi_square_unit
    if objective.graph.loss.is_quadratic:
        if objective.precision is not None:
            return objective.with_prior_strength(strength)
        y = objective.rows.scattered(1000).columns[TARGET].astype(float)
        strength *= float(y.var() or np.mean(y**2) or 1.0)
        strength, floor = _FIRST_VARIANCE * strength, _MIN_VARIANCE * strength
    for _ in range(_MAX_ROUNDS):
        trial = trial.with_prior_strength(strength)
        solution = Auto().minimise(trial, run)
        if solution.information is None:
            break
        trial = trial.with_parameters(start=solution.theta)
        last = strength
        strength = max(_strength(trial, solution.theta, solution.information), floor)
        if abs(strength - last) <= _TOLERANCE * strength:
            break
    has_start = not np.isnan(objective.parameters.start).any()
    return (objective if has_start else trial).with_prior_strength(strength)


def _strength(objective: Objective, theta: np.ndarray, information: Information) -> float:
    """Return what a unit of chi-square adds to the mean loss, at the noise that a fit shows."""
    if not objective.graph.loss.is_quadratic:
        dispersion = information.dispersion or np.inf
        is_known = dispersion < np.inf
        return dispersion / (2 * objective.counted) if is_known else objective.prior_strength
    values = objective.counted * objective.graph.prediction.size
    fitted = np.count_nonzero(~information.is_active & ~information.is_unused)
    spare = values - count_missing_cells(objective.rows) - fitted
    return information.data_loss / max(spare + _leverage(objective, theta, information), _TOLERANCE)


def _leverage(objective: Objective, theta: np.ndarray, information: Information) -> float:
    """Return how many parameters the priors determine: their part of the hat matrix's trace."""
    inverse = information.inverse_root
    if inverse is None:
        inverse, *_ = pseudo_inverse(information)
    slopes = objective.prior_slopes(theta) @ inverse
    return 2 * objective.prior_strength * float(np.square(slopes).sum())


def count_other_observations(solution: Solution, objective: Objective) -> None:
    """Note on a solution what its priors add to the rows, and what missing cells take away."""
    penalty, theta = objective.penalty, solution.theta
    solution.extra_observations = -count_missing_cells(objective.rows)
    if missing := -solution.extra_observations:
        note = f"{counted(missing, 'missing cell')} of y did not count."
        solution.notes = [*solution.notes, note]
    if objective.priors is None:
        return
    count = objective.priors.residuals.size
    solution.extra_observations += count
    solution.prior_chi_square = float(penalty.evaluate([objective.priors.chi_square], theta)[0])
    if solution.information is not None:
        solution.prior_redundancy = count - _leverage(objective, theta, solution.information)
    solution.notes = [*solution.notes, f"Priors: {objective.priors.description}."]
