"""Losses with corners, such as |r|: round them off, then sharpen them until it makes no odds."""

from dataclasses import replace
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node, ancestry, dependents, variable
from downslope.graph.rewrite import rebuild
from downslope.graph.tracer import Traced
from downslope.methods.newton.surface import Surface
from downslope.methods.newton.trust_region import Goal, Outcome, minimise
from downslope.problem.losses import Huber, huber
from downslope.problem.objective import Objective, RowGraph

WIDTHS = "corner widths"
_SHARPENING = 4  # Most rows within a corner stay there when it narrows by this much.
_SAMPLE = 4096
_NEGLIGIBLE = 1e-7  # Of the loss.


def sides_of(node: Node) -> tuple[Traced, Traced] | None:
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


@graph_cache
def is_piecewise_linear(graph: RowGraph) -> bool:
    """Whether the loss has corners, and a slope that changes nowhere else."""
    if not any(map(sides_of, _loss_nodes(graph))):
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
        or sides_of(x)
        or (x.kind == "reduce" and x.detail.how != "sum")
        for x in moving
    )


def starts_rounded(graph: RowGraph) -> bool:
    """Huber's loss counts: with a small delta, it is an absolute loss with a narrow corner."""
    return isinstance(graph.loss, Huber) or is_piecewise_linear(graph)


def parabola(node: Node, sides: tuple[Traced, Traced], width: Any) -> Any:
    """A corner, rounded where its sides are within `width`. It has no tie of its own at zero."""
    exact, gap, middle = Traced(node), sides[0] - sides[1], (sides[0] + sides[1]) / 2
    upward: Any = -1 if node.detail == "minimum" else 1
    if node.detail == "where":
        upward = np.where(exact >= middle, 1, -1)
    return np.where(abs(gap) < width, middle + upward * (gap**2 / width + width) / 4, exact)


@graph_cache
def rounded(graph: RowGraph) -> tuple[RowGraph, tuple[Node, ...]]:
    """The graph with each corner a parabola within its width, and the distances from them."""
    if isinstance(graph.loss, Huber):
        residual, width = (
            Traced(graph.prediction) - Traced(graph.target),
            Traced(variable(WIDTHS, (1,)))[0],
        )
        widened = huber(residual, width).sum() * (graph.loss.delta / width)
        return replace(graph, unweighted=widened.node), (abs(residual).node,)
    nodes, choices_count = _loss_nodes(graph), is_piecewise_linear(graph)
    corners = [x for x in nodes if sides_of(x) and (x.detail != "where" or choices_count)]
    widths = Traced(variable(WIDTHS, (max(len(corners), 1),)))
    new = {node: node for node in ancestry([graph.unweighted])}
    gaps: list[Node] = []
    for node in nodes:
        if node.type == "float":  # Conditions keep their exact arguments.
            new[node] = rebuild(node, new)
        if node in corners and (exact := sides_of(node)) and (sides := sides_of(new[node])):
            new[node] = parabola(new[node], sides, widths[len(gaps)]).node
            gaps.append(abs(exact[0] - exact[1]).node)
    return replace(graph, unweighted=build.reshape(new[graph.unweighted], ())), tuple(gaps)


class Sharpening:
    """Solves batch after batch, each time with corners as narrow as its rows can tell."""

    def __init__(self, objective: Objective, theta: np.ndarray) -> None:
        self.graph, self.gaps = rounded(objective.graph)
        self.sample = objective.sample(_SAMPLE, native=False)
        self.delta = getattr(objective.graph.loss, "delta", 0.0)
        self.widths = np.maximum(self.widths_holding(theta, 0.9), self.delta)
        self.is_wide = True
        self.narrowest = np.maximum(1e-15 * self.widths, self.delta)

    def widths_holding(self, theta: np.ndarray, share: float) -> np.ndarray:
        """The widths within which this share of the rows lies."""
        gaps = [each[each > 0] for each in self.sample.by_row(self.gaps, theta)]
        return np.array([np.quantile(x, share) if x.size else 1.0 for x in gaps] or [1.0])

    def surface(self, objective: Objective, widths: np.ndarray) -> Surface:
        return Surface(replace(objective, graph=self.graph), False, **{WIDTHS: widths})

    def __call__(self, objective: Objective, theta: np.ndarray, goal: Goal) -> Outcome:
        surface = self.surface(objective, self.widths)
        rough = replace(
            goal, distance=max(goal.distance / 30, 1e-3), most_steps=min(goal.most_steps, 200)
        )
        previous, sound = None, None
        while True:
            is_narrowest = (self.widths <= self.narrowest).all()
            outcome = minimise(surface, theta, goal if is_narrowest and self.delta else rough)
            if outcome.verdict in ("not finite", "interrupted", "unbounded") or (
                is_narrowest and self.delta
            ):
                return outcome
            theta, loss = outcome.point.theta, objective.value(outcome.point.theta)
            # The rounding changes the loss by about as much as it costs in the true objective.
            cost = abs(outcome.point.loss - loss)
            if outcome.verdict == "converged" and cost <= _NEGLIGIBLE * abs(loss):
                sound = outcome
            if outcome.verdict != "converged" and sound is not None:  # Rounding error has won.
                return sound
            if is_narrowest or (
                cost <= _allowed_cost(objective, goal) * abs(loss)
                and (goal.distance > 0.1 or not self.delta)
            ):
                return outcome
            is_regular = self.narrow(theta, objective)
            surface.variables[WIDTHS] = self.widths
            theta, previous = (
                self.next_start(objective, theta, previous if is_regular else None, loss),
                theta,
            )

    def narrow(self, theta: np.ndarray, objective: Objective) -> bool:
        """Returns whether it was by the usual factor, and not at once to what the rows allow."""
        usual = self.widths / _SHARPENING
        ample = min(0.5, max(0.1, 20 * len(theta) / objective.count))
        allowed = self.widths_holding(theta, ample) if self.delta or self.is_wide else usual
        self.is_wide = bool((allowed < usual).any())
        self.widths = np.maximum(np.minimum(usual, allowed), self.narrowest)
        return bool((self.widths == usual).all())

    @staticmethod
    def next_start(
        objective: Objective, theta: np.ndarray, previous: np.ndarray | None, loss: float
    ) -> np.ndarray:
        """While the same rows lie within the corners, the optimum is linear in the width."""
        if previous is None:
            return theta
        guess = theta + (theta - previous) / _SHARPENING
        guess = np.clip(
            guess * (guess * theta > 0), objective.parameters.low, objective.parameters.high
        )
        return guess if objective.value(guess) < loss else theta


def _allowed_cost(objective: Objective, goal: Goal) -> float:
    """Relative to the loss: a batch's own noise, or else far less than a standard error."""
    if goal.distance > 0.1:
        return objective.parameters.size / objective.count
    return min(1e-8, 1e-3 / objective.count) if objective.count > 10_000 else 1e-11
