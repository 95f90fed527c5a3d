"""New rows' places among the centres of a k-means fit."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from downslope.data.rows import Rows, as_csr, is_sparse
from downslope.data.scratch import allocate
from downslope.graph.nodes import ONE, Node, column
from downslope.methods.kmeans.model import CENTRES
from downslope.methods.kmeans.points import nearest, point_of
from downslope.problem.engines import Engine, Pass
from downslope.problem.partitions import is_dask, lazily, whole_rows
from downslope.problem.rows.reading import WEIGHTS
from downslope.results.result import Result


def one_entry_each(data: Any) -> Any:
    """Merge a sparse matrix's duplicate entries, whose squares would not add up."""
    if is_dask(data) and is_sparse(data._meta):
        return whole_rows(data).map_blocks(one_entry_each, meta=data._meta)
    if not is_sparse(data):
        return data
    data = as_csr(data, "X")
    if not data.has_canonical_format:
        data = data.copy()
        data.sum_duplicates()
    return data


def nearest_centres(result: Result, data: object, threads: int | None = None) -> np.ndarray:
    """Return each row's nearest centre, counted from 0. A row with a missing value gives -1."""
    if is_dask(data):
        return lazily(partial(nearest_centres, result, threads=1), data, (), np.int32)
    rows, missing = result.model.read(one_entry_each(data))
    centres = result.model.parameters.named(result.solution.theta)[CENTRES]
    found = Measure(rows, centres, Engine(True, threads=threads)).labels()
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

    def distances(self, dtype: DTypeLike) -> np.ndarray:
        return self._by_row(self.nearest.distances, dtype)

    def inertia(self, weights: np.ndarray | None, labels: np.ndarray | None = None) -> float:
        """Return the weighted sum of squared distances from the nearest centres.

        Fills in `labels`.
        """
        rows, weight = self.rows, ONE
        if weights is not None:
            rows, weight = Rows({**rows.columns, WEIGHTS: weights}, rows.count), column(WEIGHTS)
        nodes, out = self.nearest.labelling(self.nearest.totals(weight), labels)
        return float(Pass(self.engine, nodes, rows, out)(self.values)[1])

    def _by_row(self, node: Node, dtype: DTypeLike) -> np.ndarray:
        out = allocate((self.rows.count, *node.shape), dtype)
        Pass(self.engine, [node], self.rows, [out])(self.values)
        return out
