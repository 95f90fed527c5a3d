"""Learns a linear model chunk by chunk, by online Newton steps with no rate to choose.

The earlier rows' loss is remembered as a quadratic model about the coefficients. Each chunk's loss
is added to it, and the sum is minimised. On few columns that is recursive least squares, for the
squared loss, and so exact. No step depends on the columns' units.

For other losses a row's expansion holds only while its score stays put, so two sets of rows are
kept. Those of high leverage stay out of the quadratic model, and join every chunk. A random sample
of the rest is refitted whenever the scores have drifted, as they do along a sorted stream, and
replaces the quadratic model if that has become the worse summary.
"""

import copy
from typing import Any

import numpy as np
import scipy

from downslope.data.rows import Rows, is_sparse
from downslope.methods.online.chunk import ChunkProblem
from downslope.methods.online.quadratic import (
    Design,
    DiagonalHessian,
    FullHessian,
    Hessians,
    Selection,
)
from downslope.methods.online.sample import Chunk, Reservoir
from downslope.methods.online.state import PenalisedLoss, StreamState
from downslope.problem.rows.reading import TARGET, WEIGHTS

_MAX_FULL_VALUES = 1 << 17  # Of the curvature matrices. Factoring them takes about a millisecond.
_PIECE_VALUES = 1 << 19  # A large chunk is taken in pieces, so that temporaries stay small.
# So many stand for the rows of a whole fit: at least, for each dense column, and if sparse.
_MIN_RECALLED_ROWS, _RECALLED_ROWS_EACH, _MAX_RECALLED_ROWS = 512, 8, 4096
_LEVERAGE_ROWS = 128
_PROBE_ROWS = 64  # Their scores show the drift.
_MAX_DRIFT = 0.5  # Of the scale on which the loss bends.
_REFIT_STEPS = 200


class OnlineNewton:
    """All that is kept of the earlier rows. Its size is bounded, however many there are.

    Coefficients `w` have a row for each column and an entry in it for each output.
    """

    def __init__(
        self, origin: np.ndarray, outputs: int, has_intercept: bool, is_sparse: bool
    ) -> None:
        self.origin = origin  # Dense columns are measured from here, so an offset costs no digits.
        self.shape, self.has_intercept = (len(origin) + 1, outputs), has_intercept
        self.is_full = outputs * self.shape[0] ** 2 <= _MAX_FULL_VALUES
        self.past, self.stays_sparse = self._empty_state(), is_sparse and not self.is_full
        self.places: np.ndarray | None = None  # Working space, with an entry for each column.
        self.influential: list[Chunk] = []  # At most one, with the rows of high leverage.
        self.reservoir: Reservoir | None = None  # Only if it has seen the stream from its start.
        self.probe: tuple[Design, np.ndarray] | None = None  # Rows, and their scores at a refit.
        self.latest: tuple[PenalisedLoss, np.ndarray, np.ndarray] | None = None

    @classmethod
    def like(cls, X: Design, outputs: int, has_intercept: bool) -> OnlineNewton:
        """Return a learner for rows like these, which has seen none."""
        stream = cls(np.zeros(X.shape[1]), outputs, has_intercept, is_sparse(X))
        if has_intercept and not stream.stays_sparse and X.shape[0]:
            stream.origin = _dense(X[:_MAX_RECALLED_ROWS:16]).mean(0, np.float64)
        return stream

    def __getstate__(self) -> dict[str, Any]:
        """Leave out all rows, so that a pickle gives none away. The quadratic model goes on."""
        past = self.past
        if self.influential and self.latest:
            past = copy.deepcopy(past)
            problem = self._problem(past, self.influential[0], *self.latest)
            with np.errstate(all="ignore"):
                problem.minimise()
                problem.remember()
        dropped = dict.fromkeys(["reservoir", "probe", "places"])
        return vars(self) | dropped | {"past": past, "influential": []}

    def _empty_state(self) -> StreamState:
        width, outputs = self.shape
        return StreamState(
            (FullHessian if self.is_full else DiagonalHessian).zero(width, outputs),
            gradient=np.zeros(self.shape),
            filled=np.zeros(width),
            least_size=np.zeros((width, 1)),
            recent=np.zeros(2),
        )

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
        count = X.shape[0]
        whole = Chunk(X, y, np.ones(count) if weights is None else weights)
        pieces = 1 if self.stays_sparse else min(count * X.shape[1] // _PIECE_VALUES + 1, count)
        for first in range(pieces):  # Every piece spans the chunk, which may be sorted.
            rows = whole if pieces == 1 else whole.take(np.arange(first, count, pieces))
            if weights is not None and not rows.weights.all():
                rows = rows.take(np.flatnonzero(rows.weights))
            if len(rows.y):
                self._learn_piece(self._stored(rows), criterion, w, b)

    @classmethod
    @np.errstate(all="ignore")
    def after(
        cls,
        rows: Rows,
        counted: int,
        total_weight: float,
        has_intercept: bool,
        criterion: PenalisedLoss,
        w: np.ndarray,
        b: np.ndarray,
        hessians: Hessians | None,
    ) -> OnlineNewton:
        """Return a learner that remembers a finished fit by its curvature, and by no rows.

        `counted` of the rows have any weight. Without the fit's `hessians`, a sample gives them.
        """
        if hessians and hessians.products.size <= _MAX_FULL_VALUES:
            stream = cls(hessians.origin, b.size, has_intercept, is_sparse=False)
            past, position = stream.past, np.concatenate([w, [b + hessians.origin @ w]])
            past.hessian = FullHessian(total_weight * hessians.products)
            past.rows, past.weight, past.filled[:] = counted, total_weight, counted
            past.gradient = past.penalty(
                criterion, past.hessian, slice(None), len(position)
            ).balanced(position)
            return stream
        most = max(_MIN_RECALLED_ROWS, _RECALLED_ROWS_EACH * len(w))
        most = (
            _MAX_RECALLED_ROWS
            if is_sparse(rows.columns["X"])
            else min(most, _PIECE_VALUES // len(w) + 1)
        )
        sample = rows.scattered(most * (rows.count // counted))
        shares = sample.columns.get(WEIGHTS, np.ones(sample.count))
        if not shares.all():
            sample, shares = sample.take(np.flatnonzero(shares)), shares[shares > 0]
        stream = cls.like(sample.columns["X"], b.size, has_intercept)
        if sample.count:
            shares = shares * (total_weight / shares.sum())
            chunk = stream._stored(Chunk(sample.columns["X"], sample.columns[TARGET], shares))
            stream.past.count(chunk, counted / sample.count)
            stream._problem(stream.past, chunk, criterion, w, b).recall()
        return stream

    def sample_with(self, X: Design, y: np.ndarray, weights: np.ndarray | None) -> Chunk:
        """Return weighted rows that stand for the earlier ones, followed by these."""
        new = self._stored(Chunk(X, y, np.ones(len(y)) if weights is None else weights))
        sample = [self.reservoir.sample()] if self.reservoir and self.reservoir.size else []
        return Chunk.joined([*sample, *self.influential, new])

    def _learn_piece(
        self, rows: Chunk, criterion: PenalisedLoss, w: np.ndarray, b: np.ndarray
    ) -> None:
        loss = criterion.loss
        self.past.count(rows)
        if self.influential:
            rows = Chunk.joined([*self.influential, rows])
        problem = self._problem(self.past, rows, criterion, w, b)
        self._write(problem.minimise(), problem.touched, w, b)
        is_kept = None
        if self.is_full and loss.is_likelihood and "classes" not in loss.target:
            # Under a log link, one such row's loss can outgrow that of all the others.
            is_kept = problem.highest_leverage(_LEVERAGE_ROWS)
            self.influential, rows = (
                [rows.take(*is_kept.nonzero())],
                rows.take(*(~is_kept).nonzero()),
            )
            self.latest = criterion, w.copy(), b.copy()
        problem.remember(is_kept)
        if (reservoir := self.reservoir) and not loss.is_quadratic:
            reservoir.add(rows)
            # A sparse classifier's scores always drift, as new columns turn up. No refit helps.
            has_rare_columns = self.stays_sparse and "classes" in loss.target
            has_drifted = (
                not has_rare_columns and self._drift(w, b) > _MAX_DRIFT * problem.score_scale
            )
            if reservoir.size and (has_drifted or reservoir.has_shifted):
                self._refit(reservoir.sample(), criterion, w, b)

    def _drift(self, w: np.ndarray, b: np.ndarray) -> float:
        """Return how far scores have moved since the last refit; infinity if too few can tell."""
        if self.probe is None or len(self.probe[1]) < min(_PROBE_ROWS, self.past.rows / 4):
            return np.inf
        X, scores = self.probe
        changes = abs(X @ w + (b - scores))
        return float((changes if len(b) == 1 else changes.max(1)).sum()) / len(scores)

    def _refit(self, sample: Chunk, criterion: PenalisedLoss, w: np.ndarray, b: np.ndarray) -> None:
        """Fit the kept rows alone, and go on from that if it gains more than chance would."""
        rows, state = Chunk.joined([sample, *self.influential]), self._empty_state()
        state.count(rows)
        problem = self._problem(state, rows, criterion, w, b)
        saturates = criterion.loss.is_likelihood and "classes" in criterion.loss.target
        position = (problem.minimise_from_zero if saturates else problem.minimise)(_REFIT_STEPS)
        repeats = self.past.rows / state.rows
        if repeats == 1 or not problem.reduction < (1 - 1 / repeats) * problem.chance_reduction():
            w[...] = 0
            self._write(position, problem.touched, w, b)
            problem.remember(np.arange(len(rows.y)) >= len(sample.y) if self.influential else None)
            self.past, state.rows = state, self.past.rows
            state.filled[problem.touched] *= repeats
        X = rows.X[:: max(len(rows.y) // _PROBE_ROWS, 1)].copy()
        self.probe = X, X @ w + b

    def _stored(self, rows: Chunk) -> Chunk:
        """Return the rows in the one form, dense or sparse, that this stream works in."""
        if self.stays_sparse == is_sparse(rows.X):
            return rows
        return rows._replace(X=(scipy.sparse.csr_array if self.stays_sparse else _dense)(rows.X))

    def _problem(
        self, past: StreamState, rows: Chunk, criterion: PenalisedLoss, w: np.ndarray, b: np.ndarray
    ) -> ChunkProblem:
        """Return the problem in the columns that the rows use, and then the intercept."""
        X, (count, width) = rows.X, rows.X.shape
        touched: Selection
        if isinstance(X, np.ndarray):
            touched, design = slice(None), np.empty((count, width + 1))
            np.subtract(X, self.origin, out=design[:, :-1])
            design[:, -1], b = self.has_intercept, b + self.origin @ w
        else:
            used, design = self._compacted(X)
            touched, w = np.append(used, width), w.take(used, 0)
        start = np.concatenate([w, b[None]])
        return ChunkProblem(past, touched, design, rows.y, rows.weights, criterion, start)

    def _compacted(self, X: scipy.sparse.csr_array) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """Return the columns that the rows use, and the rows in those and the intercept's."""
        if not X.has_canonical_format:  # The pieces of a cell do not add up once they are squared.
            X = X.copy()
            X.sum_duplicates()
        if self.places is None:
            self.places = np.zeros(X.shape[1], np.int32)
        # Without sorting: each column is listed at the one entry whose number it was left with.
        indices, numbers = X.indices.astype(np.intp), np.arange(X.nnz, dtype=np.int32)
        self.places[indices] = numbers
        used = indices[self.places[indices] == numbers]
        self.places[used] = numbers[: len(used)]
        starts = X.indptr + np.arange(len(X.indptr), dtype=X.indptr.dtype)
        is_stored = np.ones(starts[-1], bool)
        is_stored[starts[1:] - 1] = False
        values = np.full(len(is_stored), float(self.has_intercept))
        positions = np.full(len(is_stored), len(used), starts.dtype)
        values[is_stored], positions[is_stored] = X.data, self.places[indices]
        return used, scipy.sparse.csr_array(
            (values, positions, starts), (X.shape[0], len(used) + 1)
        )

    def _write(
        self, position: np.ndarray, touched: Selection, w: np.ndarray, b: np.ndarray
    ) -> None:
        if isinstance(touched, slice):
            w[...] = position[:-1]
            b[...] = position[-1] - self.origin @ w
        else:
            w[touched[:-1]], b[...] = position[:-1], position[-1]


def _dense(X: Design) -> np.ndarray:
    return X if isinstance(X, np.ndarray) else X.toarray()
