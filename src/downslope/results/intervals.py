"""Confidence intervals for a model's output, and prediction intervals for new observations."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import scipy.special
lazy import scipy.stats

from downslope.data.units import in_unit, unit_of, without_unit
from downslope.graph import build
from downslope.graph.gradient import jacobian
from downslope.graph.indexing import stack
from downslope.graph.nodes import Node
from downslope.graph.operations import expit
from downslope.graph.tracer import Traced
from downslope.problem.formulas.definition import table_for
from downslope.problem.losses import Loss, Tweedie
from downslope.problem.models.definitions import column_named
from downslope.problem.partitions import is_dask
from downslope.problem.rows.reading import TARGET
from downslope.results.prediction import by_partition, by_row
from downslope.results.result import Result, Setup
from downslope.results.uncertainty import ONLY_SHARED, critical_value


class Interval(NamedTuple):
    low: np.ndarray
    high: np.ndarray


class Noise(NamedTuple):
    """How precise new rows are. Each is a number, an array, a column's name, or None."""

    sigma: Any = None
    weights: Any = None
    trials: Any = None

    def or_as_fitted(self, setup: Setup) -> Noise:
        """Return the fit's own numbers and columns, if nothing is given."""
        if any(each is not None for each in self):
            return self
        # Under a sandwich the weights are sampling weights, which say nothing of a row's noise.
        names = ["sigma", "trials"] if setup.get("errors") == "sandwich" else self._fields
        own = {name: setup.get(name) for name in names}
        return Noise(**{name: x for name, x in own.items() if np.isscalar(x)})


def interval(
    result: Result,
    setup: Setup,
    data: object,
    level: float,
    kind: str,
    noise: Noise,
    as_response: bool = False,
) -> Interval:
    """Return limits by the delta method, which stay in the range of a rate or a probability.

    `as_response` takes them through the inverse of the loss's link, to the scale of y.
    """
    critical_value(level, 1)
    if kind not in ("confidence", "prediction"):
        raise ValueError(f'kind must be "confidence" or "prediction", not {kind!r}.')
    model, uncertainty = result.model, result.uncertainty
    if uncertainty.why_none:
        raise ValueError(f"This fit has no intervals: {uncertainty.why_none}.")
    if as_response and model.classes is not None and model.loss.variance(0.5) is None:
        raise ValueError(f"The {model.loss} loss has intervals only for the model's scores.")
    if uncertainty.is_withheld.any():
        raise ValueError(f"This fit has no intervals for predictions. {ONLY_SHARED}")
    if is_dask(data):
        if any(map(np.ndim, noise)):
            raise TypeError("For a Dask collection, give sigma or weights as a number or a column.")
        both = by_partition(
            model,
            lambda part: np.stack(
                interval(result, setup, part, level, kind, noise, as_response), -1
            ),
            data,
            (*model.output_shape, 2),
            model.dtype,
        )
        return Interval(both[..., 0], both[..., 1])

    found = by_row(model, result.solution.theta, data, lambda node: _moments(result, node))
    centre, variance, *dof = np.moveaxis(found, -1, 0)
    if uncertainty.lacks_spare_rows:
        variance = variance + np.inf
    multiple = critical_value(level, dof[0] if dof else uncertainty.entry_dof.min(initial=np.inf))
    loss = model.loss
    if kind == "confidence":
        limits = _within(loss.domain, centre, multiple * np.sqrt(variance))
        with np.errstate(over="ignore"):
            return Interval(*map(loss.mean, limits)) if as_response else limits
    if as_response and not loss.predicts_mean:  # A canonical link's inverse has the slope V(mean).
        centre, loss = loss.mean(centre), loss.of_mean()
        variance = variance * loss.variance(centre) ** 2

    given = _as_numbers(result, data, noise.or_as_fitted(setup), centre, noise)
    if given.sigma is not None:
        scatter = np.square(given.sigma) * _error_bar_factor(result, given)
        return _around(centre, multiple * np.sqrt(variance + scatter))
    _check_implies_noise(loss)
    weight = _weight_of_new_rows(result, setup, given)
    with np.errstate(divide="ignore"):  # A row of no weight could be anywhere.
        variance = variance + uncertainty.dispersion * loss.variance(centre) / weight
    if loss.domain == (-np.inf, np.inf):
        return _around(centre, multiple * np.sqrt(variance))
    information = uncertainty.information
    trials = weight * information.mean_weight if information and information.has_precisions else 1
    return _skewed(loss, centre, variance, scipy.special.ndtr(-multiple), trials)


def _moments(result: Result, node: Node) -> Node:
    """Return the output beside its variance, and its degrees of freedom if those differ."""
    uncertainty, variables = result.uncertainty, result.model.parameters.variables
    slopes = Traced(build.flattened(jacobian(node, variables), len(node.shape)))
    is_open = uncertainty.reaches_null_space(slopes)
    variance = _squared_length(slopes, uncertainty.factor)
    if uncertainty.groups:
        variance = variance + uncertainty.group_variance(slopes)
        is_open = (abs(slopes) * uncertainty.undetermined).sum(-1) > 0
    moments = [Traced(node), np.where(is_open, np.inf, variance)]
    if not uncertainty.has_one_dof:
        moments.append(uncertainty.mixed_dof(slopes))
    return stack(moments, -1).node


def _squared_length(slopes: Traced, directions: np.ndarray) -> Traced:
    return ((slopes @ directions) ** 2).sum(-1) if directions.size else 0 * slopes.sum(-1)


def _around(centre: np.ndarray, reach: np.ndarray) -> Interval:
    return Interval(centre - reach, centre + reach)


@np.errstate(all="ignore")
def _within(domain: tuple[float, float], centre: np.ndarray, reach: np.ndarray) -> Interval:
    """Return limits that are symmetric in the logarithm of a rate, or the logit of a probability.

    A centre on or beyond the boundary has neither, and its plain limits are cut off there.
    """
    low, high = domain
    plain = np.clip(_around(centre, reach), low, high)
    if np.isinf(low):
        return Interval(*plain)
    if np.isinf(high):
        linked = low + np.exp(_around(np.log(centre - low), reach / (centre - low)))
    else:
        share = (centre - low) / (high - low)
        spread = reach / (high - low) / (share * (1 - share))
        linked = low + (high - low) * expit(np.array(_around(scipy.special.logit(share), spread)))
    return Interval(*np.where((low < centre) & (centre < high), linked, plain))


def _as_numbers(
    result: Result, data: object, noise: Noise, centre: np.ndarray, asked_for: Noise
) -> Noise:
    """Read the columns that are named. One that only the fit named may be absent."""
    found = {}
    for name, value in noise._asdict().items():
        if isinstance(value, str):
            table = table_for(result.model.definition, data, [value])
            if table is None or table.match(value) is None:
                if getattr(asked_for, name) is None:
                    return Noise()
                raise ValueError(f"{name} names the column {value!r}, which the data lacks.")
            column = column_named(value, table, name)
            value = table.read([column], numbers=[column])[column]
        if value is not None:
            numbers = np.asarray(without_unit(value), float)
            if name == "sigma":
                fitted = (result.model.units or {}).get(TARGET)
                numbers = in_unit(numbers, unit_of(value), fitted, name, "y", is_difference=True)
            found[name] = _for_each_row(numbers, name, centre)
    return Noise(**found)


def _for_each_row(values: np.ndarray, name: str, centre: np.ndarray) -> np.ndarray:
    if (values < 0).any():
        raise ValueError(f"{name} must not be negative.")
    if values.ndim == 1 and centre.ndim > 1 and len(values) == len(centre):
        values = np.expand_dims(values, tuple(range(1, centre.ndim)))
    try:
        return np.broadcast_to(values, centre.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {values.shape}, but the predictions have {centre.shape}."
        ) from None


def _error_bar_factor(result: Result, given: Noise) -> np.ndarray | float:
    """Return what a row's weight multiplies the square of its error bar by."""
    information = result.uncertainty.information
    if given.weights is None or information is None or result.precision is None:
        return 1.0
    return result.uncertainty.dispersion * information.mean_weight / given.weights


def _check_implies_noise(loss: Loss) -> None:
    if loss.variance(0.5) is None or not loss.predicts_mean:
        hint = "" if loss.predicts_mean else ' For the scale of y, give scale="response".'
        raise ValueError(
            f"The {loss} loss does not say how far new observations scatter.{hint} Give their "
            "sigma, or ask for a confidence interval."
        )


def _weight_of_new_rows(result: Result, setup: Setup, given: Noise) -> np.ndarray | float:
    """Return the new rows' weights, over the mean of those that were fitted."""
    information = result.uncertainty.information
    assert information is not None
    weights = given.weights if given.trials is None else given.trials
    has_error_bars = result.precision is not None
    are_ignored = not information.has_precisions
    if weights is not None and not has_error_bars and not are_ignored:
        return weights / information.mean_weight
    are_sampling_weights = setup.get("errors") == "sandwich" and not has_error_bars
    if information.has_equal_weights or are_sampling_weights or are_ignored:
        return 1.0
    name = next((x for x in ("sigma", "trials") if setup.get(x) is not None), "weights")
    column = f", or in a column {setup[name]!r}" if isinstance(setup.get(name), str) else ""
    raise ValueError(
        f"The fitted rows differ in their {name}, so a prediction interval needs those of the new "
        f"rows. Give them as `{name}`{column}."
    )


@np.errstate(all="ignore")
def _skewed(
    loss: Loss, mean: np.ndarray, variance: np.ndarray, tail: np.ndarray, trials: np.ndarray | float
) -> Interval:
    """Return the quantiles of the distribution in the loss's range that has these two moments."""
    expected, spread = mean * trials, variance * trials**2
    unit: np.ndarray | float
    if isinstance(loss, Tweedie):
        quantile, unit = partial(loss.approximate_quantile, mean=mean, variance=variance), 1.0
    elif np.isinf(loss.domain[1]):
        chance = np.minimum(expected / spread, 1 - 1e-9)
        quantile, unit = scipy.stats.nbinom(expected * chance / (1 - chance), chance).ppf, trials
    else:
        inflation = spread / (expected * (1 - mean))
        size = 1 / np.clip((inflation - 1) / np.maximum(trials - 1, 1), 1e-7, 0.999) - 1
        law = scipy.stats.betabinom(np.rint(trials), mean * size, (1 - mean) * size)
        quantile, unit = law.ppf, trials
    limits = np.array([quantile(tail), quantile(1 - tail)]) / unit
    is_unknown = np.isnan(limits) & ~np.isnan(mean + variance)
    plain = _around(mean, -scipy.special.ndtri(tail) * np.sqrt(variance))
    return Interval(*np.where(is_unknown, np.clip(plain, *loss.domain), limits))
