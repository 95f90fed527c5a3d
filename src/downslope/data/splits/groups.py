"""Divides a table's rows among fits, by the labels in some of its columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from downslope.data.categories import (
    Categories,
    as_categories,
    count_codes,
    from_codes,
    values_or_codes,
)
from downslope.data.columns import Column, as_exact_column
from downslope.data.dates_as_labels import dated, holds_dates
from downslope.data.messages import listing
from downslope.data.rows import as_csr, is_sparse
from downslope.data.scratch import allocate, chunks
from downslope.data.splits.keys import GroupKeys
from downslope.data.splits.split import Part, RowSelection, is_constant
from downslope.data.tables import Table
from downslope.data.text import Role
from downslope.data.units import Unit, unit_of

BY_FILE = "`file`"  # No column has this name.


class Labels(NamedTuple):
    """One of the columns that define the groups."""

    name: str
    categories: Categories
    are_dates: bool


class Grouping(NamedTuple):
    keys: GroupKeys
    edges: np.ndarray
    order: np.ndarray | None  # The rows, group by group. None if they are in that order already.
    length: int  # Of all the rows, with those of no group.


class Groups:
    """A `Split`. Rows keep their order within each group.

    Args:
        data: A table or an array.
        by: Names of columns, or a label for each row.
        by_row: The keywords that may hold an entry for each row.
        mentioned: The names that the model uses. It sees no other column of `by`.
        drop: Whether rows with no label are left out. Otherwise they are an error.
    """

    def __init__(
        self,
        data: Any,
        by: Any,
        by_row: Mapping[str, Any],
        mentioned: Collection[str],
        drop: bool,
    ) -> None:
        self._by, self._drop = by, drop
        self._names = names_among(by) if isinstance(data, Table) else []
        if isinstance(data, Table):
            self._names = [column_to_group_by(name, data) for name in self._names]
            hidden = set(self._names) - {data.match(name) for name in mentioned}
            self._data = _ReadOnce(data, [x for x in self._names if x != BY_FILE], hidden)
        elif names_among(by) and len(names_among(by)) != np.shape(data)[0]:
            raise TypeError(f"by names the column {by!r}, but the data is not a table.")
        else:
            self._data = _indexable(data, "The data")
        self._by_row = {
            name: value if is_constant(value) else _indexable(value, name)
            for name, value in by_row.items()
        }

    @property
    def keys(self) -> GroupKeys:
        return self._grouping.keys

    @property
    def edges(self) -> np.ndarray:
        return self._grouping.edges

    def part(self, rows: RowSelection) -> Part:
        order = self._grouping.order
        return self._at(rows if order is None else order[rows])

    def any_row(self) -> Part:
        return self._at(slice(0, 1))

    def in_original_order(self, values: np.ndarray) -> np.ndarray:
        """Put values that are in the order of the groups back. Rows of no group get NaN."""
        _, _, order, count = self._grouping
        if order is None:
            return values
        restored = allocate((count, *values.shape[1:]), values.dtype)
        restored[...] = np.nan
        restored[order] = values
        return restored

    def _at(self, rows: RowSelection) -> Part:
        data = self._data
        by_row = {name: x if is_constant(x) else _take(x, rows) for name, x in self._by_row.items()}
        return Part(Subset(data, rows) if isinstance(data, Table) else _take(data, rows), by_row)

    @cached_property
    def _grouping(self) -> Grouping:
        if self._names:
            labels = self._data.labels(self._names)
        else:
            labels = [_as_labels("group", as_exact_column(self._by, "by"), holds_dates(self._by))]
        count = len(labels[0].categories)
        lengths = {name: _length(x) for name, x in self._by_row.items() if not is_constant(x)}
        for name, length in (lengths | {"The data": _length(self._data)}).items():
            if length not in (count, None):
                raise ValueError(f"{name} has {length:,} rows, but by has {count:,}.")
        for name, categories, _ in labels:
            if not self._drop and categories.codes.min(initial=0) < 0:
                locate = self._data.locate if self._names else "row {}".format
                raise UnlabelledRowError(
                    f"{name} is missing at {locate(int(categories.codes.argmin()))}"
                )
        codes, keys = grouped(labels)
        if not keys.shape[0]:
            raise ValueError("Every row has a missing value." if count else "The data has no rows.")
        edges = np.concatenate([[0], np.cumsum(count_codes(codes, keys.shape[0]))])
        return Grouping(keys, edges, sorting_order(codes, edges), count)


class UnlabelledRowError(ValueError):
    """A row belongs to no group."""


def names_among(by: Any) -> list[str]:
    """Return the names of columns that `by` gives, or none if it is an array of labels."""
    if isinstance(by, str):
        return [by]
    is_names = isinstance(by, list | tuple) and all(isinstance(each, str) for each in by)
    return list(by) if is_names and len(set(by)) == len(by) else []


def column_to_group_by(name: str, table: Table) -> str:
    if (column := table.match(name)) is not None:
        return column
    if name not in (BY_FILE, "file") or not hasattr(table, "files_of_rows"):
        raise ValueError(
            f"by names {name!r}, which is not a column. The columns are {listing(table.names)}."
            + table.hint
        )
    return BY_FILE


def labels_in(table: Any, names: Sequence[str], columns: Mapping[str, Column]) -> list[Labels]:
    """Return the labels in columns that have been read from a table."""
    return [
        Labels("file" if "file" not in names else "path", table.files_of_rows(), False)
        if name == BY_FILE
        else _as_labels(name, columns[name], table.holds_dates(name))
        for name in names
    ]


def _as_labels(name: str, column: Column, are_dates: bool) -> Labels:
    if is_sparse(column) or values_or_codes(column).ndim != 1:
        raise ValueError(f"To group by {name!r}, it must hold one label for each row.")
    return Labels(name, as_categories(column), are_dates)


def grouped(labels: Sequence[Labels]) -> tuple[np.ndarray, GroupKeys]:
    """Return each row's group, or -1 where a label is missing, and the groups in sorted order."""
    codes = labels[0].categories.codes
    members = [np.arange(len(labels[0].categories.levels))]  # Of each column's levels.
    for _, categories, _ in labels[1:]:
        width, pairs = len(categories.levels), allocate(len(codes), np.float64)
        for part in chunks(len(codes)):
            first, second = codes[part], categories.codes[part]
            is_missing = (first < 0) | (second < 0)
            pairs[part] = np.where(is_missing, np.nan, first * float(width) + second)
        present = as_categories(pairs)
        earlier, own = np.divmod(np.array(present.levels, np.int64), max(width, 1))
        codes, members = present.codes, [*(each[earlier] for each in members), own]
    columns = {each.name: _levels(each)[at] for each, at in zip(labels, members, strict=True)}
    return codes, GroupKeys(columns)


def _levels(labels: Labels) -> np.ndarray:
    levels = labels.categories.levels
    if levels and isinstance(levels[0], str):
        return np.array(levels, object)
    return dated(np.array(levels, float)) if labels.are_dates else np.array(levels)


def sorting_order(codes: np.ndarray, edges: np.ndarray) -> np.ndarray | None:
    """Return the rows of each group in turn, or None if that is the order that they have."""
    overlapping = (codes[part.start : part.stop + 1] for part in chunks(len(codes)))
    if edges[-1] == len(codes) and all((each[:-1] <= each[1:]).all() for each in overlapping):
        return None
    # With the row in its low bits, a plain sort is stable, in place, and quicker than argsort.
    tagged, bits = allocate(len(codes), np.int64), len(codes).bit_length()
    for part in chunks(len(codes)):
        np.left_shift(codes[part], bits, tagged[part], dtype=np.int64)
        tagged[part] |= np.arange(part.start, part.start + len(codes[part]))
    tagged.sort()
    tagged &= (1 << bits) - 1
    return tagged[len(codes) - edges[-1] :]  # Rows of no group came first.


class _ReadOnce(Table):
    """Keeps the columns that it has read. Those of `by` come with the first, in the same pass."""

    def __init__(self, table: Table, by: Sequence[str], hidden: Collection[str]) -> None:
        self.names = tuple(name for name in table.names if name not in hidden)
        self.notes, self.hint = table.notes, table.hint
        self._table, self._by = table, by
        self._columns: dict[str, Column] = {}

    def locate(self, row: int) -> str:
        return self._table.locate(int(row))

    def unit(self, name: str) -> Unit | None:
        return self._table.unit(name)

    def labels(self, names: Sequence[str]) -> list[Labels]:
        self._read({})
        return labels_in(self._table, names, self._columns)

    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        wanted = dict.fromkeys(self._by, Role.LABELS) | roles
        if new := [name for name in wanted if name not in self._columns]:
            numbers, text, labels = (
                [name for name in new if wanted[name] is role]
                for role in (Role.NUMBERS, Role.TEXT, Role.LABELS)
            )
            found = self._table.read(new, labels=labels, numbers=numbers, text=text)
            self._columns |= {name: _indexable(x, name) for name, x in found.items()}
        return {name: self._columns[name] for name in roles}


class Subset(Table):
    """Some rows of a table. Messages give their places in the whole."""

    def __init__(self, table: Table, rows: RowSelection) -> None:
        self.names, self.notes, self.hint = table.names, table.notes, table.hint
        self._table, self._rows = table, rows
        self._taken: dict[str, Column] = {}

    def locate(self, row: int) -> str:
        rows = self._rows
        return self._table.locate(rows.start + row if isinstance(rows, slice) else rows[row])

    def unit(self, name: str) -> Unit | None:
        return self._table.unit(name)

    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        for name, column in self._table._read(roles).items():
            if name not in self._taken:
                self._taken[name] = _take(column, self._rows)
        return {name: self._taken[name] for name in roles}


def _indexable(values: object, name: str) -> Any:
    """Return values from which rows can be taken by position. A quantity keeps its unit."""
    if is_sparse(values):
        return as_csr(values, name)
    is_complex = isinstance(values, np.ndarray) and values.dtype.kind == "c"
    is_ready = is_complex or isinstance(values, np.ma.MaskedArray) or unit_of(values)
    return values if is_ready else as_exact_column(values, name)


def _take(column: Any, rows: RowSelection) -> Any:
    if isinstance(column, Categories):
        return replace(from_codes(column.codes[rows], column.levels), order=column.order)
    if type(column) is np.ndarray and isinstance(rows, np.ndarray) and column.flags.c_contiguous:
        return column.take(rows, 0)  # Twice as fast as indexing.
    return column[rows]


def _length(values: Any) -> int | None:
    if isinstance(values, Table):
        return None
    return values.shape[0] if is_sparse(values) else len(values)
