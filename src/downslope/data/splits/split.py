"""What every way of dividing data among fits provides."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from downslope.data.splits.keys import Keys

type RowSelection = slice | np.ndarray
"""Rows, numbered through all the fits: those of the first fit, then those of the second..."""


class Part(NamedTuple):
    """Some rows, in the form that `ds.fit` takes."""

    data: Any
    by_row: dict[str, Any]  # `y`, `weights` and their like: arrays, column names or constants.


class Split(Protocol):
    @property
    def keys(self) -> Keys: ...

    @property
    def edges(self) -> np.ndarray:
        """Fit `i` has the rows from `edges[i]` up to `edges[i + 1]`."""

    def part(self, rows: RowSelection) -> Part:
        """Return these rows. A slice must cover whole fits."""

    def any_row(self) -> Part:
        """Return one row, without working out which fit each row belongs to."""


def blocks(edges: np.ndarray, rows: int) -> Iterator[slice]:
    """Cover the fits with runs that have at most `rows` rows, or else one fit."""
    first, count = 0, len(edges) - 1
    while first < count:
        stop = max(int(np.searchsorted(edges, edges[first] + rows, "right")) - 1, first + 1)
        yield slice(first, stop)
        first = stop


def is_constant(value: object) -> bool:
    """Return whether a keyword's value is a column's name or one number, and so holds no rows."""
    if value is None or isinstance(value, str):
        return True
    return not value.shape if hasattr(value, "shape") else not hasattr(value, "__len__")
