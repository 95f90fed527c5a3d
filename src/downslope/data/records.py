"""Cut delimited text into runs of whole records, and find the line on which each record starts.

Arrow parses the runs. Cutting them here lets threads share the work, lets one run be read again
as text when it holds a surprise, and keeps the line numbers that Arrow does not report.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

BLOCK_SIZE = 4 << 20

_LONGEST_FIELD = 16 << 20
_NEWLINE, _SPACE = b"\n "
_BLANKS = bytes.maketrans(b"\t", b" ")


class LineError(Exception):
    """A fault at a line counted from the start of a run, which knows nothing of its file."""

    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


class Records:
    """Operations on runs of UTF-8 text whose fields are split by `separator`."""

    def __init__(self, separator: str) -> None:
        mark = re.escape(separator).encode()
        # A quote opens a field only at the field's start; elsewhere it is a sign for inches.
        self._quoted = re.compile(rb'"(?<![^%b\r\n \t]")(?:[^"]++|"")*+("|\Z)' % mark)
        self._blank_line = re.compile(rb'\n(?:[ \t%b]|"")++(?=\n)' % mark)
        self._padding = re.compile(rb'(%b) +(?=")' % mark)

    def runs(self, read: Callable[[int], bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yield runs of whole records, each with whether it is the last."""
        left, block = b"", read(BLOCK_SIZE)
        # Looking a block ahead keeps the last run long enough to hold any footer.
        while len(ahead := read(BLOCK_SIZE)) >= BLOCK_SIZE:
            end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
            run, left = (
                (left + memoryview(block)[:end], block[end:]) if end else (b"", left + block)
            )
            opening = self._open_quote(run)
            # Past the longest field, the run goes out as it is, to be reported as never closed.
            if opening is not None and len(run) - opening < _LONGEST_FIELD:
                end = self._record_start(run, opening)
                run, left = run[:end], run[end:] + left
            if run:
                yield run, False
            block = ahead
        yield left + block + ahead, True

    def is_one_per_line(self, run: bytes, record_count: int) -> bool:
        """Return whether no quoted field in `run` spans lines."""
        return b'"' not in run or (
            run.count(b"\n") == record_count and self._open_quote(run) is None
        )

    def normalised(self, run: bytes) -> bytes:
        """End every line with a line feed, and empty those that hold only separators."""
        run = run.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        run = self._blank_line.sub(b"\n", b"\n" + run.removesuffix(b"\n") + b"\n")[1:]
        opening = self._open_quote(run)
        if opening is not None:
            raise LineError(run.count(b"\n", 0, opening), "opens a quote that is never closed.")
        return run

    def index(self, run: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return each record's first line in a normalised run, and whether it is empty."""
        line_ends = np.flatnonzero(np.frombuffer(run, np.uint8) == _NEWLINE)
        quotes = [field.span() for field in self._quoted.finditer(run) if b"\n" in field[0]]
        last_lines = np.flatnonzero(np.searchsorted(np.ravel(quotes), line_ends, "right") % 2 == 0)
        first_lines = np.append(0, last_lines[:-1] + 1)
        return first_lines, np.diff(line_ends[last_lines], prepend=-1) == 1

    def unpadded(self, run: bytes) -> bytes:
        """Remove spaces between a separator and a quote, which hide the quote from Arrow."""
        return self._padding.sub(rb"\1", run) if b'"' in run and b' "' in run else run

    def _open_quote(self, run: bytes) -> int | None:
        if b'"' not in run or run.count(b'"') % 2 == 0:
            return None
        return next((field.start() for field in self._quoted.finditer(run) if not field[1]), None)

    def _record_start(self, run: bytes, position: int | None) -> int:
        """Go back to the start of a line that is outside all quotes."""
        while position is not None:
            start = max(run.rfind(b"\n", 0, position), run.rfind(b"\r", 0, position)) + 1
            position = self._open_quote(run[:start])
        return start


def single_spaced(run: bytes) -> bytes:
    """Turn aligned columns into fields that are split by exactly one space."""
    codes = np.frombuffer(b"\n" + run.translate(_BLANKS) + b"\n", np.uint8)
    # First drop the spaces that follow a space or a line end, then those that precede a line end.
    codes = codes[np.append(True, (codes[1:] != _SPACE) | (codes[:-1] > _SPACE))]
    codes = codes[np.append((codes[:-1] != _SPACE) | (codes[1:] > _SPACE), True)]
    return codes[1:-1].tobytes()
