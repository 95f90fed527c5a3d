"""How many threads may work at once, and an ordered map over them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, Token
from operator import length_hint
lazy from concurrent.futures import ThreadPoolExecutor

from downslope.data.messages import require_whole_number

# Set by callers that know the user's `threads` before a table is read.
reading_threads: ContextVar[int | None] = ContextVar("reading_threads", default=None)


def available_threads() -> int:
    """Return the cores that this process may use.

    joblib and Dask state a worker's share for OpenMP.
    """
    cores, share = os.process_cpu_count() or 1, os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(share))) if share.isdigit() else cores


def threads_for_reading() -> int:
    return reading_threads.get() or available_threads()


def checked_threads(threads: int | None) -> int | None:
    if threads is not None:
        require_whole_number("threads", threads, 1)
    return threads


def reading_with(threads: int | None) -> Token[int | None]:
    """Return a context manager that limits the threads which read files inside its block."""
    return reading_threads.set(checked_threads(threads))


def in_order[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Map on threads, with only a few results waiting at any time."""
    if threads == 1 or length_hint(items) == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)  # One for each call, so that a fork inherits none.
    try:
        yield from pool.map(function, items, buffersize=4 * threads)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C need not wait.
