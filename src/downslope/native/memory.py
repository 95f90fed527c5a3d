"""Where each array lives while generated code runs, and how its entries are addressed."""

import ctypes
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from downslope.graph.nodes import ENTRIES, Node, Shape
from downslope.graph.programs import Columns
from downslope.native.ir import Code, Value
from downslope.native.jit import vector_registers

LINE = 64  # Bytes in a cache line.
_LARGEST_LOCAL = 256  # Bytes. Smaller arrays can live in registers for a whole call.


def element_of(dtype: Any) -> str:
    dtype = np.dtype(dtype)
    return {"f8": "double", "f4": "float"}.get(dtype.str[1:], f"i{8 * dtype.itemsize}")


class ColumnLayout(NamedTuple):
    """What generated code assumes of a column."""

    dtype: np.dtype
    strides: tuple[int | None, ...]  # In entries. None is known only at run time.
    index_dtypes: tuple[np.dtype, ...] = ()  # Of a sparse matrix: `indices` and `indptr`.

    @classmethod
    def of(cls, array: Any) -> ColumnLayout:
        if not isinstance(array, np.ndarray):
            return cls(array.dtype, (), (array.indices.dtype, array.indptr.dtype))
        if array.flags.c_contiguous:
            return _packed_layout(array.dtype, array.shape[1:])
        return cls(array.dtype, tuple(1 if x == array.itemsize else None for x in array.strides))


@lru_cache(256)
def _packed_layout(dtype: np.dtype, row_shape: Shape) -> ColumnLayout:
    strides = (math.prod(row_shape[axis:]) for axis in range(len(row_shape) + 1))
    return ColumnLayout(dtype, tuple(strides))


def address_of(array: np.ndarray) -> int:
    try:  # A third of the time that asking NumPy takes.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError, ValueError:  # It is read-only, empty or not contiguous.
        return array.ctypes.data


@dataclass(eq=False)
class Buffer:
    pointer: Value
    element: str
    strides: tuple[int | Value, ...]
    row_stride: int | Value = 0
    padded: bool = False  # Its innermost axis has room for a whole last vector.
    is_data: bool = False  # Its rows are the data's, and not a tile's.
    signed: bool = True
    row_starts: Buffer | None = None  # Of a sparse matrix,
    entries: Value | int = 0  # and how many it stores.

    def address(self, offset: Value | int) -> Value:
        return self.pointer.code.offset(self.pointer, self.element, offset)

    def load(self, offset: Value | int) -> Value:
        return self.pointer.code.load(self.address(offset), self.element)

    def prefetch(self, offset: Value | int) -> None:
        self.pointer.code.prefetch(self.address(offset))


class Region(NamedTuple):
    """A buffer's place in the arena, for Python to read and write."""

    shape: Shape
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]

    def view(self, arena: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, arena, self.offset, self.strides)


class Memory:
    """Hands out buffers in one arena, which NumPy allocates, and slots for run-time arguments."""

    def __init__(
        self, code: Code, dtype: type, layouts: dict[str, ColumnLayout], first_slot: int
    ) -> None:
        self.code, self.layouts, self.first_slot = code, layouts, first_slot
        self.dtype: np.dtype = np.dtype(dtype)
        self.lanes = vector_registers()[0] // self.dtype.itemsize
        self.tile = 0  # Rows in a tile. The planner settles it.
        self.size = 0
        self.buffers: dict[Hashable, Buffer] = {}
        self.regions: dict[Hashable, Region] = {}
        self.arguments: list[Callable[[Columns], int]] = []
        self._locals: dict[Hashable, tuple[Value, Value, int]] = {}

    def width(self, extent: int) -> int:
        """Return the lanes used along an axis. Run-time extents are not positive."""
        return self.lanes if extent <= 0 else min(self.lanes, 1 << (extent - 1).bit_length())

    def slot(self, number: int) -> Value:
        return self.code.offset(self.code.arguments, "i64", number)

    def argument(self, read: Callable[[Columns], int], element: str = "i64") -> Value:
        self.arguments.append(read)
        return self.code.load(self.slot(self.first_slot + len(self.arguments) - 1), element)

    def dtype_of(self, node: Node) -> np.dtype:
        real = np.float64 if node.over_rows else self.dtype  # Sums across tiles keep their digits.
        return np.dtype({"float": real, "index": np.int64, "bool": np.uint8}[node.type])

    def source(self, node: Node) -> Buffer:
        """Return the buffer to read a node from."""
        if node not in self.buffers:
            if node.kind == "input" and node.per_row:
                self.buffers[node] = self.column(node.detail, node.shape, node.type == "index")
            else:
                self.allocate(node, node.shape, self.dtype_of(node))
        return self.buffers[node]

    def column(self, name: str, shape: Shape, positions: bool = False) -> Buffer:
        layout = self.layouts[name]

        def part(attribute: str, dtype: np.dtype) -> Buffer:
            pointer = self.argument(lambda all: getattr(all[name], attribute).ctypes.data, "ptr")
            return Buffer(pointer, element_of(dtype), (1,), signed=dtype.kind == "i")

        if ENTRIES in shape:
            buffer = (
                part("indices", layout.index_dtypes[0]) if positions else part("data", layout.dtype)
            )
            buffer.row_starts = part("indptr", layout.index_dtypes[1])
            buffer.entries = self.argument(
                lambda all: min(len(all[name].data), len(all[name].indices))
            )
            return buffer

        def stride(axis: int) -> int | Value:
            return layout.strides[axis] or self.argument(
                lambda all: all[name].strides[axis] // all[name].itemsize
            )

        rows, *rest = map(stride, range(len(layout.strides)))
        pointer = self.argument(lambda all: address_of(all[name]), "ptr")
        signed = layout.dtype.kind == "i"
        return Buffer(
            pointer, element_of(layout.dtype), tuple(rest), rows, is_data=True, signed=signed
        )

    def allocate(
        self,
        key: Hashable,
        shape: Shape,
        dtype: np.dtype,
        rows: bool = False,
        inner: int | None = None,
    ) -> Buffer:
        """Make room for an array whose axis `inner` is contiguous; the rows are axis -1."""
        extents = ({-1: self.tile} if rows else {}) | dict(enumerate(shape))
        if inner not in extents:
            inner = max((axis for axis, n in extents.items() if n > 1), default=None)
        strides, size = {}, 1
        for axis in sorted(extents, key=lambda each: (each == inner, each), reverse=True):
            strides[axis], extent = size, extents[axis]
            if axis == inner:
                extent += -extent % self.width(extent)
                if extent * dtype.itemsize % 1024 == 0:  # Such strides compete for few cache sets.
                    extent += self.lanes
            size *= extent
        size *= dtype.itemsize
        own = tuple(strides[axis] for axis in range(len(shape)))
        self.regions[key] = Region(shape, dtype, self.size, tuple(x * dtype.itemsize for x in own))
        pointer = self.code.offset(self.code.arena, "i8", self.size)
        self.size += size + -size % LINE
        if size <= _LARGEST_LOCAL:
            home, pointer = (
                pointer,
                self.code.local(f"[{size // dtype.itemsize} x {element_of(dtype)}]"),
            )
            self.code.copy(pointer, home, size)
            self._locals[key] = home, pointer, size
        self.buffers[key] = Buffer(pointer, element_of(dtype), own, strides.get(-1, 0), padded=True)
        return self.buffers[key]

    def keep(self, outlives_call: Callable[[Any], bool]) -> None:
        """Copy arrays that lived in registers back to the arena."""
        for key, (home, pointer, size) in self._locals.items():
            if outlives_call(key):
                self.code.copy(home, pointer, size)
