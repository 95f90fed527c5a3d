"""The passes that k-means makes over rows.

A survey gives each row to its nearest centre, and to one of four parts of that cluster. The parts'
sums give Lloyd's step, and also tell how much it would gain to split the cluster in two.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import ONE, Node, constant
from downslope.graph.tracer import Traced
from downslope.methods.clusters.points import Point, SparsePoint, binned, entry, given, point_of
from downslope.problem.objective import Objective

PARTS = 4
"""Far behind the divider, behind it, ahead of it, and far ahead."""


@dataclass(frozen=True)
class Dividers:
    """For each cluster, a plane through it, and the squared distance beyond which a row is far."""

    normal: np.ndarray
    through: np.ndarray
    far: np.ndarray


class Survey(NamedTuple):
    """Sums for each part of each cluster. Weights are shares of the total."""

    centres: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # Weighted, from the cluster's centre.
    losses: np.ndarray


class _Graphs(NamedTuple):
    survey: tuple[Node, ...]
    label: Node
    distance: Node
    distances: Node
    totals: tuple[Node, ...]


@lru_cache(maxsize=64)
def _graphs(point: Point, weight: Node, k: int) -> _Graphs:
    centres = given("centres", k, point.width)
    label = point.distances(centres).argmin(0).node
    offset, distance = point.offset(centres, label), point.distance(centres, label)
    normal = entry(given("normal", k, point.width), label, *point.positions)
    ahead = (offset * normal).sum() > entry(given("level", k), label)
    far = distance > entry(given("far", k), label)
    side = np.where(ahead, np.where(far, 3, 2), np.where(far, 0, 1))
    part = build.apply("clamp", side.node, constant(PARTS))  # type: ignore[attr-defined]
    share = Traced(weight)
    loss: Any = distance if weight is ONE else np.where(share > 0, share * distance, 0)
    survey = (
        binned(share, (k, PARTS), label, part),
        binned(share * offset, (k, PARTS, point.width), label, part, *point.positions),
        binned(loss, (k, PARTS), label, part),
    )
    totals = (binned(share, (k,), label), build.total(loss.node))
    return _Graphs(survey, label, distance.node, point.distances(centres).node, totals)


@dataclass(frozen=True)
class Cloud:
    """An objective's rows, seen as points to be shared among `k` centres."""

    objective: Objective
    point: Point
    graphs: _Graphs
    k: int
    origin: Any = 0.0

    @classmethod
    def of(cls, objective: Objective) -> Cloud:
        point = point_of(objective.rows, list(objective.model.shapes))
        k = objective.parameters.size // point.width
        cloud = cls(objective, point, _graphs(point, objective.graph.weight, k), k)
        return cloud._with_origin() if isinstance(point, SparsePoint) else cloud

    def _with_origin(self) -> Cloud:
        """The mean of each column that every row stores: only those can have a large offset."""
        point, count = self.point, self.objective.count
        assert isinstance(point, SparsePoint)
        values = (point.stored, point.stored != 0)
        nodes = [binned(each, (point.width,), *point.positions) for each in values]
        sums, stored = self.objective.sums(nodes)(self.objective.parameters.start)
        return replace(self, origin=np.where(stored == count, sums / count, 0))

    @property
    def count(self) -> int:
        return self.objective.count

    def on(self, objective: Objective) -> Cloud:
        return replace(self, objective=objective)

    def rounded(self, centres: np.ndarray) -> np.ndarray:
        """The centres as the engine will see them."""
        return centres.astype(self.objective.engine.dtype, copy=False).astype(float, copy=False)

    def survey(self, centres: np.ndarray, dividers: Dividers) -> Survey:
        centres = self.rounded(centres)
        anchors = self.point.anchors(centres, self.origin)
        level = np.vecdot(dividers.through - anchors, dividers.normal)
        weights, offsets, losses = self._sums(
            self.graphs.survey, centres, normal=dividers.normal, level=level, far=dividers.far
        )
        if anchors is not centres:
            offsets += weights[:, :, None] * (anchors - centres)[:, None]
        return Survey(centres, weights / self.count, offsets / self.count, losses / self.count)

    def assign(self, centres: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, float]:
        """Each cluster's weight, and the mean loss. Rows' clusters are written to `labels`."""
        nodes, out = self.graphs.totals, []
        if labels is not None:
            nodes, out = (*nodes, self.graphs.label), [labels]
        weights, loss = self._sums(nodes, centres, out)
        return weights, float(loss) / self.count

    def write(self, node: Node, centres: np.ndarray, out: np.ndarray) -> np.ndarray:
        self._sums((node,), centres, [out])
        return out

    def _sums(
        self, nodes: tuple[Node, ...], centres: np.ndarray, out: Any = (), **more: Any
    ) -> Any:
        sums = self.objective.sums(nodes, out)
        return sums(centres.ravel(), centres=centres, origin=self.origin, **more)
