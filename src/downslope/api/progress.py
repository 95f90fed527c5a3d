"""What a running fit shows: a bar once it has lasted a second, or a table of steps."""

import copy
import math
import sys
import time
from typing import Any

import numpy as np
lazy from rich import progress as rich_progress
lazy from rich.console import Console

from downslope.methods.solution import FlatHistory, Method, Progress
from downslope.problem.model import Model
lazy from downslope.results.text_tables import aligned

PATIENCE = 1.0  # Seconds before the bar appears.
_REFRESH = 0.1  # Seconds between drawings.
_COLUMN_WIDTH = 12  # Six digits with a sign and an exponent.
_FEW_PARAMETERS = 4  # With their gradients, more would not fit on a line.


def display_for(progress: bool | int | None, model: Model) -> Bar | StepTable | None:
    if progress is None:
        progress = _in_notebook() or bool(getattr(sys.stderr, "isatty", bool)())
    if isinstance(progress, (bool, np.bool_)):
        return Bar() if progress else None
    if not isinstance(progress, int | np.integer) or progress < 1:
        raise ValueError(
            f"progress must be True, False, or a number of steps from 1 up, not {progress!r}."
        )
    return StepTable(int(progress), model)


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


class Bar:
    def __init__(self) -> None:
        self._due = time.perf_counter() + PATIENCE
        self._bar: rich_progress.Progress | None = None

    def show(self, progress: Progress) -> None:
        self._draw(progress.done, f"loss {progress.loss:<11.6g}")

    def show_count(self, done: int, total: int) -> None:
        """Show how many of a number of fits are finished."""
        self._draw(done / total, f"{done:,} of {total:,} fits")

    def _draw(self, done: float | None, state: str) -> None:
        now = time.perf_counter()
        if now < self._due:
            return
        self._due = now + _REFRESH
        if self._bar is None:
            self._bar = _new_bar(has_end=done is not None)
        (task,) = self._bar.task_ids
        self._bar.update(task, completed=done, state=state)
        self._bar.start()
        self._bar.refresh()

    def close(self, history: FlatHistory | None) -> None:
        if self._bar is not None:
            self._bar.stop()


def _new_bar(has_end: bool) -> rich_progress.Progress:
    # A notebook paints standard error red, and needs no widget to redraw one line.
    stream = sys.stdout if _in_notebook() else sys.stderr
    console = Console(file=stream, force_terminal=True, force_jupyter=False)
    left = (rich_progress.TaskProgressColumn(), rich_progress.TimeRemainingColumn(), "left")
    bar = rich_progress.Progress(
        "Fitting",
        rich_progress.BarColumn(30),
        "{task.fields[state]}",
        *(left if has_end else [rich_progress.TimeElapsedColumn()]),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),  # Else what a callback prints would leave its pipe.
    )
    bar.add_task("", total=1 if has_end else None)
    return bar


class StepTable:
    """The start, every nth step and the last, on standard error."""

    def __init__(self, every: int, model: Model) -> None:
        self._every, self._model = every, model
        self._shown_step, self._due = -1, 0.0

    def recording(self, method: Any) -> Method:
        """Return the method, made to record the steps that the table needs."""
        if getattr(method, "record", "all") == "all":
            return method
        method = copy.copy(method)
        method.record = math.gcd(self._every, method.record or 0)
        return method

    def show(self, progress: Progress) -> None:
        if time.perf_counter() >= self._due:
            self._print(progress.history(), is_final=False)
            self._due = time.perf_counter() + _REFRESH

    def close(self, history: FlatHistory | None) -> None:
        if history is not None:
            self._print(history, is_final=True)

    def _print(self, history: FlatHistory, is_final: bool) -> None:
        columns = [
            ("epoch", history.epoch),
            ("step", history.step),
            ("loss", history.loss),
            ("gradient norm", history.gradient_norm),
            ("step length", history.step_norm),
        ]
        if self._model.parameters.size <= _FEW_PARAMETERS:
            names = self._model.entry_names()
            columns += zip(names, history.theta.T, strict=True)
            if history.gradient is not None:
                columns += zip([f"d/d {name}" for name in names], history.gradient.T, strict=True)
        wanted = history.step % self._every == 0
        wanted[0], wanted[-1] = True, wanted[-1] | is_final
        lines = [[title for title, _ in columns]] if self._shown_step < 0 else []
        for entry in np.flatnonzero(wanted & (history.step > self._shown_step)):
            lines.append([f"{x[entry]:{'d' if x is history.step else '.6g'}}" for _, x in columns])
            self._shown_step = history.step[entry]
        widths = [max(len(title), _COLUMN_WIDTH) for title, _ in columns]
        for line in aligned(lines, ">  " * len(columns), widths):
            print(line, file=sys.stderr, flush=True)
