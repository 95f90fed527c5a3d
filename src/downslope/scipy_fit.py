"""`curve_fit`, with SciPy's signature, return values and exceptions."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from downslope.api.fit import Fit, FitError
from downslope.api.problem import Problem
from downslope.data.rows import looks_finite
from downslope.methods.auto import Auto
from downslope.problem.definitions import FunctionModel, Levels, Source, arguments_of
from downslope.problem.parameters import Parameter

# They tune SciPy's solvers, and the default method needs no tuning.
_IGNORED = {"ftol", "xtol", "gtol", "epsfcn", "factor", "diag", "x_scale", "diff_step", "verbose"}
_IGNORED |= {"tr_solver", "tr_options", "jac_sparsity", "workers"}
_ROBUST: dict[str, Callable[[Any], Any]] = {  # Of the squared residual.
    "soft_l1": lambda z: 2 * z / (np.sqrt(1 + z) + 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}
_AMPLE_STEPS = 500  # A larger `maxfev` is a plea for patience, which the default already has.


class _Positional(FunctionModel):
    """`f(xdata, *params)`. `as_xdata` turns a block of rows back into what `f` expects."""

    def __init__(
        self, function: Callable[..., Any], count: int, as_xdata: Callable[[Any], Any]
    ) -> None:
        self.function, self.as_xdata, self.constants = function, as_xdata, {}
        self.description = getattr(function, "__name__", "f")
        self.sources = {"xdata": Source("xdata", "numbers")}
        self.names = [f"p{position}" for position in range(count)]

    def parameters(self, levels: Levels, classes: int | None) -> list[Parameter]:
        return [Parameter(name) for name in self.names]

    def call(
        self, function: Callable[..., Any], inputs: Mapping[str, Any], params: Mapping[str, Any]
    ) -> Any:
        return function(self.as_xdata(inputs["xdata"]), *(params[name] for name in self.names))


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit `ydata = f(xdata, *params)` by least squares. Returns `(popt, pcov)`, as SciPy's does.

    Without `p0`, starting values are searched for. `method` and the tolerances are accepted and
    have no effect. With `full_output`, `infodict`, `mesg` and `ier` follow.
    """
    count = _parameter_count(f) if p0 is None else np.size(p0)
    limits = _limits(bounds, count)
    _check_choices(method, nan_policy, bool(limits))
    if isinstance(xdata, list | tuple | np.ndarray) or _is_series(xdata):
        xdata = np.asarray(xdata, float)
    ydata, sigma = np.asarray(ydata, float), None if sigma is None else np.asarray(sigma, float)
    if not ydata.size:
        raise ValueError("`ydata` must not be empty!")
    if nan_policy == "omit" and not check_finite:
        xdata, ydata, sigma = _without_nan(xdata, ydata, sigma)
    elif nan_policy == "raise" and not all(map(looks_finite, _arrays(xdata, ydata))):
        raise ValueError("The input contains nan values")
    if ydata.size == 1:  # One target for all the rows, as when fitting an implicit curve.
        trial = f(xdata, *(np.ones(count) if p0 is None else np.ravel(p0)))
        ydata = np.full(np.size(trial), ydata.item())
    if count > ydata.size and method in (None, "lm") and not limits:
        raise TypeError(
            f"The number of func parameters={count} must not exceed the number of data "
            f"points={ydata.size}"
        )

    budget, gradient = _step_budget(kwargs), jac if callable(jac) else "auto"
    if callable(jac) and kwargs.get("col_deriv"):
        gradient = lambda *args: np.transpose(jac(*args))  # noqa: E731
    ydata = ydata.ravel()
    if sigma is not None and sigma.shape == (ydata.size,) * 2 and sigma.size > 1:
        f, gradient, ydata = _decorrelated(f, gradient, ydata, sigma)
        sigma = None
    elif sigma is not None and sigma.size != 1 and sigma.shape != ydata.shape:
        raise ValueError("`sigma` has incorrect shape.")
    error_bars = 1.0 if sigma is None else np.abs(sigma).squeeze()
    target = ydata
    options: dict[str, Any] = {"sigma": error_bars} if sigma is not None or absolute_sigma else {}
    if kwargs.get("loss", "linear") != "linear":
        loss, target = _robust(kwargs, ydata, error_bars)
        options = {"loss": loss}
    elif np.isinf(error_bars).any():  # The usual way to have SciPy ignore some points.
        is_used = np.isfinite(error_bars)
        options = {"sigma": np.where(is_used, error_bars, 1), "weights": is_used}

    rows, as_xdata = _as_rows(xdata, ydata.size)
    model = _Positional(f, count, as_xdata)
    init = None if p0 is None else dict(zip(model.names, np.ravel(p0).tolist(), strict=True))
    if init and any(not low <= init[name] <= high for name, (low, high) in limits.items()):
        raise ValueError("Initial guess is outside of provided bounds")
    problem = Problem(model, rows, target, init=init, bounds=limits, gradient=gradient, **options)
    try:
        fit = problem.fit(Auto(steps=budget))
    except FitError as error:
        raise FitError(f"Optimal parameters not found: {error}", error.fit) from None

    popt, pcov = fit.result.solution.theta.copy(), _covariance(fit, absolute_sigma)
    if not full_output:
        return popt, pcov
    residuals = (np.ravel(f(xdata, *popt)) - ydata) / error_bars
    return (
        popt,
        pcov,
        {"nfev": round(fit.passes), "fvec": residuals},
        fit.result.solution.verdict,
        1,
    )


def _is_series(data: Any) -> bool:
    return getattr(data, "ndim", None) == 1 and np.asarray(data).dtype.kind in "fiub"


def _arrays(*items: Any) -> list[np.ndarray]:
    return [item for item in items if isinstance(item, np.ndarray)]


def _parameter_count(f: Callable[..., Any]) -> int:
    count = sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in arguments_of(f)) - 1
    if count < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    return count


def _limits(bounds: Any, count: int) -> dict[str, tuple[float, float]]:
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


def _check_choices(method: str | None, nan_policy: str | None, is_bounded: bool) -> None:
    if method not in (None, "lm", "trf", "dogbox"):
        raise ValueError("`method` must be 'trf', 'dogbox' or 'lm'.")
    if method == "lm" and is_bounded:
        raise ValueError(
            "Method 'lm' only works for unconstrained problems. Use 'trf' or 'dogbox' instead."
        )
    if nan_policy == "propagate":
        raise ValueError("`nan_policy='propagate'` is not supported by this function.")
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError("nan_policy must be one of {None, 'raise', 'omit'}")


def _step_budget(keywords: Mapping[str, Any]) -> int | None:
    if "args" in keywords:
        raise ValueError("'args' is not a supported keyword argument.")
    for name in keywords.keys() - _IGNORED - {"maxfev", "max_nfev", "col_deriv", "loss", "f_scale"}:
        raise TypeError(f"curve_fit() got an unexpected keyword argument {name!r}")
    budget = keywords.get("maxfev") or keywords.get("max_nfev")
    return int(budget) if budget and budget < _AMPLE_STEPS else None


def _robust(keywords: Mapping[str, Any], ydata: np.ndarray, sigma: Any) -> tuple[Any, np.ndarray]:
    """A loss of the residuals over their error bars, and a target that carries both."""
    name, scale = keywords["loss"], keywords.get("f_scale", 1.0)
    if name not in _ROBUST:
        raise ValueError(f"`loss` must be 'linear' or one of {', '.join(_ROBUST)}.")

    def loss(prediction: Any, y: Any) -> Any:
        return _ROBUST[name](((prediction - y[:, 0]) / y[:, 1]) ** 2)

    return loss, np.column_stack(np.broadcast_arrays(ydata, scale * sigma))


def _without_nan(xdata: Any, ydata: np.ndarray, sigma: np.ndarray | None) -> tuple[Any, ...]:
    missing = np.isnan(xdata).any(axis=tuple(range(np.ndim(xdata) - 1))) | np.isnan(ydata)
    if sigma is not None and sigma.size > 1:
        sigma = sigma[np.ix_(*[~missing] * sigma.ndim)]
    return xdata[..., ~missing], ydata[..., ~missing], sigma


def _decorrelated(
    f: Callable[..., Any], gradient: Any, ydata: np.ndarray, covariance: np.ndarray
) -> tuple[Any, ...]:
    """With correlated errors, fit combinations of the rows that are independent."""
    try:
        factor = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        raise ValueError("`sigma` must be positive definite.") from None

    def whiten(values: Any) -> np.ndarray:
        return scipy.linalg.solve_triangular(factor, values, lower=True, check_finite=False)

    def whitened(function: Any) -> Any:
        return (lambda *args: whiten(function(*args))) if callable(function) else function

    return whitened(f), whitened(gradient), whiten(ydata)


def _as_rows(xdata: Any, count: int) -> tuple[np.ndarray, Callable[[Any], Any]]:
    """`xdata` with its rows first, and the way back."""
    shape: tuple[int, ...] = xdata.shape if isinstance(xdata, np.ndarray) else ()
    if shape[:1] == (count,) and (len(shape) == 1 or shape[-1] != count):
        return xdata, lambda rows: rows
    if shape[-1:] == (count,):
        return np.moveaxis(xdata, -1, 0), lambda rows: np.moveaxis(rows, 0, -1)
    if not all(map(looks_finite, _arrays(xdata))):
        raise ValueError("xdata must not contain infs or NaNs")

    def whole(rows: Any) -> Any:
        if len(rows) != count:
            raise ValueError("The model is always given all of xdata.")
        return xdata.copy() if isinstance(xdata, np.ndarray) else xdata

    return np.zeros(count), whole


def _covariance(fit: Fit, absolute_sigma: bool) -> np.ndarray:
    """As in SciPy, a bound that holds a parameter leaves its variance as it is."""
    result = fit.result
    information, size = result.solution.information, len(result.solution.theta)
    if information is not None and information.held.any():
        released = replace(
            information, held=result.model.parameters.low == result.model.parameters.high
        )
        result = replace(result, solution=replace(result.solution, information=released))
    uncertainty = result.uncertainty
    covariance = uncertainty.factor @ uncertainty.factor.T
    is_known = not uncertainty.why_none and not uncertainty.undetermined.any()
    if not absolute_sigma and uncertainty.chi_square is not None:
        spare = result.rows - uncertainty.rank  # SciPy counts the points that it ignores too.
        is_known &= spare > 0
        covariance *= uncertainty.chi_square / max(spare, 1)
    if is_known:
        return covariance
    message = "Covariance of the parameters could not be estimated"
    warnings.warn(message, scipy.optimize.OptimizeWarning, stacklevel=3)
    return np.full((size, size), np.inf)
