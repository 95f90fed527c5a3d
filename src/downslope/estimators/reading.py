"""Reads and checks the arrays that estimators are given."""

from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite

from downslope.data.rows import is_sparse, looks_finite
from downslope.data.units import unit_of, without_unit
from downslope.estimators.blocks import (
    beside,
)
from downslope.problem.partitions import aligned, each_block, in_memory, is_dask
from downslope.problem.rows.reading import MissingValueError, Reading

FLOATS = (np.float64, np.float32)


def together(X: Any, *others: Any, whole: bool) -> tuple[Any, ...]:
    """Return X and the values for its rows, in one order if they are Dask collections.

    For a `whole` fit they stay where they live; a stream's chunk is computed.
    """
    if not is_dask(X):
        return X, *others
    return tuple(aligned(X, *others)) if whole else in_memory(X, *others)


def unmasked(values: Any, name: str) -> Any:
    """Return the numbers of a quantity or a masked array. A masked entry is missing, so refused."""
    values = without_unit(values)
    is_list = isinstance(values, list | tuple)
    if np.ma.is_masked(values) or (is_list and any(map(np.ma.is_masked, values))):
        reading = Reading(None)
        reading.add(name, values, name)
        try:
            reading.missing_rows(allowed=False)
        except MissingValueError as error:
            raise MissingValueError(error.place, "Leave out the rows that are masked") from None
    return np.asarray(values) if unit_of(values) or np.ma.isMA(values) else values


def require_finite(values: Any, name: str) -> None:
    if is_dask(values):
        each_block(lambda block, _: require_finite(block, name), values)
    elif not looks_finite(values):
        assert_all_finite(values, input_name=name)


def is_float_matrix(X: Any) -> bool:
    """Return whether X can be used as it is."""
    is_matrix = type(X) is np.ndarray or (is_sparse(X) and X.format == "csr")
    return is_matrix and X.dtype in FLOATS and X.ndim == 2 and 0 not in X.shape


def one_for_each_row(values: np.ndarray, X: Any, name: str) -> np.ndarray:
    if len(values) != X.shape[0]:
        raise ValueError(f"X has {X.shape[0]:,} rows, but {name} has {len(values):,}.")
    return values


def read_weights(sample_weight: Any, X: Any) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = beside(X, unmasked(sample_weight, "sample_weight"))
    weights = weights.astype(np.float64) if is_dask(weights) else np.asarray(weights, np.float64)
    weights = np.full(X.shape[0], weights) if weights.ndim == 0 else weights
    if weights.ndim != 1:
        raise ValueError(f"sample_weight needs a number for each row, not shape {weights.shape}.")
    require_finite(one_for_each_row(weights, X, "sample_weight"), "sample_weight")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative at row {int(weights.argmin())}.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero; at least one weight must be positive.")
    return weights
