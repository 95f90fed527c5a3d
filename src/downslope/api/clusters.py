"""k-means on an array or on a table's columns, and new rows' places among the centres."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from downslope.api.fit import Fit
from downslope.api.problem import Problem
from downslope.data.categories import Categories, listing
from downslope.data.inputs import as_table
from downslope.data.rows import Rows, as_csr, is_sparse
from downslope.data.scratch import allocate
from downslope.data.tables import MemoryTable, Table
from downslope.data.threads import reading_with
from downslope.data.units import Unit
from downslope.graph.nodes import ONE, Node, column
from downslope.methods.kmeans.lloyd import Lloyd
from downslope.methods.kmeans.model import CENTRES, NearestCentre
from downslope.methods.kmeans.points import nearest, point_of
from downslope.problem.definitions import column_named
from downslope.problem.engines import Engine, Pass
from downslope.problem.partitions import is_dask, lazily, whole_rows
from downslope.problem.reading import WEIGHTS


def cluster(
    data: Any,
    k: int,
    columns: Sequence[str] | None = None,
    weights: Any = None,
    missing: str = "raise",
    seed: int = 0,
    threads: int | None = None,
    **keywords: Any,
) -> Fit:
    """Find the `k` centres nearest to the rows. They are `params["centres"]`, one to a row.

    Args:
        data: A matrix, dense or sparse; a table, a path or a glob; or a Dask array or frame.
        columns: A table's coordinates. By default, every column of numbers but the weights.
        weights, missing: As for `Problem`.
        seed, threads, keywords: As for `Problem.fit`.
    """
    if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
        raise ValueError(f"The number of clusters must be a whole number from 1 up, not {k!r}.")
    with reading_with(threads):
        data, columns, width = _read(data, columns, weights)
        problem = k_means(data, np.zeros((k, width)), columns, weights=weights, missing=missing)
    return problem.fit(Lloyd("k-means++"), seed=seed, threads=threads, **keywords)


def _read(data: Any, columns: Any, weights: Any) -> tuple[Any, list[str] | None, int]:
    """The data, the names of its coordinates if it has any, and their number."""
    columns = [columns] if isinstance(columns, str) else columns
    # A Dask frame has a made-up sample of its kind, which shows the columns that hold text.
    shown = getattr(data, "_meta_nonempty", None) if is_dask(data) else data
    table = as_table(shown, () if columns is None else list(columns))
    if table is not None:
        if columns is None:
            table = _WholeTable(table)
            columns = table.numbers_besides(weights)
        names = _checked_columns(table, columns)
        return data if is_dask(data) else table, names, len(names)
    if columns is not None:
        raise TypeError("columns names the columns of a table, but the data is not one.")
    if np.ndim(data) != 2 or not np.shape(data)[1]:
        raise ValueError(f"The data needs rows and columns, but has shape {np.shape(data)}.")
    return data, None, np.shape(data)[1]


class _WholeTable(MemoryTable):
    """Every column, read once: only their content tells which hold numbers."""

    def __init__(self, table: Table) -> None:
        self.table, self.found = table, table.read(table.names)
        super().__init__(self.found, table.names)

    def locate(self, row: int) -> str:
        return self.table.locate(row)

    def unit(self, name: str) -> Unit | None:
        return self.table.unit(name)

    def numbers_besides(self, weights: Any) -> list[str]:
        taken = self.match(weights) if isinstance(weights, str) else None
        return [x for x in self.names if x != taken and not isinstance(self.found[x], Categories)]


def _checked_columns(table: Table, columns: Sequence[str]) -> list[str]:
    names = [column_named(str(name), table, "columns") for name in columns]
    if not names:
        raise ValueError(f"No column of numbers was chosen among {listing(table.names)}.")
    if len(set(names)) < len(names):
        raise ValueError(f"columns names {max(names, key=names.count)!r} twice.")
    return names


def k_means(
    data: Any, centres: np.ndarray, columns: Sequence[str] | None = None, **options: Any
) -> Problem:
    """The problem of moving `centres` to the rows. `options` are those of `Problem`."""
    model = NearestCentre(columns)
    return Problem(model, one_entry_each(data), init={CENTRES: centres}, loss="model", **options)


def one_entry_each(data: Any) -> Any:
    """A sparse matrix may store a cell in several pieces, whose squares do not add up."""
    if is_dask(data) and is_sparse(data._meta):
        return whole_rows(data).map_blocks(one_entry_each, meta=data._meta)
    if not is_sparse(data):
        return data
    data = as_csr(data, "X")
    if not data.has_canonical_format:
        data = data.copy()
        data.sum_duplicates()
    return data


def labels(fit: Fit, data: Any, threads: int | None = None) -> np.ndarray:
    """Each row's nearest centre, counted from 0. A row with a missing value gives -1."""
    if is_dask(data):
        return lazily(partial(labels, Fit(fit.result), threads=1), data, (), np.int32)
    rows, missing = fit.result.model.read(one_entry_each(data))
    found = Measure(rows, fit.params[CENTRES], Engine(True, threads=threads)).labels()
    if missing is not None:
        found[missing] = -1
    return found


class Measure:
    """Rows against some centres, by the arithmetic that a fit uses."""

    def __init__(self, rows: Rows, centres: np.ndarray, engine: Engine) -> None:
        self.rows, self.engine = rows, engine
        point = point_of(rows, list(rows.columns))
        self.nearest = nearest(point, len(centres))
        origin = point.origin(lambda nodes: Pass(engine, nodes, rows)({}), rows.count)
        self.values = {"centres": centres, "origin": origin}

    def labels(self) -> np.ndarray:
        return self._by_row(self.nearest.label, np.int32)

    def distances(self, dtype: Any) -> np.ndarray:
        return self._by_row(self.nearest.distances, dtype)

    def inertia(self, weights: np.ndarray | None, labels: np.ndarray | None = None) -> float:
        """The weighted sum of squared distances from the nearest centres. Fills in `labels`."""
        rows, weight = self.rows, ONE
        if weights is not None:
            rows, weight = Rows({**rows.columns, WEIGHTS: weights}, rows.count), column(WEIGHTS)
        nodes, out = self.nearest.labelling(self.nearest.totals(weight), labels)
        return float(Pass(self.engine, nodes, rows, out)(self.values)[1])

    def _by_row(self, node: Node, dtype: Any) -> np.ndarray:
        out = allocate((self.rows.count, *node.shape), dtype)
        Pass(self.engine, [node], self.rows, [out])(self.values)
        return out
