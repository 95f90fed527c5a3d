"""A tile is the few rows that all the nests work on before the next are read."""

from typing import NamedTuple

from downslope.native.ir import Code, Value
from downslope.native.memory import Buffer


class Tile(NamedTuple):
    """So many rows, from row `first` on or as listed at `order`."""

    rows: Value | int = 1
    first: Value | int = 0
    order: Value | None = None
    is_shuffled: bool = False  # The next tile's rows do not follow these in memory.

    def data_row(self, code: Code, row: Value | int) -> Value | int:
        """Return the place in the data of one of the tile's rows."""
        return self.first + row if self.order is None else listed_row(code, self.order, row)


def listed_row(code: Code, order: Value, position: Value | int) -> Value:
    return code.load(code.offset(order, "i32", position), "i32").to("i64", signed=False)


def sparse_span(code: Code, buffer: Buffer, row: Value | int) -> tuple[Value, Value]:
    """Return where a sparse row's entries start and end.

    Both are clamped, since the user can still change a matrix after it was checked.
    """
    starts = buffer.row_starts
    assert starts is not None
    first, last = starts.load(row), starts.load(row + 1)
    last = code.intrinsic("umin", last.to("i64"), buffer.entries)
    return code.intrinsic("umin", first.to("i64"), last), last
