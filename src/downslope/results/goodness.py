"""How well a fit describes its rows: residuals, R², the deviance and the log-likelihood.

The definitions are statsmodels'. All follow from one pass over the rows, which is made when the
first of them is asked for, and whose few sums are saved with the fit.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from downslope.data.messages import counted
from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, column, variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.errors.rows import where_counted
from downslope.methods.solution import Kind
from downslope.problem.losses import Loss
from downslope.problem.model import Model
from downslope.problem.names import unknown
from downslope.problem.objective import MEAN_WEIGHT, Objective, RowGraph
from downslope.problem.rows.error_bars import count_missing_cells, rescales_residuals
from downslope.problem.rows.reading import TARGET
from downslope.problem.work import work_per_row
from downslope.results.linear_span import lacks_intercept
from downslope.results.result import Goodness, Result
from downslope.results.uncertainty import Numbers

type ResidualKind = Literal["response", "pearson", "deviance"]

_CENTRE, _PRECISION, _IS_REPEATED = "centre of y", "precision of a row", "weights repeat rows"
_MAX_INTERPRETED = 1 << 25  # Operations. More repay compiling.


class Facts(NamedTuple):
    """What is known before the pass over the rows: numbers, or arrays with the fits first."""

    rows: Numbers
    counted: Numbers
    mean_weight: Numbers
    precision: Numbers | None  # With error bars, the sum of 1/sigma² over the rows.
    data_loss: Numbers
    dispersion: Numbers
    outputs: float  # The mean number of a row's cells that are not missing.
    centre: np.ndarray  # Any value near the mean of y keeps the digits of its sum of squares.
    kind: Kind | None


def for_one_pass(objective: Objective, nodes: tuple[Node, ...], rows: int = 0) -> Objective:
    """Return a copy that compiles only if its rows, or so many `rows`, repay that."""
    is_large = work_per_row(nodes, objective.rows) * (rows or objective.count) > _MAX_INTERPRETED
    return objective.on(
        objective.rows, dtype=np.float64, native=objective.engine.native and is_large
    )


@graph_cache
def row_terms(graph: RowGraph, checked: tuple[Node, ...]) -> tuple[Node, ...]:
    """Return a row's part in the loss, the deviance, the log-likelihood, and y's variance (three).

    Then come each `checked` column and its square.
    """
    loss, prediction, y = graph.loss, Traced(graph.prediction)[None], Traced(graph.target)[None]
    row_weight, scale = Traced(graph.weight), Traced(variable(_PRECISION))
    weight = row_weight * Traced(graph.cell_weights)
    deviance, density = loss.deviance(prediction, y), None
    if loss.target == "none":
        density = -weight * scale * Traced(graph.unweighted)
    elif loss.is_quadratic:  # `measures_from` adds the residuals' part.
        density = loss.log_density(y, y, weight * scale)
    elif loss.has_dispersion:  # Its weights are precisions.
        density = loss.log_density(prediction, y, weight * scale)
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
    powers = (x for each in map(Traced, checked) for x in (each, each * each))
    return (
        *(where_counted(graph, each).sum().node for each in terms),
        *(
            where_counted(graph, each[0]).node
            for each in (weight * deviations[None], weight + 0 * y)
        ),
        *(where_counted(graph, each).sum().node for each in powers),
    )


def checked_columns(objective: Objective) -> dict[str, Node]:
    """Return the columns that tell fits of other rows apart: the target, if there is one."""
    model, columns = objective.model, objective.rows.columns
    if TARGET in columns:
        return {TARGET: objective.graph.target}
    sources = model.definition.sources
    plain = (name for name, shape in model.shapes.items() if not shape and name in columns)
    return {sources[name].column: column(name) for name in plain}


def _precision(loss: Loss, facts: Facts) -> Numbers:
    """Return the precision that the likelihood gives to a row of weight 1."""
    if not loss.has_dispersion:
        return facts.mean_weight
    if facts.precision is not None:
        return facts.precision / facts.rows
    share = facts.counted / facts.rows  # The mean weight of the rows that count is 1/share.
    if loss.is_quadratic:  # The variance at its maximum likelihood.
        return np.divide(share * facts.outputs, np.maximum(facts.data_loss, 0))
    return np.divide(share, facts.dispersion)


def term_inputs(objective: Objective, facts: Facts) -> dict[str, np.ndarray]:
    """Return the values of the run-time inputs that `row_terms` adds to the model's."""
    loss = objective.graph.loss
    is_repeated = not objective.weighting.are_trials
    return {
        _CENTRE: facts.centre,
        _PRECISION: np.asarray(_precision(loss, facts)),
        _IS_REPEATED: np.full(np.shape(facts.rows), float(is_repeated)),
    }


def measures_from(
    objective: Objective, facts: Facts, sums: list[np.ndarray], is_uncentred: np.ndarray | bool
) -> dict[str, np.ndarray]:
    """Return the numbers of `Goodness`, with NaN for None, from the sums of `row_terms`."""
    loss, weighting = objective.graph.loss, objective.weighting
    _, deviance, log_likelihood, squares, deviations, weights = sums[:6]
    r_squared = meaningless = np.full(np.shape(deviance), np.nan)
    if loss.is_quadratic:
        # From the fit's own loss: an exact fit's residuals differ each time they are computed.
        chi_square = _precision(loss, facts) * facts.data_loss * facts.rows
        log_likelihood = log_likelihood - np.nan_to_num(chi_square) / 2
        cells, means = tuple(range(np.ndim(deviance), np.ndim(weights))), deviations / weights
        spread = squares - np.nansum(deviations * means, cells)
        level = np.nansum(weights * np.square(facts.centre + means), cells)
        spread = spread + np.where(is_uncentred, level, 0)
        r_squared = np.where(spread > 0, 1 - deviance / spread, np.nan)
    is_likelihood = facts.kind == "likelihood" or loss.target != "none"
    are_counts = loss.has_dispersion or weighting.are_trials or not weighting.has_fractions
    return {
        "r_squared": r_squared,
        "deviance": deviance * facts.mean_weight,
        "log_likelihood": log_likelihood if is_likelihood and are_counts else meaningless,
        "total_weight": np.asarray(facts.mean_weight * facts.rows),
    }


def checksums_from(names: Iterable[str], sums: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Return the sums of each checked column and of its square, from the sums of `row_terms`."""
    pairs = zip(names, sums[6::2], sums[7::2], strict=True)
    return {name: np.stack(pair, -1) for name, *pair in pairs}


@np.errstate(all="ignore")
def measure(result: Result, objective: Objective) -> Goodness:
    """Make the pass over the fit's rows. Raises ValueError if they give another loss."""
    graph, theta, loss = objective.graph, result.solution.theta, objective.graph.loss
    centre = np.zeros(graph.target.shape)
    if loss.is_quadratic:
        centre = objective.rows.scattered(16).columns[TARGET].mean(0, dtype=float)
    facts = Facts(
        objective.count,
        objective.counted,
        objective.mean_weight,
        objective.precision,
        result.solution.loss - objective.penalty.value(theta),
        result.uncertainty.dispersion,
        graph.prediction.size - count_missing_cells(objective.rows) / result.counted,
        centre,
        result.uncertainty.kind,
    )
    checked = checked_columns(objective)
    nodes = tuple(map(build.total, row_terms(graph, tuple(checked.values()))))
    sums = for_one_pass(objective, nodes).sums(nodes)(theta, **term_inputs(objective, facts))
    check_same_loss(result, objective, float(sums[0]) / objective.count)
    is_uncentred = loss.is_quadratic and lacks_intercept(objective, theta)
    found = measures_from(objective, facts, sums, is_uncentred)
    found["log_likelihood"] = found["log_likelihood"] - result.solution.prior_chi_square / 2
    return Goodness.of(found, checksums_from(checked, sums))


def is_same_loss(model: Model, found: Numbers, kept: Numbers, largest_y: Numbers) -> np.ndarray:
    """Return whether a loss that was computed anew is the fit's, to within rounding."""
    # Rounding error in y and the model is all that is left of an exact fit's loss.
    digits = float(np.finfo(model.dtype).eps ** 0.5)
    floor = (digits * largest_y) ** 2 if model.loss.is_quadratic else digits * largest_y
    return np.asarray(np.isclose(found, kept, max(1e-4, 10 * digits), floor))


def check_same_loss(result: Result, objective: Objective, data_loss: float) -> None:
    solution = result.solution
    loss = data_loss + objective.penalty.value(solution.theta)
    y = objective.rows.scattered(16).columns.get(TARGET, np.ones(1))
    if not is_same_loss(result.model, loss, solution.loss, float(abs(y.astype(float)).max())):
        raise ValueError(
            f"These are not the rows that were fitted: they give a loss of {loss:.6g}, and the fit "
            f"has {solution.loss:.6g}. Was the data changed after the fit?"
        )


def goodness_of(result: Result, objective: Objective | None) -> Goodness | None:
    """Return the sums that the result has kept, after measuring them if its rows are at hand."""
    if result.goodness is None and objective is not None:
        result.goodness = measure(result, objective)
    return result.goodness


def has_criteria(loss: Loss, kind: Kind | None) -> bool:
    """Return whether measures of goodness say anything, under this loss and kind of errors."""
    return loss.is_quadratic or loss.is_likelihood or kind == "likelihood"


def keep_goodness(result: Result, objective: Objective | None) -> None:
    """Measure a finished fit before it is shown or parted from its rows, if that says anything."""
    is_finished = result.solution.status not in ("running", "diverged", "failed")
    if is_finished and has_criteria(result.model.loss, result.uncertainty.kind):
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
        freedom = f"on {counted(self.dof, 'degree')} of freedom"
        freedom = freedom if self.dof >= 0 else "on the training rows"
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
        value = y - mean
        weight = Traced(graph.weight) * Traced(graph.cell_weights) * Traced(MEAN_WEIGHT)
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
    return for_one_pass(objective, nodes).by_row(nodes, result.solution.theta)[0]
