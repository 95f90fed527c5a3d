"""A linear model's mean loss on rows in memory, with its gradient and Hessian."""

import copy
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from downslope.data.rows import Rows, is_sparse
from downslope.graph import build
from downslope.graph.gradient import gradient
from downslope.graph.nodes import ONE, Node, column, variable
from downslope.graph.numpy_engine import span_rows
from downslope.graph.sparse_rows import SparseRows
from downslope.graph.tracer import Traced
from downslope.methods.lbfgs.sums import loss_derivatives
from downslope.methods.online.derivatives import graph_of_scores
from downslope.methods.online.quadratic import Design
from downslope.problem.engines import Engine, Pass
from downslope.problem.losses import Loss

_MIN_ROWS_EACH = 16  # In a Hessian, for each entry. A step then shrinks the error about fourfold.
_STEPS_FOR_SAMPLE = 4  # Beyond that, a Hessian has the rows that take as long as so many steps.
_ORIGIN_ROWS = 32
_TINY = np.finfo(float).tiny
_BLOCK_VALUES, _MIN_BLOCK_ROWS = 1 << 16, 1024  # A Hessian takes its rows in blocks.


@lru_cache(maxsize=64)
def _sums(loss: Loss, shape: tuple[int, int], sparse: bool, weighted: bool) -> tuple[Node, ...]:
    """Return each row's curvatures; then the sums of the loss, the curvature and the gradient."""
    (width, outputs), weight = shape, column("weights") if weighted else ONE
    X = SparseRows("X", width) if sparse else Traced(column("X", (width,)), 0)
    w, b = variable("w", shape), variable("b", (outputs,))
    graph = graph_of_scores(loss, (X @ Traced(w) + Traced(b)).node, weight)
    row_loss, curvature = graph.weighted(graph.unweighted), loss_derivatives(graph)[1]
    scores = Traced(graph.prediction)
    curvature = curvature + 0 * scores  # It must have rows, even where it is constant.
    by_row = loss.probability(scores) if loss.target == "classes" else curvature
    totals = map(build.total, (row_loss, graph.weighted(curvature.sum().node)))
    return by_row.node, *totals, *gradient(row_loss, [w, b], summed=True)


class LinearLoss:
    """A `SmoothFunction`: the mean loss of `(X − origin) @ w + b`, plus the L2 penalty `l2`.

    Its argument is the flattened matrix of `w`, with `b` as the last row. X is read in place.
    """

    def __init__(
        self,
        X: Design,
        y: np.ndarray,
        weights: np.ndarray | None,
        loss: Loss,
        outputs: int,
        has_intercept: bool,
        compiles: bool = True,
    ) -> None:
        count, width = X.shape
        self.X, self.weights, self.loss, self.has_intercept = X, weights, loss, has_intercept
        self.shape, self.is_softmax = (width + 1, outputs), loss.target == "classes"
        self.l2, self.origin = np.zeros((width + 1) * outputs), np.zeros(width)
        if has_intercept and isinstance(
            X, np.ndarray
        ):  # A constant column gives its value exactly.
            differences = X[:: count // _ORIGIN_ROWS + 1] - X[0].astype(float)
            self.origin = X[0] + differences.sum(0) / len(differences)
        columns = {
            "X": X,
            "y": np.require(y if self.is_softmax else y.reshape(count, -1), None, ["C", "A"]),
        }
        if weights is not None:
            columns["weights"] = np.require(weights, None, ["C", "A"])
        # At the point last evaluated. A softmax has its probabilities here.
        self.curvatures = np.empty((count, outputs))
        nodes = _sums(loss, (width, outputs), is_sparse(X), weights is not None)
        self.run = Pass(Engine(compiles), nodes, Rows(columns, count), [self.curvatures])
        self.spans, self.count = self.run.everything, count
        self.total = count if weights is None else float(weights.sum())
        self.mean_curvature = np.float64(1)
        self.latest_hessian = np.empty((0, 0)), 1.0  # With no penalty; and the mean curvature then.

    def on_rows(self, rows: np.ndarray) -> LinearLoss:
        """Return the loss on some rows. It is quick if they lie in a few runs."""
        part, rows = copy.copy(self), np.sort(rows)
        breaks = np.flatnonzero(np.diff(rows) != 1)
        part.spans = np.column_stack([rows[np.r_[0, breaks + 1]], rows[np.r_[breaks, -1]] + 1])
        part.count = len(rows)
        part.total = len(rows) if self.weights is None else float(self.weights[rows].sum())
        return part

    def start(self) -> np.ndarray:
        """Return zeros; but under a log link, an intercept that predicts the mean of y."""
        start = np.zeros(self.shape)
        if self.has_intercept and self.loss.target == "counts":
            means = np.average(self.run.rows.columns["y"], 0, self.weights)
            start[-1] = np.log(np.where(means > 0, means, 1))
        return start.ravel()

    def tolerance(self, share: float, value: float) -> float:
        """Return a share of the objective's value, or of one for a log-likelihood.

        That can be far from zero for no reason but its constant.
        """
        return share * (min(abs(value), 1) if self.loss.is_likelihood else abs(value))

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        """Return the matrix of `w` and `b` for the raw columns. `x` may have leading axes."""
        matrix = x.reshape(*x.shape[:-1], *self.shape).copy()
        matrix[..., -1, :] -= self.origin @ matrix[..., :-1, :]
        return matrix

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        matrix, slopes = x.reshape(self.shape), np.zeros(self.shape)
        w = matrix[:-1]
        inputs = {"w": w, "b": matrix[-1] - self.origin @ w}
        total, curvature, slopes[:-1], in_b = self.run(inputs, self.spans)
        if self.has_intercept:
            slopes[:-1] -= self.origin[:, None] * in_b
            slopes[-1] = in_b
        self.mean_curvature, ridge = np.float64(curvature) / self.total, self.l2 * x
        return float(total) / self.total + ridge.dot(x) / 2, slopes.ravel() / self.total + ridge

    def hessian(self, x: np.ndarray, entries: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        """Estimate it at the point last evaluated, on rows drawn by their curvature."""
        is_whole = self.spans is self.run.everything
        rows = np.arange(self.count) if is_whole else span_rows(self.spans)
        curvatures = self.curvatures if is_whole else self.curvatures[rows]
        shares = (np.ones(len(rows)) if self.weights is None else self.weights[rows]) / self.total
        diagonals = curvatures * (1 - curvatures) if self.is_softmax else curvatures
        drawn, chances = _systematic_sample(
            shares * (diagonals @ np.ones(self.shape[1])), self.costs(len(entries)).hessian_rows
        )
        sample, roots = rows[drawn], np.sqrt(shares[drawn] / chances)
        columns, outputs = np.divmod(entries, self.shape[1])
        if self.shape[1] == 1:
            matrix = self._products(sample, columns, roots * np.sqrt(curvatures[drawn, 0]), dtype)
        elif len(entries) == len(x) and (curvatures == curvatures[0]).all():
            row = curvatures[0]
            between = np.diag(row) - np.outer(row, row) * self.is_softmax
            matrix = np.kron(
                self._products(sample, np.arange(self.shape[0]), roots, dtype), between
            )
        else:
            matrix = self._by_outputs(sample, entries, roots, curvatures[drawn], dtype)
        (missed,) = ((matrix.diagonal() <= 0) & (columns < len(self.origin))).nonzero()
        if len(missed):  # The sample has no row in which they differ, or their squares underflow.
            values = self.X[:, columns[missed]][rows]
            values = (
                values - self.origin[columns[missed]] if isinstance(values, np.ndarray) else values
            )
            exact = shares @ (values**2 * diagonals[:, outputs[missed]])
            matrix[missed, missed] = np.maximum(exact, _TINY * (shares @ abs(values) > 0))
        self.latest_hessian = matrix, self.mean_curvature
        return matrix + np.diag(self.l2[entries])

    def costs(self, size: int) -> Costs:
        """Return the costs for a Hessian among so many entries."""
        return costs(self.count, self.X.size / self.X.shape[0], self.shape[1], size)

    def _design(self, rows: np.ndarray, columns: np.ndarray, dtype: type) -> Design:
        """Return a copy of some rows, in some of the centred columns and the intercept's."""
        width = len(self.origin)
        if not isinstance(self.X, np.ndarray):
            ones = scipy.sparse.csr_array(np.full((len(rows), 1), float(self.has_intercept)))
            return scipy.sparse.hstack([self.X[rows], ones], "csr")[:, columns]
        design: np.ndarray = np.empty((len(rows), width + 1), dtype)
        np.subtract(self.X[rows], self.origin, out=design[:, :-1])
        design[:, -1] = self.has_intercept
        return design if np.array_equal(columns, np.arange(width + 1)) else design.take(columns, 1)

    def _products(
        self, rows: np.ndarray, columns: np.ndarray, factors: np.ndarray, dtype: type
    ) -> np.ndarray:
        """Return the Gram matrix of some columns, with each row multiplied by its factor."""
        matrix = np.zeros((len(columns), len(columns)))
        for block in _blocks(len(rows), self.shape[0]):
            design = self._design(rows[block], columns, dtype)
            matrix += _gram(design.T, factors[block].astype(dtype))
        return matrix

    def _by_outputs(
        self,
        rows: np.ndarray,
        entries: np.ndarray,
        roots: np.ndarray,
        curvatures: np.ndarray,
        dtype: type,
    ) -> np.ndarray:
        """Return the Hessian for several outputs, of rows whose weights have these roots."""
        columns, outputs = np.divmod(entries, self.shape[1])
        used, places = np.unique(columns, return_inverse=True)
        matrix = np.zeros((len(entries), len(entries)))
        for block in _blocks(len(rows), len(entries)):
            design = self._design(rows[block], used, dtype).T
            design = design.copy() if isinstance(design, np.ndarray) else design.tocsr()
            by_output = np.ascontiguousarray(curvatures[block].T)
            for output, factors in enumerate((roots[block] * np.sqrt(by_output)).astype(dtype)):
                (own,) = (outputs == output).nonzero()
                matrix[own[:, None], own] += _gram(design[places[own]], factors)
            if self.is_softmax:  # Its curvature is diag(p) − p·pᵀ.
                matrix -= _gram(design[places], (roots[block] * by_output).astype(dtype), outputs)
        return matrix


class Costs(NamedTuple):
    hessian_rows: int  # That are worth drawing.
    steps_per_hessian: float  # That take as long as it does to compute and invert.


def costs(rows: int, row_values: float, outputs: int, size: int) -> Costs:
    """Weigh a Hessian against a step, by rough times in nanoseconds."""
    step = 30_000 + rows * outputs * (5 + row_values / 4) + size**2 / 2
    row = 30 + 3 * size + size**2 / 50
    drawn = max(_MIN_ROWS_EACH * size, int(_STEPS_FOR_SAMPLE * step / row))
    return Costs(drawn, (60_000 + min(drawn, rows) * row + 20 * size**2 + size**3 / 25) / step)


def _systematic_sample(sizes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw up to `count` positions in proportion to their sizes. Return them and their chances."""
    chances = np.minimum(sizes * (count / (sizes.sum() or 1)), 1)
    marks = np.floor(chances.cumsum() + 0.5)
    marks[1:] -= marks[:-1].copy()
    (drawn,) = marks.nonzero()
    return drawn, chances[drawn]


def _blocks(rows: int, width: int) -> Iterator[slice]:
    length = max(_BLOCK_VALUES // width, _MIN_BLOCK_ROWS)
    return (slice(first, first + length) for first in range(0, rows, length))


def _gram(columns: Design, factors: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
    """Multiply columns, which lie along the first axis, by factors in place. Return their products.

    All share the factors for the rows, or else column j has `factors[which[j]]`.
    """
    if isinstance(columns, np.ndarray):
        columns *= factors if which is None else factors[which]
        return columns @ columns.T
    cells = columns.tocoo()
    cells.data = cells.data * (
        factors[cells.col] if which is None else factors[which[cells.row], cells.col]
    )
    return (cells @ cells.T).toarray()
