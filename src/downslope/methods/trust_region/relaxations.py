"""Smooth objectives whose optima tend to one that Newton's steps cannot reach directly.

Each has widths, which are run-time values, and becomes the true objective as they vanish.
"""

from dataclasses import replace
from typing import override

import numpy as np

from downslope.graph.nodes import Node, ancestry, dependents, variable
from downslope.graph.rewrite import rebuild, substitute
from downslope.graph.tracer import Traced, lift
from downslope.methods.smoothing import SAMPLE_ROWS, smooth_switch, widths_holding, with_smooth_loss
from downslope.problem.objective import Objective
from downslope.problem.structure import branches

SHRINKING = 4  # Most rows within a width stay there when it shrinks by this much.
_BARRIER = variable("barrier")


class Relaxation:
    """The widths stop shrinking at `floor`. If that `is_reached`, it gives the true objective."""

    is_reached = False

    def __init__(self, widths: np.ndarray) -> None:
        self.widths, self.floor = widths, 1e-15 * widths

    @property
    def is_at_floor(self) -> bool:
        return bool((self.widths <= self.floor).all())

    def relaxed(self, objective: Objective) -> Objective:
        raise NotImplementedError

    def shrink(self, theta: np.ndarray, rows: int) -> None:
        self.widths = np.maximum(self.widths / SHRINKING, self.floor)


class SmoothedLoss(Relaxation):
    """A loss with parabolas in its corners, at first so wide that nearly all rows lie on them."""

    def __init__(self, objective: Objective, theta: np.ndarray) -> None:
        self.sample = objective.sample(SAMPLE_ROWS)
        own_width = objective.graph.loss.smoothing_width
        super().__init__(np.maximum(widths_holding(self.sample, theta, 0.9), own_width))
        self.floor, self.is_reached = np.maximum(self.floor, own_width), own_width > 0
        self.is_wide = True

    @override
    def relaxed(self, objective: Objective) -> Objective:
        return with_smooth_loss(objective, self.widths)

    @override
    def shrink(self, theta: np.ndarray, rows: int) -> None:
        """While the residuals fall faster than the widths, the widths follow them."""
        super().shrink(theta, rows)
        if self.is_wide or self.is_reached:
            ample = widths_holding(self.sample, theta, min(0.5, max(0.1, 20 * len(theta) / rows)))
            self.is_wide = bool((ample < self.widths).any())
            self.widths = np.clip(ample, self.floor, self.widths)


class SmoothedPenalty(Relaxation):
    """A penalty of the user's with parabolas in its corners. `theta` shows its arguments' size."""

    def __init__(self, objective: Objective, theta: np.ndarray) -> None:
        super().__init__(np.array(0.1))
        penalty, corners = objective.penalty, penalty_corners(objective)
        gaps = [(pair[0] - pair[1]).node if (pair := branches(x)) else x for x in corners]
        self.sizes = np.array([abs(gap).max() or 1.0 for gap in penalty.evaluate(gaps, theta)])
        self.variable = variable("penalty's smoothing widths", self.sizes.shape)
        new: dict[Node, Node] = {}
        for old in ancestry([penalty.own]):
            node = new[old] = rebuild(old, new)
            if old in corners:
                width, sides = Traced(self.variable)[corners.index(old)], branches(node)
                root = (Traced(node.inputs[0]) + width**2) ** 0.5
                new[old] = smooth_switch(node, sides, width) if sides else root.node
        self.own = new[penalty.own]

    @override
    def relaxed(self, objective: Objective) -> Objective:
        widths, penalty = self.widths * self.sizes, objective.penalty
        return replace(
            objective,
            penalty=penalty.with_own(self.own, {self.variable: widths}),
            variables={**objective.variables, self.variable.detail: widths},
        )


def penalty_corners(objective: Objective) -> list[Node]:
    """Return the nonsmooth nodes of the user's own penalty. A length has a corner at zero."""
    if not objective.penalty.own_slopes:
        return []
    order = ancestry([objective.penalty.own])
    moving = dependents(order, objective.parameters.variables)
    kinds = ("absolute", "maximum", "minimum", "sqrt")
    return [x for x in order if x in moving and x.kind == "map" and x.detail in kinds]


class Barrier(Relaxation):
    """A logarithmic barrier: a fraction of a count keeps each rate off the domain's boundary."""

    def __init__(self) -> None:
        super().__init__(np.array(0.1))

    @override
    def relaxed(self, objective: Objective) -> Objective:
        graph, margin = objective.graph, Traced(_BARRIER)
        low, high = graph.loss.domain
        inside = lift(np.minimum(np.maximum(Traced(graph.target), low + margin), high - margin))
        (loss,) = substitute([graph.unweighted], {graph.target: inside.node})
        variables = {**objective.variables, _BARRIER.detail: self.widths}
        return replace(objective, graph=replace(graph, unweighted=loss), variables=variables)
