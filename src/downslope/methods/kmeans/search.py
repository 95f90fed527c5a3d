"""The search for centres on one set of rows: descents, and trials of swaps between them."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from downslope.methods.history import LOSS, THETA
from downslope.methods.kmeans.assignment import (
    PARTS,
    AssignmentStatistics,
    ClusterData,
    Configuration,
)
from downslope.methods.kmeans.iteration import CALM, OVERFLOWED, SETTLED
from downslope.methods.kmeans.steppers import stepper_for

_TRIAL_STEPS = 8
_TRIAL_GAIN = 1e-3  # Of the loss. A trial settles at this, and must gain more to be a success.
_MAX_FAILURES = 5  # With three, none of 500 seeds missed on the hardest public set.
_CLUSTERS_FOR_A_TRIAL_SWAP = 8  # The first trials make one swap for so many.
# A merge's cost is an upper bound, since the neighbours can share out the rows. Swaps that gain
# over this share of it are worth a trial.
_LIKELY = 0.25
_JITTER = 0.3  # The spread of the logarithms of gains and costs, so that trials differ.


class Step(NamedTuple):
    """The clusters of an assignment, once each centre has moved to the mean of its rows."""

    statistics: AssignmentStatistics
    weights: np.ndarray
    gain: float  # By that move.
    squared_shift: float  # Of that move.
    log: np.ndarray  # As in `Iteration`: this step, and any since the last one that was yielded.

    @property
    def means(self) -> np.ndarray:
        return self.log[-1, THETA:].reshape(len(self.weights), -1)

    @property
    def loss(self) -> float:
        return max(self.log.item(-1, LOSS) - self.gain, 0.0)

    @property
    def has_empty(self) -> bool:
        return not self.weights.all()

    @property
    def variance(self) -> float:
        """The mean of the columns' variances."""
        gaps = self.means - self.weights @ self.means / self.weights.sum()
        return (self.loss + float(self.weights @ np.vecdot(gaps, gaps))) / gaps.shape[1]


class LocalSearch:
    """A context manager. New clusters are first divided along the random `normals`."""

    def __init__(self, data: ClusterData, normals: np.ndarray) -> None:
        self.data, self.stepper = data, stepper_for(data)
        self.iteration, self.clusters = self.stepper.iteration, self.stepper.clusters
        self.clusters.random_normals[:] = normals
        self.measured: Step | None = None  # The one that `clusters` holds.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stepper.release()

    def start_at(self, start: Configuration | Step) -> Configuration:
        """Set the configuration: to a given one, or to a step's means. Return it in place."""
        if isinstance(start, Step):
            self._recall(start)
            self.stepper.configure(0, False)
        else:
            for own, given in zip(self.clusters.configuration, start, strict=True):
                own[:] = given
        return self.clusters.configuration

    def descend(
        self,
        gain: float,
        max_steps: int = sys.maxsize,
        is_settled: Callable[[Step], bool] | None = None,
    ) -> Iterator[Step]:
        """Step until the relative gain is under `gain`. Yield the last step, and some before it.

        With a further test `is_settled`, every step is yielded.
        """
        self.iteration.begin(gain)
        while max_steps > 0:
            self.iteration.logged[0] = 0
            status = self.stepper.run(1 if is_settled else max_steps)
            if status == OVERFLOWED:
                raise ValueError("The squared distances between rows overflow. Use larger units.")
            step = self.measured = self._latest()
            yield step
            if status == SETTLED or (status == CALM and is_settled and is_settled(step)):
                return
            max_steps -= len(step.log)

    def settle(self, gain: float = _TRIAL_GAIN, max_steps: int = _TRIAL_STEPS) -> Step:
        """Return a descent's last step. By default it takes the few that show a start's promise."""
        return deque(self.descend(gain, max_steps), maxlen=1).pop()

    def has_likely_swap(self, step: Step) -> bool:
        """Return whether some split gains nearly as much as some merge costs."""
        self._recall(step)
        return bool(self.clusters.gains.max() > _LIKELY * self.clusters.costs.min())

    def trials(self, best: Step, rng: np.random.Generator) -> Iterator[Step]:
        """Try swaps that are not sure to help, and yield the steps to which the helpful ones lead.

        This is random swap (Fränti, 2018), with the swaps guided by estimates of their gains.
        """
        clusters, failures, failed = self.clusters, 0, set[bytes]()
        at_once = max(clusters.k // _CLUSTERS_FOR_A_TRIAL_SWAP, 1)
        while failures < _MAX_FAILURES:
            self._recall(best)
            clusters.gain_factors[:], jitter = rng.lognormal(0, _JITTER, (2, clusters.k))
            np.multiply(_LIKELY, jitter, out=clusters.cost_factors)
            if not (count := self.stepper.configure(at_once, True)):
                return
            swaps = self._name_of_swaps(count)
            tried = best if swaps in failed else self.settle()
            failed.add(swaps)
            if tried.loss >= (1 - _TRIAL_GAIN) * best.loss:
                if count == 1:
                    failures += 1
                at_once = max(count // 2, 1)
            if tried.loss < best.loss:
                best, failed = tried, set()
                yield best

    def _name_of_swaps(self, count: int) -> bytes:
        """Return a key for the latest swaps, the same whichever of two partners was freed."""
        swaps = self.clusters.swaps[: 2 * count].copy()
        freed, partners = swaps[1::2], self.clusters.partners
        is_mutual = partners[partners[freed]] == freed
        np.minimum(freed, partners[freed], out=freed, where=is_mutual)
        return swaps.tobytes()

    def _recall(self, step: Step) -> None:
        if self.measured is not step:
            self.stepper.load(step.statistics)
            self.measured = step

    def _latest(self) -> Step:
        iteration, clusters, k = self.iteration, self.clusters, self.clusters.k
        statistics = AssignmentStatistics(
            iteration.measured_centres.copy(),
            clusters.part_weights.reshape(k, PARTS).copy(),
            clusters.part_offsets.reshape(k, PARTS, -1).copy(),
            clusters.part_losses.reshape(k, PARTS).copy(),
        )
        log = iteration.log.reshape(iteration.capacity, -1)[: iteration.logged[0]].copy()
        _, gain, squared_shift, _ = clusters.totals.tolist()
        return Step(statistics, clusters.weights.copy(), gain, squared_shift, log)
