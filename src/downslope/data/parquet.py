"""Read a Parquet file in batches, with what pandas noted about the frame that it came from."""

import json
from collections.abc import Generator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from downslope.data.arrow import period_starts, to_arrow
from downslope.data.blocks import Block
from downslope.data.notation import Notation
from downslope.data.sources import Source
from downslope.data.text import Role
from downslope.data.threads import threads_for_reading

_BATCH_CELLS = 1 << 20


class ParquetReader:
    """A Parquet file. Its rows are numbered from 1."""

    def __init__(self, source: Source, notation: Notation) -> None:
        self.name = source.name
        self.notation = notation
        self.header_place: str | None = None
        self.notes: list[str] = []
        self._source = source
        with source.reading(), source.open_raw() as raw:
            file = _open(raw)
            schema, row_count = file.schema_arrow, file.metadata.num_rows
        frame = schema.pandas_metadata or {}
        self._ranges = _named_ranges(frame, schema.names, row_count)
        self._stored_names = [*schema.names, *self._ranges]
        # pandas stores an unnamed index under a name of its own making.
        self.names = [
            "" if name.startswith("__index_level_") else name.strip() for name in self._stored_names
        ]
        # Arrow restores only categories of text; pandas' notes also tell of those of numbers.
        categorical = [field.name for field in schema if pa.types.is_dictionary(field.type)] + [
            str(column.get("field_name"))
            for column in frame.get("columns", ())
            if column.get("pandas_type") == "categorical"
        ]
        self.categorical = frozenset(name.strip() for name in categorical)

    def locate(self, line: int) -> str:
        return f"row {line} of {self.name}"

    def blocks(self, roles: dict[str, Role]) -> Generator[Block]:
        stored = {name: self._stored_names[self.names.index(name)] for name in roles}
        keys = [key for key in stored.values() if key not in self._ranges]
        batch_size = max(_BATCH_CELLS // len(roles), 1024)
        use_threads = threads_for_reading() >= pa.cpu_count()
        start = 0
        with self._source.reading(), self._source.open_raw() as raw:
            for batch in _open(raw).iter_batches(batch_size, columns=keys, use_threads=use_threads):
                columns = {name: self._column(batch, key, start) for name, key in stored.items()}
                yield Block(columns, range(start + 1, start + 1 + len(batch)))
                start += len(batch)

    def _column(self, batch: pa.RecordBatch, key: str, start: int) -> pa.Array:
        if key in self._ranges:
            part = self._ranges[key][start : start + len(batch)]
            return to_arrow(np.arange(part.start, part.stop, part.step))
        # Arrow leaves an extension type in the metadata until its library has registered it.
        metadata = batch.field(key).metadata or {}
        if metadata.get(b"ARROW:extension:name") == b"pandas.period":
            frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
            return period_starts(batch.column(key), frequency, key)
        return batch.column(key)


def _open(raw: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(
        raw,
        buffer_size=1 << 18,  # Without one, Arrow loads a whole row group however large it is.
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # Nanoseconds overflow after the year 2262.
        page_checksum_verification=True,
    )


def _named_ranges(frame: dict, stored_names: list[str], row_count: int) -> dict[str, range]:
    """Return the frame's index if it is a named range, which pandas stores as three numbers."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in frame.get("index_columns", ())
        if isinstance(index, dict) and index.get("name") not in (None, *stored_names)
    }
    return {name: values for name, values in ranges.items() if len(values) == row_count}
