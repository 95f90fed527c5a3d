"""Reads `init`, `fixed` and `bounds` for many fits: one value for all, or one for each."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from downslope.data.splits.axes import aligned_with
from downslope.data.splits.keys import GridKeys, GroupKeys, Keys, is_labelled_array
from downslope.data.units import unit_of
from downslope.problem.parameters.layout import Parameters, as_numbers, is_pair
from downslope.problem.parameters.settings import Settings
from downslope.problem.partitions import is_dask

type SettingKind = Literal["init", "fixed", "low", "high"]
_DEFAULTS: dict[SettingKind, float] = {
    "init": np.nan,
    "fixed": np.nan,
    "low": -np.inf,
    "high": np.inf,
}


class StartsAndBounds(NamedTuple):
    """A row for each fit, in the layout of theta."""

    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_valid: np.ndarray


@dataclass(frozen=True)
class SettingsByFit:
    """`varying` has the values that differ between fits, with the fits on the first axis."""

    common: Settings
    varying: dict[tuple[SettingKind, str], np.ndarray]

    @classmethod
    def of(cls, given: Settings, keys: Keys) -> Self:
        found: dict[tuple[SettingKind, str], np.ndarray | None] = {}
        for name, value in given.init.items():
            found["init", name] = _by_fit(value, keys, "init", name)
        for name, value in given.fixed.items():
            found["fixed", name] = _by_fit(value, keys, "fixed", name)
        bounds = {name: _as_pair(pair, keys) for name, pair in given.bounds.items()}
        for name, pair in bounds.items():
            if is_pair(pair):
                found["low", name] = _by_fit(pair[0], keys, "low", name)
                found["high", name] = _by_fit(pair[1], keys, "high", name)
        varying = {place: values for place, values in found.items() if values is not None}
        return cls(Settings(given.init, bounds, given.fixed), varying).only(slice(None))

    def only(self, fits: slice | np.ndarray) -> Self:
        """Return the settings of some of the fits."""
        varying = {place: values[fits] for place, values in self.varying.items()}
        return type(self)(self._with(dict.fromkeys(varying)), varying)

    def at(self, fit: int) -> Settings:
        """Return one fit's settings. A start that is NaN is one that was not given."""
        own: dict[tuple[SettingKind, str], Any] = {}
        for (role, name), values in self.varying.items():
            value = values[fit]
            own[role, name] = np.ma.masked_invalid(value) if role == "init" else value
            if not value.shape and not (role == "init" and np.isnan(value)):
                own[role, name] = float(value)
        settings = self._with(own)
        init = {name: x for name, x in settings.init.items() if not _is_absent(x)}
        return Settings(init, settings.bounds, settings.fixed)

    def _with(self, values: Mapping[tuple[SettingKind, str], Any]) -> Settings:
        init, fixed = dict(self.common.init), dict(self.common.fixed)
        bounds = dict(self.common.bounds)
        for (role, name), value in values.items():
            if role in ("low", "high"):
                low, high = bounds[name]
                bounds[name] = (value, high) if role == "low" else (low, value)
            else:
                (init if role == "init" else fixed)[name] = value
        return Settings(init, bounds, fixed)

    def names(self, role: SettingKind) -> list[str]:
        return [name for own, name in self.varying if own == role]

    def limits(self, layout: Parameters, count: int) -> StartsAndBounds:
        """Return each fit's start and bounds, given the layout of any one of them.

        A fit is not valid if its values are at odds, or if they are given for single entries.
        """
        if not self.varying:
            shared = (layout.start, layout.low, layout.high)
            starts, low, high = (np.broadcast_to(each, (count, layout.size)) for each in shared)
            return StartsAndBounds(starts, low, high, np.ones(count, bool))
        starts = np.tile(_all_entries(layout, layout.start, None), (count, 1))
        low = np.tile(_all_entries(layout, layout.low, "low"), (count, 1))
        high = np.tile(_all_entries(layout, layout.high, "high"), (count, 1))
        is_given = np.zeros(starts.shape[1], bool)
        for name in (self.common.init.keys() | self.common.fixed.keys()) & layout.places.keys():
            is_given[layout.places[name][0]] = True
        for (role, name), values in self.varying.items():
            if name not in layout.places:
                return StartsAndBounds(starts, low, high, np.zeros(count, bool))
            place = layout.places[name][0]
            target = {"init": starts, "fixed": starts, "low": low, "high": high}[role]
            if role != "init" or name not in self.common.fixed:
                target[:, place] = values.reshape(count, -1)
        is_valid = (low <= high).all(1) & ~np.isinf(starts).any(1)
        is_valid &= ~(((starts < low) | (starts > high)) & is_given).any(1)
        for name in self.common.fixed.keys() & layout.places.keys():
            place = layout.places[name][0]
            is_valid &= ~np.isnan(starts[:, place]).any(1)
            low[:, place] = high[:, place] = starts[:, place]
        starts = np.where(low == high, low, np.clip(starts, low, high))
        moving = np.s_[:, : layout.size]
        return StartsAndBounds(starts[moving], low[moving], high[moving], is_valid)


def _all_entries(layout: Parameters, moving: np.ndarray, side: SettingKind | None) -> np.ndarray:
    """Extend values in the layout of theta to the fixed parameters, with their values or bounds."""
    entries = np.empty(layout.total_size)
    for name, value in layout.named(moving).items():
        if side is not None and name in layout.fixed:
            low, high = layout.bounds.get(name, (None, None))
            value = high if side == "high" else low
            value = _DEFAULTS[side] if value is None else value
        entries[layout.places[name][0]] = np.ravel(value)
    return entries


def _is_absent(start: Any) -> bool:
    return np.ma.is_masked(start) and not start.shape


def _as_pair(bounds: object, keys: Keys) -> Any:
    """Turn pairs by key into a pair of limits by key."""
    pairs = _by_key(bounds, keys)
    if not pairs or not all(map(is_pair, pairs.values())):
        return bounds
    return tuple(
        {keys.values[at]: pair[side] for at, pair in pairs.items() if pair[side] is not None}
        or None
        for side in (0, 1)
    )


def _by_key(value: object, keys: Keys) -> dict[int, Any] | None:
    """Return a dict's or a series' entries by the position of their group, if any is a group's."""
    if not isinstance(keys, GroupKeys) or not hasattr(value, "items"):
        return None
    found = ((keys.find(key), entry) for key, entry in value.items())
    return {position: entry for position, entry in found if position is not None} or None


def _by_fit(value: Any, keys: Keys, role: SettingKind, name: str) -> np.ndarray | None:
    """Return a value as an array with the fits first, or None if it is one for all of them."""
    what = f"{'bounds' if role in ('low', 'high') else role}[{name!r}]"
    count = math.prod(keys.shape)
    if entries := _by_key(value, keys):
        given = as_numbers(list(entries.values()), what)
        array = np.full((count, *given.shape[1:]), _DEFAULTS[role])
        array[list(entries)] = given
        return array
    if is_labelled_array(value) and isinstance(keys, GridKeys) and {*value.dims} & {*keys.names}:
        labels = {dim: keys.labels(dim) for dim in keys.names if dim in keys.coords}
        variable = aligned_with(value, labels, what).variable
        sizes = dict(zip(keys.names, keys.shape, strict=True))
        value = variable.set_dims(sizes | dict(variable.sizes)).values
    if value is None or isinstance(value, Mapping | str) or unit_of(value) or not keys.shape:
        return None
    is_series = hasattr(value, "iloc") and isinstance(keys, GroupKeys)
    if is_series and value.index.tolist() != list(range(count)):  # Its labels are not the groups'.
        return None
    array = np.ma.asarray(value.compute() if is_dask(value) else value)
    array = np.where(array.mask, _DEFAULTS[role], array.data) if array.mask.any() else array.data
    if array.ndim == len(keys.shape) > 1:
        with suppress(ValueError):
            array = np.broadcast_to(array, keys.shape)
    if array.shape[: len(keys.shape)] != keys.shape:
        return None
    return as_numbers(array, what).reshape(count, *array.shape[len(keys.shape) :])
