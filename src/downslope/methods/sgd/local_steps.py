"""Hand-set steps on each Dask partition, with the results averaged between rounds."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from downslope.data.rows import Rows
from downslope.methods.journal import Entry, Journal
from downslope.methods.newton.starts import known_start
from downslope.methods.sgd.descent import Descending
from downslope.methods.sgd.divergence import ADVICE, has_blown_up
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.rules import Descent
from downslope.methods.solution import Bookmark, Progress, Run, Solution, Status
from downslope.problem.objective import Objective


class _Share(NamedTuple):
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
        mark = run.bookmark or Bookmark(run.seed, 0, 0, graph.first_values(start), 1)
        theta = graph.theta(mark.values)
        first = best = last = Entry(mark.step, 0, objective.value(theta), theta)
        journal = Journal(first)
        if not np.isfinite(first.loss):
            raise objective.not_finite_error(start)

        def solution(status: Status, verdict: str) -> Solution:
            end = best if status == "diverged" else last
            return Solution(
                end.theta,
                end.loss,
                status,
                verdict,
                repr(self),
                end.step,
                journal.trail(last),
                no_errors="local steps do not look at the curvature",
                bookmark=mark,
            )

        for done in range(1, self.rounds + 1):
            share = objective.rows.folded(
                partial(_round, method, objective.without_rows(), mark), _added
            )
            values = {name: np.asarray(total / share.rows) for name, total in share.values.items()}
            mark = replace(mark, values=values, step=share.steps, position=mark.position + 1)
            objective.visits[0] += share.visits
            theta = graph.theta(values)
            journal.add(last := Entry(mark.step, done, objective.value(theta), theta))
            best = last if last.loss < best.loss else best
            if has_blown_up(objective, start, first.loss, last.loss):
                return solution("diverged", f"the loss grew to {last.loss:.3g}. {ADVICE}")
            snapshot = partial(solution, "running", "the fit is under way")
            progress = Progress(done / self.rounds, last.loss, snapshot, journal.trail)
            if run.on_progress:
                run.on_progress(progress)
            if run.on_epoch and run.on_epoch(progress):
                return solution("stopped", "the callback ended the fit")
        return solution("budget", "the rounds ran out; local steps do not check for a minimum")


def _round(method: Descent, objective: Objective, mark: Bookmark, rows: Rows) -> _Share:
    """The bookmark counts rounds as epochs of one row, so each round has an order of its own."""
    descent = Descending(
        method,
        objective.on(rows),
        Run(bookmark=replace(mark, position=mark.position * (method.epochs or 1))),
    )
    descent.advance()
    values = {
        name: rows.count * descent.kernel.values[name].astype(np.float64) for name in mark.values
    }
    return _Share(rows.count, values, descent.cursor.step, descent.cursor.position - descent.begin)


def _added(*shares: _Share) -> _Share:
    values = {name: np.sum([each.values[name] for each in shares], 0) for name in shares[0].values}
    rows, _, steps, visits = zip(*shares, strict=True)
    return _Share(sum(rows), values, max(steps), sum(visits))
