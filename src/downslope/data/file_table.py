"""Any number of files, of any formats, as one table."""

from bisect import bisect_right
from collections.abc import Collection
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa

from downslope.data.blocks import Block, FileReader
from downslope.data.builder import ColumnBuilder
from downslope.data.categories import listing
from downslope.data.columns import Column
from downslope.data.files import Files
from downslope.data.scratch import GrowingArray
from downslope.data.sources import Source
from downslope.data.tables import Table, match_name
from downslope.data.text import Role


class FileTable(Table):
    """The rows of all files, in order. A column that a file lacks is missing in its rows.

    Each call of `read` parses the files once.
    """

    def __init__(self, files: Files, wanted: Collection[str] = ()) -> None:
        self._readers = [_open(source, files, wanted) for source in files.sources]
        self.names = _all_names(self._readers)
        self._origins = _Origins()

    def locate(self, row: int) -> str:
        return self._origins.locate(row)

    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        builders = {name: ColumnBuilder(name, role, len(roles)) for name, role in roles.items()}
        origins = _Origins()
        for reader in self._readers:
            spellings = self._spellings(reader, roles)
            own_roles = {own: roles[name] for name, own in spellings.items()}
            with closing(reader.blocks(own_roles)) as blocks:
                for block in blocks:
                    origins.add(reader, block.lines)
                    locate = partial(_locate_in_block, reader, block)
                    for name, builder in builders.items():
                        cells = block.columns.get(spellings.get(name, ""))
                        cells = pa.nulls(len(block.lines)) if cells is None else cells
                        builder.append(cells, reader.notation, locate)
        if not origins.row_count:
            raise ValueError(f"{self._readers[0].name} has column names but no rows.")
        origins.finish()
        self._origins = origins
        return {name: builder.finish(self.locate) for name, builder in builders.items()}

    def _spellings(self, reader: FileReader, names: Collection[str]) -> dict[str, str]:
        """Find the file's own spelling of each column that it has."""
        spellings = {}
        for name in names:
            own = match_name(name, reader.names)
            if own is None or (own != name and own in self.names):
                continue
            if reader.names.count(own) > 1:
                raise ValueError(f"Several columns of {reader.name} are named {own!r}.")
            spellings[name] = own
        if not spellings:
            raise ValueError(
                f"{reader.name} has none of the columns {listing(list(names))}. "
                f"Its columns are {listing(reader.names)}."
            )
        return spellings


class _Origins:
    """The file and line of every row. Only the places where lines jump are stored."""

    def __init__(self) -> None:
        self.row_count = 0
        self._readers: list[FileReader] = []
        self._reader_starts: list[int] = []
        self._growing = GrowingArray(np.int64, shared_among=32)
        self._jumps = np.empty((0, 2), np.int64)

    def add(self, reader: FileReader, lines: range | np.ndarray) -> None:
        if not len(lines):
            return
        self._readers.append(reader)
        self._reader_starts.append(self.row_count)
        if isinstance(lines, range):
            self._growing.append(np.array([self.row_count, lines[0]]))
        else:
            rows = np.flatnonzero(np.diff(lines, prepend=-1) != 1)
            self._growing.append(np.column_stack([self.row_count + rows, lines[rows]]).ravel())
        self.row_count += len(lines)

    def finish(self) -> None:
        self._jumps = self._growing.finish().reshape(-1, 2)

    def locate(self, row: int) -> str:
        first_row, first_line = self._jumps[bisect_right(self._jumps[:, 0], row) - 1]
        reader = self._readers[bisect_right(self._reader_starts, row) - 1]
        return reader.locate(int(first_line + row - first_row))


def _open(source: Source, files: Files, wanted: Collection[str]) -> FileReader:
    # Each format's library is loaded only when such a file is met.
    if source.is_parquet:
        from downslope.data.parquet import ParquetReader

        return ParquetReader(source, files.notation)
    if source.is_workbook:
        from downslope.data.workbook import WorkbookReader

        return WorkbookReader(source, files, wanted)
    from downslope.data.delimited import DelimitedReader

    return DelimitedReader(source, files, wanted)


def _all_names(readers: list[FileReader]) -> tuple[str, ...]:
    """The first file's names, then those that later files add, other than by letter case."""
    names = [name for name in readers[0].names if name]
    for reader in readers[1:]:
        own = set(reader.names)
        known = {"", *names, *(match_name(name, reader.names) for name in names if name not in own)}
        names += [name for name in reader.names if name not in known]
    return tuple(names)


def _locate_in_block(reader: FileReader, block: Block, row: int) -> str:
    return reader.locate(int(block.lines[row]))
