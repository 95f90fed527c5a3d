"""Read a Parquet file in batches."""

from collections.abc import Generator

import pyarrow as pa
import pyarrow.parquet as pq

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
        self._source = source
        with source.reading(), source.open_raw() as raw:
            self._stored_names = pq.ParquetFile(raw).schema_arrow.names
        # pandas stores an unnamed index under a name of its own making.
        self.names = [
            "" if name.startswith("__index_level_") else name.strip() for name in self._stored_names
        ]

    def locate(self, line: int) -> str:
        return f"row {line} of {self.name}"

    def blocks(self, roles: dict[str, Role]) -> Generator[Block]:
        stored = {name: self._stored_names[self.names.index(name)] for name in roles}
        first = 1
        with self._source.reading(), self._source.open_raw() as raw:
            # Without a buffer size, Arrow loads a whole row group however large it is.
            file = pq.ParquetFile(raw, buffer_size=1 << 18, pre_buffer=False)
            batch_size = max(_BATCH_CELLS // len(roles), 1024)
            keys, shares = list(stored.values()), threads_for_reading() >= pa.cpu_count()
            for batch in file.iter_batches(batch_size, columns=keys, use_threads=shares):
                columns = {name: batch.column(key) for name, key in stored.items()}
                yield Block(columns, range(first, first + len(batch)))
                first += len(batch)
