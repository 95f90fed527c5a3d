"""Quantities that follow from the parameters, with errors by the delta method.

Every array here has the fits on its first axis, and one fit is the case of one row.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from downslope.data.rows import scattered_positions
from downslope.graph import build
from downslope.graph.gradient import jacobian
from downslope.graph.interpret import evaluate
from downslope.graph.nodes import column, variable
from downslope.graph.paths import traced_call
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift
from downslope.problem.agreement import same_but_for_rounding
from downslope.problem.calls import signature_of
from downslope.problem.model import Model
from downslope.problem.names import unknown
from downslope.problem.syntax import parse
from downslope.results.entries import entries_of
from downslope.results.result import Result
from downslope.results.summary import rounded
from downslope.results.uncertainty import critical_value, lengths

_ENTRY = re.compile(r"`[^`]*`|[^\W\d]\w*\[[^\[\]]*\]")
_CHECKED_FITS = 8  # On which the graph is compared with the function.
_RELATIVE_STEP = 6e-6  # The cube root of float64's precision suits central differences.


class Derived(NamedTuple):
    """A function of the parameters, with its standard error and confidence interval."""

    value: Any
    stderr: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        if np.ndim(self.value):
            return repr(self)
        value, error = rounded(self.value, self.stderr)
        low, high = (rounded(each, self.stderr)[0] for each in (self.low, self.high))
        return f"{value} ± {error or self.stderr} (from {low} to {high})"


class Quantity:
    """A formula, or a function whose arguments are named like parameters.

    It takes all of a fit's values as one vector: theta, and then the fixed parameters.
    """

    def __init__(self, what: str | Callable[..., Any], model: Model) -> None:
        self._places, self._entries = model.parameters.places, entries_of(model)
        self._function: Callable[..., Any]
        if isinstance(what, str):
            formula = parse("~" + _ENTRY.sub(self._quoted, what))
            if formula.terms is not None:
                raise ValueError("linear(...) belongs in a model, not in a derived quantity.")
            self._names = formula.expression.names
            self._function = lambda **values: formula.expression(values)
        elif callable(what):
            self._names, self._function = _arguments_of(what, self._places), what
        else:
            raise TypeError(f"Give a formula or a function of the parameters, not {what!r}.")
        for name in self._names:
            if name not in self._places and name not in self._entries:
                raise unknown(name, "The quantity", "a parameter of the model", self._places)

    def _quoted(self, match: re.Match[str]) -> str:
        """Make one name of an entry such as `top[treated]`."""
        name = re.sub(r"\s*,\s*", ", ", re.sub(r"""\s*["']\s*""", "", match[0]))
        return next((f"`{x}`" for x in (match[0], name) if x in self._entries), match[0])

    def _arguments(self, values: Any) -> dict[str, Any]:
        arguments = {}
        for name in self._names:
            parameter, index = (name, ()) if name in self._places else self._entries[name]
            place, shape = self._places[parameter]
            whole = values[place].reshape(shape) if shape else values[place.start]
            arguments[name] = whole[index] if index else whole
        return arguments

    def __call__(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self._function(**self._arguments(values.copy())), float)

    def linearised(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return its value for each row of `values`, and its gradients along a last axis."""
        checked = scattered_positions(len(values), _CHECKED_FITS)
        direct = np.array([self(values[at]) for at in checked])
        with suppress(Exception):  # It has been called, so it only cannot be traced.
            value, slopes = self._traced(values)
            if same_but_for_rounding(value[checked], direct):
                return value, slopes
        slopes = np.array([self._differences(each) for each in values])
        return np.array([self(each) for each in values]), slopes

    def _traced(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source, rows = (kind("values", values.shape[1:]) for kind in (variable, column))
        result = traced_call(self._function, **self._arguments(Traced(source)))
        node = build.convert(lift(result).node, "float")
        roots = substitute([node, *jacobian(node, [source])], {source: rows})
        with np.errstate(all="ignore"):
            found = evaluate(roots, {rows: values.T})
        value, slopes = (
            np.broadcast_to(np.moveaxis(each, -1, 0), (len(values), *root.shape))
            for each, root in zip(found, roots, strict=True)
        )
        return value, slopes

    def _differences(self, values: np.ndarray) -> np.ndarray:
        steps = _RELATIVE_STEP * np.where(values == 0, 1, abs(values))
        changes = [self(values + each) - self(values - each) for each in np.diag(steps)]
        return np.stack(changes, -1) / (2 * steps)


def _arguments_of(function: Callable[..., Any], parameters: Mapping[str, Any]) -> list[str]:
    arguments = signature_of(function).parameters.values()
    named = [x for x in arguments if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    names = [x.name for x in named if x.name in parameters or x.default is x.empty]
    takes_all = any(x.kind == x.VAR_KEYWORD for x in arguments)
    return list(dict.fromkeys([*names, *parameters])) if takes_all else names


def flat_values(model: Model, params: Mapping[str, Any], count: int) -> np.ndarray:
    """Return the vectors that a `Quantity` takes."""
    places = model.parameters.places
    values = np.empty((count, max(place.stop for place, _ in places.values())))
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
    errors = propagated(slopes[None], uncertainty.factor[None], on_bound[None])[0]
    return np.where(uncertainty.cannot_determine(slopes[..., : layout.size]), np.inf, errors)


def dof_in(result: Result, slopes: np.ndarray) -> np.ndarray:
    """Return the degrees of freedom of the intervals' t, for quantities with these gradients."""
    return result.uncertainty.dof_of(slopes[..., : result.model.parameters.size])


def with_interval(value: np.ndarray, errors: np.ndarray, degrees: Any, level: float) -> Derived:
    reach = errors * critical_value(level, degrees)
    with np.errstate(invalid="ignore"):
        return Derived(value, errors, value - reach, value + reach)


def derive(result: Result, what: str | Callable[..., Any], level: float) -> Derived:
    model = result.model
    values = flat_values(model, model.parameters.named(result.solution.theta), 1)
    (value,), (slopes,) = Quantity(what, model).linearised(values)
    errors = errors_in(result, slopes)
    derived = with_interval(np.array(value), errors, dof_in(result, slopes), level)
    return derived if value.shape else Derived(*map(float, derived))
