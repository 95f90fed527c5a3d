"""Leaves out the columns of a wide sparse matrix that hold nothing, as most do after hashing."""

from typing import Any

import numpy as np

from downslope.data.rows import is_sparse

_MIN_WIDTH = 1024  # So few columns cost little, used or not.


class UsedColumns:
    """The columns in which the rows, or some dense points such as centres, are not all zero.

    A step's cost is in proportion to the parameters, and no step moves those of the others.
    """

    def __init__(self, X: Any, points: np.ndarray | None = None, fewest: int = _MIN_WIDTH) -> None:
        self.width = X.shape[1]
        self.kept: np.ndarray | None = None
        if not is_sparse(X) or self.width <= fewest:
            return
        used: Any = np.zeros(self.width, bool) if points is None else points.any(0)
        used[X.indices] = True
        count = int(np.count_nonzero(used))
        padded = max(1 << count.bit_length(), _MIN_WIDTH)  # Each width is compiled for.
        if padded < self.width:
            used[np.flatnonzero(~used[:padded])[: padded - count]] = True
            self.kept = np.flatnonzero(used)

    def narrow(self, matrix: Any) -> Any:
        if self.kept is None:
            return matrix
        if not is_sparse(matrix):
            return matrix[:, self.kept]
        places = np.empty(self.width, matrix.indices.dtype)
        places[self.kept] = np.arange(len(self.kept))
        parts = matrix.data, places[matrix.indices], matrix.indptr
        return type(matrix)(parts, (matrix.shape[0], len(self.kept)))

    def widen(self, matrix: Any) -> Any:
        if self.kept is None:
            return matrix
        shape = (matrix.shape[0], self.width)
        if is_sparse(matrix):
            return type(matrix)((matrix.data, self.kept[matrix.indices], matrix.indptr), shape)
        wide = np.zeros(shape, matrix.dtype)
        wide[:, self.kept] = matrix
        return wide
