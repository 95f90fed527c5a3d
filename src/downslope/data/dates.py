"""Read text cells as dates, in days since 1970. A cell that is no valid date gives NaN.

Each distinct day is parsed only once, so large files stay quick.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from downslope.data.arrow import keep, matches, null_mask, stored_values
from downslope.data.date_formats import date_part, microseconds

_MICROSECONDS_IN_DAY = 86_400e6
_END = 1 << 30  # A position past the end of any cell.
_MARK = "[-/., ]"
_HOUR = r"(?:,? +|T)(?P<hour>[01]?[0-9]|2[0-3])"
_AFTER_HOUR = (
    r"(?P<minute>[0-5][0-9])(?::(?P<second>[0-5][0-9](?:\.[0-9]+)?))?"
    r"(?:[ \x{202F}]?(?P<half>[AaPp][Mm]))?"
)
_CLOCK = f"(?:{_HOUR}:{_AFTER_HOUR})?"

# Patterns for the spellings that need no format. All have years of four digits.
YEAR_LAST = rf"[0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.][0-9]{{4}}{_CLOCK}"
YEAR_FIRST = rf"[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}{_CLOCK}"
NAMED_MONTH = (
    rf"([0-9]{{1,2}}{_MARK}+[A-Za-z]{{3,9}}|[A-Za-z]{{3,9}}{_MARK}+[0-9]{{1,2}})"
    rf"{_MARK}+[0-9]{{4}}{_CLOCK}"
)
_ABOVE_TWELVE = "(1[3-9]|2[0-9]|3[01])"


def find_day_first(cells: pa.Array) -> bool | None:
    """Return whether dates such as 31/01/2024 put the day first, or None if no cell shows it."""
    first = matches(cells, rf"\s*{_ABOVE_TWELVE}[-/.][0-9]{{1,2}}[-/.][0-9]{{4}}.*").sum()
    second = matches(cells, rf"\s*[0-9]{{1,2}}[-/.]{_ABOVE_TWELVE}[-/.][0-9]{{4}}.*").sum()
    return bool(first >= second) if first or second else None


def read_year_last(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    """Read dates such as 31/01/2024. With the order unknown, read those that are equal in both."""
    if day_first is None:
        day_first = find_day_first(cells)
    if day_first is not None:
        return _read_unstated(cells, ["%d %m %Y" if day_first else "%m %d %Y"])
    one_way, other_way = (read_year_last(cells, order) for order in (True, False))
    return np.where(one_way == other_way, one_way, np.nan)


def read_year_first(cells: pa.Array) -> np.ndarray:
    """Read dates such as 2024.1.31."""
    return _read_unstated(cells, ["%Y %m %d"])


def read_named_month(cells: pa.Array) -> np.ndarray:
    """Read dates such as 31-Jan-2024 and January 31, 2024."""
    return _read_unstated(cells, ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"])


def read_in_format(cells: pa.Array, date_format: str) -> np.ndarray:
    """Read dates by a `strptime` format. A time of day may follow, even if the format has none."""
    day_format = date_part(date_format)
    if day_format is None:
        return _parse_distinct(cells, [date_format]) / _MICROSECONDS_IN_DAY
    return _read_with_clock(cells, lambda days: _parse_distinct(days, [day_format]))


def _read_unstated(cells: pa.Array, formats: Sequence[str]) -> np.ndarray:
    def parse_days(days: pa.Array) -> np.ndarray:
        return _parse_distinct(pc.replace_substring_regex(days, f"{_MARK}+", " "), formats)

    return _read_with_clock(cells, parse_days)


def _parse_distinct(cells: pa.Array, formats: Sequence[str]) -> np.ndarray:
    texts, codes = _distinct(cells)
    return np.array([microseconds(text, formats) for text in texts.to_pylist()])[codes]


def _read_with_clock(cells: pa.Array, parse_days: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Read days that a time may follow. `parse_days` gives the microseconds at their starts.

    Cut at the colon after the hour, both halves repeat often, so few need a regular expression.
    """
    at_midnight = pc.binary_replace_slice(cells, _END, _END, " 0:00")
    cells = pc.if_else(pc.match_substring(cells, ":"), cells, at_midnight)
    halves = pc.split_pattern(cells, ":", max_splits=1).flatten()
    is_left = np.arange(len(halves)) % 2 == 0
    (lefts, left), (rights, right) = (_distinct(keep(halves, x)) for x in (is_left, ~is_left))
    before = pc.extract_regex(lefts, f"^(?P<day>.*?){_HOUR}$")
    after = pc.extract_regex(rights, f"^{_AFTER_HOUR}$")

    hour = _number(before, "hour")[left]
    is_am, is_pm = (matches(after.field("half"), f"(?i:{half})")[right] for half in ("am", "pm"))
    hour = np.where((is_am | is_pm) & (hour <= 12), hour % 12 + 12 * is_pm, hour)
    seconds = hour * 3600 + (_number(after, "minute") * 60 + _number(after, "second"))[right]
    return (parse_days(before.field("day"))[left] + np.rint(seconds * 1e6)) / _MICROSECONDS_IN_DAY


def _distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    encoded = cells.dictionary_encode()
    return encoded.dictionary, stored_values(encoded.indices)


def _number(groups: pa.StructArray, name: str) -> np.ndarray:
    """Return a group as numbers: zero where it is empty, and NaN where its pattern failed."""
    values = stored_values(pc.utf8_lpad(groups.field(name), 1, "0").cast(pa.float64()))
    return np.where(null_mask(groups), np.nan, values)
