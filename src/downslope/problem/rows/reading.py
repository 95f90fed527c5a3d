"""Turns the user's data, target and weights into checked rows."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from downslope.data.categories import Categories, as_categories, from_codes, recode, values_or_codes
from downslope.data.columns import as_exact_column
from downslope.data.rows import Rows, as_csr, is_sparse, looks_finite, row_slices, rows_where
from downslope.data.scratch import allocate
from downslope.data.tables import Table
from downslope.data.units import Unit, in_unit, unit_of
from downslope.problem.formulas.definition import FormulaModel
from downslope.problem.losses import Loss
from downslope.problem.models.definitions import Definition, InputSource, column_named
lazy from downslope.problem.models.text import TextArray

# No argument or formula can spell these names of columns.
TARGET, WEIGHTS, SIGMA = "`y`", "`weights`", "`sigma`"
TRIALS, CLUSTERS = "`trials`", "`clusters`"
_NOT_INPUTS = frozenset({TARGET, WEIGHTS, SIGMA, TRIALS, CLUSTERS})
_DROP_ADVICE = 'To leave such rows out, use missing="drop"'


def sigma_x_of(name: str) -> str:
    """Return the name of the column that holds an input's error bars."""
    return f"`sigma_x[{name}]`"


class MissingValueError(ValueError):
    """A value is missing. Each interface has its own advice on leaving such rows out."""

    def __init__(self, place: str, advice: str = _DROP_ADVICE) -> None:
        super().__init__(place, advice)
        self.place, self.advice = place, advice

    def __str__(self) -> str:
        return f"{self.place}. {self.advice}."


@dataclass
class Reading:
    """Columns on their way to being rows. `titles` are their names in the user's terms."""

    table: Table | None
    columns: dict[str, Any] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    units: dict[str, Unit] = field(default_factory=dict)
    orders: dict[str, tuple] = field(default_factory=dict)  # The levels of ordered categories.
    masks: dict[str, np.ndarray] = field(default_factory=dict)  # Whole numbers have no NaN.
    kept: np.ndarray | None = None  # The rows that were not dropped.
    where: str = ""  # Which piece of the data this is, if there are several.

    def locate(self, row: int) -> str:
        row = int(row if self.kept is None else self.kept[row])
        return (self.table.locate(row) if self.table else f"row {row}") + self.where

    def read(self, sources: Mapping[str, InputSource]) -> None:
        assert self.table is not None
        holding: dict[str, set[str]] = {}
        inputs = {source.column for name, source in sources.items() if name != CLUSTERS}
        for name, source in sources.items():
            # Any values can label clusters, so the model decides how a column of its own is read.
            if name != CLUSTERS or source.column not in inputs:
                holding.setdefault(source.holds, set()).add(source.column)
        found = self.table.read(
            list(dict.fromkeys(source.column for source in sources.values())),
            labels=holding.get("labels", set()) | holding.get("categories", set()),
            numbers=holding.get("numbers", ()),
            text=holding.get("text", ()),
        )
        for name, source in sources.items():
            self.add(name, found[source.column], source.column, source.holds)
            if unit := self.table.unit(source.column):
                self.units[name] = unit

    def add(self, name: str, values: object, title: str, holds: str = "either") -> None:
        self.titles[name] = title
        if type(values) is np.ndarray and values.dtype == np.float64 and holds != "categories":
            self.columns[name] = np.require(values, requirements="A")
            return
        column = as_csr(values, title) if is_sparse(values) else as_exact_column(values, title)
        if holds == "numbers" and isinstance(column, Categories):
            raise ValueError(f"{title} must hold numbers, not text such as {column.levels[0]!r}.")
        if holds == "categories":
            column = as_categories(column)
        elif isinstance(column, np.ma.MaskedArray):
            column, self.masks[name] = column.data, np.ma.getmaskarray(column)
        self.columns[name] = column
        if isinstance(column, Categories) and column.order:
            self.orders[name] = column.order
        if unit := unit_of(values):
            self.units[name] = unit

    def convert(self, name: str, target: str | None, reference: str, **options: bool) -> None:
        """Express a column in `target`, the unit of `reference`, if it has a unit of its own."""
        unit, column = self.units.pop(name, None), self.columns[name]
        if unit and not isinstance(column, Categories):
            title = self.titles[name]
            self.columns[name] = in_unit(column, unit, target, title, reference, **options)

    def convert_error_bars(self, name: str, of: str, fitted: Mapping[str, str] | None) -> None:
        """Express error bars in the unit of their column, or in the one that a fit had for it."""
        own = str(self.units[of]) if of in self.units else None
        unit = own if fitted is None else fitted.get(of)
        self.convert(name, unit, self.titles[of], is_difference=True)

    def convert_to_fitted(self, units: Mapping[str, str] | None) -> None:
        """Express the inputs and the target in the `units` of a fit, if it recorded them."""
        if units is None:
            return
        for name in self.units.keys() - {WEIGHTS, SIGMA}:
            self.convert(name, units.get(name), f"the fit's {self.titles[name]}")

    def check_units_agree(self, inputs: Collection[str]) -> None:
        """Refuse inputs that measure one thing in two units, since 1 s − 1 ms would give 0."""
        for first, second in itertools.combinations([x for x in inputs if x in self.units], 2):
            one, other = self.units[first], self.units[second]
            if str(one) != str(other) and other.converts_to(str(one)):
                raise ValueError(
                    f"{self.titles[first]} is in {one}, but {self.titles[second]} is in {other}. "
                    "The model is computed with plain numbers, so give both in one unit, or give "
                    "one without its unit."
                )

    def count(self) -> int:
        """Return the number of rows, on which all columns must agree."""
        shapes = {name: values_or_codes(column).shape for name, column in self.columns.items()}
        (first, shape), *_ = shapes.items()
        for name, other in shapes.items():
            if not other:
                raise ValueError(
                    f"{self.titles[name]} is a single value; it needs one for each row."
                )
            if other[0] != shape[0]:
                hint = " Rows go along the first axis." if other[0] in shape[1:] else ""
                raise ValueError(
                    f"{self.titles[first]} has {shape[0]:,} rows, but {self.titles[name]} has "
                    f"{other[0]:,}.{hint}"
                )
            if 0 in other[1:]:
                raise ValueError(f"{self.titles[name]} has no columns: its shape is {other}.")
        return shape[0]

    def missing_rows(self, allowed: bool, finite: bool = True) -> np.ndarray | None:
        """Return which rows have a missing value, if any do.

        Infinities are not missing, but wrong.
        """
        missing = None
        for name in self.columns:
            if (found := self._missing_in(name, finite)) is None:
                continue
            if not allowed:
                raise MissingValueError(self._place_of_missing(name, found))
            missing = np.zeros(self.count(), bool) if missing is None else missing
            missing[found] = True
        return missing

    def _missing_in(self, name: str, finite: bool) -> np.ndarray | None:
        column = self.columns[name]
        if isinstance(column, Categories):
            found = np.nonzero(column.codes < 0)[0]
        elif name in self.masks:
            found = np.nonzero(self.masks[name])[0]
        elif looks_finite(column):
            return None
        else:
            for row in rows_where(np.isinf, column)[:1] if finite else ():
                raise ValueError(f"{self.titles[name]} is infinite at {self.locate(row)}.")
            found = rows_where(np.isnan, column)
        return found if len(found) else None

    def _place_of_missing(self, name: str, rows: np.ndarray) -> str:
        others = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
        return f"{self.titles[name]} is missing (NaN) at {self.locate(rows[0])}{others}"

    def leave_out_of_loss(self, missing: np.ndarray) -> None:
        """Give rows a weight of zero, for a model that needs their inputs all the same."""
        for name in self.columns:
            is_input = name not in _NOT_INPUTS
            if is_input and (found := self._missing_in(name, finite=True)) is not None:
                advice = "In this model one row affects another, so no row's input can be left out"
                raise MissingValueError(self._place_of_missing(name, found), advice)
        # Any valid value will do for such a row. A neighbour's also suits the search for a start.
        present = np.flatnonzero(~missing)
        following = np.searchsorted(present, np.arange(len(missing)))
        donors = present[following.clip(0, len(present) - 1)]
        for name in self.columns.keys() & _NOT_INPUTS:
            column = self.columns[name]
            is_text = isinstance(column, Categories)
            filled = values_or_codes(column)[donors]
            self.columns[name] = from_codes(filled, column.levels) if is_text else filled
        weights = self.columns.get(WEIGHTS, np.ones(len(missing)))
        self.columns[WEIGHTS] = (weights.T * ~missing).T
        self.titles.setdefault(WEIGHTS, "weights")
        self.masks = {}

    def drop(self, missing: np.ndarray) -> None:
        self.kept = np.flatnonzero(~missing)
        taken, self.masks = self.rows().take(self.kept).columns, {}
        for name, column in self.columns.items():
            self.columns[name] = taken[name]
            if isinstance(column, Categories):  # A level may have gone with its rows.
                left = as_categories(taken[name])
                self.columns[name] = Categories(
                    left.codes, tuple(column.levels[x] for x in left.levels)
                )

    def rows(self) -> Rows:
        return Rows(
            {name: values_or_codes(column) for name, column in self.columns.items()},
            self.count(),
            self.locate,
        )

    def levels(self, remembered: Mapping[str, tuple]) -> dict[str, tuple]:
        """Return each categorical column's levels.

        Those `remembered` from a fit replace its own.
        """
        for name, levels in remembered.items():
            if name in self.columns:
                column = self.columns[name]
                if name in self.masks:
                    column = np.ma.masked_array(column, self.masks.pop(name))
                codes = recode(as_categories(column), levels, self.titles[name])
                self.columns[name] = Categories(codes, levels)
        return {name: x.levels for name, x in self.columns.items() if isinstance(x, Categories)}

    def require(self, name: str, is_valid: Callable[[np.ndarray], np.ndarray], rule: str) -> None:
        require(self.columns[name], is_valid, f"{self.titles[name]} {rule}", self.locate)


def require(
    column: np.ndarray,
    is_valid: Callable[[np.ndarray], np.ndarray],
    rule: str,
    locate: Callable[[int], str],
) -> None:
    for part in row_slices(column, len(column)):
        valid = is_valid(column[part])
        if not valid.all():
            place = np.argwhere(~valid)[0]
            value, where = column[part][*place], locate(part.start + place[0])
            raise ValueError(f"{rule}, but is {value:g} at {where}.")


def read_for_fit(
    definition: Definition,
    data: object,
    table: Table | None,
    loss: Loss,
    extras: Mapping[str, Any],
    units: Mapping[str, str] | None = None,
) -> Reading:
    """Read a model's inputs and the further columns of a fit, in consistent units.

    `extras` has the TARGET, WEIGHTS and SIGMA that were given, as arrays or column names.

    `units` are those of an earlier fit, to which quantities are converted.
    """
    reading, sources = Reading(table), dict(definition.sources)
    if table is None:
        (name,) = sources
        reading.add(name, data, name)
    has_labels = "classes" in loss.target and TRIALS not in extras
    holds = {TARGET: "labels" if has_labels else "numbers", CLUSTERS: "categories"}
    for key, value in extras.items():
        if isinstance(value, str):
            if table is None:
                raise TypeError(
                    f"{key.strip('`')} names the column {value!r}, but the data is not a table."
                )
            sources[key] = InputSource(
                column_named(value, table, key.strip("`")), holds.get(key, "numbers")
            )
    target = definition.formula.target if isinstance(definition, FormulaModel) else None
    parts = definition.target_columns if isinstance(definition, FormulaModel) else {}
    if target is not None and target.bare_name:
        sources[TARGET] = InputSource(parts[target.bare_name], holds[TARGET])
    elif target is not None:
        text = target.compared_with_text
        sources |= {
            TARGET + x: InputSource(parts[x], "labels" if x in text else "numbers") for x in parts
        }
    if table is not None:
        reading.read(sources)
    if target is not None and not target.bare_name:
        reading.convert_to_fitted(units)
        _compute_target(reading, target)
    for key, value in extras.items():
        if not isinstance(value, str):
            if key.startswith(("`sigma", TRIALS)) and np.ndim(value) == 0:
                reading.add(key, value, key.strip("`"), "numbers")
                each = np.broadcast_to(reading.columns.pop(key), reading.count())
                reading.columns[key] = each.astype(float, copy=False)
            else:
                reading.add(key, value, key.strip("`"), holds.get(key, "numbers"))
    if reading.units:
        reading.units.pop(WEIGHTS, None)  # Their scale does not matter.
        for name in [x for x in definition.sources if sigma_x_of(x) in reading.units]:
            reading.convert_error_bars(sigma_x_of(name), name, units)
        reading.convert_to_fitted(units)
        reading.check_units_agree(definition.sources)
        if SIGMA in reading.units:
            reading.convert_error_bars(SIGMA, TARGET, units)
    return reading


def _compute_target(reading: Reading, target: Any) -> None:
    result = allocate(reading.count(), np.float64)
    reading.check_units_agree([TARGET + name for name in target.names])
    parts = {name: reading.columns.pop(TARGET + name) for name in target.names}
    for rows in row_slices(result, len(result)):
        values = {
            name: TextArray.of(x.codes[rows], name, x.levels)
            if isinstance(x, Categories)
            else x[rows].astype(float)
            for name, x in parts.items()
        }
        try:
            with np.errstate(all="ignore"):
                result[rows] = target(values)
        except ValueError:
            raise ValueError(f"The target {target.text} gives no number for each row.") from None
        for column in parts.values():  # A comparison would hide that a value is missing.
            absent = (
                column.codes[rows] < 0 if isinstance(column, Categories) else np.isnan(column[rows])
            )
            result[rows][absent] = np.nan
    for name in target.names:
        if TARGET + name in reading.masks:
            result[reading.masks.pop(TARGET + name)] = np.nan
    reading.add(TARGET, result, target.text)


def row_weight(columns: Mapping[str, Any]) -> Any:
    weight = columns.get(WEIGHTS, 1.0)
    return weight / columns[SIGMA] ** 2 if SIGMA in columns else weight
