"""k-means on a stream: a few weighted points stand in for all the rows that have gone by."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope.data.rows import is_sparse
from downslope.methods.clusters.search import Search
from downslope.methods.clusters.survey import Cloud, Position
from downslope.problem.objective import Objective

_GAIN = 1e-2  # Later chunks go on from here, so a chunk that brings no news takes one step.
_MOST_STEPS = 30


@dataclass(frozen=True)
class Stream:
    """The points are the means of the clusters' parts, so that a cluster can still be split."""

    position: Position
    normals: np.ndarray
    points: np.ndarray
    weights: np.ndarray

    @classmethod
    def starting_at(cls, centres: np.ndarray, weights: np.ndarray, seed: int) -> Stream:
        centres = centres.astype(float)
        normals = np.random.default_rng(seed).normal(size=centres.shape)
        return cls(Position.undivided(centres, normals), normals, centres, weights)

    def pooled(self, X: Any, weights: np.ndarray | None) -> tuple[Any, np.ndarray]:
        """A chunk's rows and weights, followed by those that stand for the past."""
        weights = np.concatenate(
            [np.ones(X.shape[0]) if weights is None else weights, self.weights]
        )
        if not is_sparse(X):
            return np.concatenate([X, self.points]), weights
        import scipy.sparse

        return scipy.sparse.vstack([X, scipy.sparse.csr_array(self.points)], "csr"), weights

    def after(self, pooled: Objective) -> Stream:
        clusters = Search(Cloud.of(pooled), self.normals).settle(self.position, _GAIN, _MOST_STEPS)
        survey = clusters.survey
        held = np.nonzero(survey.weights)
        points = survey.centres[held[0]] + survey.offsets[held] / survey.weights[held][:, None]
        weights = survey.weights[held] * pooled.mean_weight * pooled.count
        return Stream(clusters.next_position((), self.normals), self.normals, points, weights)
