"""`curve_fit`, with SciPy's signature, return values and exceptions."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from downslope.api import repeated
from downslope.api.fit import Fit, FitError
from downslope.api.problem import Problem
from downslope.data.columns import as_column
from downslope.data.rows import looks_finite
from downslope.data.units import Unit, in_unit, unit_of, without_unit
from downslope.graph import build
from downslope.graph.gradient import jacobian
from downslope.methods.auto import Auto
from downslope.problem.models.calling import call_model
from downslope.problem.models.complex_values import complex_target, from_pairs
from downslope.problem.models.definitions import FunctionModel, InputSource, Levels, arguments_of
from downslope.problem.parameters.layout import Parameter
from downslope.problem.rows.decorrelation import cholesky_factor, decorrelated
from downslope.problem.rows.reading import TARGET, WEIGHTS, MissingValueError
from downslope.problem.templates import ProblemArguments, model_key

# They tune SciPy's solvers, and the default method needs no tuning.
_IGNORED = {"ftol", "xtol", "gtol", "epsfcn", "factor", "diag", "x_scale", "diff_step", "verbose"}
_IGNORED |= {"tr_solver", "tr_options", "jac_sparsity", "workers"}
_KEYWORDS = {"maxfev", "max_nfev", "col_deriv", "loss", "f_scale", "callback"}


class _RobustLoss(NamedTuple):
    """A function of the squared residual, and its first two derivatives."""

    value: Callable[[Any], Any]
    derivatives: Callable[[np.ndarray], Any]


_ROBUST = {
    "soft_l1": _RobustLoss(
        lambda z: 2 * z / (np.sqrt(1 + z) + 1), lambda z: ((1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5)
    ),
    "huber": _RobustLoss(
        lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
        lambda z: (z.clip(1) ** -0.5, np.where(z <= 1, 0, -0.5 * z.clip(1) ** -1.5)),
    ),
    "cauchy": _RobustLoss(np.log1p, lambda z: (1 / (1 + z), -1 / (1 + z) ** 2)),
    "arctan": _RobustLoss(np.arctan, lambda z: (1 / (1 + z**2), -2 * z / (1 + z**2) ** 2)),
}
_NO_BOUNDS = (-np.inf, np.inf)
_PLAIN_NUMBERS = frozenset((float, int, np.float64))
_AMPLE_STEPS = 500  # A larger `maxfev` is a plea for patience, which the default already has.


class _Positional(FunctionModel):
    """`f(xdata, *params)`. `as_xdata` turns a block of rows back into what `f` expects."""

    def __init__(
        self, function: Callable[..., Any], count: int, as_xdata: Callable[[Any], Any]
    ) -> None:
        self.function, self.as_xdata, self.constants = function, as_xdata, {}
        self.description = getattr(function, "__name__", "f")
        self.sources = {"xdata": InputSource("xdata", "numbers")}
        self.names = _names(count)
        self.variant = count if as_xdata is _unchanged else None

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


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = _NO_BOUNDS,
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
    key = None
    is_default = (
        sigma is check_finite is method is jac is nan_policy is None and bounds is _NO_BOUNDS
    )
    if is_default and not (absolute_sigma or full_output or kwargs) and _is_plain_start(p0):
        key = "curve_fit", model_key(f), len(p0)
        shortcut = repeated.shortcuts.get(key)
        if shortcut and (found := shortcut.minimise(f, _from_whole(xdata), _from_whole(ydata), p0)):
            return found.theta.copy(), found.factor.dot(found.factor.T)
    _refuse_units(p0)
    start = None if p0 is None else np.array(p0, ndmin=1).ravel().tolist()
    count = _parameter_count(f) if start is None else len(start)
    limits = _limits(bounds, count)
    _check_choices(method, nan_policy, bool(limits))
    xdata, ydata, sigma = _as_numbers(xdata, ydata, sigma)
    if not ydata.size:
        raise ValueError("`ydata` must not be empty!")
    omits = nan_policy == "omit" and not check_finite
    if omits:
        xdata, ydata, sigma = _without_missing_inputs(xdata, ydata, sigma)
    elif nan_policy == "raise" and any(np.isnan(x).any() for x in _arrays(_values(xdata), ydata)):
        raise ValueError("The input contains nan values")
    if ydata.size == 1:  # One target for all the rows, as when fitting an implicit curve.
        trial = f(xdata, *(np.ones(count) if p0 is None else np.ravel(p0)))
        ydata = np.full(np.size(trial), ydata.item())
    points = np.count_nonzero(~np.isnan(ydata)) if omits else ydata.size
    points *= 2 if ydata.dtype.kind == "c" else 1
    if count > points and method in (None, "lm") and not limits:
        raise TypeError(
            f"The number of func parameters={count} must not exceed the number of data "
            f"points={points}"
        )

    budget, gradient = _step_budget(kwargs), jac if callable(jac) else "auto"
    if callable(jac) and kwargs.get("col_deriv"):
        gradient = lambda *args: np.transpose(jac(*args))  # noqa: E731
    ydata = ydata.ravel()
    if ydata.dtype.kind == "c" and (np.ndim(sigma) > 1 or callable(jac) or _robust_loss(kwargs)):
        raise ValueError("Complex `ydata` takes no covariance matrix, `jac` or robust `loss`.")
    if sigma is not None and sigma.shape == (ydata.size,) * 2 and sigma.size > 1:
        f, gradient, ydata = _decorrelated(f, gradient, ydata, sigma)
        sigma = None
    elif sigma is not None and sigma.size != 1 and sigma.shape != ydata.shape:
        raise ValueError("`sigma` has incorrect shape.")
    error_bars = 1.0 if sigma is None else np.abs(sigma).squeeze()
    target, robust, scale = ydata, _robust_loss(kwargs), kwargs.get("f_scale", 1.0)
    options: dict[str, Any] = {"sigma": error_bars} if sigma is not None or absolute_sigma else {}
    if robust:  # The target carries each row's scale too.
        target = np.column_stack(np.broadcast_arrays(ydata, 1 / (scale * error_bars)))
        options = {
            "loss": lambda prediction, y: robust.value(_scaled_residuals(prediction, y) ** 2)
        }
    elif (
        sigma is not None and np.isinf(error_bars).any()
    ):  # The usual way to have SciPy ignore some points.
        is_used = ~np.isinf(error_bars)
        options = {"sigma": np.where(is_used, error_bars, 1), "weights": is_used}
    options |= {"bounds": limits, "gradient": gradient, "missing": "drop" if omits else "raise"}

    is_checked = nan_policy is None if check_finite is None else check_finite
    rows, as_xdata = _as_rows(xdata, ydata.size, is_checked and isinstance(xdata, np.ndarray))
    model = _Positional(f, count, as_xdata)
    init = None if start is None else dict(zip(model.names, start, strict=True))
    if (
        init
        and limits
        and any(not low <= init[name] <= high for name, (low, high) in limits.items())
    ):
        raise ValueError("Initial guess is outside of provided bounds")

    def residuals(params: np.ndarray) -> np.ndarray:
        return ((np.ravel(f(xdata, *params)) - ydata) / error_bars)[~np.isnan(ydata)]

    callback = _callback(kwargs["callback"], residuals) if kwargs.get("callback") else None
    try:
        fit = _solve(model, rows, target, {"init": init, **options}, budget, callback, key)
    except TypeError, ValueError:
        point = np.clip(1.0, *_edges(limits, count)) if p0 is None else np.ravel(p0)
        with np.errstate(all="ignore"):
            f(xdata, *point)  # If the model is what failed, its own exception is the one to raise.
        raise

    popt = fit.result.solution.theta.copy()
    pcov = (
        _robust_covariance(fit, robust, scale, absolute_sigma)
        if robust
        else _covariance(fit, absolute_sigma)
    )
    if pcov is None:
        message = "Covariance of the parameters could not be estimated"
        warnings.warn(message, scipy.optimize.OptimizeWarning, stacklevel=2)
        pcov = np.full((count, count), np.inf)
    if not full_output:
        return popt, pcov
    details = {"nfev": round(fit.passes), "fvec": residuals(popt)}
    return popt, pcov, details, fit.result.solution.verdict, 1


def _solve(
    model: _Positional,
    rows: np.ndarray,
    target: np.ndarray,
    options: Mapping[str, Any],
    budget: int | None,
    callback: Callable[[Fit], None] | None,
    shortcut_key: Hashable | None,
) -> Fit:
    try:
        problem = Problem(model, rows, target, **options)
        fit = problem.fit(Auto(steps=budget) if budget else None, callback=callback)
    except MissingValueError as error:
        advice = 'To leave such rows out, use nan_policy="omit"'
        raise MissingValueError(error.place, advice) from None
    except FitError as error:
        raise FitError(f"Optimal parameters not found: {error}", error.fit) from None
    if shortcut_key and rows.ndim == 1:
        repeated.remember(shortcut_key, ProblemArguments(model, rows, target, problem.options), fit)
    return fit


def _from_whole(values: object) -> object:
    is_whole = type(values) is np.ndarray and values.dtype.kind == "i"
    return np.asarray(values, float) if is_whole else values


def _is_plain_start(p0: object) -> bool:
    if type(p0) is np.ndarray:
        return p0.ndim == 1
    return isinstance(p0, (list, tuple)) and _PLAIN_NUMBERS.issuperset(map(type, p0))


def _callback(
    function: Callable[..., Any], residuals: Callable[[np.ndarray], np.ndarray]
) -> Callable[[Fit], None]:
    """SciPy's callback takes the parameters, or a result if its argument is named for one."""
    takes_result = [each.name for each in arguments_of(function)] == ["intermediate_result"]

    def after_step(fit: Fit) -> None:
        x = fit.result.solution.theta.copy()
        try:
            if takes_result:
                fun = residuals(x)
                state = {
                    "fun": fun,
                    "cost": fun @ fun / 2,
                    "nit": fit.steps,
                    "nfev": round(fit.passes),
                }
                function(intermediate_result=scipy.optimize.OptimizeResult(x=x, **state))
            else:
                function(x)
        except StopIteration:
            raise FitError("`callback` raised `StopIteration`.", fit) from None

    return after_step


def _refuse_units(setting: object) -> None:
    for each in setting if isinstance(setting, (list, tuple)) else [setting]:
        if type(each) is not float and unit_of(each):
            raise ValueError("Give `p0` and `bounds` as plain numbers, in the units of the data.")


def _as_numbers(xdata: Any, ydata: Any, sigma: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """As in SciPy, `xdata` that is no array or list goes to the model as it is."""
    if type(xdata) is np.ndarray or isinstance(without_unit(xdata), list | tuple | np.ndarray):
        xdata = _floats(xdata, "xdata")
    if sigma is not None:
        unit, is_covariance = unit_of(ydata), np.ndim(sigma) == 2 and np.size(sigma) > 1
        wanted = None if unit is None else str(Unit(unit.native**2) if is_covariance else unit)
        numbers = _floats(sigma, "sigma")
        sigma = in_unit(numbers, unit_of(sigma), wanted, "sigma", "ydata", is_difference=True)
    pairs = complex_target(None, ydata)
    return xdata, _floats(ydata, "ydata") if pairs is None else from_pairs(pairs), sigma


def _floats(values: Any, name: str) -> np.ndarray:
    """Masked entries are NaN. Dates and text are converted as SciPy does, by NumPy."""
    if type(values) is np.ndarray and values.dtype.kind != "c":
        return values.astype(float, copy=False)
    column = as_column(values, name)
    is_numbers = (
        isinstance(column, np.ndarray)
        and getattr(getattr(values, "dtype", None), "kind", "f") not in "mM"
    )
    return np.asarray(column if is_numbers else values, float)


def _values(xdata: Any) -> Any:
    """The numbers of a series; any other `xdata` as it is."""
    is_series = getattr(xdata, "ndim", None) == 1 and np.asarray(xdata).dtype.kind in "fiub"
    return np.asarray(xdata, float) if is_series else xdata


def _arrays(*items: Any) -> list[np.ndarray]:
    return [item for item in items if isinstance(item, np.ndarray)]


def _parameter_count(f: Callable[..., Any]) -> int:
    count = sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in arguments_of(f)) - 1
    if count < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    return count


def _limits(bounds: Any, count: int) -> dict[str, tuple[float, float]]:
    if bounds is _NO_BOUNDS:
        return {}
    _refuse_units(bounds)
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


def _edges(limits: Mapping[str, tuple[float, float]], count: int) -> np.ndarray:
    """The lower and the upper bounds, as two rows."""
    return np.transpose([limits.get(f"p{i}", (-np.inf, np.inf)) for i in range(count)])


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
    if not keywords:
        return None
    if "args" in keywords:
        raise ValueError("'args' is not a supported keyword argument.")
    for name in keywords.keys() - _IGNORED - _KEYWORDS:
        raise TypeError(f"curve_fit() got an unexpected keyword argument {name!r}")
    budget = keywords.get("maxfev") or keywords.get("max_nfev")
    return int(budget) if budget and budget < _AMPLE_STEPS else None


def _robust_loss(keywords: Mapping[str, Any]) -> _RobustLoss | None:
    loss = keywords.get("loss", "linear")
    if callable(loss):  # It returns its values and both derivatives.
        return _RobustLoss(lambda z: loss(z)[0], lambda z: loss(z)[1:])
    if loss != "linear" and loss not in _ROBUST:
        raise ValueError(f"`loss` must be 'linear', one of {', '.join(_ROBUST)}, or a callable.")
    return _ROBUST.get(loss)


def _scaled_residuals(prediction: Any, target: Any) -> Any:
    return (prediction - target[:, 0]) * target[:, 1]


def _without_missing_inputs(
    xdata: Any, ydata: np.ndarray, sigma: np.ndarray | None
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Points that only lack y stay: a model that mixes rows still needs their inputs."""
    numbers = _values(xdata)
    if not isinstance(numbers, np.ndarray) or not np.isnan(numbers).any():
        return xdata, ydata, sigma
    present = ~np.isnan(numbers).any(axis=tuple(range(numbers.ndim - 1)))
    if sigma is not None and sigma.size > 1:
        sigma = sigma[np.ix_(*[present] * sigma.ndim)]
    return xdata[..., present] if xdata.ndim > 1 else xdata[present], ydata[..., present], sigma


def _decorrelated(
    f: Callable[..., Any], gradient: Any, ydata: np.ndarray, covariance: np.ndarray
) -> tuple[Any, ...]:
    """With correlated errors, fit combinations of the rows that are independent."""
    present = ~np.isnan(ydata)
    whiten = partial(decorrelated, cholesky_factor(covariance, present), present=present)

    def whitened(function: Any) -> Any:
        return (lambda *args: whiten(function(*args))) if callable(function) else function

    return whitened(f), whitened(gradient), whiten(ydata)


def _as_rows(
    xdata: Any, count: int, must_be_finite: bool
) -> tuple[np.ndarray, Callable[[Any], Any]]:
    """`xdata` with its rows first, and the way back."""
    if must_be_finite and xdata.shape == (count,):  # The fit itself will check that.
        return xdata, _unchanged
    numbers = _values(xdata)
    is_finite = all(looks_finite(x) or np.isfinite(x).all() for x in _arrays(numbers))
    by_rows = isinstance(numbers, np.ndarray) and (is_finite or must_be_finite)
    shape: tuple[int, ...] = numbers.shape if by_rows else ()
    if shape == (count,) and numbers is not xdata:
        # A model that needs a series fails on parts of the rows, and so is always given them all.
        return numbers, lambda rows: xdata.copy() if _are_all(rows, numbers) else rows
    if shape[:1] == (count,) and (len(shape) == 1 or shape[-1] != count):
        return numbers, _unchanged
    if shape[-1:] == (count,):
        return np.moveaxis(numbers, -1, 0), lambda rows: np.moveaxis(rows, 0, -1)
    if must_be_finite and not is_finite:
        raise ValueError("xdata must not contain infs or NaNs")

    def whole(rows: Any) -> Any:
        if isinstance(rows, np.ndarray) and len(rows) != count:
            raise ValueError("The model is always given all of xdata.")
        return xdata.copy() if isinstance(xdata, np.ndarray) else xdata

    return np.zeros(count), whole


def _are_all(rows: Any, numbers: np.ndarray) -> bool:
    return isinstance(rows, np.ndarray) and np.array_equal(rows, numbers)


def _covariance(fit: Fit, absolute_sigma: bool) -> np.ndarray | None:
    """As in SciPy, a bound that holds a parameter leaves its variance as it is."""
    result = fit.result
    information = result.solution.information
    if information is not None and information.root is not None and information.is_active.any():
        released = replace(
            information, is_active=result.model.parameters.low == result.model.parameters.high
        )
        result = replace(result, solution=replace(result.solution, information=released))
    uncertainty = result.uncertainty
    covariance = uncertainty.factor.dot(uncertainty.factor.T)
    is_known = uncertainty.is_regular or not (
        uncertainty.why_none or uncertainty.undetermined.any()
    )
    if not absolute_sigma and uncertainty.chi_square is not None:
        points = result.rows * (2 if result.model.is_complex else 1)
        spare = points - uncertainty.rank  # SciPy counts the points that it ignores too.
        is_known &= spare > 0
        covariance *= uncertainty.chi_square / max(spare, 1)
    return covariance if is_known else None


def _robust_covariance(
    fit: Fit, loss: _RobustLoss, scale: float, absolute_sigma: bool
) -> np.ndarray | None:
    """SciPy's: the pseudo-inverse of JᵀJ, with each row weighted by the loss's curvature there."""
    objective, theta = fit.objective, fit.result.solution.theta
    assert objective is not None
    graph = objective.graph
    slopes = build.flattened(
        jacobian(graph.prediction, graph.variables), len(graph.prediction.shape)
    )
    prediction, rows = objective.by_row([graph.prediction, slopes], theta)
    target = objective.rows.columns[TARGET]
    is_used = objective.rows.columns.get(WEIGHTS, np.ones(len(target))) > 0
    squares = _scaled_residuals(prediction.ravel(), target)[is_used] ** 2
    first, second = loss.derivatives(squares)
    epsilon = np.finfo(float).eps
    weights = (
        np.sqrt(np.maximum(first + 2 * second * squares, epsilon)) * target[is_used, 1] * scale
    )
    weighted = rows.reshape(len(target), -1)[is_used] * weights[:, None]
    spare = len(squares) - len(theta)
    if not np.isfinite(weighted).all() or (spare <= 0 and not absolute_sigma):
        return None
    inverse = np.linalg.pinv(weighted, rtol=epsilon * max(weighted.shape))
    variance = 1.0 if absolute_sigma else scale**2 * loss.value(squares).sum() / spare
    return variance * inverse @ inverse.T
