"""A cheap stand-in for the inverse Hessian: a diagonal, and the few patterns that it would miss."""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from downslope.methods.lbfgs import sums

if TYPE_CHECKING:
    from downslope.methods.lbfgs.space import Space

_GRAM_SPEED = 16  # Products of a Gram matrix that cost as much as one cell does in a pass.
_GRAM_ROWS = 8  # For each column. With fewer, chance correlations do more harm than true ones.
_CELLS_FOR_A_STEP = 300_000  # A pass reads so many while Python takes one step.
_SAMPLED_COLUMNS = 10_000
_DETERMINED_SHARE = 0.5  # Of the rows: so many entries may look well determined.


class Scaling:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.inverse = np.ones(space.places.shape)
        self.factors: list[tuple[np.ndarray, ...]] = []
        # Entries, the factor of their correlations, and their scales if the diagonal's will not do.
        self.block: tuple[np.ndarray, np.ndarray, np.ndarray | None] | None = None
        self.sums_to_zero = False

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        step = gradient * self.inverse
        if self.block is not None:
            members, cholesky, roots = self.block
            roots = np.sqrt(self.inverse[members]) if roots is None else roots
            solved, _ = scipy.linalg.lapack.dpotrs(cholesky, roots * gradient[members])
            step[members] = roots * solved
        for members, direction, curvature in self.factors:
            step[members] += direction * np.vecdot(direction.T, gradient[members].T) / curvature
        if self.sums_to_zero:
            step -= step.mean(1, keepdims=True)
        return step

    def set_diagonal(self, diagonal: np.ndarray, weight: Any) -> None:
        """From the loss's curvature in each entry, and in a shift of all the rows."""
        space = self.space
        diagonal = diagonal + self._evened_l2(diagonal)
        if space.l2[space.anchor].any():
            diagonal += space.centres**2 * space.l2[space.anchor].sum(0)
        if space.objective.penalty.own_slopes:
            diagonal += self._own_curvature()
        flat = ~(diagonal > 0)
        if flat.any():
            diagonal[flat] = 1.0 if flat.all() else diagonal[~flat].mean()
        self.inverse = 1 / diagonal
        self.factors = [self._against_intercept(levels, weight) for levels in space.factors]

    def _evened_l2(self, diagonal: np.ndarray) -> np.ndarray:
        """With more columns than rows, most directions are curved by the L2 penalty alone.

        Scaling by the columns would scatter those equal curvatures, so the penalty counts for more.
        """
        space, stride = self.space, len(diagonal) // _SAMPLED_COLUMNS + 1
        penalised = space.l2[::stride] > 0
        ratios = diagonal[::stride][penalised] / space.l2[::stride][penalised]
        room = _DETERMINED_SHARE * space.objective.counted * diagonal.shape[1] / stride
        factor = 1.0
        while not space.is_constrained and (ratios / (ratios + factor)).sum() > room:
            factor *= 2
        return factor * space.l2

    def _own_curvature(self) -> np.ndarray:
        """Of a penalty function, as one number for each variable: by a difference of its slopes."""
        space = self.space
        penalty, theta = space.objective.penalty, space.theta
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(theta))
        step = 1e-3 * (abs(theta).mean() or 1) * signs
        change = penalty.smooth_gradient(theta + step) - penalty.smooth_gradient(theta)
        by_column = np.nan_to_num(change / step - penalty.l2)[space.places].mean(1)
        totals, counts = np.bincount(space.owners, by_column), np.bincount(space.owners)
        return abs(totals / counts)[space.owners, None]

    def _against_intercept(self, levels: np.ndarray, weight: Any) -> tuple[np.ndarray, ...]:
        """All levels of a category up and the intercept down: only the reference level resists."""
        space = self.space
        shares, l2 = space.centres[levels], space.l2[levels] / weight
        rises = shares / np.maximum(shares + l2, 1e-300)
        moved = np.vecdot(rises.T, shares.T)
        curvature = weight * np.maximum(1 - moved, 1e-12) + space.l2[space.anchor[0]]
        return np.append(levels, space.anchor), np.vstack([rises, moved - 1]), curvature

    def measure_correlations(self, passes: int) -> None:
        """Among dense columns, on as many rows as cost no more than the `passes` made so far."""
        space, objective = self.space, self.space.objective
        dense, gram = sums.dense_gram(objective.graph)
        if gram is None:
            return
        width, outputs = gram.shape[0], space.places.shape[1]
        cost = objective.count * outputs**0.5 + _CELLS_FOR_A_STEP / width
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
        is_short = part.count == objective.count < width and sizes.all()  # Its L2 was evened.
        roots = 1 / sizes[:, None] if is_short else None
        sizes[(sizes == 0) | np.isin(members, space.anchor)] = np.inf
        matrix /= np.outer(sizes, sizes)
        # Rare columns can look alike in a sample by chance, so it is trusted only so far.
        np.fill_diagonal(matrix, 1 + (1e-3 if part.count < objective.count else 1e-10))
        cholesky, failed = scipy.linalg.lapack.dpotrf(matrix)
        self.block = None if failed else (members, cholesky, roots)
