"""Timing, and the row of results that every benchmark yields."""

import gc
import importlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Timing:
    first: float  # Seconds, with any compiling.
    best: float  # Of the calls after the first; the first's, if that took long.
    result: Any


def timed(function: Callable[[], Any], seconds: float = 1.0) -> Timing:
    """Call once, then repeat for about `seconds`. A far longer call is not repeated."""
    gc.collect()
    times = []
    while not times or (sum(times[1:]) < seconds and times[0] < 5 * seconds):
        began = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - began)
    return Timing(times[0], min(times[1:] or times), result)


@dataclass
class Row:
    job: str
    ours: float  # Seconds.
    peer: str
    theirs: float
    as_good: bool  # Whether our answer was checked to be at least as good as the peer's.
    first: float | None = None  # Our first call.
    target: float | None = None  # The ratio that we aim for.

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        """As a line of a Markdown table. A ratio under its aim is in italics."""
        ratio = f"{float(f'{self.ratio:.2g}'):g}x"
        ratio = f"*{ratio}*" if self.ratio < (self.target or 0) else ratio
        first = _duration(self.first) if self.first else ""
        cells = [self.job + " (**worse answer**)" * (not self.as_good), _duration(self.ours), first]
        cells += [
            self.peer,
            _duration(self.theirs),
            ratio,
            f"{self.target}x" if self.target else "",
        ]
        return f"| {' | '.join(cells)} |"


def _duration(seconds: float) -> str:
    seconds = float(f"{seconds:.2g}")
    size, unit = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{seconds / size:g} {unit}"


def run_topic(topic: str) -> list[Row]:
    """Call it before NumPy loads, so that every library sees one core."""
    if topic != "scale":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = []
    for row in importlib.import_module(f"benchmarks.{topic}").rows():
        print(row, flush=True)
        rows.append(row)
    return rows


def race(
    job: str,
    ours: Callable[[], Any],
    peers: dict[str, Callable[[], Any]],
    loss: Callable[[Any], float],
    tolerance: float = 1e-6,
    target: float | None = None,
    seconds: float = 1.0,
) -> Row:
    """Against the fastest peer whose loss is within a relative `tolerance` of the best one.

    If no peer gets there, against the one that comes nearest.
    """
    mine = timed(ours, seconds)
    others = {name: timed(peer, seconds) for name, peer in peers.items()}
    my_loss, losses = loss(mine.result), {name: loss(x.result) for name, x in others.items()}
    best = min(my_loss, *losses.values())
    enough = best + tolerance * abs(best)
    name = min(others, key=lambda x: (max(losses[x], enough), others[x].best))
    label = name if losses[name] <= enough else f"{name} (worse answer)"
    return Row(job, mine.best, label, others[name].best, my_loss <= enough, mine.first, target)
