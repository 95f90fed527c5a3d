"""Saves and loads many fits, in the container of a single one. See docs/format.md."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope.data.columns import plain_label
from downslope.data.splits.keys import GridKeys, GroupKeys, Keys, LabelledCoordinate
from downslope.results.archive import require, write_archive
from downslope.results.many.store import (
    CHECKSUMS,
    FAILED,
    GOODNESS,
    STATUSES,
    Results,
    blank_columns,
)
from downslope.results.recipes import described, rebuilt
from downslope.results.result import Setup
from downslope.results.saved_models import read_model, saved_model
from downslope.results.saved_solutions import read_solution, saved_solution
from downslope.results.saving import read_setup
from downslope.results.schema import SavedFits, SavedKeys, SavedLabels

_MAX_INLINED = 256  # Values in an array. A zip member for each of a million small ones is slow.


def save_many(path: str | os.PathLike[str], results: Results, keys: Keys, setup: Setup) -> None:
    fitted = results.columns["theta"][~results.has_failed]
    theta = fitted[0] if len(fitted) else np.nan_to_num(results.model.parameters.start, nan=1.0)
    reasons = {text: code for code, text in enumerate(dict.fromkeys(results.reasons.values()))}
    codes = [reasons[results.reasons[at]] for at in np.flatnonzero(results.has_failed).tolist()]
    saved = SavedFits(
        model=saved_model(results.model, theta),
        theta=theta,
        keys=_saved_keys(keys),
        columns=results.columns,
        fixed=results.fixed,
        kind=results.kind,
        solutions={
            str(position): saved_solution(solution, whole_history=True)
            for position, solution in results.solutions.items()
        },
        models={
            str(position): saved_model(model, results.columns["theta"][position])
            for position, model in results.models.items()
        },
        reasons=list(reasons),
        reason_codes=np.array(codes, np.int64),
        penalties=described(results.penalties),
        setup={name: described(value) for name, value in setup.items()},
    )
    write_archive(path, saved, _MAX_INLINED)


def read_many(saved: SavedFits, function: Callable[..., Any] | None) -> tuple[Results, Keys, Setup]:
    model, keys = read_model(saved.model, saved.theta, function), _read_keys(saved.keys)
    layout, count, columns = model.parameters, math.prod(keys.shape), saved.columns
    expected = blank_columns(0, layout.size)
    expected |= {name: expected["theta"] for name in ("low", "high") if "low" in columns}
    expected |= {"alpha": expected["loss"]} if "alpha" in columns else {}
    expected |= dict.fromkeys(GOODNESS, expected["loss"]) if "total_weight" in columns else {}
    expected |= {name: np.empty((0, 2)) for name in columns if name.startswith(CHECKSUMS)}
    require(columns.keys() == expected.keys(), "the list of results")
    for name, like in expected.items():
        shape = (count, *like.shape[1:])
        require(columns[name].shape == shape and columns[name].dtype == like.dtype, name)
    require(columns["status"].max() < len(STATUSES), "a status")
    for name, values in saved.fixed.items():
        require(name in layout.fixed and values.shape == (count, *layout.places[name][1]), name)
    solutions = {int(position): read_solution(x) for position, x in saved.solutions.items()}
    for position, solution in solutions.items():
        require(0 <= position < count and solution.theta.shape == (layout.size,), "a solution")
    failed = np.flatnonzero(columns["status"] == FAILED).tolist()
    reasons = {at: saved.reasons[x] for at, x in zip(failed, saved.reason_codes, strict=True)}
    penalties = rebuilt(saved.penalties)
    results = Results(model, columns, penalties, saved.kind, solutions, reasons, saved.fixed)
    for key, own in saved.models.items():
        results.models[int(key)] = read_model(own, solutions[int(key)].theta, function)
    return results, keys, read_setup(saved.setup)


def _saved_keys(keys: Keys) -> SavedKeys:
    if isinstance(keys, GroupKeys):
        labels = {
            name: _saved_labels(LabelledCoordinate((), x)) for name, x in keys.columns.items()
        }
        return SavedKeys(shape=keys.shape, axis=None, dims=None, labels=labels)
    labels = {name: _saved_labels(each) for name, each in keys.coords.items()}
    return SavedKeys(shape=keys.shape, axis=keys.axis, dims=keys.dims, labels=labels)


def _read_keys(saved: SavedKeys) -> Keys:
    labels = {name: _read_labels(each) for name, each in saved.labels.items()}
    if saved.axis is None:
        require(labels and all(x.values.shape == saved.shape for x in labels.values()), "a key")
        return GroupKeys({name: each.values for name, each in labels.items()})
    require(0 <= saved.axis <= len(saved.shape), "the axis")
    require(saved.dims is None or len(saved.dims) == len(saved.shape) + 1, "the dimensions")
    return GridKeys(saved.shape, saved.axis, saved.dims, labels)


def _saved_labels(coordinate: LabelledCoordinate) -> SavedLabels:
    values, kind = coordinate.values, coordinate.values.dtype.kind
    numbers, text = None, []
    if kind in "mM":
        numbers = values.astype(np.int64)
    elif kind in "fiub":
        numbers = values
    else:
        text = [plain_label(each) for each in values.ravel().tolist()]
    attrs = {str(k): x for k, x in coordinate.attrs.items() if isinstance(x, str | int | float)}
    return SavedLabels(
        dims=coordinate.dims,
        shape=values.shape,
        numbers=numbers,
        time_type=values.dtype.name if kind in "mM" else None,
        text=text,
        attrs=attrs,
    )


def _read_labels(saved: SavedLabels) -> LabelledCoordinate:
    values = np.array(saved.text, object) if saved.numbers is None else saved.numbers
    if saved.time_type is not None:
        require(saved.time_type.startswith(("datetime64", "timedelta64")), "a type of time")
        values = values.astype(saved.time_type)
    return LabelledCoordinate(saved.dims, values.reshape(saved.shape), saved.attrs)
