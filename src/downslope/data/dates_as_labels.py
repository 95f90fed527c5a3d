"""Dates are read as days since 1970. Where they serve as labels, they are shown as dates again."""

import datetime
from typing import Any

import numpy as np

from downslope.data.columns import declared_type


def holds_dates(values: Any) -> bool:
    """Return whether an array, a series or a list of any library holds dates."""
    declared = declared_type(values)
    if declared == "object":
        return isinstance(next(iter(values), None), datetime.date | np.datetime64)
    return declared.startswith(("date", "timestamp", "period"))


def dated(days: np.ndarray) -> np.ndarray:
    """Return dates, with the time of day to the millisecond if any has one."""
    if not (days % 1).any():
        return days.astype(np.int64).astype("M8[D]")
    return np.rint(days * 86_400_000).astype(np.int64).astype("M8[ms]")
