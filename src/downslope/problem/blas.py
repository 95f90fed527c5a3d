"""Keeps BLAS to one thread during a fit: its last bits depend on how many it has."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController


@cache
def _controller() -> Any:
    return ThreadpoolController()


class _Limit:
    """The setting is the whole process's, so the last fit to end restores it."""

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.original: Any = None


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_limit, "lock", threading.Lock()))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with _limit.lock:
        if not _limit.users:
            _limit.original = _controller().limit(limits=1, user_api="blas")
        _limit.users += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.users -= 1
            if not _limit.users:
                _limit.original.restore_original_limits()
