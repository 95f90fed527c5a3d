"""The clusters of an assignment, and swaps, which split one cluster and merge two others."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from downslope.methods.kmeans.assignment import PARTS, AssignmentStatistics, Configuration

_FAR = 9.0  # In mean squared distances: three standard deviations.
# A merge's cost is an upper bound, since the neighbours can share out the rows. Swaps that gain
# over this share of it are worth a trial.
_LIKELY = 0.25
_JITTER = 0.3  # The spread of the logarithms of gains and costs, so that trials differ.
_MAX_PAIRS = 1 << 16  # Of centres compared at once, so that their distances stay in cache.
_TINY = np.finfo(float).tiny

_BEHIND = np.tri(PARTS - 1, PARTS)
_SIDES = np.stack([_BEHIND, 1 - _BEHIND], 1)  # For each cut between parts, those on either side.


class Swap(NamedTuple):
    split: int
    freed: int  # Its rows join `kept`, and its centre takes one side of `split`.
    kept: int


class Splits(NamedTuple):
    """The best cut of each cluster."""

    gains: np.ndarray
    behind: np.ndarray  # The mean of one side.
    gaps: np.ndarray  # From there to the mean of the other.
    squared_gaps: np.ndarray


class Clusters:
    """The clusters of an assignment, once each centre has moved to the mean of its rows."""

    def __init__(self, statistics: AssignmentStatistics) -> None:
        self.statistics, self.k = statistics, len(statistics.centres)
        self.weights, self.losses = statistics.weights.sum(1), statistics.losses.sum(1)
        self.shifts = statistics.offsets.sum(1) / np.maximum(self.weights, _TINY)[:, None]
        self.means = statistics.centres + self.shifts
        self.gain = float(self.weights @ np.vecdot(self.shifts, self.shifts))  # By that move.
        self.loss = max(float(self.losses.sum()) - self.gain, 0.0)
        self.has_empty = not self.weights.all()

    @cached_property
    def splits(self) -> Splits:
        statistics = self.statistics
        weights = np.vecdot(statistics.weights[:, None, None], _SIDES)
        # Means and gaps are mixtures of the parts' offsets, which may be very long.
        mixes = (
            _SIDES * (statistics.weights > 0)[:, None, None] / np.maximum(weights, _TINY)[..., None]
        )
        mixes[:, :, 1] -= mixes[:, :, 0]
        products = statistics.offsets @ statistics.offsets.mT
        squared_gaps = np.vecdot(mixes[:, :, 1] @ products, mixes[:, :, 1])
        gains = _ward(weights[..., 0], weights[..., 1], squared_gaps)
        best = np.arange(self.k), gains.argmax(1)
        chosen = mixes[best] @ statistics.offsets
        gaps, sides = chosen[:, 1], weights[best]
        lengths = np.vecdot(gaps, gaps)
        return Splits(
            _ward(sides[:, 0], sides[:, 1], lengths),
            statistics.centres + chosen[:, 0],
            gaps,
            lengths,
        )

    @property
    def variance(self) -> float:
        """The mean of the columns' variances."""
        gaps = self.means - self.weights @ self.means / self.weights.sum()
        return (self.loss + float(self.weights @ np.vecdot(gaps, gaps))) / gaps.shape[1]

    @cached_property
    def merges(self) -> tuple[np.ndarray, np.ndarray]:
        """For each cluster, the one that it costs least to join, and that cost."""
        if self.k == 1:
            return np.zeros(1, np.intp), np.full(1, np.inf)
        means, weights = self.means - self.means[self.weights.argmax()], self.weights
        lengths, partners = np.vecdot(means, means), np.empty(self.k, np.intp)
        inverses, at_once = 1 / np.maximum(weights, 2 * _TINY), max(_MAX_PAIRS // self.k, 1)
        for first in range(0, self.k, at_once):
            some = slice(first, first + at_once)
            costs = -2 * means[some] @ means.T
            costs += lengths
            costs += lengths[some, None]
            costs /= inverses[some, None] + inverses
            costs.flat[first :: self.k + 1] = np.inf  # None joins itself.
            partners[some] = costs.argmin(1)
        gaps = self.means - self.means[partners]  # The expansion above loses digits.
        return partners, _ward(weights, weights[partners], np.vecdot(gaps, gaps))

    @property
    def has_outliers(self) -> bool:
        """Whether the far rows of some cluster may be worth a centre of their own."""
        losses = self.statistics.losses
        return bool((losses[:, 0] + losses[:, -1]).max() > self.merges[1].min())

    def sure_swaps(self) -> list[Swap]:
        """Return the swaps that lower the loss at once."""
        return self._paired(self.splits.gains, self.merges[1])

    def likely_swaps(self, rng: np.random.Generator) -> list[Swap]:
        """Return swaps that may lower the loss once the neighbours have adjusted."""
        jitter = rng.lognormal(0, _JITTER, (2, self.k))
        return self._paired(self.splits.gains * jitter[0], _LIKELY * self.merges[1] * jitter[1])

    def _paired(self, gains: np.ndarray, costs: np.ndarray) -> list[Swap]:
        """Return swaps of different clusters that gain more than they cost, best first."""
        worthwhile = np.flatnonzero(gains > costs.min())
        if not len(worthwhile):
            return []
        # An empty cluster has no rows to hand over, so it needs no partner.
        partners = np.where(self.weights > 0, self.merges[0], np.arange(self.k)).tolist()
        merges = [(x, partners[x]) for x in np.argsort(-costs, kind="stable").tolist()]
        chosen, busy = list[Swap](), set[int]()
        for split in worthwhile[np.argsort(-gains[worthwhile], kind="stable")].tolist():
            while merges and not busy.isdisjoint(merges[-1]):  # The cheapest is last.
                merges.pop()
            free = (x for x in reversed(merges) if split not in x and busy.isdisjoint(x))
            merge = None if split in busy else next(free, None)
            if merge and gains[split] > costs[merge[0]]:
                chosen.append(Swap(split, *merge))
                busy.update(chosen[-1])
        return chosen

    def next_configuration(
        self, swaps: Iterable[Swap], random_normals: np.ndarray
    ) -> Configuration:
        """Return the means after some swaps, each divider having taken a step of 2-means."""
        gains, behind, gaps, squared_gaps = self.splits
        centres, undivided = self.means.copy(), gains == 0
        far = _FAR * self.losses / np.maximum(self.weights, _TINY)
        for split, freed, kept in swaps:
            if kept != freed:
                share = self.weights[freed] / (self.weights[freed] + self.weights[kept])
                centres[kept] += share * (self.means[freed] - self.means[kept])
            centres[split] = behind[split]
            centres[freed] = behind[split] + gaps[split]
            far[freed] = far[split]
            undivided[split] = undivided[freed] = undivided[kept] = True
        normal = gaps / np.sqrt(np.where(undivided, 1, squared_gaps))[:, None]
        through = behind + gaps / 2
        if undivided.any():
            normal[undivided], through[undivided] = random_normals[undivided], centres[undivided]
        return Configuration(centres, normal, through, far)


def _ward(first: np.ndarray, second: np.ndarray, squared_gap: np.ndarray) -> np.ndarray:
    """Return Ward's cost of merging two groups: w₁w₂/(w₁ + w₂) times their squared distance."""
    return first * (second / np.maximum(first + second, _TINY)) * squared_gap
