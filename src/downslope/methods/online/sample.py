"""Rows of a stream, and a bounded random sample of those that have gone by."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from downslope.methods.online.quadratic import Design

_MIN_ROWS, _MAX_ROWS, _VALUES = 512, 4096, 1 << 17  # Of a sample.
_MAX_SHIFT = 0.05  # In the strata's shares of the weight, summed.


class Chunk(NamedTuple):
    X: Design
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def joined(cls, chunks: Sequence[Chunk]) -> Chunk:
        X, y, weights = zip(*chunks, strict=True)
        rows = np.concatenate(X) if isinstance(X[0], np.ndarray) else scipy.sparse.vstack(X, "csr")
        return cls(rows, np.concatenate(y), np.concatenate(weights))

    def take(self, rows: np.ndarray | slice) -> Chunk:
        return Chunk(self.X[rows], self.y[rows], self.weights[rows])


class Reservoir:
    """A uniform sample of each stratum, with equal room for all that need it.

    Each row draws a random key, and stays while key × the rows of its stratum is under a threshold
    that only falls. The strata are the classes, if y has any.
    """

    def __init__(self, classes: int) -> None:
        self.counts, self.totals = np.zeros((2, classes or 1))  # Of each stratum's rows and weight.
        self.rng, self.threshold = np.random.default_rng(0), np.inf
        self.chunks: list[Chunk] = []
        self.keys: list[np.ndarray] = []
        self.size = self.capacity = 0
        self.sampled_shares = np.zeros_like(self.totals)

    def add(self, chunk: Chunk) -> None:
        strata, count = self._strata(chunk), len(self.counts)
        self.counts += np.bincount(strata, minlength=count)
        self.totals += np.bincount(strata, chunk.weights, count)
        keys = self.rng.random(len(strata))
        (kept,) = (keys * self.counts[strata] < self.threshold).nonzero()
        if len(kept):
            self.chunks.append(chunk.take(kept))
            self.keys.append(keys[kept])
            self.size += len(kept)
            if self.size > self.capacity * 1.25:
                self._thin()

    @property
    def has_shifted(self) -> bool:
        """Whether the strata's shares have changed much since the last `sample`."""
        return bool(abs(self.totals / self.totals.sum() - self.sampled_shares).sum() > _MAX_SHIFT)

    def sample(self) -> Chunk:
        """Return the rows, weighted so that each stratum counts as it does in the stream."""
        rows, self.sampled_shares = self._thin(), self.totals / self.totals.sum()
        strata = self._strata(rows)
        kept = np.bincount(strata, rows.weights, len(self.counts))
        return rows._replace(weights=rows.weights * self.totals[strata] / kept[strata])

    def _strata(self, chunk: Chunk) -> np.ndarray:
        if len(self.counts) == 1:
            return np.zeros(len(chunk.y), np.intp)
        return chunk.y if chunk.y.ndim == 1 else chunk.y.argmax(1)

    def _thin(self) -> Chunk:
        rows, keys = Chunk.joined(self.chunks), np.concatenate(self.keys)
        self.capacity = min(max(_VALUES * len(keys) // (rows.X.size + 1), _MIN_ROWS), _MAX_ROWS)
        priorities = keys * self.counts[self._strata(rows)]
        if len(keys) > self.capacity:
            least_left_out = np.partition(priorities, self.capacity)[self.capacity]
            self.threshold = min(self.threshold, least_left_out)
            (kept,) = (priorities < self.threshold).nonzero()
            rows, keys = rows.take(kept), keys[kept]
        self.chunks, self.keys, self.size = [rows], [keys], len(keys)
        return rows
