"""One row as a point in the graph. Dense and sparse rows answer the same questions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.graph import build
from downslope.graph.nodes import ONE, Node, Shape, variable
from downslope.graph.sparse_rows import SparseRows
from downslope.graph.tracer import Traced, lift
from downslope.methods.kmeans.model import coordinates
from downslope.problem.tracing.untraced import input_node

Sums = Callable[[Sequence[Node]], list[np.ndarray]]


def given(name: str, *shape: int) -> Traced:
    return Traced(variable(name, shape))


def entry(table: Traced, *positions: Node) -> Traced:
    """Return `table[positions]`, for positions that are in range by construction."""
    rest = table.node.shape[len(positions) :]
    shape = build.broadcast_shape([rest, *(each.shape for each in positions)])
    return Traced(build.view(table.node, _place(positions, len(rest)), shape))


def binned(values: Traced, shape: Shape, *positions: Node) -> Node:
    """Return sums over rows, each row's values being added at its positions."""
    place = _place(positions, len(shape) - len(positions))
    return build.scatter([(values.node, place)], shape, over_rows=True)


def _place(positions: Sequence[Node], whole_axes: int) -> tuple:
    return (*map(build.along, positions), *map(build.along, range(whole_axes)))


@dataclass(frozen=True)
class DensePoint:
    """A dense row, measured from its nearest centre, so that a large offset costs no digits."""

    node: Node
    positions: tuple[Node, ...] = ()  # It has every coordinate.

    @property
    def width(self) -> int:
        return self.node.shape[0]

    def distances(self, centres: Traced) -> Traced:
        return ((Traced(self.node) - centres) ** 2).sum(1)

    def offset(self, centres: Traced, label: Node) -> Traced:
        return Traced(self.node) - entry(centres, label)

    def distance(self, centres: Traced, label: Node) -> Traced:
        return (self.offset(centres, label) ** 2).sum()

    def origin(self, sums: Sums, count: int) -> None:
        return None


@dataclass(frozen=True)
class SparsePoint:
    """A sparse row, measured from an origin that leaves it sparse."""

    name: str
    width: int

    @property
    def positions(self) -> tuple[Node, ...]:
        return (SparseRows(self.name, self.width).positions,)

    def distances(self, centres: Traced) -> Traced:
        offset, shifted = self.offset(), centres - given("origin", self.width)
        moved = SparseRows(self.name, self.width)
        moved.values = offset.node
        products = Traced((moved @ shifted.T).node)
        return lift(np.maximum((offset**2).sum() - 2 * products + (shifted**2).sum(1), 0))

    def offset(self, *_: Traced | Node) -> Traced:
        return self._stored() - entry(given("origin", self.width), *self.positions)

    def distance(self, centres: Traced, label: Node) -> Traced:
        return entry(self.distances(centres), label)

    def origin(self, sums: Sums, count: int) -> np.ndarray:
        """Return the mean of each column that has no zeros: only those can have a large offset."""
        values = (self._stored(), self._stored() != 0)
        total, filled = sums([binned(each, (self.width,), *self.positions) for each in values])
        return np.where(filled == count, total / count, 0)

    def _stored(self) -> Traced:
        return Traced(SparseRows(self.name, self.width).values)


RowPoint = DensePoint | SparsePoint


def point_of(rows: Rows, names: Sequence[str]) -> RowPoint:
    first = rows.columns[names[0]]
    if is_sparse(first):
        return SparsePoint(names[0], first.shape[1])
    return _dense_point(*(input_node(name, rows.columns[name]) for name in names))


@lru_cache(maxsize=64)
def _dense_point(*inputs: Node) -> DensePoint:
    matrix = coordinates([Traced(each, 0) for each in inputs])
    return DensePoint(build.convert(matrix.node, "float"))


@dataclass(frozen=True, eq=False)
class Nearest:
    """A point's relation to the variable "centres"."""

    label: Node
    offset: Traced
    squared_distance: Traced
    distances: Node  # From every centre, and not squared.

    def totals(self, weight: Node) -> tuple[Node, ...]:
        """Return the sums of each cluster's weight, and of the loss."""
        return _totals(self, weight)

    def labelling(
        self, sums: tuple[Node, ...], labels: np.ndarray | None
    ) -> tuple[tuple[Node, ...], list[np.ndarray]]:
        """Return the outputs and arrays of a pass that also fills in `labels`, if there are any."""
        return (sums, []) if labels is None else ((*sums, self.label), [labels])


@lru_cache(maxsize=64)
def _totals(own: Nearest, weight: Node) -> tuple[Node, ...]:
    loss = Traced(weight) * own.squared_distance
    return binned(Traced(weight), own.distances.shape, own.label), build.total(loss.node)


@lru_cache(maxsize=64)
def nearest(point: RowPoint, k: int) -> Nearest:
    centres = given("centres", k, point.width)
    squares = point.distances(centres)
    # The argmin of one value would be a constant, and so have no rows.
    label = squares.argmin(0).node if k > 1 else build.apply("clamp", squares[0].node, ONE)
    return Nearest(
        label, point.offset(centres, label), point.distance(centres, label), (squares**0.5).node
    )
