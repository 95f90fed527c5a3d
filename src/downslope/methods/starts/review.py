"""Checks the end of a descent for what the gradient cannot show: a flat fit, or a jump."""

from dataclasses import replace
from operator import mul
from typing import NamedTuple

import numpy as np

from downslope.data.messages import listing
from downslope.data.rows import Rows
from downslope.graph.nodes import ancestry
from downslope.methods.trust_region.descent import DescentOptions
from downslope.problem.objective import Objective
from downslope.problem.rows.reading import row_weight
from downslope.problem.structure import structure_of
lazy from downslope.methods.starts.datasets import Datasets
lazy from downslope.methods.starts.many import AS_GOOD, SAMPLE_ROWS, roles_of
lazy from downslope.methods.starts.projection import Projection
lazy from downslope.methods.starts.roles import can_jump
lazy from downslope.methods.starts.samples import MAX_SORTED_ROWS
lazy from downslope.methods.starts.thresholds import Threshold, place_thresholds

_MIN_SIGNIFICANCE = 5  # Standard errors from zero, with the other entries fixed.
_CHANCE_GAIN = 2  # Dispersions for each parameter: what fitting noise alone may gain.
_REFITS = 3
_REFIT = DescentOptions(0.02, 150, first_radius=1.0)


def has_insignificant_entry(record: np.void) -> bool:
    """Return whether some parameter might be zero. Every fit asks, so it takes a microsecond."""
    signals = map(mul, record["theta"].tolist(), record["sensitivity"].tolist(), strict=True)
    return not min(map(abs, signals)) > _MIN_SIGNIFICANCE * float(record["dispersion"]) ** 0.5


def is_like_a_constant(objective: Objective, rows: Rows, record: np.void) -> bool:
    """Return whether a nonlinear model's minimum on these rows gains no more than noise would."""
    if not has_insignificant_entry(record):
        return False
    graph, structure = objective.graph, structure_of(objective.graph)
    if not structure.has_target or structure.is_linear or structure.has_layers:
        return False
    margin = _CHANCE_GAIN * len(record["theta"]) * record["dispersion"]
    if graph.loss.is_quadratic and graph.target.kind == "input" and rows.is_local:
        y = rows.columns[graph.target.detail]
        if y.ndim == 1 and y.dtype == float and y.size <= SAMPLE_ROWS:
            weighted = y * (row_weight(rows.columns) / objective.mean_weight)
            return bool(weighted @ y - weighted.sum() ** 2 / len(y) < record["total"] + margin)
    data, theta = Datasets.of(objective.on(rows).sample(SAMPLE_ROWS)), record["theta"][None]
    fitted = data.evaluate(graph.prediction, theta).reshape(*graph.prediction.shape, -1)
    level = np.broadcast_to(fitted.mean(-1, keepdims=True), fitted.shape)
    losses = graph.weighted(graph.unweighted)
    own, flat = (data.evaluate(losses, theta, {graph.prediction: x}).sum() for x in (fitted, level))
    return bool((flat - own) * rows.count / data.objective.count < margin)


class FixedAtJumps(NamedTuple):
    """A point with entries that have no gradient, and the objective with those fixed."""

    theta: np.ndarray
    objective: Objective
    notes: list[str]


def settled_thresholds(objective: Objective, theta: np.ndarray, seed: int) -> FixedAtJumps | None:
    """Return the best thresholds near `theta`, if the model has some that the data locate."""
    if not (objective.calls_python or structure_of(objective.graph).has_nonsmooth_model):
        return None
    if not objective.rows.is_local or objective.count > MAX_SORTED_ROWS:
        return None
    traced = replace(objective, graph=objective.traced or objective.graph)
    roles = roles_of(Datasets.of(traced.sample(SAMPLE_ROWS // 4)), np.random.default_rng(seed))
    layout = objective.parameters
    is_fixed = roles.is_threshold & (layout.low < layout.high)
    if not is_fixed.any():
        return None
    data, first = Datasets.of(traced), np.zeros(1, int)
    project = Projection(data, roles.is_linear)
    if not data.objective.calls_python:  # One that the model also computes with has a slope.
        (point,) = data.descend(first, theta[None], DescentOptions(0.0, 1))
        if not point["is_unused"][is_fixed].all():
            return None
    for _ in range(_REFITS):
        before = theta[is_fixed]
        (point,) = data.descend(
            first, place_thresholds(project, roles, theta[None]), _REFIT, is_fixed
        )
        theta = point["theta"]
        if (theta[is_fixed] == before).all():
            break
    notes, margin = [], AS_GOOD * point["dispersion"] + 1e-12 * point["magnitude"]
    for entry in np.flatnonzero(is_fixed).tolist():
        ends = Threshold(project, roles, entry).interval(theta, margin)
        if ends is None or point["total"] == np.inf:
            return None
        notes.append(
            f"{objective.model.entry_names()[entry]} lies between the rows at {ends[0]:.12g} and "
            f"{ends[1]:.12g}. The model jumps there, so it has no standard error."
        )
    return FixedAtJumps(theta, _with_fixed(objective, theta, is_fixed), notes)


def fixed_at_jumps(objective: Objective, theta: np.ndarray) -> FixedAtJumps | None:
    """Fix the entries in which the model jumps, as in `x % period`, after a stalled descent."""
    graph, layout = objective.traced or objective.graph, objective.parameters
    stepped = set(ancestry(filter(can_jump, ancestry([graph.prediction]))))
    is_fixed = np.repeat([x in stepped for x in graph.variables], structure_of(graph).sizes)
    is_fixed &= layout.low < layout.high
    if not is_fixed.any():
        return None
    names = listing(np.array(objective.model.entry_names())[is_fixed].tolist())
    note = f"The minimum lies at a jump of the model, so there is no standard error for {names}."
    return FixedAtJumps(theta, _with_fixed(objective, theta, is_fixed), [note])


def _with_fixed(objective: Objective, theta: np.ndarray, is_fixed: np.ndarray) -> Objective:
    layout = objective.parameters
    low, high = (np.where(is_fixed, theta, x) for x in (layout.low, layout.high))
    return objective.with_parameters(low=low, high=high, is_bounded=True)
