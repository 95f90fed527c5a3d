"""Standard errors and covariance, finished from the sums that a fit kept."""

from functools import cached_property

import numpy as np

from downslope.methods.newton.quadratic import Spectrum
from downslope.methods.solution import Information, Solution
from downslope.problem.model import Model

KINDS = {
    "residuals": "classical, scaled by the residuals",
    "error bars": "classical, from the given error bars",
    "likelihood": "classical, from the likelihood",
    "sandwich": "sandwich (robust)",
}


class Uncertainty:
    """The covariance is `factor @ factor.T`, for the entries that have a finite error.

    An entry's error is NaN where the theory does not apply (on a bound, or away from an optimum),
    and infinite where the data cannot determine it. The columns of `unseen` are the directions
    that the data cannot determine, of length 1 once multiplied by `scale`.
    """

    def __init__(
        self, model: Model, solution: Solution, counted: int, precision: float | None
    ) -> None:
        size, information = len(solution.theta), solution.information
        self.counted, self.outputs = counted, int(np.prod(model.output_shape))
        self.factor = self.unseen = np.zeros((size, 0))
        self.scale = np.ones(size)
        self.held = self.undetermined = np.zeros(size, bool)
        self.kind = information.kind if information else None
        self.why_none = (
            "" if information else solution.no_errors or "the fit did not end at an optimum"
        )
        self.rank, self.residual_variance = 0, np.nan
        self.chi_square: float | None = None
        if information:
            with np.errstate(all="ignore"):
                self._finish(information, precision)

    @property
    def degrees_of_freedom(self) -> int:
        return self.counted * self.outputs - self.rank

    def _finish(self, information: Information, precision: float | None) -> None:
        self.held, self.undetermined = information.held, information.idle & ~information.held
        free = ~self.held & ~information.idle
        root = information.root[:, free]
        spectrum = Spectrum(root, np.linalg.norm(root, axis=0))
        resolved = spectrum.resolved(information.resolution)
        self.rank = int(resolved.sum())
        self.undetermined[free] = spectrum.undetermined(information.resolution)
        inverse = spectrum.right[:, resolved] / spectrum.values[resolved] / spectrum.scale[:, None]

        spare = self.degrees_of_freedom
        self.residual_variance = (
            information.data_loss * self.counted / spare if spare > 0 else np.inf
        )
        if information.kind == "residuals":
            inverse *= np.sqrt(2 * max(self.residual_variance, 0) / self.counted)
        elif information.kind == "likelihood":
            inverse /= np.sqrt(self.counted)
        elif precision is not None and information.kind == "error bars":
            inverse *= np.sqrt(2 / precision)
            self.chi_square = information.data_loss * precision
        else:
            inverse = inverse @ _sandwich_root(information, spectrum.left[:, resolved])
        if spare <= 0 and information.kind in ("residuals", "sandwich"):
            self.undetermined, inverse = ~self.held, np.zeros_like(inverse)
        self.factor = np.zeros((len(free), self.rank))
        self.factor[free] = inverse
        self.scale[free] = spectrum.scale
        redundant = np.zeros((len(free), len(resolved) - self.rank))
        redundant[free] = spectrum.right[:, ~resolved] / spectrum.scale[:, None]
        self.unseen = np.hstack([redundant, np.eye(len(free))[:, information.idle & ~self.held]])
        if information.classes:  # Made to sum to zero over the classes, they are determined.
            self.factor = _centred(self.factor, information.classes)
            self.unseen = _centred(self.unseen, information.classes)
            self.undetermined = np.linalg.norm(self.unseen, axis=1) * self.scale > 1e-3

    def _blanks(self) -> np.ndarray:
        """What to add to an error: zero for those that are finite."""
        return np.where(
            self.held | bool(self.why_none), np.nan, np.where(self.undetermined, np.inf, 0)
        )

    @cached_property
    def errors(self) -> np.ndarray:
        return np.linalg.norm(self.factor, axis=1) + self._blanks()

    @cached_property
    def covariance(self) -> np.ndarray:
        blanks = self._blanks()
        return self.factor @ self.factor.T + blanks + blanks[:, None]


def _sandwich_root(information: Information, directions: np.ndarray) -> np.ndarray:
    bread, meat = (
        directions.T @ each @ directions for each in (information.bread, information.meat)
    )
    if not np.isfinite(bread + meat).all() or np.linalg.eigvalsh(bread).min(initial=1) <= 1e-12:
        return np.full_like(bread, np.nan)
    values, vectors = np.linalg.eigh(meat)
    return np.linalg.solve(bread, vectors * np.sqrt(values.clip(0)))


def _centred(columns: np.ndarray, classes: int) -> np.ndarray:
    by_class = columns.reshape(len(columns) // classes, classes, columns.shape[1])
    return (by_class - by_class.mean(1, keepdims=True)).reshape(columns.shape)
