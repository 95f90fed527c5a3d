"""`study`: one problem fitted with many learning rates, batch sizes, samplings and seeds."""

import copy
import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from downslope.api.fit import Fit
from downslope.api.problem import Problem
from downslope.api.study_runs import StepGraphs, StudyRun, StudyRunner
from downslope.data.messages import require_whole_number
from downslope.methods.sgd.rules import Descent
from downslope.methods.sgd.schedules import LearningRate, RateSchedule
from downslope.methods.sgd.stops import Plateau
from downslope.problem.names import unknown
from downslope.results.comparison import Comparison, Setting, short_names
from downslope.results.pages import render
lazy from downslope import plot

_POWERS = {None: 0.0, "sqrt": 0.5, "linear": 1.0}


class Study:
    """The runs of `study`. Its `table` is a dict of columns, with an entry for each run."""

    def __init__(self, runner: StudyRunner, comparison: Comparison) -> None:
        self._runner, self.comparison = runner, comparison
        self.objective, self.table = runner.problem.objective, comparison.table

    @property
    def fits(self) -> list[Fit]:
        """Each run's fit, in the table's order. A diverged one holds the best point seen."""
        return self._runner.fits()

    @property
    def best(self) -> dict[str, Any] | None:
        """The best setting, with its medians over the seeds. None if every setting diverged."""
        best = self.comparison.best
        return None if best is None else self.comparison.medians(best)

    @property
    def best_method(self) -> Descent | None:
        """The best setting as a method, ready for `problem.fit`."""
        best = self.comparison.best
        return None if best is None else best.method

    def plot(self, show: str | None = None, **keywords: Any) -> Any:
        """See `ds.plot.sweep`; `show="paths"` is `ds.plot.paths`."""
        if show == "paths":
            return plot.paths(self, **keywords)
        return plot.sweep(self, show, **keywords)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page with the best setting, the pictures and the table."""
        plot.write_study_report(self, path)

    def __repr__(self) -> str:
        return self.comparison.text()

    def _repr_html_(self) -> str:
        return render("comparison.html", comparison=self.comparison)


def study(
    problem: Problem,
    method: Descent | Iterable[Descent],
    learning_rates: LearningRate | Iterable[LearningRate] | None = None,
    batch_sizes: int | Iterable[int] | None = None,
    repeats: int = 1,
    *,
    samplings: str | Iterable[str] | None = None,
    scale_rate: str | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: bool | None = None,
) -> Study:
    """Fit with every combination of the settings. A run that diverges is recorded as such.

    Args:
        method: A hand-set method, or several. Each gives the budget, the stop rule, and any
            setting that is not varied.
        learning_rates: Numbers or schedules. A number replaces the rate of a ready schedule.
        repeats: The runs for each setting, with the seeds `seed`, `seed + 1` and so on.
        scale_rate: "linear" multiplies each rate by the batch size, as summing the loss over the
            batch does; "sqrt" multiplies it by the square root.
        threads: How many runs go side by side at most. Only `seconds` depends on it.
        progress: Whether a long study shows a bar; by default, in terminals and notebooks.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"study takes a ds.Problem first, not {type(problem).__name__}.")
    require_whole_number("repeats", repeats, 1)
    require_whole_number("seed", seed, 0)
    if scale_rate not in _POWERS:
        raise unknown(scale_rate, "scale_rate", "a way to scale", filter(None, _POWERS))
    methods = _listed(method, "method")
    for each in methods:
        if not isinstance(each, Descent):
            raise TypeError(f"study varies hand-set methods, such as ds.SGD(0.1), not {each!r}.")
    rates, batches = _listed(learning_rates, "learning_rates"), _listed(batch_sizes, "batch_sizes")
    kinds = _listed(samplings, "samplings")

    settings, runs = [], []
    for name, base in zip(short_names([repr(each) for each in methods]), methods, strict=True):
        graphs = StepGraphs()
        for sampling, rate, batch in itertools.product(kinds, rates, batches):
            changed = _changed(base, sampling, rate, batch)
            given = changed.learning_rate if rate is None else rate
            if scale_rate:
                factor = min(changed.batch_size, problem.objective.count) ** _POWERS[scale_rate]
                changed.learning_rate = _with_rate(changed.learning_rate, factor, multiply=True)
            settings.append(Setting(name, given, changed))
            runs += [StudyRun(changed, seed + repeat, graphs) for repeat in range(repeats)]

    runner = StudyRunner(problem, runs, threads, None if progress is None else bool(progress))
    has_goal = all(any(not isinstance(x, Plateau) for x in each.stop) for each in methods)
    return Study(runner, Comparison(settings, runner.outcomes(), seed, has_goal, scale_rate))


def _listed(values: object, name: str) -> list[Any]:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    listed = list(values)
    if not listed:
        raise ValueError(f"{name} is empty.")
    return listed


def _changed(
    base: Descent, sampling: str | None, rate: LearningRate | None, batch: int | None
) -> Descent:
    """Return a copy of the method with other settings, where they are not None."""
    checked = Descent(
        base.learning_rate if rate is None else rate,
        batch_size=base.batch_size if batch is None else batch,
        sampling=base.sampling if sampling is None else sampling,
    )
    changed = copy.copy(base)
    changed.batch_size, changed.sampling = checked.batch_size, checked.sampling
    if rate is not None:
        changed.learning_rate = rate if callable(rate) else _with_rate(base.learning_rate, rate)
    return changed


def _with_rate(old: LearningRate, rate: float, multiply: bool = False) -> LearningRate:
    """Return a learning rate like `old`, be that a number or a schedule, at another level."""
    if isinstance(old, RateSchedule):
        return replace(old, rate=_with_rate(old.rate, rate, multiply))
    if not callable(old):
        return old * rate if multiply else rate
    if multiply:
        return lambda step: rate * old(step)
    raise ValueError(
        "The method's learning rate is a function, which a number cannot adjust. "
        "Give learning_rates a list of functions, or give the method a number."
    )
