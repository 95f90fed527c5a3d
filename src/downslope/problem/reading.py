"""Turns the user's data, target and weights into checked rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from downslope.data.columns import Categories, as_categories, as_column, recode
from downslope.data.rows import Rows, as_csr, is_sparse, looks_finite, row_slices, rows_where
from downslope.data.scratch import allocate
from downslope.data.tables import Table
from downslope.problem.definitions import Definition, FormulaModel, Source, column_named
from downslope.problem.losses import Loss
from downslope.problem.text import TextArray

# No argument or formula can spell these names of columns.
TARGET, WEIGHTS, SIGMA = "`y`", "`weights`", "`sigma`"


@dataclass
class Reading:
    """Columns on their way to being rows. `titles` are their names in the user's terms."""

    table: Table | None
    columns: dict[str, Any] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    kept: np.ndarray | None = None  # The rows that were not dropped.
    where: str = ""  # Which piece of the data this is, if there are several.

    def locate(self, row: int) -> str:
        row = int(row if self.kept is None else self.kept[row])
        return (self.table.locate(row) if self.table else f"row {row}") + self.where

    def read(self, sources: Mapping[str, Source]) -> None:
        assert self.table is not None
        holding: dict[str, set[str]] = {}
        for source in sources.values():
            holding.setdefault(source.holds, set()).add(source.column)
        found = self.table.read(
            list(dict.fromkeys(source.column for source in sources.values())),
            labels=holding.get("labels", set()) | holding.get("categories", set()),
            numbers=holding.get("numbers", ()),
            text=holding.get("text", ()),
        )
        for name, source in sources.items():
            self.add(name, found[source.column], source.column, source.holds)

    def add(self, name: str, values: Any, title: str, holds: str = "either") -> None:
        column = as_csr(values, title) if is_sparse(values) else as_column(values, title)
        if holds == "numbers" and isinstance(column, Categories):
            raise ValueError(f"{title} must hold numbers, not text such as {column.levels[0]!r}.")
        self.columns[name] = as_categories(column) if holds == "categories" else column
        self.titles[name] = title

    def count(self) -> int:
        """The number of rows, on which all columns must agree."""
        shapes = {name: _values(column).shape for name, column in self.columns.items()}
        (first, shape), *_ = shapes.items()
        for name, other in shapes.items():
            if not other:
                raise ValueError(
                    f"{self.titles[name]} is a single value; it needs one for each row."
                )
            if other[0] != shape[0]:
                raise ValueError(
                    f"{self.titles[first]} has {shape[0]:,} rows, but {self.titles[name]} has "
                    f"{other[0]:,}." + " Rows go along the first axis." * (other[0] in shape[1:])
                )
            if 0 in other[1:]:
                raise ValueError(f"{self.titles[name]} has no columns: its shape is {other}.")
        return shape[0]

    def missing_rows(self, allowed: bool, finite: bool = True) -> np.ndarray | None:
        """Which rows have a missing value, if any do. Infinities are not missing, but wrong."""
        missing = None
        for name, column in self.columns.items():
            if isinstance(column, Categories):
                found = np.nonzero(column.codes < 0)[0]
            elif looks_finite(column):
                continue
            else:
                for row in rows_where(np.isinf, column)[:1] if finite else ():
                    raise ValueError(f"{self.titles[name]} is infinite at {self.locate(row)}.")
                found = rows_where(np.isnan, column)
            if len(found) and not allowed:
                raise ValueError(
                    f"{self.titles[name]} is missing (NaN) at {self.locate(found[0])}"
                    + f" and {len(found) - 1:,} more" * (len(found) > 1)
                    + '. To leave such rows out, use missing="drop".'
                )
            if len(found):
                missing = np.zeros(self.count(), bool) if missing is None else missing
                missing[found] = True
        return missing

    def drop(self, missing: np.ndarray) -> None:
        self.kept = np.flatnonzero(~missing)
        taken = self.rows().take(self.kept).columns
        for name, column in self.columns.items():
            self.columns[name] = taken[name]
            if isinstance(column, Categories):  # A level may have gone with its rows.
                left = as_categories(taken[name])
                self.columns[name] = Categories(
                    left.codes, tuple(column.levels[x] for x in left.levels)
                )

    def rows(self) -> Rows:
        return Rows(
            {name: _values(column) for name, column in self.columns.items()},
            self.count(),
            self.locate,
        )

    def levels(self, remembered: Mapping[str, tuple]) -> dict[str, tuple]:
        """Each categorical column's levels. Those `remembered` from a fit replace its own."""
        for name, levels in remembered.items():
            if name in self.columns:
                codes = recode(as_categories(self.columns[name]), levels, self.titles[name])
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


def _values(column: Any) -> Any:
    return column.codes if isinstance(column, Categories) else column


def read_for_fit(
    definition: Definition, data: Any, table: Table | None, loss: Loss, extras: Mapping[str, Any]
) -> Reading:
    """`extras` has the TARGET, WEIGHTS and SIGMA that were given, as arrays or column names."""
    reading, sources = Reading(table), dict(definition.sources)
    if table is None:
        (name,) = sources
        reading.add(name, data, name)
    holds = {TARGET: "labels" if "classes" in loss.target else "numbers"}
    for key, value in extras.items():
        if isinstance(value, str):
            if table is None:
                raise TypeError(
                    f"{key.strip('`')} names the column {value!r}, but the data is not a table."
                )
            sources[key] = Source(
                column_named(value, table, key.strip("`")), holds.get(key, "numbers")
            )
    target = definition.formula.target if isinstance(definition, FormulaModel) else None
    parts = definition.target_columns if isinstance(definition, FormulaModel) else {}
    if target is not None and target.bare_name:
        sources[TARGET] = Source(parts[target.bare_name], holds[TARGET])
    elif target is not None:
        text = target.compared_with_text
        sources |= {
            TARGET + x: Source(parts[x], "labels" if x in text else "numbers") for x in parts
        }
    if table is not None:
        reading.read(sources)
    if target is not None and not target.bare_name:
        _compute_target(reading, target)
    for key, value in extras.items():
        if not isinstance(value, str):
            if key == SIGMA and np.ndim(value) == 0:
                value = np.broadcast_to(np.asarray(value, float), reading.count())
            reading.add(key, value, key.strip("`"), holds.get(key, "numbers"))
    return reading


def _compute_target(reading: Reading, target: Any) -> None:
    result = allocate(reading.count(), np.float64)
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
    reading.add(TARGET, result, target.text)


def row_weight(columns: Mapping[str, Any]) -> Any:
    weight = columns.get(WEIGHTS, 1.0)
    return weight / columns[SIGMA] ** 2 if SIGMA in columns else weight
