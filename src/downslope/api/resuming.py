"""Goes on from a fit, on the same rows or on others."""

import copy
from dataclasses import fields, replace
from typing import Any

import numpy as np

from downslope.api.running import Running, error_kind
from downslope.data.threads import reading_with
from downslope.methods.history import thinned
from downslope.methods.kmeans.lloyd import Lloyd
from downslope.methods.kmeans.model import NearestCentre
from downslope.methods.sgd.rules import Descent
from downslope.methods.solution import FlatHistory, Run, Solution
from downslope.methods.weighing_priors import with_priors_weighed
from downslope.problem.objective import Objective, loss_sums
from downslope.problem.options import Options
from downslope.problem.rows.reading import TARGET
from downslope.results.goodness import check_same_loss, for_one_pass
from downslope.results.objectives import objective_of
from downslope.results.recipes import absent_from, described
from downslope.results.result import Fitted, Result, Setup

# Settings of a method that can change while its momenta and averages carry on.
_FREE = ("learning_rate", "batch_size", "sampling", "epochs", "steps", "stop", "record")
_MAX_ENTRIES, _MAX_CELLS = 2048, 1 << 20  # Of a thinned history, however often it is resumed.


def resume(
    fit: Fitted,
    data: object,
    changes: dict[str, Any],
    budget: tuple[int | None, int | None],
    **watching: Any,
) -> Fitted:
    """Go on from a fit.

    `changes` replace entries of the fit's setup; `budget` is in epochs and in steps.
    """
    if not fit.setup:
        raise TypeError("This fit does not know how it was made. Give its params as init instead.")
    setup, solution = dict(fit.setup), fit.result.solution
    if isinstance(fit.result.model.definition, NearestCentre) and not solution.resume_state:
        setup["method"] = Lloyd("init")  # From these centres, and not from new ones.
    setup |= {name: value for name, value in changes.items() if value is not None}
    _require_whole(setup)
    resume_state = (
        solution.resume_state if _is_same_rule(setup["method"], fit.setup["method"]) else None
    )
    is_unfinished = solution.status == "running" and isinstance(setup["method"], Descent)
    if resume_state and is_unfinished and budget == (None, None):
        budget = None, max(resume_state.last_step - resume_state.step, 0)
    setup["method"] = _with_budget(setup["method"], *budget)
    with reading_with(watching["threads"]):
        objective = _objective(fit, data, setup)
    return _Resumed(fit.result, objective, setup, **watching).finish(resume_state)


def fitted_objective(fit: Fitted, data: object, rows: dict[str, Any]) -> Objective:
    """Return the objective that the fit minimised. `data` must hold the rows that it had."""
    for name in rows.keys() - {"y", "weights", "sigma", "sigma_x", "trials", "loss", "penalty"}:
        raise TypeError(f"{name!r} is not a keyword that a fit can lack.")
    if data is None:
        if fit.objective is None or rows:
            raise ValueError("This needs the rows that were fitted, so give them as data=.")
        return _unchanged(fit.result, fit.objective)
    setup: Setup = {"y": None} | fit.setup | {"method": None, "gradient": "auto"} | rows
    _require_whole(setup)
    objective, theta = _objective(fit, data, setup), fit.result.solution.theta
    if objective.priors:
        objective = with_priors_weighed(objective, Run(error_kind=error_kind(setup["errors"])))
    check_same_loss(fit.result, objective, objective.value(theta) - objective.penalty.value(theta))
    return objective


def _unchanged(result: Result, objective: Objective) -> Objective:
    """Return a fit's own objective, unless the user's arrays, which it shares, were overwritten."""
    if result.solution.status == "converged":
        nodes, theta = loss_sums(objective.graph, False), result.solution.theta
        (total,) = for_one_pass(objective, nodes).sums(nodes)(theta)
        loss, kept = total / objective.count, result.solution.loss - objective.penalty.value(theta)
        y = objective.rows.scattered(16).columns.get(TARGET, np.zeros(1))
        # Where large terms cancel, rounding alone moves the loss by more than the check allows.
        if not np.isclose(loss, kept, rtol=0.01, atol=1e-8 * y.var()):
            check_same_loss(result, objective, float(loss))
    return objective


def _require_whole(setup: Setup) -> None:
    for name, value in setup.items():
        for absent in absent_from(value):
            raise TypeError(
                f"A fit keeps no rows, and a saved one no code, so this one lacks {absent}. "
                f"To go on, give `{name}` again."
            )


def objective_on(
    fit: Fitted, data: object, rows: dict[str, Any], unneeded: tuple[str, ...] = ()
) -> Objective:
    """Return the fit's own objective, or the same one on `data`, without its penalty.

    `rows` replace the fit's y, weights, error bars and trials. The `unneeded` are left out.
    """
    for name in rows.keys() - {"y", "weights", "sigma", "sigma_x", "trials"}:
        raise TypeError(f"{name!r} is not one of weights, sigma, sigma_x and trials.")
    given = {name: value for name, value in rows.items() if value is not None}
    if data is None:
        if fit.objective is None or given:
            reason = "They go with other rows" if given else "A saved fit keeps no rows"
            raise ValueError(f"{reason}, so give `data`.")
        return _unchanged(fit.result, fit.objective)
    left_out = dict.fromkeys([*unneeded, "penalty", "priors", "clusters"])
    setup = {"y": None} | fit.setup | left_out | {"loss": fit.result.model.loss} | given
    for name in ("y", "weights", "sigma", "sigma_x", "trials"):
        for absent in absent_from(setup.get(name)):
            raise TypeError(f"The fit did not keep {absent}, so give `{name}` again.")
    return _objective(fit, data, setup | {"gradient": "auto"})


def _is_same_rule(method: object, earlier: object) -> bool:
    first, second = described(method), described(earlier)
    for description in (first, second):
        for name in _FREE if isinstance(description, dict) else ():
            description.get("settings", {}).pop(name, None)
    return first == second


def _with_budget(method: object, epochs: int | None, steps: int | None) -> Any:
    if epochs is None and steps is None:
        return method
    if not isinstance(method, Descent):
        raise ValueError(
            "This fit's method sets its own budget. Leave out epochs and steps, or give a "
            "hand-set method such as ds.Adam(0.01)."
        )
    checked, method = Descent(1.0, epochs=epochs, steps=steps), copy.copy(method)
    method.epochs, method.steps = checked.epochs, checked.steps
    return method


def _objective(fit: Fitted, data: object, setup: Setup) -> Objective:
    options = {each.name: setup[each.name] for each in fields(Options) if each.name in setup}
    return objective_of(fit.result, data, setup["y"], dtype=fit.result.model.dtype, **options)


class _Resumed(Running):
    """Its results count the earlier work too."""

    def __init__(self, earlier: Result, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.earlier = earlier

    def result(self, solution: Solution) -> Result:
        earlier, result = self.earlier, super().result(solution)
        if earlier.solution.history is not None and solution.history is not None:
            thins = getattr(self.setup["method"], "record", None) is None
            history = _joined(earlier.solution.history, solution.history, thins)
            result.solution = replace(solution, history=history, steps=int(history.step[-1]))
        result.passes += earlier.passes
        result.seconds += earlier.seconds
        return result


def _joined(first: FlatHistory, second: FlatHistory, thins: bool) -> FlatHistory:
    """Join two histories. The second may count its steps from zero."""
    shift = first.step[-1] - second.step[0], first.epoch[-1] - second.epoch[0]
    second = replace(second, step=second.step + shift[0], epoch=second.epoch + shift[1])
    steps = np.concatenate([first.step, second.step[1:]])
    room = max(min(_MAX_ENTRIES, _MAX_CELLS // max(first.theta.shape[1], 1)), 2)
    kept, stride = np.ones(len(steps), bool), 1
    while thins and kept.sum() > room:
        kept = thinned(steps, stride := 2 * stride)
        kept[-1] = True
    joined: dict[str, Any] = {}
    for each in fields(FlatHistory):
        before, after = getattr(first, each.name), getattr(second, each.name)
        if each.name == "row_counts":
            is_same_data = before is not None and np.shape(before) == np.shape(after)
            joined[each.name] = before + after if is_same_data else after
        elif each.name == "validation":
            after = None if after is None else after + np.array([*shift, 0])
            if before is not None and after is not None:
                after = np.concatenate([before, after[after[:, 0] > before[-1, 0]]])
            joined[each.name] = before if after is None else after
        elif before is not None and after is not None:
            joined[each.name] = np.concatenate([before, after[1:]])[kept]
    return FlatHistory(**joined)
