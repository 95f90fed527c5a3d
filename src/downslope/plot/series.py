"""Gives each of a model's columns a role in a picture: the x axis, a grouping, or a held value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from downslope.plot import style
from downslope.plot.observations import Observations
from downslope.problem.names import unknown

_MAX_FEATURES = 12  # A wider model is not searched for its one varying column.
_MIN_ROWS_IN_SERIES = 3

type Names = str | Sequence[str] | None


class Series(NamedTuple):
    """Rows that share one curve, with their values of the grouping columns."""

    name: str
    rows: np.ndarray


@dataclass
class ColumnRoles:
    """The titles of the columns, by role.

    Attributes:
        values: Every feature and group, by title. Groups are codes.
        panels: The columns that the caller asked to have panels for.
        groups: The other columns that have a curve for each of their values.
        medians: The value at which each remaining column is held.
    """

    seen: Observations
    values: Mapping[str, np.ndarray]
    x: str
    panels: list[str]
    groups: list[str]
    medians: dict[str, float]

    @classmethod
    def of(cls, seen: Observations, x: str | None = None, by: Names = None) -> ColumnRoles | None:
        """Return None if no one column stands out as the x axis, and `x` names none."""
        if any(seen.model.shapes[name] for name in seen.groups):
            return None
        if x is None and seen.width > _MAX_FEATURES:
            return None
        numbers = dict(seen.features())
        codes = {seen.title(name): seen.rows.columns[name] for name in seen.groups}
        values, panels = numbers | codes, [by] if isinstance(by, str) else list(by or ())
        for name in (name for name in panels if name not in values):
            raise unknown(name, "by", "a column that the model uses", list(values))
        counts = {name: len(np.unique(values[name])) for name in values if name not in panels}
        candidates = [name for name in numbers if name in counts]
        if x is not None and x not in candidates:
            raise unknown(x, "x", "a column of numbers that the model uses", candidates)
        if not candidates:
            return None
        across = x or max(candidates, key=counts.__getitem__)
        groups = [name for name in codes if counts.get(name, 1) > 1]
        if x is None and groups and counts[across] == 1:
            return None
        others = [name for name in candidates if name != across and counts[name] > 1]
        roles = cls(seen, values, across, panels, groups, {})
        if others and roles._are_conditions(others):
            roles.groups, others = [*groups, *others], []
        if others and (x is None or seen.needs_all_rows):
            return None
        roles.medians = {name: float(np.median(values[name])) for name in others}
        return roles

    def _are_conditions(self, names: list[str]) -> bool:
        """Return whether these columns take few enough values to have a curve for each."""
        most = min(len(style.COLOURS), self.seen.rows.count // _MIN_ROWS_IN_SERIES)
        table = np.column_stack([self.values[name] for name in names])
        return len(np.unique(table, axis=0)) <= most

    def split(self, names: Sequence[str], rows: np.ndarray | None = None) -> list[Series]:
        """Divide some rows, or all, by their values in these columns."""
        rows = np.arange(self.seen.rows.count) if rows is None else rows
        if not names:
            return [Series("", rows)]
        table = np.column_stack([self.values[name][rows] for name in names])
        _, codes, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
        parts = np.split(rows[np.argsort(codes, kind="stable")], np.cumsum(counts)[:-1])
        return [Series(", ".join(self._label(x, part[0]) for x in names), part) for part in parts]

    def _label(self, title: str, row: int) -> str:
        seen, value = self.seen, self.values[title][row]
        name = next((name for name in seen.groups if seen.title(name) == title), None)
        return f"{title} = {value:g}" if name is None else f"{title} = {seen.level(name, value)}"

    def data_at(self, places: np.ndarray, like: np.ndarray) -> object:
        """Return rows for `predict` that are `like` these, but at `places` and the held values."""
        seen, changed = self.seen, self.medians | {self.x: places}
        features = [
            np.broadcast_to(changed.get(title, values[like]), len(places))
            for title, values in seen.features()
        ]
        groups = {x: np.broadcast_to(seen.rows.columns[x][like], len(places)) for x in seen.groups}
        return seen.data_at(np.column_stack(features), groups)

    @property
    def note(self) -> str:
        values = ", ".join(f"{name} = {value:.4g}" for name, value in self.medians.items())
        return style.printable(f"Rows adjusted to {values}") if values else ""
