"""Runs the iteration for one job after another, and keeps the outcomes. A routine."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from downslope.methods.termination import Ending
from downslope.methods.trust_region.iteration import Evaluator, Traits, TrustRegion
from downslope.methods.trust_region.quadratic import PRECISE_EIGENVALUE
from downslope.methods.trust_region.subproblem import norm

LOG_ROWS = 64
_LIMITS = struct.Struct("ddqq")
MIN_SENSITIVITY = 1e-140  # The square of less has lost digits to underflow.


@lru_cache(64)
def job_type(size: int) -> np.dtype:
    """Return the record that says what one descent is to do."""
    return np.dtype(
        [
            *((name, float) for name in ("tolerance", "first_radius")),
            *((name, int) for name in ("max_steps", "max_evaluations")),
            *((name, float, size) for name in ("start", "low", "high")),
        ]
    )


@lru_cache(64)
def outcome_type(size: int, is_dense: bool = True) -> np.dtype:
    """Return the record of how one descent ended, with the fields of its last `QuadraticModel`.

    `target` and `reduction` belong to Newton's step from there. It `is_regular` if it converged
    where the sums determine every parameter, with digits to spare. Then, over the entries that
    `is_free`, the mean objective's Hessian has the inverse `inverse_root.T @ inverse_root`.
    """
    return np.dtype(
        [
            *((name, int) for name in ("ending", "steps", "evaluations", "count")),
            *((name, float) for name in ("total", "dispersion", "magnitude", "noise")),
            *((name, float) for name in ("curvature", "inflation", "decrement", "reduction")),
            *((name, float, size) for name in ("theta", "target", "sensitivity")),
            *(
                (name, float, (size if is_dense else 0, size))
                for name in ("hessian", "inverse_root")
            ),
            *((name, bool, size) for name in ("is_free", "is_unused", "is_diverging")),
            *((name, bool) for name in ("is_exact", "is_regular")),
        ],
        align=True,
    )


@lru_cache(64)
def _no_bounds(size: int) -> tuple[float, ...]:
    return (-np.inf,) * size + (np.inf,) * size


class Batch:
    """Room for `capacity` jobs. `log` has the last call's steps, as `Monitor.extend` takes them."""

    def __init__(self, evaluator: Evaluator, traits: Traits, size: int, capacity: int) -> None:
        self.solver = TrustRegion(evaluator, traits, size)
        self.jobs = np.zeros(capacity, job_type(size))
        self.outcomes = np.zeros(capacity, outcome_type(size, len(evaluator.model.hessian) > 0))
        self.l1 = np.zeros(size)  # Of the mean objective.
        self.log = np.zeros((LOG_ROWS, 5 + 2 * size))
        columns = [
            (name, float) for name in ("step", "epoch", "loss", "gradient_norm", "step_norm")
        ]
        vectors = [(name, float, size) for name in ("theta", "gradient")]
        self.entries = self.log.view([*columns, *vectors])[:, 0]
        self.logged = np.zeros(1, int)
        self.ending = Ending.CONVERGED
        # NumPy moves records field by field, in the time that a small fit takes.
        self._job_bytes, self._outcome_bytes = (
            self.jobs.view(np.uint8).data,
            self.outcomes[:1].view(np.uint8),
        )
        self._whole_job = struct.Struct(f"{_LIMITS.format}{3 * size}d")
        self.first_outcome = self.outcomes[0]
        self._vectors = [self.jobs[name][0] for name in ("start", "low", "high")]

    def set_first_job(
        self,
        limits: tuple[float, float, int, int],
        start: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
    ) -> None:
        """Set the fields of `job_type`, in their order."""
        _LIMITS.pack_into(self._job_bytes, 0, *limits)
        self._vectors[0][:], self._vectors[1][:], self._vectors[2][:] = start, low, high

    def set_unbounded_job(
        self, limits: tuple[float, float, int, int], start: Sequence[float]
    ) -> bool:
        """Set the first job, or return False if the start is not all numbers."""
        try:
            self._whole_job.pack_into(self._job_bytes, 0, *limits, *start, *_no_bounds(len(start)))
        except struct.error:
            return False
        return True

    def copy_log(self) -> np.ndarray:
        return self.log[: self.logged.item()].copy()

    def copy_first_outcome(self) -> np.void:
        outcomes: np.ndarray = np.frombuffer(self._outcome_bytes.copy(), self.outcomes.dtype)
        return outcomes[0]

    def run(self, first: int, stop: int, iterations: int, resume: int) -> int:
        """Work on jobs `first` to `stop` for so many iterations, and return the first unfinished.

        With `resume`, it goes on with that one where the last call paused.
        """
        if not resume:
            self.ending = Ending.CONVERGED
        solver, job = self.solver, first
        self.logged[0] = 0
        for _ in range(iterations):
            steps = solver.steps
            if self.ending != Ending.RUNNING:
                steps = -1
                self._start(job)
            else:
                self.ending = solver.iterate()
            if solver.steps > steps and self.logged[0] < LOG_ROWS:
                self._log_step()
            if self.ending == Ending.RUNNING and self._is_spent(job):
                solver.solve_newton()
                self.ending = Ending.STEP_LIMIT
            if self.ending != Ending.RUNNING:
                self._store_outcome(job)
                job += 1
                if job == stop:
                    return job
        if self.ending == Ending.RUNNING:
            self._store_progress(job)
        return job

    def _start(self, number: int) -> None:
        job, solver = self.jobs[number], self.solver
        count = solver.evaluator.select(number, job["low"] == job["high"])
        solver.subproblem.constrain(job["low"], job["high"], count * self.l1)
        solver.tolerance = job["tolerance"]
        self.ending = solver.start(job["start"], job["first_radius"])

    def _is_spent(self, number: int) -> bool:
        job, solver = self.jobs[number], self.solver
        if solver.singular_steps >= solver.evaluator.max_singular_steps:
            return True
        return solver.steps >= job["max_steps"] or solver.evaluations >= job["max_evaluations"]

    def _log_step(self) -> None:
        if self.ending == Ending.NOT_FINITE:
            return
        entry, solver = self.entries[self.logged[0]], self.solver
        model = solver.evaluator.model
        entry["step"], entry["loss"] = solver.steps, model.total / model.count
        entry["epoch"] = solver.evaluations if solver.steps > 0 else 0
        entry["theta"][:], entry["gradient"][:] = model.theta, model.gradient / model.count
        entry["gradient_norm"] = norm(entry["gradient"])
        entry["step_norm"] = norm(solver.step) if solver.steps > 0 else 0.0
        self.logged[0] += 1

    def _store_progress(self, number: int) -> None:
        outcome, solver = self.outcomes[number], self.solver
        model = solver.evaluator.model
        outcome["ending"], outcome["count"] = self.ending, model.count
        outcome["steps"], outcome["evaluations"] = solver.steps, solver.evaluations
        outcome["theta"][:], outcome["total"] = model.theta, model.total
        outcome["dispersion"], outcome["noise"] = model.dispersion, model.noise
        outcome["curvature"] = model.curvature
        outcome["is_exact"], outcome["is_regular"] = solver.evaluator.is_exact, False

    def _store_outcome(self, number: int) -> None:
        self._store_progress(number)
        outcome, solver, subproblem = self.outcomes[number], self.solver, self.solver.subproblem
        model = solver.evaluator.model
        if self.ending == Ending.NOT_FINITE:
            outcome["theta"][:], outcome["total"] = self.jobs[number]["start"], np.inf
            outcome["dispersion"], outcome["noise"], outcome["magnitude"] = 0.0, 0.0, 0.0
            return
        outcome["magnitude"], outcome["inflation"] = model.magnitude, model.inflation
        outcome["decrement"], outcome["reduction"] = solver.decrement, solver.newton_reduction
        outcome["target"][:], outcome["sensitivity"][:] = subproblem.target, model.sensitivity
        outcome["hessian"][:] = model.hessian
        outcome["inverse_root"][:] = model.inverse_root * (np.sqrt(model.count) / model.scale)
        outcome["is_free"][:], outcome["is_unused"][:] = subproblem.free, model.is_unused
        outcome["is_diverging"][:] = solver.is_diverging
        is_weak = has_no_effect(model.theta, model.sensitivity, model.dispersion)
        outcome["is_regular"] = (
            self.ending == Ending.CONVERGED
            and model.shift == 0
            and model.inflation * PRECISE_EIGENVALUE < 1
            and not (is_weak & (subproblem.low < subproblem.high)).any()
        )


def has_no_effect(theta: np.ndarray, sensitivity: np.ndarray, dispersion: float) -> np.ndarray:
    """Return the entries that hardly touch the predictions, as those of a peak beyond the data."""
    is_faint = (abs(theta) * sensitivity < 1e-8 * np.sqrt(dispersion)) & (theta != 0)
    return is_faint | (sensitivity < MIN_SENSITIVITY)
