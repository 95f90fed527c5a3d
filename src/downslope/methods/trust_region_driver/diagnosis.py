"""Finds out what is wrong with a descent that did not end at a regular minimum."""

from dataclasses import replace
from functools import partial

import numpy as np

from downslope.data.rows import Rows
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.starts.datasets import plain_inputs
from downslope.methods.termination import Ending
from downslope.methods.trust_region.batch import has_no_effect
from downslope.methods.trust_region.descent import DescentOptions, Outcome, minimise, minimise_many
from downslope.methods.trust_region.evaluators import BlockEvaluator
from downslope.methods.trust_region.quadratic import EPSILON
from downslope.methods.trust_region.whitening import Spectrum
from downslope.problem.objective import Objective
from downslope.problem.penalties import Penalty
from downslope.problem.structure import structure_of
from downslope.problem.tracing.untraced import trial_points
lazy from downslope.methods.errors.groups import grouped_inverse

_FAR_FROM_ZERO = 1e3  # A column's mean, in its standard deviations.
_FAR_IN_EXPONENT = 10  # Likewise, for a column that can make an exponential overflow.
_MAX_EXPONENT = 300  # Of ten. A parameter beyond it has run into the limits of float64.
_VALLEY_INFLATION = 1e6  # Of the variance. Along a less flat direction, steps make headway.
_STRIDE, _MAX_STRIDES_BACK = 4, 40  # The factor between the points of a profile.
_NUDGE = 1e-6  # Of an entry, or of the predictions. A second difference then shows only rounding.
_PROFILE = DescentOptions(1e-6, 200, first_radius=1.0)


def undetermined(outcome: Outcome) -> np.ndarray:
    """Return the entries that the data do not determine here, though they might elsewhere."""
    record, layout = outcome.record, outcome.objective.parameters
    movable = layout.low < layout.high
    found = record["is_unused"].copy()
    if structure_of(outcome.objective.graph).has_target:
        found |= has_no_effect(outcome.theta, record["sensitivity"], outcome.dispersion)
    used = movable & ~record["is_unused"]
    if isinstance(outcome.evaluator, BlockEvaluator):
        found |= grouped_inverse(outcome.evaluator.model, record["is_free"]).undetermined
    elif used.any():
        spectrum, resolution = _spectrum(outcome, used)
        found[used] |= spectrum.undetermined(max(resolution, 1e-10))
    return found & movable


def _spectrum(outcome: Outcome, entries: np.ndarray) -> tuple[Spectrum, float]:
    (root, resolution), sensitivity = outcome.root(), outcome.record["sensitivity"]
    return Spectrum(root[:, entries], (sensitivity + (sensitivity == 0))[entries]), resolution


def has_no_slope(outcome: Outcome) -> bool:
    """Return whether no parameter has any effect here, though the loss differs elsewhere."""
    objective = outcome.objective
    if (
        not outcome.record["is_unused"].all()
        or not outcome.total
        or objective.parameters.is_bounded
    ):
        return False
    return any(objective.value(theta) != outcome.loss for theta in trial_points(objective.model))


def is_model_noise(outcome: Outcome) -> bool:
    """Return whether an opaque model stalled so near a minimum that its own noise explains it."""
    record = outcome.record
    is_near = record["decrement"] < 1 + len(outcome.theta) ** 0.5
    is_slight = record["reduction"] <= 1e-6 * record["magnitude"]
    return outcome.objective.calls_python and (is_near or is_slight)


def follow_valley(outcome: Outcome, options: DescentOptions) -> tuple[np.ndarray, bool] | None:
    """Profile the loss along its flattest direction, in which steps only crawl.

    Return the lowest point found, and whether the profile falls all the way to infinity. Return
    None if it does not fall: around a minimum it rises, and among redundant parameters it is level.
    """
    objective, theta, record = outcome.objective, outcome.theta, outcome.record
    layout = objective.parameters
    used = (layout.low < layout.high) & ~record["is_unused"]
    if not used.any() or record["inflation"] < _VALLEY_INFLATION:
        return None
    weakest = np.zeros(len(theta))
    weakest[used] = _spectrum(outcome, used)[0].right[:, -1]
    tangent = weakest / np.where(record["sensitivity"] > 0, record["sensitivity"], 1)
    is_open = np.isinf(np.where(theta > 0, layout.high, layout.low)) & (theta != 0)
    for entry in np.argsort(-abs(weakest) * is_open)[: min(3, is_open.sum())]:
        valley = _Valley(outcome, tangent, entry)
        here, ahead = record, valley.profiled(theta, _STRIDE)
        while valley.is_lower(ahead, here) and objective.visits[0] < options.max_visits:
            here, ahead = ahead, valley.profiled(ahead["theta"], _STRIDE)
        is_level = not (valley.is_lower(ahead, here) or valley.is_lower(here, ahead))
        if here is not record:
            return (ahead["theta"], True) if is_level else (here["theta"], False)
        if is_level and valley.has_levelled_off(record):
            return ahead["theta"], True
    return None


class _Valley:
    """The profile of the loss in one entry, from a point where it has this `tangent`."""

    def __init__(self, outcome: Outcome, tangent: np.ndarray, entry: int) -> None:
        self.objective, self.entry = outcome.objective, entry
        relative = tangent / outcome.theta
        # Along the valley, each entry goes as this power of the one that is profiled.
        self.powers = np.nan_to_num(relative / relative[entry], posinf=0, neginf=0)
        self.rounding = self._rounding(outcome)

    def _rounding(self, outcome: Outcome) -> float:
        """Return what the model's own rounding adds to the total, as in 1 - exp(-x/huge)."""
        sample, theta = self.objective.sample(256, native=False), outcome.theta
        curvature, sensitivity = outcome.record["curvature"], outcome.record["sensitivity"]
        predict = partial(sample.by_row, [sample.graph.prediction])
        (here,) = predict(theta)
        step = _NUDGE * np.fmin(abs(theta), np.sqrt(curvature) * here.std() / sensitivity)
        low, high = sample.parameters.low, sample.parameters.high
        step *= (low <= theta - step) & (theta + step <= high)
        bend = predict(theta - step)[0] - 2 * here + predict(theta + step)[0]
        found = curvature * np.mean(np.square(bend))
        return found if np.isfinite(found) else 0.0

    def profiled(self, theta: np.ndarray, factor: float) -> np.void:
        """Return the outcome of minimising over the other entries, with this one scaled and held.

        They start both where they are and along the tangent, which keeps large terms cancelling.
        """
        layout, is_held = self.objective.parameters, np.arange(len(theta)) == self.entry
        along = np.where(self.powers > 0, 1 + self.powers * (factor - 1), factor**self.powers)
        factors = np.where(is_held, factor, [np.ones(len(theta)), along])
        starts = np.clip(factors * theta, layout.low, layout.high)
        low, high = (np.where(is_held, starts, each) for each in (layout.low, layout.high))
        found = minimise_many(self.objective, starts, _PROFILE, low, high)
        return found[found["total"].argmin()]

    def has_levelled_off(self, end: np.void) -> bool:
        """Return whether a level profile ends a falling one: further back, it rises gently."""
        behind = end
        for _ in range(_MAX_STRIDES_BACK):
            behind = self.profiled(behind["theta"], 1 / _STRIDE)
            if self.is_lower(end, behind):
                return behind["total"] - end["total"] < _STRIDE**6 * self._margin(end, behind)
        return False

    def is_lower(self, first: np.void, second: np.void) -> bool:
        return first["total"] < second["total"] - self._margin(first, second)

    def _margin(self, *outcomes: np.void) -> float:
        """Return the difference in their totals that rounding and the tolerance can explain."""
        return 100 * self.rounding + sum(
            100 * x["noise"] + 1e-9 * x["dispersion"] + EPSILON**2 * x["magnitude"]
            for x in outcomes
        )


def column_to_shift(outcome: Outcome) -> tuple[str, float] | None:
    """Return a column and its mean, if its distance from zero is what stopped the descent.

    In a linear model that hides some directions, and in `a*exp(k*t)` it puts a out of range.
    """
    objective = outcome.objective
    if (abs(np.log10(abs(outcome.theta[outcome.theta != 0]))) > _MAX_EXPONENT).any():
        return _furthest_from_zero(objective.sample(2048))
    if len(outcome.theta) > MAX_PARAMETERS or not structure_of(objective.graph).is_linear:
        return None
    # The rank of the columns alone: without the penalty, and where no row's loss has gone flat.
    sample = replace(objective.sample(2048), penalty=Penalty(None, objective.parameters))
    has_boundary = structure_of(objective.graph).has_domain_boundary
    theta = outcome.theta if has_boundary else np.zeros_like(outcome.theta)
    for name in sample.model.shapes.keys() - sample.model.levels.keys():
        column = sample.rows.columns[name]
        if not isinstance(column, np.ndarray) or (column == column[0]).all(0).any():
            continue
        mean = column.mean(0)
        offset = np.where(abs(mean) > _FAR_FROM_ZERO * column.std(0), mean, 0)
        if offset.any():
            columns = {**sample.rows.columns, name: column - offset.astype(column.dtype)}
            shifted = sample.on(Rows(columns, sample.count))
            if _rank(shifted, theta) > _rank(sample, theta):
                return name, offset.flat[abs(offset).argmax()]
    return None


def _furthest_from_zero(sample: Objective) -> tuple[str, float] | None:
    """Return the input whose mean is most standard deviations from zero, if far, and that mean."""
    columns = {name: sample.rows.columns[name] for name in plain_inputs(sample)}
    distances = {name: abs(x.mean()) / x.std() for name, x in columns.items() if x.std() > 0}
    name = max(distances, key=distances.__getitem__, default=None)
    return (name, columns[name].mean()) if name and distances[name] > _FAR_IN_EXPONENT else None


def _rank(objective: Objective, theta: np.ndarray) -> int:
    outcome = minimise(replace(objective, visits=[0]), theta, DescentOptions(0.0, 1, native=False))
    if outcome.ending is Ending.NOT_FINITE:
        return 0
    spectrum, resolution = _spectrum(outcome, np.ones(len(theta), bool))
    return int(spectrum.resolved(resolution).sum())
