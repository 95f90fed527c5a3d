"""What a survey says about the clusters, and swaps: split one cluster, and merge two others."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from downslope.methods.clusters.survey import PARTS, Dividers, Survey

_FAR = 9.0  # In mean squared distances: three standard deviations.
_TINY = np.finfo(float).tiny
_MOST_PAIRS = 1 << 18  # Of centres compared at once, so that their distances stay in cache.
# The three ways to cut a cluster's parts in two: the parts behind each cut, then those ahead.
_SIDES = np.concatenate([np.tri(PARTS - 1, PARTS), 1 - np.tri(PARTS - 1, PARTS)])


class Swap(NamedTuple):
    split: int
    freed: int  # Its rows join `kept`, and its centre takes half of `split`.
    kept: int


class Clusters:
    """The clusters of a survey, once each centre has moved to the mean of its rows."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self.k = survey, len(survey.centres)
        self.weights, self.losses = survey.weights.sum(1), survey.losses.sum(1)
        self.shifts = survey.offsets.sum(1) / np.maximum(self.weights, _TINY)[:, None]
        self.means = survey.centres + self.shifts
        self.loss = float(self.losses.sum())  # Before the move.
        self.gain = float(self.weights @ np.vecdot(self.shifts, self.shifts))

        weights = survey.weights @ _SIDES.T
        means = _SIDES @ survey.offsets / np.maximum(weights, _TINY)[:, :, None]
        (light, heavy), gaps = (weights[:, :3], weights[:, 3:]), means[:, 3:] - means[:, :3]
        gains = _ward(light, heavy, np.vecdot(gaps, gaps))
        each, cut = np.arange(self.k), gains.argmax(1)
        self.split_gains, self.gaps = gains[each, cut], gaps[each, cut]
        self.behind = survey.centres + means[each, cut]

    def dividers(self, random_normals: np.ndarray) -> Dividers:
        """A step of 2-means inside each cluster. One that was not divided tries a new plane."""
        divided = (self.split_gains > 0)[:, None]
        normal = np.where(divided, self.gaps, random_normals)
        normal /= np.sqrt(np.vecdot(normal, normal))[:, None]
        through = np.where(divided, self.behind + self.gaps / 2, self.means)
        return Dividers(normal, through, _FAR * self.losses / np.maximum(self.weights, _TINY))

    @cached_property
    def merges(self) -> tuple[np.ndarray, np.ndarray]:
        """For each cluster, the one that it costs least to join, and that cost."""
        means, weights = self.means - self.means[0], self.weights
        lengths, partners = np.vecdot(means, means), np.empty(self.k, np.intp)
        at_once = max(_MOST_PAIRS // self.k, 1)
        for first in range(0, self.k, at_once):
            some = slice(first, first + at_once)
            distances = lengths[some, None] + lengths - 2 * means[some] @ means.T
            costs = _ward(weights[some, None], weights, distances)
            np.fill_diagonal(costs[:, some], np.inf)
            partners[some] = costs.argmin(1)
        gaps = self.means - self.means[partners]  # The expansion above loses digits.
        return partners, _ward(weights, weights[partners], np.vecdot(gaps, gaps))

    def swaps(self, bar: float = 1.0) -> list[Swap]:
        """Swaps of different clusters, best first, that gain more than `bar` times their cost."""
        partners, costs = self.merges
        gains, chosen, busy = self.split_gains, [], set()
        cheapest = np.argsort(costs, kind="stable").tolist()
        worthwhile = np.flatnonzero(gains > bar * costs[cheapest[0]])
        for split in worthwhile[np.argsort(-gains[worthwhile], kind="stable")].tolist():
            for freed in cheapest if split not in busy else ():
                if gains[split] <= bar * costs[freed]:
                    break
                # An empty cluster has no rows to hand over, so it needs no partner.
                kept = int(partners[freed]) if self.weights[freed] else freed
                if split not in (freed, kept) and busy.isdisjoint((freed, kept)):
                    chosen.append(Swap(split, freed, kept))
                    busy.update(chosen[-1])
                    break
        return chosen

    def after(
        self, swaps: Iterable[Swap], random_normals: np.ndarray
    ) -> tuple[np.ndarray, Dividers]:
        """The centres after some swaps, with new dividers for the clusters that they made."""
        centres, dividers = self.means.copy(), self.dividers(random_normals)
        for split, freed, kept in swaps:
            if kept != freed:
                share = self.weights[freed] / (self.weights[freed] + self.weights[kept])
                centres[kept] += share * (self.means[freed] - self.means[kept])
            centres[split] = self.behind[split]
            centres[freed] = self.behind[split] + self.gaps[split]
            dividers.far[freed] = dividers.far[split]
            made = [split, freed, kept]
            dividers.normal[made], dividers.through[made] = random_normals[made], centres[made]
        return centres, dividers


def _ward(first: np.ndarray, second: np.ndarray, squared_gap: np.ndarray) -> np.ndarray:
    """What two groups of these weights add to the loss by sharing one centre."""
    return first * (second / np.maximum(first + second, _TINY)) * squared_gap
