"""What pictures need of the fits, problems and studies that they are given."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from downslope.data.splits.keys import Keys
from downslope.methods.solution import FlatHistory
from downslope.problem.model import Model
from downslope.problem.names import unknown
from downslope.problem.objective import Objective
from downslope.results.comparison import Comparison, short_names
from downslope.results.many.store import Results
from downslope.results.result import Result, Setup

Values = Mapping[str, Any]
Labels = Sequence[str] | None


class ProblemLike(Protocol):
    @property
    def objective(self) -> Objective | None: ...


class FitLike(ProblemLike, Protocol):
    @property
    def setup(self) -> Setup: ...

    @property
    def result(self) -> Result: ...


class FitsLike(Protocol):
    results: Results
    index: Keys

    @property
    def objective_of(self) -> object: ...

    def fit_at(self, position: int) -> FitLike: ...


class StudyLike(Protocol):
    @property
    def objective(self) -> Objective: ...
    @property
    def comparison(self) -> Comparison: ...
    @property
    def fits(self) -> Sequence[FitLike]: ...


def named_results(fits: Sequence[FitLike], labels: Labels = None) -> list[tuple[str, Result]]:
    """Return each fit's result, with its name in the legend."""
    for fit in fits:
        if not hasattr(fit, "result"):
            raise TypeError(f"This picture takes fits, not {type(fit).__name__}.")
    results = [fit.result for fit in fits]
    if labels is None:
        labels = short_names([result.solution.method for result in results])
    labels = [labels] if isinstance(labels, str) else [str(label) for label in labels]
    if len(labels) != len(results):
        raise ValueError(f"There are {len(results)} fits, but {len(labels)} labels.")
    return list(zip(labels, results, strict=True))


def history_of(result: Result) -> FlatHistory:
    if result.solution.history is None:
        raise ValueError("This fit has no history to draw.")
    return result.solution.history


def point_near(result: Result, values: Values) -> np.ndarray:
    """Return the fit's parameters with some, or all, of them replaced."""
    layout = result.model.parameters
    return layout.flatten(layout.named(result.solution.theta) | dict(values))


def overlays(
    fits: Sequence[FitLike], labels: Labels, truth: Values | None
) -> list[tuple[str, Result]]:
    """Return the fits to draw over one set of rows, and then the model at the true values."""
    shown = named_results(fits, ["fit"] if labels is None and len(fits) == 1 else labels)
    if truth is not None:
        first = shown[0][1]
        solution = replace(first.solution, theta=point_near(first, truth), information=None)
        shown.append(("truth", replace(first, solution=solution)))
    return shown


def _entries(model: Model, parameter: str) -> Iterator[tuple[str, int]]:
    """Yield each entry's name and its place in theta."""
    return ((each.name, each.position) for each in model.entries(parameter))


def entry_names(model: Model, most: int) -> list[str]:
    """Return the first few entries that are free to move."""
    layout = model.parameters
    free = (x for x in layout.places if x not in layout.fixed)
    entries = itertools.chain.from_iterable(_entries(model, parameter) for parameter in free)
    names = (name for name, entry in entries if layout.low[entry] < layout.high[entry])
    return list(itertools.islice(names, most))


def entries_named(model: Model, names: Iterable[str]) -> dict[str, int]:
    """Return the places in theta of named entries, such as `w[2]`, or whole parameters."""
    layout, found = model.parameters, dict[str, int]()
    for name in names:
        parameter = name if name in layout.places else str(name).rpartition("[")[0]
        layout.place(parameter if parameter in layout.places else name, "The picture")
        if parameter in layout.fixed:
            raise ValueError(f"{parameter!r} is fixed, so there is nothing to draw for it.")
        if name == parameter:
            found.update(_entries(model, parameter))
            continue
        wanted = name.replace(" ", "")
        match = next(
            (x for x in _entries(model, parameter) if x[0].replace(" ", "") == wanted), None
        )
        if match is None:
            known = [x for x, _ in itertools.islice(_entries(model, parameter), 100)]
            raise unknown(name, "The picture", f"an entry of {parameter!r}", known)
        found.update([match])
    return found
