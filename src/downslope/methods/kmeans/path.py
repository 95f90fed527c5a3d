"""The centres' path, as a fit's history."""

import numpy as np

from downslope.methods.journal import Entry, Journal
from downslope.methods.kmeans.swaps import Clusters
from downslope.methods.solution import Trail
from downslope.problem.objective import Objective


class Path:
    def __init__(self, start: np.ndarray, objective: Objective) -> None:
        self.objective, self.steps = objective, 0
        self.latest = Entry(0, 0.0, np.nan, start.ravel())
        self.journal = Journal(self.latest)

    def add(self, clusters: Clusters) -> None:
        self.steps += 1
        half_gradient = clusters.weights[:, None] * clusters.shifts
        loss, slope = (
            clusters.loss + clusters.gain,
            2 * np.vdot(half_gradient, half_gradient) ** 0.5,
        )
        passes = self.objective.visits[0] / self.objective.count
        self.latest = Entry(self.steps, passes, loss, clusters.means.ravel(), slope)
        if self.steps == 1:  # The first step measured the start.
            entries = self.journal.entries
            entries[0] = entries[0]._replace(loss=loss, gradient_norm=slope)
        self.journal.add(self.latest)

    def trail(self, end: np.ndarray | None = None) -> Trail:
        """`end` replaces the latest centres."""
        return self.journal.trail(
            self.latest if end is None else self.latest._replace(theta=end.ravel())
        )
