"""New rows whose categories hold levels that the fit has not seen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from downslope.data.categories import MISSING, UnseenLevelError, as_categories, matching_codes
from downslope.data.rows import Rows
from downslope.problem.model import Model
from downslope.problem.models.definitions import Definition
from downslope.problem.models.levels import Array, with_average_entries
from downslope.problem.names import unknown
from downslope.problem.objective import updated
from downslope.problem.rows.reading import Reading
from downslope.problem.tracing.prediction import has_changed

Unseen = Literal["raise", "nan", "average"]

_ADVICE = 'To predict for such rows all the same, use unseen="nan" or unseen="average".'


class NewRows(NamedTuple):
    model: Model  # The one to evaluate on them.
    rows: Rows
    missing: np.ndarray | None  # Which rows get NaN.


def treating_unseen(model: Model, unseen: Unseen) -> Model:
    """Return the model with this treatment of new levels."""
    if unseen not in get_args(Unseen):
        raise unknown(unseen, "unseen", "a way to treat new levels", get_args(Unseen))
    return model if unseen == model.unseen else updated(model, unseen=unseen)


def read_new_rows(model: Model, data: object) -> NewRows:
    """Read rows to predict for, and treat new levels as `model.unseen` says."""
    if not model.levels:
        return NewRows(model, *model.read(data))
    reading = model.reading(data)
    levels = model.levels if model.unseen == "raise" else _with_new_levels(model, reading)
    try:
        rows, missing = model.rows_of(reading, levels)
    except UnseenLevelError as error:
        advice = _ADVICE if model.unseen == "raise" else ""
        raise UnseenLevelError(error.column, error.level, error.known, advice) from None
    if levels == model.levels:
        return NewRows(model, rows, missing)
    columns, is_new = dict(rows.columns), {}
    for name, known in model.levels.items():
        unseen = rows.columns[name] >= len(known)
        columns[name] = np.where(unseen, 0, rows.columns[name])
        is_new[name] = unseen.any(tuple(range(1, unseen.ndim)))
    stand_ins = replace(rows, columns=columns)
    if model.unseen == "nan":
        blank = np.any([*is_new.values()], 0)
        if model.mixes_rows:  # Any row may depend on those.
            blank[:] = True
        return NewRows(model, stand_ins, blank if missing is None else blank | missing)
    tried = np.unique([0, *(each.argmax() for each in is_new.values())])
    samples = (rows, stand_ins) if model.mixes_rows else (rows.take(tried), stand_ins.take(tried))
    return NewRows(_averaging(model, levels, *samples), rows, missing)


def _with_new_levels(model: Model, reading: Reading) -> dict[str, tuple]:
    """Return each input's levels and then the new ones. Inputs that share levels still do."""
    looked_up = {x for names in getattr(model.definition, "by_level", {}).values() for x in names}
    added: dict[tuple, dict[Any, None]] = {known: {} for known in model.levels.values()}
    for name, known in model.levels.items():
        labels = as_categories(reading.columns[name]).levels
        codes = matching_codes(labels, known)
        new = [label for label, code in zip(labels, codes, strict=True) if code == MISSING]
        if name in looked_up and model.unseen == "average":  # The model may compute with them.
            new = [label for label in new if isinstance(label, int)]
        added[known] |= dict.fromkeys(new)
    return {name: (*known, *added[known]) for name, known in model.levels.items()}


@dataclass
class _WithAverageLevels:
    """A definition whose parameters by level are lengthened with their average entry."""

    fitted: Definition
    lengths: Mapping[str, int]

    def __post_init__(self) -> None:
        self.description, self.sources = self.fitted.description, self.fitted.sources
        self.constants, self.parameters = self.fitted.constants, self.fitted.parameters

    def __call__(self, inputs: Mapping[str, Array], params: Mapping[str, Array]) -> Array:
        longer = {name: with_average_entries(params[name], n) for name, n in self.lengths.items()}
        return self.fitted(inputs, {**params, **longer})


def _averaging(model: Model, levels: dict[str, tuple], rows: Rows, known_rows: Rows) -> Model:
    """Return the model for these levels, if it takes `rows` and is as before on `known_rows`."""
    lengths = {name: len(levels[x]) for name, x in model.indexed_by.items() if x in levels}
    definition = _WithAverageLevels(model.definition, lengths)
    extended = replace(model, definition=definition, levels=levels, snapshot=None)
    params = model.parameters.arguments(1 + np.cos(np.arange(model.parameters.size) ** 2) / 2)
    try:
        extended.call(rows.columns, params)
        before, after = (each.call(known_rows.columns, params) for each in (model, extended))
        is_same = np.allclose(before, after, rtol=1e-9, atol=0, equal_nan=True)
    except IndexError, KeyError, ValueError:
        is_same = False
    if not is_same or has_changed(model):
        raise ValueError(
            "This model has no average level. That needs a term of linear(...), or a parameter "
            "that is used only as in height[sample], in a function that has not changed since the "
            'fit. Use unseen="nan".'
        )
    return extended
