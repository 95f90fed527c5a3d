"""What the solvers of penalty paths take and return."""

from typing import NamedTuple, Protocol

import numpy as np


class TrainTestRows(NamedTuple):
    """Indices of rows."""

    train: np.ndarray
    test: np.ndarray


class Penalties(NamedTuple):
    """The strengths along a path, beside the mean loss. The strongest come first."""

    l1: np.ndarray
    l2: np.ndarray


class Paths(NamedTuple):
    """Coefficients have the shape (penalties, columns + 1, outputs), with the intercept last."""

    whole: np.ndarray  # Fitted to all the rows.
    by_fold: list[np.ndarray]  # Fitted to each fold's training rows.
    losses: np.ndarray  # The mean on the test rows, by penalty and then by fold.


class PathSolver(Protocol):
    def null_gradient(self) -> np.ndarray:
        """Return the gradient in the coefficients where they are all zero."""

    def paths(self, penalties: Penalties) -> Paths:
        """Solve each penalty on every fold, and on all the rows."""
