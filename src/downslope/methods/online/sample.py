"""Rows of a stream, and a bounded random sample of those that have gone by."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from downslope.methods.online.quadratic import Design


class _Limits(NamedTuple):
    rows: int
    values: int
    shift: float  # In the strata's shares of the weight, summed.


_MIN_ROWS = 512
_USUAL = _Limits(4096, 1 << 17, 0.05)
# Rare columns need many more rows to be learnt from a sample, which then takes long to fit.
_FOR_SPARSE_CLASSES = _Limits(1 << 16, 1 << 21, 0.2)


class Chunk(NamedTuple):
    X: Design
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def joined(cls, chunks: Sequence[Chunk]) -> Chunk:
        X, y, weights = zip(*chunks, strict=True)
        rows = np.concatenate(X) if isinstance(X[0], np.ndarray) else scipy.sparse.vstack(X, "csr")
        return cls(rows, np.concatenate(y), np.concatenate(weights))

    def take(self, rows: np.ndarray) -> Chunk:
        """Return a copy of some rows, which are given in order."""
        if isinstance(self.X, np.ndarray):
            X = self.X.take(rows, 0)
        elif len(rows) < len(self.y):
            X = self.X[rows]
        else:  # SciPy would check the whole matrix again.
            X = copy.copy(self.X)
            X.data, X.indices, X.indptr = X.data.copy(), X.indices.copy(), X.indptr.copy()
        return Chunk(X, self.y.take(rows, 0), self.weights.take(rows))


class Reservoir:
    """A uniform sample of each stratum, with equal room for all that need it.

    Each row draws a random key, and stays while key × the rows of its stratum is under a threshold
    that only falls. The strata are the classes, if y has any.
    """

    def __init__(self, classes: int, is_sparse: bool) -> None:
        self.limits = _FOR_SPARSE_CLASSES if classes and is_sparse else _USUAL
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
        totals, sampled = self.totals.tolist(), self.sampled_shares.tolist()
        whole = sum(totals)
        shift = sum(
            abs(total / whole - share) for total, share in zip(totals, sampled, strict=True)
        )
        return shift > self.limits.shift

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
        fitting = self.limits.values * len(keys) // (rows.X.size + 1)
        self.capacity = min(max(fitting, _MIN_ROWS), self.limits.rows)
        priorities = keys * self.counts[self._strata(rows)]
        if len(keys) > self.capacity:
            least_left_out = np.partition(priorities, self.capacity)[self.capacity]
            self.threshold = min(self.threshold, least_left_out)
            (kept,) = (priorities < self.threshold).nonzero()
            rows, keys = rows.take(kept), keys[kept]
        self.chunks, self.keys, self.size = [rows], [keys], len(keys)
        return rows
