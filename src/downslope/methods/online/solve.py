"""Learns a linear model chunk by chunk, by online Newton steps with no rate to choose.

The earlier rows' loss is remembered as a quadratic model about the coefficients. Each chunk's loss
is added to it, and the sum is minimised. On few columns that is recursive least squares, for the
squared loss, and so exact. No step depends on the columns' units, and a chunk on a new scale
cannot make it overshoot.
"""

import numpy as np
import scipy

from downslope.data.rows import is_sparse
from downslope.methods.online.chunk import ChunkProblem, PenalisedLoss, StreamState
from downslope.methods.online.quadratic import Design, DiagonalHessian, FullHessian, Selection
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET, WEIGHTS

_MAX_FULL_VALUES = 1 << 17  # Of the curvature matrices. Factoring them takes about a millisecond.
_PIECE_VALUES = 1 << 19  # A large chunk is taken in pieces, so that temporaries stay small.
_RECALLED_ROWS = 4096  # They stand for the rows of a whole fit.


class OnlineNewton:
    """All that is kept of the earlier rows. Its size follows the columns alone.

    Coefficients `w` have a row for each column and an entry in it for each output.
    """

    def __init__(self, X: Design, outputs: int, has_intercept: bool) -> None:
        width = X.shape[1] + 1
        is_full = outputs * width**2 <= _MAX_FULL_VALUES
        self.past = StreamState(
            (FullHessian if is_full else DiagonalHessian).zero(width, outputs),
            gradient=np.zeros((width, outputs)),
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
    def learn(
        self,
        X: Design,
        y: np.ndarray,
        weights: np.ndarray | None,
        criterion: PenalisedLoss,
        w: np.ndarray,
        b: np.ndarray,
    ) -> None:
        """Learn from a chunk, changing `w` and `b` in place."""
        rows = X.shape[0]
        pieces = 1 if self.stays_sparse else min(rows * X.shape[1] // _PIECE_VALUES + 1, rows)
        for first in range(pieces):  # Every piece spans the chunk, which may be sorted.
            part = slice(first, None, pieces)
            shares = np.ones(len(y[part])) if weights is None else weights[part]
            if shares.any():
                used, chunk = self._chunk(
                    X if pieces == 1 else X[part], y[part], shares, criterion, w, b
                )
                position = chunk.learn()
                w[used] = position[:-1]
                b[...] = position[-1] - (0 if self.stays_sparse else self.origin @ w)

    @classmethod
    @np.errstate(all="ignore")
    def after(
        cls,
        objective: Objective,
        has_intercept: bool,
        criterion: PenalisedLoss,
        w: np.ndarray,
        b: np.ndarray,
    ) -> OnlineNewton:
        """Return a learner that remembers the rows of a finished fit, by a sample of them."""
        rows = objective.rows
        most = _RECALLED_ROWS if is_sparse(rows.columns["X"]) else _PIECE_VALUES // len(w) + 1
        sample = rows.scattered(min(most, _RECALLED_ROWS) * (rows.count // objective.counted))
        shares = sample.columns.get(WEIGHTS, np.ones(sample.count))
        if not shares.all():
            sample, shares = sample.take(np.flatnonzero(shares)), shares[shares > 0]
        X, y = sample.columns["X"], sample.columns[TARGET]
        stream = cls(X, b.size, has_intercept)
        if sample.count:
            shares = shares * (objective.mean_weight * objective.count / shares.sum())
            stream._chunk(X, y, shares, criterion, w, b, objective.counted / sample.count)[
                1
            ].recall()
        return stream

    def _chunk(
        self,
        X: Design,
        y: np.ndarray,
        weights: np.ndarray,
        criterion: PenalisedLoss,
        w: np.ndarray,
        b: np.ndarray,
        repeats: float = 1,
    ) -> tuple[Selection, ChunkProblem]:
        """Return the columns in use, and the problem in those. A row counts `repeats` times."""
        rows, width = X.shape
        used: Selection
        touched: Selection
        if self.stays_sparse:
            X = scipy.sparse.csr_array(X) if isinstance(X, np.ndarray) else X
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
        return used, ChunkProblem(self.past, touched, design, y, weights, criterion, start)


def _dense(X: Design) -> np.ndarray:
    return X if isinstance(X, np.ndarray) else X.toarray()
