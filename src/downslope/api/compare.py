"""`compare`, which sets the criteria of several fits side by side and tests nested ones."""

import itertools
import math
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
lazy import scipy.special

from downslope.api.fit import Fit
from downslope.problem.objective import Objective
from downslope.results.goodness import Criteria, goodness_of
from downslope.results.linear_span import is_in_span, sample_of
from downslope.results.result import Goodness, Result
from downslope.results.text_tables import aligned
from downslope.results.wald import wald_test

_HEADINGS = {
    "parameters": ("Parameters", ",.0f"),
    "dof": ("DoF", ",.0f"),
    "r_squared": ("R²", ".4f"),
    "deviance": ("Deviance", ".6g"),
    "log_likelihood": ("Log-likelihood", ",.2f"),
    "aic": ("AIC", ",.2f"),
    "bic": ("BIC", ",.2f"),
    "statistic": ("Statistic", ".4g"),
    "p": ("p", ".3g"),
}


class Measured(NamedTuple):
    result: Result
    objective: Objective | None
    goodness: Goodness
    criteria: Criteria


class NestedTest(NamedTuple):
    statistic: float
    p: float
    remark: str


class FitComparison:
    """The criteria of fits of the same rows.

    Attributes:
        table: A dict of columns, with a row for each fit: `model`, `parameters`, `dof`,
            `r_squared`, `deviance`, `log_likelihood`, `aic` and `bic`. `statistic` and `p` are of
            the test between a fit and the one before it. What has no meaning is NaN.
        notes: Which test each was, or why there is none.
    """

    def __init__(self, fits: list[Measured]) -> None:
        tests = [_test(*pair) for pair in itertools.pairwise(fits)]
        rows = [asdict(fit.criteria) for fit in fits]
        self.table = {
            "model": np.array([fit.result.model.definition.description for fit in fits]),
            **{
                name: np.array([math.nan if row[name] is None else row[name] for row in rows])
                for name in rows[0]
            },
            "statistic": np.array([math.nan, *(test.statistic for test in tests)]),
            "p": np.array([math.nan, *(test.p for test in tests)]),
        }
        self.notes = [f"{i + 1} against {i}: {test.remark}." for i, test in enumerate(tests, 1)]

    def __repr__(self) -> str:
        models = self.table["model"]
        columns = [["", *map(str, range(1, len(models) + 1))], ["Model", *models]]
        for name, (heading, digits) in _HEADINGS.items():
            if not np.isnan(values := self.table[name]).all():
                columns.append([heading, *("" if np.isnan(x) else f"{x:{digits}}" for x in values)])
        lines = aligned(list(zip(*columns, strict=True)), ">  <" + "  >" * (len(columns) - 2))
        return "\n".join([*lines, "", *self.notes]).rstrip()


def compare(*fits: Fit) -> FitComparison:
    """Return a printable table of the fits' criteria, with the test between nested neighbours.

    That is the F test where the noise was estimated, and otherwise the likelihood-ratio test.
    Under robust or clustered errors it is the Wald test. Fits of different rows are refused.
    """
    if not fits:
        raise TypeError("compare needs at least one fit.")
    measured = [_measured(fit, number) for number, fit in enumerate(fits, 1)]
    for number, fit in enumerate(measured[1:], 2):
        if difference := _difference_in_rows(measured[0], fit):
            raise ValueError(
                f"Fits 1 and {number} are of different rows, so their criteria cannot be "
                f"compared: {difference}."
            )
    return FitComparison(measured)


def _measured(fit: Fit, number: int) -> Measured:
    if not isinstance(fit, Fit):
        hint = " Pass a list as *fits." if isinstance(fit, list | tuple) else ""
        raise TypeError(f"compare takes fits, not a {type(fit).__name__}.{hint}")
    goodness = goodness_of(fit.result, fit.objective)
    if goodness is None:
        raise ValueError(
            f"Fit {number} has neither its rows nor any criteria. Use `resume` to fit it to its "
            "rows again."
        )
    return Measured(fit.result, fit.objective, goodness, Criteria.of(fit.result))


def _difference_in_rows(first: Measured, second: Measured) -> str:
    if first.result.counted != second.result.counted:
        have_gaps = first.result.dropped != second.result.dropped
        advice = "; drop the same rows from both" if have_gaps else ""
        return f"one has {first.result.counted:,} and the other {second.result.counted:,}{advice}"
    mine, theirs = first.goodness.checksums, second.goodness.checksums
    digits = max(1e-9, *(np.finfo(fit.result.model.dtype).resolution for fit in (first, second)))
    for name in mine.keys() & theirs.keys():
        size = math.sqrt(first.result.counted * mine[name][1])
        if (abs(mine[name] - theirs[name]) > digits * np.array([size, mine[name][1]])).any():
            return f"the values of {name.strip('`')} differ"
    return ""


def _test(first: Measured, second: Measured) -> NestedTest:
    small, large = sorted((first, second), key=lambda fit: fit.criteria.parameters)
    if reason := _why_no_test(small, large):
        return NestedTest(math.nan, math.nan, f"no test, since {reason}")
    uncertainty, dof = large.result.uncertainty, large.criteria.dof
    extra = large.criteria.parameters - small.criteria.parameters
    deviances = small.criteria.deviance, large.criteria.deviance
    loss, is_robust = large.result.model.loss, uncertainty.kind in ("sandwich", "clustered")
    if is_robust and (wald := wald_test(small.result, large.result, large.objective, extra)):
        p = scipy.special.fdtrc(extra, min(wald.dof, dof), wald.statistic)
        remark = f"Wald F test on {extra} and {min(wald.dof, dof):,.0f} degrees of freedom"
        return NestedTest(wald.statistic, float(p), f"{remark}, with the {uncertainty.kind} errors")
    is_overdispersed = not loss.has_dispersion and uncertainty.dispersion > 1
    if is_robust and (uncertainty.kind == "clustered" or not is_overdispersed):
        reason = f"with {uncertainty.kind} errors, one model must fix or omit some of the other's"
        return NestedTest(math.nan, math.nan, f"no test, since {reason} parameters")
    is_scaled = is_overdispersed or (loss.has_dispersion and large.result.precision is None)
    with np.errstate(all="ignore"):
        if is_scaled:
            noise = uncertainty.dispersion * large.goodness.total_weight / large.result.counted
            statistic = np.subtract(*np.array(deviances, float)) / extra / noise
        else:
            logs = np.array([fit.criteria.log_likelihood for fit in (large, small)], float)
            statistic = 2 * np.subtract(*logs)
    if math.isnan(statistic):
        return NestedTest(math.nan, math.nan, "no test, since the fits have no likelihood")
    if statistic < -1e-4:
        return NestedTest(math.nan, math.nan, "no test, since the larger model fits worse")
    statistic = max(float(statistic), 0.0)
    if is_scaled:
        p, name = scipy.special.fdtrc(extra, dof, statistic), f"F test on {extra} and {dof:,}"
    else:
        p, name = scipy.special.chdtrc(extra, statistic), f"likelihood-ratio test on {extra}"
    remark = f"{name} degrees of freedom, if the smaller model is a case of the larger"
    return NestedTest(statistic, float(p), remark)


def _why_no_test(small: Measured, large: Measured) -> str:
    losses = [fit.result.model.loss for fit in (small, large)]
    if type(losses[0]) is not type(losses[1]):
        return "their losses differ"
    if not math.isclose(small.goodness.total_weight, large.goodness.total_weight, rel_tol=1e-6):
        return "their weights differ"
    information, rows = large.result.solution.information, large.result.counted
    is_weighted = not math.isclose(large.goodness.total_weight, rows)
    if is_weighted and information and not information.has_precisions:
        return "sampling weights give no likelihood"
    if small.result.penalties or large.result.penalties:
        return "a fit has a penalty"
    if small.criteria.parameters == large.criteria.parameters or not _may_be_nested(small, large):
        return "neither model is a case of the other"
    return ""


def _may_be_nested(small: Measured, large: Measured) -> bool:
    """Return False where the larger model is known not to give the smaller one's predictions."""
    if small.objective is not None and large.objective is not None:
        inner = sample_of(small.objective, small.result.solution.theta)
        outer = sample_of(large.objective, large.result.solution.theta)
        if outer.design is not None and np.array_equal(inner.y, outer.y):
            change = inner.predictions - outer.predictions
            return is_in_span(outer.design, change, abs(outer.predictions).max())
    sources = [fit.result.model.definition.sources.values() for fit in (small, large)]
    few, many = ({source.column for source in each} for each in sources)
    return few <= many
