"""The order in which rows are read. It follows from the seed and the epoch alone."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from downslope.data.scratch import allocate, chunks
lazy from downslope.native import shuffling

_MAX_ORDERED_ROWS = 2**32 - 1  # An order holds 32-bit row numbers.
_GROUP_ROWS = 1 << 14  # Short epochs are drawn together, so that Python's cost is shared.
_PIECE = 1 << 15  # Row numbers that stay in cache while they are hashed.
_ROUNDS = 4  # After two, neighbours are still related.
_MAX_SORTED_BATCHES = 4  # With more, too few of a batch's rows share a cache line.
_BLOCK, _BLOCKS_IN_BUFFER = 64, 256  # A block repays its first cache miss; a buffer fits in cache.


def _shuffle(order: np.ndarray, rng: np.random.Generator, native: bool) -> None:
    if order.shape[1] > _PIECE:
        _scramble(order[0], rng, native)
        return
    order[...] = np.arange(order.shape[1], dtype=order.dtype)
    if native:
        shuffling.permute_rows(order, rng)
    else:
        rng.permuted(order, axis=1, out=order)


def _scramble(order: np.ndarray, rng: np.random.Generator, native: bool) -> None:
    """Count to the next power of two through a random one-to-one hash, and keep what are rows.

    Swapping entries instead costs a random number and a cache miss for each row.
    """
    keys, bits, filled = _random_keys(rng), (len(order) - 1).bit_length(), 0
    if native:
        shuffling.scramble(order, keys)
        return
    for first in range(0, 1 << bits, _PIECE):
        numbers = np.arange(first, first + _PIECE, dtype=np.uint32)
        for offset, factor in keys:
            numbers = (numbers + offset) * (factor | 1) & (1 << bits) - 1
            numbers ^= numbers >> (bits // 2)
        kept = numbers.compress(numbers < len(order))
        order[filled : filled + len(kept)] = kept
        filled += len(kept)


def _random_keys(rng: np.random.Generator) -> np.ndarray:
    """Return an offset and a factor for each round of the hash."""
    return rng.integers(1 << 32, size=(_ROUNDS, 2), dtype=np.uint32)


def _replace(order: np.ndarray, rng: np.random.Generator, native: bool) -> None:
    for part in chunks(order.shape[1]):
        order[:, part] = rng.integers(order.shape[1], size=order[:, part].shape, dtype=order.dtype)


def _blocks(order: np.ndarray, rng: np.random.Generator, native: bool) -> None:
    rows, buffer = order.shape[1], _BLOCK * _BLOCKS_IN_BUFFER
    if rows <= 2 * buffer:
        _shuffle(order, rng, native)
        return
    (epoch,) = order
    starts = rng.permutation(np.arange(0, rows - _BLOCK + 1, _BLOCK, dtype=order.dtype))
    # One mixing serves every buffer, since each holds other blocks.
    block, within = np.divmod(rng.permutation(buffer), _BLOCK)
    within = within.astype(order.dtype)
    last = rows - rows % buffer - buffer  # The last buffer also takes the rows that are left over.
    for first in range(0, last, buffer):
        np.add(starts[first // _BLOCK :].take(block), within, out=epoch[first : first + buffer])
    whole = (starts[last // _BLOCK :, None] + np.arange(_BLOCK)).ravel()
    epoch[last:] = rng.permutation(np.append(whole, np.arange(len(starts) * _BLOCK, rows)))


SAMPLINGS: dict[str, Callable[[np.ndarray, np.random.Generator, bool], None] | None] = {
    "shuffle": _shuffle,
    "replace": _replace,
    "sequential": None,
    "blocks": _blocks,
}


class Orders:
    """One order at a time: that of an epoch, or of a group of short ones."""

    def __init__(
        self, sampling: str, rows: int, seed: int, native: bool = False, batch_size: int = 1
    ) -> None:
        """With `native`, compiled code draws the same batches, and sorts the largest."""
        if rows > _MAX_ORDERED_ROWS:
            raise ValueError(f'More than {_MAX_ORDERED_ROWS:,} rows need sampling="sequential".')
        self.sampling, self.rows, self.seed, self.native = sampling, rows, seed, native
        self.batch_size = batch_size
        is_long = _PIECE < rows <= _MAX_SORTED_BATCHES * batch_size
        self.sorts = native and sampling == "shuffle" and is_long
        self.length = max(1, _GROUP_ROWS // rows) * rows
        self.first, self.order = -1, np.empty(0, np.uint32)

    def around(self, position: int) -> tuple[np.ndarray, int]:
        """Return the order that holds a position, and the position of its first entry."""
        group = position // self.length
        if self.first != group * self.length:
            self.first, self.order = group * self.length, np.empty(0, np.uint32)
            self.order = self._of_group(group)
        return self.order, self.first

    def _of_group(self, group: int) -> np.ndarray:
        if self.sorts:
            order = allocate(self.rows, np.uint32)
            keys = _random_keys(np.random.default_rng([self.seed, group]))
            shuffling.scramble_into_sorted_batches(order, keys, self.batch_size)
            return order
        draw = _remembered if self.length <= _GROUP_ROWS else _draw
        epochs = self.length // self.rows
        return draw(self.sampling, self.rows, epochs, self.seed, group, self.native)


def _draw(sampling: str, rows: int, epochs: int, seed: int, group: int, native: bool) -> np.ndarray:
    order, fill = allocate((epochs, rows), np.uint32), SAMPLINGS[sampling]
    assert fill is not None
    fill(order, np.random.default_rng([seed, group]), native)
    return order.reshape(-1)


_remembered = lru_cache(maxsize=64)(_draw)  # A study asks for the same short orders many times.
