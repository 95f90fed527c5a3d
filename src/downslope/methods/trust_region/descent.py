"""Runs the trust-region iteration from one start or from many, in machine code where it can."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from downslope.data.rows import Rows
from downslope.methods.history import EPOCH, STEP
from downslope.methods.monitor import Monitor
from downslope.methods.termination import Ending
from downslope.methods.trust_region.batch import LOG_ROWS, Batch, outcome_type
from downslope.methods.trust_region.compiled import MAX_SIZE, Program, program_for
from downslope.methods.trust_region.evaluators import (
    BlockEvaluator,
    ExactEvaluator,
    Freeze,
    SubsampledEvaluator,
    evaluator_for,
    is_extreme,
)
from downslope.methods.trust_region.iteration import Traits, traits_of
from downslope.methods.trust_region.quadratic import PRECISE_EIGENVALUE
from downslope.methods.trust_region.whitening import PLAIN_RESOLUTION, square_root
from downslope.problem.engines import can_compile
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

_MAX_NATIVE_WORK = (
    1 << 25
)  # Operations in one evaluation: about a millisecond. More would repay threads.
_WORK_PER_CALL = 1 << 26  # Some hundredths of a second, after which Python sees Ctrl-C.
_MAX_WHITENED = 200  # Evaluations. They take Python a hundred times as long.
_ENDINGS = tuple(Ending)


class DescentOptions(NamedTuple):
    """What one descent is to do."""

    tolerance: float  # For the Newton decrement, in standard errors.
    max_evaluations: int
    max_steps: int = sys.maxsize
    max_visits: float = np.inf  # The whole fit's budget: where `Objective.visits` must stop.
    first_radius: float = 0.1  # Of the start's own length. A longer step often leaves its valley.
    exact: bool = False  # The exact Hessian, in place of the Gauss-Newton matrix.
    native: bool = True  # Whether machine code may steer the steps too.
    freeze: Freeze | None = None  # Finds entries to leave alone for a step.

    @property
    def limits(self) -> tuple[float, float, int, int]:
        """The first fields of a job."""
        return self.tolerance, self.first_radius, self.max_steps, self.max_evaluations


class Outcome:
    """How one descent ended. `record` has the fields of `batch.outcome_type`."""

    __slots__ = (
        "ending",
        "evaluator",
        "has_own_hessian",
        "is_regular",
        "objective",
        "record",
        "theta",
        "total",
    )

    def __init__(
        self, record: np.void, objective: Objective, evaluator: ExactEvaluator | None = None
    ) -> None:
        self.record, self.objective, self.evaluator = record, objective, evaluator
        self.ending, self.is_regular = _ENDINGS[record["ending"]], bool(record["is_regular"])
        self.theta: np.ndarray = record["theta"]
        self.total = float(record["total"])
        self.has_own_hessian = not isinstance(evaluator, SubsampledEvaluator)  # Of all its rows.

    @property
    def loss(self) -> float:
        return self.total / self.objective.count

    @property
    def dispersion(self) -> float:
        return self.record["dispersion"]

    def extended_to(self, objective: Objective, loss: float) -> Self:
        """Make this the outcome for an objective that its own stood in for."""
        for name in ("dispersion", "noise", "reduction"):
            self.record[name] *= objective.count / self.objective.count
        self.objective, self.total, self.has_own_hessian = objective, loss * objective.count, False
        self.evaluator = None
        return self

    def root(self) -> tuple[np.ndarray, float]:
        """Return a square root of the total's Hessian, and the resolution of its spectrum."""
        if self.evaluator:
            return self.evaluator.root()
        return square_root(self.record["hessian"], self.record["sensitivity"]), PLAIN_RESOLUTION


def minimise(
    objective: Objective, theta: np.ndarray, options: DescentOptions, monitor: Monitor | None = None
) -> Outcome:
    """Descend from `theta`. Machine code hands over to Python to whiten, or to freeze entries."""
    program = program_of(objective, options)
    if program is not None:
        outcome, would_freeze = _minimise_natively(program, objective, theta, options, monitor)
        if would_freeze:
            theta, steps = outcome.theta, options.max_steps - int(outcome.record["steps"])
            return minimise(
                objective, theta, options._replace(max_steps=steps, native=False), monitor
            )
        if outcome.is_regular or program.is_exact or not needs_whitening(outcome):
            return outcome
        left = options.max_evaluations - int(outcome.record["evaluations"]) + 20
        left = left if is_extreme(outcome.theta).any() else min(left, _MAX_WHITENED)
        options = options._replace(max_evaluations=left)
        # A linear model starts afresh, since rounding has moved it along the flat directions.
        theta = theta if structure_of(objective.graph).is_linear else outcome.theta
    return minimise_with(evaluator_for(objective, options.exact), theta, options, monitor)


def _minimise_natively(
    program: Program,
    objective: Objective,
    theta: np.ndarray,
    options: DescentOptions,
    monitor: Monitor | None,
) -> tuple[Outcome, bool]:
    """Return the outcome, and whether it was cut short where entries are to be frozen."""
    solver = program.solver_for(objective, is_single=True)
    solver.set_rows(objective.count, objective.spans)
    batch, freeze, would_freeze = solver.batch, options.freeze, False

    def run_until_frozen(first: int, stop: int, iterations: int, resume: int) -> int:
        nonlocal would_freeze
        finished, model = solver.run(first, stop, iterations, resume), solver.evaluator.model
        if freeze and batch.logged[0]:
            dispersion = batch.first_outcome["dispersion"]
            would_freeze = bool(freeze(model, dispersion, solver.rows_by_entry).any())
        return stop if would_freeze else finished

    run, iterations = solver.run, min(_WORK_PER_CALL // program.work(objective.count), LOG_ROWS)
    if freeze and not program.is_exact:
        run, iterations = run_until_frozen, 1
    outcome = _run(batch, run, objective, theta, options, monitor, iterations)
    solver.release()
    return outcome, would_freeze and outcome.ending not in (Ending.CALLBACK, Ending.PLATEAU)


def minimise_at_once(
    program: Program,
    rows: Rows,
    start: Sequence[float],
    options: DescentOptions,
    inputs: Mapping[str, np.ndarray | float],
) -> tuple[np.void, np.ndarray] | None:
    """Return the outcome and log of an unbounded descent, if one call takes it to a regular end.

    `inputs` must hold all that the program takes besides the rows and theta.
    """
    solver = program.solver(rows.columns, is_single=True)
    batch = solver.batch
    for name, place in solver.inputs.items():
        place[...] = inputs[name]
    solver.set_rows(rows.count)
    has_ended = batch.set_unbounded_job(options.limits, start) and solver.run(0, 1, LOG_ROWS, 0)
    is_regular = has_ended and batch.first_outcome["is_regular"]
    found = (batch.copy_first_outcome(), batch.copy_log()) if is_regular else None
    solver.release()
    return found


def minimise_with(
    evaluator: ExactEvaluator,
    theta: np.ndarray,
    options: DescentOptions,
    monitor: Monitor | None = None,
    is_too_slow: Callable[[float, float], bool] | None = None,
) -> Outcome:
    """Descend in Python. It stalls if two decrements in a row show that it `is_too_slow`."""
    objective, evaluator.freeze = evaluator.objective, options.freeze
    traits = _traits(objective, evaluator.is_exact)
    if isinstance(evaluator, SubsampledEvaluator):  # Its model is never exact.
        traits = traits._replace(is_quadratic=False)
    batch = Batch(evaluator, traits, len(theta), 1)
    solver = batch.solver

    def run(first: int, stop: int, iterations: int, resume: int) -> int:
        finished = batch.run(first, stop, iterations, resume)
        if (
            is_too_slow
            and not finished
            and is_too_slow(solver.previous_decrement, solver.decrement)
        ):
            batch.outcomes["ending"], finished = Ending.STALLED, stop
        return finished

    with np.errstate(all="ignore"):
        return _run(batch, run, objective, theta, options, monitor, 1, evaluator)


def _run(
    batch: Batch,
    run: Callable[[int, int, int, int], int],
    objective: Objective,
    theta: np.ndarray,
    options: DescentOptions,
    monitor: Monitor | None,
    iterations: int,
    evaluator: ExactEvaluator | None = None,
) -> Outcome:
    """Run one job, and pause every so many iterations to tell the monitor of its steps."""
    layout, count, visits = objective.parameters, objective.count, objective.visits
    tolerance, evaluations, steps, max_visits, radius, *_ = options
    first_visit, first_step = visits[0], 0
    if max_visits < first_visit + evaluations * count:
        evaluations = int(max_visits - first_visit) // count
    if monitor:
        steps, first_step = min(steps, monitor.steps_left), monitor.steps
        iterations = 1 if monitor.is_watched else iterations
    batch.set_first_job((tolerance, radius, steps, evaluations), theta, layout.low, layout.high)
    _set_penalty(batch, objective)
    finished, resume, interruption = 0, False, Ending.RUNNING
    while not (finished or interruption):
        finished, resume = run(0, 1, iterations, resume), True
        if evaluator is None:
            visits[0] = first_visit + count * int(batch.first_outcome["evaluations"])
        if monitor:
            log, all_rows = batch.copy_log(), monitor.objective.count
            if first_visit or count != all_rows:
                log[:, STEP] += first_step
                log[:, EPOCH] = (
                    (first_visit + count * log[:, EPOCH]) / all_rows * (log[:, STEP] > 0)
                )
            interruption = monitor.extend(log, count == all_rows)
    outcome = Outcome(batch.copy_first_outcome(), objective, evaluator)
    if interruption is Ending.CALLBACK or not finished:
        outcome.ending, outcome.is_regular = interruption, False
    return outcome


def minimise_many(
    objective: Objective,
    starts: np.ndarray,
    options: DescentOptions,
    low: np.ndarray | None = None,
    high: np.ndarray | None = None,
    spans: np.ndarray | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """Descend from each row of `starts`, on plain sums, and return an array of `outcome_type`.

    Several threads may call it at once. Its outcomes do not depend on how the jobs are grouped.

    Args:
        low, high: Bounds in place of the objective's: one row for all, or one for each start.
            Where they are equal the entry is fixed, and must start at that value.
        spans: For each start, the (start, stop) of its rows. By default all of them.
        inputs: For each start, its own values of some of `Objective.variables` or of the mean
            weight, by name, with the starts on the first axis.
    """
    layout, inputs, (count, size) = objective.parameters, inputs or {}, starts.shape
    low = np.broadcast_to(layout.low if low is None else low, starts.shape)
    high = np.broadcast_to(layout.high if high is None else high, starts.shape)
    spans = np.broadcast_to([0, objective.count], (count, 2)) if spans is None else spans
    has_blocks = size > MAX_SIZE and isinstance(
        evaluator_for(objective, options.exact), BlockEvaluator
    )
    outcomes = np.zeros(count, outcome_type(size, not has_blocks))
    longest = int((spans[:, 1] - spans[:, 0]).max(initial=1))
    program = program_of(objective, options, longest) if objective.spans is None else None
    solver = program and program.solver_for(objective, is_single=False)
    first = 0
    run: Callable[[int, int, int, int], int]
    while first < count:
        if solver and program:
            batch, run = solver.batch, solver.run
            block = slice(first, min(first + len(batch.jobs), count))
            solver.set_jobs(spans[block], {name: each[block] for name, each in inputs.items()})
            iterations = _WORK_PER_CALL // program.work(longest)
        else:
            block, iterations = slice(first, first + 1), sys.maxsize
            own = _job(objective, spans[first], {name: x[first] for name, x in inputs.items()})
            evaluator = evaluator_for(own, options.exact, whiten=False)
            batch = Batch(evaluator, _traits(own, evaluator.is_exact), size, 1)
            run = batch.run
        jobs = batch.jobs[: block.stop - first]
        for name in ("tolerance", "first_radius", "max_steps", "max_evaluations"):
            jobs[name] = getattr(options, name)
        jobs["start"], jobs["low"], jobs["high"] = starts[block], low[block], high[block]
        _set_penalty(batch, objective)
        with np.errstate(all="ignore"):
            done = run(0, len(jobs), iterations, False)
            while done < len(jobs):
                done = run(done, len(jobs), iterations, True)
        # As bytes, since NumPy copies records field by field.
        outcomes[block].view(np.uint8)[:], first = batch.outcomes[:done].view(np.uint8), block.stop
    if solver:
        solver.release()
        objective.visits[0] += int(outcomes["evaluations"] @ (spans[:, 1] - spans[:, 0]))
    return outcomes


def _job(objective: Objective, span: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Objective:
    is_whole = span[1] - span[0] == objective.count
    spans = objective.spans if is_whole else np.array([span])
    return replace(objective, spans=spans, variables={**objective.variables, **inputs})


def _set_penalty(batch: Batch, objective: Objective) -> None:
    penalty = objective.penalty
    if penalty.given:
        batch.l1[:] = penalty.l1
        batch.solver.is_penalised[:] = (penalty.l1 + penalty.l2 > 0) | bool(penalty.own_slopes)


def program_of(objective: Objective, options: DescentOptions, rows: int = 0) -> Program | None:
    """Return the program that solves for so many of the objective's rows, if machine code can."""
    size, engine = objective.parameters.size, objective.engine
    is_at_hand = objective.rows.is_local and (objective.spans is None or not objective.calls_python)
    if not (options.native and engine.native and size <= MAX_SIZE and is_at_hand and can_compile()):
        return None
    program = program_for(objective, options.exact or objective.graph.loss.target == "none")
    is_small = program and program.work(rows or objective.count) <= _MAX_NATIVE_WORK
    return program if is_small else None


def _traits(objective: Objective, is_exact: bool) -> Traits:
    return traits_of(objective.graph, is_exact, bool(objective.penalty.own_slopes))


def needs_whitening(outcome: Outcome) -> bool:
    if outcome.ending in (Ending.CALLBACK, Ending.PLATEAU, Ending.UNBOUNDED):
        return False
    is_finite = outcome.ending is not Ending.NOT_FINITE
    is_ill_conditioned = is_finite and outcome.record["inflation"] * PRECISE_EIGENVALUE >= 1
    return is_ill_conditioned or bool(is_extreme(outcome.theta).any())
