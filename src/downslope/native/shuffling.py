"""Compiled shuffles. They give exactly the batches that the NumPy code of `sampling.py` does."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import numpy as np

from downslope.native.ir import Cell, Code, Value
from downslope.native.jit import MachineCode, object_code, vector_registers

_DRAWS_PER_ENTRY = 1.5  # About as many as rejection sampling uses.
_MAX_LANES = 16


def permute_rows(order: np.ndarray, rng: np.random.Generator) -> None:
    """Shuffle each row of a contiguous uint32 matrix in place, as `rng.permuted` does."""
    length = order.shape[1]
    start, last = 0, length - 1
    while length > 1 and start < order.size:
        words = rng.bit_generator.random_raw(int((order.size - start) * _DRAWS_PER_ENTRY / 2) + 8)
        draws = words.astype("<u8", copy=False).view("<u4").astype(np.uint32, copy=False)
        start, last = _run(
            _fisher_yates, order, start, last, length, order.size, draws.ctypes.data, len(draws)
        )[:2]


def hashes_under(limit: int, keys: np.ndarray, bits: int, first: int, count: int) -> np.ndarray:
    """Hash `count` numbers (a multiple of 16) from `first`, and return the hashes under `limit`."""
    out, writer = np.empty(count, np.uint32), _hash_writer(len(keys))
    return out[: _run(writer, out, first, count, limit, bits, *keys.ravel().tolist())[0]]


def split_by_place(
    keys: np.ndarray, bits: int, edges: list[int], first: int, stop: int
) -> list[np.ndarray]:
    """Group the numbers from `first` to `stop` by the two `edges` between which they unhash.

    The edges ascend from 0 to 2**bits. Each group is in ascending order.
    """
    groups, room = len(edges) - 1, stop - first + _MAX_LANES
    out, writer = np.empty(groups * room, np.uint32), _split_writer(len(keys), groups)
    starts = range(0, len(out), room)
    inverses = [x for add, by in keys.tolist()[::-1] for x in (pow(by | 1, -1, 1 << 32), add)]
    ends = _run(writer, out, *starts, first, stop, bits, *edges, *inverses)
    return [out[start:end] for start, end in zip(starts, ends, strict=False)]


def unhashed(keys: np.ndarray, bits: int, hashed: int) -> int:
    """Return the number that has this hash."""
    for offset, factor in keys.tolist()[::-1]:
        hashed = _undo_round(hashed, pow(factor | 1, -1, 1 << 32), offset, bits, (1 << bits) - 1)
    return hashed


def _undo_round[T: (int, Value)](number: T, inverse: T, offset: T, bits: T, mask: T) -> T:
    shifted = number >> (bits >> 1)
    return (number ^ shifted ^ shifted >> (bits >> 1)) * inverse - offset & mask


def _run(write: Callable[[Code], None], array: np.ndarray, *numbers: int) -> list[int]:
    """Run a function on an array, and return its arguments as it leaves them."""
    arguments = np.array(numbers, np.int64)
    code = _compiled(write)
    code.run(arguments.ctypes.data, array.ctypes.data)
    return arguments.tolist()


@cache
def _compiled(write: Callable[[Code], None]) -> MachineCode:
    write(code := Code())
    return MachineCode(object_code(code.text()))


def _argument(code: Code, position: int, element: str = "i64") -> Value:
    return code.load(code.offset(code.arguments, "i64", position), element)


def _fisher_yates(code: Code) -> None:
    """A rejected draw swaps an entry with itself, since a branch would often be mispredicted."""
    start, last = (Cell(_argument(code, i)) for i in (0, 1))
    length, size, draws = _argument(code, 2), _argument(code, 3), _argument(code, 4, "ptr")
    with code.forever() as done, code.loop(0, _argument(code, 5)) as at:
        row, i = code.offset(code.arena, "i32", start.get()), last.get()
        unused_bits = code.call("llvm.ctlz.i64", [i, code.typed(1, "i1")], "i64")
        draw = code.load(code.offset(draws, "i32", at), "i32").to("i64", signed=False)
        j = draw & (code.typed(-1, "i64") >> unused_bits)
        places = [code.offset(row, "i32", k) for k in (i, code.intrinsic("umin", i, j))]
        for place, value in zip(places, [code.load(x, "i32") for x in places[::-1]], strict=True):
            code.store(place, value)
        last.set(i - (j <= i).to("i64"))
        with code.when(last.get().equals(0), rare=True):
            start.set(start.get() + length)
            last.set(length - 1)
        code.jump(done, unless=(start.get() < size) & (at + 1 < _argument(code, 5)))
    for position, cell in enumerate((start, last)):
        code.store(code.offset(code.arguments, "i64", position), cell.get())


@cache
def _hash_writer(rounds: int) -> Callable[[Code], None]:
    def write(code: Code) -> None:
        first, count = _argument(code, 0), _argument(code, 1)
        limit, bits, *keys = (_argument(code, i).to("i32") for i in range(2, 4 + 2 * rounds))
        mask = code.typed(-1, "i32") >> (32 - bits)
        width, filled = vector_registers()[0] // 4, Cell(code.typed(0, "i64"))
        with code.loop(first, first + count, width) as at:
            numbers = code.vector(range(width), "i32") + at.to("i32")
            for offset, factor in zip(keys[::2], keys[1::2], strict=True):
                numbers = (numbers + offset) * (factor | 1) & mask
                numbers ^= numbers >> (bits >> 1)
            _append(code, filled, numbers, _at_most(numbers, limit - 1))
        code.store(code.arguments, filled.get())

    return write


@cache
def _split_writer(rounds: int, groups: int) -> Callable[[Code], None]:
    def write(code: Code) -> None:
        ends = [Cell(_argument(code, i)) for i in range(groups)]
        first, stop, *wide = (_argument(code, groups + i) for i in range(4 + groups + 2 * rounds))
        bits, *rest = (each.to("i32") for each in wide)
        edges, keys = rest[: groups + 1], rest[groups + 1 :]
        mask, width = code.typed(-1, "i32") >> (32 - bits), vector_registers()[0] // 4
        with code.loop(first, stop, width) as at:
            lanes = code.vector(range(width), "i32")
            places = numbers = lanes + at.to("i32")
            for inverse, offset in zip(keys[::2], keys[1::2], strict=True):
                places = _undo_round(places, inverse, offset, bits, mask)
            for end, (low, high) in zip(ends, pairwise(edges), strict=True):
                is_kept = _at_most(places - low, high - low - 1) & (lanes < (stop - at).to("i32"))
                _append(code, end, numbers, is_kept)
        for position, end in enumerate(ends):
            code.store(code.offset(code.arguments, "i64", position), end.get())

    return write


def _at_most(unsigned: Value, limit: Value) -> Value:
    return unsigned.code.intrinsic("umin", unsigned, limit).equals(unsigned)


def _append(code: Code, filled: Cell, numbers: Value, is_kept: Value) -> None:
    """Store the kept lanes side by side. The others may be written after them."""
    if vector_registers()[0] < 64:  # Only AVX-512 packs a vector in one instruction.
        for lane in range(numbers.width):
            code.store(code.offset(code.arena, "i32", filled.get()), numbers.lane(lane))
            filled.set(filled.get() + is_kept.lane(lane).to("i64"))
        return
    args = [numbers, is_kept, code.typed(0, "i32").widened(16)]
    packed = code.call("llvm.experimental.vector.compress.v16i32", args, "i32", 16)
    code.store(code.offset(code.arena, "i32", filled.get()), packed)
    flags = code.pure(f"bitcast {is_kept} to i16", "i16").to("i64", signed=False)
    filled.set(filled.get() + code.intrinsic("ctpop", flags))
