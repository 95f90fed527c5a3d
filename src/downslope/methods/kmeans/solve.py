"""Fits k-means by a local search on growing samples, and at last on all rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from downslope.graph.nodes import ONE
from downslope.graph.tracer import Traced
from downslope.methods.finish import finish
from downslope.methods.history import EPOCH, GRADIENT_NORM, LOSS, STEP
from downslope.methods.kmeans.assignment import ClusterData, Configuration
from downslope.methods.kmeans.model import NearestCentre, squared_distances
from downslope.methods.kmeans.points import DensePoint, point_of
from downslope.methods.kmeans.search import LocalSearch, Step
from downslope.methods.kmeans.seeding import draw_centres, spectral_centres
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
    if fit.latest and not shares.all():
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
            is_few = data.count <= self.first_size and data.objective.rows.is_local
            self.first_sample = data if is_few else data.on(data.objective.sample(self.first_size))
            centres = draw_centres(self.first_sample, self.rng, spread=start == "k-means++")
        self.normals = self.rng.normal(size=centres.shape)
        self.start = Configuration.undivided(centres, self.normals)
        self.latest: Step | None = None

    def search_samples(self) -> None:
        """Search on each sample in turn. None takes over half of the steps that are left."""
        monitor = self.monitor
        for number, sample in enumerate(self._samples()):
            if sample is not self.data:
                monitor.method_name = f"{NAME}, on growing samples"
            budget = monitor.steps_left // 2
            limit = monitor.steps + budget
            with LocalSearch(sample, self.normals) as search:
                search.start_at(self.latest or self.start)
                for step in search.descend(_SAMPLE_GAIN * sample.k / sample.count, budget):
                    if number >= _COPIED_SAMPLES and step.has_empty:
                        break  # Runs of sorted rows can miss whole clusters.
                    self._record(step, sample)
                if self.latest and (number == _TRIAL_SAMPLE or sample is self.data):
                    trials = self._trials(search, self.latest)
                    while monitor.steps < limit and (better := next(trials, None)):
                        self._record(better._replace(log=better.log[-1:]), sample)

    def _trials(self, search: LocalSearch, best: Step) -> Iterator[Step]:
        """Yield each improvement by a spectral start, among much noise, and then by swaps."""
        data = search.data
        is_noisy = best.loss > (1 - _NOISY_SHARE) * best.variance * data.point.width
        if is_noisy and search.has_likely_swap(best):
            centres = spectral_centres(data.on(data.objective.sample(data.count)), self.rng)
            if centres is not None:
                search.start_at(Configuration.undivided(centres, self.normals))
                if (tried := search.settle()).loss < best.loss:
                    yield (best := tried)
        yield from search.trials(best, self.rng)

    def search_all_rows(
        self, data: ClusterData, tolerance: float | None, min_shift: float | None
    ) -> Ending:
        def is_settled(step: Step) -> bool:
            is_short = min_shift is not None and step.squared_shift <= min_shift * step.variance
            return is_short or self._is_at_rest(step)

        gain = _FINAL_GAIN if data.count > _MAX_ROWS_TO_REST else 0.0
        if tolerance is not None:
            gain = tolerance**2 * data.k / data.count
        ending = Ending.RUNNING
        with LocalSearch(data, self.normals) as search:
            search.start_at(self.latest or self.start)
            for step in search.descend(gain if min_shift is None else 0.0, is_settled=is_settled):
                ending = self._record(step, data, is_final=True) or ending
                if not ending and not self.monitor.steps_left:
                    ending = Ending.BUDGET
                if ending and not step.has_empty:
                    break
        return ending or Ending.CLUSTERS_SETTLED

    def outcome(self, data: ClusterData) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the centres, their clusters' shares, and the loss on all rows."""
        step = self.latest
        if step and self._is_at_rest(step):  # Its pass has measured them.
            return step.statistics.centres, step.weights, step.loss + step.gain
        centres = data.rounded(step.means if step else self.start.centres).copy()
        shares, loss = data.assign(centres)
        if step and not step.has_empty and not shares.all():
            centres = step.statistics.centres  # The last step emptied a cluster: take it back.
            shares, loss = data.assign(centres)
        return centres, shares, loss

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

    def _record(self, step: Step, rows: ClusterData, is_final: bool = False) -> Ending:
        """Make a step the latest, and hand its log to the monitor."""
        monitor, objective, log = self.monitor, self.data.objective, step.log
        if self.latest is None:
            monitor.start(self.start.centres.ravel(), log.item(0, LOSS), log.item(0, GRADIENT_NORM))
        self.latest = step
        log[:, STEP] += monitor.steps + 1 - log.item(0, STEP)
        visits = (log[:, EPOCH] - log.item(-1, EPOCH)) * rows.count + objective.visits[0]
        log[:, EPOCH] = visits / objective.count
        return monitor.extend(log, is_final)

    def _is_at_rest(self, step: Step) -> bool:
        """Return whether only rounding moves the centres: their own, or that of the sums."""
        precision = float(np.finfo(self.data.objective.engine.dtype).eps)
        allowed = (_SUMS_ROUNDING * precision) ** 2 * step.loss
        if step.gain <= allowed:
            return True
        moves = self.data.rounded(step.means) - step.statistics.centres
        return bool(step.weights @ np.vecdot(moves, moves) <= allowed)
