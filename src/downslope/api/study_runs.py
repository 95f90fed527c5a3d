"""Carries out the runs of a study: short ones with one shared set-up, and long ones on threads."""

import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from downslope.api.fit import Fit, FitError
from downslope.api.problem import Problem
from downslope.api.progress import display_for
from downslope.data.threads import available_threads, checked_threads, in_order
from downslope.methods.sgd.descent import DescentLoop
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.sgd.rules import Descent
from downslope.methods.sgd.short_runs import DOUBTFUL, RunOutcome, ShortRuns, is_short_run
from downslope.methods.sgd.step import StepGraph
from downslope.methods.solution import FlatHistory, Progress, Run, Solution
from downslope.problem.objective import Objective

_SLOW_SECONDS = 0.002  # Quicker fits are mostly Python, and threads would only queue for its lock.
_PATIENCE = 0.02  # Seconds in all, so that one hiccup does not pass for a slow fit.


class StepGraphs:
    """The step graphs of one method. A schedule is part of a graph; a constant rate is not."""

    def __init__(self) -> None:
        self.by_schedule: dict[int | None, StepGraph] = {}

    def of(self, method: Descent, objective: Objective) -> StepGraph:
        key = id(method.learning_rate) if callable(method.learning_rate) else None
        if key not in self.by_schedule:
            self.by_schedule[key] = step_graph(method, objective)
        return self.by_schedule[key]


@dataclass
class StudyRun:
    """One run, which is also the method that `Problem.fit` is given for it."""

    method: Descent
    seed: int
    graphs: StepGraphs
    abandoned: threading.Event | None = None  # For a run on a thread, which Ctrl-C does not reach.

    def minimise(self, objective: Objective, run: Run) -> Solution:
        if self.abandoned:
            run = replace(run, on_progress=self._leave_if_abandoned)
        return DescentLoop(
            self.method, objective, run, self.graphs.of(self.method, objective)
        ).solve()

    def _leave_if_abandoned(self, _: Progress) -> None:
        if self.abandoned and self.abandoned.is_set():
            raise KeyboardInterrupt

    def fit(self, problem: Problem, threads: int | None) -> Fit:
        try:
            fit = problem.fit(self, seed=self.seed, threads=threads, progress=False, errors=None)
        except FitError as error:
            if error.fit is None:
                raise
            fit = error.fit
        fit.setup["method"] = self.method  # What it is saved and resumed with.
        return fit


class StudyRunner:
    def __init__(
        self, problem: Problem, runs: list[StudyRun], threads: int | None, progress: bool | None
    ) -> None:
        self.progress = progress
        self.problem, self.runs, self.threads = problem, runs, checked_threads(threads)
        # Runs of one seed read the rows in the same orders, which are remembered for a while.
        self.order = sorted(range(len(runs)), key=lambda place: runs[place].seed)
        self.fitted: dict[int, Fit] = {}

    def outcomes(self) -> list[RunOutcome]:
        found = self._short_outcomes()
        self._fit([x for x in self.order if x not in found or found[x].status == DOUBTFUL])
        for place, fit in self.fitted.items():
            loss = np.inf if fit.status == "diverged" else fit.loss
            seconds = found.get(place, fit).seconds  # Short runs are all timed alike.
            found[place] = RunOutcome(fit.steps, fit.passes, seconds, loss, fit.status)
        return [found[place] for place in range(len(self.runs))]

    def fits(self) -> list[Fit]:
        """Return every run's fit. A short run kept none, so it is repeated, to the same bits."""
        self._fit([place for place in self.order if place not in self.fitted])
        return [self.fitted[place] for place in range(len(self.runs))]

    def _short_outcomes(self) -> dict[int, RunOutcome]:
        objective = self.problem.objective.for_one_run(self.threads)
        if objective.graph.loss.shape_parameters:  # Only a whole fit estimates them.
            return {}
        alike: dict[tuple[StepGraphs, int, int, str], list[int]] = {}
        for place in self.order:
            run, method = self.runs[place], self.runs[place].method
            if is_short_run(method, objective):
                key = run.graphs, run.seed, method.batch_size, method.sampling
                alike.setdefault(key, []).append(place)
        found = {}
        for places in alike.values():
            first = self.runs[places[0]]
            graph = first.graphs.of(first.method, objective)
            short_runs = ShortRuns(first.method, objective, first.seed, graph)
            for place in places:
                rate = self.runs[place].method.learning_rate
                if not callable(rate) and (outcome := short_runs.run(rate)):
                    found[place] = outcome
        return found

    def _fit(self, places: Sequence[int]) -> None:
        if not places:
            return
        bar = display_for(self.progress, self.problem.objective.model)
        try:
            with closing(self._fits_in_turn([self.runs[place] for place in places])) as fits:
                for done, (place, fit) in enumerate(zip(places, fits, strict=True), 1):
                    self.fitted[place] = fit
                    if bar:
                        bar.show(_progress(done / len(places), fit.result.solution))
        finally:
            if bar:
                bar.close(None)

    def _fits_in_turn(self, runs: list[StudyRun]) -> Generator[Fit]:
        """Yield fits made one after another, until they prove slow enough for threads to pay."""
        # The user's own function may not be safe to call from two threads.
        workers = 1 if self.problem.objective.calls_python else self.threads or available_threads()
        spent = 0.0
        for done, run in enumerate(runs, 1):
            fit = run.fit(self.problem, self.threads)
            yield fit
            spent += fit.seconds
            if spent > max(_PATIENCE, _SLOW_SECONDS * done) and min(workers, len(runs) - done) > 1:
                break
        abandoned = threading.Event()
        rest = [replace(run, abandoned=abandoned) for run in runs[done:]]
        try:
            yield from in_order(lambda run: run.fit(self.problem, 1), rest, workers)
        finally:
            abandoned.set()


def _progress(done: float, latest: Solution) -> Progress:
    return Progress(done, latest.loss, lambda: latest, lambda: cast(FlatHistory, latest.history))
