"""Runs blocks of fits: together in machine code where it can, and one at a time where not.

Threads only descend. Whatever calls the user's code stays on the calling thread, which also draws
the progress bar and is the one to see Ctrl-C.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from downslope.api.progress import Bar, display_for
from downslope.api.running import Callback, Running, error_kind
from downslope.data.threads import available_threads, checked_threads, in_order
from downslope.methods.many import Jobs, Solved, can_solve_together, solve_together
from downslope.methods.solution import Run
from downslope.problem.calls import users_line
from downslope.problem.objective import Objective
from downslope.problem.verification import corrected
from downslope.results.many.store import FAILED, Results, last_entry
from downslope.results.result import Setup
lazy from downslope.methods.dispersion import with_alpha_of
lazy from downslope.methods.weighing_priors import with_priors_weighed
lazy from downslope.results.many.goodness import measure_all


class FitBlock(NamedTuple):
    """Consecutive fits. Those that `jobs` does not settle are each solved on their own."""

    fits: slice
    jobs: Jobs | None = None
    members: np.ndarray | None = None  # The position of each job among all the fits.


@dataclass
class Runner:
    """Fills in `results`.

    Attributes:
        objective_of: Returns the objective of one fit. An error from it is why that fit failed.
        setup: As for `Running`: the method, the seed and the kind of errors, among others.
    """

    results: Results
    objective_of: Callable[[int], Objective]
    setup: Setup
    threads: int | None = None
    progress: bool | int | None = None
    callback: Callback | None = None

    def __post_init__(self) -> None:
        errors, layout = self.setup["errors"], self.results.model.parameters
        self._run = Run(int(self.setup["seed"]), error_kind(errors), errors=errors is not None)
        display = display_for(self.progress, self.results.model)
        self._bar = display if isinstance(display, Bar) else None
        self._shows_steps = display is not None and self._bar is None
        self._done = 0
        self._checked = np.array([[-np.inf], [-np.inf]]).repeat(layout.size, 1)

    def can_batch(self, objective: Objective) -> bool:
        """Return whether it is worth giving blocks their `jobs`."""
        is_watched = self.callback is not None or self._shows_steps
        return not is_watched and can_solve_together(objective, self.setup["method"], self._run)

    def run(self, blocks: Iterable[FitBlock]) -> None:
        results = self.results
        threads = checked_threads(self.threads) or available_threads()
        try:
            for block, solved, seconds in in_order(self._descend, blocks, threads):
                if solved is not None and len(solved.jobs):
                    assert block.members is not None
                    positions = block.members[solved.jobs]
                    if self._trace_holds(block, solved):
                        results.add_solved(positions, solved, self._run.errors)
                        results.columns["seconds"][positions] = seconds / len(positions)
                self._finish(block.fits)
        finally:
            if self._bar:
                self._bar.close(None)

    def _descend(self, block: FitBlock) -> tuple[FitBlock, Solved | None, float]:
        if block.jobs is None:
            return block, None, 0.0
        began, compiling = time.perf_counter(), block.jobs.objective.engine.compiling
        solved = solve_together(block.jobs, self.setup["method"], self._run)
        return block, solved, time.perf_counter() - began - compiling[0]

    def _trace_holds(self, block: FitBlock, solved: Solved) -> bool:
        """Compare the graphs with the user's functions, at each new extreme of a parameter."""
        jobs, members, theta = block.jobs, block.members, solved.theta
        assert jobs is not None
        assert members is not None
        both = np.stack([theta.T, -theta.T])
        extremes = both.max(2)
        for at in np.unique(both.argmax(2)[extremes > self._checked]):
            job = solved.jobs[at]
            if jobs.inputs:
                objective = self.objective_of(int(members[job]))
            else:
                objective = jobs.objective.on(jobs.objective.rows.take(np.arange(*jobs.spans[job])))
            if corrected(objective, theta[at], solved.loss[at], self.setup.get("gradient", "auto")):
                return False
        self._checked = np.maximum(self._checked, extremes)
        return True

    def _finish(self, fits: slice) -> None:
        """Solve on its own each fit of a block that has neither a result nor a reason yet."""
        results = self.results
        unsolved = fits.start + np.flatnonzero(results.columns["status"][fits] == FAILED)
        left = [each for each in unsolved.tolist() if each not in results.reasons]
        self._advance(fits.stop - fits.start - len(left))
        for position in left:
            try:
                self._solve_alone(position)
            except Exception as error:
                if isinstance(error, ValueError | TypeError):
                    results.reasons[position] = str(error)
                elif users_line(error):
                    results.reasons[position] = f"{type(error).__name__}: {error}"
                else:
                    raise
            self._advance(1)

    def _solve_alone(self, position: int) -> None:
        results, objective = self.results, self.objective_of(position)
        for name in ("counted", "dropped"):
            results.columns[name][position] = getattr(objective, name)
        results.columns["rows"][position] = objective.count
        _require_enough_rows(objective)
        progress = self.progress if self._shows_steps else False
        running = Running(objective, self.setup, self.threads, progress, self.callback)
        result = running.finish().result
        solution = result.solution
        if solution.has_failed:
            results.reasons[position] = f"{solution.verdict[:1].upper()}{solution.verdict[1:]}."
            return
        if getattr(self.setup["method"], "record", None) is None:
            solution.history = last_entry(
                solution.steps, result.passes, solution.loss, solution.theta
            )
        if "low" in results.columns:
            results.set_limits(position, objective.parameters.low, objective.parameters.high)
        for name, values in results.fixed.items():
            values[position] = result.model.parameters.named(solution.theta)[name]
        if result.model.untraced and not results.model.untraced:
            called = result.model
            results.model = replace(
                results.model, untraced=called.untraced, mixes_rows=called.mixes_rows, snapshot=None
            )
        if results.model.untraced and not (results.model.snapshot or results.fixed):
            results.model = replace(results.model, snapshot=result.model.snapshot)
        results.add_result(position, result)

    def _advance(self, fits: int) -> None:
        self._done += fits
        if self._bar:
            self._bar.show_count(self._done, len(self.results))


def as_fitted(
    objective_of: Callable[[int], Objective], results: Results, setup: Setup, position: int
) -> Objective:
    """Return one fit's objective with what the fit estimated: alpha, and the weight of priors."""
    objective = objective_of(position)
    if position in results.reasons:
        return objective
    if objective.priors:
        at_solution = objective.with_parameters(start=results.columns["theta"][position].copy())
        objective = with_priors_weighed(at_solution, Run(error_kind=error_kind(setup["errors"])))
    if objective.graph.loss.shape_parameters:
        objective = with_alpha_of(objective, results.model_of(position).loss)
    return objective


def keep_goodness_of(
    results: Results, blocks: Iterable[FitBlock], objective_of: Callable[[int], Objective]
) -> None:
    """Measure the fits from their rows, in the blocks in which they were solved."""
    batches = ((x.jobs, x.members) for x in blocks if x.jobs is not None and x.members is not None)
    measure_all(results, batches, objective_of)


def _require_enough_rows(objective: Objective) -> None:
    """Refuse a fit whose values would be arbitrary. One with levels may not use them all."""
    layout, model = objective.parameters, objective.model
    free = int((layout.low < layout.high).sum())
    is_exempt = objective.penalty.given or model.levels or model.loss.target == "none"
    if objective.counted * objective.graph.prediction.size < free and not is_exempt:
        raise ValueError(f"There are too few rows: {objective.counted} for {free} parameters.")
