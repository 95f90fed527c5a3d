"""A cheap approximation of the inverse Hessian: a diagonal, and the few patterns that it misses."""

from typing import NamedTuple

import numpy as np
import scipy

from downslope.methods.lbfgs import sums
from downslope.methods.lbfgs.coordinates import Coordinates

_GRAM_SPEED = 16  # Products of a Gram matrix that cost as much as one value does in a pass.
_GRAM_ROWS = 8  # For each column. With fewer, chance correlations do more harm than true ones.
_VALUES_FOR_A_STEP = 300_000  # A pass reads so many while Python takes one step.
_SAMPLED_COLUMNS = 10_000
_DETERMINED_SHARE = 0.5  # Of the rows: so many entries may look well determined.


class _DenseBlock(NamedTuple):
    members: np.ndarray
    cholesky: np.ndarray  # Of their correlations.
    scales: np.ndarray | None  # If those of the diagonal will not do.


class _RankOne(NamedTuple):
    members: np.ndarray
    direction: np.ndarray
    curvature: np.ndarray


class Preconditioner:
    """The inverse diagonal, a block for the dense columns, and a term for each category."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates = coordinates
        self.inverse = np.ones(coordinates.places.shape)
        self.categories: list[_RankOne] = []
        self.dense: _DenseBlock | None = None
        self.sums_to_zero = False  # Whether steps are centred over the outputs.

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        step = gradient * self.inverse
        if self.dense is not None:
            members, cholesky, scales = self.dense
            scales = np.sqrt(self.inverse[members]) if scales is None else scales
            solved, _ = scipy.linalg.lapack.dpotrs(cholesky, scales * gradient[members])
            step[members] = scales * solved
        for members, direction, curvature in self.categories:
            step[members] += direction * np.vecdot(direction.T, gradient[members].T) / curvature
        if self.sums_to_zero:
            step -= step.mean(1, keepdims=True)
        return step

    def set_diagonal(self, diagonal: np.ndarray, weight: np.ndarray) -> None:
        """Take the loss's curvature in each entry, and in a shift of all the rows."""
        space = self.coordinates
        diagonal = diagonal + self._inflated_l2(diagonal)
        if space.l2[space.intercept].any():
            diagonal += space.centres**2 * space.l2[space.intercept].sum(0)
        ridge = space.l2
        if space.objective.penalty.own_slopes:
            own = self._penalty_curvature()
            diagonal, ridge = diagonal + own, ridge + own
        flat = ~(diagonal > 0)
        if flat.any():
            diagonal[flat] = 1.0 if flat.all() else diagonal[~flat].mean()
        self.inverse = 1 / diagonal
        self.categories = [self._against_intercept(x, weight, ridge) for x in space.categories]

    def measure_correlations(self, passes: int) -> None:
        """Factor the dense columns' correlations, on a sample that costs no more than `passes`."""
        space, objective = self.coordinates, self.coordinates.objective
        dense, gram = sums.dense_gram(objective.graph)
        if gram is None:
            return
        width, outputs = gram.shape[0], space.places.shape[1]
        cost = objective.count * outputs**0.5 + _VALUES_FOR_A_STEP / width
        affordable = passes * cost * _GRAM_SPEED / width - width
        if affordable < min(objective.count, _GRAM_ROWS * width):
            return
        places, owners = sums.places_by_output(objective)
        members = np.flatnonzero(np.isin(space.owners, dense))
        in_use = np.isin(places[np.isin(owners, dense), 0], space.places[members, 0])
        centres = np.zeros(width)
        centres[in_use] = space.centres[members].mean(1)
        part = objective.part(int(affordable), np.random.default_rng(passes))
        (upper,) = part.sums([gram])(space.theta, **space.variables, **{sums.CENTRES: centres})

        matrix = np.triu(upper[np.ix_(in_use, in_use)]) / part.count
        sizes = np.sqrt(matrix.diagonal() + space.l2[members].mean(1))
        has_inflated_l2 = part.count == objective.count < width and sizes.all()
        scales = 1 / sizes[:, None] if has_inflated_l2 else None
        sizes[(sizes == 0) | np.isin(members, space.intercept)] = np.inf
        matrix /= np.outer(sizes, sizes)
        # Rare columns can look alike in a sample by chance, so it is trusted only so far.
        np.fill_diagonal(matrix, 1 + (1e-3 if part.count < objective.count else 1e-10))
        cholesky, failed = scipy.linalg.lapack.dpotrf(matrix)
        self.dense = None if failed else _DenseBlock(members, cholesky, scales)

    def _inflated_l2(self, diagonal: np.ndarray) -> np.ndarray:
        """Return the L2 strengths, doubled until the degrees of freedom fit within the rows.

        With more columns than rows, most directions are curved by the penalty alone. Scaling by
        the columns would scatter those equal curvatures.
        """
        space, stride = self.coordinates, len(diagonal) // _SAMPLED_COLUMNS + 1
        penalised = space.l2[::stride] > 0
        ratios = diagonal[::stride][penalised] / space.l2[::stride][penalised]
        room = _DETERMINED_SHARE * space.objective.counted * diagonal.shape[1] / stride
        factor = 1.0
        while not space.is_constrained and (ratios / (ratios + factor)).sum() > room:
            factor *= 2
        return factor * space.l2

    def _penalty_curvature(self) -> np.ndarray:
        """Estimate a penalty function's mean curvature in each parameter, by one random probe."""
        space = self.coordinates
        penalty, theta = space.objective.penalty, space.theta
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(theta))
        step = 1e-3 * (abs(theta).mean() or 1) * signs
        change = penalty.smooth_gradient(theta + step) - penalty.smooth_gradient(theta)
        by_column = np.nan_to_num(change / step - penalty.l2)[space.places].mean(1)
        totals, counts = np.bincount(space.owners, by_column), np.bincount(space.owners)
        return abs(totals / counts)[space.owners, None]

    def _against_intercept(
        self, levels: np.ndarray, weight: np.ndarray, ridge: np.ndarray
    ) -> _RankOne:
        """Return the term for raising all levels of a category while lowering the intercept.

        Only the reference level resists that, so the diagonal far overstates its curvature.
        `ridge` is the penalties' curvature in each entry.
        """
        space = self.coordinates
        shares, l2 = space.centres[levels], ridge[levels] / weight
        rises = shares / np.maximum(shares + l2, 1e-300)
        moved = np.vecdot(rises.T, shares.T)
        curvature = weight * np.maximum(1 - moved, 1e-12) + ridge[space.intercept[0]]
        members = np.append(levels, space.intercept)
        return _RankOne(members, np.vstack([rises, moved - 1]), curvature)
