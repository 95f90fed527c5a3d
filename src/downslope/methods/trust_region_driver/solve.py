"""One fit by the trust-region method: its start, its attempts, its verdict and its errors."""

from typing import Any

import numpy as np

from downslope.methods.finish import finish
from downslope.methods.information import (
    has_too_many_parameters,
    information_at,
    information_at_limit,
)
from downslope.methods.monitor import Monitor
from downslope.methods.plan import Plan
from downslope.methods.solution import ErrorKind, Information, Solution
from downslope.methods.starts.multistart import find_start
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import Outcome
from downslope.methods.trust_region.iteration import MANY_ROWS
from downslope.methods.trust_region_driver import diagnosis
from downslope.methods.trust_region_driver.recovery import Attempts
from downslope.problem.objective import Objective

NAME = "Auto: trust-region Gauss-Newton steps"


@np.errstate(all="ignore")
def solve(objective: Objective, monitor: Monitor, plan: Plan) -> Solution:
    if objective.engine.dtype is not np.float64:  # Sums of products need the digits.
        objective = objective.on(objective.rows, dtype=np.float64)
    monitor.method_name = NAME + " on growing random batches" if plan.samples else NAME
    monitor.patience = plan.patience
    attempts = Attempts(objective, monitor, plan, find_start(objective, monitor.run.seed))
    outcome = attempts.run()
    details = {} if outcome.is_regular else _diagnose(attempts, outcome)
    return conclude(attempts.objective, monitor, outcome, notes=attempts.notes, **details)


def conclude(objective: Objective, monitor: Monitor, outcome: Outcome, **details: Any) -> Solution:
    """Return the solution that an outcome gives, with its errors. `details` are for `finish`."""
    theta, loss = _last_point(objective, monitor, outcome)
    if (
        outcome.ending in (Ending.CONVERGED, Ending.NOISE)
        and monitor.run.errors
        and not has_too_many_parameters(objective)
    ):
        details |= _errors(objective, outcome, theta, loss, monitor.run.error_kind)
    return finish(monitor, outcome.ending, theta, loss, **details)


def _diagnose(attempts: Attempts, outcome: Outcome) -> dict:
    """Settle the ending of an irregular outcome, and return the details of its message."""
    objective, plan, ending = attempts.objective, attempts.plan, outcome.ending
    if ending is Ending.NOT_FINITE:
        raise objective.not_finite_error(attempts.start)
    if ending is Ending.UNBOUNDED:
        names = np.array(objective.model.entry_names())
        return {"names": names[outcome.record["is_diverging"]].tolist()}
    is_stuck = ending in (Ending.CONVERGED, Ending.STALLED, Ending.STEP_LIMIT)
    if not (is_stuck and attempts.monitor.steps_left) or outcome.is_regular:
        return {}
    # The minimum of a smoothed loss may well be a level stretch.
    if ending is Ending.CONVERGED and not plan.smooth_loss and diagnosis.has_no_slope(outcome):
        outcome.ending = Ending.NO_EFFECT
    elif shift := diagnosis.column_to_shift(outcome):
        outcome.ending = Ending.ILL_CONDITIONED
        source = objective.model.definition.sources[shift[0]]
        return {"column": source.column, "offset": f"{shift[1]:.10g}"}
    return {}


def _last_point(
    objective: Objective, monitor: Monitor, outcome: Outcome
) -> tuple[np.ndarray, float]:
    """Return the solution and its true loss."""
    if outcome.objective is not objective:
        return outcome.theta, objective.value(outcome.theta)
    if (beyond := after_last_step(outcome)) is None:
        return outcome.theta, outcome.loss
    monitor.steps += min(monitor.steps_left, 1)
    return beyond


def after_last_step(outcome: Outcome) -> tuple[np.ndarray, float] | None:
    """Return the point and the loss one step beyond an outcome, if that step is to be taken.

    Where passes are costly the tolerance is loose, and Newton's last step is taken without one: it
    is so short, or the objective so nearly quadratic, that the loss which it predicts is exact.
    """
    record, objective = outcome.record, outcome.objective
    is_loose = objective.count > MANY_ROWS or (outcome.is_regular and objective.calls_python)
    is_worth_a_step = outcome.ending is Ending.CONVERGED and is_loose
    if not (is_worth_a_step and outcome.has_own_hessian) or record["reduction"] > 0.01 * abs(
        outcome.total
    ):
        return None
    return record["target"], float(outcome.total - record["reduction"]) / objective.count


def _errors(
    objective: Objective, outcome: Outcome, theta: np.ndarray, loss: float, kind: ErrorKind
) -> dict[str, Information | str | None]:
    """Return the `information` for `finish`, or else `no_errors`, the reason for having none."""
    if outcome.objective.penalty is not objective.penalty:
        return {"no_errors": "the penalty has corners"}
    if not _is_at_boundary(objective, outcome):
        return {"information": information_at(objective, theta, loss, kind, outcome)}
    if information := information_at_limit(objective, theta, loss, kind):
        return {"information": information}
    return {"no_errors": "the model reaches its limit at some row; a bound would avoid that"}


def _is_at_boundary(objective: Objective, outcome: Outcome) -> bool:
    if objective.graph.loss.domain == (-np.inf, np.inf):
        return False
    # Against the boundary the curvature is so large that every step looks negligible.
    layout, step = objective.parameters, outcome.record["target"] - outcome.theta
    beyond = np.clip(outcome.theta + 10 * step, layout.low, layout.high)
    return outcome.objective is not objective or not np.isfinite(objective.value(beyond))
