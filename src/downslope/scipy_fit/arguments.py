"""Checks and converts the arguments of `curve_fit`, with SciPy's messages."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from downslope.data.columns import as_column
from downslope.data.units import Unit, in_unit, unit_of, without_unit
from downslope.problem.models.complex_values import complex_target, from_pairs
from downslope.problem.models.definitions import arguments_of

# They tune SciPy's solvers, and the default method needs no tuning.
_IGNORED = {"ftol", "xtol", "gtol", "epsfcn", "factor", "diag", "x_scale", "diff_step", "verbose"}
_IGNORED |= {"tr_solver", "tr_options", "jac_sparsity", "workers"}
_TUNING = _IGNORED | {"maxfev", "max_nfev"}
_METHODS, _NAN_POLICIES = (None, "lm", "trf", "dogbox"), (None, "raise", "omit")
_KEYWORDS = {"col_deriv", "loss", "f_scale", "callback"}
_AMPLE_STEPS = 500  # A larger `maxfev` only asks for many steps, which the default allows.
NO_BOUNDS = (-np.inf, np.inf)

type Bounds = dict[str, tuple[float, float]]


def refuse_units(setting: object) -> None:
    for each in setting if isinstance(setting, (list, tuple)) else [setting]:
        if type(each) is not float and unit_of(each):
            raise ValueError("Give `p0` and `bounds` as plain numbers, in the units of the data.")


def as_floats(xdata: object, ydata: Any, sigma: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Return the data as floats. As in SciPy, `xdata` that is no array or list stays as it is."""
    if type(xdata) is np.ndarray or isinstance(without_unit(xdata), list | tuple | np.ndarray):
        xdata = _floats(xdata, "xdata")
    if sigma is not None:
        unit, is_covariance = unit_of(ydata), np.ndim(sigma) == 2 and np.size(sigma) > 1
        wanted = None if unit is None else str(Unit(unit.native**2) if is_covariance else unit)
        numbers = _floats(sigma, "sigma")
        sigma = in_unit(numbers, unit_of(sigma), wanted, "sigma", "ydata", is_difference=True)
    pairs = complex_target(None, ydata)
    return xdata, _floats(ydata, "ydata") if pairs is None else from_pairs(pairs), sigma


def _floats(values: object, name: str) -> np.ndarray:
    """Convert to floats, with NaN where masked. NumPy converts dates and text, as in SciPy."""
    if type(values) is np.ndarray and values.dtype.kind != "c":
        return values.astype(float, copy=False)
    column = as_column(values, name)
    is_numbers = (
        isinstance(column, np.ndarray)
        and getattr(getattr(values, "dtype", None), "kind", "f") not in "mM"
    )
    return np.asarray(column if is_numbers else values, float)


def series_values(xdata: object) -> Any:
    """Return the numbers of a series, and any other `xdata` as it is."""
    is_series = getattr(xdata, "ndim", None) == 1 and np.asarray(xdata).dtype.kind in "fiub"
    return np.asarray(xdata, float) if is_series else xdata


def arrays_among(*items: Any) -> list[np.ndarray]:
    return [item for item in items if isinstance(item, np.ndarray)]


def parameter_count(f: Callable[..., Any]) -> int:
    count = sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in arguments_of(f)) - 1
    if count < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    return count


def bounds_by_name(bounds: Any, count: int) -> Bounds:
    if bounds is NO_BOUNDS:
        return {}
    refuse_units(bounds)
    low, high = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if np.isscalar(low) and np.isscalar(high) and (low, high) == (-np.inf, np.inf):
        return {}
    if any(np.size(side) not in (1, count) for side in (low, high)):
        raise ValueError(
            f"Each side of `bounds` needs one value, or one for each of {count} parameters."
        )
    pairs = np.broadcast_to(np.stack(np.broadcast_arrays(np.ravel(low), high), 1), (count, 2))
    return {
        f"p{i}": tuple(pair) for i, pair in enumerate(pairs) if tuple(pair) != (-np.inf, np.inf)
    }


def bound_arrays(limits: Bounds, count: int) -> np.ndarray:
    """Return the lower and the upper bounds, as two rows."""
    return np.transpose([limits.get(f"p{i}", (-np.inf, np.inf)) for i in range(count)])


def check_choices(method: str | None, nan_policy: str | None, is_bounded: bool) -> None:
    if method not in _METHODS:
        raise ValueError("`method` must be 'trf', 'dogbox' or 'lm'.")
    if method == "lm" and is_bounded:
        raise ValueError(
            "Method 'lm' only works for unconstrained problems. Use 'trf' or 'dogbox' instead."
        )
    if nan_policy == "propagate":
        raise ValueError("`nan_policy='propagate'` is not supported by this function.")
    if nan_policy not in _NAN_POLICIES:
        raise ValueError("nan_policy must be one of {None, 'raise', 'omit'}")


def change_nothing(method: str | None, nan_policy: str | None, keywords: Mapping[str, Any]) -> bool:
    """Return whether these arguments are valid, and leave a fit of clean data as it is."""
    are_valid = method in _METHODS and nan_policy in _NAN_POLICIES
    return are_valid and (
        not keywords or (keywords.keys() <= _TUNING and not step_budget(keywords))
    )


def step_budget(keywords: Mapping[str, Any]) -> int | None:
    if not keywords:
        return None
    if "args" in keywords:
        raise ValueError("'args' is not a supported keyword argument.")
    for name in keywords.keys() - _TUNING - _KEYWORDS:
        raise TypeError(f"curve_fit() got an unexpected keyword argument {name!r}")
    budget = keywords.get("maxfev") or keywords.get("max_nfev")
    return int(budget) if budget and budget < _AMPLE_STEPS else None


def without_missing_inputs(
    xdata: Any, ydata: np.ndarray, sigma: np.ndarray | None
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Drop the points with a missing x. A model that mixes rows needs those that only lack y."""
    numbers = series_values(xdata)
    if not isinstance(numbers, np.ndarray) or not np.isnan(numbers).any():
        return xdata, ydata, sigma
    present = ~np.isnan(numbers).any(axis=tuple(range(numbers.ndim - 1)))
    if sigma is not None and sigma.size > 1:
        sigma = sigma[np.ix_(*[present] * sigma.ndim)]
    return xdata[..., present] if xdata.ndim > 1 else xdata[present], ydata[..., present], sigma


def start_by_name(names: list[str], start: list[float], limits: Bounds) -> dict[str, float]:
    init = dict(zip(names, start, strict=True))
    if any(not low <= init[name] <= high for name, (low, high) in limits.items()):
        raise ValueError("Initial guess is outside of provided bounds")
    return init


def check_enough_points(count: int, ydata: np.ndarray, omits: bool) -> None:
    points = np.count_nonzero(~np.isnan(ydata)) if omits else ydata.size
    points *= 2 if ydata.dtype.kind == "c" else 1
    if count > points:
        raise TypeError(
            f"The number of func parameters={count} must not exceed the number of data "
            f"points={points}"
        )
