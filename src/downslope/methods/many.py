"""Solves many independent fits together, as the default method would solve each.

Only those that end at a regular minimum are settled here. Each of the others needs its own
attempts and verdict, which the ordinary path gives.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from downslope.methods.auto import Auto
from downslope.methods.errors.dispersion import is_overdispersed, scatter_by_span
from downslope.methods.finish import centred_classes
from downslope.methods.information import (
    active_entries,
    kind_of_errors,
    needs_scatter,
    weights_are_trials,
)
from downslope.methods.plan import Plan, Solver
from downslope.methods.solution import SANDWICHES, Kind, Method, Run
from downslope.methods.starts.many import starts_for_many
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, minimise_many
from downslope.methods.trust_region.iteration import MANY_ROWS
from downslope.problem.objective import MEAN_WEIGHT, Objective
from downslope.problem.rows.error_bars import count_missing_cells
from downslope.problem.rows.reading import WEIGHTS, row_weight


class Totals(NamedTuple):
    """What `Objective` knows about the weights of its rows, for each fit."""

    rows: np.ndarray
    counted: np.ndarray
    mean_weight: np.ndarray
    precision: np.ndarray | None
    has_equal_weights: np.ndarray


@dataclass(frozen=True)
class Jobs:
    """Fits that share an objective's graph. Each array has a row for each fit.

    Attributes:
        spans: The (start, stop) of the fit's rows among the objective's. They may overlap.
        starts: NaN where a start is to be searched for.
        low, high: Where they are equal, the entry is fixed.
        inputs: The fits' own values for some of `Objective.variables`.
    """

    objective: Objective
    spans: np.ndarray
    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)

    def only(self, chosen: np.ndarray) -> Jobs:
        """Return the jobs at which a mask is true."""
        if chosen.all():
            return self
        spans, starts, low, high = (
            x[chosen] for x in (self.spans, self.starts, self.low, self.high)
        )
        inputs = {name: x[chosen] for name, x in self.inputs.items()}
        return Jobs(self.objective, spans, starts, low, high, inputs)

    @cached_property
    def totals(self) -> Totals:
        columns, rows = self.objective.rows.columns, np.diff(self.spans)[:, 0]
        weights = np.asarray(row_weight(columns), float)
        if not weights.ndim:
            return Totals(rows, rows, np.ones(len(rows)), None, np.ones(len(rows), bool))
        total, counted = self._sums(weights), self._sums(weights != 0).astype(int)
        precision = None
        with np.errstate(all="ignore"):
            if self.objective.precision is not None:
                plain = self._sums(columns[WEIGHTS]) if WEIGHTS in columns else rows
                precision = total * counted / plain
            are_equal = self._sums(weights**2) * counted <= total**2 * (1 + 1e-12)
            return Totals(rows, counted, total / rows, precision, are_equal)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(np.append(values, 0.0), self.spans.ravel())[::2]
        return np.where(self.spans[:, 0] < self.spans[:, 1], sums, 0.0)

    @property
    def all_inputs(self) -> dict[str, np.ndarray]:
        return {MEAN_WEIGHT.detail: self.totals.mean_weight, **self.inputs}

    def descend(self, starts: np.ndarray, options: DescentOptions) -> np.ndarray:
        limits, inputs = (self.low, self.high), self.all_inputs
        return minimise_many(self.objective, starts, options, *limits, self.spans, inputs)


class Solved(NamedTuple):
    """The fits that reached a regular minimum. `jobs` are their positions among those given."""

    jobs: np.ndarray
    totals: Totals
    theta: np.ndarray
    loss: np.ndarray
    data_loss: np.ndarray
    inverse_root: np.ndarray  # As in `Information`.
    is_active: np.ndarray
    steps: np.ndarray
    passes: np.ndarray
    kind: Kind
    dispersion: np.ndarray  # As in `Information`, with NaN for None.


def can_solve_together(objective: Objective, method: Method, run: Run) -> bool:
    """Return whether small fits of this objective need nothing but a descent in machine code."""
    if type(method) is not Auto or objective.model.mixes_rows or not objective.parameters.size:
        return False
    if objective.priors or count_missing_cells(objective.rows):  # They change each fit's weights.
        return False
    if objective.graph.loss.shape_parameters:
        return False
    if not objective.engine.compiles((objective.graph.unweighted, objective.penalty.own)):
        return False
    if run.errors and kind_of_errors(objective, run.error_kind) in SANDWICHES:
        return False
    plan = _plan(objective, method, run, 1)
    is_plain = not (plan.smooth_loss or plan.smooth_penalty or plan.patience)
    return is_plain and plan.solvers[0] is Solver.TRUST_REGION and not centred_classes(objective)


def _plan(objective: Objective, method: Auto, run: Run, rows: int) -> Plan:
    return method.plan(replace(objective, spans=np.array([[0, rows]])), run.errors)


def solve_together(jobs: Jobs, method: Auto, run: Run) -> Solved:
    """Descend for every job. It calls none of the user's code, so threads may share the work."""
    totals, objective = jobs.totals, jobs.objective
    free = (jobs.low < jobs.high).sum(1)
    has_spare_rows = totals.counted * objective.graph.prediction.size > free
    is_weighed = (totals.mean_weight > 0) & (totals.mean_weight < np.inf)
    chosen = has_spare_rows & is_weighed & (totals.rows <= MANY_ROWS)
    positions, jobs = np.flatnonzero(chosen), jobs.only(chosen)
    plan = _plan(objective, method, run, int(jobs.totals.rows.max(initial=1)))
    options = DescentOptions(plan.tolerance, plan.max_evaluations)
    if method.steps is not None:
        options = options._replace(max_steps=method.steps)
    outcomes = jobs.descend(_starts(jobs, run.seed), options)

    theta, penalty = np.ascontiguousarray(outcomes["theta"]), objective.penalty
    is_active = active_entries(theta, jobs.low, jobs.high, penalty)
    is_settled = outcomes["is_regular"] & (is_active != outcomes["is_free"]).all(1)
    if run.errors and objective.graph.loss.domain != (-np.inf, np.inf):
        is_settled &= _is_clear_of_boundary(jobs, outcomes)
    dispersion = np.full(len(theta), np.nan)
    if run.errors and not objective.graph.loss.is_quadratic and is_settled.any():
        dispersion[is_settled] = _dispersion(
            jobs.only(is_settled), theta[is_settled], is_active[is_settled], run
        )
        is_settled &= ~np.isnan(dispersion)
    kept = slice(None) if is_settled.all() else is_settled
    totals = jobs.only(is_settled).totals
    theta, loss = theta[kept], outcomes["total"][kept] / totals.rows + penalty.constant
    return Solved(
        positions[kept],
        totals,
        theta,
        loss,
        loss - np.array([penalty.value(each) for each in theta]) if penalty.given else loss,
        outcomes["inverse_root"][kept].mT,
        is_active[kept],
        outcomes["steps"][kept],
        outcomes["evaluations"][kept],
        kind_of_errors(objective, run.error_kind),
        dispersion[kept],
    )


def _dispersion(jobs: Jobs, theta: np.ndarray, active: np.ndarray, run: Run) -> np.ndarray:
    """Return each fit's dispersion, or NaN where its counts are overdispersed."""
    objective, totals = jobs.objective, jobs.totals
    share, trials = totals.counted / totals.rows, np.ones(len(theta))
    if weights_are_trials(objective, run.error_kind):
        trials = totals.mean_weight / share
    if not needs_scatter(objective, run.error_kind):
        return 1 / trials
    sums = scatter_by_span(objective, jobs.spans, theta, jobs.all_inputs, trials * share)
    dof = totals.counted * objective.graph.prediction.size - (~active).sum(1)
    if objective.graph.loss.has_dispersion:
        return sums.e / dof
    return np.where(is_overdispersed(sums, dof), np.nan, 1 / trials)


def _starts(jobs: Jobs, seed: int) -> np.ndarray:
    limits = jobs.low, jobs.high
    return starts_for_many(jobs.objective, jobs.spans, jobs.starts, *limits, jobs.all_inputs, seed)


def _is_clear_of_boundary(jobs: Jobs, outcomes: np.ndarray) -> np.ndarray:
    """Return where the loss is still finite some way beyond Newton's next step."""
    theta = outcomes["theta"]
    beyond = np.clip(theta + 10 * (outcomes["target"] - theta), jobs.low, jobs.high)
    return jobs.descend(beyond, DescentOptions(np.inf, 1, 0))["ending"] != Ending.NOT_FINITE
