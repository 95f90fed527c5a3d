"""How a model sees whole numbers that index a parameter.

The rows hold such a column as codes into its levels, as they hold text. The model gets the numbers
themselves, so that it can also compute with them, and a parameter that looks them up by level.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from downslope.data.messages import listing
from downslope.graph.errors import UntraceableError
from downslope.graph.tracer import Traced, lift

type ByLevel = Mapping[str, tuple[str, ...]]
"""For each parameter with an entry for each level, the whole-number inputs that index it."""

type Array = np.ndarray | Traced


def with_levels_looked_up(
    by_level: ByLevel, inputs: Mapping[str, Any], params: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the inputs and parameters that the user's model is called with."""
    if not by_level:
        return inputs, params
    indexes = {
        name: _LevelIndex.of(inputs[name].codes, inputs[name].levels)
        for names in by_level.values()
        for name in names
    }
    tables = {
        parameter: _LevelTable(params[parameter], [indexes[name] for name in names])
        for parameter, names in by_level.items()
    }
    return {**inputs, **{name: x.numbers for name, x in indexes.items()}}, {**params, **tables}


def with_average_entries(table: Array, length: int, axis: int = 0) -> Array:
    """Lengthen an axis of levels with entries that hold the mean of those it has."""
    added = length - table.shape[axis]
    average = table.mean(axis, keepdims=True)
    shape = (*table.shape[:axis], added, *table.shape[axis + 1 :])
    return np.concatenate([table, average * np.ones(shape)], axis) if added else table


@dataclass(frozen=True)
class _LevelIndex:
    levels: np.ndarray
    codes: Array
    numbers: Array

    @classmethod
    def of(cls, codes: Array, levels: tuple[int, ...]) -> _LevelIndex:
        table = np.array(levels)
        numbers = lift(table)[codes] if isinstance(codes, Traced) else table[codes]
        return cls(table, codes, numbers != 0 if table.dtype == bool else numbers)

    def is_spelled_by(self, key: object) -> bool:
        if isinstance(key, Traced) and isinstance(self.numbers, Traced):
            return key.node in (self.numbers.node, self.numbers.astype(int).node)
        return key is self.numbers


class _LevelTable(NDArrayOperatorsMixin):
    """A parameter whose first index is a level. In every other use it is its array."""

    def __init__(self, entries: Array, indexes: Sequence[_LevelIndex]) -> None:
        self._entries, self._indexes = entries, indexes

    def __getitem__(self, key: object) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        position = self._position(first)
        entries = lift(self._entries) if isinstance(position, Traced) else self._entries
        return entries[position, *rest] if rest else entries[position]

    def _position(self, key: Any) -> Any:
        for index in self._indexes:
            if index.is_spelled_by(key):
                return index.codes
        if isinstance(key, Traced):
            raise UntraceableError("it computes a level from the data")
        if key is None or key is Ellipsis or isinstance(key, slice):
            return key
        levels = self._indexes[0].levels
        unseen = np.setdiff1d(key, levels)
        if unseen.size:
            raise IndexError(f"{unseen[0]} is not among the levels, {listing(levels.tolist())}")
        order = levels.argsort()
        return order[levels.searchsorted(key, sorter=order)]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(*map(_entries_of, args), **keywords)

    def __array_function__(
        self, function: Any, types: Collection[type], args: Any, keywords: Any
    ) -> Any:
        if function is np.take and args[0] is self:
            args = (self, self._position(args[1]), *args[2:])
        return function(*map(_entries_of, args), **keywords)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._entries, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entries, name)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)


def _entries_of(value: object) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_entries_of, value))
    return value._entries if isinstance(value, _LevelTable) else value
