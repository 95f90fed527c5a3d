"""The rows of a fit: numeric columns of one length, in memory or mapped from disk."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
lazy import scipy.sparse

from downslope.data.scratch import allocate

_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True)
class Rows:
    """Each column is a NumPy array with the rows first, or a CSR matrix."""

    columns: Mapping[str, Any]
    count: int
    locate: Callable[[int], str] = field(default="row {}".format, repr=False)  # For messages.

    is_local: ClassVar[bool] = True  # Otherwise each pass over them is a round over a cluster.

    def each(self, function: Callable[[Rows], Any]) -> list[Any]:
        """Return the function of each piece of the rows, wherever that lives."""
        return [function(self)]

    def folded(self, function: Callable[[Rows], Any], combine: Callable[..., Any]) -> Any:
        """Return `combine(*self.each(function))`, without gathering the results in one place."""
        return function(self)

    def mapped(self, function: Callable[[Rows], Rows]) -> Rows:
        """Return rows whose pieces are the function of these, each with as many rows as before."""
        return function(self)

    def take(self, positions: np.ndarray) -> Rows:
        taken = {name: _take(column, positions) for name, column in self.columns.items()}
        return Rows(taken, len(positions))

    def scattered(self, most: int) -> Rows:
        """Return at most so many rows, in order, from all over: the same ones every time."""
        return self if self.count <= most else self.take(scattered_positions(self.count, most))


def scattered_positions(count: int, most: int) -> np.ndarray:
    most = min(most, count)
    jitter = np.arange(most) ** 2 * 0.6180339887498949 % 1  # Does not resonate with periods.
    edges = np.arange(most + 1) * count // most
    return edges[:-1] + (jitter * np.diff(edges)).astype(np.intp)


def is_sparse(column: object) -> bool:
    return type(column).__module__.startswith("scipy.sparse")


def row_slices(column: np.ndarray, rows: int) -> Iterator[slice]:
    """Cover `rows` rows in pieces whose temporaries stay small."""
    length = max(1, _CHUNK_CELLS // max(math.prod(column.shape[1:]), 1))
    return (slice(start, start + length) for start in range(0, rows, length))


def _take(column: Any, positions: np.ndarray) -> Any:
    if is_sparse(column):
        return column[positions]
    taken = allocate((len(positions), *column.shape[1:]), column.dtype)
    for part in row_slices(column, len(positions)):
        taken[part] = column[positions[part]]
    return taken


def as_csr(matrix: Any, name: str) -> Any:
    """Return a sparse matrix by rows, checked so that generated code can trust its indices."""
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise ValueError(f"The sparse matrix {name!r} must have rows and columns of real numbers.")
    try:
        matrix = _well_formed(matrix)  # SciPy's conversions trust the indices too.
        if type(matrix) is not scipy.sparse.csr_array:
            is_by_rows, matrix = matrix.format == "csr", scipy.sparse.csr_array(matrix)
            matrix = matrix if is_by_rows else _well_formed(matrix)
    except ValueError as error:
        raise ValueError(f"The sparse matrix {name!r} is malformed: {error}.") from None
    if matrix.dtype.itemsize > 8:
        matrix = matrix.astype(np.float64)
    for part in ("data", "indices", "indptr"):
        setattr(matrix, part, np.ascontiguousarray(getattr(matrix, part)))
    return matrix


def _well_formed(matrix: Any) -> Any:
    """Return a shallow copy, since SciPy's checks can prune what they check."""
    if matrix.format == "coo":
        return type(matrix)((matrix.data, matrix.coords), matrix.shape)
    if matrix.format == "lil" and [*map(len, matrix.rows)] != [*map(len, matrix.data)]:
        raise ValueError("a row has more values than positions, or fewer")
    if hasattr(matrix, "indptr"):
        # SciPy skips this test if the last pointer is zero, and its own can overflow.
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("indptr must never decrease")
        matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
        # As unsigned numbers, negative positions are huge, so one pass does for SciPy's two.
        highest = matrix.indices.view(f"u{matrix.indices.itemsize}").max(initial=0)
        matrix.check_format(full_check=matrix.format != "csr" or highest >= matrix.shape[1])
    return matrix


def rows_where(test: np.ufunc, column: Any) -> np.ndarray:
    """Return the rows that hold an entry for which `test`, `np.isnan` or `np.isinf`, is true."""
    values = column.data if is_sparse(column) else column
    found = [np.empty(0, np.intp)]
    for part in row_slices(values, len(values)) if values.dtype.kind == "f" else ():
        hits = test(values[part])
        found.append(part.start + np.flatnonzero(hits.any(axis=tuple(range(1, hits.ndim)))))
    positions = np.concatenate(found)
    if is_sparse(column):
        return np.unique(np.searchsorted(column.indptr, positions, "right") - 1)
    return positions


def looks_finite(column: Any) -> bool:
    """Test quickly for NaN and infinity. Huge numbers may fail the test too."""
    values = column.data if is_sparse(column) else column
    if values.dtype.kind != "f":
        return True
    # Not by BLAS, whose threads ignore `threads=`, and deadlock if another thread forks.
    return bool(np.isfinite(np.einsum(values, range(values.ndim), ())))
