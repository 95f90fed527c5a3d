"""Optima that Newton's steps cannot reach directly: in a penalty's corner, or against a wall.

Each is the limit of those of smooth objectives, which are solved one after another.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from downslope.graph.nodes import Node, ancestry, dependents
from downslope.graph.rewrite import rebuild, substitute
from downslope.graph.tracer import Traced, lift
from downslope.methods.newton.kinks import parabola, sides_of
from downslope.methods.newton.ladder import Solver
from downslope.methods.newton.trust_region import Goal, Outcome
from downslope.problem.objective import Objective

_SHARES = 0.1 ** np.arange(1, 13)  # Of a corner's size, or of one count: how far it is relaxed.
_EXACT, _NEAR = 1e-10, 1e-6  # Shares of the loss that the relaxing may cost.


def approach(
    objective: Objective, relaxed: Iterator[Objective], theta: np.ndarray, solve: Solver, goal: Goal
) -> Outcome:
    """Converged only if a relaxed objective was solved that is all but the true one there."""
    sound = None
    for each in relaxed:
        outcome = solve(each, theta, goal)
        if outcome.verdict != "converged":
            break
        theta = outcome.point.theta
        loss = objective.value(theta)
        cost = abs(each.value(theta) - loss)
        sound = outcome if cost <= _NEAR * abs(loss) else None
        if cost <= _EXACT * abs(loss):
            break
    return sound or outcome


def penalty_corners(objective: Objective) -> list[Node]:
    """A square root counts: that of a length has a corner at zero."""
    if not objective.penalty.own_slopes:
        return []
    order = ancestry([objective.penalty.own])
    moving = dependents(order, objective.parameters.variables)
    kinds = ("absolute", "maximum", "minimum", "sqrt")
    return [x for x in order if x in moving and x.kind == "map" and x.detail in kinds]


def with_round_penalties(objective: Objective, theta: np.ndarray) -> Iterator[Objective]:
    """`theta` shows how large the values that meet in each corner are."""
    penalty, corners = objective.penalty, penalty_corners(objective)
    gaps = [(pair[0] - pair[1]).node if (pair := sides_of(x)) else x for x in corners]
    sizes = [abs(gap).max() or 1.0 for gap in penalty.evaluate(gaps, theta)]
    for share in _SHARES:
        new: dict[Node, Node] = {}
        for old in ancestry([penalty.own]):
            node = new[old] = rebuild(old, new)
            if old in corners:
                width, sides = share * sizes[corners.index(old)], sides_of(node)
                inner = Traced(node.inputs[0])
                new[old] = (
                    parabola(node, sides, width) if sides else (inner + width**2) ** 0.5
                ).node
        yield replace(objective, penalty=penalty.with_own(new[penalty.own]))


def has_walls(objective: Objective) -> bool:
    """A row that counts nothing pulls its rate down to zero, beyond which there is no loss."""
    return objective.graph.loss.name in ("poisson", "bernoulli")


def with_barriers(objective: Objective) -> Iterator[Objective]:
    """A small fraction of a count in such rows keeps their rates off zero."""
    graph = objective.graph
    for share in _SHARES:
        highest = 1 - share if graph.loss.name == "bernoulli" else np.inf
        inside = lift(np.minimum(np.maximum(Traced(graph.target), share), highest))
        (loss,) = substitute([graph.unweighted], {graph.target: inside.node})
        yield replace(objective, graph=replace(graph, unweighted=loss))
