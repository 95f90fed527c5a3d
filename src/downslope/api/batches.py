"""A fit's predictions for files of any size, as a table that comes a block of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product

import numpy as np
import pyarrow as pa

from downslope.api.fit import Fit
from downslope.data.arrow import text_array, to_arrow
from downslope.data.file_table import FileTable
from downslope.data.files import Files
from downslope.data.splits.keys import GroupKeys
from downslope.data.tables import Table
from downslope.data.text import Role
from downslope.methods.kmeans.model import NearestCentre
from downslope.problem.model import Model
from downslope.problem.models.definitions import column_named
from downslope.problem.unseen import Unseen
from downslope.results.intervals import Noise
from downslope.results.prediction import Scale
lazy from downslope.api.many.fits import Fits


@dataclass
class Wanted:
    copied: Sequence[str] = ()  # Columns of the input to go in front; "*" is all of them.
    interval: str | None = None
    level: float = 0.95
    sigma: float | str | None = None
    unseen: Unseen = "raise"


def predictions(
    fit: Fit | Fits[Fit], files: Files, wanted: Wanted
) -> Iterator[dict[str, pa.Array]]:
    model = fit.result.model if isinstance(fit, Fit) else fit.results.model
    inputs = [source.column for source in model.definition.sources.values()]
    table = FileTable(files, [*inputs, *wanted.copied])
    names = table.names if "*" in wanted.copied else wanted.copied
    copied = [column_named(name, table, "--keep") for name in names]
    roles = _roles(model, table)
    if isinstance(wanted.sigma, str):
        roles[column_named(wanted.sigma, table, "sigma")] = Role.NUMBERS
    if wanted.interval == "prediction":  # The columns that tell how precise the fit's rows were.
        named = (fit.setup.get(keyword) for keyword in Noise._fields)
        found = (table.match(name) for name in named if isinstance(name, str))
        roles |= {name: Role.NUMBERS for name in found if name and name not in roles}
    if isinstance(fit, Fit):
        whole = _outputs(fit, table, wanted) if model.needs_all_rows else None
    else:
        whole = _outputs_by_group(fit, table, wanted)
    start = 0
    with closing(table.pieces(roles, copied)) as pieces:
        for piece in pieces:
            rows = slice(start, start := start + len(piece.block.lines))
            if whole is None:
                assert isinstance(fit, Fit)
                outputs = _outputs(fit, piece, wanted)
            else:
                outputs = {name: column[rows] for name, column in whole.items()}
            block = {name: piece.block.columns[name] for name in copied}
            for name, column in outputs.items():
                while name in block:  # The input has a column of that name.
                    name = f"fitted_{name}"
                block[name] = column
            yield block


def _roles(model: Model, table: Table) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    for name, source in model.definition.sources.items():
        column = column_named(source.column, table, "The fit")
        if name not in model.levels:
            roles[column] = Role.NUMBERS
        else:
            is_text = any(isinstance(level, str) for level in model.levels[name])
            roles.setdefault(column, Role.TEXT if is_text else Role.LABELS)
    return roles or {table.names[0]: Role.TEXT}  # With no inputs, any column counts the rows.


def _outputs(fit: Fit, rows: Table, wanted: Wanted) -> dict[str, pa.Array]:
    model, values = fit.result.model, fit.predict(rows, unseen=wanted.unseen)
    columns: dict[str, pa.Array] = {}
    if isinstance(model.definition, NearestCentre):
        found = fit.classify(rows).astype(np.int64)
        columns = {"cluster": to_arrow(found, found < 0), "distance": to_arrow(np.sqrt(values))}
    elif fit.classes is not None:
        columns = _classes(fit, rows, values, wanted.unseen)
    if not columns or wanted.interval or (fit.classes and not model.loss.is_likelihood):
        columns |= _spread("prediction", values, model)
    has_link = not model.loss.predicts_mean
    # A new observation has no logarithm or logit, unless its error bar is given on that scale.
    is_new_y = has_link and wanted.interval == "prediction" and wanted.sigma is None
    if wanted.interval:
        columns |= _limits("", fit, rows, wanted, "response" if is_new_y else "model")
    if has_link and (wanted.interval or fit.classes is None):
        columns |= _spread("mean", model.loss.mean(values), model)
    if has_link and wanted.interval == "confidence":
        columns |= _limits("mean_", fit, rows, wanted, "response")
    return columns


def _limits(
    prefix: str, fit: Fit, rows: Table, wanted: Wanted, scale: Scale
) -> dict[str, pa.Array]:
    assert wanted.interval is not None
    low, high = fit.interval(
        rows, wanted.level, wanted.interval, wanted.sigma, scale=scale, unseen=wanted.unseen
    )
    model = fit.result.model
    return _spread(f"{prefix}low", low, model) | _spread(f"{prefix}high", high, model)


def _outputs_by_group(fits: Fits[Fit], rows: Table, wanted: Wanted) -> dict[str, pa.Array]:
    if wanted.interval:
        raise ValueError("--interval is for a single fit, and this file holds many.")
    if not isinstance(fits.index, GroupKeys):
        raise ValueError("These are the fits of an array, so rows cannot say which is theirs.")
    values = fits.predict(rows, list(fits.index.columns), unseen=wanted.unseen)
    return _spread("prediction", values, fits.results.model)


def _classes(fit: Fit, rows: Table, scores: np.ndarray, unseen: Unseen) -> dict[str, pa.Array]:
    classes, loss = fit.classes or (), fit.result.model.loss
    chosen = fit.classify(rows, unseen=unseen).reshape(len(scores))
    codes = np.full(len(chosen), -1)
    for code, label in enumerate(classes):
        codes[chosen == label] = code
    labels = text_array(classes) if isinstance(classes[0], str) else to_arrow(np.array(classes))
    columns = {"class": labels.take(to_arrow(codes, codes < 0))}
    if loss.is_likelihood:
        chances = loss.probability(scores).reshape(len(scores), -1)
        if loss.target == "two classes":
            chances = np.hstack([1 - chances, chances])
        for label, chance in zip(classes, chances.T, strict=True):
            columns[f"probability_{label}"] = to_arrow(chance)
    return columns


def _spread(title: str, values: np.ndarray, model: Model) -> dict[str, pa.Array]:
    """Return a column for each of a row's outputs."""
    flat = values.reshape(len(values), -1)
    if flat.shape[1] == 1:
        return {title: to_arrow(flat[:, 0])}
    places = product(*model.entry_labels("", values.shape[1:]))
    names = ("_".join(map(str, [title, *place])) for place in places)
    return {name: to_arrow(column) for name, column in zip(names, flat.T, strict=True)}
