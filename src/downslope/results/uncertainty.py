"""Standard errors and covariance, finished from the sums that a fit kept."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
lazy import scipy.special

from downslope.graph.tracer import Traced
from downslope.methods.finish import centre_classes
from downslope.methods.solution import GroupedInverse, Information, Kind, Solution
from downslope.problem.model import Model
from downslope.problem.parameters.layout import uniform
lazy from downslope.methods.errors.inverse import pseudo_inverse

type Numbers = np.ndarray | float

KINDS: dict[Kind, str] = {
    "residuals": "classical, scaled by the residuals",
    "error bars": "classical, from the given error bars",
    "likelihood": "classical, from the likelihood",
    "dispersion": "classical, scaled by the estimated dispersion",
    "overdispersed": "from the likelihood, widened for overdispersion",
    "pooled": "classical, for residuals of one distribution",
    "sandwich": "sandwich (robust)",
    "clustered": "clustered",
}
ONLY_SHARED = (
    "Among so many groups, only the shared parameters get robust errors; "
    'errors="classical" gives errors for all.'
)
_NEED_NO_SPARE_ROWS = ("error bars", "likelihood")


class Uncertainty:
    """The covariance is `factor @ factor.T`, for the entries that have a finite error.

    Among very many groups, each adds a block of its own, as `group_variance` shows.

    An entry's error is NaN where the theory does not apply (on a bound, or away from an optimum),
    and infinite where the data cannot determine it.

    Attributes:
        rank: How many parameters the data determine.
        dispersion: A row of mean weight has this times the loss's variance function as variance.
        null_space: Its columns are the directions that the data cannot determine, of length 1 once
            multiplied by `scale`.
        is_active, is_at_limit: As in `Information`.
        is_withheld: The groups' entries, where only the shared ones have a sandwich.
        is_regular: Whether every entry has a finite error.
    """

    def __init__(
        self, model: Model, solution: Solution, counted: int, precision: float | None
    ) -> None:
        size, information = len(solution.theta), solution.information
        self.model, self.information, self.counted = model, information, counted
        self.solution = solution
        is_one_observation = model.loss.target in ("classes", "none")
        self.outputs = 1 if is_one_observation else math.prod(model.output_shape)
        self.factor = self.null_space = _nothing(size, 0)
        self.scale = uniform(1.0, size)
        self.is_active = self.is_at_limit = self.is_withheld = self.undetermined = _nothing(size)
        self.groups: GroupedInverse | None = None
        self.kind: Kind | None = None
        self.why_none, self.dispersion, self.is_regular = "", math.nan, False
        self.chi_square: float | None = None
        if information:
            self._finish(information, precision)
        else:
            self.why_none = solution.no_errors or "the fit did not end at an optimum"
            self.rank = int(np.count_nonzero(model.parameters.low < model.parameters.high))

    @property
    def dof(self) -> int:
        """The residual degrees of freedom."""
        return self.counted * self.outputs + self.solution.extra_observations - self.rank

    @property
    def noise_dof(self) -> float:
        """Those from which the rows' noise is estimated: all but the priors' share."""
        return self.dof - self.solution.prior_redundancy

    @property
    def lacks_spare_rows(self) -> bool:
        """Whether the errors need the rows' scatter, and the fit leaves none."""
        return (
            self.kind is not None and self.kind not in _NEED_NO_SPARE_ROWS and self.noise_dof < 1e-6
        )

    @cached_property
    def entry_dof(self) -> np.ndarray:
        """For each entry, the degrees of freedom of its interval's t. Infinite for the normal."""
        if self.information and self.information.dof is not None:
            return self.information.dof
        shapes = self.model.loss.shape_parameters  # Their estimates, too, rest on the scatter.
        dof = self.noise_dof - shapes
        is_estimated = (shapes or self.kind not in _NEED_NO_SPARE_ROWS) and dof > 0
        return uniform(float(dof) if is_estimated else np.inf, len(self.scale))

    @property
    def has_one_dof(self) -> bool:
        return bool((self.entry_dof == self.entry_dof[:1]).all())

    def mixed_dof[T: (np.ndarray, Traced)](self, slopes: T) -> T:
        """Return Welch's mean of the entries' degrees of freedom, by their shares in a variance."""
        shares = (slopes * lengths(self.factor)) ** 2 + np.finfo(float).tiny ** 0.5
        return shares.sum(-1) / (shares @ (1 / self.entry_dof))

    def dof_of(self, slopes: np.ndarray) -> np.ndarray:
        """Return the t's degrees of freedom for quantities with these gradients (last axis)."""
        if self.has_one_dof:
            return np.full(slopes.shape[:-1], self.entry_dof.min(initial=np.inf))
        return self.mixed_dof(slopes)

    def cannot_determine(self, slopes: np.ndarray) -> np.ndarray:
        """Return where the data leave open a quantity with these gradients, along the last axis."""
        if self.lacks_spare_rows or self.groups:
            return (slopes[..., self.undetermined] != 0).any(-1)
        return lengths(slopes @ self.null_space) > 1e-5 * lengths(slopes / self.scale)

    def reaches_null_space(self, slopes: Traced) -> Traced:
        """As `cannot_determine` for a dense Hessian, but as part of a graph."""
        directions = self.null_space if self.null_space.size else np.zeros((len(self.scale), 1))
        unresolved = ((slopes @ directions) ** 2).sum(-1)
        return unresolved > 1e-10 * ((slopes / self.scale) ** 2).sum(-1)

    def group_variance[T: (np.ndarray, Traced)](self, slopes: T) -> T:
        """Return what the groups' own blocks add to the variance of these gradients' quantities."""
        assert self.groups is not None
        entries = np.minimum(self.groups.entries, len(self.scale) - 1)
        return ((slopes[..., entries][..., None] * self.groups.roots).sum(-2) ** 2).sum(-1).sum(-1)

    def _finish(self, information: Information, precision: float | None) -> None:
        inverse, directions = information.inverse_root, None
        if grouped := information.grouped:
            inverse, self.undetermined = grouped.factor, grouped.undetermined
            self.is_active = information.is_active
        elif inverse is None:
            self.is_active = information.is_active
            inverse, directions, self.null_space, self.scale, self.undetermined = pseudo_inverse(
                information
            )
        self.rank, kind = grouped.rank if grouped else inverse.shape[1], information.kind
        self.dispersion = self._dispersion(information, precision)
        if information.dof is not None and (reason := self._why_too_few_rows(information)):
            self.why_none = reason
            return
        self.kind = kind
        if self.lacks_spare_rows:
            self.undetermined, self.factor = ~self.is_active, np.zeros_like(inverse)
            return
        if information.meat is not None:
            self.factor = inverse @ _sandwich_root(information, directions)
            if grouped:
                self.groups, self.is_withheld = grouped, ~grouped.is_shared
        else:
            scale = classical_scale(
                kind,
                information.data_loss,
                self.noise_dof,
                self.counted,
                precision,
                self.dispersion,
            )
            self.factor = inverse * scale
            self.groups = grouped and replace(grouped, roots=grouped.roots * scale)
        if precision is not None and self.model.loss.is_quadratic:
            self.chi_square = information.data_loss * precision + self.solution.prior_chi_square
        self.is_regular = directions is None and information.is_at_limit is None and not grouped
        if information.is_at_limit is not None:
            self.is_at_limit = information.is_at_limit
            self.undetermined = self.undetermined & ~self.is_at_limit
        if information.classes:  # Made to sum to zero over the classes, they are determined.
            self.factor = centre_classes(self.factor, information.classes)
            self.null_space = centre_classes(self.null_space, information.classes)
            self.undetermined = np.linalg.norm(self.null_space, axis=1) * self.scale > 1e-3

    def _dispersion(self, information: Information, precision: float | None) -> float:
        if information.dispersion is not None:
            return information.dispersion
        if not self.model.loss.is_quadratic:
            return 1.0
        if precision is not None:
            return self.counted / precision
        return (
            information.data_loss * self.counted / self.noise_dof
            if self.noise_dof > 0
            else math.inf
        )

    def _why_too_few_rows(self, information: Information) -> str:
        """Return why no interval could be trusted, or nothing if one can."""
        loss = self.model.loss
        needed_loss = (self.rank + 1) * loss.min_loss_for_errors
        if needed_loss and information.data_loss * self.counted < needed_loss:
            return "too few rows lie beyond the margin, within which the loss is zero"
        quantile = loss.quantile
        if quantile is None:
            return ""
        needed = math.ceil(round((self.rank + 1) / min(quantile, 1 - quantile), 6))
        if self.counted * self.outputs >= needed:
            return ""
        return f"too few rows lie beyond the {quantile:g} quantile; errors need {needed:,} in all"

    def _blanks(self) -> np.ndarray:
        """Return what to add to each error: zero for those that are finite."""
        has_none = self.is_active | self.is_at_limit | self.is_withheld | bool(self.why_none)
        return np.where(has_none, np.nan, np.where(self.undetermined, np.inf, 0))

    @cached_property
    def errors(self) -> np.ndarray:
        errors = np.hypot.reduce(self.factor, axis=1, initial=0.0)  # Squares might overflow.
        if self.groups:
            own = np.zeros(len(errors) + 1)
            own[self.groups.entries] = lengths(self.groups.roots)
            errors = np.hypot(errors, own[:-1])
        return errors if self.is_regular else errors + self._blanks()

    @cached_property
    def covariance(self) -> np.ndarray:
        if self.is_regular:
            return self.factor @ self.factor.T
        blanks = self._blanks()
        with np.errstate(all="ignore"):
            return self.factor @ self.factor.T + blanks + blanks[:, None]


def scaled_by_residuals(inverse_root: Numbers, loss: Numbers, dof: Numbers) -> np.ndarray:
    """Return the factor of least squares' covariance, s²·(JᵀJ)⁻¹, from the mean loss's Hessian."""
    size: Any = abs(loss)  # To mypy, the absolute value of a union is an object.
    return inverse_root * (2 * size / dof) ** 0.5


def classical_scale(
    kind: Kind,
    data_loss: Numbers,
    dof: Numbers,
    counted: Numbers,
    precision: Numbers | None,
    dispersion: Numbers,
) -> Numbers:
    """Return what turns an inverse root of the Hessian into a root of the covariance.

    The numbers may be arrays, with an entry for each of many fits.
    """
    if kind == "residuals":
        return scaled_by_residuals(1.0, data_loss, dof)
    if kind == "error bars" and precision is not None:
        return (2 / precision) ** 0.5
    return (dispersion / counted) ** 0.5


def critical_value(level: float, dof: Numbers) -> np.ndarray:
    """Return how many standard errors a two-sided interval reaches to each side."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}.")
    return scipy.special.stdtrit(dof, (1 + level) / 2)


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the norms along the last axis, even of vectors whose squares overflow."""
    with np.errstate(all="ignore"):
        norms = np.asarray(np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=float)))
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
