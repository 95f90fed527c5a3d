"""A complex target is fitted as two outputs of each row: its real and imaginary parts."""

from contextlib import suppress
from typing import Any

import numpy as np

from downslope.data.units import unit_of


def as_pairs(values: np.ndarray) -> np.ndarray:
    """Return the real and imaginary parts along a new last axis."""
    return np.stack([values.real, values.imag], -1)


def from_pairs(pairs: np.ndarray) -> np.ndarray:
    """Return the complex numbers whose parts lie along the last axis."""
    return pairs[..., 0] + 1j * pairs[..., 1]


def complex_target(data: Any, y: Any) -> np.ndarray | None:
    """Return y, or the column that it names, as pairs if it is complex."""
    if isinstance(y, str):
        with suppress(KeyError, IndexError, TypeError, ValueError):  # Arrow's tables hold none.
            y = data[y] if isinstance(data, dict) or hasattr(type(data), "loc") else None
    is_list = isinstance(y, list | tuple) and any(isinstance(each, complex) for each in y)
    if not (is_list or getattr(getattr(y, "dtype", None), "kind", None) == "c"):
        return None
    if unit_of(y) is not None:
        raise TypeError("Give a complex y as plain numbers, without its unit.")
    pairs = as_pairs(np.ma.filled(np.ma.asarray(y, complex), np.nan))
    pairs[np.isnan(pairs).any(-1)] = np.nan  # A plain NaN has an imaginary part of zero.
    return pairs
