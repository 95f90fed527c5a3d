"""The coordinates in which L-BFGS works: only the columns in use, about their means."""

from collections.abc import Mapping

import numpy as np

from downslope.methods.lbfgs import sums
from downslope.problem.objective import Objective

_MIN_VARIANCE = 1e-13  # As a share of the mean square, from which it comes by subtraction.


class Coordinates:
    """Maps positions to theta. A position has a row for each column, and an entry for each output.

    Centring takes an intercept: columns that add up to one in every row, as a column of ones does,
    or the indicators of all groups. Its coefficients absorb the other columns' means.

    Attributes:
        variables: Further inputs of the objective's graph.
        places: The index in theta of each entry of a position.
        owners: For each row of a position, the number of the parameter that it belongs to.
        intercept: The rows of a position that form the intercept; none if there is none.
        categories: For each category beside the intercept, the rows of its levels.
        centres: The mean that is taken from each column.
        totals: The mean curvature, squared gradient and loss of a row at the start.
    """

    def __init__(
        self, objective: Objective, theta: np.ndarray, variables: Mapping[str, np.ndarray]
    ) -> None:
        self.objective, self.variables, self.theta = objective, variables, theta.copy()
        layout, penalty = objective.parameters, objective.penalty
        self.totals, means, squares = sums.column_means(objective, theta, False, **variables)
        places, owners = sums.places_by_output(objective)
        matters = (squares != 0) | (theta != 0) | bool(penalty.own_slopes)
        used = np.flatnonzero(matters[places].any(1))
        self.places, self.owners = places[used], owners[used]
        self.l1, self.l2, self.low, self.high, means, self.squares = map(
            self._taken, (penalty.l1, penalty.l2, layout.low, layout.high, means, squares)
        )
        self.is_constrained = layout.is_bounded or penalty.has_l1
        self.intercept, self.categories = self._indicators(means)
        self.centres = means.copy() if len(self.intercept) else np.zeros_like(means)
        self.centres[self.intercept] = 0
        self.variances = self.centred_squares(means, self.squares, 1.0)

    def position_of(self, theta: np.ndarray) -> np.ndarray:
        position = theta[self.places]
        position[self.intercept] += np.vecdot(self.centres.T, position.T)
        return position

    def theta_of(self, position: np.ndarray) -> np.ndarray:
        """Return theta, in an array that the next call overwrites."""
        self.theta[self.places] = position
        self.theta[self.places[self.intercept]] -= np.vecdot(self.centres.T, position.T)
        return self.theta

    def centred_squares(
        self, means: np.ndarray, squares: np.ndarray, weight: np.ndarray | float
    ) -> np.ndarray:
        """Return E[w(x − centre)²] for each column, from E[wx], E[wx²] and E[w]."""
        centred = squares + self.centres * (self.centres * weight - 2 * means)
        # The squares fall short where one row uses a parameter twice, as repeated entries do.
        centred = np.where(centred < -1e-9 * squares, squares, centred)
        return np.maximum(centred, _MIN_VARIANCE * squares)

    def _taken(self, flat: np.ndarray) -> np.ndarray:
        if flat.strides == (0,):
            return np.broadcast_to(flat[0], self.places.shape)
        return flat[self.places]

    def _indicators(self, means: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Find the intercept and the categories, among the columns of zeros and ones."""
        is_indicator = (abs(self.squares - means) <= 1e-9 * means).all(1)
        if self.is_constrained:  # An intercept must be free to move.
            is_indicator &= ((self.l1 == 0) & np.isinf(self.low) & np.isinf(self.high)).all(1)
        shares = means[:, 0] * is_indicator
        totals, others = np.bincount(self.owners, shares), np.bincount(self.owners, ~is_indicator)
        tables = np.flatnonzero((totals > 0.5) & (totals < 1 + 1e-9) & (others == 0))
        levels = [np.flatnonzero(self.owners == table) for table in tables]
        ones = np.flatnonzero(abs(shares - 1) < 1e-9)[-1:]
        if len(ones):
            return ones, [x for x in levels if len(x) > 2 and ones[0] not in x]
        return next((x for x in levels if shares[x].sum() > 1 - 1e-9), ones), []
