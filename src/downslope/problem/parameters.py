"""Parameters by name for users, and as one flat vector, `theta`, for methods."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np

from downslope.graph.nodes import Node, Shape, variable
from downslope.problem.names import unknown


@dataclass(frozen=True)
class Parameter:
    """An array that the model takes. With `labels`, users know it as one name for each row."""

    name: str
    shape: Shape = ()
    labels: tuple[str, ...] = ()
    role: Literal["own", "intercept", "coefficient"] = "own"  # The last two come from `linear`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@lru_cache(maxsize=64)
def uniform(value: float, size: int) -> np.ndarray:
    """A read-only array of one value, which takes no memory."""
    return np.broadcast_to(value, size)


def as_numbers(value: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(None if np.ma.is_masked(value) else value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "fiub" or not array.size:
        raise TypeError(f"{what} must be a number or an array of numbers, not {value!r}.")
    return array.astype(np.float64, copy=False)


def by_name(values: Any, what: str) -> Mapping[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"{what} must be a dict by parameter name, not {type(values).__name__}.")
    return values or {}


class Parameters:
    """The layout of all parameters, with their start and bounds.

    One that is wholly fixed is a constant of the model and no part of `theta`. A fixed entry of a
    larger array has equal bounds. An unknown start is NaN.
    """

    def __init__(
        self,
        declared: Sequence[Parameter],
        init: Mapping[str, Any],
        bounds: Mapping[str, Any],
        fixed: Mapping[str, Any],
    ) -> None:
        self.declared = tuple(declared)
        self.bounds, self.fixed = dict(bounds), dict(fixed)
        self.moving = [each for each in declared if each.labels or each.name not in fixed]
        held = [each for each in declared if each not in self.moving]
        self.slices: dict[str, slice] = {}
        end = 0
        for each in (*self.moving, *held):
            self.slices[each.name] = slice(end, end := end + each.size)
        self.size = sum(each.size for each in self.moving)
        self.places: dict[str, tuple[slice, Shape]] = {}
        for each in declared:
            first, shape = self.slices[each.name].start, each.shape[bool(each.labels) :]
            for label in each.labels or [each.name]:
                self.places[label] = slice(first, first := first + math.prod(shape)), shape

        values = np.zeros(end)
        for each in declared:
            if each.role == "own":
                values[self.slices[each.name]] = np.nan
        self._assign(values, init, "init")
        self._assign(values, fixed, "fixed")
        self._values = values
        self.start = values[: self.size]
        self.is_bounded = bool(bounds) or len(fixed) > len(held)
        self.low, self.high = (each[: self.size] for each in self._limits(init))

    def _assign(self, flat: np.ndarray, values: Mapping[str, Any], what: str) -> None:
        for name, value in values.items():
            place, shape = self.place(name, what)
            if type(value) is float and math.isfinite(value):
                flat[place] = value
                continue
            if np.ma.is_masked(value) and what == "init":  # Only some entries have a start.
                flat[place] = np.where(value.mask.ravel(), flat[place], value.data.ravel())
                continue
            array = as_numbers(value, f"{what}[{name!r}]")
            if array.shape not in (shape, ()):
                raise ValueError(
                    f"{what}[{name!r}] has shape {array.shape}, but {name} has {shape}."
                )
            if np.isnan(array).any() if what == "bounds" else not np.isfinite(array).all():
                raise ValueError(f"{what}[{name!r}] is not finite.")
            flat[place] = array.ravel()

    def _limits(self, init: Mapping[str, Any]) -> list[np.ndarray]:
        limits = [uniform(edge, len(self._values)) for edge in (-np.inf, np.inf)]
        if not self.is_bounded:
            return limits
        for name, pair in self.bounds.items():
            if not isinstance(pair, Sequence | np.ndarray) or len(pair) != 2:
                raise TypeError(f"bounds[{name!r}] must be a pair (low, high); None is no limit.")
            self.place(name, "bounds")
        low, high = limits = [each.copy() for each in limits]
        for side, limit in enumerate(limits):
            given = {
                name: pair[side] for name, pair in self.bounds.items() if pair[side] is not None
            }
            self._assign(limit, given, "bounds")
        for name in self.bounds:
            place = self.places[name][0]
            if (low[place] > high[place]).any():
                raise ValueError(f"The lower bound of {name!r} is above its upper bound.")
            inside = np.clip(self._values[place], low[place], high[place])
            is_outside = (self._values[place] < inside) | (self._values[place] > inside)
            if (name in init or name in self.fixed) and is_outside.any():
                raise ValueError(f"The value given for {name!r} is outside its bounds.")
            self._values[place] = np.where(low[place] == high[place], low[place], inside)
        for limit in limits:
            self._assign(limit, self.fixed, "fixed")
        return limits

    def place(self, name: str, what: str) -> tuple[slice, Shape]:
        if name not in self.places:
            raise unknown(name, what, "a parameter of the model", self.places)
        return self.places[name]

    @cached_property
    def variables(self) -> tuple[Node, ...]:
        """The graph's input for each moving parameter."""
        return tuple(variable(f"parameter {each.name}", each.shape) for each in self.moving)

    def inputs(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """The values of `variables`."""
        return {
            name: theta[place].reshape(shape) if shape else theta[place.start]
            for name, place, shape in self._variable_places
        }

    @cached_property
    def _variable_places(self) -> list[tuple[str, slice, Shape]]:
        pairs = zip(self.moving, self.variables, strict=True)
        return [(node.detail, self.slices[each.name], each.shape) for each, node in pairs]

    def arguments(self, theta: np.ndarray) -> dict[str, Any]:
        """What the model is called with."""
        values = np.concatenate([theta, self._values[self.size :]])
        return {x.name: values[self.slices[x.name]].reshape(x.shape)[()] for x in self.declared}

    def named(self, theta: np.ndarray, fixed: float | None = None) -> dict[str, Any]:
        """Floats and arrays by the users' names. Fixed ones have their value, or else `fixed`.

        Several points, one in each row of `theta`, give arrays with the points first.
        """
        lead = theta.shape[:-1]
        values = np.empty((*lead, len(self._values)))
        values[..., : self.size] = theta
        values[..., self.size :] = self._values[self.size :] if fixed is None else fixed
        return {
            name: values[..., place].reshape(lead + shape)
            if lead + shape
            else float(values[place.start])
            for name, (place, shape) in self.places.items()
        }

    def flatten(self, params: Mapping[str, Any]) -> np.ndarray:
        """The inverse of `named`. Fixed parameters may be left out."""
        values = self._values.copy()
        self._assign(values, by_name(params, "params"), "params")
        for name, (place, _) in self.places.items():
            if name not in params and name not in self.fixed:
                raise ValueError(f"params has no value for {name!r}.")
            if name in self.fixed and (values[place] != self._values[place]).any():
                raise ValueError(f"params changes {name!r}, which is fixed.")
        return values[: self.size]

    def entry_names(self) -> list[str]:
        """A name for each entry of `theta`, such as `k` or `w[2, 0]`."""
        return [
            f"{name}[{', '.join(map(str, index))}]" if shape else name
            for name, (place, shape) in self.places.items()
            if place.start < self.size
            for index in np.ndindex(shape)
        ]


def projected_gradient(
    theta: np.ndarray, gradient: np.ndarray, l1: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return a smooth gradient plus an L1 penalty's, less what bounds and zeros hold back."""
    total = gradient + np.where(theta == 0, -np.clip(gradient, -l1, l1), l1 * np.sign(theta))
    return np.where(((theta <= low) & (total > 0)) | ((theta >= high) & (total < 0)), 0.0, total)
