"""`curve_fit` itself: it makes a `Problem` of the call, and returns what SciPy would."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from downslope.api import repeated
from downslope.api.fit import Fit, FitError
from downslope.api.problem import Problem
from downslope.methods.auto import Auto
from downslope.problem.models.definitions import arguments_of
from downslope.problem.rows.reading import MissingValueError
from downslope.problem.templates import ProblemArguments
from downslope.scipy_fit.arguments import (
    NO_BOUNDS,
    arrays_among,
    as_floats,
    bound_arrays,
    bounds_by_name,
    change_nothing,
    check_choices,
    check_enough_points,
    parameter_count,
    refuse_units,
    series_values,
    start_by_name,
    step_budget,
    without_missing_inputs,
)
from downslope.scipy_fit.grids import Grid
from downslope.scipy_fit.model import PositionalModel, as_rows, with_independent_errors
from downslope.scipy_fit.robust import robust_covariance, robust_loss
from downslope.scipy_fit.shortcut import by_shortcut, shortcut_key


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = NO_BOUNDS,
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
    has_plain_errors = sigma is not None or not absolute_sigma
    is_plain = bounds is NO_BOUNDS and jac is None and has_plain_errors and not full_output
    if is_plain and p0 is not None and change_nothing(method, nan_policy, kwargs):
        if found := by_shortcut(f, xdata, ydata, p0, sigma, absolute_sigma):
            return found
        key = shortcut_key(sigma is not None)
    refuse_units(p0)
    start = None if p0 is None else np.array(p0, ndmin=1).ravel().tolist()
    count = parameter_count(f) if start is None else len(start)
    limits = bounds_by_name(bounds, count)
    check_choices(method, nan_policy, bool(limits))
    xdata, ydata, sigma = as_floats(xdata, ydata, sigma)
    if not ydata.size:
        raise ValueError("`ydata` must not be empty!")
    grid = None if callable(jac) or nan_policy == "omit" else Grid.of(f, xdata, ydata.size)
    if grid and grid.is_pointwise_at(np.ones(count) if start is None else start):
        others = p0, sigma, absolute_sigma, check_finite, bounds, method, jac
        keywords: dict[str, Any] = kwargs | {"full_output": full_output, "nan_policy": nan_policy}
        result = curve_fit(f, grid.points, ydata, *others, **keywords)
        if grid.is_pointwise_at(result[0]):
            return result
    omits = nan_policy == "omit" and not check_finite
    if omits:
        xdata, ydata, sigma = without_missing_inputs(xdata, ydata, sigma)
    elif nan_policy == "raise" and any(
        np.isnan(x).any() for x in arrays_among(series_values(xdata), ydata)
    ):
        raise ValueError("The input contains nan values")
    if ydata.size == 1:  # One target for all the rows, as when fitting an implicit curve.
        trial = f(xdata, *(np.ones(count) if p0 is None else np.ravel(p0)))
        ydata = np.full(np.size(trial), ydata.item())
    if method in (None, "lm") and not limits:
        check_enough_points(count, ydata, omits)

    budget, gradient = step_budget(kwargs), jac if callable(jac) else "auto"
    if callable(jac) and kwargs.get("col_deriv"):
        gradient = lambda *args: np.transpose(jac(*args))  # noqa: E731
    ydata = ydata.ravel()
    if ydata.dtype.kind == "c" and (np.ndim(sigma) > 1 or callable(jac) or robust_loss(kwargs)):
        raise ValueError("Complex `ydata` takes no covariance matrix, `jac` or robust `loss`.")
    if sigma is not None and sigma.shape == (ydata.size,) * 2 and sigma.size > 1:
        f, gradient, ydata = with_independent_errors(f, gradient, ydata, sigma)
        sigma = None
    elif sigma is not None and sigma.size != 1 and sigma.shape != ydata.shape:
        raise ValueError("`sigma` has incorrect shape.")
    error_bars = 1.0 if sigma is None else np.abs(sigma).squeeze()
    robust, scale = robust_loss(kwargs), kwargs.get("f_scale", 1.0)
    if robust:
        target = np.column_stack(np.broadcast_arrays(ydata, 1 / (scale * error_bars)))
        options: dict[str, Any] = {"loss": robust.by_row}
    else:
        target = ydata
        options = _weighing(error_bars) if sigma is not None or absolute_sigma else {}
    options |= {"bounds": limits, "gradient": gradient, "missing": "drop" if omits else "raise"}

    is_checked = nan_policy is None if check_finite is None else check_finite
    rows, as_xdata = as_rows(xdata, ydata.size, is_checked and isinstance(xdata, np.ndarray))
    model = PositionalModel(f, count, as_xdata)
    init = None if start is None else start_by_name(model.names, start, limits)

    def residuals(params: np.ndarray) -> np.ndarray:
        return ((np.ravel(f(xdata, *params)) - ydata) / error_bars)[~np.isnan(ydata)]

    callback = _callback(kwargs["callback"], residuals) if kwargs.get("callback") else None
    try:
        fit = _solve(model, rows, target, {"init": init, **options}, budget, callback, key)
    except TypeError, ValueError:
        point = np.clip(1.0, *bound_arrays(limits, count)) if p0 is None else np.ravel(p0)
        with np.errstate(all="ignore"):
            f(xdata, *point)  # If the model is what failed, its own exception is the one to raise.
        raise

    popt = fit.result.solution.theta.copy()
    if robust:
        pcov = robust_covariance(fit, robust, scale, absolute_sigma)
    else:
        pcov = _covariance(fit, absolute_sigma)
    if pcov is None:
        message = "Covariance of the parameters could not be estimated"
        warnings.warn(message, scipy.optimize.OptimizeWarning, stacklevel=2)
        pcov = np.full((count, count), np.inf)
    if not full_output:
        return popt, pcov
    details = {"nfev": round(fit.passes), "fvec": residuals(popt)}
    return popt, pcov, details, fit.result.solution.verdict, 1


def _weighing(error_bars: np.ndarray | float) -> dict[str, Any]:
    """Return the keywords for these error bars. An infinite one has SciPy ignore its point."""
    is_used = ~np.isinf(error_bars)
    if is_used.all():
        return {"sigma": error_bars}
    return {"sigma": np.where(is_used, error_bars, 1), "weights": is_used}


def _solve(
    model: PositionalModel,
    rows: np.ndarray,
    target: np.ndarray,
    options: Mapping[str, Any],
    budget: int | None,
    callback: Callable[[Fit], None] | None,
    key: Hashable | None,
) -> Fit:
    try:
        problem = Problem(model, rows, target, **options)
        fit = problem.fit(Auto(steps=budget) if budget else None, callback=callback)
    except MissingValueError as error:
        advice = 'To leave such rows out, use nan_policy="omit"'
        raise MissingValueError(error.place, advice) from None
    except FitError as error:
        raise FitError(f"Optimal parameters not found: {error}", error.fit) from None
    if key:
        repeated.remember(key, ProblemArguments(model, rows, target, problem.options), fit)
    return fit


def _callback(
    function: Callable[..., Any], residuals: Callable[[np.ndarray], np.ndarray]
) -> Callable[[Fit], None]:
    """Adapt SciPy's callback, which takes the parameters or else an `intermediate_result`."""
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


def _covariance(fit: Fit, absolute_sigma: bool) -> np.ndarray | None:
    """Return `pcov`. As in SciPy, a parameter on its bound keeps its variance."""
    result = fit.result
    information = result.solution.information
    if information is not None and information.root is not None and information.is_active.any():
        layout = result.model.parameters
        released = replace(information, is_active=layout.low == layout.high)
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
