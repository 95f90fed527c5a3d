"""SciPy's `f(xdata, *params)` as a model, whatever the layout of `xdata`."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from downslope.data.rows import looks_finite
from downslope.problem.models.calling import call_model
from downslope.problem.models.definitions import FunctionModel, InputSource, Levels
from downslope.problem.parameters.layout import Parameter
from downslope.problem.rows.decorrelation import cholesky_factor, decorrelated
from downslope.scipy_fit.arguments import arrays_among, series_values


class PositionalModel(FunctionModel):
    """`f(xdata, *params)`. `as_xdata` turns a block of rows back into what `f` expects."""

    def __init__(
        self, function: Callable[..., Any], count: int, as_xdata: Callable[[Any], Any]
    ) -> None:
        self.function, self.as_xdata, self.constants = function, as_xdata, {}
        self.description = getattr(function, "__name__", "f")
        self.sources = {"xdata": InputSource("xdata", "numbers")}
        self.names = _names(count)
        self.variant = (count, as_xdata) if as_xdata in (_unchanged, _with_rows_last) else None

    def parameters(self, levels: Levels, classes: int | None) -> list[Parameter]:
        return [Parameter(name) for name in self.names]

    def call(
        self, function: Callable[..., Any], inputs: Mapping[str, Any], params: Mapping[str, Any]
    ) -> Any:
        xdata = self.as_xdata(inputs["xdata"])
        columns = [xdata, inputs["xdata"]]  # The rows may be traced where xdata is a constant.
        return call_model(function, [xdata, *map(params.get, self.names)], {}, columns)


@lru_cache(64)
def _names(count: int) -> list[str]:
    return [f"p{position}" for position in range(count)]


def _unchanged[T](rows: T) -> T:
    return rows


def _with_rows_last(rows: Any) -> Any:
    return np.moveaxis(rows, 0, -1)


def as_rows(
    xdata: Any, count: int, must_be_finite: bool
) -> tuple[np.ndarray, Callable[[Any], Any]]:
    """Return `xdata` with its rows first, and a function that restores its layout."""
    if must_be_finite and xdata.shape == (count,):  # The fit itself will check that.
        return xdata, _unchanged
    numbers = series_values(xdata)
    is_finite = all(looks_finite(x) or np.isfinite(x).all() for x in arrays_among(numbers))
    by_rows = isinstance(numbers, np.ndarray) and (is_finite or must_be_finite)
    shape: tuple[int, ...] = numbers.shape if by_rows else ()
    if shape == (count,) and numbers is not xdata:
        # A model that needs a series fails on parts of the rows, and so is always given them all.
        return numbers, lambda rows: xdata.copy() if _are_all(rows, numbers) else rows
    if shape[:1] == (count,) and (len(shape) == 1 or shape[-1] != count):
        return numbers, _unchanged
    if shape[-1:] == (count,):
        return np.moveaxis(numbers, -1, 0), _with_rows_last
    if must_be_finite and not is_finite:
        raise ValueError("xdata must not contain infs or NaNs")

    def whole(rows: Any) -> Any:
        if isinstance(rows, np.ndarray) and len(rows) != count:
            raise ValueError("The model is always given all of xdata.")
        return xdata.copy() if isinstance(xdata, np.ndarray) else xdata

    return np.zeros(count), whole


def _are_all(rows: Any, numbers: np.ndarray) -> bool:
    return isinstance(rows, np.ndarray) and np.array_equal(rows, numbers)


def with_independent_errors(
    f: Callable[..., Any], gradient: Any, ydata: np.ndarray, covariance: np.ndarray
) -> tuple[Any, ...]:
    """Return the function, its Jacobian and the data, with their correlated errors whitened."""
    present = ~np.isnan(ydata)
    whiten = partial(decorrelated, cholesky_factor(covariance, present), present=present)

    def whitened(function: Any) -> Any:
        return (lambda *args: whiten(function(*args))) if callable(function) else function

    return whitened(f), whitened(gradient), whiten(ydata)
