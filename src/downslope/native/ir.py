"""Writes one LLVM function as text, through values with Python's operators."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

BITS = {"double": 64, "float": 32, "i64": 64, "i32": 32, "i16": 16, "i8": 8, "i1": 1, "ptr": 64}
FLOATS = ("double", "float")


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def mangled(element: str, width: int) -> str:
    name = {"double": "f64", "float": "f32"}.get(element, element)
    return name if width == 1 else f"v{width}{name}"


def _arithmetic(real: str, whole: str, identity: int | None = None, swap: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        if self.element not in FLOATS and isinstance(other, int) and other == identity:
            return self
        a, b = self.code.matched(*((other, self) if swap else (self, other)))
        return self.code.pure(
            f"{real if a.element in FLOATS else whole} {a}, {b.text}", a.element, a.width
        )

    return method


def _comparison(real: str, whole: str) -> Any:
    def method(self: Value, other: Any) -> Value:
        a, b = self.code.matched(self, other)
        test = f"fcmp {real}" if a.element in FLOATS else f"icmp {whole}"
        return self.code.pure(f"{test} {a}, {b.text}", "i1", a.width)

    return method


class Value:
    """A scalar or a vector in the function being written. Scalars widen as needed."""

    __slots__ = ("code", "element", "text", "width")

    def __init__(self, code: Code, text: str, element: str, width: int = 1) -> None:
        self.code, self.text, self.element, self.width = code, text, element, width

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    # `contract` lets a product and a sum become one fused instruction. Nothing is reassociated.
    __add__ = __radd__ = _arithmetic("fadd contract", "add", 0)
    __mul__ = __rmul__ = _arithmetic("fmul contract", "mul", 1)
    __sub__ = _arithmetic("fsub contract", "sub", 0)
    __rsub__ = _arithmetic("fsub contract", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __mod__, truncated_quotient = _arithmetic("", "srem"), _arithmetic("", "sdiv")
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and", "or", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")
    # These are never fused.
    rounded_product = _arithmetic("fmul", "mul")
    rounded_sum, rounded_difference = _arithmetic("fadd", "add"), _arithmetic("fsub", "sub")

    def __neg__(self) -> Value:
        return self.code.pure(f"fneg {self}", self.element, self.width)

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.code.intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a value in generated code has no truth until it runs")

    def is_nan(self) -> Value:
        return self.differs(self)

    def any(self) -> Value:
        if self.width == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.v{self.width}i1", [self], "i1")

    def cast(self, how: str, element: str) -> Value:
        return self.code.pure(
            f"{how} {self} to {vector_type(element, self.width)}", element, self.width
        )

    def to(self, element: str, signed: bool = True) -> Value:
        """Return the same number in another type."""
        if element == self.element:
            return self
        if element == "i1":
            return self.differs(0)
        signed = signed and self.element != "i1"
        grows = BITS[element] > BITS[self.element]
        if self.element in FLOATS:
            how = "fptosi" if element not in FLOATS else "fpext" if grows else "fptrunc"
        elif element in FLOATS:
            how = "sitofp" if signed else "uitofp"
        else:
            how = "trunc" if not grows else "sext" if signed else "zext"
        return self.cast(how, element)

    def lanes(self, which: Sequence[int], then: Value | None = None) -> Value:
        """Pick lanes of this vector, which a second one may continue."""
        if len(which) == 1 and then is None:
            return self.lane(which[0])
        second = f"{self.type} poison" if then is None else then
        pattern = self.code.vector(which, "i32")
        return self.code.pure(
            f"shufflevector {self}, {second}, {pattern}", self.element, len(which)
        )

    def lane(self, which: int | Value) -> Value:
        if self.width == 1:
            return self
        return self.code.pure(
            f"extractelement {self}, {self.code.typed(which, 'i64')}", self.element
        )

    def with_lane(self, which: int | Value, value: Value) -> Value:
        text = f"insertelement {self}, {value}, {self.code.typed(which, 'i64')}"
        return self.code.pure(text, self.element, self.width)

    def padded(self, width: int) -> Value:
        """Return a wider vector, whose further lanes hold nothing in particular."""
        if self.width == 1:
            return Value(self.code, "poison", self.element, width).with_lane(0, self)
        return self.lanes([min(lane, self.width) for lane in range(width)])

    def widened(self, width: int) -> Value:
        if self.width == width:
            return self
        if not self.text.startswith("%"):
            return Value(self.code, f"splat ({self})", self.element, width)
        return self.padded(width).lanes([0] * width)


def where(condition: Value, chosen: Any, other: Any) -> Value:
    return condition.code.select(condition, chosen, other)


def if_any(rare: Value, usual: Value, mended: Callable[[], Value]) -> Value:
    """Return `usual`, or `mended()` if any lane is `rare`. Only then do its instructions run."""
    result = Cell(usual)
    with usual.code.when(rare.any(), rare=True):
        result.set(mended())
    return result.get()


def joined(parts: Sequence[Value]) -> Value:
    """Concatenate vectors of one width, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.lanes(range(2 * low.width), high)


class Cell:
    """A local variable. LLVM turns it into a register."""

    def __init__(self, first: Value) -> None:
        self.code, self.element, self.width = first.code, first.element, first.width
        self.pointer = self.code.local(first.type)
        self.set(first)

    def get(self) -> Value:
        return self.code.load(self.pointer, self.element, self.width)

    def lane(self, which: Value) -> Value:
        return self.code.load(self.code.offset(self.pointer, self.element, which), self.element)

    def set(self, value: Any) -> None:
        self.code.store(self.pointer, self.code.typed(value, self.element).widened(self.width))


class Code:
    """The body of `run(arguments, arena)`. Pure instructions are shared within a scope."""

    def __init__(self) -> None:
        self.locals: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.scopes: list[dict[str, Value]] = [{}]
        self.count = 0
        self.arguments, self.arena = Value(self, "%arguments", "ptr"), Value(self, "%arena", "ptr")

    @property
    def symbols(self) -> list[str]:
        return [name for name in self.declarations if not name.startswith("llvm.")]

    def text(self) -> str:
        head = (
            "define void @run(ptr noalias %arguments, ptr noalias %arena) nounwind alignstack(64) {"
        )
        return "\n".join(
            [*self.declarations.values(), head, *self.locals, *self.lines, "ret void", "}"]
        )

    def name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def emit(self, instruction: str, element: str, width: int = 1) -> Value:
        value = Value(self, f"%{self.name()}", element, width)
        self.lines.append(f"{value.text} = {instruction}")
        return value

    def pure(self, instruction: str, element: str, width: int = 1) -> Value:
        for scope in self.scopes:
            if instruction in scope:
                return scope[instruction]
        value = self.scopes[-1][instruction] = self.emit(instruction, element, width)
        return value

    def typed(self, value: Any, element: str) -> Value:
        """Return a Python number as a constant, and a value as it is."""
        if isinstance(value, Value):
            return value
        if element not in FLOATS:
            return Value(self, str(int(value)), element)
        return Value(self, f"0x{struct.pack('>d', _rounded(value, element)).hex()}", element)

    def vector(self, numbers: Sequence[float], element: str) -> Value:
        text = ", ".join(str(self.typed(number, element)) for number in numbers)
        return Value(self, f"<{text}>", element, len(numbers))

    def matched(self, *operands: Any) -> list[Value]:
        values = [each for each in operands if isinstance(each, Value)]
        width = max(value.width for value in values)
        return [self.typed(each, values[0].element).widened(width) for each in operands]

    def select(self, condition: Value, chosen: Any, other: Any) -> Value:
        a, b = self.matched(chosen, other)
        width = max(a.width, condition.width)
        return self.pure(
            f"select {condition}, {a.widened(width)}, {b.widened(width)}", a.element, width
        )

    def declared(self, name: str, args: Sequence[Value], result: str) -> str:
        self.declarations[name] = (
            f"declare {result} @{name}({', '.join(x.type for x in args)}) nounwind"
        )
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, args: Sequence[Value], element: str, width: int = 1) -> Value:
        return self.pure(self.declared(name, args, vector_type(element, width)), element, width)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        args = self.matched(*operands)
        element, width = args[0].element, args[0].width
        return self.call(f"llvm.{name}.{mangled(element, width)}", args, element, width)

    def local(self, type: str) -> Value:
        pointer = Value(self, f"%{self.name()}", "ptr")
        self.locals.append(f"{pointer.text} = alloca {type}, align 64")
        return pointer

    def offset(self, pointer: Value, element: str, by: int | Value) -> Value:
        return self.pure(f"getelementptr {element}, {pointer}, {self.typed(by, 'i64')}", "ptr")

    def load(
        self, pointer: Value, element: str, width: int = 1, mask: Value | None = None
    ) -> Value:
        """Load from consecutive places. Masked-off lanes read zero."""
        type = vector_type(element, width)
        if mask is None:
            return self.emit(f"load {type}, {pointer}, align 1", element, width)
        args = [pointer, self.typed(1, "i32"), mask, self.typed(0, element).widened(width)]
        name = f"llvm.masked.load.{mangled(element, width)}.p0"
        return self.emit(self.declared(name, args, type), element, width)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.lines.append(f"store {value}, {pointer}, align 1")
        else:
            name = f"llvm.masked.store.{mangled(value.element, value.width)}.p0"
            self.lines.append(
                self.declared(name, [value, pointer, self.typed(1, "i32"), mask], "void")
            )

    # Lane by lane: the gather and scatter instructions are no faster, where they exist at all.

    def gather(self, pointers: Sequence[Value], element: str, mask: Value | None) -> Value:
        result = Value(self, "poison", element, len(pointers))
        for lane, pointer in enumerate(self._diverted(pointers, mask, pointers[0])):
            result = result.with_lane(lane, self.load(pointer, element))
        return result

    def scatter(self, pointers: Sequence[Value], value: Value, mask: Value | None) -> None:
        for lane, pointer in enumerate(self._diverted(pointers, mask, self.local(value.element))):
            self.store(pointer, value.lane(lane))

    def _diverted(
        self, pointers: Sequence[Value], mask: Value | None, to: Value
    ) -> Sequence[Value]:
        if mask is None:
            return pointers
        return [self.select(mask.lane(lane), each, to) for lane, each in enumerate(pointers)]

    def prefetch(self, pointer: Value) -> None:
        reading, keep_close, data = (self.typed(flag, "i32") for flag in (0, 3, 1))
        self.lines.append(
            self.declared("llvm.prefetch.p0", [pointer, reading, keep_close, data], "void")
        )

    def copy(self, target: Value, source: Value, size: int) -> None:
        args = [target, source, self.typed(size, "i64"), self.typed(0, "i1")]
        self.lines.append(self.declared("llvm.memcpy.p0.p0.i64", args, "void"))

    def jump(self, label: str, unless: Value | None = None, rare: bool = False) -> None:
        """Go to a label, or carry on if `unless` holds."""
        onward = self.name()
        if unless is None:
            self.lines += [f"br label %{label}", f"{onward}:"]
            return
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.lines += [f"br {unless}, label %{onward}, label %{label}{weights}", f"{onward}:"]

    @contextmanager
    def _block(self, end: str) -> Iterator[None]:
        self.scopes.append({})
        yield
        self.scopes.pop()
        self.lines += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        end = self.name()
        self.jump(end, condition, rare)
        with self._block(end):
            yield

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Open an endless loop, and yield the label that leaves it."""
        top, end = self.name(), self.name()
        self.lines += [f"br label %{top}", f"{top}:"]
        with self._block(end):
            yield end
            self.jump(top)

    @contextmanager
    def loop(self, start: int | Value, stop: int | Value, step: int = 1) -> Iterator[Value]:
        counter = Cell(self.typed(start, "i64"))
        with self.when(counter.get() < stop), self.forever() as end:
            position = counter.get()
            yield position
            counter.set(position + step)
            self.jump(end, unless=position + step < stop)


def _rounded(value: float, element: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value) if element == "float" else value)
