"""Tables: named columns that are converted only when a model asks for them."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
lazy import narwhals as nw

from downslope.data.categories import Categories, listing
from downslope.data.columns import Column, as_column, is_categorical
from downslope.data.files import Files
from downslope.data.rows import is_sparse
from downslope.data.text import Role, settle
lazy from downslope.data.file_table import FileTable


class Table(ABC):
    """Named columns of equal length."""

    names: tuple[str, ...]

    def read(
        self,
        names: Sequence[str],
        *,
        labels: Collection[str] = (),
        numbers: Collection[str] = (),
        text: Collection[str] = (),
    ) -> dict[str, Column]:
        """Read the columns `names`, and no others.

        Those in `numbers` must be numeric. Those in `labels` may hold any text, and those in `text`
        stay text even if they look like numbers. The rest are decided by their content: mostly text
        is categories, and text among numbers is an error.
        """
        roles = {}
        for name in names:
            if name not in self.names:
                raise ValueError(
                    f"There is no column {name!r}. The columns are {listing(self.names)}."
                )
            if self.names.count(name) > 1:
                raise ValueError(f"Several columns are named {name!r}. Rename all but one.")
            stated = {Role.NUMBERS: numbers, Role.TEXT: text, Role.LABELS: labels}
            roles[name] = next((role for role in stated if name in stated[role]), Role.EITHER)
        return self._read(roles) if roles else {}

    def locate(self, row: int) -> str:
        """Say where the user finds the row that `read` put at position `row`."""
        return f"row {row}"

    def match(self, name: str) -> str | None:
        """Return the column `name`, or else the only one that differs from it by letter case."""
        return match_name(name, self.names)

    @abstractmethod
    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        """Read columns that are known to exist."""


class MemoryTable(Table):
    """A table whose columns are `source[key]`. Keys that are not text are named by `str`."""

    def __init__(self, source: Any, keys: Sequence) -> None:
        self.names = tuple(map(str, keys))
        self._source = source
        self._keys = dict(zip(self.names, keys, strict=True))

    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        source = self._select([self._keys[name] for name in roles])
        columns = {
            name: self._convert(source[self._keys[name]], name, role)
            for name, role in roles.items()
        }
        _check_lengths(columns)
        return columns

    def _select(self, keys: list) -> Any:
        return self._source

    def _convert(self, values: Any, name: str, role: Role) -> Column:
        if is_sparse(values):
            return values
        column = as_column(values, name)
        if not (column.codes if isinstance(column, Categories) else column).shape:
            raise ValueError(f"Column {name!r} is a single value; it needs one for each row.")
        if isinstance(column, Categories) and (role is Role.NUMBERS or not is_categorical(values)):
            return settle(column, name, role, self.locate)
        return column


class FrameTable(MemoryTable):
    """An eager or lazy Narwhals frame. A lazy one computes only the columns that are read."""

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.collect_schema().names())

    def _select(self, keys: list) -> Any:
        frame = self._source.select(nw.nth([self.names.index(str(key)) for key in keys]))
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        return {key: frame.get_column(key).to_native() for key in keys}


def as_table(data: Any, wanted: Collection[str] = ()) -> Table | None:
    """Return `data` as a table, or None if it is something else, such as a plain array.

    `wanted` are the names that the model mentions. They help to find a file's header row.
    """
    if isinstance(data, np.ndarray):
        return MemoryTable(data, data.dtype.names) if data.dtype.names else None
    if isinstance(data, Table):
        return data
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
    return _as_frame_table(data)


def match_name(name: str, names: Sequence[str]) -> str | None:
    """Find `name` among `names`: exactly, or else as the only one in another letter case."""
    if name in names:
        return name
    similar = [other for other in names if other.casefold() == name.casefold()]
    return similar[0] if len(similar) == 1 else None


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


def _as_frame_table(data: Any) -> Table | None:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        # Narwhals refuses a frame with repeated names, even among columns that are not used.
        return MemoryTable(data, list(data.columns))
    library = type(data).__module__.partition(".")[0]
    if library == "pyarrow" and hasattr(data, "column_names"):
        return MemoryTable(data, data.column_names)
    if library in ("builtins", "scipy", "pandas", "dask"):
        return None
    frame = nw.from_native(data, pass_through=True)
    return FrameTable(frame) if isinstance(frame, nw.DataFrame | nw.LazyFrame) else None


def _check_lengths(columns: dict[str, Column]) -> None:
    lengths = {
        name: len(column) if isinstance(column, Categories) else column.shape[0]
        for name, column in columns.items()
    }
    (first, expected), *others = lengths.items()
    for name, length in others:
        if length != expected:
            raise ValueError(
                f"Column {name!r} has {length:,} rows, but column {first!r} has {expected:,}."
            )
