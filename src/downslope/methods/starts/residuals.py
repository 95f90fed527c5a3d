"""What a fit's residuals still show: whether there is a pattern, where, and at what frequency.

Arrays have a line for each fit, in the order of its main input.
"""

from typing import NamedTuple

import numpy as np

from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node
from downslope.graph.tracer import Traced, lift
from downslope.methods.starts.datasets import Datasets
from downslope.problem.objective import RowGraph

_WINDOWS = (2, 8, 32, 128)  # Rows.
_OVERSAMPLING = 4  # Cells in the shortest period, and frequencies in the width of a spectral peak.
_MAX_TURNS_PER_ROW, _MAX_TURNS = 5, 1 << 13


@graph_cache
def _residual(graph: RowGraph) -> Node:
    """Return the loss's slope at an even variance: a residual that outliers do not inflate."""
    slope = Traced(gradient(graph.unweighted, [graph.prediction])[0])
    curvature = graph.loss.curvature(Traced(graph.prediction), Traced(graph.target))
    precision = Traced(graph.weight) if curvature is None else Traced(graph.weight) / curvature
    return lift(slope * np.sqrt(precision)).node


def residuals_at(data: Datasets, thetas: np.ndarray) -> np.ndarray:
    """Return the residuals of each row's first output, scaled to a mean square of 1."""
    if not data.objective.graph.target.per_row:
        return np.zeros(data.is_row.shape)
    return standardised(
        data, data.padded(data.evaluate(_residual(data.objective.graph), thetas)[0])
    )


def standardised(data: Datasets, values: np.ndarray) -> np.ndarray:
    """Return the values at a mean square of 1, with zeros for padding and for NaN."""
    values = np.where(data.is_row & np.isfinite(values), values, 0)
    size = np.sqrt(np.vecdot(values, values) / data.lengths)[:, None]
    return values / np.where(size > 0, size, 1)


def _window_squares(residuals: np.ndarray) -> dict[int, np.ndarray]:
    """Return the squared sums of runs of rows, by their length. For noise their mean is 1."""
    running = residuals.cumsum(1)
    widths = (x for x in _WINDOWS if 8 * x <= max(residuals.shape[1], 16))
    return {x: np.square(running[:, x:] - running[:, :-x]) / x for x in widths}


def pattern_strength(residuals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return how alike neighbours are, overall or in one place. Noise seldom reaches 1."""
    strength = np.zeros(len(residuals))
    for width, squares in _window_squares(residuals).items():
        excess = squares.sum(1) / np.maximum(lengths - width, 1) - 1
        overall = excess * np.sqrt(lengths / width) / 2
        strength = np.maximum(strength, overall)
        strength = np.maximum(strength, squares.max(1, initial=0) / (2 * np.log(lengths) + 6))
    return strength


def prominence(residuals: np.ndarray) -> np.ndarray:
    """Return how much each row lies in a run that stands out: where a missing feature belongs."""
    found = np.square(residuals)
    for width, squares in _window_squares(residuals).items():
        middle = found[:, width // 2 : width // 2 + squares.shape[1]]
        np.maximum(middle, squares, out=middle)
    return np.square(found)


class Peaks(NamedTuple):
    """A periodogram's peaks, strongest first."""

    turns: np.ndarray  # Over the range of x.
    strength: np.ndarray  # Of the first. Noise seldom reaches 1.


def strongest_frequencies(x: np.ndarray, signal: np.ndarray, count: int) -> Peaks:
    """Return peaks of the periodogram of a signal at any times, by an FFT on a fine grid.

    Uneven times resolve frequencies far above their mean rate, up to that of their closer pairs.
    """
    fits, rows = x.shape
    along = (x - x.min(1, keepdims=True)) / np.maximum(np.ptp(x, axis=1, keepdims=True), 1e-300)
    # Fits often share their times, and then one line stands for all.
    along = along[:1] if (along == along[0]).all() else along
    gaps = np.diff(np.sort(along, axis=1), axis=1, append=2)
    is_gap = gaps > 1e-9
    close = np.sort(np.where(is_gap, gaps, 1), axis=1)[np.arange(len(gaps)), is_gap.sum(1) // 10]
    limits = np.minimum(0.5 / close, min(_MAX_TURNS_PER_ROW * rows, _MAX_TURNS))
    cells = 1 << int(np.ceil(np.log2(_OVERSAMPLING * max(limits.max(), 8))))
    centred = along - along.mean(1, keepdims=True)
    trend = np.vecdot(centred, signal) / np.maximum(np.vecdot(centred, centred), 1e-300)
    level = signal - signal.mean(1, keepdims=True) - trend[:, None] * centred
    places = np.rint(along * (cells - 1)).astype(int) + cells * np.arange(fits)[:, None]
    grid = np.bincount(places.ravel(), level.ravel(), fits * cells).reshape(fits, cells)
    spectrum = np.fft.rfft(grid.astype(np.float32), _OVERSAMPLING * cells)[:, : cells + 2]
    power = np.square(spectrum.real) + np.square(spectrum.imag)
    turns = np.arange(1, cells + 1) * ((cells - 1) / cells / _OVERSAMPLING)
    inner = power[:, 1:-1]
    is_peak = (inner >= power[:, :-2]) & (inner >= power[:, 2:]) & (turns <= limits[:, None])
    heights = inner * is_peak
    top = np.argpartition(-heights, count, axis=1)[:, :count]
    top = np.take_along_axis(top, np.take_along_axis(-heights, top, 1).argsort(1), 1)
    noise = np.maximum(np.vecdot(level, level), 1e-300) * (np.log(limits + 1) + 5)
    return Peaks(turns[top], heights.max(1) / noise)
