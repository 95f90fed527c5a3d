"""One row as a point in the graph. Dense and sparse rows answer the same questions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.graph import build
from downslope.graph.nodes import Node, Shape, variable
from downslope.graph.tracer import SparseRows, Traced
from downslope.methods.clusters.model import coordinates
from downslope.problem.untraced import input_node


def given(name: str, *shape: int) -> Traced:
    return Traced(variable(name, shape))


def entry(table: Traced, *positions: Node) -> Traced:
    """`table[positions]`, for positions that are in range by construction."""
    rest = table.node.shape[len(positions) :]
    mapping = tuple(map(build.along, (*positions, *range(len(rest)))))
    shape = build.broadcast_shape([rest, *(each.shape for each in positions)])
    return Traced(build.view(table.node, mapping, shape))


def binned(values: Traced, shape: Shape, *positions: Node) -> Node:
    """The sums over rows, each row's values being added at its positions."""
    mapping = tuple(map(build.along, (*positions, *range(len(shape) - len(positions)))))
    return build.scatter([(values.node, mapping)], shape, over_rows=True)


@dataclass(frozen=True)
class DensePoint:
    """Works with differences from the nearest centre, so that an offset costs no digits."""

    node: Node

    @property
    def width(self) -> int:
        return self.node.shape[0]

    def distances(self, centres: Traced) -> Traced:
        return ((Traced(self.node) - centres) ** 2).sum(1)

    def offset(self, centres: Traced, label: Node) -> Traced:
        """From the `anchors`."""
        return Traced(self.node) - entry(centres, label)

    def distance(self, centres: Traced, label: Node) -> Traced:
        return (self.offset(centres, label) ** 2).sum()

    @property
    def positions(self) -> tuple[Node, ...]:
        """The coordinates that an offset has, if not all."""
        return ()

    def anchors(self, centres: np.ndarray, origin: Any) -> Any:
        return centres


@dataclass(frozen=True)
class SparsePoint:
    """Works with differences from an origin, which is zero wherever a row may store nothing."""

    name: str
    width: int

    @property
    def positions(self) -> tuple[Node, ...]:
        return (SparseRows(self.name, self.width).positions,)

    @property
    def stored(self) -> Traced:
        return Traced(SparseRows(self.name, self.width).values)

    def distances(self, centres: Traced) -> Traced:
        origin, rows = given("origin", self.width), SparseRows(self.name, self.width)
        offset = self.stored - entry(origin, rows.positions)
        rows.values, shifted = offset.node, centres - origin
        products = Traced((rows @ shifted.T).node)
        return np.maximum((offset**2).sum() - 2 * products + (shifted**2).sum(1), 0)  # type: ignore[return-value]

    def offset(self, centres: Traced, label: Node) -> Traced:
        return self.stored - entry(given("origin", self.width), *self.positions)

    def distance(self, centres: Traced, label: Node) -> Traced:
        return entry(self.distances(centres), label)

    def anchors(self, centres: np.ndarray, origin: Any) -> Any:
        return origin


Point = DensePoint | SparsePoint


def point_of(rows: Rows, names: list[str]) -> Point:
    first = rows.columns[names[0]]
    if is_sparse(first):
        return SparsePoint(names[0], first.shape[1])
    inputs = [Traced(input_node(name, rows.columns[name]), 0) for name in names]
    return DensePoint(build.convert(coordinates(inputs).node, "float"))
