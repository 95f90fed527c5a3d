"""What an engine runs: a fold over rows, or a loop of updates. Both engines take the same ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from downslope.graph.nodes import Node

Columns = Mapping[str, Any]
"""Arrays by input name, rows first: NumPy arrays of any layout, or CSR matrices."""

CUT = 4096
"""A loop may pause inside a batch at multiples of this many rows without changing any bit."""


@dataclass(frozen=True)
class Fold:
    """Outputs over a set of rows. Per-row ones are written at their rows' places."""

    outputs: tuple[Node, ...]
    dtype: type = np.float64
    ordered: bool = False  # Its spans are of positions in a list of rows.

    @property
    def is_heavy(self) -> bool:
        return any(node.is_heavy for node in self.outputs)


@dataclass(frozen=True)
class Loop:
    """Steps that each read one batch and replace the state."""

    updates: tuple[tuple[Node, Node], ...]  # A variable, and its value after the step.
    records: tuple[Node, ...] = ()  # Of one step, in terms of the state before it.
    stop: Node | None = None  # In terms of the state after a step.
    # A scattered sum, and variables that change only at the entries which it touches.
    sparse: tuple[tuple[Node, tuple[Node, ...]], ...] = ()
    dtype: type = np.float64

    @property
    def is_heavy(self) -> bool:
        return any(value.is_heavy for _, value in self.updates)


@dataclass
class Cursor:
    """Where a loop stands. Positions count rows read, through all epochs."""

    rows: int
    batch_size: int
    position: int = 0
    step: int = 0
    record_every: int = 1
    recorded: int = 0
    stopped: bool = False


class FoldKernel(Protocol):
    def __call__(
        self, values: Mapping[str, Any], spans: np.ndarray, order: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Return the outputs without rows, over the (start, stop) `spans`.

        The others go into the arrays that the kernel was made with.
        """


class LoopKernel(Protocol):
    values: dict[str, np.ndarray]  # Every variable, to be read and written in place.

    def __call__(
        self, cursor: Cursor, end: int, order: np.ndarray | None, first: int, log: np.ndarray
    ) -> None:
        """Advance the cursor to position `end`, or until it stops or `log` is full.

        `order[position - first]`, a uint32, is the row to read; without one, rows come as stored.
        Each recorded step fills one row of `log` with the records, flattened.
        """
