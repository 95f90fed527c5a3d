"""The rows that a picture shows, in the user's terms again, and the model's output for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axis import Axis

from downslope.data.inputs import as_table
from downslope.data.rows import Rows, is_sparse
from downslope.data.tables import Table
from downslope.plot.scales import evenly_along
from downslope.plot.style import sample_note
from downslope.plot.subjects import FitLike
from downslope.problem.formulas.definition import FormulaModel, names_in, table_for
from downslope.problem.model import Model
from downslope.problem.objective import Objective
from downslope.problem.rows.error_bars import CORRELATION_FACTOR, error_bars, present_cells
from downslope.problem.rows.reading import TARGET, WEIGHTS, sigma_x_of
from downslope.results.objectives import objective_of

_MAX_ROWS = 100_000  # Enough for a smooth density, and for an accuracy to a tenth of a percent.
_MAX_CELLS = 1 << 23
_CURVE_POINTS = 400
_NOISE = ("sigma", "sigma_x", "weights", "trials")


class Feature(NamedTuple):
    """One number of each row: a column, or one entry of a column of arrays."""

    title: str
    values: np.ndarray


@dataclass
class Observations:
    model: Model
    objective: Objective
    total: int  # The rows that these are a sample of.
    are_fitted: bool = False  # Whether they are the fit's own.

    @classmethod
    def of(cls, fit: FitLike, data: object = None, y: object = None) -> Observations:
        """Take the fit's own rows, unless others are given."""
        if isinstance(data, Observations):  # They were read to choose the picture.
            return data
        if data is None and y is not None:
            raise TypeError("y was given without data.")
        objective = fit.objective if data is None else _objective_on(fit, data, y)
        if objective is None:
            raise ValueError("A saved or pickled fit holds no rows. Give the picture data, and y.")
        model = fit.result.model
        width = sum(math.prod(shape) for shape in model.shapes.values())
        sample = objective.sample(int(np.clip(_MAX_CELLS // (width + 1), 2000, _MAX_ROWS)))
        rows = sample.rows
        total = objective.count if rows.count < objective.count else 0
        if WEIGHTS in rows.columns and not model.needs_all_rows:  # Rows of no weight had no say.
            sample = sample.on(rows.take(np.flatnonzero(rows.columns[WEIGHTS])))
        return cls(model, sample, total, data is None)

    @property
    def rows(self) -> Rows:
        return self.objective.rows

    @property
    def note(self) -> str:
        return sample_note(self.rows.count, self.total)

    @property
    def y(self) -> np.ndarray:
        """The target; for classes, their positions in `model.classes`."""
        if TARGET not in self.rows.columns:
            raise ValueError('This picture needs a target, which a fit with loss="model" lacks.')
        y = np.asarray(self.rows.columns[TARGET], float)
        if self.model.classes is None:  # A missing cell, or a row of no weight, holds a stand-in.
            y = np.where(present_cells(self.rows.columns), y, np.nan)
        return y

    @property
    def needs_all_rows(self) -> bool:
        """Whether the model has values only at these rows. Correlated errors tie only the loss."""
        if CORRELATION_FACTOR in self.rows.columns and self.model.untraced is None:
            return bool(self.model.summaries)
        return self.model.needs_all_rows

    @property
    def has_probabilities(self) -> bool:
        """Whether the model gives the probability of the later of two classes."""
        return self.model.loss.target == "two classes" and self.model.loss.is_likelihood

    @property
    def y_title(self) -> str:
        target = self.model.target or "y"
        return f"{target}, as a proportion" if self.has_probabilities else target

    @property
    def sigma(self) -> np.ndarray | None:
        """The error bars of y, with a column for each output."""
        bars = error_bars(self.rows.columns)
        return None if bars is None else bars.reshape(self.rows.count, -1)

    def sigma_of(self, title: str) -> np.ndarray | None:
        """Return the error bars of an input that is a single column, if it has any."""
        names = (name for name in self.numbers if self.title(name) == title)
        bars = self.rows.columns.get(sigma_x_of(next(names, "")))
        return None if bars is None else bars.ravel()

    @cached_property
    def groups(self) -> list[str]:
        """The inputs that say which group a row is in."""
        model = self.model
        return [x for x in model.shapes if x in model.levels or x in model.unconverted]

    @cached_property
    def numbers(self) -> list[str]:
        return [name for name in self.model.shapes if name not in self.groups]

    @property
    def width(self) -> int:
        """How many features a row has."""
        return sum(math.prod(self.model.shapes[name]) for name in self.numbers)

    def title(self, name: str) -> str:
        return self.model.definition.sources[name].column

    def level(self, name: str, code: Any) -> Any:
        return self.model.levels[name][code] if name in self.model.levels else code

    def features(self) -> list[Feature]:
        features = []
        for name in self.numbers:
            column, title = self.rows.columns[name], self.title(name)
            column = column.toarray() if is_sparse(column) else column
            table = np.asarray(column, float).reshape(self.rows.count, -1)
            for i, values in enumerate(table.T):
                features.append(Feature(f"{title}[:, {i}]" if len(table.T) > 1 else title, values))
        return features

    def data(self, columns: Mapping[str, Any] | None = None) -> Any:
        """Return columns, by default these rows', in a form that `predict` reads."""
        columns = self.rows.columns if columns is None else columns
        table = {}
        for name in (*self.groups, *self.numbers):
            levels = self.model.levels.get(name)
            values = columns[name] if levels is None else np.array(levels, object)[columns[name]]
            table[self.title(name)] = values
        return table if len(table) > 1 else next(iter(table.values()), np.zeros(self.rows.count))

    def data_at(self, points: np.ndarray, groups: Mapping[str, np.ndarray] | None = None) -> Any:
        """Return rows at `points`, which has a column for each feature, in the given groups."""
        columns = dict(groups or {})
        for name in self.numbers:
            shape = self.model.shapes[name]
            own, points = np.split(points, [math.prod(shape)], axis=1)
            columns[name] = own.reshape(-1, *shape)
        return self.data(columns)

    def along(self, x: np.ndarray, axis: Axis) -> np.ndarray:
        """Return places for a curve: evenly spread, and more where the rows are dense."""
        shares = np.linspace(0, 1, _CURVE_POINTS)
        even = evenly_along(axis, x.min(), x.max(), _CURVE_POINTS)
        return np.union1d(even, np.quantile(x, shares))


def _objective_on(fit: FitLike, data: object, y: object) -> Objective:
    """Return the objective on other rows, with the error bars and weights that they too have."""
    model, definition = fit.result.model, fit.result.model.definition
    noise: dict[str, Any] = {name: x for name in _NOISE if np.isscalar(x := fit.setup.get(name))}
    columns = [each for each in noise.values() if isinstance(each, str)]
    if y is None and model.target is not None and not isinstance(definition, FormulaModel):
        data = as_table(data, [*names_in(definition), model.target, *columns]) or data
        y = model.target if isinstance(data, Table) else None
    table = table_for(definition, data, columns) if columns else None
    absent = set(columns) - set(table.names if table else ())
    noise = {name: x for name, x in noise.items() if x not in absent}
    if "sigma" not in noise:
        noise.pop("sigma_x", None)
    return objective_of(fit.result, data, y, loss=model.loss, missing="drop", **noise)
