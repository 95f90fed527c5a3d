"""Exact quantiles of rows that may be too many for memory, or lie on a cluster."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from downslope.data.rows import Rows

type Chunks = Callable[[Rows], Iterable[np.ndarray]]
"""Gives the values of some rows as float64 arrays of bounded size, none of which holds NaN."""

MAX_GATHERED = 1 << 22
_DIGIT_BITS, _KEY_BITS = 16, 64
_SIGN = np.uint64(1 << (_KEY_BITS - 1))


def quantiles(rows: Rows, chunks: Chunks, shares: np.ndarray) -> np.ndarray:
    """Return what `np.quantile` would for all the values together, of which there must be some."""
    if rows.count <= MAX_GATHERED:
        return np.quantile(np.concatenate(rows.each(partial(_joined, chunks))), shares)
    positions = shares * (sum(rows.each(partial(_count, chunks))) - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    below, above = np.split(_order_statistics(rows, chunks, ranks), 2)
    return below + positions % 1 * (above - below)


def _joined(chunks: Chunks, rows: Rows) -> np.ndarray:
    return np.concatenate([np.empty(0), *chunks(rows)])


def _count(chunks: Chunks, rows: Rows) -> int:
    return sum(map(len, chunks(rows)))


def _order_statistics(rows: Rows, chunks: Chunks, ranks: np.ndarray) -> np.ndarray:
    """Select the values of these ranks by radix selection, with a pass for each digit."""
    keys = np.zeros(len(ranks), np.uint64)
    for shift in reversed(range(0, _KEY_BITS, _DIGIT_BITS)):
        prefixes, owners = np.unique(keys, return_inverse=True)
        counts = rows.folded(partial(_digit_counts, chunks, prefixes, shift), _added)[owners]
        is_below = counts.cumsum(1) <= ranks[:, None]
        ranks = ranks - (counts * is_below).sum(1)
        keys = keys << _DIGIT_BITS | is_below.sum(1).astype(np.uint64)
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)


def _digit_counts(chunks: Chunks, prefixes: np.ndarray, shift: int, rows: Rows) -> np.ndarray:
    """Count, among the keys with each prefix, those with each next digit."""
    counts = np.zeros((len(prefixes), 1 << _DIGIT_BITS), np.int64)
    for values in chunks(rows):
        bits = values.view(np.uint64)
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN) >> shift  # In the order of the values.
        leading, digits = keys >> _DIGIT_BITS, keys.astype(np.uint16)
        for own, prefix in zip(counts, prefixes, strict=True):
            own += np.bincount(digits[leading == prefix], minlength=len(own))
    return counts


def _added(*counts: np.ndarray) -> np.ndarray:
    return np.sum(counts, 0)
