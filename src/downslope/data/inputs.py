"""Recognises the tables among what users give as data: dicts, frames, datasets and paths."""

import datetime
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
lazy import narwhals as nw

from downslope.data.rows import is_sparse
from downslope.data.tables import MemoryTable, Table
from downslope.data.units import Unit
lazy from downslope.data.coordinates import DatasetColumns, pandas_columns
lazy from downslope.data.file_table import FileTable
lazy from downslope.data.files import Files

_SINGLE_VALUES = (str, int, float, np.generic, datetime.date)


class PandasTable(MemoryTable):
    """A frame's columns, and the levels of its index that are `wanted`."""

    def __init__(self, frame: Any, wanted: Collection[str]) -> None:
        self._index = pandas_columns(frame, wanted)
        super().__init__(frame, [*frame.columns, *self._index])

    def unit(self, name: str) -> Unit | None:
        return None

    def _select(self, keys: list) -> Any:
        return {key: self._index[key] if key in self._index else self._source[key] for key in keys}


class FrameTable(MemoryTable):
    """An eager or lazy Narwhals frame. A lazy one computes only the columns that are read."""

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.collect_schema().names())

    def unit(self, name: str) -> Unit | None:
        return None

    def _select(self, keys: list) -> Any:
        frame = self._source.select(nw.nth([self.names.index(str(key)) for key in keys]))
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        return {key: frame.get_column(key).to_native() for key in keys}


def as_table(data: object, wanted: Collection[str] = ()) -> Table | None:
    """Return `data` as a table, or None if it is something else, such as a plain array.

    `wanted` are the names that the model mentions. They help to find a file's header row, and
    make columns of an index's levels and of coordinates.
    """
    if isinstance(data, np.ndarray):
        return MemoryTable(data, data.dtype.names) if data.dtype.names else None
    if isinstance(data, Table):
        return data
    if hasattr(type(data), "data_vars"):
        columns = DatasetColumns(data, wanted)
        return MemoryTable(columns, columns.keys)
    if isinstance(data, Mapping) and not is_sparse(data):  # SciPy's DOK format is a dict.
        return MemoryTable(data, list(data))
    if isinstance(data, str | os.PathLike):
        data = Files(data)
    elif isinstance(data, list | tuple):
        if not _are_paths(data):
            return None
        data = Files(*data)
    if isinstance(data, Files):
        return FileTable(data, wanted)
    return _as_frame_table(data, wanted)


def as_formula_table(data: Any, wanted: Collection[str]) -> Table | None:
    """Do as `as_table` does, but take a series or xarray array whose labels are `wanted`."""
    if hasattr(data, "to_dataset") and data.name not in data.coords:
        dataset = data.to_dataset(name="" if data.name is None else data.name)
        if len(DatasetColumns(dataset, wanted).keys) > 1:
            return as_table(dataset, wanted)
    elif hasattr(data, "to_frame") and hasattr(data, "axes") and pandas_columns(data, wanted):
        return as_table(data.to_frame(), wanted)
    return as_table(data, wanted)


def with_single_values_repeated(data: object) -> Any:
    """Return `data`, but in a dict, repeat each single number, label or date for every row."""
    if type(data) is not dict:
        return data
    single = {key: value for key, value in data.items() if isinstance(value, _SINGLE_VALUES)}
    if not single:
        return data
    count = next((np.shape(value)[0] for value in data.values() if np.ndim(value)), 1)
    return data | {key: np.full(count, value) for key, value in single.items()}


def _are_paths(items: Sequence) -> bool:
    """Tell a list of files from a list of labels, which is a plain array."""
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    first = items[0]
    return (
        not isinstance(first, str)
        or os.path.isfile(first)
        or first.lower().endswith(Files.USUAL_SUFFIXES)
    )


def _as_frame_table(data: object, wanted: Collection[str]) -> Table | None:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        # Narwhals refuses a frame with repeated names, even among columns that are not used.
        return PandasTable(data, wanted)
    library = type(data).__module__.partition(".")[0]
    if library == "pyarrow" and hasattr(data, "column_names"):
        return MemoryTable(data, data.column_names)
    if library == "astropy" and hasattr(data, "colnames"):
        return MemoryTable(data, data.colnames)
    if library in ("builtins", "scipy", "pandas", "dask"):
        return None
    frame = nw.from_native(data, pass_through=True)
    return FrameTable(frame) if isinstance(frame, nw.DataFrame | nw.LazyFrame) else None
