"""Measures the goodness of many fits, so that they keep it when they part from their rows."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from downslope.data.splits.split import blocks
from downslope.graph.numpy_engine import span_rows
from downslope.methods.by_span import sums_by_span, values_by_span
from downslope.methods.many import Jobs
from downslope.problem.objective import Objective
from downslope.problem.rows.reading import TARGET, row_weight
from downslope.results import goodness
from downslope.results.linear_span import declares_intercept, design_of, is_through_origin
from downslope.results.many.store import Results

_BATCH_CELLS = 1 << 18  # Rows times parameters and outputs, few enough to stay in cache.


def measure_all(
    results: Results,
    batches: Iterable[tuple[Jobs, np.ndarray]],
    objective_of: Callable[[int], Objective],
) -> None:
    """Keep the goodness of each fit whose rows still give its loss.

    Args:
        batches: Jobs, with their positions among the fits. Other fits are measured one at a time.
    """
    is_left = ~results.has_failed
    is_together = is_left.copy()
    is_together[list(results.solutions)] = False
    # The rows may have changed, or their cluster closed. The fits can still be saved.
    with suppress(Exception):
        for jobs, positions in batches:
            chosen = is_together[positions] & _shares_weighting(jobs)
            if goodness.has_criteria(results.model.loss, results.kind):
                _measure_jobs(results, jobs.only(chosen), positions[chosen])
            is_left[positions[chosen]] = False
    for position in np.flatnonzero(is_left).tolist():
        result = results.result(position)
        with suppress(Exception):
            goodness.keep_goodness(result, objective_of(position))
        if kept := result.goodness:
            numbers = {name: x for name, x in vars(kept).items() if name != "checksums"}
            results.set_goodness(position, numbers, kept.checksums)


def _shares_weighting(jobs: Jobs) -> np.ndarray | bool:
    """Return where a job's own weights surely mean what those of all the rows do."""
    objective, weighting = jobs.objective, jobs.objective.weighting
    if objective.graph.loss.has_dispersion:
        return True
    if not weighting.are_trials:
        return not (weighting.has_fractions or weighting.is_aggregated)
    columns = objective.rows.columns
    y = columns[TARGET].reshape(objective.rows.count, -1)
    is_rate = (y != np.rint(y)).any(1) & (row_weight(columns) > 0)
    return np.diff(np.append(0, is_rate.cumsum())[jobs.spans])[:, 0] > 0


def _measure_jobs(results: Results, jobs: Jobs, positions: np.ndarray) -> None:
    objective = jobs.objective
    width = (objective.parameters.size + 1) * objective.graph.prediction.size
    for part in blocks(np.append(0, jobs.totals.rows.cumsum()), _BATCH_CELLS // width):
        _measure_batch(results, jobs, part, positions[part])


@np.errstate(all="ignore")
def _measure_batch(results: Results, jobs: Jobs, part: slice, positions: np.ndarray) -> None:
    graph, totals, spans = jobs.objective.graph, jobs.totals, jobs.spans[part]
    theta, loss, data_loss, dispersion = (
        results.columns[name][positions] for name in ("theta", "loss", "data_loss", "dispersion")
    )
    rows, columns = totals.rows[part], jobs.objective.rows.columns
    y = (
        columns[TARGET][span_rows(spans)].astype(float)
        if TARGET in columns
        else np.ones(rows.sum())
    )
    centre = np.zeros((len(rows), *graph.target.shape))
    if graph.loss.is_quadratic:
        centre = (sums_by_span(y, spans).T / rows).T
    facts = goodness.Facts(
        rows,
        totals.counted[part],
        totals.mean_weight[part],
        None if totals.precision is None else totals.precision[part],
        data_loss,
        dispersion,
        graph.prediction.size,
        centre,
        results.kind,
    )
    checked = goodness.checked_columns(jobs.objective)
    nodes = goodness.row_terms(graph, tuple(checked.values()))
    objective = goodness.for_one_pass(jobs.objective, nodes, int(results.columns["rows"].sum()))
    inputs = {name: x[part] for name, x in jobs.all_inputs.items()}
    inputs |= goodness.term_inputs(objective, facts)
    sums = [sums_by_span(x, spans) for x in values_by_span(objective, nodes, spans, theta, inputs)]

    is_uncentred = np.zeros(len(rows), bool)
    needs_design = graph.loss.is_quadratic and not declares_intercept(objective)
    if needs_design and (design := design_of(objective)) is not None:
        linear = values_by_span(objective, (design, graph.prediction), spans, theta, inputs)
        is_uncentred = _lack_intercepts(linear[0], linear[1], rows, (jobs.low < jobs.high)[part])
    numbers = goodness.measures_from(objective, facts, sums, is_uncentred)

    largest = np.maximum.reduceat(abs(y).reshape(len(y), -1).max(1), rows.cumsum() - rows)
    kept = goodness.is_same_loss(results.model, sums[0] / rows + (loss - data_loss), loss, largest)
    results.set_goodness(
        positions[kept],
        {name: x[kept] for name, x in numbers.items()},
        {name: x[kept] for name, x in goodness.checksums_from(checked, sums).items()},
    )


def _lack_intercepts(
    design: np.ndarray, predictions: np.ndarray, sizes: np.ndarray, is_free: np.ndarray
) -> np.ndarray:
    """Return which fits are regressions through the origin. Their rows follow one another."""
    lacks, starts = np.zeros(len(sizes), bool), sizes.cumsum() - sizes
    for size in np.unique(sizes):
        at = np.flatnonzero(sizes == size)
        rows = starts[at, None] + np.arange(size)
        designs = np.where(is_free[at, None], design[rows].reshape(len(at), -1, len(is_free.T)), 0)
        lacks[at] = is_through_origin(designs, predictions[rows].reshape(len(at), -1))
    return lacks
