"""What the names in a routine stand for while it is translated: arrays, records and objects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from downslope.native.ir import Code, Value
from downslope.native.memory import element_of

type Index = tuple[Value, ...]
type Word = tuple[str, tuple[str, ...], str]
"""What a word of the table holds: a kind in `_READERS`, an attribute's path, and a field's name."""

_READERS: dict[str, Callable[[Any, str], int]] = {
    "address": lambda array, _: array.ctypes.data,
    "record length": lambda array, _: array.itemsize,
    "field offset": lambda array, field: array.dtype.fields[field][1],
    "double": lambda number, _: int(np.float64(number).view(np.int64)),
    "i64": lambda number, _: int(number),
    "i1": lambda truth, _: int(truth),
}


def read_word(root: object, word: Word) -> int:
    kind, path, field = word
    return _READERS[kind](reduce(getattr, path, root), field)


class WordTable:
    """The words that a routine reads at run time. Its arguments and its size come first."""

    def __init__(self, reserved: int) -> None:
        self.reserved = reserved
        self.slots: dict[Word, int] = {}

    def slot(self, word: Word) -> int:
        return self.slots.setdefault(word, self.reserved + len(self.slots))


class Function(Code):
    """One LLVM function. Each takes the table and the size before its own arguments."""

    def __init__(self, table: WordTable) -> None:
        super().__init__()
        self.table, self.size = table, Value(self, "%size", "i64")
        self.entry_scope: dict[str, Value] = {}

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write instructions at the function's start, where every later one can use them."""
        lines, scopes = self.lines, self.scopes
        self.lines, self.scopes = self.locals, [self.entry_scope]
        yield
        self.lines, self.scopes = lines, scopes

    def slot(self, word: Word) -> Value:
        with self.at_entry():
            return self.offset(self.arguments, "i64", self.table.slot(word))

    def constant(self, word: Word, element: str = "i64") -> Value:
        """Return a word of the table that never changes."""
        slot = self.slot(word)
        with self.at_entry():
            return self.pure(f"load {element}, {slot}", element)

    def local(self, type: str) -> Value:
        with self.at_entry():
            return self.emit(f"alloca {type}", "ptr")

    def temporary(self, element: str, rank: int) -> Stored:
        with self.at_entry():
            count = self.size if rank == 1 else self.size * self.size
            pointer = self.emit(f"alloca {_in_memory(element)}, {count}", "ptr")
        return Stored(pointer, element, rank)

    @contextmanager
    def each(self, rank: int) -> Iterator[Index]:
        """Loop over the entries of an array, which has at least one."""
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self._count()) for _ in range(rank))

    @contextmanager
    def _count(self) -> Iterator[Value]:
        counter = Stored(self.local("i64"), "i64", 0)
        counter.write((), self.typed(0, "i64"))
        with self.forever() as end:
            position = counter.read(())
            yield position
            counter.write((), position + 1)
            self.jump(end, unless=position + 1 < self.size)


def _in_memory(element: str) -> str:
    return "i8" if element == "i1" else element


def element_for(dtype: np.dtype) -> str:
    return "i1" if dtype == np.bool_ else element_of(dtype)


@dataclass
class Lazy:
    """An array whose entries are computed in the loop that uses them."""

    rank: int
    read: Callable[[Index], Value]


@dataclass
class Stored:
    """A C-ordered array in memory. With rank 0, a number that can be assigned."""

    pointer: Value
    element: str
    rank: int

    def part(self, index: Index) -> Stored:
        """Return the entry or the row at an index."""
        if not index:
            return self
        code, offset = self.pointer.code, index[0]
        assert isinstance(code, Function)
        for axis in range(1, self.rank):
            offset = offset * code.size + (index[axis] if axis < len(index) else 0)
        pointer = code.offset(self.pointer, _in_memory(self.element), offset)
        return Stored(pointer, self.element, self.rank - len(index))

    def read(self, index: Index) -> Value:
        pointer = self.part(index).pointer
        return pointer.code.load(pointer, _in_memory(self.element)).to(self.element)

    def write(self, index: Index, value: Value) -> None:
        if value.element == "double" != self.element:
            raise NotImplementedError("a float cannot be stored among whole numbers")
        pointer = self.part(index).pointer
        pointer.code.store(pointer, value.to(self.element).to(_in_memory(self.element)))


@dataclass(frozen=True)
class Attribute:
    """An object or a structured array, known by its path from the routine's object."""

    path: tuple[str, ...]
    example: Any

    def address(self, code: Function) -> Value:
        return code.constant(("address", self.path, ""), "ptr")

    def member(self, code: Function, name: str) -> Attribute | Stored:
        member = Attribute((*self.path, name), getattr(self.example, name))
        match member.example:
            case np.ndarray(dtype=dtype) if dtype.names is None:
                return Stored(member.address(code), element_for(dtype), member.example.ndim)
            case np.bool_() | int() | float() as number:
                element = element_for(np.asarray(number).dtype)
                return Stored(code.slot((element, member.path, "")), element, 0)
        return member

    def record(self, code: Function, index: Value) -> Record:
        length = code.constant(("record length", self.path, ""))
        return Record(self, code.offset(self.address(code), "i8", index * length))


@dataclass
class Record:
    """One entry of a structured array."""

    array: Attribute
    pointer: Value

    def field(self, code: Function, name: str) -> Stored:
        dtype, offset = self.array.example.dtype[name], ("field offset", self.array.path, name)
        pointer = code.offset(self.pointer, "i8", code.constant(offset))
        return Stored(pointer, element_for(dtype.base), dtype.ndim)
