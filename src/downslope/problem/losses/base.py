"""`Loss`: the traits by which solvers and statistics know a loss."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np


@dataclass(frozen=True)
class Loss:
    """What a fit needs to know of a loss. A new one needs only `__call__`."""

    name: ClassVar[str]
    target: ClassVar[Literal["numbers", "counts", "two classes", "classes", "none"]] = "numbers"
    is_likelihood: ClassVar[bool] = False  # A negative log-likelihood, with nothing left to scale.
    of_residual: ClassVar[bool] = False  # It depends on prediction − y alone.
    is_quadratic: ClassVar[bool] = False  # In the prediction.
    is_convex: ClassVar[bool] = True  # Known to be so in the prediction, and to have a lower bound.
    # The change in a prediction that matters, where the loss fixes it and the target does not.
    prediction_scale: ClassVar[float | None] = None
    # The predictions at which it is defined. Where that is limited, they are on the scale of y.
    domain: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    # Whether y's variance is `variance(mean)` times a factor that the residuals must estimate.
    has_dispersion: ClassVar[bool] = False
    predicts_mean: ClassVar[bool] = True  # The prediction is on the scale of y, with no link.
    class_boundary: ClassVar[float] = 0.0  # The prediction that divides two classes.

    def __call__(self, prediction: Any, y: Any) -> Any:
        raise NotImplementedError

    def mean(self, prediction: Any) -> Any:
        """Return the prediction on the scale of y: the inverse of the link function."""
        return prediction

    def variance(self, mean: Any) -> Any:
        """Return y's variance at a dispersion and weight of 1, or None if the loss implies none."""

    def deviance(self, prediction: Any, y: Any) -> Any:
        """Return the unit deviance, or None if the loss is not that of a distribution."""

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        """Return y's log-likelihood with all its constants, or None if the loss has none.

        `precision` is the row's weight over the dispersion: 1/sigma², trials, or an exposure.
        """

    def of_mean(self) -> Loss:
        """Return the same distribution's loss for a model that gives the mean."""
        return self

    def for_graph(self) -> Self:
        """Return the loss with its `run_time_inputs` as variables of the graph."""
        return self

    @property
    def run_time_inputs(self) -> dict[str, float]:
        """The values of its shape parameters, by the names of their variables."""
        return {}

    @property
    def shape_parameters(self) -> int:
        """How many fields of its own a fit estimates."""
        return 0

    @property
    def needs_positive_target(self) -> bool:
        return False

    @property
    def quantile(self) -> float | None:
        """The quantile of y that the loss fits, if it fits one."""
        return None

    @property
    def score_variance(self) -> float | None:
        """The variance of the loss's derivative at the truth, if that is known beforehand."""
        return None

    @property
    def min_loss_for_errors(self) -> float:
        """If it is zero within a margin, the total loss that errors need for each parameter."""
        return 0.0

    @property
    def smoothing_width(self) -> float:
        """If it is a piecewise linear loss with rounded corners, their width."""
        return 0.0

    def curvature(self, prediction: Any, y: Any) -> Any:
        """Return a substitute for the second derivative, or None to use that itself."""

    def probability(self, prediction: Any) -> Any:
        raise TypeError(f"The {self.name} loss gives no probabilities.")

    def __str__(self) -> str:
        return self.name if not vars(self) else repr(self)
