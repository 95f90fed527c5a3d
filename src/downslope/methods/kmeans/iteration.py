"""Lloyd's iteration, with Nesterov's momentum and the swaps that are sure to help. A routine."""

import numpy as np

from downslope.methods.history import EPOCH, GRADIENT_NORM, LOSS, STEP, STEP_NORM, THETA
from downslope.methods.kmeans.clusters import Clusters

# What came of a pass. `CALM` is a step that leaves nothing to do but to move the centres further.
OVERSHOT, STEPPED, CALM, SETTLED, OVERFLOWED = range(5)

_MAX_STALLS = 3  # Steps in a row that gain nothing, as happens when only rounding is left.
_STEPS_TO_OUTLIERS = 3  # A divider needs them to find a small, distant group.
_MAX_LOG_VALUES, _MAX_LOG_ROWS = 1 << 14, 32


class Iteration:
    """Turns the measured `clusters` of each pass into the configuration for the next.

    Attributes:
        gain: In its one entry, the share of the loss under which a step's gain counts as settled.
        log: Steps as `history` lays them out, flattened. Steps and passes count from `begin`. Each
            has the means that it moved to, and the loss and the gradient from before it moved.
        logged: In its one entry, the number of steps in the log.
        measured_centres: Those of the last step's pass.
    """

    def __init__(self, k: int, width: int) -> None:
        self.clusters, self.gain, self.logged = Clusters(k, width), np.zeros(1), np.zeros(1, int)
        self.last_means, self.measured_centres = np.zeros((2, k, width))
        self.row_length = THETA + k * width
        self.capacity = min(_MAX_LOG_VALUES // self.row_length + 1, _MAX_LOG_ROWS)
        self.log = np.zeros(self.capacity * self.row_length)
        self.counts = np.zeros(4, int)  # Passes, steps, steps since a swap, and stalls in a row.
        self.last_loss = np.zeros(1)

    def begin(self, gain: float) -> None:
        """Start at the clusters' configuration."""
        self.counts[:], self.gain[0], self.last_loss[0] = 0, gain, np.inf
        self.last_means[:] = self.clusters.centres

    def advance(self) -> int:
        """Take the step that the latest pass calls for, and return what came of it."""
        clusters, counts = self.clusters, self.counts
        gain = clusters.totals[1]
        if not np.isfinite(clusters.totals[0]):
            return OVERFLOWED
        loss, run = max(clusters.totals[0] - gain, 0.0), counts[2]
        counts[0] += 1
        counts[3] = counts[3] + 1 if loss >= self.last_loss[0] else 0
        if counts[3] and run > 1:  # Go back, and drop the momentum.
            for i in range(clusters.k):
                clusters.centres[i] = self.last_means[i]
            counts[2] = 0
            return OVERSHOT
        counts[1] += 1
        self._record()
        swaps = clusters.configure(clusters.k, False)
        momentum = 0.0 if swaps else run / (run + 3)
        for i in range(clusters.k):
            clusters.centres[i] += momentum * (clusters.means[i] - self.last_means[i])
            self.last_means[i] = clusters.means[i]
        self.last_loss[0], counts[2] = loss, 0 if swaps else run + 1
        if counts[3] >= _MAX_STALLS:
            return SETTLED
        is_looking = counts[0] < _STEPS_TO_OUTLIERS and clusters.has_outliers()
        if swaps or is_looking or clusters.has_empty():
            return STEPPED
        return SETTLED if gain <= self.gain[0] * loss else CALM

    def _record(self) -> None:
        clusters, log, first, squares = (
            self.clusters,
            self.log,
            self.logged[0] * self.row_length,
            0.0,
        )
        for i in range(clusters.k):
            mean = clusters.means[i]
            squares += np.square(mean - self.last_means[i]).sum()
            self.measured_centres[i] = clusters.centres[i]
            for j in range(len(mean)):
                log[first + THETA + i * len(mean) + j] = mean[j]
        log[first + STEP], log[first + EPOCH] = self.counts[1], self.counts[0]
        log[first + LOSS], log[first + STEP_NORM] = clusters.totals[0], np.sqrt(squares)
        log[first + GRADIENT_NORM] = 2 * np.sqrt(clusters.totals[3])
        self.logged[0] += 1
