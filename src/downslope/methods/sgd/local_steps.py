"""Hand-set steps on each Dask partition, with the results averaged between rounds."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from downslope.data.rows import Rows
from downslope.methods.finish import finish
from downslope.methods.monitor import Monitor
from downslope.methods.sgd.descent import DescentLoop
from downslope.methods.sgd.divergence import has_diverged
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.rules import Descent
from downslope.methods.solution import ResumeState, Run, Solution
from downslope.methods.starts.multistart import known_start
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective

_NO_ERRORS = "local steps do not look at the curvature"


class _WeightedSums(NamedTuple):
    """Sums of the loops' variables, each partition's times its rows."""

    rows: int
    values: dict[str, np.ndarray]
    steps: int  # The most that a partition has taken.
    visits: int


@dataclass(frozen=True)
class LocalSteps:
    """Local SGD (Stich, 2019): in each round, every partition runs `method` from the same point,
    and their parameters and momenta are averaged by their numbers of rows.

    It is not the textbook update, and works best when the partitions are alike. A round lasts for
    the method's `epochs` or `steps`, and for one epoch if it has neither.
    """

    method: Descent
    rounds: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.method, Descent):
            raise TypeError(
                f"LocalSteps takes a hand-set method, such as ds.Adam(), not {self.method!r}."
            )
        if not isinstance(self.rounds, int | np.integer) or self.rounds < 1:
            raise ValueError(f"rounds must be a whole number from 1 up, not {self.rounds!r}.")
        if self.method.stop or self.method.average is not False:
            raise ValueError("LocalSteps takes no stop rule and no average. A callback can end it.")

    def minimise(self, objective: Objective, run: Run) -> Solution:
        method = copy.copy(self.method)
        method.epochs = 1 if method.epochs is None and method.steps is None else method.epochs
        graph, start = step_graph(method, objective), known_start(objective, run.seed)
        state = run.resume_state or ResumeState(run.seed, 0, 0, graph.first_values(start), 1)
        theta = graph.theta(state.values)
        first_loss = loss = objective.value(theta)
        if not np.isfinite(first_loss):
            raise objective.not_finite_error(start)
        monitor, best = Monitor(objective, run, repr(self)), (theta, loss)
        monitor.steps = state.step
        monitor.start(theta, loss)

        def solution(ending: Ending) -> Solution:
            end, history = (
                best if ending is Ending.DIVERGED else (theta, loss),
                monitor.history(theta, loss),
            )
            result = finish(
                monitor,
                ending,
                *end,
                no_errors=_NO_ERRORS,
                first_order=True,
                history=history,
                peak=loss,
            )
            return replace(result, resume_state=state)

        snapshot = partial(solution, Ending.RUNNING)
        for done in range(1, self.rounds + 1):
            sums = objective.rows.folded(
                partial(_round, method, objective.without_rows(), state), _added
            )
            values = {name: np.asarray(total / sums.rows) for name, total in sums.values.items()}
            state = replace(state, values=values, step=sums.steps, position=state.position + 1)
            objective.visits[0] += sums.visits
            theta, monitor.steps = graph.theta(values), state.step
            monitor.record(theta, loss := objective.value(theta), epoch=done)
            if loss < best[1]:
                best = theta, loss
            if has_diverged(objective, start, first_loss, loss):
                return solution(Ending.DIVERGED)
            history = partial(monitor.history, theta, loss)
            if monitor.report(loss, snapshot, history, ends_epoch=True, done=done / self.rounds):
                return solution(Ending.CALLBACK)
        return solution(Ending.BUDGET)


def _round(method: Descent, objective: Objective, state: ResumeState, rows: Rows) -> _WeightedSums:
    """Run one round on a partition. Rounds count as epochs, so each has its own order of rows."""
    descent = DescentLoop(
        method,
        objective.on(rows),
        Run(resume_state=replace(state, position=state.position * (method.epochs or 1))),
    )
    descent.advance()
    values = {
        name: rows.count * descent.kernel.values[name].astype(np.float64) for name in state.values
    }
    return _WeightedSums(
        rows.count, values, descent.cursor.step, descent.cursor.position - descent.begin
    )


def _added(*shares: _WeightedSums) -> _WeightedSums:
    values = {name: np.sum([each.values[name] for each in shares], 0) for name in shares[0].values}
    rows, _, steps, visits = zip(*shares, strict=True)
    return _WeightedSums(sum(rows), values, max(steps), sum(visits))
