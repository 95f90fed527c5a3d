"""Read CSV, TSV and aligned text on all cores, a run of records at a time."""

import io
import re
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from downslope.data import layout
from downslope.data.arrow import contiguous, keep, null_mask
from downslope.data.blocks import Block
from downslope.data.files import Files
from downslope.data.messages import counted
from downslope.data.notation import MISSING_LABELS, find_decimal
from downslope.data.records import LineError, Records, single_spaced
from downslope.data.sources import Source
from downslope.data.text import Role
from downslope.data.threads import threads_for_reading

_MAX_THREADS = 8  # More would wait for the one thread that reads, and hold runs in memory.
_SAMPLE_CELLS = 20_000
_LABELS = pa.dictionary(pa.int32(), pa.string())
_LOCAL_DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?"
_TOO_LONG_FOR_FLOAT = r"[-+]?\d{16,}"


@dataclass(frozen=True)
class _Parsed:
    """A run's columns. Lines are counted from its start; None means one row on each line."""

    columns: list[pa.Array]
    lines: np.ndarray | None
    line_count: int
    last_line: tuple[int, bytes] | None = None


class DelimitedReader:
    """A text file, whose layout is found from its first lines."""

    def __init__(self, source: Source, options: Files, wanted: Collection[str]) -> None:
        self.name = source.name
        self._source = source
        self._options = options
        head = self._head()
        lines = [line.removeprefix("\ufeff") for line in head]
        self._layout = layout.checked_layout(
            layout.find_text_layout(lines, wanted, options), options, self.name
        )
        self.names = self._layout.names
        self.header_place: str | None = self.locate(self._layout.header.line)
        self.categorical: frozenset[str] = frozenset()
        self.notes = self._layout.notes(self.locate)
        self._preamble_size = len("".join(head[: self._layout.preamble_lines]).encode())
        self._records = Records(self._layout.separator)
        cells = (cell for row in self._layout.sample for cell in row.cells)
        decimal = options.notation.decimal or find_decimal(islice(cells, _SAMPLE_CELLS))
        notation = replace(options.notation, decimal=decimal)
        self.notation = layout.with_date_columns(notation, self._layout, self.name)

    def locate(self, line: int) -> str:
        return f"line {line} of {self.name}"

    def blocks(self, roles: dict[str, Role]) -> Generator[Block]:
        positions = [self.names.index(name) for name in roles]
        types = {
            str(position): self._likely_type(position, role)
            for position, role in zip(positions, roles.values(), strict=True)
        }
        first = self._layout.preamble_lines + 1
        threads = min(threads_for_reading(), _MAX_THREADS)
        with self._open() as read, ThreadPoolExecutor(threads) as pool:
            read(self._preamble_size)
            runs = self._records.runs(read)
            results = pool.map(
                lambda run: self._parse(*run, types=types), runs, buffersize=threads + 1
            )
            try:
                for parsed in results:
                    if parsed.last_line is not None:
                        self._check_not_totals(first + parsed.last_line[0], parsed.last_line[1])
                    every_line = range(first, first + parsed.line_count)
                    lines = every_line if parsed.lines is None else first + parsed.lines
                    yield Block(dict(zip(roles, parsed.columns, strict=True)), lines)
                    first += parsed.line_count
            except LineError as fault:
                place = self.locate(first + fault.line)
                raise ValueError(f"{place[0].upper()}{place[1:]} {fault.problem}") from None

    def _head(self) -> list[str]:
        with self._source.open() as stream, self._decoding():
            text = io.TextIOWrapper(stream, self._options.encoding, newline="")
            head = list(islice(text, layout.sample_length(self._options)))
            text.detach()
            if head and "\0" in head[0]:
                raise UnicodeError
        return head

    @contextmanager
    def _open(self) -> Iterator[Callable[[int], bytes]]:
        """Give a function that reads the next bytes, in UTF-8."""
        with self._source.open() as stream, self._decoding():
            if self._options.encoding != "utf-8":
                raw = pa.PythonFile(stream, "r")
                stream = pa.transcoding_input_stream(raw, self._options.encoding, "utf-8")
            yield stream.read

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise ValueError(
                f"{self.name} is not {self._options.encoding} text. Name its encoding with the "
                "`encoding` option: Windows programs often write cp1252 or utf-16."
            ) from None

    def _likely_type(self, position: int, role: Role) -> pa.DataType:
        """Guess from the sample. A wrong guess costs only time: the run is read again as text."""
        cells = set(self._layout.column(position))
        notation = self.notation.of(self.names[position])

        def share(pattern: str) -> float:
            return sum(bool(re.fullmatch(pattern, cell)) for cell in cells) / max(len(cells), 1)

        if role in (Role.LABELS, Role.TEXT) or share(r"\D+") > 0.5:
            return _LABELS
        if notation.is_date_column or share(_TOO_LONG_FOR_FLOAT):
            return pa.string()
        if share(replace(notation, grouped=False).number_pattern) == 1:
            return pa.float64()
        if notation.date_format is None:
            if share(_LOCAL_DATE) == 1:
                return pa.timestamp("us")
            if share(_LOCAL_DATE + r"(Z|[-+]\d\d:\d\d)") == 1:
                return pa.timestamp("us", "UTC")
        return pa.string()

    def _parse(self, run: bytes, is_last: bool, *, types: dict[str, pa.DataType]) -> _Parsed:
        aligned = self._layout.separator == layout.ALIGNED
        run = single_spaced(run) if aligned else self._records.unpadded(run)
        if not is_last:
            return self._parse_regular(run, types) or self._parse_irregular(run, types)
        run = self._without_footer(run)
        parsed = self._parse_regular(run, types) or self._parse_irregular(run, types)
        if self._options.footer is not None:
            return parsed
        return replace(parsed, last_line=(parsed.line_count - 1, run[_last_line_start(run) :]))

    def _parse_regular(self, run: bytes, types: dict[str, pa.DataType]) -> _Parsed | None:
        """Parse a run with one row on each line and the expected types, or return None."""
        if all(kind in (_LABELS, pa.string()) for kind in types.values()):
            return None  # Text columns alone would not reveal a line of blank cells.
        try:
            columns = self._read_csv(run, types)
        except pa.ArrowInvalid:
            return None
        if all(column.null_count for column in columns) and (
            np.all([null_mask(column) for column in columns], axis=0).any()
        ):
            return None
        count = len(columns[0])
        return _Parsed(columns, None, count) if self._records.is_one_per_line(run, count) else None

    def _parse_irregular(self, run: bytes, types: dict[str, pa.DataType]) -> _Parsed:
        """Parse a run with blank lines, multi-line fields, unexpected cells or ragged rows."""
        run = self._records.normalised(run)
        lines, is_empty = self._records.index(run)
        columns = None
        with suppress(pa.ArrowInvalid):
            columns = self._read_csv(run, types)
        columns = columns or self._read_as_text(run, list(types), lines)
        filled = [keep(column, ~is_empty) for column in columns]
        return _Parsed(filled, lines[~is_empty], run.count(b"\n"))

    def _read_as_text(self, run: bytes, keys: list[str], lines: np.ndarray) -> list[pa.Array]:
        run.decode()  # Arrow's own complaint about an encoding would not say which it is.
        try:
            return self._read_csv(run, dict.fromkeys(keys, pa.string()))
        except pa.ArrowInvalid as error:
            ragged = re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", str(error))
            if ragged is None:
                raise
        record, expected, found = map(int, ragged.groups())
        separator = {" ": "spaces", "\t": "tabs"}.get(self._layout.separator)
        raise LineError(
            lines[record - 1],
            f"has {counted(found, 'field')} where the header has {expected}, when split "
            f"at {separator or repr(self._layout.separator)}. Mend the line, or describe the file "
            "with the `separator`, `header` or `footer` option.",
        )

    def _read_csv(self, run: bytes, types: dict[str, pa.DataType]) -> list[pa.Array]:
        table = csv.read_csv(
            pa.BufferReader(run),
            csv.ReadOptions(
                column_names=[str(position) for position in range(len(self.names))],
                use_threads=False,
                block_size=len(run) + 1,
            ),
            csv.ParseOptions(
                delimiter=self._layout.separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=list(MISSING_LABELS),
                strings_can_be_null=True,
                decimal_point=self.notation.decimal or ".",
            ),
        )
        return [contiguous(column) for column in table.columns]

    def _without_footer(self, run: bytes) -> bytes:
        """Cut the footer's lines and any blank ones from the end of the last run."""
        blank = b" \t\r\n" + self._layout.separator.encode()
        for _ in range(self._options.footer or 0):
            run = run[: _last_line_start(run.rstrip(blank))]
        end = re.compile(rb"[^\r\n]*").match(run, len(run.rstrip(blank)))
        return run[: end.end() if end else 0] + b"\n"

    def _check_not_totals(self, line: int, text: bytes) -> None:
        for row in layout.split_rows([text.decode(errors="replace")], self._layout.separator):
            layout.check_not_totals(replace(row, line=line), self._layout, self.locate(line))


def _last_line_start(run: bytes) -> int:
    return max(run.rfind(b"\n", 0, -1), run.rfind(b"\r", 0, -1)) + 1
