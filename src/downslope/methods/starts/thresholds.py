"""Places a threshold, such as x0 in `where(x < x0, left, right)`, which has no slope to follow."""

from typing import NamedTuple

import numpy as np

from downslope.methods.starts.projection import Points, Projection
from downslope.methods.starts.roles import Roles

_MAX_SWEEPS = 30


class Gaps(NamedTuple):
    """The distinct values of the data that a threshold is compared with, fit after fit."""

    values: np.ndarray
    first: np.ndarray  # Each fit's least.
    last: np.ndarray

    @classmethod
    def of(cls, project: Projection, roles: Roles, entry: int) -> Gaps:
        data, (node, component) = project.data, roles.positions[entry]
        ordered = np.sort(data.padded(data.evaluate(node, np.zeros(data.low.shape))[component]), 1)
        is_new = np.diff(ordered, prepend=-np.inf) > 0
        stops = is_new.sum(1).cumsum()
        return cls(ordered[is_new].astype(float), stops - is_new.sum(1), stops - 1)

    def below(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the place of the last value under each fit's threshold."""
        is_under = self.values < thresholds.repeat(self.last - self.first + 1)
        return self.first + np.add.reduceat(is_under, self.first, dtype=int) - 1


def place_thresholds(project: Projection, roles: Roles, thetas: np.ndarray) -> Points:
    """Return each fit's point with its thresholds midway between the best two rows nearby.

    This is a compass search over the rows, at all step lengths at once.
    """
    fits, everything = np.arange(len(thetas)), np.ones(thetas.shape[1], bool)
    best = Points(thetas.copy(), np.full(len(thetas), np.inf))
    gaps = {i: Gaps.of(project, roles, i) for i in np.flatnonzero(roles.is_threshold).tolist()}
    longest = int(project.data.lengths.max())
    for _ in range(_MAX_SWEEPS):
        steps = np.unique(np.geomspace(1, longest, 2 + int(1.5 * np.log2(longest))).round())
        offsets, furthest = np.concatenate([[0], steps, -steps]).astype(int), 0
        for entry, own in gaps.items():
            here = own.below(best.thetas[:, entry])
            rows = np.minimum(here[:, None] + offsets, own.last[:, None] - 1)
            rows = np.maximum(rows, own.first[:, None])
            trials = best.thetas[:, None].repeat(len(offsets), 1)
            above = np.minimum(rows + 1, own.last[:, None])
            trials[..., entry] = (own.values[rows] + own.values[above]) / 2
            found = project(
                fits.repeat(len(offsets)), trials.reshape(-1, len(everything)), everything
            )
            chosen = found.totals.reshape(rows.shape).argmin(1)
            picks = fits * len(offsets) + chosen
            is_better = found.totals[picks] < best.totals
            best.thetas[is_better] = found.thetas[picks[is_better]]
            best.totals[is_better] = found.totals[picks[is_better]]
            furthest = max(furthest, abs(offsets[chosen[is_better]]).max(initial=0))
        if not furthest:
            break
        longest = min(4 * furthest + 16, int(project.data.lengths.max()))
    return best
