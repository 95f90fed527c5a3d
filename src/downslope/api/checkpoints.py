"""Saves a running fit as often as that costs it little."""

import os
import time
from collections.abc import Callable

from downslope.results.result import Fitted
lazy from downslope.results.saving import save

# Saving may take this long in all, and then this share of the run.
_FREE_SECONDS, _SHARE = 0.25, 0.02
_LONGEST_GAP = 60.0  # Seconds, after which it does not wait for the end of an epoch.


class Checkpoints:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
        if not os.path.isdir(folder):
            raise ValueError(f"Cannot write the checkpoint {path}: there is no folder {folder}.")
        self.path, self._spent = path, 0.0
        self._began = self._latest = time.perf_counter()

    def save(self, fitted: Fitted) -> None:
        save(self.path, fitted)

    def offer(self, snapshot: Callable[[], Fitted], ends_epoch: bool) -> None:
        now = time.perf_counter()
        is_affordable = self._spent < _FREE_SECONDS + _SHARE * (now - self._began)
        if is_affordable and (ends_epoch or now - self._latest > _LONGEST_GAP):
            self.save(snapshot())
            self._latest = time.perf_counter()
            self._spent += self._latest - now
