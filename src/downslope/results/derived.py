"""Quantities that follow from the parameters, with errors by the delta method.

Every array here has the fits on its first axis, and one fit is the case of one row.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from downslope.data.rows import scattered_positions
from downslope.graph import build
from downslope.graph.differences import DEFAULT_STEP
from downslope.graph.gradient import jacobian
from downslope.graph.interpret import evaluate
from downslope.graph.nodes import column, variable
from downslope.graph.paths import traced_call
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift
from downslope.problem.agreement import same_but_for_rounding
from downslope.problem.constraints.quantities import Quantity, QuantityRule
from downslope.problem.model import Model
from downslope.results.propagation import errors_in, flat_values
from downslope.results.result import Result
from downslope.results.summary import rounded
from downslope.results.uncertainty import critical_value

_CHECKED_FITS = 8  # On which the graph is compared with the function.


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


class DerivedQuantity(Quantity):
    """A quantity that takes all of a fit's values as one vector: theta, and then the fixed ones."""

    def __init__(self, rule: QuantityRule, model: Model) -> None:
        super().__init__(rule, model)
        self._layout = model.parameters

    def _arguments(self, values: Any) -> dict[str, Any]:
        def value_of(name: str) -> Any:
            place, shape = self._layout.places[name]
            return values[place].reshape(shape) if shape else values[place.start]

        return self.arguments_from(value_of)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self.function(**self._arguments(values.copy())), float)

    def linearised(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return its value for each row of `values`, and its gradients along a last axis."""
        value, slopes = self._without_ties(values)
        return value, self._layout.ties.chained(slopes, values) if self._layout.ties else slopes

    def _without_ties(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
        result = traced_call(self.function, **self._arguments(Traced(source)))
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
        steps = DEFAULT_STEP * np.where(values == 0, 1, abs(values))
        changes = [self(values + each) - self(values - each) for each in np.diag(steps)]
        return np.stack(changes, -1) / (2 * steps)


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
    (value,), (slopes,) = DerivedQuantity(what, model).linearised(values)
    errors = errors_in(result, slopes)
    derived = with_interval(np.array(value), errors, dof_in(result, slopes), level)
    return derived if value.shape else Derived(*map(float, derived))
