"""Learning a linear model chunk by chunk, with no rate to choose.

The earlier rows' loss is remembered as a parabola about the coefficients. Each chunk's loss is
added to it, and the sum is minimised. For least squares on few columns that is exact. No step
depends on the columns' units, and a chunk on a new scale cannot make it overshoot.
"""

from typing import Any

import numpy as np
import scipy

from downslope.data.rows import is_sparse
from downslope.methods.online.chunk import Chunk, Goal, Past
from downslope.methods.online.quadratic import Diagonal, Full
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET, WEIGHTS

_MOST_FULL_CELLS = 1 << 17  # Of the curvature matrices. Factoring them takes about a millisecond.
_PIECE_CELLS = 1 << 19  # A large chunk is taken in pieces, so that temporaries stay small.
_RECALLED_ROWS = 4096  # They stand for the rows of a whole fit.


class Stream:
    """All that is kept of the earlier rows. Its size follows the columns alone.

    Coefficients `w` have a row for each column and an entry in it for each output.
    """

    def __init__(self, X: Any, outputs: int, has_intercept: bool) -> None:
        width = X.shape[1] + 1
        is_full = outputs * width**2 <= _MOST_FULL_CELLS
        self.past = Past(
            (Full if is_full else Diagonal).flat(width, outputs),
            slope=np.zeros((width, outputs)),
            filled=np.zeros(width),
            least_size=np.full((width, 1), np.inf),
            recent=np.zeros(2),
        )
        self.has_intercept, self.stays_sparse = has_intercept, is_sparse(X) and not is_full
        # Dense columns are measured from here, so that an offset costs no digits.
        self.origin = np.zeros(0 if self.stays_sparse else X.shape[1])
        if has_intercept and not self.stays_sparse and X.shape[0]:
            self.origin = _dense(X[:_RECALLED_ROWS:16]).mean(0, np.float64)

    @np.errstate(all="ignore")
    def learn(self, X: Any, y: Any, weights: Any, goal: Goal, w: np.ndarray, b: np.ndarray) -> None:
        """Changes `w` and `b` in place."""
        rows = X.shape[0]
        pieces = 1 if self.stays_sparse else min(rows * X.shape[1] // _PIECE_CELLS + 1, rows)
        for first in range(pieces):  # Every piece spans the chunk, which may be sorted.
            part = slice(first, None, pieces)
            shares = np.ones(len(y[part])) if weights is None else weights[part]
            if shares.any():
                used, chunk = self._chunk(
                    X if pieces == 1 else X[part], y[part], shares, goal, w, b
                )
                position = chunk.learn()
                w[used] = position[:-1]
                b[...] = position[-1] - (0 if self.stays_sparse else self.origin @ w)

    @classmethod
    @np.errstate(all="ignore")
    def after(
        cls, objective: Objective, has_intercept: bool, goal: Goal, w: np.ndarray, b: np.ndarray
    ) -> Stream:
        """One that remembers the rows of a finished fit, by a sample of them."""
        rows = objective.rows
        most = _RECALLED_ROWS if is_sparse(rows.columns["X"]) else _PIECE_CELLS // len(w) + 1
        sample = rows.scattered(min(most, _RECALLED_ROWS) * (rows.count // objective.counted))
        shares = sample.columns.get(WEIGHTS, np.ones(sample.count))
        if not shares.all():
            sample, shares = sample.take(np.flatnonzero(shares)), shares[shares > 0]
        X, y = sample.columns["X"], sample.columns[TARGET]
        stream = cls(X, b.size, has_intercept)
        if sample.count:
            shares = shares * (objective.mean_weight * objective.count / shares.sum())
            stream._chunk(X, y, shares, goal, w, b, objective.counted / sample.count)[1].recall()
        return stream

    def _chunk(
        self, X: Any, y: Any, weights: Any, goal: Goal, w: Any, b: Any, repeats: float = 1
    ) -> tuple[Any, Chunk]:
        """The columns that the rows use, and the problem in those. A row counts `repeats` times."""
        rows, width = X.shape
        used: Any
        touched: Any
        if self.stays_sparse:
            X = X if is_sparse(X) else scipy.sparse.csr_array(X)
            used, indices = np.unique(X.indices, return_inverse=True)
            parts = (
                np.insert(X.data.astype(float), X.indptr[1:], self.has_intercept),
                np.insert(indices, X.indptr[1:], len(used)),
                X.indptr + np.arange(rows + 1),
            )
            design = scipy.sparse.csr_array(parts, (rows, len(used) + 1))
            design.sum_duplicates()
            touched, filled = np.append(used, width), np.bincount(indices, X.data != 0)
        else:
            used = touched = slice(None)
            X, design = _dense(X), np.empty((rows, width + 1))
            np.subtract(X, self.origin, out=design[:, :-1])
            design[:, -1], filled, b = self.has_intercept, (X != 0).sum(0), b + self.origin @ w
        self.past.filled[:-1][used] += repeats * filled
        self.past.rows += repeats * rows
        self.past.weight += weights.sum()
        start = np.concatenate([w[used], b[None]])
        return used, Chunk(self.past, touched, design, y, weights, goal, start)


def _dense(X: Any) -> np.ndarray:
    return X.toarray() if is_sparse(X) else X
