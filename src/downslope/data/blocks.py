"""What the readers of all file formats hand over: blocks of rows, as Arrow arrays."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from downslope.data.notation import Notation
from downslope.data.text import Role


@dataclass(frozen=True)
class Block:
    """Consecutive rows of some columns, and each row's number in its file."""

    columns: dict[str, pa.Array]
    lines: range | np.ndarray


class FileReader(Protocol):
    """One file's table. A column with no name has the name ""."""

    name: str
    names: list[str]
    notation: Notation
    header_place: str | None  # Where the names were found, if the format leaves that open.
    categorical: frozenset[str]  # The columns that the file declares to hold categories.
    notes: list[str]  # For the report: what was left out unasked.

    def blocks(self, roles: dict[str, Role]) -> Generator[Block]:
        """Read the columns in `roles`. Any block may give a column as text."""

    def locate(self, line: int) -> str:
        """Say where the user finds the row with this number."""
