"""`Problem`, and its shorthand `fit`."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from downslope.api import repeated
from downslope.api.fit import Fit, concluded, watching
from downslope.api.running import Running
from downslope.data.threads import reading_with
from downslope.methods.auto import Auto
from downslope.methods.solution import Method
from downslope.problem.assemble import assemble
from downslope.problem.options import Options, check_keywords
from downslope.problem.rows.error_bars import as_keywords
from downslope.problem.templates import ProblemArguments, key_of, table_key
from downslope.results.absent import Absent
from downslope.results.result import Setup
lazy from downslope.problem.constraints.priors import by_entry
lazy from downslope.problem.rows.clustered import Clustered, Errors

_AUTO = Auto()
_ABSENT = {
    name: Absent(f"the array {name}") for name in ("y", "weights", "sigma", "trials", "sigma_x")
}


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
            `sigma` may also be shaped like a `y` of several outputs, or be a covariance matrix.
        sigma_x: Error bars on the input, or a dict of them by column.
        trials: With a binary loss, `y` counts the successes out of these.
        clusters: The column of a later `fit(errors=Clustered(...))`, to save reading twice.
        bounds, fixed: As in `{"k": (0, None)}` and `{"c": 0.0}`.
        tied: Parameters that follow from others, by a formula or function: `{"b": "a/2"}`.
        priors: Outside measurements, as a mean and a standard deviation: `{"c": (0.5, 0.05)}`.
        missing: "raise" or "drop".
        gradient: "auto", "finite", `Differences(step)`, or a function that gives the Jacobian.
        dtype: float64, or float32 for speed.
        engine: "native" or "numpy".
    """

    def __init__(
        self,
        model: Callable[..., Any] | str,
        data: Any,
        y: Any = None,
        *,
        init: Mapping[str, Any] | None = None,
        loss: Any = "squared",
        penalty: Any = None,
        weights: Any = None,
        sigma: Any = None,
        sigma_x: Any = None,
        trials: Any = None,
        clusters: str | None = None,
        bounds: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        tied: Mapping[str, str | Callable[..., Any]] | None = None,
        priors: Mapping[str, Any] | None = None,
        missing: Literal["raise", "drop"] = "raise",
        gradient: Any = "auto",
        dtype: DTypeLike = np.float64,
        engine: Literal["native", "numpy"] | None = None,
    ) -> None:
        self._setup: Setup = {
            "loss": loss,
            "penalty": penalty,
            "missing": missing,
            "gradient": gradient,
            "engine": engine,
        }
        self.options = Options(
            init,
            loss,
            penalty,
            weights,
            sigma,
            bounds,
            fixed,
            missing,
            gradient,
            dtype,
            engine,
            tied=tied,
            priors=priors,
            sigma_x=sigma_x,
            trials=trials,
            clusters=clusters,
        )
        self._given = model, data, y
        self.objective = assemble(model, data, y, self.options)
        for name, value in (("y", y), ("weights", weights), ("sigma", sigma), ("trials", trials)):
            holds_rows = value is not None and (type(value) is np.ndarray or not np.isscalar(value))
            self._setup[name] = _ABSENT[name] if holds_rows else value
        if priors:
            self._setup["priors"] = dict(by_entry(priors))
        if sigma_x is not None:
            parts = as_keywords(sigma_x).values()
            self._setup["sigma_x"] = sigma_x if all(map(np.isscalar, parts)) else _ABSENT["sigma_x"]

    def loss(self, params: Mapping[str, Any]) -> float:
        """Return the objective on all rows."""
        return self.objective.value(self.objective.parameters.flatten(params))

    def gradient(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the objective's gradient on all rows, by name.

        That of a fixed parameter is zero.
        """
        layout = self.objective.parameters
        slope = self.objective.gradient(layout.flatten(params))
        return layout.named(np.where(layout.low == layout.high, 0, slope), fixed=0.0)

    def fit(
        self,
        method: Method | None = None,
        *,
        seed: int = 0,
        threads: int | None = None,
        progress: bool | int | None = None,
        callback: Callable[[Fit], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        errors: Errors = "auto",
    ) -> Fit:
        """Minimise the objective.

        Args:
            method: `Auto()` by default, or a hand-set one such as `Adam(0.01)`.
            seed: One seed gives one result.
            threads: How many to use at most; by default, all available cores.
            progress: Whether a fit that lasts over a second shows a bar; by default, in terminals
                and notebooks. A number n prints a table of every nth step instead.
            callback: Called with the fit so far after each epoch. A true result ends the fit.
            checkpoint: A file in which the fit is saved as it goes, for `load` and `resume`.
            errors: "auto" suits the loss and the data. "classical" gives the textbook errors,
                "sandwich" robust ones, `Clustered(column)` those for groups of dependent rows,
                and None none at all.
        """
        method = _AUTO if method is None else method
        setup = self._setup | {"method": method, "seed": seed, "errors": errors}
        objective = self.objective
        if isinstance(errors, Clustered):
            setup["clusters"] = errors.column
            if self.options.clusters != errors.column:
                objective = assemble(*self._given, replace(self.options, clusters=errors.column))
        running = Running(objective, setup, threads, progress, watching(callback), checkpoint)
        return concluded(running.finish())


def fit(
    model: Callable[..., Any] | str,
    data: object,
    y: object = None,
    *,
    method: Method | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: bool | int | None = None,
    callback: Callable[[Fit], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    errors: Errors = "auto",
    **options: Any,
) -> Fit:
    """Return `Problem(model, data, y, ...).fit(...)`. It takes the keywords of both."""
    key: Hashable = None
    is_default = (
        method is threads is progress is callback is checkpoint is None and errors == "auto"
    )
    if is_default and seed == 0 and type(init := options.get("init")) is dict:
        given = None
        if len(options) == 1:
            key = table_key(data), y if type(y) is str else y is None, *init
        elif options.keys() <= repeated.KEYWORDS:
            key = key_of(ProblemArguments(model, data, y, given := Options(**options)))
        shortcut = repeated.shortcut_for(model, key) if key else None
        if shortcut and (found := shortcut.fit(model, data, y, init, given)):
            return found
    check_keywords(options, fit)
    if isinstance(errors, Clustered):
        options["clusters"] = errors.column
    if threads is None:
        problem = Problem(model, data, y, **options)
    else:
        with reading_with(threads):
            problem = Problem(model, data, y, **options)
    found = problem.fit(
        method,
        seed=seed,
        threads=threads,
        progress=progress,
        callback=callback,
        checkpoint=checkpoint,
        errors=errors,
    )
    if key:
        repeated.remember(key, ProblemArguments(model, data, y, problem.options), found)
    return found
