"""Compiles folds and loops, once for each layout of the data, and calls them."""

import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from downslope.graph.nodes import ROW_COUNT, STEP, Node
from downslope.graph.programs import Columns, Cursor, Fold, Loop
from downslope.native.drivers import FoldDriver, LoopDriver, Slot, output_name
from downslope.native.jit import MachineCode, object_code
from downslope.native.memory import LINE, ColumnLayout

_MAX_PROGRAMS = 32  # Each holds about a megabyte. One fit needs a dozen at most.
_FIXED_SLOTS = len(Slot)  # An enumeration is slow to count.


class _CompiledKernel:
    """Machine code, and what a caller must know to lay out its memory."""

    def __init__(self, driver: FoldDriver | LoopDriver) -> None:
        memory = driver.memory
        self.code = MachineCode(object_code(driver.code.text()), driver.code.symbols)
        self.size, self.arguments = memory.size, memory.arguments
        nodes = {key: region for key, region in memory.regions.items() if isinstance(key, Node)}
        self.constants = [(x.value, region) for x, region in nodes.items() if x.kind == "constant"]
        self.variables = {x.detail: region for x, region in nodes.items() if x.kind == "input"}
        self.results = [memory.regions[result] for result in getattr(driver, "results", [])]


# Nodes are interned with their constants, so equal programs are the same computation.
@lru_cache(_MAX_PROGRAMS)
def _compile(
    program: Fold | Loop, layouts: tuple[tuple[str, ColumnLayout], ...], *variant: bool
) -> _CompiledKernel:
    if isinstance(program, Fold):
        return _CompiledKernel(FoldDriver(program, dict(layouts)))
    return _CompiledKernel(LoopDriver(program, dict(layouts), *variant))


def layouts_of(columns: Columns) -> tuple[tuple[str, ColumnLayout], ...]:
    return tuple([(name, ColumnLayout.of(array)) for name, array in columns.items()])


class _Instance:
    """Compiled code with memory of its own: one thread may use it at a time."""

    def __init__(self, program: Fold | Loop, columns: Columns, *variant: bool) -> None:
        self.compiled = compiled = _compile(program, layouts_of(columns), *variant)
        memory = np.zeros(compiled.size + 2 * LINE, np.uint8)
        address = memory.ctypes.data
        self.arena = memory[-address % LINE :]
        for value, region in compiled.constants:
            region.view(self.arena)[...] = value
        self.values = {name: region.view(self.arena) for name, region in compiled.variables.items()}
        self.arguments = np.zeros(len(Slot) + len(compiled.arguments), np.int64)
        self.pointers = self.arguments.ctypes.data, address + -address % LINE
        self.bind(columns)

    def bind(self, columns: Columns) -> None:
        """Point the code at other columns, which must have the layouts of the first."""
        self.columns = columns  # Keeps alive what the arguments point to.
        for slot, read in enumerate(self.compiled.arguments, _FIXED_SLOTS):
            self.arguments[slot] = read(columns)

    def unbind(self) -> None:
        self.columns = {}


class NativeFold(_Instance):
    def __init__(self, fold: Fold, columns: Columns, out: Sequence[np.ndarray] = ()) -> None:
        written = (output_name(i) for i, node in enumerate(fold.outputs) if node.per_row)
        super().__init__(fold, {**columns, **dict(zip(written, out, strict=True))})
        self.results = [region.view(self.arena) for region in self.compiled.results]
        self.count = self.values.pop(ROW_COUNT.detail, None)
        self.spans: np.ndarray | None = None

    def __call__(
        self, values: Mapping[str, Any], spans: np.ndarray, order: np.ndarray | None = None
    ) -> list[np.ndarray]:
        for name, array in self.values.items():
            array[...] = values[name]
        self.use_spans(spans)
        if order is not None:
            self.arguments[Slot.ORDER] = order.ctypes.data
        self.compiled.code.run(*self.pointers)
        return [result.copy() for result in self.results]

    def use_spans(self, spans: np.ndarray) -> None:
        """Point the code at the rows in these (start, stop) pairs."""
        if spans is not self.spans:
            self.spans = spans = np.ascontiguousarray(spans, np.int64)
            self.arguments[Slot.LOG], self.arguments[Slot.END] = spans.ctypes.data, len(spans)
            if self.count is not None:
                self.count[...] = (spans[:, 1] - spans[:, 0]).sum()

    def entry_point(self, span: np.ndarray) -> int:
        """Return the address by which a routine runs the fold, on the rows in `span`."""
        self.use_spans(span[None])
        return self.compiled.code.address

    def positions(self, array: np.ndarray) -> np.ndarray:
        """Return where a variable's or a result's entries lie, in words from the arena's start."""
        first = (array.ctypes.data - self.pointers[1]) // 8
        return first + np.tensordot(array.strides, np.indices(array.shape), 1).astype(int) // 8


class NativeLoop(_Instance):
    def __init__(self, loop: Loop, columns: Columns, ordered: bool, one_row: bool) -> None:
        """`ordered` loops are given an order of rows; `one_row` ones have batches of one."""
        super().__init__(loop, columns, ordered, one_row)
        for given_by_the_loop in (ROW_COUNT, STEP):
            self.values.pop(given_by_the_loop.detail, None)
        self.last_seen: list[tuple[Any, int]] = [(None, 0), (None, 0)]

    def address(self, slot: int, array: np.ndarray | None) -> int:
        """Return an array's address, from memory if possible: NumPy is slow to tell it."""
        seen, address = self.last_seen[slot]
        if seen is None or seen() is not array:
            address = 0 if array is None else array.ctypes.data
            self.last_seen[slot] = None if array is None else weakref.ref(array), address
        return address

    def __call__(
        self, cursor: Cursor, end: int, order: np.ndarray | None, first: int, log: np.ndarray
    ) -> None:
        self.arguments[: len(Slot)] = (
            *(cursor.position, cursor.step, cursor.recorded, cursor.stopped),
            *(end, cursor.rows, cursor.batch_size, cursor.record_every),
            *(self.address(0, order), first, self.address(1, log), len(log)),
        )
        self.compiled.code.run(*self.pointers)
        cursor.position, cursor.step, cursor.recorded, stopped = self.arguments[: Slot.END].tolist()
        cursor.stopped = bool(stopped)
