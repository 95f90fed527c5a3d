"""Read text cells as dates, in days since 1970. A cell that is no valid date gives NaN.

Each distinct day is parsed once, and times of day are parsed by Arrow, so large files stay quick.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from downslope.data.arrow import matches, stored_values
from downslope.data.date_formats import date_part, microseconds

_MICROSECONDS_IN_DAY = 86_400e6
_MARK = "[-/., ]"
_CLOCK = (
    r"(?:(?:,? +|T)(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9](?:\.[0-9]+)?))?(?:[ \x{202F}]?(?P<half>[AaPp][Mm]))?)?"
)

# Patterns for the spellings that need no format. All have years of four digits.
YEAR_LAST = rf"[0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.][0-9]{{4}}{_CLOCK}"
YEAR_FIRST = rf"[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}{_CLOCK}"
NAMED_MONTH = (
    rf"([0-9]{{1,2}}{_MARK}+[A-Za-z]{{3,9}}|[A-Za-z]{{3,9}}{_MARK}+[0-9]{{1,2}})"
    rf"{_MARK}+[0-9]{{4}}{_CLOCK}"
)
_ABOVE_TWELVE = "(1[3-9]|2[0-9]|3[01])"


def find_day_first(cells: pa.Array) -> bool | None:
    """Whether dates such as 31/01/2024 put the day first, or None if no cell shows it."""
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
    days, times = _split_clock(cells)
    return (_parse_distinct(days, [day_format]) + times) / _MICROSECONDS_IN_DAY


def _read_unstated(cells: pa.Array, formats: Sequence[str]) -> np.ndarray:
    days, times = _split_clock(cells)
    days = pc.replace_substring_regex(days, f"{_MARK}+", " ")
    return (_parse_distinct(days, formats) + times) / _MICROSECONDS_IN_DAY


def _parse_distinct(cells: pa.Array, formats: Sequence[str]) -> np.ndarray:
    encoded = cells.dictionary_encode()
    values = np.array([microseconds(text, formats) for text in encoded.dictionary.to_pylist()])
    return values[stored_values(encoded.indices)]


def _split_clock(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the text before each cell's time of day, and that time in microseconds."""
    parts = pc.extract_regex(cells, f"(?s)^(?P<day>.*?){_CLOCK}$")
    hour, minute, second = (
        stored_values(pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()))
        for name in ("hour", "minute", "second")
    )
    is_am, is_pm = (matches(parts.field("half"), f"(?i:{half})") for half in ("am", "pm"))
    hour = np.where((is_am | is_pm) & (hour <= 12), hour % 12 + 12 * is_pm, hour)
    return parts.field("day"), np.rint(((hour * 60 + minute) * 60 + second) * 1e6)
