"""Keeps BLAS to one thread during a fit: its last bits depend on how many it has."""

import importlib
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
def one_blas_thread(with_scipy: bool = False) -> Iterator[None]:
    """`with_scipy` loads SciPy's BLAS first, for a block that would otherwise load it unlimited."""
    if with_scipy:
        importlib.import_module("scipy.linalg")
    with _limit.lock:
        for library in _libraries("scipy.linalg" in sys.modules):
            if (count := library.num_threads) != 1:
                _limit.originals.append((library, count))
                library.set_num_threads(1)
        _limit.users += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.users -= 1
            while _limit.originals and not _limit.users:
                library, count = _limit.originals.pop()
                library.set_num_threads(count)
