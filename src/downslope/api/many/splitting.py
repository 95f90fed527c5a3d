"""Works out from the arguments of `fit_each` which rows belong to which fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from downslope.api.many.problems import CommonArguments
from downslope.data.categories import values_or_codes
from downslope.data.splits.axes import AlongAxis
from downslope.data.splits.groups import Groups, UnlabelledRowError, names_among
from downslope.data.splits.keys import is_labelled_array
from downslope.problem import partitions
from downslope.problem.formulas.definition import names_in, table_for
from downslope.problem.formulas.syntax import parse
from downslope.problem.models.complex_values import complex_target, from_pairs
from downslope.problem.models.definitions import column_named
from downslope.problem.parameters.settings import Settings
from downslope.problem.rows.reading import MissingValueError


def _mentioned(model: object, by_row: Mapping[str, Any]) -> list[str]:
    return names_in(model) + [value for value in by_row.values() if isinstance(value, str)]


def into_groups(
    call: CommonArguments, data: Any, by_row: dict[str, Any], by: object, given: Settings
) -> Groups:
    """Return the split of a table, or of an array, by labels."""
    mentioned = _mentioned(call.model, by_row)
    if isinstance(by, list | tuple) and not by:
        raise ValueError("by is empty. Name at least one column.")
    wanted = mentioned + names_among(by)
    if partitions.is_dask(data) and hasattr(data, "columns"):  # A group's rows lie anywhere.
        folded = {name.casefold() for name in wanted}
        takes_all = isinstance(call.model, str) and parse(call.model).takes_the_rest
        data = data[[x for x in data.columns if takes_all or str(x).casefold() in folded]]
    data, by, *values = partitions.in_memory(data, by, *by_row.values())
    table = table_for(call.model, data, wanted)
    drop = call.options.missing == "drop"
    by_row = dict(zip(by_row, values, strict=True))
    if (pairs := complex_target(data, by_row["y"])) is not None:  # Tables hold no complex columns.
        by_row["y"] = from_pairs(pairs)
    groups = Groups(data if table is None else table, by, by_row, mentioned, drop)
    # Asking for the model's columns first lets one pass over the files bring the labels too.
    call.reading(call.definition(groups.any_row(), given), groups.any_row())
    try:
        groups.edges  # noqa: B018
    except UnlabelledRowError as error:
        raise MissingValueError(str(error)) from None
    return groups


def along_axis(model: object, data: Any, by_row: dict[str, Any], axis: int | str) -> AlongAxis:
    """Return the split of the target, wherever the call has it, and of all that goes with it."""
    mentioned, y = _mentioned(model, by_row), by_row["y"]
    if is_labelled_array(y) and isinstance(data, str) and data in y.coords:
        data = y[data]
    elif is_labelled_array(data) and y is None and data.name is not None:
        data = data.to_dataset()
    columns = inputs_in(model, data, mentioned)
    target = y
    if None not in columns and (isinstance(y, str) or (y is None and isinstance(model, str))):
        formula_target = parse(model).target if y is None else None
        names = [y] if y else formula_target.names if formula_target else []
        table = table_for(model, columns, mentioned)
        assert table is not None
        found = [columns[column_named(name, table, "y" if y else "The formula")] for name in names]
        target = max(found or columns.values(), key=np.ndim)
    elif y is None:
        target = max(columns.values(), key=np.ndim)
    if isinstance(target, str) or np.ndim(values_or_codes(target)) < 2:
        raise TypeError(
            "Say which rows belong to which fit: give by= for the groups of a table, or a y with "
            "an axis for the fits besides the one that is fitted."
        )
    return AlongAxis.of(columns, by_row, target, axis)


def inputs_in(model: Any, data: Any, mentioned: list[str]) -> dict[str | None, Any]:
    """Return the columns of `data` that the model may use, or the whole of it under None."""
    folded = {name.casefold() for name in mentioned}
    takes_all = isinstance(model, str) and parse(model).takes_the_rest

    def used(names: Any) -> list[Any]:
        return [x for x in names if takes_all or str(x).casefold() in folded] or list(names)

    if hasattr(type(data), "data_vars"):
        return {str(name): data[name] for name in used(data.variables)}
    if isinstance(data, Mapping):
        return {str(name): data[name] for name in used(data)}
    if isinstance(model, str) and is_labelled_array(data) and data.name is not None:
        return {str(data.name): data}
    table = None if partitions.is_dask(data) else table_for(model, data, mentioned)
    if table is None:
        return {None: data}
    return {str(name): column for name, column in table.read(used(table.names)).items()}
