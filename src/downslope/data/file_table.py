"""Any number of files, of any formats, as one table."""

from bisect import bisect_right
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from downslope.data.arrow import is_text
from downslope.data.blocks import Block, FileReader
from downslope.data.builder import ColumnBuilder
from downslope.data.categories import Categories
from downslope.data.columns import Column
from downslope.data.dates_as_labels import holds_dates
from downslope.data.files import Files
from downslope.data.messages import listing
from downslope.data.scratch import GrowingArray, allocate
from downslope.data.sources import Source
from downslope.data.tables import MemoryTable, Table, match_name
from downslope.data.text import Locate, Role
lazy from downslope.data.dates import find_day_first
lazy from downslope.data.delimited import DelimitedReader
lazy from downslope.data.parquet import ParquetReader
lazy from downslope.data.workbook import WorkbookReader

_MAX_NOTES = 3


class FileTable(Table):
    """The rows of all files, in order. A column that a file lacks is missing in its rows.

    Each call of `read` parses the files once.
    """

    def __init__(self, files: Files, wanted: Collection[str] = ()) -> None:
        self._readers = [_open(source, files, wanted) for source in files.sources]
        self.names = _all_names(self._readers)
        self.notes = _summarised([note for reader in self._readers for note in reader.notes])
        if (place := self._readers[0].header_place) and files.header is None:
            self.hint = (
                f" The column names were taken from {place}; if they are on another line, "
                "give its number with the `header` option."
            )
        for name in files.notation.column_formats.keys() - map(str.casefold, self.names):
            raise ValueError(
                f"The `date_format` option names {name!r}, but the columns are "
                f"{listing(self.names)}."
            )
        self._origins = _Origins()

    def locate(self, row: int) -> str:
        return self._origins.locate(row)

    def holds_dates(self, name: str) -> bool:
        with closing(self._blocks({name: Role.LABELS})) as blocks:
            return holds_dates(next(blocks)[1].columns[name])

    def files_of_rows(self) -> Categories:
        """Return the name of the file that each row of the last read came from."""
        names = sorted({reader.name for reader in self._readers})
        return Categories(self._origins.codes(names), tuple(names))

    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        builders = self._builders(roles)
        origins = _Origins()
        with closing(self._blocks(roles)) as blocks:
            for reader, block in blocks:
                origins.add(reader, block.lines)
                _append(builders, reader, block)
        origins.finish()
        self._origins = origins
        return {name: builder.finish(self.locate) for name, builder in builders.items()}

    def pieces(self, roles: dict[str, Role], copied: Collection[str] = ()) -> Generator[Piece]:
        """Read a block of rows at a time, with no scratch files. No role may be `EITHER`."""
        builders = self._builders(roles)
        with closing(self._blocks(roles | dict.fromkeys(copied, Role.TEXT))) as blocks:
            for reader, block in blocks:
                locate = _append(builders, reader, block)
                columns = {name: builder.finish(locate) for name, builder in builders.items()}
                yield Piece(columns, block, locate)

    def _builders(self, roles: dict[str, Role]) -> dict[str, ColumnBuilder]:
        return {
            name: ColumnBuilder(
                name,
                role,
                len(roles),
                partial(self._find_day_first, name),
                all(own in reader.categorical for reader, own in self._holders(name)),
            )
            for name, role in roles.items()
        }

    def _find_day_first(self, name: str) -> bool | None:
        """Read a column of dates until one shows the order, as 31/01/2024 does."""
        for reader, own in self._holders(name):
            with closing(reader.blocks({own: Role.TEXT})) as blocks:
                for block in blocks:
                    cells = getattr(block.columns[own], "dictionary", block.columns[own])
                    if is_text(cells.type) and (order := find_day_first(cells)) is not None:
                        return order
        return None

    def _holders(self, name: str) -> Iterator[tuple[FileReader, str]]:
        """Yield the files that have a column, each with its own spelling of the name."""
        for reader in self._readers:
            if (own := self._spelling(reader, name)) is not None:
                yield reader, own

    def _blocks(self, roles: dict[str, Role]) -> Generator[tuple[FileReader, Block]]:
        """Yield every file's blocks that have rows, with the columns in `roles` by our names."""
        has_rows = False
        for reader in self._readers:
            spellings = self._spellings(reader, roles)
            own_roles = {own: roles[name] for name, own in spellings.items()}
            with closing(reader.blocks(own_roles)) as blocks:
                for block in (each for each in blocks if len(each.lines)):
                    has_rows = True
                    columns = dict.fromkeys(roles, pa.nulls(len(block.lines)))
                    columns |= {name: block.columns[own] for name, own in spellings.items()}
                    yield reader, Block(columns, block.lines)
        if not has_rows:
            raise ValueError(f"{self._readers[0].name} has column names but no rows.")

    def _spellings(self, reader: FileReader, names: Collection[str]) -> dict[str, str]:
        """Find the file's own spelling of each column that it has."""
        spellings = {name: own for name in names if (own := self._spelling(reader, name))}
        if not spellings:
            raise ValueError(
                f"{reader.name} has none of the columns {listing(list(names))}. "
                f"Its columns are {listing(reader.names)}."
            )
        return spellings

    def _spelling(self, reader: FileReader, name: str) -> str | None:
        own = match_name(name, reader.names)
        if own is None or (own != name and own in self.names):
            return None
        if reader.names.count(own) > 1:
            raise ValueError(f"Several columns of {reader.name} are named {own!r}.")
        return own


class Piece(MemoryTable):
    """Consecutive rows of a file. `block` has their cells as the file's reader gave them."""

    def __init__(self, columns: dict[str, Column], block: Block, locate: Locate) -> None:
        super().__init__(columns, list(columns))
        self.block, self._locate = block, locate

    def locate(self, row: int) -> str:
        return self._locate(row)


class _Origins:
    """The file and line of every row. Only the places where lines jump are stored."""

    def __init__(self) -> None:
        self.row_count = 0
        self._readers: list[FileReader] = []
        self._reader_starts: list[int] = []
        self._growing = GrowingArray(np.int64, shared_among=32)
        self._jumps = np.empty((0, 2), np.int64)

    def add(self, reader: FileReader, lines: range | np.ndarray) -> None:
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

    def codes(self, names: list[str]) -> np.ndarray:
        """Return for each row the position of its file among `names`."""
        codes, position = allocate(self.row_count, np.int32), {x: i for i, x in enumerate(names)}
        spans = pairwise([*self._reader_starts, self.row_count])
        for reader, (start, stop) in zip(self._readers, spans, strict=True):
            codes[start:stop] = position[reader.name]
        return codes

    def locate(self, row: int) -> str:
        first_row, first_line = self._jumps[bisect_right(self._jumps[:, 0], row) - 1]
        reader = self._readers[bisect_right(self._reader_starts, row) - 1]
        return reader.locate(int(first_line + row - first_row))


def _summarised(notes: list[str]) -> list[str]:
    """Keep a report short when a thousand files each have a note."""
    if len(notes) <= _MAX_NOTES:
        return notes
    return [notes[0], f"The same was done in {len(notes) - 1:,} more files."]


def _open(source: Source, files: Files, wanted: Collection[str]) -> FileReader:
    # Each format's library is loaded only when such a file is met.
    if source.is_parquet:
        return ParquetReader(source, files.notation)
    if source.is_workbook:
        return WorkbookReader(source, files, wanted)
    return DelimitedReader(source, files, wanted)


def _all_names(readers: list[FileReader]) -> tuple[str, ...]:
    """Return the first file's names, then those that later files add, other than by letter case."""
    names = [name for name in readers[0].names if name]
    for reader in readers[1:]:
        own = set(reader.names)
        known = {"", *names, *(match_name(name, reader.names) for name in names if name not in own)}
        names += [name for name in reader.names if name not in known]
    return tuple(names)


def _append(builders: dict[str, ColumnBuilder], reader: FileReader, block: Block) -> Locate:
    """Add a block to the columns, and return the function that locates its rows."""

    def locate(row: int) -> str:
        return reader.locate(int(block.lines[row]))

    for name, builder in builders.items():
        builder.append(block.columns[name], reader.notation, locate)
    return locate
