"""Steps that estimators take alike on arrays in memory and on the blocks of Dask arrays."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import numpy as np

from downslope.data.categories import Categories
from downslope.data.columns import as_column
from downslope.problem import partitions
from downslope.problem.partitions import each_block, is_dask


def as_blocks(collection: Any) -> Any:
    """Return a Dask array of whole rows, in blocks of known length."""
    if hasattr(collection, "map_partitions"):
        collection = collection.map_partitions(np.asarray)
    elif np.ma.isMA(collection._meta):  # Masked entries become NaN, and so are refused.
        collection = collection.map_blocks(partial(as_column, name="X"), meta=collection._meta.data)
    if np.isnan(collection.shape[0]):
        collection = collection.copy().compute_chunk_sizes()
    return partitions.whole_rows(collection)


def beside(X: Any, values: Any) -> Any:
    """Return values for the rows of X. They stay in Dask only if X is there too."""
    if not is_dask(values):
        return values
    return as_blocks(values) if is_dask(X) else np.asarray(values)


def looked_up(table: np.ndarray, codes: Any) -> Any:
    """Return `table[codes]`, lazily for Dask."""
    if not is_dask(codes):
        return table[codes]
    return partitions.lazily(partial(np.take, table, axis=0), codes, table.shape[1:], table.dtype)


def class_totals(codes: Any, weights: Any, count: int) -> np.ndarray:
    return np.sum(each_block(partial(np.bincount, minlength=count), codes, weights), 0, float)


def as_labels(codes: Any, count: int, X: Any) -> Any:
    """Return codes as a `Problem`'s y. A chunk may lack a class, so they name them all."""
    return codes if is_dask(X) else Categories(codes, tuple(range(count)))


def lazy_on_dask[Method: Callable[..., np.ndarray]](method: Method) -> Method:
    """Make a method that has a result for each row give a Dask array for a Dask collection."""

    @wraps(method)
    def either(estimator: Any, X: Any) -> Any:
        if not is_dask(X):
            return method(estimator, X)
        shown = method(estimator, made_up_rows(X))
        fitted = copy.deepcopy(estimator)  # A later fit must not change the result.
        return partitions.lazily(partial(either, fitted), X, shown.shape[1:], shown.dtype)

    return cast(Method, either)


def made_up_rows(collection: Any) -> Any:
    """Return a few rows with a Dask collection's columns and types, computing nothing."""
    if hasattr(collection, "columns"):
        return collection._meta_nonempty
    return np.ones((1, *collection.shape[1:]), collection.dtype)
