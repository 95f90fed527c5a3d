"""Keeps the steps that a loop records, thinning them to a bounded number of bytes."""

from __future__ import annotations

import numpy as np

from downslope.graph.programs import Cursor
from downslope.methods.solution import Trail
from downslope.methods.step import StepGraph

_MOST_BYTES = 1 << 22
_MOST_ENTRIES = 1024  # More than a picture can show.
_MOST_BYTES_ON_REQUEST = 1 << 32


class Recorder:
    """Row i of `log` is step `first + i * cursor.record_every`."""

    def __init__(
        self, graph: StepGraph, cursor: Cursor, record: str | int | None, steps: int | None
    ) -> None:
        """`steps` is how many there will be, if that is known."""
        self.graph, self.cursor, self.start_step = graph, cursor, cursor.step
        self.thins = record is None
        self.size = graph.layout.size
        width = sum(node.size for node in graph.loop.records)
        room = min(max(_MOST_BYTES // (8 * width), 2), _MOST_ENTRIES)
        every = record if isinstance(record, int) else 1
        if self.thins and steps:
            every = 1 << ((steps - 1) // room).bit_length()
        elif steps and 8 * width * steps // every > _MOST_BYTES_ON_REQUEST:
            raise ValueError(
                f"Recording {steps // every:,} steps of {self.size:,} parameters would pass the "
                "limit of 4 GiB. Give record a larger number of steps to skip."
            )
        cursor.record_every = every
        self.log = np.empty((room, width))
        self.row_counts = np.zeros(cursor.rows, np.int64) if record == "all" else None

    @property
    def steps(self) -> np.ndarray:
        every = self.cursor.record_every
        return (self.start_step // every + 1 + np.arange(self.cursor.recorded)) * every

    @property
    def latest_loss(self) -> float:
        recent = self.log[max(self.cursor.recorded - 16, 0) : self.cursor.recorded, 0]
        return float(recent.mean()) if len(recent) else np.nan

    def make_room(self) -> None:
        cursor = self.cursor
        if cursor.recorded < len(self.log):
            return
        if self.thins:
            kept = self.log[self.steps % (2 * cursor.record_every) == 0]
            self.log[: len(kept)] = kept
            cursor.recorded, cursor.record_every = len(kept), 2 * cursor.record_every
        else:
            self.log = np.concatenate([self.log, np.empty_like(self.log)])

    def count_rows(self, start: int, end: int, order: np.ndarray | None, first: int) -> None:
        if self.row_counts is not None:
            drawn = (
                np.arange(start, end) % self.cursor.rows
                if order is None
                else order[start - first : end - first]
            )
            np.add.at(self.row_counts, drawn, 1)

    def trail(
        self, start: np.ndarray, opening: np.ndarray, last: np.ndarray, steps_per_epoch: int
    ) -> Trail:
        """`opening` and `last` are the records of the first and the latest step."""
        steps, log = self.steps, self.log[: self.cursor.recorded]
        if self.cursor.step > (steps[-1] if len(steps) else self.start_step):
            steps, log = np.append(steps, self.cursor.step), np.vstack([log, last])
        steps, log = np.append(self.start_step, steps), np.vstack([opening, log])
        theta, gradient = (
            self.graph.in_order(x) if x.size else None for x in np.split(log[:, 3:], [self.size], 1)
        )
        assert theta is not None
        theta[0], log[0, 2] = start, 0
        counts = None if self.row_counts is None else self.row_counts.copy()
        return Trail(
            steps,
            steps / steps_per_epoch,
            log[:, 0],
            *np.sqrt(log[:, 1:3].T),
            theta,
            gradient,
            counts,
        )
