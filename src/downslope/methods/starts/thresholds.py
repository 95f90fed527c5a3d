"""Places a threshold, such as x0 in `where(x < x0, left, right)`, which has no slope to follow."""

import numpy as np

from downslope.methods.starts.projection import Projection, ScoredPoints
from downslope.methods.starts.roles import Roles

_MAX_SWEEPS = 50
_REACH = 10  # A step crosses at most one in so many rows, so that a start chooses its own edge.
_MIN_REACH = 8  # Rows.


class Threshold:
    """One entry, and the distinct values of the data that it is compared with, fit after fit."""

    def __init__(self, project: Projection, roles: Roles, entry: int) -> None:
        self.project, self.entry = project, entry
        data, (node, component) = project.data, roles.positions[entry]
        ordered = np.sort(data.padded(data.evaluate(node, np.zeros(data.low.shape))[component]), 1)
        is_new = np.diff(ordered, prepend=-np.inf) > 0
        self.values, self.counts = ordered[is_new].astype(float), is_new.sum(1)
        self.last = self.counts.cumsum() - 1
        self.first = self.last - self.counts + 1
        self.reach = max(int(self.counts.max()) // _REACH, _MIN_REACH)

    def scan(self, thetas: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray, ScoredPoints]:
        """Try the threshold midway between rows, at distances that grow up to `reach` rows.

        Returns those distances, the value under each gap, and the points, with a line for each fit.
        """
        longer = np.geomspace(_MIN_REACH, reach, 1 + int(1.5 * np.log2(reach / _MIN_REACH)))
        steps = np.unique([*range(1, _MIN_REACH), *longer.round()])
        offsets = np.concatenate([[0], steps, -steps]).astype(int)
        is_under = self.values < thetas[:, self.entry].repeat(self.counts)
        here = self.first + np.add.reduceat(is_under, self.first, dtype=int) - 1
        first, last = self.first[:, None], self.last[:, None]
        gaps = np.maximum(np.minimum(here[:, None] + offsets, last - 1), first)
        trials = thetas[:, None].repeat(len(offsets), 1)
        trials[..., self.entry] = (self.values[gaps] + self.values[np.minimum(gaps + 1, last)]) / 2
        fits, size = np.arange(len(thetas)).repeat(len(offsets)), thetas.shape[1]
        found = self.project(fits, trials.reshape(-1, size), np.ones(size, bool), rough=True)
        points = ScoredPoints(found.thetas.reshape(trials.shape), found.totals.reshape(gaps.shape))
        return offsets, gaps, points

    def interval(self, theta: np.ndarray, margin: float) -> tuple[float, float] | None:
        """Return the values between which one fit's total stays within a margin, if it ends."""
        _, (gaps,), (_, (totals,)) = self.scan(theta[None], self.reach)
        is_near = totals <= totals[0] + margin
        below, above = gaps[gaps < gaps[is_near].min()], gaps[gaps > gaps[is_near].max()]
        if not (below.size and above.size):
            return None
        return self.values[below.max() + 1], self.values[above.min()]


def place_thresholds(project: Projection, roles: Roles, thetas: np.ndarray) -> np.ndarray:
    """Return each fit's point with its thresholds between the best two rows nearby.

    This is a compass search over the rows, at all step lengths at once.
    """
    thresholds = [Threshold(project, roles, i) for i in np.flatnonzero(roles.is_threshold).tolist()]
    thetas, fits, least = thetas.copy(), np.arange(len(thetas)), np.full(len(thetas), np.inf)
    reach = len(project.data.owner) + _MIN_REACH
    for _ in range(_MAX_SWEEPS):
        furthest = 0
        for each in thresholds:
            offsets, _, found = each.scan(thetas, min(reach, each.reach))
            chosen = found.totals.argmin(1)
            is_better = found.totals[fits, chosen] < least
            thetas[is_better] = found.thetas[fits, chosen][is_better]
            least = np.minimum(least, found.totals[fits, chosen])
            furthest = max(furthest, abs(offsets[chosen[is_better]]).max(initial=0))
        if not furthest:
            break
        reach = 4 * furthest + _MIN_REACH
    return thetas
