"""The centres' path, thinned to a bounded number of bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from downslope.methods.clusters.swaps import Clusters
from downslope.methods.solution import Trail
from downslope.problem.objective import Objective

_MOST_BYTES = 1 << 22


class _Entry(NamedTuple):
    step: int
    epoch: float
    loss: float
    gradient_norm: float
    step_norm: float
    centres: np.ndarray


class Path:
    def __init__(self, start: np.ndarray, objective: Objective) -> None:
        self.objective, self.steps, self.every = objective, 0, 1
        self.latest = _Entry(0, 0.0, np.nan, np.nan, 0.0, start)
        self.entries = [self.latest]

    def add(self, clusters: Clusters) -> None:
        self.steps += 1
        half_gradient = clusters.weights[:, None] * clusters.shifts
        stride = clusters.means - self.latest.centres
        self.latest = entry = _Entry(
            self.steps,
            self.objective.visits[0] / self.objective.count,
            clusters.loss + clusters.gain,
            2 * np.vdot(half_gradient, half_gradient) ** 0.5,
            np.vdot(stride, stride) ** 0.5,
            clusters.means,
        )
        if self.steps == 1:  # The first step measured the start.
            self.entries[0] = self.entries[0]._replace(
                loss=entry.loss, gradient_norm=entry.gradient_norm
            )
        if self.steps % self.every == 0:
            self.entries.append(entry)
            if len(self.entries) * entry.centres.nbytes > _MOST_BYTES:
                self.entries, self.every = self.entries[::2], 2 * self.every

    def trail(self, end: np.ndarray | None = None) -> Trail:
        """`end` replaces the latest centres."""
        latest = self.latest if end is None else self.latest._replace(centres=end)
        entries = [*(each for each in self.entries if each.step < self.steps), latest]
        step, epoch, loss, slope, stride, centres = map(np.array, zip(*entries, strict=True))
        return Trail(step, epoch, loss, slope, stride, centres.reshape(len(step), -1))
