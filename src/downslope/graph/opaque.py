"""What opaque nodes call: functions of arrays that have their rows first.

A function's derivatives are another opaque node, its *jet*, of shape `(1 + k, *shape)`: the value
and then the derivatives in k directions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np

from downslope.graph import build
from downslope.graph.differences import EPSILON, ForwardDifferences, by_entries, by_rows
from downslope.graph.nodes import Coordinate, Node, ancestry
from downslope.graph.rewrite import substitute

type RowFunction = Callable[..., np.ndarray]

FORWARD_WILL_DO = "forward differences will do"
"""A run-time input which says that slopes need only half of a float's digits."""


class ColumnFunction(ABC):
    """A function of whole columns, with an exact forward derivative. Equal ones compare equal."""

    shares_work: ClassVar[bool] = False  # Whether one node should have all the derivatives.

    @property
    def mixes_rows(self) -> bool:
        return True

    @abstractmethod
    def function(self, *args: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def tangent(self, node: Node, tangents: Sequence[Node | None]) -> Node:
        """Return the node's derivatives in k directions, given those of the inputs that vary.

        Each has the shape `(k, *shape)`.
        """


@dataclass(frozen=True, eq=False)
class Opaque:
    """A function that is called as it is, and differentiated by differences.

    Attributes:
        step: A relative step. None adapts the steps to the function.
        bounds: For some arguments, by position, the limits that no step may cross.
        exact: For some arguments, a function that gives the derivatives, with their axes last.
        noise: The relative error of the function's values, if it is known to exceed rounding.
        base: The function of which this is a jet.
        forward: Makes the same function by `ForwardDifferences`, given its `in_chunks`. That
            one takes the array for its result first.
    """

    function: RowFunction
    per_row: Sequence[bool]
    step: float | None = None
    bounds: Mapping[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    exact: Mapping[int, RowFunction] = field(default_factory=dict)
    noise: float = EPSILON
    mixes_rows: bool = False
    base: Opaque | None = None
    forward: Callable[[bool], Callable[..., None]] | None = None
    _jets: dict[tuple[int, int], Opaque] = field(default_factory=dict, init=False)

    def slopes(self, node: Node, position: int) -> Node:
        """Return the node's derivatives in each entry of one input, of shape `(k, *shape)`."""
        key = position, int(node.per_row)
        jet = self._jets.get(key) or self._jets.setdefault(key, self._jet(*key))
        shape = (1 + node.inputs[position].size, *node.shape)
        return after_first(build.opaque(jet, node.inputs, shape))

    def _jet(self, position: int, axis: int) -> Opaque:
        """Return the function that also gives the derivatives in one argument.

        `axis` is where the jet's own axis goes: after the rows, if there are any.
        """
        low, high = self.bounds.get(position, (-np.inf, np.inf))

        def of_one(args: Sequence[np.ndarray]) -> RowFunction:
            function, later = partial(self.function, *args[:position]), args[position + 1 :]
            return (lambda to: function(to, *later)) if later else function

        def call(method: RowFunction, *args: np.ndarray) -> np.ndarray:
            return method(of_one(args), np.array(args[position], np.float64)).swapaxes(0, axis)

        def given(*args: np.ndarray) -> np.ndarray:
            value = np.array(self.function(*args))[..., None]
            slopes = self.exact[position](*args).reshape(*value.shape[:-1], -1)
            return np.moveaxis(np.concatenate([value, slopes], -1), -1, axis)

        def fill(method: ForwardDifferences, out: np.ndarray, *args: np.ndarray) -> None:
            method(of_one(args), np.array(args[position], np.float64), out.swapaxes(0, axis))

        def forward(in_chunks: bool) -> Callable[..., None]:
            return partial(fill, ForwardDifferences(low, high, self.noise, in_chunks))

        jet = partial(Opaque, per_row=self.per_row, bounds=self.bounds, base=self)
        jet = partial(jet, step=self.step, mixes_rows=self.mixes_rows)
        if position in self.exact:
            return jet(given)
        if self.per_row[position]:
            return jet(partial(call, partial(by_rows, step=self.step)))
        is_precise = not self.step and self.noise == EPSILON
        central = partial(by_entries, low=low, high=high, step=self.step, noise=self.noise)
        return jet(partial(call, central), forward=forward if is_precise else None)


def _along_first(node: Node, first: Coordinate, lead: tuple[int, ...]) -> Node:
    rest = node.shape[1:]
    mapping = (first, *(build.along(len(lead) + axis) for axis in range(len(rest))))
    return build.view(node, mapping, lead + rest)


def after_first(jet: Node) -> Node:
    """Return `jet[1:]`."""
    return _along_first(jet, Coordinate(1, ((0, 1),)), (jet.shape[0] - 1,))


def jet_of(value: Node, tangent: Node) -> Node:
    return build.concatenate([build.reshape(value, (1, *value.shape)), tangent], 0)


def _is_jet_of(jet: Node, node: Node) -> bool:
    """Return whether `jet[0]` is the node. A jet's inputs are the node's, or their jets."""
    return getattr(jet.detail, "base", None) == node.detail and all(
        wide is x or wide.inputs[:1] == (build.reshape(x, (1, *x.shape)),)
        for wide, x in zip(jet.inputs, node.inputs, strict=True)
    )


def with_values_from_jets(roots: Sequence[Node]) -> list[Node]:
    """Return the same roots, in which no function is called for a value that a jet has too."""
    calls = [node for node in ancestry(roots) if node.kind == "opaque"]
    for node in calls:
        for jet in calls:
            if _is_jet_of(jet, node):
                value = _along_first(jet, Coordinate(), ())
                return with_values_from_jets(substitute(roots, {node: value}))
    return list(roots)
