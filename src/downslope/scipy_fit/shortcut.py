"""Takes a call of `curve_fit` that is like an earlier one straight to machine code."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from downslope.api import repeated
from downslope.problem.options import Options
from downslope.scipy_fit.model import PositionalModel, as_rows

_PLAIN_NUMBERS = frozenset((float, int, np.float64))


def shortcut_key(has_sigma: bool) -> Hashable:
    return "curve_fit", has_sigma


def by_shortcut(
    f: Callable[..., Any], xdata: Any, ydata: Any, p0: Any, sigma: Any, absolute_sigma: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `popt` and `pcov`, or None if anything about the call or its descent is irregular."""
    x, y = _plain_floats(xdata), _plain_floats(ydata)
    is_array = type(p0) is np.ndarray
    is_plain_start = p0.ndim == 1 and p0.dtype.kind in "fiu" if is_array else _holds_numbers(p0)
    if x is None or y is None or y.ndim != 1 or y.size not in x.shape or not is_plain_start:
        return None
    try:
        rows, as_xdata = as_rows(x, y.size, must_be_finite=True)
    except ValueError:
        return None
    model = PositionalModel(f, len(p0), as_xdata)
    shortcut = repeated.shortcut_for(model, shortcut_key(sigma is not None))
    given = None if sigma is None else Options(sigma=_plain_floats(sigma))
    if not (found := shortcut and shortcut.minimise(f, rows, y, p0, given)):
        return None
    factor, precision = found.factor, found.objective.precision
    covariance = factor.dot(factor.T)
    if precision is not None and not absolute_sigma:
        covariance *= found.loss * precision / (found.rows.count - len(p0))
    return found.theta.copy(), covariance


def _holds_numbers(values: object) -> bool:
    return isinstance(values, (list, tuple)) and _PLAIN_NUMBERS.issuperset(map(type, values))


def _plain_floats(values: Any) -> np.ndarray | None:
    """Return an array of floats, or None for values that may have masks, units or labels."""
    if type(values) is np.ndarray:
        return values.astype(float, copy=False) if values.dtype.kind in "fiu" else None
    if _holds_numbers(values):
        return np.array(values, float)
    if isinstance(values, (list, tuple)) and all(type(each) is np.ndarray for each in values):
        has_one_shape = len({each.shape for each in values}) == 1
        return _plain_floats(np.array(values)) if has_one_shape else None
    return None
