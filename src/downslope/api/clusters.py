"""k-means on an array or on a table's columns."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from downslope.api.fit import Fit
from downslope.api.problem import Problem
from downslope.data.categories import Categories
from downslope.data.inputs import as_table
from downslope.data.messages import listing
from downslope.data.tables import MemoryTable, Table
from downslope.data.threads import reading_with
from downslope.data.units import Unit
from downslope.methods.kmeans.lloyd import Lloyd
from downslope.methods.kmeans.model import CENTRES, NearestCentre
from downslope.problem.models.definitions import column_named
from downslope.problem.partitions import is_dask
from downslope.results.clusters import one_entry_each


def cluster(
    data: object,
    k: int,
    columns: Sequence[str] | None = None,
    weights: object = None,
    missing: str = "raise",
    seed: int = 0,
    threads: int | None = None,
    **keywords: Any,
) -> Fit:
    """Find the `k` centres nearest to the rows. They are `params["centres"]`, one to a row.

    The fit's `classify(data)` gives each row's cluster.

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


def _read(data: Any, columns: Any, weights: object) -> tuple[Any, list[str] | None, int]:
    """Return the data, the names of its coordinates if it has any, and their number."""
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

    def numbers_besides(self, weights: object) -> list[str]:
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
    data: object, centres: np.ndarray, columns: Sequence[str] | None = None, **options: Any
) -> Problem:
    """Return the problem of moving `centres` to the rows. `options` are those of `Problem`."""
    model = NearestCentre(columns)
    return Problem(model, one_entry_each(data), init={CENTRES: centres}, loss="model", **options)
