"""Standard errors and covariance, finished from the sums that a fit kept."""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import scipy

from downslope.methods.finish import centre_classes
from downslope.methods.solution import Information, Kind, Solution
from downslope.methods.trust_region.whitening import Spectrum
from downslope.problem.model import Model
from downslope.problem.parameters import uniform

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
        self.counted, self.outputs = counted, math.prod(model.output_shape)
        self.factor = self.unseen = _nothing(size, 0)
        self.scale = uniform(1.0, size)
        self.held = self.undetermined = _nothing(size)
        self.kind = information.kind if information else None
        self.why_none = (
            "" if information else solution.no_errors or "the fit did not end at an optimum"
        )
        self.rank, self.residual_variance = 0, np.nan
        self.chi_square: float | None = None
        self.is_regular = False  # Every entry has a finite error.
        if information:
            self._finish(information, precision)

    @property
    def degrees_of_freedom(self) -> int:
        return self.counted * self.outputs - self.rank

    @cached_property
    def entry_dof(self) -> np.ndarray:
        """For each entry, the degrees of freedom of its interval's t. Infinite for the normal."""
        return uniform(self.t_degrees, len(self.scale))

    @property
    def t_degrees(self) -> float:
        """Those of the t distribution for intervals: infinite unless the noise was estimated."""
        spare = self.degrees_of_freedom
        return spare if self.kind == "residuals" and spare > 0 else np.inf

    def cannot_determine(self, slopes: np.ndarray) -> np.ndarray:
        """Return where the data leave open a quantity whose gradient is on the last axis."""
        if self.degrees_of_freedom <= 0 and self.kind in ("residuals", "sandwich"):
            return (slopes[..., self.undetermined] != 0).any(-1)
        return lengths(slopes @ self.unseen) > 1e-5 * lengths(slopes / self.scale)

    def _finish(self, information: Information, precision: float | None) -> None:
        inverse, directions = information.inverse_root, None
        if inverse is None:
            inverse, directions = self._invert(information)
        self.rank = inverse.shape[1]
        spare = self.degrees_of_freedom
        self.residual_variance = (
            information.data_loss * self.counted / spare if spare > 0 else np.inf
        )
        if spare <= 0 and information.kind in ("residuals", "sandwich"):
            self.undetermined, self.factor = ~self.held, np.zeros_like(inverse)
            return
        kind, data_loss = information.kind, information.data_loss
        if kind == "sandwich":
            self.factor = inverse @ _sandwich_root(information, directions)
        else:
            self.factor = inverse * classical_scale(kind, data_loss, spare, self.counted, precision)
        if precision is not None and kind == "error bars":
            self.chi_square = data_loss * precision
        self.is_regular = directions is None
        if information.classes:  # Made to sum to zero over the classes, they are determined.
            self.factor = centre_classes(self.factor, information.classes)
            self.unseen = centre_classes(self.unseen, information.classes)
            self.undetermined = np.linalg.norm(self.unseen, axis=1) * self.scale > 1e-3

    def _invert(self, information: Information) -> tuple[np.ndarray, np.ndarray]:
        """Return the root's pseudo-inverse over the free entries, and its resolved directions."""
        assert information.root is not None
        self.held, self.undetermined = information.held, information.idle & ~information.held
        free = ~self.held & ~information.idle
        root = information.root[:, free]
        spectrum = Spectrum(root, np.hypot.reduce(root, axis=0))
        resolved = spectrum.resolved(information.resolution)
        self.undetermined[free] = spectrum.undetermined(information.resolution)
        self.scale = np.ones(len(free))
        self.scale[free] = spectrum.scale
        directions = np.zeros((len(free), len(resolved)))
        directions[free] = spectrum.right / spectrum.scale[:, None]
        unused = np.eye(len(free))[:, information.idle & ~self.held]
        self.unseen = np.hstack([directions[:, ~resolved], unused])
        return directions[:, resolved] / spectrum.values[resolved], spectrum.left[:, resolved]

    def _blanks(self) -> np.ndarray:
        """What to add to an error: zero for those that are finite."""
        return np.where(
            self.held | bool(self.why_none), np.nan, np.where(self.undetermined, np.inf, 0)
        )

    @cached_property
    def errors(self) -> np.ndarray:
        errors = np.hypot.reduce(self.factor, axis=1, initial=0.0)  # Squares might overflow.
        return errors if self.is_regular else errors + self._blanks()

    @cached_property
    def covariance(self) -> np.ndarray:
        if self.is_regular:
            return self.factor @ self.factor.T
        blanks = self._blanks()
        with np.errstate(all="ignore"):
            return self.factor @ self.factor.T + blanks + blanks[:, None]


def scaled_by_residuals(inverse_root: Any, loss: Any, degrees_of_freedom: Any) -> Any:
    """Return the factor of least squares' covariance, s²·(JᵀJ)⁻¹, from the mean loss's Hessian."""
    return inverse_root * (2 * abs(loss) / degrees_of_freedom) ** 0.5


def classical_scale(kind: Kind, data_loss: Any, spare: Any, counted: Any, precision: Any) -> Any:
    """Return what turns an inverse root of the Hessian into a root of the covariance.

    The numbers may be arrays, with an entry for each of many fits.
    """
    if kind == "residuals":
        return scaled_by_residuals(1.0, data_loss, spare)
    return (2 / precision) ** 0.5 if kind == "error bars" else counted**-0.5


def critical_value(level: float, dof: np.ndarray | float) -> Any:
    """Return how many standard errors an interval reaches to each side."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}.")
    return scipy.special.stdtrit(dof, (1 + level) / 2)


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the norms along the last axis, even of vectors whose squares overflow."""
    with np.errstate(all="ignore"):
        norms = np.asarray(np.sqrt(np.einsum("...i,...i", vectors, vectors)))
    extreme = ~((norms > 1e-150) & (norms < 1e150))
    norms[extreme] = np.hypot.reduce(vectors[extreme], axis=-1, initial=0.0)
    return norms


@lru_cache(64)
def _nothing(*shape: int) -> np.ndarray:
    """Return a read-only array of False."""
    return np.broadcast_to(False, shape)


def _sandwich_root(information: Information, directions: np.ndarray | None) -> np.ndarray:
    bread, meat = information.bread, information.meat
    assert bread is not None
    assert meat is not None
    if not (np.isfinite(bread).all() and np.isfinite(meat).all()):
        return np.full((len(bread if directions is None else directions.T),) * 2, np.nan)
    if directions is not None:
        bread, meat = directions.T @ bread @ directions, directions.T @ meat @ directions
    if np.linalg.eigvalsh(bread).min(initial=1) <= 1e-12:
        return np.full_like(bread, np.nan)
    values, vectors = np.linalg.eigh(meat)
    return np.linalg.solve(bread, vectors * np.sqrt(values.clip(0)))
