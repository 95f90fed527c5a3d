"""Parse single dates by `strptime` formats, and tell what a format is like."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EXAMPLE = datetime(2024, 1, 31, 15, 45, 30, tzinfo=UTC)
_TRAILING_CLOCK = re.compile(r"(,? +|T)(%[HI]:%M(:%S(\.%f)?)?( ?%p)?|%[TR])$")


def microseconds(text: str, formats: Iterable[str]) -> float:
    """Return the time since 1970 by the first format that fits `text`, or NaN if none does."""
    for date_format in formats:
        if (moment := parse(text, date_format)) is not None:
            return (moment - _EPOCH) / timedelta(microseconds=1)
    return math.nan


def parse(text: str, date_format: str) -> datetime | None:
    """Return the moment that `text` spells, or None. With no zone, it is in UTC."""
    if not re.search("%[YyGFDcx]", date_format):  # `strptime` refuses a day with no year.
        text, date_format = f"{text} 1900", f"{date_format} %Y"
    try:
        moment = datetime.strptime(text, date_format)
    except ValueError, re.PatternError:
        return None
    if text.isdecimal() and moment.strftime(date_format) != text:
        return None  # 2024111 could be 11 January or 1 November.
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def is_valid(date_format: object) -> bool:
    """Return whether this is a format that can read what it writes."""
    return (
        isinstance(date_format, str)
        and "%" in date_format
        and parse(_EXAMPLE.strftime(date_format), date_format) is not None
    )


def writes_numbers(date_format: str) -> bool:
    """Return whether dates in this format look like plain numbers, as those in `%Y%m%d` do."""
    return bool(re.fullmatch(r"[0-9]+([.,][0-9]+)?", _EXAMPLE.strftime(date_format)))


def names_a_day(date_format: str) -> bool:
    """Return whether the format has a year, a month and a day, as few numbers do by chance."""
    moment = parse(_EXAMPLE.strftime(date_format), date_format)
    return moment is not None and moment.date() == _EXAMPLE.date()


def date_part(date_format: str) -> str | None:
    """Return the format less a trailing clock such as `%H:%M`; None if its time is otherwise."""
    rest = _TRAILING_CLOCK.sub("", date_format)
    return None if re.search("%[HIklMSfpzZTRrXc]", rest) else rest
