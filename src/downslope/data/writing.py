"""Write a table to CSV or Parquet, a block of rows at a time."""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq
lazy from pyarrow import csv

from downslope.data.arrow import is_text, text_array, to_arrow
from downslope.data.atomic import replacing

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".json", ".xz", ".zip", ".feather", ".arrow")
# What a spreadsheet would run: text that opens with one of its signs, unless it is a number.
_FORMULA = r"^(\s*[-+=@＝＋－＠]|[\t\r\n])"
_NUMBER = r"^ *[-+]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)? *$"


def check_format(path: Path) -> None:
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise ValueError(f"Cannot write {suffix} files. Choose .csv, .tsv or .parquet.")


def write_columns(table: Mapping[str, np.ndarray], path: Path | None) -> None:
    """Write arrays of numbers as numbers, and any others as text."""
    columns = {
        name: to_arrow(column) if column.dtype.kind in "fiu" else text_array([*map(str, column)])
        for name, column in table.items()
    }
    write_table([columns], path)


def write_table(blocks: Iterable[dict[str, pa.Array]], path: Path | None) -> None:
    """Write in the format that the name ends in. With no path, print CSV."""
    suffixes = [suffix.lower() for suffix in (path.suffixes if path else ())] or [""]
    if path is not None:
        check_format(path)
    is_parquet = suffixes[-1] in (".parquet", ".pq")
    with ExitStack() as stack:
        file = sys.stdout.buffer if path is None else stack.enter_context(replacing(path))
        sink = stack.enter_context(pa.output_stream(_Lent(file), _COMPRESSIONS.get(suffixes[-1])))
        writer, schema = None, None
        for block in blocks:
            names, columns = list(block), [_plain(column) for column in block.values()]
            if not is_parquet:
                names, columns = _harmless_names(names), [_harmless(x) for x in columns]
            batch = pa.RecordBatch.from_arrays(columns, names)
            if writer is None:
                schema = batch.schema
                separator = "\t" if ".tsv" in suffixes[-2:] else ","
                writer = stack.enter_context(_writer(sink, schema, is_parquet, separator))
            writer.write_batch(batch if batch.schema == schema else batch.cast(schema))


class _Lent(io.RawIOBase):
    """A file that Arrow may write to and close, and that stays open for its owner."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, content: object) -> int:
        return self._file.write(content)


def _writer(sink: object, schema: pa.Schema, is_parquet: bool, separator: str) -> Any:
    if is_parquet:
        return pq.ParquetWriter(sink, schema)
    options = csv.WriteOptions(delimiter=separator, batch_size=1 << 14)
    return csv.CSVWriter(sink, schema, write_options=options)


def _plain(column: pa.Array) -> pa.Array:
    """Give text one type, however a block happens to hold it."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    is_words = is_text(column.type) or pa.types.is_null(column.type)
    return column.cast(pa.string()) if is_words else column


def _harmless(column: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        column = column.cast(pa.string())
    if not is_text(column.type):
        return column
    is_formula = pc.and_not(*(pc.match_substring_regex(column, x) for x in (_FORMULA, _NUMBER)))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _harmless_names(names: Sequence[str]) -> list[str]:
    return _harmless(text_array(names)).to_pylist()
