"""The delta method: standard errors of tied parameters, and of other quantities with gradients."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from downslope.problem.model import Model
from downslope.results.result import Result
from downslope.results.uncertainty import lengths


def flat_values(model: Model, params: Mapping[str, Any], count: int) -> np.ndarray:
    """Return a row for each fit, with theta and then the fixed parameters."""
    places = model.parameters.places
    values = np.empty((count, model.parameters.total_size))
    for name, (place, _) in places.items():
        values[:, place] = np.reshape(params[name], (count, -1))
    return values


def propagated(slopes: np.ndarray, factors: np.ndarray, on_bound: np.ndarray) -> np.ndarray:
    """Return standard errors, from gradients and square roots of covariances.

    They are NaN for a quantity that depends on an entry that is `on_bound`.
    """
    count, size = on_bound.shape
    flat = slopes.reshape(count, -1, slopes.shape[-1])[..., :size]
    flat = np.where(factors.any(-1)[:, None] | on_bound[:, None], flat, 0)  # Of fixed entries.
    with np.errstate(all="ignore"):
        errors = lengths(flat @ factors)
    return np.where(((flat != 0) & on_bound[:, None]).any(-1), np.nan, errors).reshape(
        slopes.shape[:-1]
    )


def errors_in(result: Result, slopes: np.ndarray) -> np.ndarray:
    """Return the standard errors, in one fit, of quantities with these gradients."""
    layout, uncertainty = result.model.parameters, result.uncertainty
    if uncertainty.why_none:
        return np.full(slopes.shape[:-1], np.nan)
    on_bound = (uncertainty.is_active | uncertainty.is_at_limit) & (layout.low < layout.high)
    on_bound |= uncertainty.is_withheld
    errors = propagated(slopes[None], uncertainty.factor[None], on_bound[None])[0]
    if uncertainty.groups:
        errors = np.hypot(errors, uncertainty.group_variance(slopes[..., : layout.size]) ** 0.5)
    return np.where(uncertainty.cannot_determine(slopes[..., : layout.size]), np.inf, errors)


def all_errors(result: Result) -> np.ndarray:
    """Return the standard errors of theta and then of the fixed parameters, which have none."""
    layout = result.model.parameters
    values = layout.all_values(result.solution.theta)
    errors = np.zeros(len(values))
    errors[: layout.size] = np.where(layout.low == layout.high, 0, result.uncertainty.errors)
    if layout.ties:
        errors[layout.ties.positions] = errors_in(result, layout.ties.gradients(values))
    return errors
