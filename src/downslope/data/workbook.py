"""Read one sheet of a workbook. A sheet has at most a million rows, so it is a single block."""

import re
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from typing import Literal

import fastexcel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from downslope.data import layout
from downslope.data.arrow import arrow_numbers, keep, matches, null_mask
from downslope.data.blocks import Block
from downslope.data.files import Files
from downslope.data.messages import listing
from downslope.data.notation import MISSING_NUMBERS
from downslope.data.sources import Source
from downslope.data.text import Role

type _CellType = Literal["string", "float", "boolean", "duration"]

# How fastexcel prints a number. Text that looks like this loses nothing by being taken for one.
_PRINTED_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?$"
_MOMENT = r"[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:.]+"
# Durations and times of day are stored as moments at the start of the workbook's calendar.
_FIRST_WEEKS = "(1899-12-3[01]|190[04]-0[12]-..) .*"
_MISSING = rf"\s*({'|'.join(map(re.escape, sorted(MISSING_NUMBERS)))})\s*"
_DAY_ZERO = "^(1899-12-3[01]|1904-01-01) "


class WorkbookReader:
    """The sheet that the options name, or else the one with the most of the `wanted` names."""

    def __init__(self, source: Source, options: Files, wanted: Collection[str]) -> None:
        self.name = source.name
        self._options = options
        with self._reading(), source.open_raw() as raw:
            self._book = fastexcel.read_excel(raw.read())
        self._sheet = self._stated_sheet() or self._likely_sheet(wanted)
        self._loaded: dict[_CellType, pa.RecordBatch] = {}
        self._text = self._cells_as("string")
        self._layout = layout.checked_layout(
            self._find_layout(self._text, wanted), options, f"Sheet {self._sheet!r} of {self.name}"
        )
        self.names = self._layout.names
        self.notation = layout.with_date_columns(options.notation, self._layout, self.name)
        self.header_place: str | None = self.locate(self._layout.header.line)
        self.categorical: frozenset[str] = frozenset()
        self.notes = self._layout.notes(self.locate)

    def locate(self, line: int) -> str:
        return f"row {line} of sheet {self._sheet!r} in {self.name}"

    def blocks(self, roles: dict[str, Role]) -> Generator[Block]:
        is_data = self._data_rows()
        columns = {name: self._column(self.names.index(name), is_data) for name in roles}
        yield Block(columns, np.flatnonzero(is_data) + 1)

    def _stated_sheet(self) -> str | None:
        sheet, names = self._options.sheet, self._book.sheet_names
        if sheet is None or sheet in names:
            return sheet
        if str(sheet).isdecimal() and 1 <= int(sheet) <= len(names):
            return names[int(sheet) - 1]
        raise ValueError(
            f"The `sheet` option is {sheet!r}, but {self.name} has the sheets {listing(names)}."
        )

    def _likely_sheet(self, wanted: Collection[str]) -> str:
        names = self._book.sheet_names
        if len(names) == 1:
            return names[0]
        merits = {}
        for name in names:
            found = self._find_layout(self._load(name, "string"), wanted)
            is_table = found is not None and bool(found.sample) and found.header.filled > 1
            merits[name] = (found.header.count_names(wanted) if found else -1, is_table)
        best = [name for name in names if merits[name] == max(merits.values())]
        if len(best) > 1:
            raise ValueError(
                f"The data could be in any of the sheets {listing(best)} of {self.name}. "
                "Choose one with the `sheet` option."
            )
        return best[0]

    def _find_layout(self, text: pa.RecordBatch, wanted: Collection[str]) -> layout.Layout | None:
        rows = _rows(text, 0, layout.sample_length(self._options))
        return layout.find_layout(rows, wanted, self._options)

    def _data_rows(self) -> np.ndarray:
        """Mark the rows between header and footer that are not blank."""
        blank = [null_mask(column) | matches(column, r"\s*") for column in self._text.columns]
        is_data = ~np.all(blank, axis=0)
        is_data[: self._layout.preamble_lines] = False
        filled = np.flatnonzero(is_data)
        if self._options.footer:
            is_data[filled[-self._options.footer :]] = False
        elif self._options.footer is None and len(filled):
            for last in _rows(self._text, int(filled[-1]), 1):
                layout.check_not_totals(last, self._layout, self.locate(last.line))
        return is_data

    def _column(self, position: int, is_data: np.ndarray) -> pa.Array:
        """Give a column as text, with the digits that fastexcel's own text rounds away."""

        def cells(cell_type: _CellType) -> pa.Array:
            return keep(self._cells_as(cell_type).column(position), is_data)

        text = cells("string")
        if self._holds_durations(position, is_data, text):
            return cells("duration")
        exact = cells("float").cast(pa.string())
        is_number = pc.match_substring_regex(text, _PRINTED_NUMBER)
        if self.notation.decimal == ",":
            exact = pc.replace_substring(exact, ".", ",")
            # Only text cells have no truth value, which tells the text 1.234 from that number.
            is_number = pc.and_(is_number, cells("boolean").is_valid())
        return pc.replace_substring_regex(pc.if_else(is_number, exact, text), _DAY_ZERO, "")

    def _holds_durations(self, position: int, is_data: np.ndarray, text: pa.Array) -> bool:
        """Return whether a column holds durations or times, which fastexcel prints as dates."""
        is_moment = matches(text, _MOMENT)
        if not is_moment.any() or not (is_moment | null_mask(text) | matches(text, _MISSING)).all():
            return False
        if (matches(text, _FIRST_WEEKS) == is_moment).all():
            return True
        # The longest of them shows by its cell's format whether it is a date.
        days = arrow_numbers(keep(self._cells_as("duration").column(position), is_data))
        assert days is not None
        if np.isnan(days[is_moment]).any():  # Dates that are stored as text.
            return False
        row = int(np.flatnonzero(is_data)[np.nanargmax(np.abs(days))])
        with self._reading():
            cells = self._book.load_sheet(
                self._sheet, header_row=None, skip_rows=row, n_rows=1, eager=True
            )
        return pa.types.is_duration(cells.schema.types[position])

    def _cells_as(self, cell_type: _CellType) -> pa.RecordBatch:
        if cell_type not in self._loaded:
            self._loaded[cell_type] = self._load(self._sheet, cell_type)
        return self._loaded[cell_type]

    def _load(self, sheet: str, cell_type: _CellType) -> pa.RecordBatch:
        with self._reading():
            return self._book.load_sheet(
                sheet, header_row=None, skip_rows=0, dtypes=cell_type, eager=True
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except fastexcel.FastExcelError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{self.name} cannot be read as a workbook: {reason}") from None


def _rows(text: pa.RecordBatch, start: int, count: int) -> list[layout.Row]:
    columns = [column.to_pylist() for column in text.slice(start, count).columns]
    rows = (
        layout.Row(line, [(cell or "").strip() for cell in cells])
        for line, cells in enumerate(zip(*columns, strict=True), start + 1)
    )
    return [row for row in rows if row.filled]
