"""Large arrays live in files that leave no trace."""

import errno
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from downslope.data import scratch


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "MEMORY_LIMIT", 100)
    monkeypatch.setenv("DOWNSLOPE_SCRATCH", str(tmp_path))


def test_only_large_arrays_are_mapped(tmp_path):
    assert type(scratch.allocate(3, float)) is np.ndarray
    large = scratch.allocate((50, 2), np.int16)
    large[:] = 7
    assert isinstance(large, np.memmap)
    assert large.sum() == 700
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("length", [0, 5, 500])
def test_growing_array_keeps_its_pieces(length):
    array = scratch.GrowingArray(float)
    for piece in np.array_split(np.arange(length), 60):
        array.append(piece)
    assert_array_equal(array.finish(), np.arange(length))


def test_a_full_disk_is_explained(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match=r"No space left.*DOWNSLOPE_SCRATCH"):
        scratch.allocate(1000, float)


def test_a_missing_folder_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("DOWNSLOPE_SCRATCH", str(tmp_path / "absent"))
    with pytest.raises(OSError, match=r"absent.*DOWNSLOPE_SCRATCH"):
        scratch.GrowingArray(float).append(np.ones(1000))
