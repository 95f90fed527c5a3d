"""How well a fit describes its rows: residuals, R², the deviance and the log-likelihood.

The definitions are statsmodels'. All follow from one pass over the rows, which is made when the
first of them is asked for, and whose few sums are saved with the fit.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, column, variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.errors.rows import totals, where_counted
from downslope.problem.error_bars import count_missing_cells, rescales_residuals
from downslope.problem.names import unknown
from downslope.problem.objective import MEAN_WEIGHT, Objective, RowGraph
from downslope.problem.reading import TARGET
from downslope.problem.work import work_per_row
from downslope.results.linear_span import lacks_intercept
from downslope.results.result import Goodness, Result

type ResidualKind = Literal["response", "pearson", "deviance"]

_CENTRE, _PRECISION, _IS_REPEATED = "centre of y", "precision of a row", "weights repeat rows"
_MAX_INTERPRETED = 1 << 25  # Operations. More repay compiling.


def _for_one_pass(objective: Objective, nodes: tuple[Node, ...]) -> Objective:
    is_large = work_per_row(nodes, objective.rows) * objective.count > _MAX_INTERPRETED
    return objective.on(
        objective.rows, dtype=np.float64, native=objective.engine.native and is_large
    )


@graph_cache
def _sums(graph: RowGraph, checked: tuple[Node, ...]) -> tuple[Node, ...]:
    """Return the sums of the loss, the deviance, the log-likelihood, and three for y's variance.

    Then come the sums of each `checked` column and of its square.
    """
    loss, prediction, y = graph.loss, Traced(graph.prediction)[None], Traced(graph.target)[None]
    row_weight, scale = Traced(graph.weight), Traced(variable(_PRECISION))
    weight = row_weight * Traced(graph.cell_weights)
    deviance, density = loss.deviance(prediction, y), None
    if loss.target == "none":
        density = -weight * scale * Traced(graph.unweighted)
    elif (single := loss.log_density(prediction, y, lift(1.0))) is not None:
        aggregated = loss.log_density(prediction, y, weight * scale)
        density = np.where(Traced(variable(_IS_REPEATED)) > 0, weight * scale * single, aggregated)
    deviations = y[0] - Traced(variable(_CENTRE, graph.target.shape))
    terms = (
        row_weight * Traced(graph.unweighted),
        lift(math.nan if deviance is None else weight * deviance),
        lift(math.nan if density is None else np.where(weight != 0, density, 0)),
        weight * deviations**2,
    )
    columns = (Traced(each) for each in checked)
    return (
        totals(*(where_counted(graph, each) for each in terms)),
        build.total(where_counted(graph, weight * deviations).node),
        build.total(where_counted(graph, weight + 0 * y).node),
        *(totals(where_counted(graph, x), where_counted(graph, x * x)) for x in columns),
    )


def _checked_columns(objective: Objective) -> dict[str, Node]:
    """Return the columns that tell fits of other rows apart: the target, if there is one."""
    model, columns = objective.model, objective.rows.columns
    if TARGET in columns:
        return {TARGET: objective.graph.target}
    sources = model.definition.sources
    plain = (name for name, shape in model.shapes.items() if not shape and name in columns)
    return {sources[name].column: column(name) for name in plain}


def _precision(result: Result, objective: Objective) -> float:
    """Return the precision that the likelihood gives to a row of weight 1."""
    loss, uncertainty = objective.graph.loss, result.uncertainty
    if not loss.has_dispersion:
        return objective.mean_weight
    share = (
        objective.counted / objective.count
    )  # The mean weight of the rows that count is 1/share.
    if objective.precision is not None:
        return objective.precision / objective.count
    if loss.is_quadratic:  # The variance at its maximum likelihood.
        data_loss = result.solution.loss - objective.penalty.value(result.solution.theta)
        outputs = (
            objective.graph.prediction.size - count_missing_cells(objective.rows) / result.counted
        )
        return share * outputs / data_loss if data_loss > 0 else math.inf
    return share / uncertainty.dispersion


@np.errstate(all="ignore")
def measure(result: Result, objective: Objective) -> Goodness:
    """Make the pass over the fit's rows. Raises ValueError if they give another loss."""
    graph, theta, loss = objective.graph, result.solution.theta, objective.graph.loss
    checked, weighting = _checked_columns(objective), objective.weighting
    nodes = _sums(graph, tuple(checked.values()))
    centre = np.zeros(graph.target.shape)
    if loss.is_quadratic:  # Any value near the mean keeps the digits of the sum of squares.
        centre = objective.rows.scattered(16).columns[TARGET].mean(0, dtype=float)
    inputs = {
        _CENTRE: centre,
        _PRECISION: _precision(result, objective),
        _IS_REPEATED: float(not (loss.has_dispersion or weighting.are_trials)),
    }
    sums, deviations, weights, *checksums = _for_one_pass(objective, nodes).sums(nodes)(
        theta, **inputs
    )
    total, deviance, log_likelihood, squares = sums.tolist()
    log_likelihood -= result.solution.prior_chi_square / 2
    check_same_loss(result, objective, total / objective.count)

    r_squared, count = math.nan, objective.count
    if loss.is_quadratic:
        spread = squares - np.nansum(np.square(deviations) / weights)
        if lacks_intercept(objective, theta):
            spread += np.nansum(weights * np.square(centre + deviations / weights))
        r_squared = 1 - deviance / spread if spread > 0 else math.nan
    is_likelihood = result.uncertainty.kind == "likelihood" or loss.target != "none"
    are_counts = loss.has_dispersion or weighting.are_trials or not weighting.has_fractions
    return Goodness(
        r_squared=_or_none(r_squared),
        deviance=_or_none(deviance * objective.mean_weight),
        log_likelihood=_or_none(log_likelihood) if is_likelihood and are_counts else None,
        total_weight=objective.mean_weight * count,
        checksums=dict(zip(checked, checksums, strict=True)),
    )


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def check_same_loss(result: Result, objective: Objective, data_loss: float) -> None:
    solution = result.solution
    loss = data_loss + objective.penalty.value(solution.theta)
    # Rounding error in y and the model is all that is left of an exact fit's loss.
    digits = np.finfo(result.model.dtype).eps ** 0.5
    y = objective.rows.scattered(16).columns.get(TARGET, np.ones(1))
    size = float(abs(y.astype(float)).max())
    floor = (digits * size) ** 2 if objective.graph.loss.is_quadratic else digits * size
    if not math.isclose(loss, solution.loss, rel_tol=max(1e-4, 10 * digits), abs_tol=floor):
        raise ValueError(
            f"These are not the rows that were fitted: they give a loss of {loss:.6g}, and the fit "
            f"has {solution.loss:.6g}. Was the data changed after the fit?"
        )


def goodness_of(result: Result, objective: Objective | None) -> Goodness | None:
    """Return the sums that the result has kept, after measuring them if its rows are at hand."""
    if result.goodness is None and objective is not None:
        result.goodness = measure(result, objective)
    return result.goodness


def keep_goodness(result: Result, objective: Objective | None) -> None:
    """Measure a finished fit before it is shown or parted from its rows, if that says anything."""
    loss = result.model.loss
    has_criteria = (
        loss.is_quadratic or loss.is_likelihood or result.uncertainty.kind == "likelihood"
    )
    if has_criteria and result.solution.status not in ("running", "diverged", "failed"):
        # The rows may have changed, or their cluster closed. The fit can still be shown and saved.
        with suppress(Exception):
            goodness_of(result, objective)


@dataclass(frozen=True)
class Criteria:
    """A fit's measures of goodness. Each is None where the loss gives it no meaning."""

    parameters: int  # How many the data determine.
    dof: int
    r_squared: float | None
    deviance: float | None
    log_likelihood: float | None
    aic: float | None
    bic: float | None

    @classmethod
    def of(cls, result: Result, objective: Objective | None = None) -> Criteria:
        goodness, uncertainty = goodness_of(result, objective), result.uncertainty
        parameters, dof = uncertainty.rank + result.model.loss.shape_parameters, uncertainty.dof
        if goodness is None:
            return cls(parameters, dof, None, None, None, None, None)
        aic = bic = None
        # A penalty leaves fewer effective parameters than there are.
        if goodness.log_likelihood is not None and not result.penalties:
            aic = 2 * parameters - 2 * goodness.log_likelihood
            bic = aic + parameters * (math.log(dof + uncertainty.rank) - 2)
        measured = goodness.r_squared, goodness.deviance, goodness.log_likelihood
        return cls(parameters, dof, *measured, aic, bic)

    def text(self) -> str:
        """Return the report's line, or nothing if there is nothing to say."""
        parts = [] if self.aic is None or math.isinf(self.aic) else [f"AIC {self.aic:,.1f}"]
        freedom = f"on {self.dof:,} degree{'' if self.dof == 1 else 's'} of freedom"
        if self.r_squared is not None:
            nines = -math.log10(min(max(1 - self.r_squared, 1e-7), 0.01))
            parts.insert(0, f"R² {self.r_squared:.{math.ceil(nines) + 1}f} {freedom}")
        elif self.deviance is not None:
            digits = ",.0f" if self.deviance >= 1000 else ".4g"
            parts.insert(0, f"deviance {self.deviance:{digits}} {freedom}")
        return ", ".join(parts)


@np.errstate(all="ignore")
def residuals(result: Result, objective: Objective, kind: ResidualKind) -> np.ndarray | None:
    """Return a residual for each row, or None if the loss has none of this kind."""
    if kind not in ("response", "pearson", "deviance"):
        raise unknown(kind, "kind", "a kind of residual", ["response", "pearson", "deviance"])
    graph = objective.traced or objective.graph
    if kind != "response" and rescales_residuals(objective.rows):
        graph = objective.graph  # It allows for sigma_x, and for correlated errors.
    loss, prediction, y = graph.loss, Traced(graph.prediction), Traced(graph.target)
    if loss.target == "classes" and kind == "response":
        value = (y == np.arange(graph.prediction.size)) - loss.probability(prediction)
    elif (
        loss.target == "none"
        or graph.prediction.shape != graph.target.shape
        or (loss.target == "two classes" and not loss.is_likelihood)
    ):
        return None
    else:
        mean = loss.mean(prediction)
        value, weight = (
            y - mean,
            Traced(graph.weight) * Traced(graph.cell_weights) * Traced(MEAN_WEIGHT),
        )
        if kind != "response" and loss.variance(mean) is None:
            return None
        if kind == "pearson":
            value = value * np.sqrt(weight / loss.variance(mean))
        elif kind == "deviance":
            value = np.sign(value) * np.sqrt(weight * np.maximum(loss.deviance(prediction, y), 0))
    if objective.model.mixes_rows and objective.dropped:  # Such rows stay, with no weight.
        value = np.where(Traced(graph.weight) != 0, value, np.nan)
    if graph.cell_weights.per_row:
        value = np.where(Traced(graph.cell_weights) != 0, value, np.nan)
    nodes = (lift(value).node,)
    return _for_one_pass(objective, nodes).by_row(nodes, result.solution.theta)[0]
