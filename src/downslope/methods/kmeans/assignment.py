"""The passes that k-means makes over rows.

The assignment step gives each row to its nearest centre, and to one of four parts of that cluster.
The parts' sums give Lloyd's step, and also tell what it would gain to split the cluster in two.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node, constant
from downslope.graph.tracer import Traced, lift
from downslope.methods.kmeans.points import RowPoint, binned, entry, given, nearest, point_of
from downslope.problem.objective import Objective

PARTS = 4
"""Far behind the cluster's divider, behind it, ahead of it, and far ahead."""


class Configuration(NamedTuple):
    """The centres, each with a plane that divides its cluster."""

    centres: np.ndarray
    normal: np.ndarray
    through: np.ndarray  # A point of the plane.
    far: np.ndarray  # The squared distance from the centre beyond which a row is far.

    @classmethod
    def undivided(cls, centres: np.ndarray, normals: np.ndarray) -> Configuration:
        return cls(centres, normals, centres, np.full(len(centres), np.inf))

    def converted(self, convert: Callable[[np.ndarray], np.ndarray]) -> Configuration:
        """Return the same in other columns."""
        return Configuration(
            convert(self.centres), convert(self.normal), convert(self.through), self.far
        )


class AssignmentStatistics(NamedTuple):
    """Means over the rows, for each part of each cluster."""

    centres: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # From the cluster's centre, and weighted.
    losses: np.ndarray


@lru_cache(maxsize=64)
def _assignment_sums(point: RowPoint, weight: Node, k: int) -> tuple[Node, ...]:
    own, share = nearest(point, k), Traced(weight)
    normal = entry(given("normal", k, point.width), own.label, *point.positions)
    ahead = (own.offset * normal).sum() > entry(given("level", k), own.label)
    far = own.squared_distance > entry(given("far", k), own.label)
    number = lift(np.where(ahead, np.where(far, 3, 2), np.where(far, 0, 1)))
    place = (own.label, build.apply("clamp", number.node, constant(PARTS)))
    return (
        binned(share, (k, PARTS), *place),
        binned(share * own.offset, (k, PARTS, point.width), *place, *point.positions),
        binned(share * own.squared_distance, (k, PARTS), *place),
    )


@dataclass(frozen=True)
class ClusterData:
    """An objective's rows, seen as points to be shared among `k` centres."""

    objective: Objective
    point: RowPoint
    k: int
    origin: np.ndarray | None  # Without one, a row is measured from its centre.
    labels: np.ndarray | None = None  # Each pass fills it with the rows' clusters.

    @classmethod
    def of(cls, objective: Objective) -> ClusterData:
        point, layout = point_of(objective.rows, list(objective.model.shapes)), objective.parameters
        origin = point.origin(lambda nodes: objective.sums(nodes)(layout.start), objective.count)
        return cls(objective, point, layout.size // point.width, origin)

    @property
    def count(self) -> int:
        return self.objective.count

    def on(self, objective: Objective) -> ClusterData:
        return replace(self, objective=objective)

    def rounded(self, centres: np.ndarray) -> np.ndarray:
        """Return the centres as the engine will see them."""
        return centres.astype(self.objective.engine.dtype, copy=False).astype(float, copy=False)

    def statistics(self, configuration: Configuration) -> AssignmentStatistics:
        """Assign each row to a centre and a part, in one pass."""
        centres = self.rounded(configuration.centres)
        anchors = centres if self.origin is None else self.origin
        level = np.vecdot(configuration.through - anchors, configuration.normal)
        weights, offsets, losses = self._assigning(
            centres, normal=configuration.normal, level=level, far=configuration.far
        )
        if self.origin is not None:
            gaps = self.origin - centres
            for part in range(PARTS):
                offsets[:, part] += weights[:, part, None] * gaps
        return AssignmentStatistics(centres, weights, offsets, losses)

    def assign(self, centres: np.ndarray) -> tuple[np.ndarray, float]:
        """Return each cluster's share of the weight, and the mean loss."""
        nodes = nearest(self.point, self.k).totals(self.objective.graph.weight)
        weights, loss = self._means(nodes)(centres)
        return weights, float(loss)

    @property
    def labelled_sums(self) -> tuple[Node, ...]:
        """The sums of the statistics, and then each row's cluster."""
        sums = _assignment_sums(self.point, self.objective.graph.weight, self.k)
        return *sums, nearest(self.point, self.k).label

    @cached_property
    def _assigning(self) -> Callable[..., list[np.ndarray]]:
        return self._means(self.labelled_sums[:-1])

    def _means(self, nodes: tuple[Node, ...]) -> Callable[..., list[np.ndarray]]:
        sums = self.objective.sums(*nearest(self.point, self.k).labelling(nodes, self.labels))
        origin, count = self.origin, self.count

        def means(centres: np.ndarray, **more: np.ndarray) -> list[np.ndarray]:
            results = sums(centres.ravel(), centres=centres, origin=origin, **more)
            return [np.divide(each, count, out=each) for each in results]

        return means
