"""Everything that a fit keeps. It holds no rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.solution import Solution
from downslope.problem.model import Model
from downslope.problem.objective import Objective
from downslope.results.uncertainty import Uncertainty

type Setup = dict[str, Any]
"""The keywords that a fit was made with, as far as resuming needs them."""


@dataclass
class Goodness:
    """The sums over a fit's rows that its criteria follow from. None is for what has no meaning."""

    r_squared: float | None
    deviance: float | None
    log_likelihood: float | None
    total_weight: float
    checksums: dict[str, np.ndarray]  # By column, the sums of its values and of their squares.

    @classmethod
    def of(cls, numbers: Mapping[str, np.ndarray], checksums: dict[str, np.ndarray]) -> Goodness:
        """Build one from its numbers by name, in which NaN stands for None."""
        r_squared, deviance, log_likelihood = (
            None if np.isnan(numbers[name]) else float(numbers[name])
            for name in ("r_squared", "deviance", "log_likelihood")
        )
        return cls(r_squared, deviance, log_likelihood, float(numbers["total_weight"]), checksums)


@dataclass
class Result:
    model: Model
    solution: Solution
    rows: int
    counted: int  # Rows whose weight is not zero.
    dropped: int
    precision: float | None  # With error bars, the sum of 1/sigma² over the rows.
    passes: float
    seconds: float
    penalties: list[Any] = field(default_factory=list)
    goodness: Goodness | None = None  # Until it is asked for.

    @cached_property
    def uncertainty(self) -> Uncertainty:
        return Uncertainty(self.model, self.solution, self.counted, self.precision)

    def covariance(self) -> np.ndarray | None:
        layout = self.model.parameters
        if layout.size > MAX_PARAMETERS:
            return None
        order, varies = layout.positions(), np.flatnonzero(layout.low < layout.high)
        matrix = np.zeros((len(order), len(order)))
        matrix[np.ix_(varies, varies)] = self.uncertainty.covariance[np.ix_(varies, varies)]
        if layout.ties:
            slopes = layout.ties.gradients(layout.all_values(self.solution.theta))
            for position, row in zip(layout.ties.positions, slopes, strict=True):
                used = varies[row[varies] != 0]
                with np.errstate(invalid="ignore"):
                    matrix[position] = matrix[:, position] = row[used] @ matrix[used]
                    matrix[position, position] = row[used] @ matrix[used, position]
        return matrix[np.ix_(order, order)]


class Fitted(NamedTuple):
    """What a `Fit` is made of. A saved or pickled one has no objective, since that holds rows."""

    result: Result
    objective: Objective | None
    setup: Setup


@dataclass(frozen=True)
class History:
    """Entry 0 is the start. Entry k has the parameters after `step[k]` steps, with the loss and
    gradient of the batch that this step used.
    """

    step: np.ndarray
    epoch: np.ndarray
    params: dict[str, np.ndarray]
    loss: np.ndarray
    gradient_norm: np.ndarray
    step_norm: np.ndarray
    gradient: dict[str, np.ndarray] | None  # Only for few parameters.
    row_counts: np.ndarray | None  # How often each row was drawn; only with record="all".
    # The loss on held-out rows, at the start and after each epoch; None unless some were held out.
    validation_step: np.ndarray | None = None
    validation_epoch: np.ndarray | None = None
    validation_loss: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.step)

    @classmethod
    def of(cls, result: Result) -> History:
        history, layout = result.solution.history, result.model.parameters
        assert history is not None
        gradient = None if history.gradient is None else layout.named(history.gradient, fixed=0.0)
        validation: tuple[np.ndarray, ...] = ()
        if history.validation is not None:
            step, epoch, loss = history.validation.T
            validation = step.astype(np.int64), epoch, loss
        return cls(
            history.step,
            history.epoch,
            layout.named(history.theta),
            history.loss,
            history.gradient_norm,
            history.step_norm,
            gradient,
            history.row_counts,
            *validation,
        )
