"""Chooses between linear and logarithmic axes, and spreads points evenly along either."""

import numpy as np
from matplotlib.axis import Axis

from downslope.plot.style import Axes

_MIN_DISTINCT = 4
_MIN_DECADES_X, _MIN_DECADES_Y = 2, 3


def _distance_from_uniform(rising: np.ndarray) -> float:
    """Return Kolmogorov's distance between sorted values and evenly spaced ones."""
    return float(abs((rising - rising[0]) / np.ptp(rising) - np.linspace(0, 1, len(rising))).max())


def _suits_log(values: np.ndarray, decades: float) -> bool:
    """Return whether values span so many decades, and their logarithms are far more even."""
    positive = np.unique(values[np.isfinite(values) & (values > 0)])
    if len(positive) < _MIN_DISTINCT or (values < 0).any():
        return False
    logs = np.log10(positive)
    is_wide = np.ptp(logs).round(6) >= decades
    return bool(is_wide and _distance_from_uniform(logs) < _distance_from_uniform(positive) / 2.5)


def suits_log_x(x: np.ndarray) -> bool:
    """Return whether x suits a logarithmic axis. It may hold zeros, as controls do."""
    return _suits_log(x, _MIN_DECADES_X)


def suits_log_y(observed: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether data and curve both suit it. Noise about zero can span decades too."""
    return all(not (y <= 0).any() and _suits_log(y, _MIN_DECADES_Y) for y in (observed, expected))


def set_log_scale(ax: Axes, name: str, values: np.ndarray) -> None:
    """Make the axis "x" or "y" logarithmic. If it must show zero, it is linear close to that."""
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    set_scale = ax.set_xscale if name == "x" else ax.set_yscale
    if len(sizes) and (values <= 0).any():
        set_scale("symlog", linthresh=10 ** np.floor(np.log10(sizes.min()).round(6)))
    elif len(sizes):
        set_scale("log")


def evenly_along(axis: Axis, low: float, high: float, count: int) -> np.ndarray:
    """Return points from `low` to `high` that look evenly spaced on an axis."""
    transform = axis.get_transform()
    first, last = transform.transform(np.array([low, high], float))
    points = transform.inverted().transform(np.linspace(first, last, count))
    points[[0, -1]] = low, high
    return np.asarray(points)
