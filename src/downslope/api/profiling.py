"""Profile intervals of a fit's parameters, and the curves that they are read from."""

import warnings
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.tracer import Traced
from downslope.methods.profiles import Profiler, Side, Subject
from downslope.problem.names import unknown
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of
from downslope.results.coefficients import Limits, coefficient_table
from downslope.results.result import Result
from downslope.results.uncertainty import critical_value

_POINTS = 12  # On each side of a curve.
_OPEN_REACH = 20  # Standard errors, to which a curve runs on a side that has no limit.


class Profile(NamedTuple):
    """One parameter's profile.

    Attributes:
        values: In rising order, with the estimate among them.
        signed_root: That of the deviance, at each value. For a linear model it is a straight line,
            (value − estimate)/stderr.
        dof: An interval holds the values whose signed root is within the quantiles of Student's t
            on so many degrees of freedom.
    """

    values: np.ndarray
    signed_root: np.ndarray
    dof: float


class _LimitSearch:
    """Finds both limits of each free or tied entry that is named."""

    def __init__(
        self, result: Result, objective: Objective, level: float, names: Collection[str] | None
    ) -> None:
        self.table = coefficient_table(result, level)
        _check(result, objective)
        for name in set(names or ()) - set(self.table["name"]):
            raise unknown(name, "The profile", "a parameter of the model", self.table["name"])
        with np.errstate(all="ignore"):
            self.profiler = Profiler(objective, result.solution.theta)
            subjects = _subjects(result, self.profiler, self.table)
            self.names = [name for name in subjects if names is None or name in names]
            chosen, by_entry = [subjects[x] for x in self.names], result.uncertainty.entry_dof
            if result.uncertainty.kind is None:  # The loss has a scale of its own.
                by_entry = np.full(len(by_entry), np.inf)
            self.dof = [by_entry[x.at] if isinstance(x.at, int) else by_entry.min() for x in chosen]
            sides = self.profiler.search(chosen, critical_value(level, np.array(self.dof)).tolist())
        self.sides = list(zip(sides[::2], sides[1::2], strict=True))
        rise = self.profiler.minimum - self.profiler.lowest
        if any(rise > 0.01 * each.unit > 0 for each in chosen) and result.uncertainty.kind:
            message = "A profile found a lower minimum than the fit's. Fit again from other starts."
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def profile_limits(result: Result, objective: Objective, level: float) -> Limits:
    search = _LimitSearch(result, objective, level, None)
    names, values = (search.table[column].tolist() for column in ("name", "value"))
    limits = {name: (value, value) for name, value in zip(names, values, strict=True)}
    for name, (lower, upper) in zip(search.names, search.sides, strict=True):
        limits[name] = lower.limit, upper.limit
    return limits


def profile_curves(
    result: Result, objective: Objective, level: float, names: Collection[str] | None
) -> dict[str, Profile]:
    search, curves = _LimitSearch(result, objective, level, names), {}
    for name, (lower, upper), dof in zip(search.names, search.sides, search.dof, strict=True):
        trials = [*_grid(lower)[::-1], (upper, 0.0), *_grid(upper)]
        with np.errstate(all="ignore"):
            roots = [point.root for point in search.profiler.points(trials)]
        signs = [side.sign if distance else 0 for side, distance in trials]
        values = np.array([side.value(distance) for side, distance in trials])
        curves[name] = Profile(values, np.multiply(signs, roots), float(dof))
    return curves


def _grid(side: Side) -> list[tuple[Side, float]]:
    reach = side.reach if side.reach != np.inf else _OPEN_REACH * side.subject.error
    return [(side, reach * step / _POINTS) for step in range(1, _POINTS + 1)] if reach else []


def _check(result: Result, objective: Objective) -> None:
    loss, solution = objective.graph.loss, result.solution
    if structure_of(objective.graph).is_piecewise_linear:
        raise ValueError(
            f'The {loss} loss has corners, and so no smooth profile. Use method="bootstrap".'
        )
    has_own_scale = (
        loss.is_likelihood and not loss.has_dispersion
    ) or objective.precision is not None
    is_at_optimum = solution.status in ("converged", "unbounded")
    if result.uncertainty.why_none and not (has_own_scale and is_at_optimum):
        raise ValueError(f"This fit has no profiles: {result.uncertainty.why_none}.")
    if solution.information and solution.information.classes:
        raise ValueError(
            "Softmax's coefficients are centred over the classes, so one cannot be held alone. "
            'Use method="bootstrap".'
        )


def _subjects(
    result: Result, profiler: Profiler, table: dict[str, np.ndarray]
) -> dict[str, Subject]:
    """Return what to profile, by name.

    Each profile is scaled so that its curvature at the estimate gives the standard error.

    For classical errors that is the F or likelihood-ratio test. For robust ones, and overdispersed
    counts, it is the adjusted test of Rao and Scott (1984).
    """
    layout, theta = result.model.parameters, result.solution.theta
    names, values, errors = table["name"].tolist(), table["value"], table["stderr"]
    positions = layout.positions()
    nodes, gradients = dict[int, Traced](), np.eye(len(values), layout.size)
    if ties := layout.ties:
        flat = Traced(build.flattened([layout.nodes()[name] for name in layout.slices]))
        nodes = {at: flat[at] for at in ties.positions.tolist()}
        gradients[ties.positions] = ties.gradients(layout.all_values(theta))[:, : layout.size]
    gradients = np.where(layout.low < layout.high, gradients[positions], 0)

    root = profiler.outcome.root()[0] / profiler.objective.count**0.5
    inverse = _inverse(root, (layout.low < theta) & (theta < layout.high))
    variances = np.square(gradients @ inverse).sum(1)
    units = errors**2 / (2 * variances)
    is_known = np.isfinite(units)
    usual = (
        float(np.median(units[is_known])) if is_known.any() else _classical_unit(result, profiler)
    )
    paths = np.nan_to_num(gradients @ inverse @ inverse.T / variances[:, None], posinf=0, neginf=0)
    # Where there is no standard error: the one with all other parameters held, or the value's size.
    guesses = np.sqrt(2 * usual * np.square(gradients / np.linalg.norm(root, axis=0)).sum(1))
    guesses = np.fmin(np.where(guesses > 0, guesses, np.nan), np.where(values, abs(values), 1))

    subjects = {}
    for row in np.flatnonzero(gradients.any(1)):
        at, is_usual = int(positions[row]), is_known[row]
        subjects[names[row]] = Subject(
            nodes[at].node if at in nodes else at,
            float(values[row]),
            float(errors[row] if is_usual else guesses[row]),
            float(units[row]) if is_usual else usual,
            np.where(is_usual, paths[row], 0),
            (-np.inf, np.inf) if at in nodes else (float(layout.low[at]), float(layout.high[at])),
        )
    return subjects


def _inverse(root: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return the pseudo-inverse of a Hessian's root over the free entries, and zero elsewhere."""
    scale = np.linalg.norm(root, axis=0)
    scale = np.where(free & (scale > 0), scale, np.inf)
    return np.linalg.pinv(root / scale, rtol=1e-12) / scale[:, None]


def _classical_unit(result: Result, profiler: Profiler) -> float:
    """Return the rise in the mean loss at one standard error."""
    objective = profiler.objective
    loss, uncertainty = objective.graph.loss, result.uncertainty
    if uncertainty.kind is None:
        return objective.chi_square_unit
    if loss.is_quadratic:
        return uncertainty.dispersion / result.counted
    if loss.is_likelihood or loss.has_dispersion or uncertainty.kind == "likelihood":
        return uncertainty.dispersion / (2 * result.counted)
    return profiler.outcome.dispersion / (2 * objective.count)
