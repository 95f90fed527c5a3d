"""The container of a saved fit: an uncompressed zip of one JSON document and NumPy arrays.

Reading follows the type hints in `schema`, so a file can never choose what is built.
"""

import dataclasses
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

import numpy as np

from downslope.data.atomic import replacing
from downslope.results.schema import VERSION, Label, SavedFit, SavedFits, migrate

FORMAT = "downslope fit"
_DOCUMENT = "fit.json"
_INLINED_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}


class ArchiveError(ValueError):
    """A fault that is explained in full, in a file that may well be whole."""


def _fields_of(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}


def write_archive(
    path: str | os.PathLike[str], saved: SavedFit | SavedFits, inlined: int = -1
) -> None:
    """Write a file. Arrays of at most `inlined` values go into the document itself."""
    arrays: dict[str, np.ndarray] = {}

    def plain(value: object) -> Any:
        if isinstance(value, np.ndarray) and value.size <= inlined:
            return {
                "type": value.dtype.name,
                "shape": value.shape,
                "values": value.ravel().tolist(),
            }
        if isinstance(value, np.ndarray):
            name = f"{len(arrays)}.npy"
            arrays[name] = value
            return name
        if isinstance(value, np.generic):
            return value.item()
        return _fields_of(value)

    document = {"format": FORMAT, "version": VERSION} | _fields_of(saved)
    document = json.loads(json.dumps(document, default=plain))
    document["seal"] = _seal(document, arrays)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_DOCUMENT, json.dumps(document))
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)


def _seal(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    """Return a checksum over all the parts. An editor would renew the zip's own."""
    seal = zlib.crc32(json.dumps(document).encode())
    for _, array in sorted(arrays.items()):
        seal = zlib.crc32(f"{array.shape}{array.dtype.kind}".encode(), seal)
        seal = zlib.crc32(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data, seal)
    return seal


@contextmanager
def read_archive(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """Open a saved fit, and report any error inside the block as damage to the file."""
    path = os.path.expanduser(path)
    with open(path, "rb") as file:
        opening = file.read(30 + len(_DOCUMENT))  # A zip's first member is named at byte 30.
        if not opening.startswith(b"PK") or not opening.endswith(_DOCUMENT.encode()):
            raise ValueError(f"{path} is not a fit saved by downslope, or is damaged.")
        try:
            with zipfile.ZipFile(file) as members:
                yield Archive(members, os.fstat(file.fileno()).st_size)
        except ArchiveError as error:
            raise ValueError(f"{path} {error}") from None
        except Exception as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error


class Archive:
    def __init__(self, members: zipfile.ZipFile, size: int) -> None:
        self._members, self._bytes_left = members, size
        self._document = json.loads(self._read(_DOCUMENT))
        if self._document.get("format") != FORMAT:
            raise ArchiveError("is not a fit saved by downslope.")
        version = self._typed(int, self._document["version"])
        if version > VERSION:
            raise ArchiveError(
                f"has format version {version}, which is newer than the version {VERSION} that "
                "this downslope reads. Upgrade downslope."
            )
        require(version >= 1, "its version")
        names = set(members.namelist()) - {_DOCUMENT}
        self._arrays = {name: self._array(name) for name in names}
        if "seal" in self._document:
            seal = self._document.pop("seal")
            require(seal == _seal(self._document, self._arrays), "its checksum")
        del self._document["format"], self._document["version"]
        migrate(self._document, version)

    def _read(self, name: str) -> bytes:
        member = self._members.getinfo(name)
        self._bytes_left -= member.file_size  # So a small file cannot ask for much memory.
        require(member.compress_type == zipfile.ZIP_STORED and self._bytes_left >= 0, name)
        return self._members.read(member)

    def _array(self, name: str) -> np.ndarray:
        content = self._read(name)
        stream = io.BytesIO(content)
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        require(dtype.kind in "fiub" and math.prod(shape) <= len(content), name)
        stream.seek(0)
        array = np.lib.format.read_array(stream, allow_pickle=False)
        return array.astype(dtype.newbyteorder("="), copy=False)

    def content(self) -> SavedFit | SavedFits:
        return self._typed(SavedFits if "keys" in self._document else SavedFit, self._document)

    def _typed(self, hint: Any, value: Any) -> Any:
        """Return `value` as the type that `hint` describes."""
        if hint is Label:
            require(isinstance(value, str | int | float), "a label")
            return value
        if isinstance(hint, TypeAliasType):
            return self._typed(hint.__value__, value)
        kind, parts = get_origin(hint) or hint, get_args(hint)
        if kind in (Union, UnionType):
            return None if value is None and type(None) in parts else self._typed(parts[0], value)
        if kind is np.ndarray and isinstance(value, dict):
            require(value["type"] in _INLINED_TYPES, "the type of an array")
            return np.fromiter(value["values"], value["type"]).reshape(value["shape"])
        if kind is np.ndarray:
            return self._arrays.pop(value)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            hints = get_type_hints(kind)
            return kind(**{name: self._typed(hints[name], x) for name, x in value.items()})
        if kind is dict:
            return {name: self._typed(parts[1], entry) for name, entry in value.items()}
        if kind in (list, tuple):
            require(isinstance(value, list), "a list")
            return kind(self._typed(parts[0], entry) for entry in value)
        if kind is Literal:
            require(value in parts, "a choice")
        elif kind is float and isinstance(value, int):
            return float(value)
        elif kind is not Any:
            require(type(value) is kind, f"a {kind.__name__}")
        return value


def require(is_right: object, what: str) -> None:
    if not is_right:
        raise ValueError(f"{what} is not as it should be.")


def copied[T](source: object, kind: type[T], **given: object) -> T:
    """Convert between a record of the schema and the dataclass that it describes.

    Each field that is not `given` is copied from the attribute of the same name.
    """
    names = (each.name for each in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(source, name) for name in names if name not in given}, **given)
