"""From the user's data to a fit's rows, in one piece or in many.

Each piece is cleaned and surveyed. The surveys together decide the levels and classes, in which
each piece is then settled.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from downslope.data.categories import Categories, as_categories
from downslope.data.messages import listing
from downslope.data.rows import Rows, is_sparse, row_slices
from downslope.data.tables import MemoryTable, Table
from downslope.problem import partitions
from downslope.problem.formulas.definition import FormulaModel, table_for
from downslope.problem.losses import Loss
from downslope.problem.models.definitions import Definition, column_named
from downslope.problem.partitions import Partitions
from downslope.problem.rows.error_bars import (
    leave_out_missing_cells,
    set_aside_covariance,
    settle_error_bars,
)
from downslope.problem.rows.reading import (
    CLUSTERS,
    SIGMA,
    TARGET,
    TRIALS,
    WEIGHTS,
    Reading,
    read_for_fit,
    row_weight,
)
from downslope.problem.rows.weighting import Weighting, has_fractions, use_trials, weighting_of

_USUAL_PAIRS = ((False, True), (0, 1), (-1, 1))


@dataclass(frozen=True)
class Request:
    definition: Definition
    loss: Loss
    missing: Literal["raise", "drop", "weigh zero"]
    levels: Mapping[str, tuple]  # Those of an earlier fit, which hold; its classes are TARGET's.
    units: Mapping[str, str] | None = None  # Likewise.


@dataclass(frozen=True)
class Survey:
    count: int
    dropped: int
    levels: dict[str, tuple]
    dtypes: dict[str, np.dtype]
    titles: dict[str, str]
    has_shares: bool = False  # The target holds proportions, not classes.
    weighting: Weighting = field(default_factory=Weighting)
    weight: float = 0.0  # Summed over the rows, with error bars.
    plain_weight: float = 0.0  # Without them.
    counted: int = 0  # Rows whose weight is not zero.
    units: dict[str, str] = field(default_factory=dict)
    orders: dict[str, tuple] = field(default_factory=dict)  # The levels of ordered categories.


class Intake(NamedTuple):
    rows: Rows
    survey: Survey
    levels: dict[str, tuple]
    classes: tuple | None

    @property
    def precision(self) -> float | None:
        """With error bars, the sum of 1/sigma² over the rows, by weights of mean 1."""
        survey = self.survey
        return (
            survey.weight * survey.counted / survey.plain_weight if SIGMA in survey.titles else None
        )


def take_in(
    request: Request, data: object, table: Table | None, extras: Mapping[str, Any]
) -> Intake:
    """Read and check a fit's rows.

    `extras` has the TARGET, WEIGHTS and SIGMA that were given, as arrays or column names.
    """
    if partitions.is_dask(data):
        return _take_in_partitions(request, data, table, extras)
    if isinstance(data, dict) and table is not None and any(map(partitions.is_dask, data.values())):
        data, extras = partitions.gathered(data, _columns_used(request, table, extras), extras)
        table = MemoryTable(data, list(data))
    reading, survey = _cleaned(request, data, extras, table)
    levels, classes = _decided(request, survey)
    return Intake(_settled(reading, survey, levels, classes), survey, levels, classes)


def _columns_used(request: Request, table: Table, extras: Mapping[str, Any]) -> list[str]:
    definition = request.definition
    names = [source.column for source in definition.sources.values()]
    names += [
        column_named(value, table, key.strip("`"))
        for key, value in extras.items()
        if isinstance(value, str)
    ]
    if isinstance(definition, FormulaModel):
        names += definition.target_columns.values()
    return names


def _take_in_partitions(
    request: Request, data: object, table: Table | None, extras: Mapping[str, Any]
) -> Intake:
    names = [] if table is None else _columns_used(request, table, extras)
    used = [column for column in getattr(data, "columns", ()) if str(column) in names]
    asked, pieces = partitions.shared(request), partitions.split(data, extras, used)
    cleaned = partitions.kept_on_workers(
        [partitions.task(_cleaned_part, asked, *piece, names, i) for i, piece in enumerate(pieces)]
    )
    surveys = partitions.computed([each[1] for each in cleaned])
    survey = _merged(surveys)
    levels, classes = _decided(request, survey)
    decision = partitions.shared((survey, levels, classes))
    parts = partitions.kept_on_workers(
        [
            partitions.task(_settled_part, each, decision)
            for each, own in zip(cleaned, surveys, strict=True)
            if own.count
        ]
    )
    counts = [each.count for each in surveys if each.count]
    return Intake(Partitions.of(parts, counts), survey, levels, classes)


def _cleaned_part(
    request: Request, data: object, extras: Mapping[str, Any], names: list[str], number: int
) -> tuple[Reading, Survey]:
    table = table_for(request.definition, data, names)
    return _cleaned(request, data, extras, table, f" of partition {number}")


def _cleaned(
    request: Request, data: object, extras: Mapping[str, Any], table: Table | None, where: str = ""
) -> tuple[Reading, Survey]:
    loss, definition = request.loss, request.definition
    reading = read_for_fit(definition, data, table, loss, extras, request.units)
    covariance = set_aside_covariance(reading)
    reading.where, count = where, reading.count()
    if request.missing != "raise":
        leave_out_missing_cells(reading, loss)
    missing = reading.missing_rows(allowed=request.missing != "raise")
    dropped = 0 if missing is None else int(missing.sum())
    if missing is not None and request.missing == "weigh zero":
        reading.leave_out_of_loss(missing)
    elif missing is not None:
        reading.drop(missing)
        count -= dropped
    if not count:
        return reading, Survey(0, dropped, {}, {}, reading.titles)
    if TRIALS in extras:
        use_trials(reading)
    has_shares = TRIALS in extras or (loss.target != "none" and _check_target(reading, loss))
    settle_error_bars(reading, definition, loss, covariance)
    weight, plain_weight, counted = _weigh(reading, count)
    weighting = weighting_of(reading.columns, has_shares, has_counts=loss.target == "counts")
    if TRIALS in extras:  # With weights besides, the trials stand for others that were not seen.
        weighting = weighting._replace(makes_counts=WEIGHTS not in extras, is_aggregated=True)
    dtypes = {name: x.dtype for name, x in reading.columns.items() if not isinstance(x, Categories)}
    units = {name: str(unit) for name, unit in reading.units.items()}
    return reading, Survey(
        count,
        dropped,
        reading.levels({}),
        dtypes,
        reading.titles,
        has_shares,
        weighting,
        weight,
        plain_weight,
        counted,
        units,
        reading.orders,
    )


def _check_target(reading: Reading, loss: Loss) -> bool:
    """Check y, and turn class labels into categories. Return whether it holds proportions."""
    y, title = reading.columns[TARGET], reading.titles[TARGET]
    if is_sparse(y):
        raise TypeError(f"{title} must be a dense array.")
    if loss.needs_positive_target:
        reading.require(TARGET, lambda x: x > 0, f"must be positive for the {loss} loss")
    elif loss.target == "counts":
        reading.require(TARGET, lambda x: x >= 0, f"must not be negative for the {loss} loss")
    if "classes" not in loss.target:
        return False
    may_be_shares = loss.target == "two classes" and loss.is_likelihood
    are_floats = not isinstance(y, Categories) and y.dtype.kind == "f"
    if may_be_shares and are_floats and y.min() >= 0 and y.max() <= 1 and has_fractions(y):
        return True
    labels = as_categories(y)
    if loss.target == "classes":
        if labels.codes.size != len(labels):
            raise ValueError(
                f"{title} must hold one class label for each row, not shape {labels.codes.shape}."
            )
        labels = replace(labels, codes=labels.codes.reshape(-1))
    reading.columns[TARGET] = labels
    return False


def _weigh(reading: Reading, count: int) -> tuple[float, float, int]:
    """Check the weights. Return their sums with and without error bars, and how many count."""
    given = [key for key in (WEIGHTS, SIGMA) if key in reading.columns]
    if not given:
        return count, count, count
    for key in given:
        column = reading.columns[key]
        if is_sparse(column) or column.size != count:
            raise ValueError(
                f"{reading.titles[key]} needs one number for each row, but has shape "
                f"{column.shape}."
            )
        reading.columns[key] = column.reshape(count)
    if WEIGHTS in given:
        reading.require(WEIGHTS, lambda x: x >= 0, "must not be negative")
    if SIGMA in given:
        reading.require(SIGMA, lambda x: x > 0, "must be positive")
    total, counted = 0.0, 0
    for part in row_slices(reading.columns[given[0]], count):
        weights = row_weight({key: reading.columns[key][part].astype(float) for key in given})
        total, counted = total + float(weights.sum()), counted + int(np.count_nonzero(weights))
    plain = float(reading.columns[WEIGHTS].sum(dtype=float)) if WEIGHTS in given else count
    return total, plain, counted


def _merged(surveys: list[Survey]) -> Survey:
    levels: dict[str, set] = {}
    dtypes: dict[str, np.dtype] = {}
    for survey in surveys:
        for name, own in survey.levels.items():
            levels.setdefault(name, set()).update(own)
        for name, dtype in survey.dtypes.items():
            dtypes[name] = np.promote_types(dtypes.get(name, dtype), dtype)
    summed: dict[str, Any] = {
        x: sum(getattr(each, x) for each in surveys)
        for x in ("count", "dropped", "weight", "plain_weight", "counted")
    }
    return replace(
        surveys[0],
        levels={name: tuple(sorted(own)) for name, own in levels.items()},
        dtypes=dtypes,
        orders={name: order for each in surveys for name, order in each.orders.items()},
        has_shares=any(each.has_shares for each in surveys),
        weighting=Weighting.merged(each.weighting for each in surveys if each.count),
        **summed,
    )


def _decided(request: Request, survey: Survey) -> tuple[dict[str, tuple], tuple | None]:
    """Return the inputs' levels, and the classes."""
    if not survey.count:
        raise ValueError(
            "Every row has a missing value." if survey.dropped else "The data has no rows."
        )
    if not 0 < survey.weight < np.inf:
        raise ValueError("The weights overflow." if survey.weight else "The weights are all zero.")
    loss, levels = request.loss, survey.levels | dict(request.levels)
    classes = levels.pop(TARGET, None)
    if len(levels.pop(CLUSTERS, (0, 1))) < 2:
        raise ValueError(
            f"Clustered errors need at least two clusters, but {survey.titles[CLUSTERS]} has the "
            "same value in every row."
        )
    if "classes" not in loss.target or survey.has_shares:
        return levels, (0, 1) if "classes" in loss.target else None
    assert classes is not None
    if len(classes) == 1 and loss.target == "two classes":
        pairs = _USUAL_PAIRS if isinstance(classes[0], bool) else _USUAL_PAIRS[1:]
        classes = next((pair for pair in pairs if classes[0] in pair), classes)
    is_measured = len(classes) > max(survey.count / 2, 2) and any(
        isinstance(label, float) and label % 1 for label in classes
    )
    if is_measured:
        raise ValueError(
            f"The {loss} loss needs classes, but {survey.titles[TARGET]} holds measurements: "
            f"{len(classes):,} different values in {survey.count:,} rows."
        )
    if len(classes) < 2 or (len(classes) > 2 and loss.target == "two classes"):
        advice = ' For more, use loss="softmax".' if len(classes) > 2 else ""
        raise ValueError(
            f"The {loss} loss needs two classes, but {survey.titles[TARGET]} has {len(classes):,}: "
            f"{listing(classes)}.{advice}"
        )
    return levels, classes


def _settled(
    reading: Reading, survey: Survey, levels: dict[str, tuple], classes: tuple | None
) -> Rows:
    known = dict(levels)
    if CLUSTERS in survey.levels:
        known[CLUSTERS] = survey.levels[CLUSTERS]
    if classes and isinstance(reading.columns[TARGET], Categories):
        known[TARGET] = classes
    reading.levels(known)
    rows = reading.rows()
    # One graph serves every piece, so a column cannot hold whole numbers in only some.
    unlike = {
        x: rows.columns[x].astype(t)
        for x, t in survey.dtypes.items()
        if x not in levels and rows.columns[x].dtype.kind != t.kind
    }
    return replace(rows, columns={**rows.columns, **unlike}) if unlike else rows


def _settled_part(cleaned: tuple[Reading, Survey], decision: tuple[Any, ...]) -> Rows:
    # On a copy: if a worker dies, another may settle the same reading again.
    return _settled(replace(cleaned[0], columns=dict(cleaned[0].columns)), *decision)
