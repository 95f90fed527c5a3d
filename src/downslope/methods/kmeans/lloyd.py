"""The method for k-means: a search on growing samples, and at last on all rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from downslope.graph.nodes import ONE
from downslope.graph.tracer import Traced
from downslope.methods.kmeans.model import NearestCentre, squared_distances
from downslope.methods.kmeans.path import Path
from downslope.methods.kmeans.points import DensePoint, point_of
from downslope.methods.kmeans.search import Search, gains_under
from downslope.methods.kmeans.seeds import draw_centres
from downslope.methods.kmeans.survey import Cloud, Position
from downslope.methods.kmeans.swaps import Clusters
from downslope.methods.solution import Progress, Run, Solution, Status
from downslope.problem.names import unknown
from downslope.problem.objective import Objective

STARTS = ("init", "k-means++", "random")

_FIRST_ROWS_EACH = 32  # For each cluster: enough to tell one group from two.
_FEWEST_ROWS = 256  # Fewer take no less time.
_GROWTH = 4
_COPIED_SAMPLES = 3  # Small ones need single rows from all over; larger ones are read in place.
_TRIAL_SAMPLE = 2  # Counted from 0. On smaller samples, trials would fit the noise.
# The centres of n rows have an excess loss of about k/n. A step that gains this share of it is
# not worth taking.
_SAMPLE_GAIN = 0.005
# On uniform noise, the hardest case, this ends about as low as 300 plain steps do.
_has_settled = gains_under(4e-6)
_SUMS_ROUNDING = 100  # In units of the last place.
_MOST_ROWS_SETTLED = 10_000  # So few are cheap to follow until they are at rest.


@dataclass
class Assignment:
    """What the last pass found, for a caller who wants more than the centres."""

    labels: np.ndarray | None = None  # To be filled with each row's cluster.
    shares: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of the weight.


@dataclass(frozen=True)
class Lloyd:
    """Minimises `((X[:, None] - centres)**2).sum(2).min(1)`, leaving no cluster empty.

    Args:
        start: "init" starts at the problem's values, and keeps to all rows. "k-means++" and
            "random" draw rows, and do most of the work on samples.
        steps: A limit on the steps.
        tolerance: Stop when the squares of a step sum to less than this share of a column's mean
            variance. By default it stops when a step gains under 4e-6 of the loss or, on up to
            10,000 rows, when no row changes its cluster.
    """

    start: str = "init"
    steps: int = 1000
    tolerance: float | None = None
    into: Assignment | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.start not in STARTS:
            raise unknown(self.start, "start", "a kind of start", STARTS)
        for name in ("steps", "tolerance"):
            if getattr(self, name) is not None and not getattr(self, name) >= 0:
                raise ValueError(f"{name} must not be negative, but is {getattr(self, name)}.")

    def minimise(self, objective: Objective, run: Run) -> Solution:
        if not is_k_means(objective):
            raise ValueError(
                "Lloyd fits only ((X[:, None] - centres)**2).sum(2).min(1), with loss='model' and "
                "no penalty or bounds. For a variant use ds.Adam or its like."
            )
        cloud = Cloud.of(objective)
        if objective.counted < cloud.k:
            weighted = " with any weight" * (objective.counted < objective.count)
            raise ValueError(
                f"{cloud.k:,} clusters need as many rows, but there are {objective.counted:,}"
                f"{weighted} (n_samples={objective.counted})."
            )
        return _Fitting(self, cloud, run).solve()


def is_k_means(objective: Objective) -> bool:
    """Whether `Lloyd` can minimise it. Equal expressions are one node, whoever wrote them."""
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


class _Fitting:
    def __init__(self, method: Lloyd, cloud: Cloud, run: Run) -> None:
        self.method, self.cloud, self.run = method, cloud, run
        self.into = method.into or Assignment()
        self.labelled = (
            cloud if self.into.labels is None else replace(cloud, labels=self.into.labels)
        )
        self.rng = np.random.default_rng(run.seed)
        centres = cloud.objective.parameters.start.reshape(cloud.k, -1)
        if method.start != "init":
            self.first_size = max(_FEWEST_ROWS, _FIRST_ROWS_EACH * cloud.k)
            self.first = cloud.on(cloud.objective.sample(self.first_size))
            centres = draw_centres(self.first, self.rng, spread=method.start == "k-means++")
        self.normals = self.rng.normal(size=centres.shape)
        self.start = Position.undivided(centres, self.normals)
        self.clusters: Clusters | None = None
        self.has_sampled = False
        self.path = Path(centres, cloud.objective)
        self.status: Status = "converged" if method.steps else "budget"

    @property
    def position(self) -> Position:
        return self.clusters.next_position((), self.normals) if self.clusters else self.start

    def solve(self) -> Solution:
        if self.method.steps:
            if self.method.start != "init":
                self._approach()
            self._finish()
        return self._solution(self.status, self.labelled)

    def _approach(self) -> None:
        """Search on each sample in turn. None takes over half of the steps that are left."""
        for number, sample in enumerate(self._samples()):
            search, limit = Search(sample, self.normals), (self.path.steps + self.method.steps) // 2
            self.has_sampled |= sample is not self.cloud
            settled = gains_under(_SAMPLE_GAIN * sample.k / sample.count)
            steps = search.steps(self.position, settled)
            if number >= _COPIED_SAMPLES:  # Runs of sorted rows can miss whole clusters.
                steps = takewhile(lambda clusters: not clusters.has_empty, steps)
            self._follow(steps, limit)
            if self.clusters and (number == _TRIAL_SAMPLE or sample is self.cloud):
                self._follow(search.trials(self.clusters, self.rng), limit)

    def _samples(self) -> Iterator[Cloud]:
        """Up to half of the rows. If that leaves no sample for the trials, they get all rows."""
        objective, size, number = self.cloud.objective, self.first_size, 0
        while 2 * size <= objective.count:
            if number >= _COPIED_SAMPLES:
                yield self.cloud.on(objective.part(size, self.rng))
            else:
                yield self.cloud.on(objective.sample(size)) if number else self.first
            size, number = size * _GROWTH, number + 1
        if number <= _TRIAL_SAMPLE:
            yield self.cloud

    def _follow(self, steps: Iterator[Clusters], limit: int) -> None:
        while self.path.steps < limit and (clusters := next(steps, None)):
            self._take(clusters)

    def _finish(self) -> None:
        for clusters in Search(self.labelled, self.normals).steps(self.position, self._settled):
            self._take(clusters)
            if self.run.on_epoch and self.run.on_epoch(self._progress()):
                self.status = "stopped"
            elif self.path.steps >= self.method.steps:
                self.status = "budget"
            if self.status != "converged" and not clusters.has_empty:
                return

    def _settled(self, clusters: Clusters) -> bool:
        tolerance, shifts = self.method.tolerance, clusters.shifts
        if self._is_at_rest(clusters):
            return True
        if tolerance is not None:
            return bool(np.vdot(shifts, shifts) <= tolerance * clusters.variance)
        return self.cloud.count > _MOST_ROWS_SETTLED and _has_settled(clusters)

    def _is_at_rest(self, clusters: Clusters) -> bool:
        """Whether only rounding moves the centres: their own, or that of the sums."""
        precision = float(np.finfo(self.cloud.objective.engine.dtype).eps)
        moves = self.cloud.rounded(clusters.means) - clusters.survey.centres
        gain = clusters.weights @ np.vecdot(moves, moves)
        return bool(gain <= (_SUMS_ROUNDING * precision) ** 2 * clusters.loss)

    def _take(self, clusters: Clusters) -> None:
        self.clusters = clusters
        self.path.add(clusters)
        if self.run.on_progress:
            self.run.on_progress(self._progress())

    def _progress(self) -> Progress:
        loss = self.clusters.loss if self.clusters else np.nan
        return Progress(None, loss, lambda: self._solution("running", self.cloud), self.path.trail)

    def _outcome(self, cloud: Cloud, is_final: bool) -> tuple[np.ndarray, np.ndarray, float]:
        """The centres, their clusters' shares, and the loss on all rows."""
        clusters = self.clusters
        if clusters and is_final and self._is_at_rest(clusters):  # Its pass has measured them.
            return clusters.survey.centres, clusters.weights, clusters.loss + clusters.gain
        centres = cloud.rounded(clusters.means if clusters else self.start.centres)
        shares, loss = cloud.assign(centres)
        if clusters and not clusters.has_empty and not shares.all():
            centres = clusters.survey.centres  # The last step emptied a cluster: take it back.
            shares, loss = cloud.assign(centres)
        return centres, shares, loss

    def _solution(self, status: Status, cloud: Cloud) -> Solution:
        centres, shares, loss = self._outcome(cloud, status != "running")
        self.into.shares = shares
        verdicts = {
            "converged": "no further step or swap of centres is worth making",
            "budget": f"took the {self.method.steps:,} steps allowed",
            "stopped": "the callback asked for it",
            "running": f"after {self.path.steps:,} steps",
        }
        whole = "rows" if self.cloud.objective.graph.weight is ONE else "weight"
        notes = [f"A cluster has from {shares.min():.1%} to {shares.max():.1%} of the {whole}."]
        if self.clusters and not shares.all():
            notes.append(few_points_note(shares))
        return Solution(
            centres.ravel(),
            loss,
            status,
            verdicts[status],
            "Lloyd's steps with swaps" + ", on growing samples" * self.has_sampled,
            self.path.steps,
            self.path.trail(centres),
            no_errors="k-means gives none",
            notes=notes,
        )


def few_points_note(shares: np.ndarray) -> str:
    return (
        f"The number of distinct rows, {np.count_nonzero(shares):,}, is smaller than the number "
        f"of clusters, {len(shares):,}. The spare centres have no rows."
    )
