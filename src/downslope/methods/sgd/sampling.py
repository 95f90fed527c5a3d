"""The order in which rows are read. It follows from the seed and the epoch alone."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from downslope.data.scratch import allocate, chunks

_MAX_ORDERED_ROWS = 2**32 - 1  # An order holds 32-bit row numbers.
_GROUP_ROWS = 1 << 14  # Short epochs are drawn together, so that Python's cost is shared.
_PIECE = 1 << 15  # Row numbers that stay in cache while they are hashed.
_ROUNDS = 4  # After two, neighbours are still related.
_BLOCK, _BLOCKS_IN_BUFFER = 64, 256  # A block repays its first cache miss; a buffer fits in cache.


def _shuffle(order: np.ndarray, rng: np.random.Generator) -> None:
    if order.shape[1] > _PIECE:
        _scramble(order[0], rng)
    else:
        order[...] = np.arange(order.shape[1], dtype=order.dtype)
        rng.permuted(order, axis=1, out=order)


def _scramble(order: np.ndarray, rng: np.random.Generator) -> None:
    """Count to the next power of two through a random one-to-one hash, and keep what are rows.

    Swapping entries instead costs a random number and a cache miss for each row.
    """
    bits = (len(order) - 1).bit_length()
    keys, filled = rng.integers(1 << 32, size=(_ROUNDS, 2), dtype=np.uint32), 0
    for first in range(0, 1 << bits, _PIECE):
        numbers = np.arange(first, first + _PIECE, dtype=np.uint32)
        for offset, factor in keys:
            numbers += offset
            numbers *= factor | 1
            numbers &= (1 << bits) - 1
            numbers ^= numbers >> (bits // 2)
        kept = numbers.compress(numbers < len(order))
        order[filled : filled + len(kept)] = kept
        filled += len(kept)


def _replace(order: np.ndarray, rng: np.random.Generator) -> None:
    for part in chunks(order.shape[1]):
        order[:, part] = rng.integers(order.shape[1], size=order[:, part].shape, dtype=order.dtype)


def _blocks(order: np.ndarray, rng: np.random.Generator) -> None:
    rows, buffer = order.shape[1], _BLOCK * _BLOCKS_IN_BUFFER
    if rows <= 2 * buffer:
        _shuffle(order, rng)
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


SAMPLINGS: dict[str, Callable[[np.ndarray, np.random.Generator], None] | None] = {
    "shuffle": _shuffle,
    "replace": _replace,
    "sequential": None,
    "blocks": _blocks,
}


class Orders:
    """One order at a time: that of an epoch, or of a group of short ones."""

    def __init__(self, sampling: str, rows: int, seed: int) -> None:
        if rows > _MAX_ORDERED_ROWS:
            raise ValueError(f'More than {_MAX_ORDERED_ROWS:,} rows need sampling="sequential".')
        self.sampling, self.rows, self.seed = sampling, rows, seed
        self.length = max(1, _GROUP_ROWS // rows) * rows
        self.first, self.order = -1, np.empty(0, np.uint32)

    def around(self, position: int) -> tuple[np.ndarray, int]:
        """Return the order that holds a position, and the position of its first entry."""
        group = position // self.length
        if self.first != group * self.length:
            self.first, self.order = group * self.length, np.empty(0, np.uint32)
            draw = _remembered if self.length <= _GROUP_ROWS else _draw
            self.order = draw(self.sampling, self.rows, self.length // self.rows, self.seed, group)
        return self.order, self.first


def _draw(sampling: str, rows: int, epochs: int, seed: int, group: int) -> np.ndarray:
    order, fill = allocate((epochs, rows), np.uint32), SAMPLINGS[sampling]
    assert fill is not None
    fill(order, np.random.default_rng([seed, group]))
    return order.reshape(-1)


_remembered = lru_cache(maxsize=64)(_draw)  # A study asks for the same short orders many times.
