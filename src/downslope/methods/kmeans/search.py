"""The search for centres on one set of rows: Lloyd's steps with momentum, and swaps."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from downslope.methods.kmeans.survey import Cloud, Position
from downslope.methods.kmeans.swaps import Clusters

Settled = Callable[[Clusters], bool]

_MOST_STALLS = 3  # Steps in a row that gain nothing: rounding has the last word.
_STEPS_TO_OUTLIERS = 3  # A divider needs them to find a small, distant group.
_TRIAL_STEPS = 8
_TRIAL_GAIN = 1e-3  # Of the loss. A trial settles at this, and must gain more to be a success.
_MOST_FAILURES = 5  # With three, none of 500 seeds missed on the hardest public set.
_CLUSTERS_FOR_A_TRIAL_SWAP = 8  # The first trials make one swap for so many.


def gains_under(share: float) -> Settled:
    """Settled when a step gains no more than this share of the loss."""
    return lambda clusters: clusters.gain <= share * clusters.loss


@dataclass
class Search:
    cloud: Cloud
    normals: np.ndarray  # Random directions, along which new clusters are first divided.

    def steps(self, position: Position, settled: Settled) -> Iterator[Clusters]:
        """Each step's clusters, until they have settled. The last are those of the last pass."""
        last, run, stalls, taken = None, 0, 0, 0
        while True:
            clusters = Clusters(self.cloud.survey(position))
            taken += 1
            stalls = stalls + 1 if last and clusters.loss >= last.loss else 0
            if last and stalls and run > 1:  # Momentum overshot.
                position, run = last.next_position((), self.normals), 0
                continue
            yield clusters
            if stalls >= _MOST_STALLS:
                return
            swaps = clusters.sure_swaps()
            is_looking = taken < _STEPS_TO_OUTLIERS and clusters.has_outliers
            if not (swaps or clusters.has_empty or is_looking) and settled(clusters):
                return
            position = clusters.next_position(swaps, self.normals)
            if last and run and not swaps:  # Nesterov's momentum, which grows along a run.
                position.centres[...] += run / (run + 3) * (clusters.means - last.means)
            last, run = clusters, 0 if swaps else run + 1

    def settle(self, position: Position, gain: float, most_steps: int) -> Clusters:
        """The last of the `steps`."""
        return deque(islice(self.steps(position, gains_under(gain)), most_steps), maxlen=1).pop()

    def trials(self, best: Clusters, rng: np.random.Generator) -> Iterator[Clusters]:
        """Try swaps that are not sure to help, and yield the clusters of those that do."""
        at_once, failures = max(best.k // _CLUSTERS_FOR_A_TRIAL_SWAP, 1), 0
        while failures < _MOST_FAILURES and (swaps := best.likely_swaps(rng)[:at_once]):
            position = best.next_position(swaps, self.normals)
            tried = self.settle(position, _TRIAL_GAIN, _TRIAL_STEPS)
            if tried.loss >= (1 - _TRIAL_GAIN) * best.loss:
                failures += len(swaps) == 1
                at_once = max(len(swaps) // 2, 1)
            if tried.loss < best.loss:
                best = tried
                yield best
