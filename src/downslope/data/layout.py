"""Find a table's separator and header row in a file's first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from downslope.data import date_formats
from downslope.data.files import Files
from downslope.data.messages import listing
from downslope.data.notation import MISSING_LABELS, MISSING_NUMBERS, QUANTITY, Notation

SAMPLE_LINES = 300
ALIGNED = " "
"""The separator that stands for any run of spaces and tabs."""

# In order of preference: a comma may be a decimal mark, and a space part of a name.
_SEPARATORS = ("\t", ";", ",", "|", ALIGNED)
_VALUE = re.compile(r"[-+−]?[.,]?[0-9][-+0-9.,:/eETZ ]*")
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """The trimmed cells of a row that is not blank, and the last line that it takes up."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_values(self) -> bool:
        return any(_VALUE.fullmatch(cell) for cell in self.cells)

    @property
    def has_only_values(self) -> bool:
        return all(_VALUE.fullmatch(cell) or cell in MISSING_LABELS for cell in self.cells)

    def count_names(self, wanted: Collection[str]) -> int:
        return len({cell.casefold() for cell in self.cells} & {name.casefold() for name in wanted})


@dataclass(frozen=True)
class Layout:
    """A table's header and its first rows. A column with no name has the name ""."""

    header: Row
    sample: list[Row]
    separator: str = ""
    units: Row | None = None

    @property
    def preamble_lines(self) -> int:
        """The number of lines above the data."""
        return (self.units or self.header).line

    def column(self, position: int) -> list[str]:
        """Return the sample's cells in one column, other than missing ones."""
        cells = (row.cells[position] for row in self.sample if position < len(row.cells))
        return [cell for cell in cells if cell not in MISSING_NUMBERS]

    def notes(self, locate: Callable[[int], str]) -> list[str]:
        """Say, for the report, what was left out."""
        if self.units is None:
            return []
        units = listing([cell for cell in self.units.cells if cell], 6)
        return [f"A row of units was skipped: {units} at {locate(self.units.line)}."]

    @property
    def names(self) -> list[str]:
        """One name for each field of a row."""
        names = self.header.cells
        extra = _usual([len(row.cells) for row in self.sample] or [len(names)]) - len(names)
        if extra < 0 and not any(names[extra:]):
            return names[:extra]
        if extra > 0 and not any(any(row.cells[len(names) :]) for row in self.sample):
            return names + [""] * extra
        if extra == 1 and self.separator != "," and self._has_row_numbers():
            return ["", *names]  # R's write.table gives the row numbers no header cell.
        return names

    def _has_row_numbers(self) -> bool:
        return all(row.cells[0] == str(number) for number, row in enumerate(self.sample, 1))


def sample_length(options: Files) -> int:
    """Return the number of lines that the functions here need to see."""
    return SAMPLE_LINES + (options.header if isinstance(options.header, int) else 0)


def find_text_layout(lines: list[str], wanted: Collection[str], options: Files) -> Layout | None:
    """Choose the separator that makes a regular table with the most of the `wanted` names."""
    hint = re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0]) if lines else None
    if hint:  # Excel's way to state the separator.
        lines = ["\n", *lines[1:]]
    stated = options.separator or (hint and hint[1])
    layouts = [
        find_layout(split_rows(lines, separator), wanted, options, separator)
        for separator in ([stated] if stated else _SEPARATORS)
    ]

    def merit(layout: Layout) -> tuple[bool, int, bool]:
        width = len(layout.names)
        regular = 2 * sum(len(row.cells) == width for row in layout.sample) >= len(layout.sample)
        delimited = width > 1 and layout.separator != ALIGNED
        return regular and width > 1, layout.header.count_names(wanted), delimited

    return max(filter(None, layouts), key=merit, default=None)


def find_layout(
    rows: list[Row], wanted: Collection[str], options: Files, separator: str = ""
) -> Layout | None:
    """Split `rows` into header and sample, leaving out what stands above the header."""
    header: Row | None
    if isinstance(options.header, tuple):
        return Layout(Row(0, list(options.header)), rows, separator) if rows else None
    if options.header is not None:
        header = next((_uncommented(row) for row in rows if row.line == options.header), None)
    else:
        header = _find_header(rows, wanted) if rows else None
    if header is None:
        return None
    return Layout(header, [row for row in rows if row.line > header.line], separator)


def checked_layout(layout: Layout | None, options: Files, file_name: str) -> Layout:
    """Return `layout` if it shows a table with named columns, with any row of units set apart."""
    if layout is None and isinstance(options.header, int):
        raise ValueError(
            f"The `header` option points to line {options.header} of {file_name}, which is empty."
        )
    if layout is None:
        raise ValueError(f"{file_name} is empty.")
    if options.header is None and layout.header.has_only_values:
        raise ValueError(
            f"{file_name} has no column names: line {layout.header.line} holds only numbers. "
            "Give the names, or the number of the line that has them, with the `header` option."
        )
    if layout.sample and not isinstance(options.header, tuple):
        below = replace(layout, sample=layout.sample[1:], units=layout.sample[0])
        if _are_units(layout.sample[0], below):
            return below
    return layout


def _are_units(row: Row, below: Layout) -> bool:
    """Return whether `row` has only words, in brackets or above columns of quantities.

    A dash is the unit of a pure number.
    """
    cells = _uncommented(row).cells
    words = {at: cell for at, cell in enumerate(cells) if cell not in MISSING_NUMBERS - {"-"}}
    if any(map(_is_quantity, [*words.values(), row.cells[0]])):
        return False
    columns = {at: below.column(at) for at in words}
    over_quantities = [
        at
        for at, column in columns.items()
        if words[at] not in column and 2 * sum(map(_is_quantity, column)) > len(column)
    ]
    return bool(over_quantities) and all(
        at in over_quantities or re.fullmatch(r"-|\[.*\]|\(.*\)", word)
        for at, word in words.items()
    )


def _is_quantity(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell) or re.fullmatch(rf"{QUANTITY}|[-+]?(?i:inf(inity)?)", cell))


def with_date_columns(notation: Notation, layout: Layout, file_name: str) -> Notation:
    """Tie a date format that writes numbers, such as `%Y`, to the columns that fit it best."""
    date_format = notation.date_format
    if date_format is None or not date_formats.writes_numbers(date_format):
        return notation
    shares = {}
    for position, name in enumerate(layout.names):
        if name and (cells := layout.column(position)):
            fitting = sum(date_formats.parse(cell, date_format) is not None for cell in cells)
            shares[name] = fitting / len(cells)
    best = max(shares.values(), default=0.0)
    names = [name for name, share in shares.items() if share == best > 0.5]
    if len(names) > 1 and not date_formats.names_a_day(date_format):
        raise ValueError(
            f"The columns {listing(names)} of {file_name} all fit the date format {date_format!r}. "
            f"Name the one that holds dates, as in date_format={{{names[0]!r}: {date_format!r}}}."
        )
    formats = {name.casefold(): date_format for name in names}
    return replace(notation, date_format=None, column_formats=formats)


def check_not_totals(last: Row, layout: Layout, place: str) -> None:
    """Refuse a last row that sums up the others, unless its label is an ordinary one."""
    label = next(filter(None, last.cells))
    if _TOTAL.fullmatch(label) and not any(
        label in row.cells for row in layout.sample if row.line != last.line
    ):
        raise ValueError(
            f"The last row, {place}, is labelled {label!r} and looks like totals. "
            "Set the `footer` option to 1 to leave it out, or to 0 if it is data."
        )


def split_rows(lines: Sequence[str], separator: str) -> list[Row]:
    """Split lines into cells, skipping blank rows."""
    if separator == ALIGNED:
        # A comment mark is no column of its own.
        lines = [re.sub(r"^#\s+", "#", line.replace("\t", " ").strip()) + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # A field too long for the csv module only ends the sample early.
        for cells in reader:
            rows.append(Row(reader.line_num, [cell.strip() for cell in cells]))
    return [row for row in rows if row.filled]


def _find_header(rows: list[Row], wanted: Collection[str]) -> Row:
    """Prefer a row of words with the wanted names; else take the first that fills the table."""
    body = [row for row in rows if not row.cells[0].startswith("#")] or rows
    width = _usual([len(row.cells) for row in body])
    fullness = _usual([row.filled for row in body])

    def fills_table(row: Row) -> bool:
        has_unnamed_index = not row.cells[0] and row.filled > 1
        return row.filled >= (fullness - 1 if has_unnamed_index else fullness)

    first_full = next(filter(fills_table, body))
    words = [_uncommented(row) for row in rows if not row.has_values]
    candidates = [first_full, *words]
    above = [row for row in words if row.line < first_full.line]
    # The header may be a comment, as np.savetxt writes it, or be short of a cell.
    if first_full.has_values and above and above[-1].filled >= max(fullness - 1, min(fullness, 2)):
        first_full = above[-1]

    named = [row for row in candidates if row.count_names(wanted)]
    return max(
        sorted(named, key=lambda row: row.line),
        key=lambda row: (len(row.cells) == width, row.count_names(wanted), fills_table(row)),
        default=first_full,
    )


def _uncommented(row: Row) -> Row:
    first, *others = row.cells
    return Row(row.line, [first.lstrip("#").strip() or first, *others])


def _usual(counts: list[int]) -> int:
    """Return the most common count; of equally common ones, the largest."""
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))
