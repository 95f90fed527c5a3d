"""One run of a method on an objective: what watches it, and the fit that it ends in."""

import os
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from downslope.api.checkpoints import Checkpoints
from downslope.api.fit import Fit, FitError, UnboundedWarning
from downslope.api.progress import StepTable, display_for
from downslope.data.threads import checked_threads
from downslope.methods.finish import finish
from downslope.methods.monitor import Monitor
from downslope.methods.sgd.step import with_schedule_called
from downslope.methods.solution import ErrorKind, Progress, ResumeState, Run, Solution
from downslope.methods.termination import Ending
from downslope.methods.weighing_priors import count_other_observations, with_priors_weighed
from downslope.problem.blas import one_blas_thread
from downslope.problem.links import link_advice
from downslope.problem.names import unknown
from downslope.problem.objective import Objective, updated
from downslope.problem.rows.clustered import Clustered, Errors
from downslope.problem.tracing.untraced import with_recorded_call
from downslope.problem.verification import corrected
from downslope.results.result import Result
from downslope.results.summary import headline
lazy from downslope.methods.dispersion import with_estimated_alpha

_MAX_UNTHREADED = 12  # Parameters. BLAS starts no threads for matrices this small.


class Running:
    """`setup` has the method, the seed and the kind of errors, among what a fit remembers."""

    def __init__(
        self,
        objective: Objective,
        setup: dict[str, Any],
        threads: int | None = None,
        progress: bool | int | None = None,
        callback: Callable[[Fit], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        _check(setup["method"], setup["seed"], setup["errors"])
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of the fit, not {callback!r}.")
        self.given, self.setup, self.callback = objective, setup, callback
        # A copy of its own, so that fits of one problem can run side by side.
        engine = updated(objective.engine, threads=checked_threads(threads), compiling=[0.0])
        self.objective = updated(objective, engine=engine, visits=[0], passes={})
        self.method, self.progress = setup["method"], progress
        self.display = display_for(progress, objective.parameters)
        self.checkpoints = None if checkpoint is None else Checkpoints(checkpoint)
        self.began = time.perf_counter()

    def finish(self, resume_state: ResumeState | None = None) -> Fit:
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
            self.display = display_for(self.progress, self.objective.parameters)
            solution = self._solve(resume_state)
        model, rows = self.objective.model, self.objective.rows
        if model.untraced is not None:
            self.objective.model = with_recorded_call(model, rows, solution.theta)
        fit = self._as_fit(solution)
        if fit.status in ("diverged", "failed"):
            raise FitError(" ".join([headline(fit.result), *link_advice(model)]), fit)
        if self.checkpoints:
            fit.save(self.checkpoints.path)
        if fit.status == "unbounded":
            warnings.warn(headline(fit.result), UnboundedWarning, stacklevel=4)
        return fit

    def _corrects_a_trace(self, solution: Solution) -> bool:
        """Whether a graph differs from its function at the solution; that is called from now on."""
        if solution.status == "diverged":
            return False
        if objective := corrected(
            self.objective, solution.theta, solution.loss, self.setup.get("gradient", "auto")
        ):
            self.given = self.objective = objective
            return True
        if method := with_schedule_called(self.method, solution.steps):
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
            self.checkpoints.offer(lambda: self._as_fit(progress.snapshot()), ends_epoch=False)

    def _on_epoch(self, progress: Progress) -> Any:
        snapshot = cache(lambda: self._as_fit(progress.snapshot()))
        if self.checkpoints:
            self.checkpoints.offer(snapshot, ends_epoch=True)
        return self.callback and self.callback(snapshot())

    def _as_fit(self, solution: Solution) -> Fit:
        return Fit(self.result(solution), self.given, self.setup)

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


def _check(method: Any, seed: Any, errors: Any) -> None:
    if isinstance(method, type) or not hasattr(method, "minimise"):
        raise TypeError(
            f"method must be ds.Auto(), ds.SGD(rate), ds.Adam() or their like, not {method!r}."
        )
    if not isinstance(seed, (int, np.integer)) or seed < 0:
        raise ValueError(f"seed must be a whole number from 0 up, not {seed!r}.")
    error_kind(errors)


def error_kind(errors: Errors) -> ErrorKind:
    if isinstance(errors, Clustered):
        return "clustered"
    if errors == "clustered":
        raise ValueError('For clustered errors, name the column: errors=ds.Clustered("school").')
    if errors not in ("auto", "classical", "sandwich", None):
        raise unknown(errors, "errors", "a kind of errors", ["auto", "classical", "sandwich"])
    return errors or "auto"
