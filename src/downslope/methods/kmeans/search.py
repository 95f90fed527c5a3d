"""The search for centres on one set of rows: Lloyd's steps with momentum, and swaps."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from downslope.methods.kmeans.assignment import ClusterData, Configuration
from downslope.methods.kmeans.swaps import Clusters

Settled = Callable[[Clusters], bool]

_MAX_STALLS = 3  # Steps in a row that gain nothing: rounding has the last word.
_STEPS_TO_OUTLIERS = 3  # A divider needs them to find a small, distant group.
_TRIAL_STEPS = 8
_TRIAL_GAIN = 1e-3  # Of the loss. A trial settles at this, and must gain more to be a success.
_MAX_FAILURES = 5  # With three, none of 500 seeds missed on the hardest public set.
_CLUSTERS_FOR_A_TRIAL_SWAP = 8  # The first trials make one swap for so many.


def gains_under(share: float) -> Settled:
    """Return a test of whether a step gains no more than this share of the loss."""
    return lambda clusters: clusters.gain <= share * clusters.loss


@dataclass
class LocalSearch:
    data: ClusterData
    normals: np.ndarray  # Random directions, along which new clusters are first divided.

    def steps(self, configuration: Configuration, settled: Settled) -> Iterator[Clusters]:
        """Yield each step's clusters until they settle, ending with those of the last pass."""
        last, run, stalls, taken = None, 0, 0, 0
        while True:
            clusters = Clusters(self.data.statistics(configuration))
            taken += 1
            stalls = stalls + 1 if last and clusters.loss >= last.loss else 0
            if last and stalls and run > 1:  # Momentum overshot.
                configuration, run = last.next_configuration((), self.normals), 0
                continue
            yield clusters
            if stalls >= _MAX_STALLS:
                return
            swaps = clusters.sure_swaps()
            is_looking = taken < _STEPS_TO_OUTLIERS and clusters.has_outliers
            if not (swaps or clusters.has_empty or is_looking) and settled(clusters):
                return
            configuration = clusters.next_configuration(swaps, self.normals)
            if last and run and not swaps:  # Nesterov's momentum, which grows along a run.
                configuration.centres[...] += run / (run + 3) * (clusters.means - last.means)
            last, run = clusters, 0 if swaps else run + 1

    def settle(self, configuration: Configuration, gain: float, max_steps: int) -> Clusters:
        """Step until the relative gain is under `gain`, and return the last clusters."""
        return deque(
            islice(self.steps(configuration, gains_under(gain)), max_steps), maxlen=1
        ).pop()

    def trial(self, configuration: Configuration) -> Clusters:
        """Take the few steps that show whether a configuration is promising."""
        return self.settle(configuration, _TRIAL_GAIN, _TRIAL_STEPS)

    def trials(self, best: Clusters, rng: np.random.Generator) -> Iterator[Clusters]:
        """Try swaps that are not sure to help, and yield the clusters of those that do.

        This is random swap (Fränti, 2018), with the swaps guided by estimates of their gains.
        """
        at_once, failures = max(best.k // _CLUSTERS_FOR_A_TRIAL_SWAP, 1), 0
        while failures < _MAX_FAILURES and (swaps := best.likely_swaps(rng)[:at_once]):
            tried = self.trial(best.next_configuration(swaps, self.normals))
            if tried.loss >= (1 - _TRIAL_GAIN) * best.loss:
                if len(swaps) == 1:
                    failures += 1
                at_once = max(len(swaps) // 2, 1)
            if tried.loss < best.loss:
                best = tried
                yield best
