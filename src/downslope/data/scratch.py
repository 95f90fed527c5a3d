"""Arrays that move to disk when they are too large for memory.

Scratch files are unlinked from the start, so the system reclaims them however the process ends.
"""

import errno
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
lazy import resource
lazy import tempfile

import numpy as np
from numpy.typing import DTypeLike

FOLDER_VARIABLE = "DOWNSLOPE_SCRATCH"
MEMORY_LIMIT = 256 << 20
"""Bytes above which an array, or all the columns of one read, go to disk."""

_CHUNK_LENGTH = 1 << 18


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array: in memory if it is small, else mapped from a scratch file."""
    size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    if size <= MEMORY_LIMIT:
        return np.empty(shape, dtype)
    with _explained_failures(), _new_file() as file:
        _reserve(file, size)
        return np.memmap(file, dtype, "r+", shape=shape)


def chunks(length: int) -> Iterator[slice]:
    """Cover `length` entries with slices short enough for temporaries to stay small."""
    return (slice(start, start + _CHUNK_LENGTH) for start in range(0, length, _CHUNK_LENGTH))


class GrowingArray:
    """A one-dimensional array of unknown length, built by appending pieces.

    `shared_among` is the number of such arrays that grow together and split the memory limit.
    """

    def __init__(self, dtype: DTypeLike, shared_among: int = 1) -> None:
        self.dtype = np.dtype(dtype)
        self._shared_among = shared_among
        self._length = 0
        self._file: BinaryIO | None = None
        # Pages cost nothing until they are written, so taking the whole share avoids regrowth.
        self._memory = np.empty(MEMORY_LIMIT // shared_among // self.dtype.itemsize, dtype)

    def __len__(self) -> int:
        return self._length

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def append(self, piece: np.ndarray) -> None:
        """Add `piece`, converted to this array's type, at the end."""
        end = self._length + len(piece)
        if end <= len(self._memory):
            self._memory[self._length : end] = piece
        else:
            with _explained_failures():
                if self._file is None:
                    _allow_open_files(self._shared_among)
                    self._file = _new_file()
                    _write(self._file, self._memory[: self._length])
                    self._memory = np.empty(0, self.dtype)
                _write(self._file, np.ascontiguousarray(piece, self.dtype))
        self._length = end

    def finish(self) -> np.ndarray:
        """Return the whole array. Nothing may be appended afterwards."""
        if self._file is None:
            self._memory.resize(self._length, refcheck=False)
            return self._memory
        with _explained_failures(), self._file:
            return np.memmap(self._file, self.dtype, "r+", shape=self._length)


def _folder() -> str:
    return os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()


def _new_file() -> BinaryIO:
    return tempfile.TemporaryFile(buffering=0, prefix="downslope-", dir=_folder())


def _write(file: BinaryIO, array: np.ndarray) -> None:
    remaining = array.view(np.uint8).data
    while remaining:
        remaining = remaining[file.write(remaining) :]


def _reserve(file: BinaryIO, size: int) -> None:
    """Claim the disk space now: a mapped page that finds none later kills the process."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    zeros = np.zeros(_CHUNK_LENGTH, np.uint8)
    for part in chunks(size):
        _write(file, zeros[: size - part.start])


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files, since each column on disk holds one."""
    if os.name != "posix":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * count + 128
    if soft != resource.RLIM_INFINITY and soft < needed:
        allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"The data needs scratch space in {_folder()}, which failed: {error.strerror}. "
            f"Set the environment variable {FOLDER_VARIABLE} to a folder with enough room.",
        ) from None
