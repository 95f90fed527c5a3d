"""What a stream knows of its earlier rows, and the penalty that follows from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from downslope.methods.online.quadratic import (
    FullHessian,
    Hessian,
    Selection,
)
from downslope.methods.online.sample import Chunk
from downslope.problem.losses import Loss

_SHORT_ROW = 25  # Entries. Before any data, a score is then expected within five or so.
_SIZED_ROWS = 10  # Fewer say little of the size of a column.


class PenalisedLoss(NamedTuple):
    loss: Loss
    l1: float = 0.0
    l2: float = 0.0
    is_standardised: bool = False  # Whether the penalty is on standardised columns' coefficients.


class Strengths(NamedTuple):
    """Those of the penalties on each entry, beside the summed loss."""

    l1: np.ndarray
    l2: np.ndarray

    def balanced(self, position: np.ndarray) -> np.ndarray:
        """Return a gradient of the loss with which this position is the optimum."""
        return -self.l1 * np.sign(position) - self.l2 * position


@dataclass
class StreamState:
    """A summary of the earlier rows. Arrays have a row for each column, then the intercept."""

    hessian: Hessian
    gradient: np.ndarray  # The quadratic model's, at the present coefficients.
    filled: np.ndarray  # The rows in which a column was not zero.
    least_size: np.ndarray  # The least of its typical squares, over `filled` squared; 0 if unknown.
    recent: np.ndarray  # New rows' mean loss (of a likelihood, curvature) and squared gradient.
    weight: float = 0.0
    rows: float = 0.0

    def count(self, new: Chunk, repeats: float = 1.0) -> None:
        """Count new rows, each of which stands for `repeats` of them."""
        if isinstance(new.X, np.ndarray):
            is_full = np.count_nonzero(new.X) == new.X.size
            self.filled[:-1] += repeats * (len(new.X) if is_full else np.count_nonzero(new.X, 0))
        else:
            np.add.at(self.filled, new.X.indices.astype(np.intp), repeats * (new.X.data != 0))
        self.rows += repeats * len(new.y)
        self.weight += new.weights.sum()

    def penalty(
        self,
        criterion: PenalisedLoss,
        hessian: Hessian,
        touched: Selection,
        row_length: float,
        unit_curvature: float = 1.0,
    ) -> Strengths:
        """Return the criterion's penalty, with a floor that keeps early rows from being overfitted.

        An expansion at an overfitted point would mislead for long. So a column is held back by the
        weight of a row in which it occurs, or of several if the rows are long.
        """
        loss, l1, l2, is_standardised = criterion
        variance = hessian.variances()[:, None]
        found = Strengths(*np.empty((2, *variance.shape)))
        found.l1[:] = self.weight * l1 * (np.sqrt(variance) if is_standardised and l1 else 1)
        found.l2[:] = self.weight * l2 * (variance if is_standardised else 1)
        if not (loss.is_quadratic and isinstance(hessian, FullHessian)):
            filled = np.maximum(self.filled[touched], 1)[:, None]
            one_row = self.weight * variance / filled
            if not loss.is_likelihood:  # It must grow slowly, or large rows would undo the past.
                earlier, least = self.least_size[touched], one_row / filled**2
                least = np.where(earlier > 0, np.fmin(earlier, least), least)
                self.least_size[touched] = np.where(filled >= _SIZED_ROWS, least, 0)
                one_row = least * filled**2
            floor = max(row_length / _SHORT_ROW, 1) * unit_curvature * one_row
            np.maximum(found.l2, floor, out=found.l2)
        found.l1[-1] = found.l2[-1] = 0
        return found
