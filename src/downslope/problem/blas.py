"""Keeps BLAS to one thread during a fit: its last bits depend on how many it has."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

lazy from threadpoolctl import LibController, ThreadpoolController


@cache
def _libraries(has_scipys: bool) -> list[LibController]:
    """Return the BLAS libraries that are loaded. SciPy brings one of its own."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _Limit:
    """The setting is the whole process's, so the last fit to end restores it."""

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.originals: list[tuple[LibController, int]] = []


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_limit, "lock", threading.Lock()))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with _limit.lock:
        if not _limit.users:
            libraries = _libraries("scipy.linalg" in sys.modules)
            _limit.originals = [(x, count) for x in libraries if (count := x.num_threads) != 1]
            for library, _ in _limit.originals:
                library.set_num_threads(1)
        _limit.users += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.users -= 1
            if not _limit.users:
                for library, count in _limit.originals:
                    library.set_num_threads(count)
