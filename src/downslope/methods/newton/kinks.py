"""Losses with corners, such as |r|: round them off, then sharpen them until it makes no odds."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from downslope.graph import build
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node, ancestry, dependents, variable
from downslope.graph.rewrite import rebuild
from downslope.graph.tracer import Traced
from downslope.methods.newton.surface import Surface
from downslope.methods.newton.trust_region import Goal, Outcome, minimise
from downslope.problem.objective import Objective, RowGraph

WIDTHS = "corner widths"
_SHARPENING = 4  # Most rows within a corner stay there when it narrows by this much.
_SAMPLE = 4096


def _sides(node: Node) -> tuple[Traced, Traced] | None:
    """Two values of which this node is the larger, or the smaller."""
    if node.kind == "map" and node.detail in ("absolute", "maximum", "minimum", "where"):
        *_, last = values = [Traced(source) for source in node.inputs]
        return (last, -last) if len(values) == 1 else (values[-2], last)
    return None


def _loss_nodes(graph: RowGraph) -> list[Node]:
    """Those between the prediction and the loss; for a model that is its own loss, all."""
    sources = graph.variables if graph.loss.target == "none" else [graph.prediction]
    order = ancestry([graph.unweighted], lambda node: node not in sources)
    moving = dependents(order, sources)
    return [node for node in order if node in moving and node not in sources]


@lru_cache(maxsize=256)
def is_piecewise_linear(graph: RowGraph) -> bool:
    """Whether the loss has corners, and a slope that changes nowhere else."""
    if not any(map(_sides, _loss_nodes(graph))):
        return False
    sources = graph.variables if graph.loss.target == "none" else (graph.prediction,)
    steps = lambda x: x.type != "float" or (x.kind == "map" and x.detail == "sign")  # noqa: E731
    smooth = ancestry(
        gradient(graph.unweighted, sources), lambda x: not steps(x) and x not in sources
    )
    return set(sources).isdisjoint(smooth)


def has_corners(graph: RowGraph) -> bool:
    """Anywhere, the model included."""
    order = ancestry([graph.unweighted])
    moving = dependents(order, graph.variables)
    return any(
        x.type != "float"
        or x.kind == "opaque"
        or _sides(x)
        or (x.kind == "reduce" and x.detail.how != "sum")
        for x in moving
    )


@lru_cache(maxsize=64)
def rounded(graph: RowGraph) -> tuple[RowGraph, tuple[Node, ...]]:
    """The graph with each corner a parabola within its width, and the distances from them."""
    nodes, choices_count = _loss_nodes(graph), is_piecewise_linear(graph)
    corners = [x for x in nodes if _sides(x) and (x.detail != "where" or choices_count)]
    widths = Traced(variable(WIDTHS, (max(len(corners), 1),)))
    new = {node: node for node in ancestry([graph.unweighted])}
    gaps = []
    for node in nodes:
        if node.type == "float":  # Conditions keep their exact arguments.
            new[node] = rebuild(node, new)
        if node in corners:
            first, second = _sides(node) or ()
            gaps.append(abs(first - second).node)
            first, second = _sides(new[node]) or (first, second)
            width, exact = widths[len(gaps) - 1], Traced(new[node])
            # Written without corners of its own, whose slopes would be those of a tie.
            gap, middle = first - second, (first + second) / 2
            upward = (
                1
                if node.detail in ("absolute", "maximum")
                else -1
                if node.detail == "minimum"
                else np.where(exact >= middle, 1, -1)
            )
            new[node] = np.where(
                abs(gap) < width, middle + upward * (gap**2 / width + width) / 4, exact
            ).node
    return replace(graph, unweighted=build.reshape(new[graph.unweighted], ())), tuple(gaps)


class Sharpening:
    """Solves batch after batch, each time with corners as narrow as its rows can tell."""

    def __init__(self, objective: Objective, theta: np.ndarray, exact: bool = False) -> None:
        self.graph, self.gaps = rounded(objective.graph)
        self.sample, self.exact = objective.sample(_SAMPLE, native=False), exact
        widest = self.widths_holding(theta, 0.9)
        self.widths, self.narrowest = widest, 1e-15 * widest

    def widths_holding(self, theta: np.ndarray, share: float) -> np.ndarray:
        """The widths within which this share of the rows lies."""
        gaps = [each[each > 0] for each in self.sample.by_row(self.gaps, theta)]
        return np.array([np.quantile(x, share) if x.size else 1.0 for x in gaps] or [1.0])

    def surface(self, objective: Objective, widths: np.ndarray) -> Surface:
        return Surface(replace(objective, graph=self.graph), self.exact, **{WIDTHS: widths})

    def __call__(self, objective: Objective, theta: np.ndarray, goal: Goal) -> Outcome:
        size, count = len(theta), objective.count
        # The rounding adds to the loss about as much as it costs in the true objective.
        if goal.distance > 0.1:
            allowed = size / count
        else:
            allowed = min(1e-8, 1e-3 / count) if count > 10_000 else 1e-11
        surface, previous = self.surface(objective, self.widths), None
        rough = replace(goal, distance=max(goal.distance / 30, 1e-3))
        while True:
            outcome = minimise(surface, theta, rough)
            if outcome.verdict in ("not finite", "interrupted", "unbounded"):
                return outcome
            theta, loss = outcome.point.theta, objective.value(outcome.point.theta)
            if (
                abs(outcome.point.loss - loss) <= allowed * abs(loss)
                or (self.widths <= self.narrowest).all()
            ):
                return outcome
            self.widths = surface.variables[WIDTHS] = self.widths / _SHARPENING
            # While the same rows lie within the corners, the optimum is linear in the width.
            guess, previous = (
                (None if previous is None else theta + (theta - previous) / _SHARPENING),
                theta,
            )
            if guess is not None:
                guess = np.clip(
                    guess * (guess * theta > 0), objective.parameters.low, objective.parameters.high
                )
                theta = guess if objective.value(guess) < loss else theta
