"""The buffer in which a compiled loop records its steps."""

import numpy as np

from downslope.graph.programs import Cursor
from downslope.methods.history import thinned
from downslope.methods.sgd.step import StepGraph
from downslope.methods.solution import FlatHistory

_MAX_BYTES = 1 << 22
_MAX_ENTRIES = 1024  # More than a picture can show.
_MAX_BYTES_ON_REQUEST = 1 << 32


class LoopLog:
    """The records of the steps that are multiples of `cursor.record_every`.

    `StepGraph` lays out each row. Unless `record` asks for more, they are thinned when it is full.
    """

    def __init__(
        self, graph: StepGraph, cursor: Cursor, record: str | int | None, steps: int | None
    ) -> None:
        """`steps` is how many there will be, if that is known."""
        self.graph, self.cursor, self.start_step = graph, cursor, cursor.step
        self.thins = record is None
        self.size = graph.layout.size
        width = sum(node.size for node in graph.loop.records)
        room = min(max(_MAX_BYTES // (8 * width), 2), _MAX_ENTRIES)
        every = record if isinstance(record, int) else 1
        if self.thins and steps:
            every = 1 << ((steps - 1) // room).bit_length()
        elif steps and 8 * width * steps // every > _MAX_BYTES_ON_REQUEST:
            raise ValueError(
                f"Recording {steps // every:,} steps of {self.size:,} parameters would pass the "
                "limit of 4 GiB. Give record a larger number of steps to skip."
            )
        cursor.record_every = every
        self.rows = np.empty((room, width))
        # Two records that thinning must not lose: the first step's, and that of `last_step`.
        self.first, self.last = np.full((2, 1, width), np.nan)
        self.last_step = -1
        self.row_counts = np.zeros(cursor.rows, np.int64) if record == "all" else None

    @property
    def steps(self) -> np.ndarray:
        every = self.cursor.record_every
        return (self.start_step // every + 1 + np.arange(self.cursor.recorded)) * every

    @property
    def latest_loss(self) -> float:
        recent = self.rows[max(self.cursor.recorded - 16, 0) : self.cursor.recorded, 0]
        return float(recent.mean()) if len(recent) else np.nan

    def keep_last(self) -> None:
        """Take note that the step just taken was recorded in `last`, and not in `rows`."""
        cursor = self.cursor
        self.last_step = cursor.step
        if cursor.step == self.start_step + 1:
            self.first[...] = self.last
        if cursor.step % cursor.record_every == 0:
            self.rows[cursor.recorded] = self.last[0]
            cursor.recorded += 1

    def make_room(self) -> None:
        cursor = self.cursor
        if cursor.record_every == 1 and cursor.recorded:
            self.first[0] = self.rows[0]
        if cursor.recorded < len(self.rows):
            return
        if self.thins:
            kept = self.rows[thinned(self.steps, 2 * cursor.record_every, self.start_step)]
            self.rows[: len(kept)] = kept
            cursor.recorded, cursor.record_every = len(kept), 2 * cursor.record_every
        else:
            self.rows = np.concatenate([self.rows, np.empty_like(self.rows)])

    def count_rows(self, start: int, end: int, order: np.ndarray | None, first: int) -> None:
        if self.row_counts is not None:
            drawn = (
                np.arange(start, end) % self.cursor.rows
                if order is None
                else order[start - first : end - first]
            )
            np.add.at(self.row_counts, drawn, 1)

    def history(self, start: np.ndarray, steps_per_epoch: int) -> FlatHistory:
        """Return the history. Its last entry is the latest step, and NaN if not recorded."""
        cursor, steps = self.cursor, [np.array([self.start_step]), self.steps]
        entries = [self.first, self.rows[: cursor.recorded]]
        if cursor.step > self.start_step and cursor.step % cursor.record_every:
            steps.append(np.array([cursor.step]))
            entries.append(self.last if self.last_step == cursor.step else self.last * np.nan)
        step, log = np.concatenate(steps), np.concatenate(entries)
        theta, gradient = self.graph.in_order(log[:, 3 : 3 + self.size]), log[:, 3 + self.size :]
        theta[0], log[0, 2] = start, 0
        return FlatHistory(
            step,
            step / steps_per_epoch,
            log[:, 0].copy(),
            np.sqrt(log[:, 1]),
            np.sqrt(log[:, 2]),
            theta,
            self.graph.in_order(gradient) if gradient.size else None,
            None if self.row_counts is None else self.row_counts.copy(),
        )
