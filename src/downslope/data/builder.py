"""Gather a column from the blocks of any number of files, in bounded memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from downslope.data.arrow import arrow_numbers, dictionary_codes, is_text, text_array
from downslope.data.categories import MISSING, Categories, as_categories, composed, from_codes
from downslope.data.columns import LARGEST_EXACT, Column, as_column, with_levels
from downslope.data.notation import MISSING_LABELS, Notation
from downslope.data.scratch import GrowingArray, chunks
from downslope.data.text import Locate, Role, not_a_number, settle, spread
lazy from downslope.data.cells import read_cells


class ColumnBuilder:
    """A column that holds numbers until it meets text, and from then on codes of labels.

    It may make that change only while every row so far is missing.

    Args:
        column_count: How many columns are being read, and so share the memory.
        find_day_first: Searches the whole column for the order of day and month in its dates.
        is_categorical: Whether the files declare categories, whose labels are then kept as stored.
    """

    def __init__(
        self,
        name: str,
        role: Role,
        column_count: int,
        find_day_first: Callable[[], bool | None],
        is_categorical: bool,
    ) -> None:
        self._name = name
        self._role = role
        self._column_count = column_count
        self._form: str | None = None
        self._find_day_first = cache(find_day_first)
        self._day_first: bool | None = None
        self._is_categorical = is_categorical and role is not Role.NUMBERS
        self._is_ordered = False
        holds_labels = self._is_categorical or role in (Role.LABELS, Role.TEXT)
        self._codes: dict[object, int] | None = {} if holds_labels else None
        self._entries: GrowingArray | None = None
        self._leading_gap = 0
        self._notation = Notation()

    def append(self, cells: pa.Array, notation: Notation, locate: Locate) -> None:
        """Add a block's cells. `locate` takes positions in the block."""
        self._notation = replace(notation.of(self._name), day_first=self._day_first)
        spells_dates = self._notation.is_date_column and pa.types.is_integer(cells.type)
        if cells.null_count == len(cells):
            self._append_missing(len(cells))
        elif self._codes is not None:
            self._append_labels(cells)
        elif is_text(getattr(cells.type, "value_type", cells.type)) or spells_dates:
            self._append_text(cells, locate)
        else:
            if pa.types.is_dictionary(cells.type):
                cells = cells.dictionary_decode()
            self._append_numbers(self._numbers(cells), _form_of(cells.type), locate)

    def finish(self, locate: Locate) -> Column:
        """Return the rows so far as a column, and start anew. `locate` takes positions in it."""
        entries = self._gap(self._leading_gap) if self._entries is None else self._entries.finish()
        self._entries, self._leading_gap = None, 0
        if self._codes is None:
            return entries
        levels, self._codes = list(self._codes), {}
        if self._is_categorical:
            return with_levels(entries, levels, self._is_ordered)
        column = from_codes(entries, levels)
        if self._role is Role.LABELS:
            return _numbers_if_all_are(column, self._notation)
        return settle(column, self._name, self._role, locate, self._notation)

    def _append_missing(self, count: int) -> None:
        if self._entries is None:
            self._leading_gap += count
        elif count:
            self._store(self._gap(count))

    def _gap(self, count: int) -> np.ndarray:
        return np.broadcast_to(np.nan if self._codes is None else np.int32(MISSING), count)

    def _append_text(self, cells: pa.Array, locate: Locate) -> None:
        cells = cells.cast(pa.string())
        reading = read_cells(cells, self._notation)
        if reading.depends_on_order and self._day_first is None:
            self._day_first = self._find_day_first()
            self._notation = replace(self._notation, day_first=self._day_first)
            reading = read_cells(cells, self._notation)
        if not reading.unreadable.any():
            self._append_numbers(reading.values, reading.form, locate)
            return
        if self._entries is not None or self._role is Role.NUMBERS:
            row = int(reading.unreadable.argmax())
            value = cells[row].as_py().strip()
            raise not_a_number(value, self._name, self._role, locate(row), self._notation)
        # Fail now if these are flawed numbers, before each of them is kept as a label.
        settle(as_categories(as_column(cells, "")), self._name, self._role, locate, self._notation)
        self._codes = {}
        self._append_labels(cells)

    def _append_numbers(self, values: np.ndarray, form: str, locate: Locate) -> None:
        if form != self._form:
            present = np.flatnonzero(~np.isnan(values))
            if not len(present):
                self._append_missing(len(values))
                return
            if self._form is not None:
                raise ValueError(
                    f"Column {self._name!r} changes from {self._form} to {form} "
                    f"at {locate(int(present[0]))}. Write it in one way throughout."
                )
            self._form = form
        if self._role is Role.EITHER and form == "numbers" and self._may_be_whole(values):
            values = values.astype(np.int64)
        self._store(values)

    def _may_be_whole(self, values: np.ndarray) -> bool:
        """Return whether these floats can be kept as integers, which can index a parameter."""
        return (
            values.dtype == np.float64
            and (self._entries is None or self._entries.dtype.kind == "i")
            and bool((np.abs(values) < LARGEST_EXACT).all())
            and np.array_equal(values, np.rint(values))
        )

    def _append_labels(self, cells: pa.Array) -> None:
        assert self._codes is not None
        if is_text(cells.type) or (pa.types.is_decimal(cells.type) and cells.type.scale == 0):
            cells = cells.cast(pa.string()).dictionary_encode()
        elif pa.types.is_integer(cells.type):  # As floats, to hold NaN, long ids would merge.
            cells = cells.dictionary_encode()
        if pa.types.is_dictionary(cells.type):
            self._is_ordered = cells.type.ordered
            codes, levels = dictionary_codes(cells), cells.dictionary.to_pylist()
        else:
            column = as_categories(self._numbers(cells))
            codes, levels = column.codes, list(column.levels)
        table = [
            MISSING if label is None else self._codes.setdefault(label, len(self._codes))
            for label in map(self._label, levels)
        ]
        self._store(np.array([*table, MISSING], np.int32).take(codes))

    def _label(self, level: object) -> object:
        """Return the label under which a level is kept, or None if it means a missing value."""
        if self._is_categorical:
            return str(level) if self._role is Role.TEXT else level
        label = composed(str(level).strip("\0").strip())
        return None if label in MISSING_LABELS else label

    def _numbers(self, cells: pa.Array) -> np.ndarray:
        values = arrow_numbers(cells, self._name)
        if values is None:
            raise TypeError(f"Column {self._name!r} holds {cells.type}; it needs numbers or text.")
        return values

    def _store(self, piece: np.ndarray) -> None:
        """Append `piece`, first widening the stored type if it cannot hold it."""
        if self._entries is None:
            self._entries = self._copied(self._gap(self._leading_gap), piece.dtype)
        elif not np.can_cast(piece.dtype, self._entries.dtype):
            self._entries = self._copied(self._entries.finish(), piece.dtype)
        self._entries.append(piece)

    def _copied(self, earlier: np.ndarray, next_type: np.dtype) -> GrowingArray:
        dtype = np.result_type(earlier.dtype, next_type) if len(earlier) else next_type
        entries = GrowingArray(dtype, shared_among=self._column_count)
        for part in chunks(len(earlier)):
            entries.append(earlier[part])
        return entries


def _form_of(kind: pa.DataType) -> str:
    is_period = getattr(kind, "extension_name", None) == "pandas.period"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or is_period:
        return "dates"
    if pa.types.is_temporal(kind):
        return "times"
    return "booleans" if pa.types.is_boolean(kind) else "numbers"


def _numbers_if_all_are(column: Categories, notation: Notation) -> Column:
    """Give the labels 3 and 7 as numbers, as a data frame would, but keep 1.1 and 1.10 apart."""
    reading = read_cells(text_array(column.levels), notation)
    values = reading.values
    if reading.form not in ("numbers", "booleans") or reading.unreadable.any():
        return column
    if (np.abs(values) >= LARGEST_EXACT).any():  # Long ids must never become floats.
        return column if values.dtype.kind == "f" else from_codes(column.codes, values.tolist())
    is_exact = values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
    if is_exact or len(np.unique(values)) == len(values):
        return spread(values, column)
    return column
