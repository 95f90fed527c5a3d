"""Columns of labelled arrays: a pandas index and xarray's coordinates are columns too."""

import math
from collections.abc import Collection, Hashable
from typing import Any


def pandas_columns(data: Any, wanted: Collection[str]) -> dict[Hashable, Any]:
    """Return the levels of a frame's or a series' index that are among the `wanted` names."""
    columns = [data.name] if data.ndim == 1 else data.columns
    return {
        name: data.index.get_level_values(position)
        for position, name in enumerate(data.index.names)
        if name is not None and name not in columns and _is_among(name, wanted)
    }


class DatasetColumns:
    """An xarray dataset's variables, and those of its coordinates that are `wanted`.

    There is a row for each point of the grid that those coordinates span. Without any, a variable's
    first dimension is the rows.
    """

    def __init__(self, dataset: Any, wanted: Collection[str]) -> None:
        self._dataset = dataset
        coordinates = [
            name for name, each in dataset.coords.items() if each.ndim and _is_among(name, wanted)
        ]
        self.keys = [*dataset.data_vars, *coordinates]
        spanned = {dimension for name in coordinates for dimension in dataset[name].dims}
        self._grid = {name: size for name, size in dataset.sizes.items() if name in spanned}

    def __getitem__(self, key: Hashable) -> Any:
        variable = self._dataset[key].variable
        if not self._grid:
            return variable.data
        values = variable.set_dims(self._grid | dict(variable.sizes)).data
        return values.reshape(math.prod(self._grid.values()), *values.shape[len(self._grid) :])


def _is_among(name: Hashable, wanted: Collection[str]) -> bool:
    return any(str(name).casefold() == each.casefold() for each in wanted)
