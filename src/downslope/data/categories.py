"""Columns of labels, stored as integer codes into a sorted tuple of levels."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from downslope.data.messages import listing
from downslope.data.scratch import allocate, chunks

MISSING = -1

# Whole numbers within a span this short are their own codes, which saves a search for each row.
_DIRECT_SPAN = 1 << 16


@dataclass(frozen=True)
class Categories:
    """Row `i` holds `levels[codes[i]]`, or nothing where the code is -1.

    The levels are plain Python values, sorted, and each occurs in some row.
    """

    codes: np.ndarray
    levels: tuple
    order: tuple = field(default=(), compare=False)  # The levels as the user ranked them, if so.

    def __len__(self) -> int:
        return len(self.codes)


def values_or_codes(column: object) -> Any:
    """Return the array that stores a column, whether that holds numbers or categories."""
    return column.codes if isinstance(column, Categories) else column


class UnseenLevelError(ValueError):
    """A column holds a level that was not among a fit's rows."""

    def __init__(self, column: str, level: object, known: Sequence, advice: str = "") -> None:
        super().__init__(column, level, known, advice)
        self.column, self.level, self.known, self.advice = column, level, known, advice

    def __str__(self) -> str:
        return (
            f"Column {self.column!r} holds {self.level!r}, which the fit has not seen. "
            f"It knows {listing(self.known)}. {self.advice}"
        ).rstrip()


def from_codes(codes: np.ndarray, levels: Sequence) -> Categories:
    """Build categories from levels that may be unsorted, repeated, unused or None (missing)."""
    counts = count_codes(codes, len(levels))
    kept = sorted({level for level, count in zip(levels, counts, strict=True) if count} - {None})
    if kept == list(levels) and codes.dtype.kind == "i":
        return Categories(codes, tuple(kept))
    position = {level: code for code, level in enumerate(kept)}
    table = [position.get(level, MISSING) for level in levels]
    return Categories(_renumber(codes, table, len(kept)), tuple(kept))


def as_categories(column: np.ndarray | Categories) -> Categories:
    """Treat each distinct number as a label. NaN is missing, and whole floats give int levels."""
    if isinstance(column, Categories):
        return column
    if isinstance(column, np.ma.MaskedArray):
        unmasked = as_categories(column.data)
        return from_codes(np.where(column.mask, MISSING, unmasked.codes), unmasked.levels)
    distinct = _distinct(column)
    codes = allocate(column.shape, _code_type(len(distinct)))
    levels = distinct.tolist()
    whole = bool((distinct == np.rint(distinct)).all() and np.isfinite(distinct).all())
    if whole and column.dtype.kind == "f":
        levels = [int(level) for level in levels]

    if whole and levels and max(-levels[0], levels[-1]) < _DIRECT_SPAN:
        table = np.empty(2 * _DIRECT_SPAN, codes.dtype)  # Negative levels index from its end.
        table[distinct.astype(np.intp)] = np.arange(len(levels))

        def encode(values: np.ndarray) -> np.ndarray:
            return table.take(np.nan_to_num(values).astype(np.intp))
    else:

        def encode(values: np.ndarray) -> np.ndarray:
            return np.searchsorted(distinct, values)

    for part in chunks(len(column)):
        values = column[part]
        codes[part] = encode(values)
        codes[part][np.isnan(values)] = MISSING
    return Categories(codes, tuple(levels))


def recode(categories: Categories, levels: Sequence, name: str) -> np.ndarray:
    """Return the codes that the rows have in `levels`, which an earlier fit remembered."""
    if categories.levels == tuple(levels):
        return categories.codes
    table = matching_codes(categories.levels, levels)
    if MISSING in table:
        raise UnseenLevelError(name, categories.levels[table.index(MISSING)], levels)
    return _renumber(categories.codes, table, len(levels))


def matching_codes(labels: Sequence, levels: Sequence) -> list[int]:
    """Return each label's position among `levels`, or MISSING for one that is not there."""
    position = {level: code for code, level in enumerate(levels)}
    # The label 7 is text in a file that also holds the label 7b, and a number in one that does not.
    twins: dict[Any, int | None] = {}
    for level, place in position.items():
        number = _as_number(level)
        twins[number] = None if number in twins else place  # 7 could be either of "7" and "007".
    lookalikes = {composed(level): place for level, place in position.items()}
    table = []
    for label in labels:
        code = position.get(label, lookalikes.get(composed(label)))
        if code is None:
            code = twins.get(_as_number(label))
            if code is None or isinstance(label, str) == isinstance(levels[code], str):
                code = MISSING
        table.append(code)
    return table


def composed(label: object) -> Any:
    """Return one spelling for labels that look the same, such as é and e with an accent."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def count_codes(codes: np.ndarray, level_count: int) -> np.ndarray:
    """Count the rows of each level."""
    counts = np.zeros(level_count + 1, np.int64)
    for part in chunks(len(codes)):
        counts += np.bincount(codes[part].ravel().astype(np.intp) + 1, minlength=len(counts))
    return counts[1:]


def look_up(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `table[codes]` in bounded memory. Missing rows get the table's last entry."""
    result = allocate(codes.shape, table.dtype)
    for part in chunks(len(codes)):
        result[part] = table.take(codes[part])
    return result


def _code_type(level_count: int) -> np.dtype:
    return np.min_scalar_type(-level_count - 1)


def _renumber(codes: np.ndarray, table: list[int], level_count: int) -> np.ndarray:
    return look_up(codes, np.array([*table, MISSING], _code_type(level_count)))


def _distinct(column: np.ndarray) -> np.ndarray:
    distinct = np.empty(0, column.dtype)
    pending: list[np.ndarray] = []
    for part in chunks(len(column)):
        pending.append(_unique(column[part]))
        # Merging only once the backlog is as long as the result keeps the total work n log n.
        if sum(map(len, pending)) >= len(distinct):
            distinct, pending = _unique(np.concatenate([distinct, *pending])), []
    distinct = _unique(np.concatenate([distinct, *pending]))
    return distinct[~np.isnan(distinct)]


def _unique(values: np.ndarray) -> np.ndarray:
    """Return the distinct values. Small whole numbers are counted, which beats hashing."""
    if (
        values.dtype.kind in "iub"
        and values.size
        and values.min() >= -1
        and values.max() < max(1 << 12, values.size)
    ):
        counts = np.bincount(values.ravel().astype(np.intp) + 1)
        return (np.flatnonzero(counts) - 1).astype(values.dtype)
    return np.unique(values)


def _as_number(level: object) -> Any:
    if isinstance(level, str):
        for number_type in (int, float):
            try:
                return number_type(level)
            except ValueError:
                continue
    return level
