"""Find the local files that paths name, and open them whatever their compression."""

import errno
import glob
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa

from downslope.data.scratch import GrowingArray

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
    rb"\x04\x22\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "lz4"),
}
_ZIP = b"PK\x03\x04"
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_DAMAGE = (
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
    pa.ArrowException,
    OSError,
)


class Source:
    """One file, or the saved content of a pipe. Its first bytes tell its format, not its name."""

    def __init__(self, name: str, pipe: IO[bytes] | None = None) -> None:
        self.name = name
        self._content = None if pipe is None else _saved(pipe)
        with self.open_raw() as raw:
            self._signature = raw.read(8)

    @property
    def is_parquet(self) -> bool:
        return self._signature.startswith(b"PAR1")

    @property
    def is_workbook(self) -> bool:
        if not self._signature.startswith(_ZIP):
            return self._signature.startswith(_OLD_WORKBOOK)
        with self.reading(), self.open_raw() as raw, zipfile.ZipFile(raw) as archive:
            return not {"[Content_Types].xml", "content.xml"}.isdisjoint(archive.namelist())

    def open_raw(self) -> Any:
        """Open the bytes as they are stored."""
        if self._content is not None:
            return pa.BufferReader(self._content)
        return open(self.name, "rb")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes."""
        with self.reading(), ExitStack() as stack:
            stream = stack.enter_context(self.open_raw())
            if self._signature.startswith(_ZIP):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(self._only_member(archive)))
            for signature, decompress in _DECOMPRESSORS.items():
                if re.match(signature, self._signature):
                    stream = stack.enter_context(decompress(stream))
            yield stream

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a library's failure to make sense of the bytes in terms of this file."""
        try:
            yield
        except _DAMAGE as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise ValueError(f"{self.name} is damaged or cut short: {error}") from None

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        members = [name for name in archive.namelist() if not re.search("^__MACOSX|/$", name)]
        if len(members) != 1:
            raise ValueError(f"{self.name} holds {len(members)} files. Unpack it and name those.")
        return members[0]


def find_sources(paths: Sequence[str]) -> list[Source]:
    """Expand the patterns in order. A file that several of them name is read once."""
    names: dict[str, str] = {}
    for path in paths:
        for name in _expand(path):
            names.setdefault(os.path.realpath(name), name)
    return [_source(name) for name in names.values()]


def _expand(path: str) -> list[str]:
    if re.match(r"[A-Za-z][\w+.-]+://", path):
        raise ValueError(f"{path} is a URL. Only local files are read: download it first.")
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        example = os.path.join(path, "*.csv")
        raise ValueError(f"{path} is a folder. Name the files in it, as in '{example}'.")
    if path == "-" or os.path.exists(path):
        return [path]
    names = [name for name in glob.glob(path, recursive=True) if os.path.isfile(name)]
    if not names:
        reason = "No file matches" if glob.escape(path) != path else "No such file"
        raise FileNotFoundError(errno.ENOENT, reason, path)
    return sorted(names, key=_natural_order)


def _natural_order(name: str) -> tuple[list[str], str]:
    """Put run2 before run10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name


def _source(name: str) -> Source:
    if name == "-":
        return Source("standard input", sys.stdin.buffer)
    if os.path.isfile(name):
        return Source(name)
    with open(name, "rb") as pipe:
        return Source(name, pipe)


def _saved(pipe: IO[bytes]) -> pa.Buffer:
    content = GrowingArray(np.uint8, shared_among=4)
    while piece := pipe.read(1 << 20):
        content.append(np.frombuffer(piece, np.uint8))
    return pa.py_buffer(content.finish())
