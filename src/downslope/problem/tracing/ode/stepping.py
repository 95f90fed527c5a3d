"""What the explicit and the implicit method share: step control and output. A routine."""

from enum import IntEnum
from typing import Protocol

import numpy as np

from downslope.graph.differences import EPSILON

_MAX_STEPS = 200_000  # Some tenths of a second.
_MAX_FORCED_STEPS = 1000
_SAFETY, _MAX_GROWTH, _MAX_SHRINKING = 0.85, 6.0, 5.0
_SMALL_SHARE = 1e-4  # Of an entry's largest size so far. Below it, the error allowed is absolute.


class IntegrationStatus(IntEnum):
    RUNNING = 0
    ENDED = 1
    FAILED = 2
    STIFF = 3


class Kernel(Protocol):
    """A function of time and state, which reads and writes arrays of its own."""

    time: np.ndarray
    state: np.ndarray
    constants: np.ndarray
    result: np.ndarray

    def run(self) -> None: ...


def vectors(count: int, size: int) -> np.ndarray:
    """Return room for vectors, in the form that routines can index."""
    return np.zeros(count, [("value", float, (size,))])


class Path:
    """A solution in progress. Python sets its start, limits and `times`, and reads `outputs`.

    Numbers that Python shares are arrays of one entry.
    """

    def __init__(self, kernel: Kernel, order: int, capacity: int) -> None:
        size = len(kernel.state)
        self.kernel, self.slope = kernel, kernel.result
        self.span, self.state = np.zeros(2), np.zeros(size)
        self.relative, self.absolute = np.zeros((2, size))  # Tolerances.
        self.time, self.step, self.max_step = np.zeros((3, 1))
        self.count, self.written, self.steps, self.forced_steps = np.zeros((4, 1), int)
        self.times, self.outputs = np.zeros(capacity), vectors(capacity, size)
        self.peak, self.block_peak, self.floor = np.zeros((3, size))
        self.block = np.arange(size) // order

    def begin(self) -> None:
        self.time[0], self.written[0], self.forced_steps[0] = self.span[0], 0, 0
        self.step[0] = 0.01 * (self.span[1] - self.span[0])
        self.peak[:], self.block_peak[:] = 0.0, 0.0
        self._update_floor()
        while self.written[0] < self.count[0] and self.times[self.written[0]] == self.time[0]:
            self.write_output(self.state)

    def progress(self) -> int:
        if self.written[0] == self.count[0]:
            return IntegrationStatus.ENDED
        if self.steps[0] >= _MAX_STEPS or self.forced_steps[0] >= _MAX_FORCED_STEPS:
            return IntegrationStatus.FAILED
        return IntegrationStatus.RUNNING

    def evaluate(self, time: float, state: np.ndarray) -> None:
        """Set `slope`."""
        self.kernel.time[0], self.kernel.state[:] = time, state
        self.kernel.run()

    def next_step(self) -> float:
        """Return a step that ends at a time which a float holds, and not beyond the span."""
        self.steps[0] += 1
        left = self.span[1] - self.time[0]
        length = max(min(abs(self.step[0]), self.max_step[0]), self._min_step())
        if 1.01 * length >= abs(left):
            return left
        return self.time[0] + np.sign(left) * length - self.time[0]

    def _min_step(self) -> float:
        return 8 * EPSILON * abs(self.time[0]) + 1e-30 * abs(self.span[1] - self.span[0])

    def allowed_error(self, end: np.ndarray) -> np.ndarray:
        return self.relative * np.maximum(abs(self.state), abs(end)) + self.floor

    def accepts(self, h: float, error: float, excess: float) -> bool:
        """Choose the next step. `excess` is how many times too long this one was, by its error.

        The shortest possible step is taken whatever its error, which gets past a jump in the slope.
        """
        factor = _SAFETY / max(excess, _SAFETY / _MAX_GROWTH)
        self.step[0] = h * (factor if factor * _MAX_SHRINKING > 1 else 1 / _MAX_SHRINKING)
        if error <= 1:
            return True
        if abs(h) > 2 * self._min_step():
            return False
        self.forced_steps[0] += 1 if error < np.inf else _MAX_FORCED_STEPS
        return error < np.inf

    def has_output_within(self, h: float) -> bool:
        return self.written[0] < self.count[0] and self.share_of_output(h) <= 1

    def share_of_output(self, h: float) -> float:
        """Return how far along a step the next output lies."""
        return (self.times[self.written[0]] - self.time[0]) / h

    def write_output(self, state: np.ndarray) -> None:
        self.outputs[self.written[0]]["value"][:] = state
        self.written[0] += 1

    def advance(self, h: float, end: np.ndarray) -> None:
        self.time[0] += h
        self.state[:] = end
        self._update_floor()

    def _update_floor(self) -> None:
        """An entry that is zero but for the rounding of larger ones cannot be held to its size."""
        self.peak[:] = np.maximum(self.peak, abs(self.state))
        for i in range(len(self.peak)):
            self.block_peak[self.block[i]] = max(self.block_peak[self.block[i]], self.peak[i])
        least = _SMALL_SHARE * self.relative * self.peak + EPSILON * self.block_peak[self.block]
        self.floor[:] = np.minimum(least, self.absolute) + 1e-140
