"""Fits k-means by a local search on growing samples, and at last on all rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from downslope.graph.nodes import ONE
from downslope.graph.tracer import Traced
from downslope.methods.finish import finish
from downslope.methods.kmeans.assignment import ClusterData, Configuration
from downslope.methods.kmeans.model import NearestCentre, squared_distances
from downslope.methods.kmeans.points import DensePoint, point_of
from downslope.methods.kmeans.search import LocalSearch, gains_under
from downslope.methods.kmeans.seeding import draw_centres, spectral_centres
from downslope.methods.kmeans.swaps import Clusters
from downslope.methods.monitor import Monitor
from downslope.methods.solution import Solution
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective

NAME = "Lloyd's steps with swaps"
DEFAULT_STEPS = 1000

_FIRST_ROWS_EACH = 32  # For each cluster: enough to tell one group from two.
_MIN_ROWS = 256  # Fewer take no less time.
_GROWTH = 4
_COPIED_SAMPLES = 3  # Small ones need single rows from all over; larger ones are read in place.
_TRIAL_SAMPLE = 2  # Counted from 0. On smaller samples, trials would fit the noise.
# The centres of n rows have an excess loss of about k/n. A step on a sample that gains this share
# of it is not worth taking.
_SAMPLE_GAIN = 0.005
# Of the loss. On uniform noise, the hardest case, this ends about as low as 300 plain steps do.
_FINAL_GAIN = 4e-6
# Where clusters explain less of the variance, as among words, a row is drawn to whichever centre it
# is part of, and Lloyd's steps stop near any start.
_NOISY_SHARE = 0.2
_SUMS_ROUNDING = 100  # In units of the last place.
_MAX_ROWS_TO_REST = 10_000  # So few are cheap to follow until no row changes its cluster.


@dataclass
class Assignment:
    """What the last pass found, for a caller who wants more than the centres."""

    labels: np.ndarray | None = None  # To be filled with each row's cluster.
    shares: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of the weight.


def is_k_means(objective: Objective) -> bool:
    """Return whether this is the k-means objective, whoever wrote its expression."""
    model, graph = objective.model, objective.graph
    if graph.loss.target != "none" or objective.penalty.given or model.parameters.is_bounded:
        return False
    if np.isnan(model.parameters.start).any():
        return False
    if isinstance(model.definition, NearestCentre):
        return True
    if [len(shape) for shape in model.shapes.values()] != [1] or len(graph.variables) != 1:
        return False
    point, (centres,) = point_of(objective.rows, list(model.shapes)), graph.variables
    if not isinstance(point, DensePoint) or centres.shape[1:] != (point.width,):
        return False
    return squared_distances(Traced(point.node, 0), Traced(centres)).min(1).node is graph.prediction


def solve(
    objective: Objective,
    monitor: Monitor,
    tolerance: float | None = None,
    *,
    start: str = "init",
    min_shift: float | None = None,
    into: Assignment | None = None,
) -> Solution:
    """Minimise a k-means objective. Only steps that refill an empty cluster pass the budget.

    Args:
        tolerance: Stop when a step moves the centres by less than so many standard errors, which
            gains about tolerance² · k / rows of the loss.
        start, min_shift: The `start` and `tolerance` of `Lloyd`.
    """
    data = ClusterData.of(objective)
    if objective.counted < data.k:
        which = " with any weight" if objective.counted < objective.count else ""
        raise ValueError(
            f"{data.k:,} clusters need as many rows, but there are {objective.counted:,}"
            f"{which} (n_samples={objective.counted})."
        )
    monitor.method_name = NAME
    if monitor.max_steps is None:
        monitor.max_steps = DEFAULT_STEPS
    into = into or Assignment()
    labelled = replace(data, labels=into.labels)
    fit, ending = _CentresFit(data, monitor, start), Ending.BUDGET
    if monitor.steps_left:
        if start != "init":
            fit.search_samples()
        ending = fit.search_all_rows(labelled, tolerance, min_shift)
    centres, shares, loss = fit.outcome(labelled)
    into.shares = shares
    whole = "rows" if objective.graph.weight is ONE else "weight"
    notes = [f"A cluster has from {shares.min():.1%} to {shares.max():.1%} of the {whole}."]
    if fit.clusters and not shares.all():
        notes.append(few_points_note(shares))
    return finish(
        monitor, ending, centres.ravel(), loss, no_errors="k-means gives none", notes=notes
    )


def few_points_note(shares: np.ndarray) -> str:
    return (
        f"The number of distinct rows, {np.count_nonzero(shares):,}, is smaller than the number "
        f"of clusters, {len(shares):,}. The spare centres have no rows."
    )


class _CentresFit:
    def __init__(self, data: ClusterData, monitor: Monitor, start: str) -> None:
        self.data, self.monitor = data, monitor
        self.rng = np.random.default_rng(monitor.run.seed)
        centres = data.objective.parameters.start.reshape(data.k, -1)
        if start != "init":
            self.first_size = max(_MIN_ROWS, _FIRST_ROWS_EACH * data.k)
            self.first_sample = data.on(data.objective.sample(self.first_size))
            centres = draw_centres(self.first_sample, self.rng, spread=start == "k-means++")
        self.normals = self.rng.normal(size=centres.shape)
        self.start = Configuration.undivided(centres, self.normals)
        self.clusters: Clusters | None = None  # Those of the latest step.

    def search_samples(self) -> None:
        """Search on each sample in turn. None takes over half of the steps that are left."""
        monitor = self.monitor
        for number, sample in enumerate(self._samples()):
            if sample is not self.data:
                monitor.method_name = f"{NAME}, on growing samples"
            search, limit = (
                LocalSearch(sample, self.normals),
                monitor.steps + monitor.steps_left // 2,
            )
            settled = gains_under(_SAMPLE_GAIN * sample.k / sample.count)
            steps = search.steps(self._configuration(), settled)
            if number >= _COPIED_SAMPLES:  # Runs of sorted rows can miss whole clusters.
                steps = takewhile(lambda clusters: not clusters.has_empty, steps)
            self._follow(steps, limit)
            if self.clusters and (number == _TRIAL_SAMPLE or sample is self.data):
                self._follow(self._spectral_trial(search, self.clusters), limit)
                self._follow(search.trials(self.clusters, self.rng), limit)

    def _spectral_trial(self, search: LocalSearch, best: Clusters) -> Iterator[Clusters]:
        """Among much noise, yield the clusters of a spectral start, if they are better."""
        data = search.data
        if data.k > 1 and best.loss > (1 - _NOISY_SHARE) * best.variance * data.point.width:
            centres = spectral_centres(data.on(data.objective.sample(data.count)), self.rng)
            if centres is not None:
                tried = search.trial(Configuration.undivided(centres, self.normals))
                if tried.loss < best.loss:
                    yield tried

    def search_all_rows(
        self, data: ClusterData, tolerance: float | None, min_shift: float | None
    ) -> Ending:
        def settled(clusters: Clusters) -> bool:
            if self._is_at_rest(clusters):
                return True
            if min_shift is not None:
                shifts = clusters.shifts
                return bool(np.vdot(shifts, shifts) <= min_shift * clusters.variance)
            if tolerance is not None:
                return clusters.gain <= tolerance**2 * data.k / data.count * clusters.loss
            return data.count > _MAX_ROWS_TO_REST and clusters.gain <= _FINAL_GAIN * clusters.loss

        ending = Ending.RUNNING
        for clusters in LocalSearch(data, self.normals).steps(self._configuration(), settled):
            ending = self._take(clusters, is_final=True) or ending
            if not ending and not self.monitor.steps_left:
                ending = Ending.BUDGET
            if ending and not clusters.has_empty:
                break
        return ending or Ending.CLUSTERS_SETTLED

    def outcome(self, data: ClusterData) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the centres, their clusters' shares, and the loss on all rows."""
        clusters = self.clusters
        if clusters and self._is_at_rest(clusters):  # Its pass has measured them.
            return clusters.statistics.centres, clusters.weights, clusters.loss + clusters.gain
        centres = data.rounded(clusters.means if clusters else self.start.centres)
        shares, loss = data.assign(centres)
        if clusters and not clusters.has_empty and not shares.all():
            centres = clusters.statistics.centres  # The last step emptied a cluster: take it back.
            shares, loss = data.assign(centres)
        return centres, shares, loss

    def _configuration(self) -> Configuration:
        return self.clusters.next_configuration((), self.normals) if self.clusters else self.start

    def _samples(self) -> Iterator[ClusterData]:
        """Yield samples of up to half the rows; then all rows, if none was used for trials."""
        objective, size, number = self.data.objective, self.first_size, 0
        while 2 * size <= objective.count:
            if number >= _COPIED_SAMPLES:
                yield self.data.on(objective.part(size, self.rng))
            else:
                yield self.data.on(objective.sample(size)) if number else self.first_sample
            size, number = size * _GROWTH, number + 1
        if number <= _TRIAL_SAMPLE:
            yield self.data

    def _follow(self, steps: Iterator[Clusters], limit: int) -> None:
        while self.monitor.steps < limit and (clusters := next(steps, None)):
            self._take(clusters, is_final=False)

    def _take(self, clusters: Clusters, is_final: bool) -> Ending:
        """Record a step, with the loss and the gradient that its pass found before it moved."""
        half_gradient, loss = (
            clusters.weights[:, None] * clusters.shifts,
            clusters.loss + clusters.gain,
        )
        gradient_norm = 2 * float(np.vdot(half_gradient, half_gradient)) ** 0.5
        if self.clusters is None:
            self.monitor.start(self.start.centres.ravel(), loss, gradient_norm)
        self.clusters = clusters
        return self.monitor.step(clusters.means.ravel(), loss, gradient_norm, is_final)

    def _is_at_rest(self, clusters: Clusters) -> bool:
        """Return whether only rounding moves the centres: their own, or that of the sums."""
        precision = float(np.finfo(self.data.objective.engine.dtype).eps)
        moves = self.data.rounded(clusters.means) - clusters.statistics.centres
        gain = clusters.weights @ np.vecdot(moves, moves)
        return bool(gain <= (_SUMS_ROUNDING * precision) ** 2 * clusters.loss)
