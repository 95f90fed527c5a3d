"""Where a large model starts, when `init` is missing, symmetric, or far from the data's scale."""

from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import constant
from downslope.graph.rewrite import substitute
from downslope.methods.schedule_free.tables import indexed_axes
from downslope.methods.starts.multistart import known_start
from downslope.problem.objective import Objective
from downslope.problem.parameters.layout import Parameter, Parameters
from downslope.problem.penalties import Penalty

_SHARED_ROWS = 4096
_JITTER = 0.1  # Of a scale: enough to leave a saddle in a few steps, too little to spoil a start.
_MIN_RANDOM = 16  # Fewer entries cannot be told from values that were chosen.


def shared_start(objective: Objective, seed: int) -> np.ndarray:
    """Return a start in which a parameter without `init` has its best single value throughout."""
    layout, graph = objective.parameters, objective.traced or objective.graph
    start, given = layout.start.copy(), layout.inputs(layout.start)
    unknown = {
        node: layout.slices[each.name]
        for each, node in zip(layout.moving, layout.variables, strict=True)
        if np.isnan(given[node.detail]).any()
    }
    if not unknown:
        return start
    names = [each.name for each in layout.moving if layout.slices[each.name] in unknown.values()]
    bounds = {
        name: (layout.low[entries].min(), layout.high[entries].max())
        for name, entries in zip(names, unknown.values(), strict=True)
    }
    shared = Parameters([Parameter(name) for name in names], {}, bounds, {})
    ties = {node: constant(given[node.detail]) for node in layout.variables if node not in unknown}
    for node, number in zip(unknown, shared.variables, strict=True):
        ties[node] = build.broadcast(number, node.shape)
    prediction, loss = substitute([graph.prediction, graph.unweighted], ties)
    tied = replace(
        objective.sample(_SHARED_ROWS),
        model=replace(objective.model, parameters=shared),
        graph=replace(graph, variables=shared.variables, prediction=prediction, unweighted=loss),
        penalty=Penalty(None, shared),
        variables=objective.shared_inputs(),
        traced=None,
    )
    for entries, value in zip(unknown.values(), known_start(tied, seed), strict=True):
        start[entries] = value
    return np.clip(start, layout.low, layout.high)


def _arrays(layout: Parameters) -> list[slice]:
    return [layout.slices[each.name] for each in layout.moving if each.size > 1]


def without_symmetry(
    objective: Objective, theta: np.ndarray, scales: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Perturb constant arrays, whose entries would otherwise get equal gradients for ever."""
    layout, moved = objective.parameters, theta.copy()
    for array in _arrays(layout):
        if np.ptp(theta[array]) == 0:
            moved[array] += _JITTER * scales[array] * rng.uniform(-1, 1, array.stop - array.start)
    moved = np.clip(moved, layout.low, layout.high)
    if np.array_equal(moved, theta):
        return theta
    # An entry that no row uses, such as that of a user without ratings, keeps its start.
    in_use = replace(objective, penalty=Penalty(None, layout)).gradient(moved) != 0
    tables = indexed_axes(objective.graph)
    for each, node in zip(layout.moving, layout.variables, strict=True):
        if tables[node]:
            entries = layout.slices[each.name]
            moved[entries] = np.where(in_use[entries], moved[entries], theta[entries])
    return moved


def without_random_draws(layout: Parameters, theta: np.ndarray) -> np.ndarray:
    """Return theta with zeros for the arrays that look like noise around zero."""
    cleared = theta.copy()
    for array in _arrays(layout):
        values = theta[array]
        is_centred = abs(values.mean()) < 4 * values.std() / np.sqrt(len(values))
        if is_centred and len(values) >= _MIN_RANDOM:
            cleared[array] = 0
    return np.clip(cleared, layout.low, layout.high)
