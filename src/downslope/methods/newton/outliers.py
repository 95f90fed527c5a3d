"""Copies of a sample with its wild targets tamed, so that least squares can find a robust start."""

from __future__ import annotations

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET

_NEIGHBOURS = 2  # On each side. A median of five survives two wild rows together.
_WILD = 7.5  # Median absolute residuals: five standard deviations of normal noise.


def tamed_by_neighbours(sample: Objective) -> Objective | None:
    """Judged along the model's only input, or else by the bulk of y. None if no row is wild."""
    y = sample.rows.columns[TARGET].astype(float)
    inputs = [sample.rows.columns[name] for name in sample.model.shapes]
    expected = np.broadcast_to(np.median(y, axis=0), y.shape).copy()
    if len(inputs) == 1 and not is_sparse(inputs[0]) and inputs[0].size == len(y) > 2 * _NEIGHBOURS:
        order, width = np.argsort(inputs[0].ravel()), 2 * _NEIGHBOURS + 1
        medians = np.median(np.lib.stride_tricks.sliding_window_view(y[order], width, 0), -1)
        expected[order] = medians[np.clip(np.arange(len(y)) - _NEIGHBOURS, 0, len(medians) - 1)]
    # Along a steep stretch most rows are their own median, so the signal sets a floor too.
    return _tamed(sample, expected, expected.std(0))


def tamed_by_fit(sample: Objective, theta: np.ndarray) -> Objective | None:
    (expected,) = sample.by_row([sample.graph.prediction], theta)
    return _tamed(sample, expected.reshape(sample.rows.columns[TARGET].shape), 0.0)


def _tamed(sample: Objective, expected: np.ndarray, floor: np.ndarray | float) -> Objective | None:
    y = sample.rows.columns[TARGET]
    distance = abs(y - expected)
    is_wild = distance > np.maximum(_WILD * np.median(distance, axis=0), floor)
    if not is_wild.any():
        return None
    columns = {**sample.rows.columns, TARGET: np.where(is_wild, expected, y)}
    return sample.on(Rows(columns, sample.count))
