"""One run of a method on an objective: what watches it, and the result that it ends in."""

import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from downslope.api.progress import StepTable, display_for
from downslope.data.messages import require_whole_number
from downslope.data.threads import checked_threads
from downslope.methods.finish import finish
from downslope.methods.monitor import Monitor
from downslope.methods.solution import ErrorKind, Progress, ResumeState, Run, Solution
from downslope.methods.termination import Ending
from downslope.methods.weighing_priors import count_other_observations, with_priors_weighed
from downslope.problem.names import unknown
from downslope.problem.objective import Objective, updated
from downslope.problem.tracing.untraced import with_recorded_call
from downslope.problem.verification import corrected
from downslope.results.result import Fitted, Result, Setup
lazy from downslope.api.checkpoints import Checkpoints
lazy from downslope.methods.dispersion import with_estimated_alpha
lazy from downslope.methods.sgd.traced_schedules import with_schedule_called
lazy from downslope.problem.blas import one_blas_thread
lazy from downslope.problem.rows.clustered import Clustered, Errors

_MAX_UNTHREADED = 12  # Parameters. BLAS starts no threads for matrices this small.

type Callback = Callable[[Fitted], object]
"""Called after each epoch. A true result ends the run."""


class Running:
    """`setup` has the method, the seed and the kind of errors, among what a fit remembers."""

    def __init__(
        self,
        objective: Objective,
        setup: Setup,
        threads: int | None = None,
        progress: bool | int | None = None,
        callback: Callback | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        _check(setup["method"], setup["seed"], setup["errors"])
        self.given, self.setup, self.callback = objective, setup, callback
        self.objective = objective.for_one_run(checked_threads(threads))
        self.method, self.progress = setup["method"], progress
        self.display = display_for(progress, objective.model)
        self.checkpoints = None if checkpoint is None else Checkpoints(checkpoint)
        self.began = time.perf_counter()

    def finish(self, resume_state: ResumeState | None = None) -> Fitted:
        """Run the method to its end. The solution's status says whether it failed."""
        if self.objective.priors:
            self.given = self.objective = with_priors_weighed(
                self.objective, Run(self.setup["seed"], error_kind(self.setup["errors"]))
            )
        if self.objective.graph.loss.shape_parameters and resume_state is None:
            self.objective = with_estimated_alpha(self.objective, int(self.setup["seed"]))
            model, variables = self.objective.model, self.objective.variables
            self.given = updated(self.given, model=model, variables=variables)
        solution = self._solve(resume_state)
        while self._corrects_a_trace(solution):
            self.display = display_for(self.progress, self.objective.model)
            solution = self._solve(resume_state)
        model, rows = self.objective.model, self.objective.rows
        if model.untraced is not None:
            self.objective.model = with_recorded_call(model, rows, solution.theta)
        fitted = self._fitted(solution)
        if self.checkpoints and not solution.has_failed:
            self.checkpoints.save(fitted)
        return fitted

    def _corrects_a_trace(self, solution: Solution) -> bool:
        """Replace a graph that is wrong at the solution by its function. Return whether any was."""
        if solution.status == "diverged":
            return False
        if objective := corrected(
            self.objective, solution.theta, solution.loss, self.setup.get("gradient", "auto")
        ):
            self.given = self.objective = objective
            return True
        has_rate = hasattr(self.method, "learning_rate")
        if has_rate and (method := with_schedule_called(self.method, solution.steps)):
            self.method = method
            return True
        return False

    def _solve(self, resume_state: ResumeState | None) -> Solution:
        method, errors = self.method, self.setup["errors"]
        if isinstance(self.display, StepTable):
            method = self.display.recording(method)
        run = Run(
            seed=int(self.setup["seed"]),
            error_kind=error_kind(errors),
            on_progress=self._on_progress if self.display or self.checkpoints else None,
            on_epoch=self._on_epoch if self.callback or self.checkpoints else None,
            resume_state=resume_state,
            errors=errors is not None,
        )
        if not self.objective.parameters.size:
            monitor, theta = Monitor(self.objective, run, "none"), np.empty(0)
            return finish(monitor, Ending.ALL_FIXED, theta, self.objective.value(theta))
        history = None
        try:
            if self.objective.parameters.size <= _MAX_UNTHREADED:
                solution = method.minimise(self.objective, run)
            else:
                with one_blas_thread():
                    solution = method.minimise(self.objective, run)
            history = solution.history
        finally:
            if self.display:
                self.display.close(history)
        return solution

    def _on_progress(self, progress: Progress) -> None:
        if self.display:
            self.display.show(progress)
        if self.checkpoints:
            self.checkpoints.offer(lambda: self._fitted(progress.snapshot()), ends_epoch=False)

    def _on_epoch(self, progress: Progress) -> object:
        snapshot = cache(lambda: self._fitted(progress.snapshot()))
        if self.checkpoints:
            self.checkpoints.offer(snapshot, ends_epoch=True)
        return self.callback and self.callback(snapshot())

    def _fitted(self, solution: Solution) -> Fitted:
        return Fitted(self.result(solution), self.given, self.setup)

    def result(self, solution: Solution) -> Result:
        objective = self.objective
        count_other_observations(solution, objective)
        return Result(
            objective.model,
            solution,
            objective.count - (objective.dropped if objective.model.needs_all_rows else 0),
            objective.counted,
            objective.dropped,
            objective.precision,
            passes=objective.visits[0] / objective.count,
            seconds=time.perf_counter() - self.began - objective.engine.compiling[0],
            penalties=objective.penalty.of_user,
        )


def _check(method: object, seed: object, errors: Any) -> None:
    if isinstance(method, type) or not hasattr(method, "minimise"):
        raise TypeError(
            f"method must be ds.Auto(), ds.SGD(rate), ds.Adam() or their like, not {method!r}."
        )
    require_whole_number("seed", seed, 0)
    error_kind(errors)


def error_kind(errors: Errors) -> ErrorKind:
    if isinstance(errors, Clustered):
        return "clustered"
    if errors == "clustered":
        raise ValueError('For clustered errors, name the column: errors=ds.Clustered("school").')
    if errors not in ("auto", "classical", "sandwich", None):
        raise unknown(errors, "errors", "a kind of errors", ["auto", "classical", "sandwich"])
    return errors or "auto"
