"""Chooses the kind of standard errors, and keeps at a fit's end the sums from which they follow."""

import numpy as np

from downslope.methods.smoothing import widths_holding, with_smooth_loss
from downslope.methods.solution import SANDWICHES, ErrorKind, Information, Kind
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, Outcome, minimise
from downslope.problem.objective import Objective
from downslope.problem.penalties import Penalty
from downslope.problem.structure import structure_of
lazy from downslope.methods.errors import boundary, dispersion, sandwich
lazy from downslope.methods.errors.groups import grouped_inverse
lazy from downslope.methods.errors.inverse import pseudo_inverse
lazy from downslope.methods.trust_region.evaluators import BlockEvaluator, layout_in_blocks

MAX_PARAMETERS = 600  # Beyond this, a Hessian costs more than it saves.
TOO_MANY = f"there are more than {MAX_PARAMETERS} parameters, outside groups"
_NEAR_ENOUGH = 1.0  # Standard errors from the optimum, at which its errors still describe a fit.


def has_too_many_parameters(objective: Objective) -> bool:
    return objective.parameters.size > MAX_PARAMETERS and not layout_in_blocks(objective)


def kind_of_errors(objective: Objective, asked: ErrorKind) -> Kind:
    """Return the kind that a fit starts from. Counts that prove overdispersed then get another."""
    loss = objective.graph.loss
    if asked in ("sandwich", "clustered"):
        return asked
    if loss.is_quadratic:
        return "residuals" if objective.precision is None else "error bars"
    if loss.has_dispersion:
        return "dispersion"
    if asked == "classical":
        return "likelihood" if loss.is_likelihood or loss.target == "none" else "pooled"
    return (
        "likelihood" if loss.is_likelihood and objective.weighting.fits_likelihood else "sandwich"
    )


def weights_are_trials(objective: Objective, asked: ErrorKind) -> bool:
    """Return whether a row counts as that many trials, exposures or repeats as its weight says."""
    weighting = objective.weighting
    are_counts = weighting.are_trials or (asked == "classical" and weighting.makes_counts)
    return are_counts and not objective.graph.loss.has_dispersion


def needs_scatter(objective: Objective, asked: ErrorKind) -> bool:
    """Return whether the dispersion is to be estimated, or to be tested against the loss's own."""
    loss, weighting = objective.graph.loss, objective.weighting
    if loss.has_dispersion:
        return True
    if asked == "classical" or loss.shape_parameters or loss.variance(0.5) is None:
        return False
    return loss.target == "counts" or (weighting.are_trials and weighting.heaviest > 1)


def active_entries(
    theta: np.ndarray, low: np.ndarray, high: np.ndarray, penalty: Penalty
) -> np.ndarray:
    """Return the active set: entries that are on a bound, fixed, or zeroed by an L1 penalty."""
    return (theta <= low) | (theta >= high) | ((theta == 0) & (penalty.l1 > 0))


def _curvature_at(objective: Objective, theta: np.ndarray) -> Outcome:
    """Evaluate the Hessian, with no step. It has converged if it is near enough for errors.

    A piecewise linear loss is smoothed over about n^(2/3) rows, so that it has a Hessian.
    """
    if structure_of(objective.graph).is_piecewise_linear:
        quantile = objective.graph.loss.quantile or 0.5
        tail = min(quantile, 1 - quantile)
        share = min(tail, 3 * objective.count ** (-1 / 3) * (2 * tail) ** 0.5)
        share = min(max(share, 3 * len(theta) / objective.count), 1)
        objective = with_smooth_loss(objective, widths_holding(objective, theta, share))
    return minimise(objective, theta, DescentOptions(_NEAR_ENOUGH, 1, native=False))


def _has_curvature(outcome: Outcome, objective: Objective) -> bool:
    """Return whether an outcome's Hessian is the one that errors are defined by."""
    is_usual = bool(outcome.record["is_exact"]) == (objective.graph.loss.target == "none")
    is_kept = outcome.evaluator is not None or objective.parameters.size <= MAX_PARAMETERS
    return outcome.objective is objective and is_usual and outcome.has_own_hessian and is_kept


def information_at(
    objective: Objective,
    theta: np.ndarray,
    loss: float,
    asked: ErrorKind,
    near: Outcome | None = None,
) -> Information | None:
    """Return the sums for the errors at `theta`. `near` is a descent that ended there."""
    if near is None or not _has_curvature(near, objective):
        near = _curvature_at(objective, theta)
    if near.ending is Ending.NOT_FINITE:
        return None
    return _information(objective, theta, loss, asked, near)


@np.errstate(all="ignore")
def information_at_limit(
    objective: Objective,
    theta: np.ndarray,
    loss: float,
    asked: ErrorKind,
    diverging: np.ndarray | None = None,
) -> Information | None:
    """Return the sums where some rows' rate or probability has reached its limit.

    That is so for a level with no events. The entries that those rows decide have no errors: the
    `diverging` ones, or else those at the loss's boundary. Returns None if no others are left.
    """
    layout, row_loss = objective.parameters, objective.graph.loss
    is_separated = row_loss.target == "two classes" and loss * objective.count < np.log(2)
    if not row_loss.is_likelihood or row_loss.variance(0.5) is None or is_separated:
        return None
    at_limit = boundary.entries_at_boundary(objective, theta) if diverging is None else diverging
    if not at_limit.any() or (at_limit | (layout.low == layout.high)).all():
        return None
    information = information_at(objective, theta, loss, asked)
    if information:
        information.is_at_limit = at_limit & ~information.is_active
    return information


def _information(
    objective: Objective, theta: np.ndarray, loss: float, asked: ErrorKind, near: Outcome
) -> Information:
    layout, penalty, record = objective.parameters, objective.penalty, near.record
    unused = record["is_unused"]
    active, is_all_free = unused, True  # At a regular minimum, no entry is unused.
    if layout.is_bounded or penalty.has_l1:
        active = active_entries(theta, layout.low, layout.high, penalty)
        is_all_free = record["is_free"].all() and not active.any()
    elif not near.is_regular:
        active = np.zeros(len(theta), bool)
    data_loss = loss - penalty.value(theta)
    kind = kind_of_errors(objective, asked)
    information = Information(None, 0.0, active, unused, kind, data_loss)
    information.mean_weight = objective.mean_weight * objective.count / objective.counted
    information.has_equal_weights = objective.weighting.is_uniform
    if len(theta) > MAX_PARAMETERS:
        assert isinstance(near.evaluator, BlockEvaluator)
        information.grouped = grouped_inverse(near.evaluator.model, ~active)
    elif near.is_regular and is_all_free and record["inverse_root"].size:
        information.inverse_root = record["inverse_root"].T
    else:
        root, information.resolution = near.root()
        information.root = root / objective.count**0.5
    if kind in ("residuals", "error bars"):
        return information

    if grouped := information.grouped:
        shared = np.flatnonzero(grouped.is_shared)
        at = sandwich.Point(objective, theta, grouped.factor, grouped.rank, shared)
        add_scatter(information, at, asked)
        return information

    basis, directions = information.inverse_root, None
    if basis is None:
        basis, directions, *_ = pseudo_inverse(information)
    # A model that is its own loss may have corners, and then only its smoothed form has a Hessian.
    summed = near.objective if objective.graph.loss.target == "none" else objective
    add_scatter(information, sandwich.Point(summed, theta, basis, basis.shape[1]), asked)
    if directions is not None and information.bread is not None and information.meat is not None:
        information.bread = directions @ information.bread @ directions.T
        information.meat = directions @ information.meat @ directions.T
    return information


@np.errstate(all="ignore")
def add_scatter(information: Information, at: sandwich.Point, asked: ErrorKind) -> None:
    """Add what the scatter of the rows says: the dispersion, and any sandwich in `at.basis`."""
    objective, loss = at.objective, at.objective.graph.loss
    if not loss.is_quadratic:
        _add_dispersion(information, at, asked)
    if information.kind not in SANDWICHES:
        return
    if not at.columns:
        found = sandwich.Sandwich(np.eye(0), np.eye(0), at.for_all(at.dof))
    elif information.kind == "clustered":
        found = sandwich.by_clusters(at)
    elif information.kind == "pooled":
        found = sandwich.pooled(at)
    elif loss.target == "none":
        may_be_likelihood = asked == "auto" and objective.weighting.is_uniform
        found = sandwich.by_scores(at, information.data_loss, may_be_likelihood)
    else:
        found = sandwich.by_rows(at)
    information.bread, information.meat, information.dof = found
    if objective.priors:  # The variance of their scores is known.
        scores = 2 * objective.prior_strength * objective.prior_slopes(at.theta) @ at.basis
        information.meat = found.meat + scores.T @ scores


def _add_dispersion(information: Information, at: sandwich.Point, asked: ErrorKind) -> None:
    objective, loss, weighting = at.objective, at.objective.graph.loss, at.objective.weighting
    are_trials = weights_are_trials(objective, asked)
    trials = information.mean_weight if are_trials else 1.0
    information.has_precisions = are_trials or loss.has_dispersion
    information.dispersion = 1 / trials
    if not needs_scatter(objective, asked):
        return
    sums = dispersion.scatter_at(objective, at.theta, trials * objective.counted / objective.count)
    dof = at.observations - at.rank
    has_no_scale = loss.has_dispersion or (weighting.has_fractions and not are_trials)
    if has_no_scale or dispersion.is_overdispersed(sums, dof):
        information.dispersion = float(sums.e) / dof / trials if dof > 0 else np.inf
        if information.kind == "likelihood":
            information.overdispersion = float(sums.e) / dof
            information.kind = "sandwich" if dispersion.has_trend(sums) else "overdispersed"


def information_if_at_optimum(
    objective: Objective, theta: np.ndarray, loss: float, asked: ErrorKind
) -> Information | None:
    """Return the sums for the errors at `theta`, if it is near enough to a minimum."""
    with np.errstate(all="ignore"):
        near = _curvature_at(objective, theta)
        if near.ending is Ending.CONVERGED and near.record["decrement"] <= _NEAR_ENOUGH:
            return _information(objective, theta, loss, asked, near)
    return None
