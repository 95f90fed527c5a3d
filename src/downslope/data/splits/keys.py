"""What identifies each of many fits: a group's labels, or a position in an array."""

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
lazy import xarray

from downslope.data.categories import composed
from downslope.data.columns import plain_label
from downslope.data.messages import listing


def is_labelled_array(value: object) -> bool:
    return hasattr(value, "coords") and hasattr(value, "variable")


@dataclass
class GroupKeys:
    """The groups of a table. `columns` has each group's label in each of the `by` columns."""

    columns: dict[str, np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(next(iter(self.columns.values()))),)

    @cached_property
    def values(self) -> list[Any]:
        labels = [column.tolist() for column in self.columns.values()]
        return labels[0] if len(labels) == 1 else list(zip(*labels, strict=True))

    def position(self, key: object) -> int:
        found = self.find(key)
        if found is None:
            raise KeyError(f"There is no fit {key!r}. The keys are {listing(self.values)}.")
        return found

    def find(self, key: object) -> int | None:
        return self._positions.get(_comparable(key))

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {_comparable(key): position for position, key in enumerate(self.values)}

    def title(self, position: int) -> str:
        return ", ".join(_titled(name, each[position]) for name, each in self.columns.items())

    def shaped(self, values: np.ndarray, name: str | None = None) -> np.ndarray:
        return values


class LabelledCoordinate(NamedTuple):
    dims: tuple[str, ...]
    values: np.ndarray
    attrs: Mapping[str, Any] = {}


@dataclass
class GridKeys:
    """The positions in an array, less the `axis` that is fitted. xarray's have `dims`."""

    shape: tuple[int, ...]
    axis: int
    dims: tuple[str, ...] | None = None  # With the fitted one.
    coords: dict[str, LabelledCoordinate] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        dims = self.dims or tuple(f"axis_{each}" for each in range(len(self.shape) + 1))
        return dims[: self.axis] + dims[self.axis + 1 :]

    @cached_property
    def values(self) -> list[Any]:
        if len(self.shape) == 1:
            return list(range(self.shape[0]))
        return list(itertools.product(*map(range, self.shape)))

    @property
    def columns(self) -> dict[str, np.ndarray]:
        indices = np.indices(self.shape).reshape(len(self.shape), math.prod(self.shape))
        return {name: self.labels(name)[at] for name, at in zip(self.names, indices, strict=True)}

    def labels(self, name: str) -> np.ndarray:
        """Return the coordinate along a dimension, or else its positions."""
        if name in self.coords and self.coords[name].dims == (name,):
            return self.coords[name].values
        return np.arange(self.shape[self.names.index(name)])

    def position(self, key: object) -> int:
        """Return the flat position of a tuple of indices, or of a dict of labels by dimension."""
        if isinstance(key, Mapping) and key.keys() == set(self.names):
            key = tuple(self._index_of(name, key[name]) for name in self.names)
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) != len(self.shape) or isinstance(key, Mapping):
            raise KeyError(f"A key needs one entry for each of {listing(self.names)}, not {key!r}.")
        position = 0
        for name, index, extent in zip(self.names, indices, self.shape, strict=True):
            index = index if isinstance(index, Integral) else self._index_of(name, index)
            if not -extent <= int(index) < extent:
                raise KeyError(f"There is no fit {key!r}: the fits have shape {self.shape}.")
            position = position * extent + int(index) % extent
        return position

    def _index_of(self, name: str, label: object) -> int:
        labels = self.labels(name)
        for at in np.flatnonzero(labels == _like(label, labels)):
            return int(at)
        raise KeyError(f"{name} has no label {label!r}. It has {listing(labels.tolist())}.")

    def title(self, position: int) -> str:
        indices = np.unravel_index(position, self.shape)
        if self.dims is None:
            return f"[{', '.join(map(str, indices))}]"
        pairs = zip(self.names, indices, strict=True)
        return ", ".join(_titled(name, self.labels(name)[at]) for name, at in pairs)

    def shaped(self, values: np.ndarray, name: str | None = None) -> Any:
        """Give an array with an entry for each fit the shape and the labels of the data."""
        values = values.reshape(self.shape + values.shape[1:])
        further = [f"{name}_dim_{each}" for each in range(values.ndim - len(self.shape))]
        return self.labelled(values, (*self.names, *further), name)

    def labelled(self, values: np.ndarray, dims: tuple[str, ...], name: str | None) -> Any:
        if self.dims is None:
            return values
        coords = {key: tuple(each) for key, each in self.coords.items()}
        return xarray.DataArray(values, coords, dims, name)


type Keys = GroupKeys | GridKeys


def _like(label: object, labels: np.ndarray) -> Any:
    return np.datetime64(label) if labels.dtype.kind == "M" else label


def _comparable(key: object) -> Hashable:
    return tuple(map(_comparable, key)) if isinstance(key, tuple) else composed(plain_label(key))


def _titled(name: str, label: object) -> str:
    if isinstance(label, np.datetime64):
        return np.datetime_as_string(label, "auto")
    if isinstance(label, str):
        return str(label)
    return f"{name} {label:.10g}" if isinstance(label, float) else f"{name} {label}"
