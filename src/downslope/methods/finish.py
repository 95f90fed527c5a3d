"""Turns a solver's last point and its ending into a solution, with its verdict and errors."""

from collections.abc import Sequence

import numpy as np

from downslope.data.messages import listing
from downslope.methods.first_order_errors import with_errors_if_at_optimum
from downslope.methods.information import (
    TOO_MANY,
    has_too_many_parameters,
    information_at,
    information_at_limit,
)
from downslope.methods.monitor import Monitor
from downslope.methods.solution import FlatHistory, Information, Solution
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

_MAX_NAMES = 6  # In a verdict.
_NO_OPTIMUM = "the fit did not end at an optimum"
_WHY_NO_ERRORS = {
    Ending.ALL_FIXED: "nothing was fitted",
    Ending.UNBOUNDED: "there is no finite optimum",
}


def finish(
    monitor: Monitor,
    ending: Ending,
    theta: np.ndarray,
    loss: float,
    *,
    information: Information | None = None,
    no_errors: str = "",
    notes: Sequence[str] = (),
    first_order: bool = False,
    history: FlatHistory | None = None,
    names: Sequence[str] = (),
    **details: object,
) -> Solution:
    """Return the solution at `theta`, where the objective on all rows is `loss`.

    Another solver can go on with the same monitor.

    Args:
        information: The sums for standard errors, if the solver has them. Otherwise a fit that
            converged makes a pass for them.
        no_errors: Why there can be no errors, if the solver knows of a reason.
        first_order: Whether the solver never tests for a minimum. Its point is left as it is, and
            gets errors only if it proves to be within a standard error of one.
        history: In place of the monitor's, from a solver whose compiled loop keeps its own.
        names: The parameters that diverge, for `UNBOUNDED`.
        details: The other fields of the ending's message.
    """
    objective, run, monitor.ending = monitor.objective, monitor.run, ending
    classes = 0 if first_order else centred_classes(objective)
    if classes:
        theta = centre_classes(theta, classes)
    if ending is Ending.UNBOUNDED:
        has_classes = "classes" in objective.graph.loss.target
        details["cause"] = "The classes can be separated;" if has_classes else "Perhaps"
        details["names"] = listing(list(names), _MAX_NAMES)
    solution = Solution(
        theta,
        loss,
        ending.status,
        ending.message(steps=monitor.steps, **details),
        monitor.method_name,
        monitor.steps,
        history or monitor.history(theta, loss),
        notes=list(notes),
    )
    if not run.errors:
        solution.no_errors = "none were asked for"
    elif no_errors:
        solution.no_errors = no_errors
    elif has_too_many_parameters(objective):
        solution.no_errors = TOO_MANY
    elif information is not None:
        solution.information = information
    elif ending is Ending.CONVERGED:
        with np.errstate(all="ignore"):
            solution.information = information_at(
                _in_float64(objective), theta, loss, run.error_kind
            )
    elif first_order and ending.status in ("stopped", "budget"):
        return with_errors_if_at_optimum(solution, objective, run.error_kind)
    else:
        if ending is Ending.UNBOUNDED:
            diverging = np.isin(objective.model.entry_names(), names)
            solution.information = information_at_limit(
                _in_float64(objective), theta, loss, run.error_kind, diverging
            )
        if not solution.information:
            solution.no_errors = _WHY_NO_ERRORS.get(ending, _NO_OPTIMUM)
    if classes and solution.information:
        solution.information.classes = classes
    return solution


def centred_classes(objective: Objective) -> int:
    """Return the number of classes over which coefficients are centred, or zero if they are not.

    Softmax ignores a shift that all classes share. Where nothing else decides that shift, a
    formula's linear model is reported with coefficients that sum to zero over the classes.
    """
    graph, layout, penalty = objective.graph, objective.parameters, objective.penalty
    if graph.loss.target != "classes":
        return 0
    is_constrained = layout.is_bounded or layout.fixed or penalty.has_l1 or penalty.own_slopes
    is_from_formula = all(each.role != "own" for each in layout.declared)
    if is_constrained or not is_from_formula or not structure_of(graph).is_linear:
        return 0
    return graph.prediction.size


def centre_classes(values: np.ndarray, classes: int) -> np.ndarray:
    """Subtract from each run of `classes` entries along the first axis the mean of that run."""
    by_class = values.reshape(len(values) // classes, classes, *values.shape[1:])
    return (by_class - by_class.mean(1, keepdims=True)).reshape(values.shape)


def _in_float64(objective: Objective) -> Objective:
    if objective.engine.dtype is np.float64:
        return objective
    return objective.on(objective.rows, dtype=np.float64)
