"""`Problem`, and its shorthand `fit`."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from downslope.api.fit import Fit, FitError, UnboundedWarning
from downslope.methods.auto import Auto
from downslope.methods.solution import Method, Progress, Run, Solution
from downslope.problem.assemble import Options, assemble
from downslope.problem.names import unknown
from downslope.problem.objective import Objective
from downslope.results.result import Result
from downslope.results.summary import headline

_OPTIONS = tuple(Options.__dataclass_fields__)


class Problem:
    """What to fit: the weighted mean of the rows' losses, plus the penalty.

    Args:
        model: A NumPy function that returns one prediction for each row, or a formula.
        data: An array, for the function's first argument; or a table, a path or a glob, whose
            columns go to the arguments named like them.
        y: An array or a column name. A formula names its own.
        init: Starting values by name. An array gives a parameter its shape.
        loss: A name such as "squared" or "logit", `Huber(delta)` and its like, or a function.
        penalty: `L2`, `L1`, `ElasticNet`, a function of named parameters, or a list of these.
        weights, sigma: For each row, a weight, or a known error bar. Arrays or column names.
        bounds, fixed: As in `{"k": (0, None)}` and `{"c": 0.0}`.
        missing: "raise" or "drop".
        gradient: "auto", "finite", `Differences(step)`, or a function that gives the Jacobian.
        dtype: float64, or float32 for speed.
        engine: "native" or "numpy".
    """

    def __init__(
        self, model: Callable[..., Any] | str, data: Any, y: Any = None, **options: Any
    ) -> None:
        for name in options:
            if name not in _OPTIONS:
                raise TypeError(
                    *unknown(name, "The call", "a keyword", _OPTIONS + _FIT_KEYWORDS).args
                )
        self.options = Options(**options)
        self.objective = assemble(model, data, y, self.options)

    def loss(self, params: Mapping[str, Any]) -> float:
        """The objective on all rows."""
        return self.objective.value(self.objective.parameters.flatten(params))

    def gradient(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The objective's gradient on all rows, by name. That of a fixed parameter is zero."""
        layout = self.objective.parameters
        slope = self.objective.gradient(layout.flatten(params))
        return layout.named(np.where(layout.low == layout.high, 0, slope), fixed=0.0)

    def fit(
        self,
        method: Method | None = None,
        *,
        seed: int = 0,
        threads: int | None = None,
        callback: Callable[[Fit], Any] | None = None,
        errors: str | None = "auto",
    ) -> Fit:
        """Minimise the objective.

        Args:
            method: `Auto()` by default, or a hand-set one such as `Adam(0.01)`.
            seed: One seed gives one result.
            threads: How many to use at most; by default, all available cores.
            callback: Called with the fit so far after each epoch. A true result ends the fit.
            errors: "sandwich" asks for robust standard errors, and None for none at all.
        """
        method = Auto() if method is None else method
        if isinstance(method, type) or not hasattr(method, "minimise"):
            raise TypeError(
                f"method must be ds.Auto(), ds.SGD(rate), ds.Adam() or their like, not {method!r}."
            )
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be a whole number from 0 up, not {seed!r}.")
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise ValueError(f"threads must be a whole number from 1 up, not {threads!r}.")
        if errors not in ("auto", "sandwich", None):
            raise unknown(errors, "errors", "a kind of errors", ["auto", "sandwich"])
        # A copy of its own, so that fits of one problem can run side by side.
        engine = replace(self.objective.engine, threads=threads, compiling=[0.0])
        objective = replace(self.objective, engine=engine, visits=[0], passes={})
        began = time.perf_counter()

        def as_fit(solution: Solution) -> Fit:
            seconds = time.perf_counter() - began - engine.compiling[0]
            return Fit(_result(objective, solution, seconds), self.objective)

        def on_epoch(progress: Progress) -> Any:
            return callback and callback(as_fit(progress.snapshot()))

        run = Run(
            int(seed),
            errors == "sandwich",
            None,
            on_epoch if callback else None,
            errors=errors is not None,
        )
        solution = (
            method.minimise(objective, run) if objective.parameters.size else _all_fixed(objective)
        )
        if errors is None:
            solution.no_errors = "none were asked for"
        return _judged(as_fit(solution))


_FIT_KEYWORDS = ("method", *(Problem.fit.__kwdefaults__ or ()))


def fit(model: Callable[..., Any] | str, data: Any, y: Any = None, **keywords: Any) -> Fit:
    """Short for `Problem(model, data, y, ...).fit(...)`, with the keywords of both."""
    for_fit = {name: keywords.pop(name) for name in _FIT_KEYWORDS if name in keywords}
    return Problem(model, data, y, **keywords).fit(**for_fit)


def _all_fixed(objective: Objective) -> Solution:
    theta = np.empty(0)
    return Solution(
        theta,
        objective.value(theta),
        "converged",
        "every parameter is fixed",
        "none",
        no_errors="nothing was fitted",
    )


def _result(objective: Objective, solution: Solution, seconds: float) -> Result:
    rows, passes = objective.count, objective.visits[0] / objective.count
    return Result(
        objective.model,
        solution,
        rows,
        objective.counted,
        objective.dropped,
        objective.precision,
        passes,
        seconds,
        objective.penalty.given,
    )


def _judged(fit: Fit) -> Fit:
    if fit.status in ("diverged", "failed"):
        raise FitError(headline(fit.result), fit)
    if fit.status == "unbounded":
        warnings.warn(headline(fit.result), UnboundedWarning, stacklevel=4)
    return fit
