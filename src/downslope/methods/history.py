"""Records a fit's steps in bounded memory, by thinning them evenly as they accumulate.

A log is a float array with a row for each step. Its columns are those numbered below, then the
parameters, and then the gradient if the solver records one.
"""

import numpy as np

from downslope.methods.solution import FlatHistory

STEP, EPOCH, LOSS, GRADIENT_NORM, STEP_NORM, THETA = range(6)
_MAX_VALUES = 1 << 19  # Of parameters, over all entries.


def thinned(steps: np.ndarray, stride: int, previous: int = -1) -> np.ndarray:
    """Return a mask of the entries to keep: the first in each interval of `stride` steps.

    Of consecutive steps, these are the multiples of `stride`. `previous` is the step of the last
    entry kept before them.
    """
    return np.diff(steps // stride, prepend=previous // stride) > 0


class HistoryRecorder:
    """Collects logs of `size` parameters, and doubles its stride whenever it is full."""

    __slots__ = ("_blocks", "_capacity", "_count", "_last_step", "_size", "_stride")

    def __init__(self, size: int) -> None:
        self._size, self._capacity = size, _MAX_VALUES // (size or 1) or 1
        self._blocks: list[np.ndarray] = []
        self._count, self._stride, self._last_step = 0, 1, -1

    def wants(self, step: int) -> bool:
        """Return whether an entry for this step would be kept."""
        if not self._count:
            return True
        return self._capacity > 1 and step // self._stride > self._last_step // self._stride

    def add(
        self,
        step: int,
        epoch: float,
        loss: float,
        theta: np.ndarray,
        gradient_norm: float,
        gradient: np.ndarray | None = None,
    ) -> None:
        """Record one step, whose length is measured from the last entry."""
        self.extend(self._row(step, epoch, loss, theta, gradient_norm, gradient))

    def extend(self, log: np.ndarray) -> None:
        """Record a block of steps. The array is kept, so the caller must not write to it again."""
        if self._stride > 1 or log.item(0, STEP) <= self._last_step:
            log = log[thinned(log[:, STEP], self._stride, self._last_step)]
            if not len(log):
                return
        self._blocks.append(log)
        self._count += len(log)
        while self._count > self._capacity:
            self._stride *= 2
            log = _stacked(self._blocks)
            log = log[thinned(log[:, STEP], self._stride)]
            self._blocks, self._count = [log], len(log)
        self._last_step = int(log.item(-1, STEP))

    def ending_at(
        self, step: int, epoch: float, loss: float, theta: np.ndarray, gradient_norm: float
    ) -> FlatHistory:
        """Return the history with this point last, in place of any entry for the same step."""
        end = THETA + self._size
        if step == self._last_step:
            log = _stacked(self._blocks)
            log[-1, LOSS], log[-1, THETA:end] = loss, theta
        else:
            log = _stacked([*self._blocks, self._row(step, epoch, loss, theta, gradient_norm)])
        columns = log.T
        return FlatHistory(
            columns[STEP].astype(np.int64),
            columns[EPOCH],
            columns[LOSS],
            columns[GRADIENT_NORM],
            columns[STEP_NORM],
            log[:, THETA:end],
            log[:, end:] if log.shape[1] > end else None,
        )

    def _row(
        self,
        step: int,
        epoch: float,
        loss: float,
        theta: np.ndarray,
        gradient_norm: float,
        gradient: np.ndarray | None = None,
    ) -> np.ndarray:
        step_norm = 0.0
        if self._blocks:
            change = theta - self._blocks[-1][-1, THETA : THETA + self._size]
            step_norm = np.vdot(change, change) ** 0.5
        parts = [np.array([step, epoch, loss, gradient_norm, step_norm]), theta]
        return np.concatenate(parts if gradient is None else [*parts, gradient])[None]


def _stacked(blocks: list[np.ndarray]) -> np.ndarray:
    """Copy logs into one. Where only some have gradients, those of the others are NaN."""
    if len(blocks) == 1:
        return blocks[0].copy()
    log = np.full((sum(map(len, blocks)), max(block.shape[1] for block in blocks)), np.nan)
    first = 0
    for block in blocks:
        log[first : first + len(block), : block.shape[1]] = block
        first += len(block)
    return log
