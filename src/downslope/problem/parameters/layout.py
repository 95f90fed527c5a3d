"""Parameters by name for users, and as one flat vector, `theta`, for methods."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np

from downslope.graph.nodes import Node, Shape, variable
from downslope.graph.tracer import Traced
from downslope.problem.names import unknown
lazy from downslope.problem.parameters.ties import Ties

type Values = Mapping[str, Any]


@dataclass(frozen=True)
class Parameter:
    """An array that the model takes. With `labels`, users know it as one name for each row."""

    name: str
    shape: Shape = ()
    labels: tuple[str, ...] = ()
    role: Literal["own", "intercept", "coefficient"] = "own"  # The last two come from `linear`.
    default: float = field(default=math.nan, compare=False)  # Its start, unless `init` has one.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def named_shape(self) -> Shape:
        """The shape of what each of its names stands for: one row, if it has `labels`."""
        return self.shape[1:] if self.labels else self.shape


@lru_cache(maxsize=64)
def uniform(value: float, size: int) -> np.ndarray:
    """Return a read-only array of one value, which takes no memory."""
    return np.broadcast_to(value, size)


def as_numbers(value: object, what: str) -> np.ndarray:
    try:
        array = np.asarray(None if np.ma.is_masked(value) else value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "fiub" or not array.size:
        raise TypeError(f"{what} must be a number or an array of numbers, not {value!r}.")
    return array.astype(np.float64, copy=False)


def by_name(values: object, what: str) -> Mapping[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"{what} must be a dict by parameter name, not {type(values).__name__}.")
    return values or {}


def is_pair(value: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and len(value) == 2


def require_pair(name: str, bounds: object) -> None:
    if not is_pair(bounds):
        raise TypeError(f"bounds[{name!r}] must be a pair (low, high); None is no limit.")


def entry_name(parameter: str, labels: Sequence[object]) -> str:
    """Return a name such as `k`, `w[2, 0]` or `top[treated]`."""
    return f"{parameter}[{', '.join(map(str, labels))}]" if labels else parameter


class Parameters:
    """The layout of all parameters, with their start and bounds.

    One that is wholly fixed is a run-time input, and no part of `theta`. A fixed entry of a
    larger array has equal bounds. An unknown start is NaN. A tied one is laid out as if fixed.
    """

    ties: Ties | None = None
    constants: Mapping[Node, np.ndarray] = frozendict()  # Those that the graph takes as inputs.

    def __init__(
        self,
        declared: Sequence[Parameter],
        init: Mapping[str, Any],
        bounds: Mapping[str, Any],
        fixed: Mapping[str, Any],
    ) -> None:
        self.declared = tuple(declared)
        self.moving = [each for each in declared if each.labels or each.name not in fixed]
        wholly_fixed = [each for each in declared if each not in self.moving]
        self.slices: dict[str, slice] = {}
        end = 0
        for each in (*self.moving, *wholly_fixed):
            self.slices[each.name] = slice(end, end := end + each.size)
        self.size = sum(each.size for each in self.moving)
        self.places: dict[str, tuple[slice, Shape]] = {}
        for each in declared:
            first, shape = self.slices[each.name].start, each.named_shape
            for label in each.labels or [each.name]:
                self.places[label] = slice(first, first := first + math.prod(shape)), shape
        self.total_size = end  # With the wholly fixed parameters.
        self._are_numbers = all(not each.shape for each in declared) and not wholly_fixed
        # The graph's inputs: one for each moving parameter, and by name for each wholly fixed one.
        self.variables = tuple(variable(f"parameter {x.name}", x.shape) for x in self.moving)
        self.fixed_variables = {x.name: variable(f"fixed {x.name}", x.shape) for x in wholly_fixed}
        self._unset = np.zeros(end)
        for each in declared:
            if each.role == "own":
                self._unset[self.slices[each.name]] = each.default
        self._set_values(init, bounds, fixed)

    def with_values(self, init: Values | None, bounds: Values | None, fixed: Values | None) -> Self:
        """Return a copy with other values. The same names must be fixed."""
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__.copy()
        changed._set_values(init or {}, bounds or {}, fixed or {})
        return changed

    def with_constants(self, constants: Mapping[Node, np.ndarray]) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__ | {"constants": constants}
        return changed

    def _set_values(self, init: Values, bounds: Values, fixed: Values) -> None:
        self.bounds, self.fixed = dict(bounds), dict(fixed)
        self._values = values = self._unset.copy()
        self._assign(values, init, "init")
        self._assign(values, fixed, "fixed")
        self.start = values[: self.size]
        self.is_bounded = bool(bounds) or len(fixed) > len(self.fixed_variables)
        if self.is_bounded:
            self.low, self.high = (each[: self.size] for each in self._limits(init))
        else:
            self.low, self.high = uniform(-np.inf, self.size), uniform(np.inf, self.size)

    def _assign(self, flat: np.ndarray, values: Mapping[str, Any], what: str) -> None:
        for name, value in values.items():
            place, shape = self.place(name, what)
            if isinstance(value, (float, int)) and abs(value) < 1e308:
                flat[place if shape else place.start] = value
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
        for name, pair in self.bounds.items():
            require_pair(name, pair)
            self.place(name, "bounds")
        low, high = limits = [np.full(self.total_size, edge) for edge in (-np.inf, np.inf)]
        for side, limit in enumerate(limits):
            given = {
                name: pair[side] for name, pair in self.bounds.items() if pair[side] is not None
            }
            self._assign(limit, given, "bounds")
        is_crossed, is_outside = low > high, (self._values < low) | (self._values > high)
        for name in self.bounds if (is_crossed | is_outside).any() else ():
            place = self.places[name][0]
            if is_crossed[place].any():
                raise ValueError(f"The lower bound of {name!r} is above its upper bound.")
            if (name in init or name in self.fixed) and is_outside[place].any():
                raise ValueError(f"The value given for {name!r} is outside its bounds.")
        self._values[:] = np.where(
            low == high, low, np.minimum(np.maximum(self._values, low), high)
        )
        for limit in limits:
            self._assign(limit, self.fixed, "fixed")
        return limits

    def place(self, name: str, what: str) -> tuple[slice, Shape]:
        if name not in self.places:
            raise unknown(name, what, "a parameter of the model", self.places)
        return self.places[name]

    def input_nodes(self) -> dict[str, Node]:
        """Return each declared parameter's input of the graph."""
        moving = {each.name: node for each, node in zip(self.moving, self.variables, strict=True)}
        return moving | self.fixed_variables

    def nodes(self) -> dict[str, Node]:
        """Return each declared parameter's node: an input, or the graph of its tie."""
        return self.input_nodes() | dict(self.ties.nodes if self.ties else {})

    def positions(self) -> np.ndarray:
        """Return where each entry stands among `all_values`, in the order that users see."""
        return np.concatenate([np.arange(x.start, x.stop) for x, _ in self.places.values()])

    def by_place(self, nodes: Mapping[str, Node]) -> dict[str, Node]:
        """Return the nodes of declared parameters by the names that users know."""
        found: dict[str, Node] = {}
        for each in self.declared:
            node = nodes[each.name]
            rows = {label: Traced(node)[row].node for row, label in enumerate(each.labels)}
            found |= rows or {each.name: node}
        return found

    def is_tied(self, position: int) -> bool:
        return self.ties is not None and position in self.ties.positions

    def all_values(self, theta: np.ndarray) -> np.ndarray:
        """Return theta and then the fixed values, along the last axis, with the ties applied."""
        values = np.empty((*theta.shape[:-1], self.total_size))
        values[..., : self.size], values[..., self.size :] = theta, self._values[self.size :]
        return self.ties.fill_in(values) if self.ties else values

    def inputs(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of `variables`, and then `fixed_inputs`."""
        pairs = zip(self.moving, self.variables, strict=True)
        moving = {node.detail: self._part(theta, each.name, each.shape) for each, node in pairs}
        return moving | self.fixed_inputs()

    def fixed_inputs(self) -> dict[str, np.ndarray]:
        """Return the values of `fixed_variables` and of `constants`, by their nodes' names."""
        nodes = self.fixed_variables.items()
        fixed = {node.detail: self._part(self._values, name, node.shape) for name, node in nodes}
        return fixed | {node.detail: value for node, value in self.constants.items()}

    def arguments(self, theta: np.ndarray) -> dict[str, Any]:
        """Return what the model is called with."""
        if self._are_numbers:
            return dict(zip(self.slices, theta, strict=True))
        values = self.all_values(theta)
        return {x.name: self._part(values, x.name, x.shape) for x in self.declared}

    def _part(self, values: np.ndarray, name: str, shape: Shape) -> np.ndarray:
        place = self.slices[name]
        return values[place].reshape(shape) if shape else values[place.start]

    def named(self, theta: np.ndarray, fixed: float | None = None) -> dict[str, Any]:
        """Return the values by the users' names. Fixed ones have their own, or else `fixed`.

        Several points, one in each row of `theta`, give arrays with the points first.
        """
        if self._are_numbers and theta.ndim == 1:
            return dict(zip(self.places, theta.tolist(), strict=True))
        if fixed is None:
            return self.unflattened(self.all_values(theta))
        rest = np.full((*theta.shape[:-1], self.total_size - self.size), fixed)
        return self.unflattened(np.concatenate([theta, rest], -1))

    def unflattened(self, values: np.ndarray) -> dict[str, Any]:
        """Return by name a number for each of `all_values`."""
        lead = values.shape[:-1]
        return {
            name: values[..., place].reshape(lead + shape)
            if lead + shape
            else float(values[place.start])
            for name, (place, shape) in self.places.items()
        }

    def flatten(self, params: Mapping[str, Any]) -> np.ndarray:
        """Return theta, from values by name. Fixed parameters may be left out."""
        values = self._values.copy()
        self._assign(values, by_name(params, "params"), "params")
        if self.ties:
            values[self.ties.positions] = self._values[self.ties.positions]
        for name, (place, _) in self.places.items():
            if name not in params and name not in self.fixed:
                raise ValueError(f"params has no value for {name!r}.")
            if name in self.fixed and (values[place] != self._values[place]).any():
                raise ValueError(f"params changes {name!r}, which is fixed.")
        return values[: self.size]


def projected_gradient(
    theta: np.ndarray, gradient: np.ndarray, l1: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return a smooth gradient plus an L1 penalty's, less what bounds and zeros hold back."""
    total = gradient + np.where(theta == 0, -np.clip(gradient, -l1, l1), l1 * np.sign(theta))
    return np.where(((theta <= low) & (total > 0)) | ((theta >= high) & (total < 0)), 0.0, total)
