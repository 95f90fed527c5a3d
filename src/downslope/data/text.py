"""Decide whether a column of text holds labels, or numbers with or without a flaw."""

import re
from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from downslope.data.categories import Categories, count_codes, from_codes, look_up
from downslope.data.columns import Column
from downslope.data.date_formats import parse
from downslope.data.notation import MISSING_LABELS, QUANTITY, Notation
from downslope.data.scratch import chunks
lazy from downslope.data.arrow import matches, text_array
lazy from downslope.data.cells import read_cells

type Locate = Callable[[int], str]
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
    is_mostly_words = words > quantities or (len(cells) and not quantities)
    if role is Role.EITHER and is_mostly_words and not is_varied:
        return column
    if reading.unreadable.any():
        row, code = _first_row(column.codes, reading.unreadable)
        raise not_a_number(column.levels[code], name, role, locate(row), notation)
    return spread(reading.values, column)


def not_a_number(
    value: str, name: str, role: Role, place: str, notation: Notation | None
) -> ValueError:
    """Explain that `value` spoils a column, and what would mend it. Files give a `notation`."""
    is_date = re.match(r"[0-9]{1,4}[-/. ](\w{3,9}|[0-9]{1,2})[-/. ][0-9]{2}(?![0-9]\b)", value)
    problem = "cannot be read as a number"
    if notation and notation.date_format and (is_date or notation.is_date_column):
        problem = f"is not a valid date in the format {notation.date_format!r}"
        advice = "Correct it, or the `date_format` option"
        if "%Y" in notation.date_format:
            advice += ": %Y is a year of four digits, and %y one of two"
    elif is_date or re.match(r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}", value):
        problem, formats = _date_problem(value)
        advice = "Write valid dates as 2024-01-31"
        if notation:
            advice += f", or set the `date_format` option, for example to {formats}"
    elif notation and re.fullmatch(r"[-+−]?[0-9]+([.,'\s][0-9]+)+", value):
        advice = (
            "If it is one, set the `decimal` option to the file's decimal mark, '.' or ','; "
            "other marks are then taken to group thousands"
        )
    else:
        advice = "Correct it, or leave the cell empty"
    if role is Role.EITHER:
        advice += f". If the column holds categories, write cat({name})"
    return ValueError(
        f"Column {name!r} holds {value[:60]!r} at {place}, which {problem}. {advice}."
    )


def _date_problem(value: str) -> tuple[str, str]:
    """Say why a date was not read, and which formats might read it."""
    parts = re.match(r"[0-9]{1,2}([-/. ])(?:[0-9]{1,2}|([A-Za-z]+))\1([0-9]{4}|[0-9]{2})", value)
    if parts is None:
        return "is not a valid date", "'%d/%m/%Y'"
    mark, month_name, year = parts[1], parts[2], "%Y" if len(parts[3]) == 4 else "%y"
    orders = [("%d", "%b")] if month_name else [("%d", "%m"), ("%m", "%d")]
    formats = [mark.join([*order, year]) for order in orders]
    moments = dict.fromkeys(filter(None, (parse(parts[0], each) for each in formats)))
    readings = [f"{moment.day} {moment:%B %Y}" for moment in moments]
    if len(readings) == 2:
        problem = f"could be {readings[0]} or {readings[1]}"
    elif readings and year == "%y":
        problem = "has no year of four digits"
    elif readings and not month_name and parts[0] == value:
        problem = "orders day and month unlike other dates in the column"
    else:
        problem = "is not a valid date"
    return problem, " or ".join(map(repr, formats))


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
