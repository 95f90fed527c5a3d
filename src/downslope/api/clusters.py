"""k-means on an array or on a table's columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from downslope.api.fit import Fit
from downslope.api.problem import Problem
from downslope.data.tables import as_table
from downslope.methods.clusters.lloyd import Lloyd
from downslope.methods.clusters.model import CENTRES, NearestCentre
from downslope.problem.definitions import column_named


def cluster(
    data: Any,
    k: int,
    columns: Sequence[str] | None = None,
    weights: Any = None,
    missing: str = "raise",
    seed: int = 0,
    threads: int | None = None,
) -> Fit:
    """Find the `k` centres nearest to the rows. They are `params["centres"]`, one to a row."""
    table = as_table(data, columns or ())
    if table is not None:
        names = columns or [x for x in table.names if not isinstance(weights, str) or x != weights]
        columns = [column_named(name, table, "columns") for name in names]
    width = np.shape(data)[1] if columns is None else len(columns)
    problem = Problem(
        NearestCentre(columns),
        data if table is None else table,
        init={CENTRES: np.zeros((k, width))},
        loss="model",
        weights=weights,
        missing=missing,
    )
    return problem.fit(Lloyd(), seed=seed, threads=threads)
