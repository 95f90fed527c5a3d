"""Divides an array among fits: one for each of its lines along an axis."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np

from downslope.data.categories import Categories, from_codes, values_or_codes
from downslope.data.columns import as_exact_column
from downslope.data.messages import listing
from downslope.data.splits.keys import GridKeys, LabelledCoordinate, is_labelled_array
from downslope.data.splits.split import Part, RowSelection, is_constant
from downslope.data.units import unit_of


@dataclass
class Shared:
    """Values along the fitted axis, which are the same for every fit."""

    values: Any
    _tiled: Any = field(default=(), init=False, repr=False)  # For the next block too.

    def take(self, rows: RowSelection) -> Any:
        values, length = self.values, len(self.values)
        if isinstance(values, Categories):
            taken = from_codes(Shared(values.codes).take(rows), values.levels)
            return replace(taken, order=values.order)
        if not isinstance(rows, slice):
            return values[rows % length]
        count = rows.stop - rows.start
        if len(self._tiled) < count:
            self._tiled = np.tile(values, (count // length, *[1] * (values.ndim - 1)))
        return self._tiled[:count]


@dataclass
class Separate:
    """Values of each fit's own. The first `depth` axes pick a fit, and the next is fitted."""

    values: Any
    depth: int

    def take(self, rows: RowSelection) -> Any:
        values, depth = self.values, self.depth
        shape, (length, *further) = values.shape[:depth], values.shape[depth:]
        if not isinstance(rows, slice):
            return values[np.unravel_index(rows, (*shape, length))]
        if isinstance(values, np.ndarray) and values.flags.c_contiguous:
            return values.reshape(-1, *further)[rows]
        fits = np.arange(rows.start // length, rows.stop // length)
        return values[np.unravel_index(fits, shape) if depth else ()].reshape(-1, *further)


@dataclass
class AlongAxis:
    """A `Split`. `columns` has the model's inputs by name, or its only one under None."""

    keys: GridKeys
    length: int
    columns: dict[str | None, Shared | Separate]
    by_row: dict[str, Any]

    @classmethod
    def of(
        cls, columns: Mapping[str | None, Any], by_row: Mapping[str, Any], target: object, axis: Any
    ) -> Self:
        """Match each of the `columns` and of the keywords `by_row` with the array `target`."""
        target = target if hasattr(target, "shape") else np.ma.asanyarray(target)
        keys = _keys_of(target, axis)

        def arranged(name: str | None, values: object) -> Shared | Separate:
            return _arranged(values, name or "The data", target, keys.axis)

        return cls(
            keys,
            target.shape[keys.axis],
            {name: arranged(name, values) for name, values in columns.items()},
            {name: x if is_constant(x) else arranged(name, x) for name, x in by_row.items()},
        )

    @classmethod
    def shared(cls, columns: Mapping[str | None, Any], count: int, length: int) -> Self:
        """Return the split that gives the same rows to each of `count` fits."""
        arrays = {name: x.data if is_labelled_array(x) else x for name, x in columns.items()}
        shared = {name: Shared(_as_array(x, name or "The data")) for name, x in arrays.items()}
        return cls(GridKeys((count,), 1), length, {**shared}, {})

    @cached_property
    def edges(self) -> np.ndarray:
        return np.arange(math.prod(self.keys.shape) + 1) * self.length

    def part(self, rows: RowSelection) -> Part:
        columns = {name: each.take(rows) for name, each in self.columns.items()}
        by_row = {
            name: each.take(rows) if isinstance(each, Shared | Separate) else each
            for name, each in self.by_row.items()
        }
        return Part(columns.get(None, columns), by_row)

    def any_row(self) -> Part:
        return self.part(np.zeros(1, int))

    @property
    def arrays(self) -> list[Any]:
        """The arrays that it holds, in the order that `with_arrays` takes them."""
        return [each.values for each in self.holders]

    @property
    def holders(self) -> list[Shared | Separate]:
        everything = (*self.columns.values(), *self.by_row.values())
        return [each for each in everything if isinstance(each, Shared | Separate)]

    def with_arrays(self, arrays: list[Any], shape: tuple[int, ...]) -> Self:
        """Return the split of other arrays, such as blocks of these, for fits of this shape."""
        remaining = iter(arrays)

        def replaced(each: Any) -> Any:
            is_array = isinstance(each, Shared | Separate)
            return replace(each, values=next(remaining)) if is_array else each

        return replace(
            self,
            keys=GridKeys(shape, self.keys.axis),
            columns={name: replaced(each) for name, each in self.columns.items()},
            by_row={name: replaced(each) for name, each in self.by_row.items()},
        )


def _keys_of(target: Any, axis: Any) -> GridKeys:
    dims = tuple(map(str, target.dims)) if is_labelled_array(target) else None
    if isinstance(axis, str) and axis in (dims or ()):
        axis = (dims or ()).index(axis)
    if not isinstance(axis, Integral) or not -target.ndim <= int(axis) < target.ndim:
        known = f"the dimensions {listing(dims)}" if dims else f"shape {target.shape}"
        raise ValueError(f"axis is {axis!r}, but y has {known}.")
    if any(map(math.isnan, target.shape)):
        raise ValueError("The Dask array's shape is not known. Call compute_chunk_sizes() first.")
    if 0 in target.shape:
        raise ValueError(f"y has no values: its shape is {target.shape}.")
    axis = int(axis) % target.ndim
    keys = GridKeys(target.shape[:axis] + target.shape[axis + 1 :], axis, dims)
    for name, each in target.coords.items() if dims else ():
        if target.dims[axis] not in each.dims:
            keys.coords[str(name)] = LabelledCoordinate(
                tuple(map(str, each.dims)), each.values, each.attrs
            )
    return keys


def aligned_with(values: Any, labels: Mapping[Any, Any], name: str) -> Any:
    """Return an xarray array whose coordinates are in the order of these, by dimension."""
    for dim in values.dims:
        is_labelled = dim in labels and dim in values.indexes
        if is_labelled and not np.array_equal(values[dim].values, labels[dim]):
            try:
                values = values.sel({dim: labels[dim]})
            except KeyError:
                raise ValueError(f"{name} and y have different labels along {dim!r}.") from None
    return values


def _arranged(values: Any, name: str, target: Any, axis: int) -> Shared | Separate:
    shape, length = target.shape, target.shape[axis]
    if is_labelled_array(values):
        if is_labelled_array(target) and set(values.dims) & set(target.dims):
            labels = {dim: target[dim].values for dim in target.indexes}
            variable = aligned_with(values, labels, name).variable
            is_shared = set(values.dims) & set(target.dims) == {target.dims[axis]}
            sizes = {target.dims[axis]: length} if is_shared else dict(target.sizes)
            with suppress(ValueError):  # The sizes differ, as the message below will say.
                values = variable.set_dims(sizes | dict(variable.sizes))
            if is_shared and values.shape[0] == length:
                return Shared(_as_array(values.data, name))
        values = values.data
    values = _as_array(values, name)
    own = values_or_codes(values).shape
    fits_axis = own[:1] == (length,)
    can_stretch = len(own) == len(shape) and all(
        x in (1, n) for x, n in zip(own, shape, strict=True)
    )
    if isinstance(values, Categories) and len(own) > 1:
        values = np.array([*values.levels, None], object)[values.codes]
    if len(shape) > 1 and own[: len(shape)] == shape:
        return Separate(np.moveaxis(values, axis, len(shape) - 1), len(shape) - 1)
    if len(shape) > 1 and can_stretch and (own[axis] == length or not fits_axis):
        return _arranged(np.broadcast_to(values, shape, subok=True), name, target, axis)
    if fits_axis:
        return Shared(values)
    raise ValueError(
        f"{name} has shape {own}, but y has shape {shape} and is fitted along axis {axis}. "
        f"Give {length:,} values for all the fits to share, or an array shaped like y."
    )


def _as_array(values: object, name: str) -> Any:
    """Return an array of NumPy, of Dask or of quantities as it is, so that none of it is read."""
    is_array = hasattr(values, "__array_function__") and not hasattr(values, "iloc")
    return values if is_array or unit_of(values) else as_exact_column(values, name)
