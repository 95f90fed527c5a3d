"""Finds starting values for one fit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, minimise_many
from downslope.problem.models.solver_limit import solvers_limited
from downslope.problem.objective import Objective
from downslope.problem.rows.reading import TARGET
from downslope.problem.structure import structure_of
lazy from downslope.methods.starts.datasets import Datasets
lazy from downslope.methods.starts.groups import group_index, pooled_start, search_by_group
lazy from downslope.methods.starts.many import SAMPLE_ROWS, Search
lazy from downslope.methods.starts.roles import traced_roles
lazy from downslope.methods.starts.samples import closer_look
lazy from downslope.methods.trust_region.sampling import Freezer

_SMALL_SAMPLE_ROWS = 512
_MIN_TO_LOOK_CLOSER = 2  # Times the sample: with fewer rows, all of them show little more.


class Start(NamedTuple):
    theta: np.ndarray
    rival: np.ndarray | None = None  # A different minimum that fits about as well.
    was_searched: bool = False  # For every entry.


def known_start(objective: Objective, seed: int) -> np.ndarray:
    """Return the start, with a value found for each entry that has none."""
    return find_start(objective, seed).theta


def find_start(objective: Objective, seed: int) -> Start:
    """Return what `known_start` does, with what else the search found."""
    layout = objective.parameters
    unknown = np.isnan(layout.start)
    if not unknown.any():
        has_intercept = layout.size and layout.moving[0].role == "intercept"
        return Start(_inside_domain(objective) if has_intercept else layout.start)
    theta = np.clip(np.nan_to_num(layout.start), layout.low, layout.high)
    if structure_of(objective.graph).is_linear and _is_valid(objective, theta):
        return Start(theta)
    rng = np.random.default_rng(seed)
    if layout.size > MAX_PARAMETERS and group_index(objective) is None:
        with np.errstate(all="ignore"):
            return Start(pooled_start(objective, rng) if objective.model.indexed_by else theta)
    found = search(objective, theta, unknown, rng)
    if found is None:
        if objective.calls_python:  # An error of the model's own says more than its NaN does.
            ones = np.where(unknown, 1.0, theta).clip(layout.low, layout.high)
            rows = objective.sample(SAMPLE_ROWS).rows
            with solvers_limited():
                objective.model.checked_call(rows, layout.arguments(ones))
        names = dict.fromkeys(np.array(objective.model.entry_names())[unknown].tolist())
        raise ValueError(
            f"No starting values were found at which the model and its {objective.model.loss} loss "
            f"are finite. Give {', '.join(names)} in init."
        )
    return found._replace(was_searched=bool((unknown | (layout.low == layout.high)).all()))


@np.errstate(all="ignore")
def _inside_domain(objective: Objective) -> np.ndarray:
    """Return the start, with another intercept if `linear(...)` is outside the loss's domain there.

    With the coefficients at zero, an intercept that suits a sample suits every row.
    """
    layout = objective.parameters
    if _is_valid(objective, layout.start):
        return layout.start
    is_intercept = np.arange(layout.size) < layout.moving[0].size
    sample = objective.sample(_SMALL_SAMPLE_ROWS, native=False)
    mean = np.mean(sample.rows.columns.get(TARGET, 1.0))
    linked = mean, 1 / mean, np.log(mean)  # By the identity, inverse and log links.
    tries = [np.where(is_intercept, x, layout.start).clip(layout.low, layout.high) for x in linked]
    return min([layout.start, *tries], key=lambda theta: np.fmin(sample.value(theta), np.inf))


def _is_valid(objective: Objective, theta: np.ndarray) -> bool:
    graph = objective.graph
    return (graph.loss.is_convex and not structure_of(graph).has_domain_boundary) or bool(
        np.isfinite(objective.sample(256, native=False).value(theta))
    )


@solvers_limited()
def search(
    objective: Objective,
    theta: np.ndarray,
    unknown: np.ndarray,
    rng: np.random.Generator,
    max_visits: float = np.inf,
) -> Start | None:
    """Return the best point found by guessing the `unknown` entries, if any is finite.

    It stops when `Objective.visits` reaches `max_visits`.
    """
    if objective.traced:
        objective = replace(objective, graph=objective.traced)
    start = np.where(unknown, np.nan, theta)

    def search_on(rows: Objective) -> tuple[Search, Start | None]:
        done = Search(Datasets.of(rows), start[None], rng, max_visits).run()
        (best,) = done.solutions()
        return done, None if np.isnan(best).any() else Start(best, done.rival())

    with np.errstate(all="ignore"):
        if (index := group_index(objective)) is not None:
            best = search_by_group(objective, index, start, rng, max_visits)
            if best is not None or len(theta) > MAX_PARAMETERS:
                return Start(theta if best is None else best)
        sample = objective.sample(max(_sample_rows(objective), 8 * len(theta)))
        done, found = search_on(sample)
        if found is None or sample.count == objective.count:
            return found
        is_large = objective.count >= _MIN_TO_LOOK_CLOSER * sample.count
        is_regular = done.multistart.best["is_regular"].all()  # A peak on one row of noise is not.
        if (
            is_large
            and done.multistart.ruggedness
            and (not is_regular or _may_be_noise(sample, found.theta, unknown))
        ):
            _, other = search_on(closer_look(objective, sample, found.theta))
            if other and not objective.value(found.theta) <= objective.value(other.theta):
                found = other
        return Start(found.theta)  # All the rows may well tell a sample's rivals apart.


def _sample_rows(objective: Objective) -> int:
    """Return more rows where they are cheap, and where the model has peaks or waves to resolve."""
    if objective.calls_python:
        return _SMALL_SAMPLE_ROWS
    roles = traced_roles(objective.graph, ())
    return SAMPLE_ROWS if roles.positions or roles.is_periodic.any() else _SMALL_SAMPLE_ROWS


def _may_be_noise(sample: Objective, theta: np.ndarray, guessed: np.ndarray) -> bool:
    """Return whether the sample says so little of a guess that it may have missed a feature."""
    (point,) = minimise_many(sample, theta[None], DescentOptions(0.0, 1))
    if point["is_exact"] or point["ending"] == Ending.NOT_FINITE:
        return False
    errors = point["dispersion"] ** 0.5 / (point["sensitivity"] + point["is_unused"])
    vague = point["is_unused"] | Freezer(sample).beyond_linear_range(theta, errors)
    return bool((vague & guessed).any())
