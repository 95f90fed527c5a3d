"""The graph: array-valued nodes that describe the work for one row.

A node's shape leaves the row axis out; `per_row` says whether its value differs between rows.
Nodes are interned, so equal expressions are one object and identity is equality.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

Shape = tuple[int, ...]
Kind = Literal["input", "constant", "map", "view", "reduce", "scatter", "opaque"]
Type = Literal["float", "index", "bool"]

ENTRIES = -1
"""The extent of the axis over a sparse row's stored entries, which differs between rows."""

DTYPES: dict[Type, type] = {"float": np.float64, "index": np.int64, "bool": np.bool_}


class Node:
    """One array in a graph. `detail` holds what its kind needs: a name, an operation, axes."""

    __slots__ = ("__weakref__", "detail", "inputs", "is_heavy", "kind", "per_row", "shape", "type")

    kind: Kind
    detail: Any
    inputs: tuple[Node, ...]
    shape: Shape
    type: Type
    per_row: bool
    is_heavy: bool  # It keeps alive a large constant, or a user's function.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> np.ndarray:
        """A constant's array."""
        return np.frombuffer(self.detail, DTYPES[self.type]).reshape(self.shape)

    @property
    def over_rows(self) -> bool:
        """Whether this node adds up the rows of a batch."""
        return self.kind in ("reduce", "scatter") and self.detail.over_rows

    def __reduce__(self) -> tuple:
        return make, (self.kind, self.detail, self.inputs, self.shape, self.type, self.per_row)

    def __repr__(self) -> str:
        label = self.detail if self.kind in ("input", "map") else ""
        return f"<{self.kind} {label} {self.shape}{' per row' if self.per_row else ''}>"


class Coordinate(NamedTuple):
    """A position along one axis: an offset plus multiples of loop axes and of index nodes."""

    offset: int = 0
    terms: tuple[tuple[Any, int], ...] = ()  # An axis or an index, and its multiplier.


IndexMap = tuple[Coordinate, ...]
"""Where in an array each position of a loop reads or writes: a coordinate for each axis."""


class Reduction(NamedTuple):
    how: Literal["sum", "min", "max", "argmin", "argmax"]
    axes: tuple[int, ...]
    over_rows: bool = False
    upper: bool = False  # A symmetric matrix: entries below the diagonal may be left out.


class Scattering(NamedTuple):
    mappings: tuple[IndexMap, ...]  # One for each of the leading inputs.
    over_rows: bool = False
    tiles: bool = False  # Every entry is written exactly once, as in a concatenation.


_LARGEST_LIGHT_BYTES = 1 << 15
_interned: WeakValueDictionary[tuple, Node] = WeakValueDictionary()
_interning = threading.RLock()


def _renew_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it may be gone."""
    global _interning
    _interning = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def make(
    kind: Kind, detail: Any, inputs: tuple[Node, ...], shape: Shape, type: Type, per_row: bool
) -> Node:
    key = (kind, detail, inputs, shape, type, per_row)
    known = _interned.get(key)
    if known is not None:
        return known
    node = Node()
    node.kind, node.detail, node.inputs, node.shape, node.type, node.per_row = key
    is_large = kind == "constant" and len(detail) > _LARGEST_LIGHT_BYTES
    node.is_heavy = is_large or kind == "opaque" or any(source.is_heavy for source in inputs)
    with _interning:
        return _interned.setdefault(key, node)


def variable(name: str, shape: Shape = (), type: Type = "float") -> Node:
    """Return an input that all rows share: a parameter, a learning rate."""
    return make("input", name, (), shape, type, False)


def column(name: str, shape: Shape = (), type: Type = "float") -> Node:
    """Return an input read from the data, of `shape` for each row."""
    return make("input", name, (), shape, type, True)


def constant(value: object, type: Type = "float") -> Node:
    array: np.ndarray = np.asarray(value, DTYPES[type])
    return make("constant", array.tobytes(), (), array.shape, type, False)


ROW_COUNT = variable("rows in batch", type="index")
STEP = variable("steps taken", type="index")
ZERO, ONE = constant(0), constant(1)


def ancestry(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return the roots and all they depend on, inputs first, in an order fixed by the graph."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter is None or enter(node):
                stack.extend((source, False) for source in reversed(node.inputs))
    return order


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Return the `sources`, and the nodes of an ancestry that depend on them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found
