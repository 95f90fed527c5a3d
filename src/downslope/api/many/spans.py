"""Many fits of one objective, each on its own span of rows or within its own bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from downslope.api.many.fits import FitMaker, Fits
from downslope.api.many.runner import FitBlock, Runner, as_fitted, keep_goodness_of
from downslope.data.splits.keys import GridKeys
from downslope.methods.many import Jobs
from downslope.problem.objective import Objective
from downslope.results.many.store import Results
from downslope.results.result import Setup
lazy from downslope.plot.subjects import FitLike


def fit_spans[F: FitLike](
    jobs_for: Callable[[slice], Jobs],
    count: int,
    setup: Setup,
    make_fit: FitMaker[F],
    *,
    block: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Fits[F]:
    """Make `count` fits, each as `ds.fit` would with this `setup`, and key them by position.

    Args:
        jobs_for: Returns the jobs of a run of `block` fits. It is asked again when a fit's rows
            are needed again, and must give the same ones. By default there is one run.
    """
    block = block or count
    ranges = [slice(first, min(first + block, count)) for first in range(0, count, block)]
    jobs_of = lru_cache(2)(lambda number: jobs_for(ranges[number]))

    def objective_of(position: int) -> Objective:
        return own_objective(jobs_of(position // block), position % block)

    first = jobs_of(0).objective
    results, layout = Results.blank(first.model, count, first.penalty.of_user), first.parameters
    runner = Runner(results, objective_of, setup, threads, progress)
    fitted = partial(as_fitted, objective_of, results, setup)

    def blocks() -> Iterator[FitBlock]:
        for number, fits in enumerate(ranges):
            jobs = jobs_of(number)
            if (jobs.low != layout.low).any() or (jobs.high != layout.high).any():
                results.set_limits(fits, jobs.low, jobs.high)
            members = np.arange(fits.start, fits.stop)
            yield FitBlock(fits, jobs if runner.can_batch(jobs.objective) else None, members)

    def measure() -> None:
        keep_goodness_of(results, blocks(), fitted)

    runner.run(blocks())
    return Fits(make_fit, results, GridKeys((count,), 1), setup, fitted, measure)


def own_objective(jobs: Jobs, job: int) -> Objective:
    """Return the objective of one job, on its own rows and with its own start and bounds."""
    objective, layout, totals = jobs.objective, jobs.objective.parameters, jobs.totals
    start, stop = jobs.spans[job]
    if stop - start < objective.rows.count:
        objective = objective.on(objective.rows.take(np.arange(start, stop)))
    if not 0 < totals.mean_weight[job] < math.inf:
        raise ValueError("The weights are all zero." if stop > start else "The data has no rows.")
    starts, low, high = (
        layout.named(each[job], 0.0) for each in (jobs.starts, jobs.low, jobs.high)
    )
    moving = [name for name in layout.places if name not in layout.fixed]
    init = {x: np.ma.masked_invalid(starts[x]) for x in moving if not np.isnan(starts[x]).all()}
    bounds = {x: (low[x], high[x]) for x in moving if np.isfinite([low[x], high[x]]).any()}
    own = layout.with_values(init, bounds, layout.fixed)
    return replace(
        objective,
        model=replace(objective.model, parameters=own),
        mean_weight=float(totals.mean_weight[job]),
        counted=int(totals.counted[job]),
        precision=None if totals.precision is None else float(totals.precision[job]),
        variables={**objective.variables, **{name: x[job] for name, x in jobs.inputs.items()}},
    )
