"""k-means on a stream: a few weighted points stand in for all the rows that have gone by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from downslope.data.rows import is_sparse
from downslope.data.used_columns import UsedColumns
from downslope.methods.kmeans.assignment import ClusterData, Configuration
from downslope.methods.kmeans.search import LocalSearch
from downslope.problem.objective import Objective

_GAIN = 1e-2  # Later chunks go on from here, so a chunk that brings no news takes one step.
_MAX_STEPS = 30


@dataclass(frozen=True)
class Coreset:
    """The points are the means of the clusters' parts, so that a cluster can still be split."""

    configuration: Configuration
    points: Any  # Sparse, if the last chunk was.
    weights: np.ndarray
    rng: np.random.Generator

    @classmethod
    def starting_at(cls, centres: np.ndarray, weights: np.ndarray, seed: int) -> Coreset:
        centres, rng = centres.astype(float), np.random.default_rng(seed)
        return cls(
            Configuration.undivided(centres, rng.normal(size=centres.shape)), centres, weights, rng
        )

    def after(self, X: Any, weights: np.ndarray | None, pose: Callable[..., Objective]) -> Coreset:
        """Learn from a chunk. `pose(rows, centres, weights)` gives the k-means objective."""
        rows = self._pooled(X)
        weights = np.concatenate(
            [np.ones(X.shape[0]) if weights is None else weights, self.weights]
        )
        used = UsedColumns(rows, self.configuration.centres)
        start = self.configuration.converted(used.narrow)
        data = ClusterData.of(pose(used.narrow(rows), start.centres, weights))
        with LocalSearch(data, self.rng.normal(size=start.centres.shape)) as search:
            search.start_at(start)
            step = search.settle(_GAIN, _MAX_STEPS)
            configuration = Configuration(*map(np.copy, search.start_at(step)))

        statistics = step.statistics
        held = np.nonzero(statistics.weights)
        points = (
            statistics.centres[held[0]]
            + statistics.offsets[held] / statistics.weights[held][:, None]
        )
        return Coreset(
            configuration.converted(used.widen),
            used.widen(scipy.sparse.csr_array(points)) if is_sparse(X) else points,
            statistics.weights[held] * weights.sum(),
            self.rng,
        )

    def _pooled(self, X: Any) -> Any:
        if is_sparse(X):
            return scipy.sparse.vstack([X, scipy.sparse.csr_array(self.points)], "csr")
        return np.concatenate([X, self.points.toarray() if is_sparse(self.points) else self.points])
