"""`Fit`, the result of a fit, and the errors that carry one."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from downslope.api.running import Callback
from downslope.problem.calls import LIBRARY
from downslope.problem.links import link_advice
from downslope.problem.models.complex_values import from_pairs
from downslope.problem.objective import Objective
from downslope.results.result import Fitted, History, Result, Setup
lazy from downslope.api.bootstrap import bootstrap, percentile_limits
lazy from downslope.api.many.fits import Fits
lazy from downslope.api.profiling import Profile, profile_curves, profile_limits
lazy from downslope.api.resuming import fitted_objective, objective_on, resume
lazy from downslope.plot import picture, write_report
lazy from downslope.plot.style import Axes
lazy from downslope.problem.compiled import ran_compiled
lazy from downslope.problem.names import unknown
lazy from downslope.problem.unseen import Unseen
lazy from downslope.results import prediction
lazy from downslope.results.coefficients import Limits, coefficient_table, correlation, wald_limits
lazy from downslope.results.derived import Derived, derive
lazy from downslope.results.dispersion import dispersion_of
lazy from downslope.results.goodness import Criteria, ResidualKind, keep_goodness, residuals
lazy from downslope.results.intervals import Interval, Noise, interval
lazy from downslope.results.pages import render
lazy from downslope.results.prediction import Scale, allowing, is_response
lazy from downslope.results.propagation import all_errors
lazy from downslope.results.recipes import described, rebuilt
lazy from downslope.results.saving import save
lazy from downslope.results.summary import Summary, headline


class Fit:
    """Parameters, their errors, the verdict, and how the descent went.

    Attributes:
        loss: The objective on all rows, at `params`.
        status: "converged", "stopped", "budget" or "unbounded".
        rows: How many were used; `dropped` more were left out for missing values.
        passes: Row evaluations divided by rows.
        seconds: Without compiling.
        classes: The labels, sorted, if the loss is one of classes.
        levels: For each text column, its sorted levels.
    """

    def __init__(
        self,
        result: Result,
        objective: Objective | None = None,
        setup: Setup | None = None,
    ) -> None:
        self.setup = setup or {}  # The keywords that it was made with, for `resume`.
        self.objective = objective  # For pictures. A saved or pickled fit has none: it holds rows.
        self.result, solution = result, result.solution
        self.loss, self.status, self.steps = solution.loss, solution.status, solution.steps
        self.rows, self.dropped = result.rows, result.dropped
        self.passes, self.seconds = result.passes, result.seconds
        self.classes, self.levels = result.model.classes, result.model.levels

    @property
    def _parts(self) -> Fitted:
        return Fitted(self.result, self.objective, self.setup)

    @cached_property
    def params(self) -> dict[str, Any]:
        return self.result.model.parameters.named(self.result.solution.theta)

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Infinite where the data cannot determine a parameter; NaN on a bound or away from an
        optimum; zero for a fixed one.
        """
        layout, errors = self.result.model.parameters, self.result.uncertainty.errors
        if layout.is_bounded or layout.ties:
            return layout.unflattened(all_errors(self.result))
        return layout.named(errors, fixed=0.0)

    @cached_property
    def covariance(self) -> np.ndarray | None:
        """In the order of `params`, with arrays flattened. None for too many parameters."""
        return self.result.covariance()

    @property
    def correlation(self) -> np.ndarray | None:
        """In the order of `covariance`. NaN for an entry whose error is zero or not a number."""
        return correlation(self.result)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """The columns name, value, stderr, low, high (95%) and p, with a row for each entry."""
        return coefficient_table(self.result)

    def confint(
        self, level: float = 0.95, method: str = "wald", data: object = None, **rows: Any
    ) -> Limits:
        """Return `{name: (low, high)}`, by the names that the report prints.

        Args:
            method: "wald", from the standard errors; "profile", by the F or likelihood-ratio test;
                or "bootstrap", the percentiles of resampled fits.
            data, rows: For a loaded fit, its rows, and any arrays such as `y` and `sigma`.
        """
        match method:
            case "wald":
                return wald_limits(self.result, level)
            case "profile":
                return profile_limits(self.result, fitted_objective(self._parts, data, rows), level)
            case "bootstrap":
                return percentile_limits(
                    self.result, fitted_objective(self._parts, data, rows), self.setup, level
                )
        raise unknown(method, "method", "a kind of interval", ["wald", "profile", "bootstrap"])

    def profile(
        self, *names: str, level: float = 0.99, data: object = None, **rows: Any
    ) -> dict[str, Profile]:
        """Return the profiles of these parameters, or of all, out to their limits at `level`."""
        return profile_curves(
            self.result, fitted_objective(self._parts, data, rows), level, names or None
        )

    def bootstrap(
        self, n: int = 1000, seed: int = 0, data: object = None, **rows: Any
    ) -> Fits[Fit]:
        """Return the fits of `n` resamples of the rows, or of the clusters if errors have them."""
        objective = fitted_objective(self._parts, data, rows)
        return bootstrap(self.result, objective, self.setup, n, seed, Fit)

    @property
    def dof(self) -> int:
        """The residual degrees of freedom: observations less the parameters that they determine."""
        return self.result.uncertainty.dof

    @property
    def r_squared(self) -> float | None:
        """Under squared loss. As in statsmodels, uncentred for a line with no intercept."""
        return Criteria.of(self.result, self.objective).r_squared

    @property
    def deviance(self) -> float | None:
        """Under squared loss, the weighted sum of squared residuals. None without a likelihood."""
        return Criteria.of(self.result, self.objective).deviance

    @property
    def log_likelihood(self) -> float | None:
        """With all its constants. Under squared loss, that of normal noise."""
        return Criteria.of(self.result, self.objective).log_likelihood

    @property
    def aic(self) -> float | None:
        """Akaike's criterion. As in statsmodels, the noise level counts as no parameter."""
        return Criteria.of(self.result, self.objective).aic

    @property
    def bic(self) -> float | None:
        """Schwarz's criterion, from the log-likelihood."""
        return Criteria.of(self.result, self.objective).bic

    def residuals(
        self, data: object = None, y: object = None, *, kind: ResidualKind = "response", **rows: Any
    ) -> np.ndarray | None:
        """Return y less its fitted mean, for the fit's own rows or for `data`.

        Args:
            kind: Also "pearson" and "deviance", which are scaled by the rows' variances.
            rows: With `data`, any `weights`, error bars or `trials` that the fit took as arrays.
        """
        unneeded = ("weights", "sigma", "sigma_x") if kind == "response" else ()
        return residuals(
            self.result, objective_on(self._parts, data, {"y": y, **rows}, unneeded), kind
        )

    @property
    def dispersion(self) -> float | None:
        """The factor on the loss's variance function, or the negative binomial's alpha."""
        return dispersion_of(self.result)

    @property
    def chi_square(self) -> float | None:
        """The sum of squared residuals over error bars, if `sigma` was given."""
        return self.result.uncertainty.chi_square

    @cached_property
    def history(self) -> History:
        return History.of(self.result)

    @property
    def compiled(self) -> bool:
        """Whether the model ran as machine code. If it could not be traced, `print` says why."""
        return ran_compiled(self.result.model, self.setup, self.objective)

    def predict(
        self, data: object, *, scale: Scale = "model", unseen: Unseen = "raise"
    ) -> np.ndarray:
        """Return the model's output, with no hidden transform.

        A row with a missing value gives NaN.

        Args:
            scale: "response" gives the mean of y, where the model gives its logarithm or logit.
            unseen: For a level that the fit has not seen, "nan" or the "average" level.
        """
        on_scale = prediction.response if is_response(scale) else prediction.predict
        output = on_scale(allowing(self.result, unseen), data)
        return from_pairs(output) if self.result.model.is_complex else output

    def probability(self, data: object, *, unseen: Unseen = "raise") -> np.ndarray:
        """Return the later class's probability; under softmax, a column for each class."""
        return prediction.probability(allowing(self.result, unseen), data)

    def classify(self, data: object, *, unseen: Unseen = "raise") -> np.ndarray:
        """Return the likeliest class, as the label that the data had."""
        return prediction.classify(allowing(self.result, unseen), data)

    def interval(
        self,
        data: object,
        level: float = 0.95,
        kind: str = "confidence",
        sigma: object = None,
        *,
        weights: object = None,
        trials: object = None,
        scale: Scale = "model",
        unseen: Unseen = "raise",
    ) -> Interval:
        """Return (low, high) for the output ("confidence") or a new observation ("prediction").

        `sigma`, `weights` or `trials` tell how precise the new observations are, as numbers or a
        column's name. By default the column that the fit used is read from `data`. `scale` and
        `unseen` are as in `predict`.
        """
        result, noise = allowing(self.result, unseen), Noise(sigma, weights, trials)
        return interval(result, self.setup, data, level, kind, noise, is_response(scale))

    def derive(self, quantity: str | Callable[..., Any], level: float = 0.95) -> Derived:
        """Return a formula or function of the parameters, with its error by the delta method.

        It has `value`, `stderr`, and the `low` and `high` ends of its confidence interval.
        """
        return derive(self.result, quantity, level)

    def plot(self, data: object = None, y: object = None, ax: Axes = None, **keywords: Any) -> Any:
        """Draw the picture that suits this fit, and return its Matplotlib axes.

        The fit is drawn over its own rows, or over `data` and `y`. A loaded fit has no rows.
        `ds.plot.curve` explains the keywords, such as `x`, `by`, `logx`, `logy` and `terms`.
        """
        return picture(self, data, y, ax=ax, **keywords)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page with the verdict, the parameters and pictures."""
        keep_goodness(self.result, self.objective)
        write_report(self, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `ds.load`, whole or not at all. It holds no code and no rows."""
        save(path, self._parts)

    def resume(
        self,
        data: object,
        y: object = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        method: object = None,
        loss: object = None,
        penalty: object = None,
        weights: object = None,
        sigma: object = None,
        sigma_x: object = None,
        trials: object = None,
        gradient: Any = None,
        threads: int | None = None,
        progress: bool | int | None = None,
        callback: Callable[[Fit], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Fit:
        """Go on, and return a new fit. A hand-set run gets the same bits as if it had not paused.

        Args:
            epochs, steps: How many more. By default a checkpoint finishes its run, and a finished
                run gets its budget once again.
            method, loss, penalty, weights, sigma, trials, gradient: By default, as before. Arrays
                of rows must be given again, and so must your own functions if the fit was saved.
        """
        rows = {"y": y, "weights": weights, "sigma": sigma, "sigma_x": sigma_x, "trials": trials}
        fitted = resume(
            self._parts,
            data,
            rows | {"method": method, "loss": loss, "penalty": penalty, "gradient": gradient},
            (epochs, steps),
            threads=threads,
            progress=progress,
            callback=watching(callback),
            checkpoint=checkpoint,
        )
        return concluded(fitted)

    def __getstate__(self) -> dict[str, Any]:
        keep_goodness(self.result, self.objective)
        setup = {name: rebuilt(described(value)) for name, value in self.setup.items()}
        return vars(self) | {"objective": None, "setup": setup}

    def __repr__(self) -> str:
        keep_goodness(self.result, self.objective)
        return Summary.of(self.result).text()

    def _repr_html_(self) -> str:
        keep_goodness(self.result, self.objective)
        return render("summary.html", summary=Summary.of(self.result))


class FitError(RuntimeError):
    """A fit blew up, or could not reach a minimum. `fit` holds the best point seen."""

    def __init__(self, message: str, fit: Fit | None = None) -> None:
        super().__init__(message)
        self.fit = fit


class UnboundedWarning(UserWarning):
    """The loss has no finite optimum, as when classes can be separated."""


def concluded(fitted: Fitted) -> Fit:
    """Return the fit of a finished run. Raise `FitError` if it failed, or warn if unbounded."""
    fit, result = Fit(*fitted), fitted.result
    if result.solution.has_failed:
        raise FitError(" ".join([headline(result), *link_advice(result.model)]), fit)
    if fit.status == "unbounded":
        warnings.warn(headline(result), UnboundedWarning, skip_file_prefixes=(LIBRARY,))
    return fit


def watching(callback: Callable[[Fit], object] | None) -> Callback | None:
    """Return the user's callback as one that a run can call."""
    if callback is None:
        return None
    if not callable(callback):
        raise TypeError(f"callback must be a function of the fit, not {callback!r}.")
    return partial(_call_with_fit, callback)


def _call_with_fit(callback: Callable[[Fit], object], fitted: Fitted) -> object:
    return callback(Fit(*fitted))
