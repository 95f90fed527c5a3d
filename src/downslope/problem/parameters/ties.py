"""Parameters that follow from the others, as graphs. `tying` makes them from what users give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from downslope.graph.gradient import jacobian
from downslope.graph.interpret import evaluate
from downslope.graph.nodes import Node


@dataclass(frozen=True)
class Ties:
    """Solvers see a tied entry as a fixed one, whose value the model never uses.

    Attributes:
        rules: By the name that is tied, its formula, or its function if no formula spells that.
        nodes: The whole value of each declared parameter that has a tied entry.
        positions: Those of the tied entries among all values: theta, and then the fixed ones.
        all_values: The input of `tied_values`, with a row for each point.
    """

    rules: Mapping[str, str | Callable[..., Any]]
    nodes: Mapping[str, Node]
    positions: np.ndarray
    all_values: Node
    tied_values: Node

    def fill_in(self, values: np.ndarray) -> np.ndarray:
        """Set the tied entries among all values, which lie along the last axis, in place."""
        values[..., self.positions] = self._evaluate(self.tied_values, values)
        return values

    def gradients(self, values: np.ndarray) -> np.ndarray:
        """Return the tied entries' derivatives in all values, of shape (..., tied, all)."""
        return self._evaluate(self._jacobian, values)

    def chained(self, slopes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return gradients that took the tied entries as independent, by the chain rule.

        Both arrays have the points first.
        """
        flat = slopes.reshape(len(values), -1, values.shape[-1]).copy()
        through, flat[..., self.positions] = flat[..., self.positions], 0
        with np.errstate(invalid="ignore"):
            terms = through[..., None] * self.gradients(values)[:, None]
        return (flat + np.where(through[..., None] == 0, 0, terms).sum(2)).reshape(slopes.shape)

    @cached_property
    def _jacobian(self) -> Node:
        return jacobian(self.tied_values, [self.all_values])[0]

    def _evaluate(self, node: Node, values: np.ndarray) -> np.ndarray:
        points = values.reshape(-1, values.shape[-1])
        (found,) = evaluate([node], {self.all_values: points.T})
        by_point = np.broadcast_to(np.moveaxis(found, -1, 0), (len(points), *node.shape))
        return by_point.reshape(values.shape[:-1] + node.shape)
