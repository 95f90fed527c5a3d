"""Decide whether a column of text holds labels, or numbers with or without a flaw."""

import re
from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from downslope.data.categories import Categories, count_codes, from_codes, look_up
from downslope.data.columns import Column
from downslope.data.notation import MISSING_LABELS, QUANTITY, Notation
from downslope.data.scratch import chunks
lazy from downslope.data.arrow import text_array
lazy from downslope.data.cells import matches, read_cells

Locate = Callable[[int], str]
_FEW_LEVELS = 5


class Role(Enum):
    """What the model needs a column to be."""

    NUMBERS = auto()
    LABELS = auto()
    TEXT = auto()  # Labels as they are written, even if all look like numbers.
    EITHER = auto()


def settle(
    column: Categories, name: str, role: Role, locate: Locate, notation: Notation | None = None
) -> Column:
    """Return `column` as numbers or as categories, whichever its role and its content call for.

    Text among numbers is an error. `notation` is given for text that came from a file.
    """
    if not all(isinstance(level, str) for level in column.levels):
        return spread(np.array(column.levels), column) if role is Role.NUMBERS else column
    column = from_codes(
        column.codes,
        [None if level.strip() in MISSING_LABELS else level for level in column.levels],
    )
    if role in (Role.LABELS, Role.TEXT):
        return column

    cells = text_array([level.strip() for level in column.levels])
    reading = read_cells(cells, notation or Notation())
    counts = count_codes(column.codes, len(cells))
    is_quantity = ~np.isnan(reading.values) | matches(cells, QUANTITY)
    is_word = reading.unreadable & ~is_quantity
    quantities, words = counts[is_quantity].sum(), counts[is_word].sum()
    # Measurements may be outnumbered by a remark, such as "not detected".
    is_varied = is_quantity.sum() > max(is_word.sum(), _FEW_LEVELS)
    if (
        role is Role.EITHER
        and not is_varied
        and (words > quantities or (len(cells) and not quantities))
    ):
        return column
    if reading.unreadable.any():
        row, code = _first_row(column.codes, reading.unreadable)
        raise not_a_number(column.levels[code], name, role, locate(row), notation is not None)
    return spread(reading.values, column)


def not_a_number(value: str, name: str, role: Role, place: str, from_file: bool) -> ValueError:
    """Explain that `value` spoils a column of numbers, and what would mend it."""
    if re.match(r"[0-9]{1,4}[-/. ](\w{3,9}|[0-9]{1,2})[-/. ][0-9]{2}(?![0-9]\b)", value):
        advice = "Write valid dates as 2024-01-31"
        if from_file:
            advice += ", or set the `date_format` option, for example to '%d/%m/%Y'"
    elif from_file and re.fullmatch(r"[-+−]?[0-9]+([.,'\s][0-9]+)+", value):
        advice = (
            "If it is one, set the `decimal` option to the file's decimal mark, '.' or ','; "
            "other marks are then taken to group thousands"
        )
    else:
        advice = "Correct it, or leave the cell empty"
    if role is Role.EITHER:
        advice += f". If the column holds categories, write cat({name})"
    return ValueError(
        f"Column {name!r} holds {value[:60]!r} at {place}, which cannot be read as a number. "
        f"{advice}."
    )


def spread(level_values: np.ndarray, column: Categories) -> np.ndarray:
    """Give each row the value of its level."""
    if column.codes.size and column.codes.min() < 0:
        level_values = np.append(level_values, np.nan)
    return look_up(column.codes, level_values)


def _first_row(codes: np.ndarray, flagged_levels: np.ndarray) -> tuple[int, int]:
    """Find the first row whose level is flagged, and its code."""
    flagged = np.append(flagged_levels, False)
    part = next(part for part in chunks(len(codes)) if flagged[codes[part]].any())
    index = tuple(np.argwhere(flagged[codes[part]])[0])
    return part.start + int(index[0]), int(codes[part][index])
