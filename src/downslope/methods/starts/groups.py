"""Finds starting values for parameters with an entry for each group of rows, group by group."""

from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node
from downslope.graph.rewrite import substitute
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.starts.datasets import Datasets
from downslope.methods.starts.many import SAMPLE_ROWS, Search, roles_of, search_each
from downslope.methods.starts.projection import Projection
from downslope.methods.starts.samples import with_smoothing
from downslope.methods.trust_region.descent import DescentOptions
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.parameters.layout import Parameter, Parameters
from downslope.problem.penalties import Penalty

_MAX_ROWS = 1 << 20
_JOINT = DescentOptions(0.1, 25, first_radius=1.0)


def group_index(objective: Objective) -> str | None:
    """Return the column that indexes every array among the parameters, if there is such a one."""
    model = objective.model
    arrays = [each for each in model.parameters.moving if each.shape]
    indexes = {model.indexed_by.get(each.name) for each in arrays}
    if len(indexes) != 1 or model.mixes_rows or any(len(each.shape) > 1 for each in arrays):
        return None
    (index,) = indexes
    # With a second categorical input, as in skill[home] - skill[away], groups may share rows.
    return index if list(model.levels) == [index] else None


def search_by_group(
    objective: Objective, index: str, start: np.ndarray, rng: np.random.Generator, max_visits: float
) -> np.ndarray | None:
    """Return the best of several tries, each with the shared parameters fixed at a likely value.

    Those values come from fits of single groups, and from one fit of all the groups together.
    """
    sample, layout = objective.sample(max(_MAX_ROWS, 64 * len(start))), objective.parameters
    codes = sample.rows.columns[index].ravel()
    groups, lengths = np.unique(codes, return_counts=True)
    is_shared = np.array([not each.shape for each in layout.moving])
    firsts = np.array([layout.slices[each.name].start for each in layout.moving])
    entries = firsts + np.where(
        is_shared, 0, groups[:, None].astype(int)
    )  # Of theta, for each group.
    pooled = _pooled(sample.on(sample.rows.take(codes.argsort(kind="stable"))))
    data = Datasets(pooled, lengths, layout.low[entries], layout.high[entries])
    data = data.gathered(np.arange(len(groups)), data.spans, SAMPLE_ROWS).sorted()
    roles, starts = roles_of(data, rng), start[entries]

    def assembled(solutions: np.ndarray) -> np.ndarray:
        theta = np.nan_to_num(start, nan=1.0)
        theta[entries] = solutions
        return theta.clip(layout.low, layout.high)

    def with_shared(values: np.ndarray) -> np.ndarray:
        low, high = (np.where(is_shared, values, x) for x in (data.low, data.high))
        fixed = replace(data, low=low, high=high)
        return assembled(
            search_each(fixed, np.where(is_shared, values, starts), rng, max_visits, roles)
        )

    apart = search_each(data, starts, rng, max_visits, roles)
    if np.isnan(apart).all():
        return None
    if not is_shared.any():
        return None if np.isnan(apart).any() else assembled(apart)
    likely = [np.nanmedian(apart, axis=0)]
    if np.isnan(starts[0, is_shared]).any():
        common = np.where(np.isnan(starts).any(0), np.nan, starts[0])
        together = Search(
            Datasets.of(pooled.sample(SAMPLE_ROWS)), common[None], rng, max_visits, roles
        ).run()
        likely += [together.solutions()[0], *np.nanquantile(apart, [0.1, 0.9], axis=0)]
        if (rival := together.rival()) is not None:
            likely.append(rival)
    else:
        likely = [starts[0]]
    whole = with_smoothing(Datasets.of(sample))

    def polished(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fits = np.zeros(len(thetas), int)
        if layout.size > MAX_PARAMETERS or objective.visits[0] >= max_visits:
            return Projection(whole, np.zeros(layout.size, bool)).evaluated(fits, thetas)
        outcomes = whole.descend(fits, thetas, _JOINT)
        return outcomes["theta"], outcomes["total"]

    thetas, totals = polished(np.array([with_shared(x) for x in likely if np.isfinite(x).all()]))
    if not totals.min() < np.inf:
        return None
    best = thetas[totals.argmin()]
    (again,), (total,) = polished(with_shared(best[entries[0]])[None])
    return again if total <= totals.min() + 1e-3 * abs(totals.min()) else best


def pooled_start(objective: Objective, rng: np.random.Generator) -> np.ndarray:
    """Return a start in which the unknown entries of each array share their best single value."""
    layout, pooled = objective.parameters, _pooled(objective.sample(SAMPLE_ROWS))
    parts = [layout.start[layout.slices[each.name]] for each in layout.moving]
    (found,) = (
        Search(Datasets.of(pooled), np.array([[x.mean() for x in parts]]), rng).run().solutions()
    )
    shared = np.nan_to_num(found).repeat([len(x) for x in parts])
    return np.where(np.isnan(layout.start), shared, layout.start).clip(layout.low, layout.high)


def _pooled(objective: Objective) -> Objective:
    """Return the objective with one number in place of each array, and no penalty."""
    layout = objective.parameters
    slices = {each.name: layout.slices[each.name] for each in layout.moving}
    bounds = {x: (layout.low[own].min(), layout.high[own].max()) for x, own in slices.items()}
    numbers = Parameters([Parameter(name) for name in slices], {}, bounds, {})
    return replace(
        objective,
        model=replace(objective.model, parameters=numbers),
        graph=_pooled_graph(objective.graph, numbers.variables),
        penalty=Penalty(None, numbers),
        variables=objective.shared_inputs(),
    )


@graph_cache
def _pooled_graph(graph: RowGraph, numbers: tuple[Node, ...]) -> RowGraph:
    pairs = zip(graph.variables, numbers, strict=True)
    replacements = {array: build.broadcast(number, array.shape) for array, number in pairs}
    prediction, loss = substitute([graph.prediction, graph.unweighted], replacements)
    return replace(graph, variables=numbers, prediction=prediction, unweighted=loss)
