"""Reads `init`, `fixed` and `bounds`: values by parameter, by level, or by an entry's name."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from downslope.data.categories import composed
from downslope.data.columns import plain_label
from downslope.data.messages import listing
from downslope.data.units import unit_of, without_unit
from downslope.graph.nodes import Shape
from downslope.problem.names import unknown
from downslope.problem.parameters.layout import (
    Parameter,
    Values,
    as_numbers,
    entry_name,
    require_pair,
)

type AxisLabels = Callable[[str, Shape], Sequence[Sequence[Any]]]


@dataclass(frozen=True)
class Settings:
    init: Values
    bounds: Values
    fixed: Values

    def names(self) -> list[str]:
        """Return the parameters that are given a value.

        Of an entry such as `top[treated]`, its array.
        """
        return [name.partition("[")[0] for name in (*self.init, *self.fixed)]

    @cached_property
    def are_plain(self) -> bool:
        """Whether every value is a number or an array, under the name of a whole parameter."""
        return all(_is_plain(name, value) for name, value in self._items())

    def without_labels(self, declared: Sequence[Parameter]) -> Settings:
        """Return what can be used before the parameters' levels are known."""
        own = {each.name for each in declared if not each.labels}

        def plain(values: Values) -> Values:
            return {name: x for name, x in values.items() if name in own and not _is_labelled(x)}

        # A bound takes its shape from the parameter, which may not have one yet.
        return Settings(plain(self.init), {}, plain(self.fixed))

    def entry_shapes(self) -> dict[str, Shape]:
        """Return the shape of one level's value, for each parameter given by level."""
        labelled = {name: _by_label(x) for name, x in {**self.init, **self.fixed}.items()}
        return {name: np.shape(next(iter(x.values()))) for name, x in labelled.items() if x}

    def in_units(self, units: Sequence[str]) -> Settings:
        """Convert quantities to the one among the data's `units` that measures the same thing."""
        if all(unit_of(value) is None for _, value in self._items()):
            return self

        def converted(name: str, value: object) -> Any:
            if isinstance(value, tuple | list):
                return type(value)(converted(name, each) for each in value)
            if isinstance(value, Mapping):
                return {label: converted(name, each) for label, each in value.items()}
            if (unit := unit_of(value)) is None:
                return value
            targets = {each for each in units if unit.converts_to(each)}
            if len(targets) != 1:
                raise ValueError(
                    f"The value for {name!r} is in {unit}, but the model is computed with plain "
                    f"numbers, in the data's units ({listing(units)}). Give it as a plain number."
                )
            return unit.convert(np.asarray(without_unit(value), float), targets.pop())

        given = (self.init, self.bounds, self.fixed)
        return Settings(*({name: converted(name, x) for name, x in each.items()} for each in given))

    def as_arrays(self, declared: Sequence[Parameter], axis_labels: AxisLabels) -> Settings:
        """Put values by level, and of single entries, in arrays whose other entries are masked."""
        if self.are_plain:
            return self
        reader = _Reader(declared, axis_labels)
        init, fixed = reader.arrays(self.init, "init"), reader.arrays(self.fixed, "fixed")
        low, high = (reader.arrays(_side(self.bounds, side), "bounds") for side in (0, 1))
        for name in [name for name, value in fixed.items() if np.ma.is_masked(value)]:
            value = fixed.pop(name)  # A fixed entry of a larger array has equal bounds.
            lowest, highest = (
                np.ma.filled(np.ma.asarray(limits.get(name, edge), float), edge)
                for limits, edge in ((low, -np.inf), (high, np.inf))
            )
            if np.ma.any((value < lowest) | (value > highest)):
                raise ValueError(f"The value given for {name!r} is outside its bounds.")
            low[name], high[name] = (np.where(value.mask, x, value.data) for x in (lowest, highest))
            if name in init:
                init[name] = np.ma.where(value.mask, init[name], value)
        bounds = {
            name: (_filled(low.get(name), -np.inf), _filled(high.get(name), np.inf))
            for name in low | high
        }
        return Settings(init, bounds, fixed)

    def _items(self) -> Iterator[tuple[str, Any]]:
        """Yield each name with its value, and with each value inside a pair or a dict."""
        for name, value in (*self.init.items(), *self.bounds.items(), *self.fixed.items()):
            yield name, value
            if isinstance(value, tuple | list) and len(value) == 2:
                yield from ((name, each) for each in value)
            elif isinstance(value, Mapping):
                yield from ((name, each) for each in value.values())


def by_position(value: object, levels: Mapping[str, tuple]) -> Any:
    """Return a series as an array, for a parameter that no column indexes directly.

    If its labels are a column's levels, as for `np.exp(log_height)[sample]`, it takes their order.
    """
    labelled = _by_label(value)
    if labelled is None:
        return value
    orders = (each for each in levels.values() if set(each) <= labelled.keys())
    if (order := next(orders, None)) is not None:
        return np.array([labelled[level] for level in order])
    return value if isinstance(value, Mapping) else np.asarray(value)


def _is_plain(name: str, value: object) -> bool:
    return "[" not in name and not _is_labelled(value)


def _is_labelled(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "axes") or hasattr(value, "indexes")


def _by_label(value: Any) -> dict[Any, Any] | None:
    """Return a dict, a pandas series or frame, or an xarray array as a dict by its first axis."""
    if not _is_labelled(value):
        return None
    if isinstance(value, Mapping):
        labels, entries = list(value), list(value.values())
    elif hasattr(value, "axes"):
        labels, entries = list(value.index), list(np.asarray(value))
    elif value.ndim and value.dims[0] in value.indexes:
        labels, entries = list(value.indexes[value.dims[0]]), list(np.asarray(value))
    else:
        return None
    labels = [plain_label(label) for label in labels]
    if len(set(labels)) < len(labels):
        raise ValueError(f"The label {max(labels, key=labels.count)!r} is given several values.")
    return dict(zip(labels, entries, strict=True))


def _side(bounds: Values, side: int) -> Values:
    """Return the lower or upper bounds, from pairs of values by level or pairs by level."""

    def of_pair(name: str, pair: Any) -> Any:
        require_pair(name, pair)
        return (-np.inf, np.inf)[side] if pair[side] is None else pair[side]

    return {
        name: of_pair(name, value)
        if (pairs := _by_label(value)) is None
        else {label: of_pair(name, pair) for label, pair in pairs.items()}
        for name, value in bounds.items()
    }


def _filled(limit: Any, edge: float) -> Any:
    return None if limit is None else np.ma.filled(limit, edge)


class _Reader:
    """Finds the entries that labels and names such as `top[treated]` stand for."""

    def __init__(self, declared: Sequence[Parameter], axis_labels: AxisLabels) -> None:
        self.axis_labels = axis_labels
        self.shapes = {
            label: each.named_shape for each in declared for label in each.labels or [each.name]
        }

    def arrays(self, values: Values, what: str) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        for name, value in values.items():
            labelled = _by_label(value)
            if labelled is None:
                is_entry = name not in self.shapes and "[" in name
                (entries if is_entry else arrays)[name] = value
            elif self.shapes.get(name):
                arrays[name] = self._by_level(name, value, labelled, what)
            elif name in self.shapes:
                raise TypeError(
                    f"{what}[{name!r}] has values by label, but no column indexes {name}, so it "
                    "must be a number or an array."
                )
            else:  # A category in linear(...) has a coefficient for each level.
                arrays |= {f"{name}[{label}]": each for label, each in labelled.items()}
        for name, value in entries.items():
            parameter, index = self._entry(name, what)
            array = np.ma.masked_all(self.shapes[parameter])
            array[...] = arrays.get(parameter, np.ma.masked)
            array[index] = as_numbers(value, f"{what}[{name!r}]")
            arrays[parameter] = array
        return {
            name: value if np.ma.is_masked(value) or not np.ma.isMA(value) else value.data
            for name, value in arrays.items()
        }

    def _by_level(self, name: str, value: object, labelled: Mapping[Any, Any], what: str) -> Any:
        shape = self.shapes[name]
        levels = self.axis_labels(name, shape)[0]
        if isinstance(levels, range) and not isinstance(value, Mapping):
            return np.asarray(value)  # Its axis has no labels to match.
        position = {_spelled(level): at for at, level in enumerate(levels)}
        array, unknown_labels = np.ma.masked_all(shape), []
        for label, entry in labelled.items():
            if _spelled(label) in position:
                array[position[_spelled(label)]] = as_numbers(entry, f"{what}[{name!r}][{label!r}]")
            else:
                unknown_labels.append(label)
        if unknown_labels and np.ma.is_masked(
            array
        ):  # A table of more groups than these is no slip.
            known = map(str, levels)
            raise unknown(unknown_labels[0], f"{what}[{name!r}]", f"a level of {name}", known)
        return array

    def _entry(self, name: str, what: str) -> tuple[str, tuple[int, ...]]:
        known: dict[str, tuple[str, tuple[int, ...]]] = {}
        for parameter, shape in self.shapes.items():
            if shape and name.startswith(f"{parameter}["):
                axes = [list(enumerate(x)) for x in self.axis_labels(parameter, shape)]
                if isinstance(axes[0][0][1], str):  # Text cannot be mistaken for a position.
                    axes[0] = [*((at, at) for at in range(shape[0])), *axes[0]]
                for entry in itertools.product(*axes):
                    index, labels = zip(*entry, strict=True)
                    known[entry_name(parameter, labels)] = parameter, index
        if name not in known:
            raise unknown(name, what, "a parameter of the model", known or self.shapes)
        return known[name]


def _spelled(label: Any) -> str:
    """Return one spelling of a label, since 5 may also be given as 5.0 or "5"."""
    is_whole = isinstance(label, float) and label.is_integer()
    return composed(str(int(label) if is_whole else label))
