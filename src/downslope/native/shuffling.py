"""Compiled shuffles. They give exactly the batches that the NumPy code of `sampling.py` does."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import batched, pairwise

import numpy as np

from downslope.native.ir import Cell, Code, Value
from downslope.native.jit import MachineCode, object_code, vector_registers

_DRAWS_PER_ENTRY = 1.5  # About as many as rejection sampling uses.
_MAX_PIECE = 1 << 26  # Numbers hashed in one call, after which Python sees Ctrl-C.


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


def scramble(order: np.ndarray, keys: np.ndarray) -> None:
    """Fill an order with those hashes of 0, 1, 2, ... that are under its length."""
    filled, write, mixing = 0, _scrambler(len(keys)), (_bits(order), *keys.ravel().tolist())
    for piece in _pieces(1 << _bits(order)):
        filled = _run(write, order, filled, *piece, len(order), *mixing)[0]


def scramble_into_sorted_batches(order: np.ndarray, keys: np.ndarray, batch_size: int) -> None:
    """Fill an order as `scramble` does, but with each batch in ascending order.

    A row belongs to the batch in whose range of numbers the inverse of the hash puts it.
    """
    bits, filled, edges = _bits(order), list(range(0, len(order), batch_size)), [0]
    find_end, mixing = _batch_end_finder(len(keys)), (bits, *keys.ravel().tolist())
    while len(edges) < len(filled):
        edges.append(_run(find_end, order, edges[-1], batch_size, len(order), *mixing)[0])
    edges.append(1 << bits)
    inverses = [x for add, by in keys.tolist()[::-1] for x in (add, pow(by | 1, -1, 1 << 32))]
    split = _splitter(len(keys), len(filled))
    for piece in _pieces(len(order)):
        filled = _run(split, order, *filled, *piece, *edges, bits, *inverses)[: len(filled)]


def _bits(order: np.ndarray) -> int:
    return (len(order) - 1).bit_length()


def _pieces(count: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(0, count, _MAX_PIECE), count])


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


def _return(*cells: Cell) -> None:
    """Leave results in place of the first arguments."""
    for position, cell in enumerate(cells):
        cell.code.store(cell.code.offset(cell.code.arguments, "i64", position), cell.get())


def _fisher_yates(code: Code) -> None:
    """Write the shuffle. A rejected draw swaps an entry with itself, which needs no branch."""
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
    _return(start, last)


class _Hash:
    """The hash of `sampling.py`, whose bits and keys are the arguments from `first` on."""

    def __init__(self, code: Code, first: int, rounds: int) -> None:
        bits, *keys = (_argument(code, first + i).to("i32") for i in range(1 + 2 * rounds))
        self.mask, self.half = code.typed(-1, "i32") >> (32 - bits), bits >> 1
        self.keys = list(batched(keys, 2, strict=True))

    def forward(self, numbers: Value) -> Value:
        for offset, factor in self.keys:
            numbers = (numbers + offset) * (factor | 1) & self.mask
            numbers ^= numbers >> self.half
        return numbers

    def inverse(self, hashes: Value) -> Value:
        """Undo the hash, given the keys of its last round first, with their factors inverted."""
        for offset, factor in self.keys:
            shifted = hashes >> self.half
            hashes = (hashes ^ shifted ^ shifted >> self.half) * factor - offset & self.mask
        return hashes


def _counting(code: Code, first: Value) -> Value:
    """Return a register of consecutive numbers."""
    return code.vector(range(_lanes()), "i32") + first.to("i32")


def _lanes() -> int:
    return vector_registers()[0] // 4


@cache
def _scrambler(rounds: int) -> Callable[[Code], None]:
    """Write code that stores hashes. It takes the entries filled, a range, the rows, the hash."""

    def write(code: Code) -> None:
        filled, last_row = Cell(_argument(code, 0)), (_argument(code, 3) - 1).to("i32")
        mixing = _Hash(code, 4, rounds)
        with code.loop(_argument(code, 1), _argument(code, 2), _lanes()) as at:
            hashes = mixing.forward(_counting(code, at))
            _append(filled, hashes, _at_most(hashes, last_row))
        _return(filled)

    return write


@cache
def _batch_end_finder(rounds: int) -> Callable[[Code], None]:
    """Write code that passes over a batch. It takes its start, its size, the rows, the hash."""

    def write(code: Code) -> None:
        at, left = Cell(_argument(code, 0)), Cell(_argument(code, 1))
        last_row, mixing = (_argument(code, 2) - 1).to("i32"), _Hash(code, 3, rounds)
        for width in (_lanes(), 1):
            with code.forever() as done:
                code.jump(done, unless=left.get() >= width)
                numbers = _counting(code, at.get()).lanes(range(width))
                left.set(left.get() - _count(_at_most(mixing.forward(numbers), last_row)))
                at.set(at.get() + width)
        _return(at)

    return write


@cache
def _splitter(rounds: int, batches: int) -> Callable[[Code], None]:
    """Write code that deals out rows. It takes each batch's end, a range, the edges, the hash."""

    def write(code: Code) -> None:
        filled = [Cell(_argument(code, i)) for i in range(batches)]
        first, stop, *edges = (_argument(code, batches + i) for i in range(3 + batches))
        mixing = _Hash(code, 2 * batches + 3, rounds)
        with code.loop(first, stop, _lanes()) as at:
            rows = _counting(code, at)
            exists = code.vector(range(_lanes()), "i32") < (stop - at).to("i32")
            numbers = mixing.inverse(rows)
            for end, (low, high) in zip(filled, pairwise(edges), strict=True):
                is_within = _at_most(numbers - low.to("i32"), (high - low - 1).to("i32"))
                _append(end, rows, is_within & exists)
        _return(*filled)

    return write


def _at_most(unsigned: Value, limit: Value) -> Value:
    return unsigned.code.intrinsic("umin", unsigned, limit).equals(unsigned)


def _count(flags: Value) -> Value:
    bits = flags.code.pure(f"bitcast {flags} to i{flags.width}", f"i{flags.width}")
    return flags.code.intrinsic("ctpop", bits.cast("zext", "i64"))


def _append(filled: Cell, numbers: Value, is_kept: Value) -> None:
    """Store the kept lanes side by side, after the entries that are filled."""
    code = filled.code
    if numbers.width < 16:  # Only AVX-512 packs a vector in one instruction.
        discarded = code.local("i32")
        for lane in range(numbers.width):
            place = code.offset(code.arena, "i32", filled.get())
            code.store(code.select(is_kept.lane(lane), place, discarded), numbers.lane(lane))
            filled.set(filled.get() + is_kept.lane(lane).to("i64"))
        return
    args = [numbers, is_kept, code.typed(0, "i32").widened(16)]
    packed = code.call("llvm.experimental.vector.compress.v16i32", args, "i32", 16)
    leading = ((code.typed(1, "i64") << _count(is_kept)) - 1).to("i16")
    mask = code.pure(f"bitcast {leading} to <16 x i1>", "i1", 16)
    code.store(code.offset(code.arena, "i32", filled.get()), packed, mask)
    filled.set(filled.get() + _count(is_kept))
