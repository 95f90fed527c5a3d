"""The points that a method steered from Python has passed, thinned to a bounded size."""

from typing import NamedTuple

import numpy as np

from downslope.methods.solution import Trail

_MOST_CELLS = 1 << 19


class Entry(NamedTuple):
    step: int
    epoch: float
    loss: float
    theta: np.ndarray
    gradient_norm: float = np.nan
    gradient: np.ndarray | None = None


class Journal:
    def __init__(self, start: Entry) -> None:
        self.entries, self.added, self.every = [start], 0, 1

    @property
    def keeps_next(self) -> bool:
        """For callers whose entries are costly to make."""
        return (self.added + 1) % self.every == 0 and 2 * self.entries[0].theta.size <= _MOST_CELLS

    def add(self, entry: Entry | None) -> None:
        if entry is not None and self.keeps_next:
            self.entries.append(entry)
        self.added += 1
        if len(self.entries) > max(_MOST_CELLS // self.entries[0].theta.size, 1):
            self.entries, self.every = self.entries[::2], 2 * self.every

    def trail(self, last: Entry | None = None) -> Trail:
        """`last` ends it, in place of any entry for the same step."""
        entries = self.entries
        if last is not None:
            entries = [*(each for each in entries if each.step < last.step), last]
        step, epoch, loss, theta, slope, gradient = map(np.array, zip(*entries, strict=True))
        strides = np.zeros(len(step))
        changes = theta[1:] - theta[:-1]
        strides[1:] = np.sqrt(np.vecdot(changes, changes))
        has_gradients = entries[0].gradient is not None
        return Trail(step, epoch, loss, slope, strides, theta, gradient if has_gradients else None)
