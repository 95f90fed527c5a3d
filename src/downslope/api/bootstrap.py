"""The bootstrap: fits of rows, or of whole clusters, drawn with replacement."""

import warnings

import numpy as np

from downslope.api.many.fits import FitMaker, Fits
from downslope.api.many.problems import BLOCK_ROWS
from downslope.api.many.spans import fit_spans
from downslope.data.messages import require_whole_number
from downslope.data.splits.keys import GroupKeys
from downslope.methods.auto import Auto
from downslope.methods.many import Jobs
from downslope.methods.solution import SANDWICHES
from downslope.problem.objective import Objective
from downslope.problem.rows.reading import CLUSTERS, WEIGHTS
from downslope.results.coefficients import Limits, wald_limits
from downslope.results.result import Fitted, Result, Setup
lazy from downslope.plot.subjects import FitLike

RESAMPLES = 2000  # For intervals. Their limits then vary by about 0.06 standard errors.
_MIN_IN_TAIL, _MAX_RESAMPLES = 10, 100_000
_MAX_FAILED = 0.01  # A larger share of resamples without a fit can move a 95% limit.


class Resamples:
    """Draws runs of resamples whenever they are needed, so that memory does not grow with them."""

    def __init__(self, objective: Objective, theta: np.ndarray, seed: int) -> None:
        self.objective, self.theta, self.seed = objective, theta, seed
        columns = objective.rows.columns
        self.rows = np.flatnonzero(columns.get(WEIGHTS, np.ones(objective.count)))
        self.sizes: np.ndarray | None = None  # Of the clusters, by which `rows` are sorted.
        if CLUSTERS in columns:
            codes = columns[CLUSTERS].ravel()[self.rows]
            self.rows = self.rows[np.argsort(codes, kind="stable")]
            self.sizes = np.unique_counts(codes).counts

    def jobs(self, fits: slice) -> Jobs:
        """Return a run of resamples. Its first ones do not depend on how many follow."""
        objective, count = self.objective, fits.stop - fits.start
        for_rows, for_priors = np.random.default_rng([self.seed, fits.start]).spawn(2)
        positions, lengths = self._draw(for_rows, count)
        stops, layout, inputs = np.cumsum(lengths), objective.parameters, {}
        if objective.priors:  # An outside measurement is made again, with its own error.
            shifts = objective.priors.shifts
            inputs[shifts.detail] = for_priors.normal(size=(count, shifts.size))
        starts, low, high = (np.tile(x, (count, 1)) for x in (self.theta, layout.low, layout.high))
        resampled = objective.on(objective.rows.take(positions))
        return Jobs(resampled, np.column_stack([stops - lengths, stops]), starts, low, high, inputs)

    def _draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of one resample after another, and how many each has."""
        units = len(self.rows if self.sizes is None else self.sizes)
        drawn = rng.integers(units, size=(count, units))
        if self.sizes is None:
            return self.rows[drawn.ravel()], np.full(count, units)
        sizes = self.sizes[drawn]
        offsets = np.cumsum(self.sizes)[drawn].ravel() - np.cumsum(sizes)
        return self.rows[np.repeat(offsets, sizes.ravel()) + np.arange(sizes.sum())], sizes.sum(1)


def bootstrap[F: FitLike](
    result: Result,
    objective: Objective,
    setup: Setup,
    count: int,
    seed: int,
    make_fit: FitMaker[F],
) -> Fits[F]:
    """Fit `count` resamples by the default method, each from the fit's parameters."""
    require_whole_number("n", count, 1)
    require_whole_number("seed", seed, 0)
    if objective.model.mixes_rows:
        raise ValueError(
            "The rows depend on one another, through the model or a covariance, so they cannot be "
            'resampled. Use confint(method="profile").'
        )
    if not objective.rows.is_local:
        raise ValueError("The bootstrap needs the rows in memory. Give them as data=.")
    resamples = Resamples(objective, result.solution.theta, int(seed))
    # Robust errors would need passes of their own for each resample.
    errors = None if result.uncertainty.kind in (None, *SANDWICHES) else setup.get("errors", "auto")
    setup = setup | {"method": Auto(), "seed": seed, "errors": errors}
    block = max(BLOCK_ROWS // len(resamples.rows), 1)
    fits = fit_spans(resamples.jobs, int(count), setup, make_fit, block=block)
    fits.index = GroupKeys({"resample": np.arange(count)})
    return fits


def percentile_limits(result: Result, objective: Objective, setup: Setup, level: float) -> Limits:
    """Return the quantiles of each entry, over the resamples that gave it a value."""
    names = list(wald_limits(result, level))
    tail = (1 - level) / 2
    count = max(RESAMPLES, min(round(_MIN_IN_TAIL / tail), _MAX_RESAMPLES))
    fits = bootstrap(result, objective, setup | {"errors": None}, count, 0, Fitted)
    if len(fits.reasons) > _MAX_FAILED * len(fits):
        warnings.warn(
            f"{len(fits.reasons):,} of {len(fits):,} resamples could not be fitted, so the "
            f"intervals may be too narrow. {next(iter(fits.reasons.values()))}",
            RuntimeWarning,
            stacklevel=3,
        )
    values = np.hstack([np.reshape(each, (len(fits), -1)) for each in fits.params.values()])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.nanquantile(values, [tail, 1 - tail], axis=0).tolist()
    return dict(zip(names, zip(low, high, strict=True), strict=True))
