"""Tables: named columns that are converted only when a model asks for them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from downslope.data.categories import Categories, values_or_codes
from downslope.data.columns import Column, as_exact_column, is_categorical
from downslope.data.messages import listing
from downslope.data.rows import is_sparse
from downslope.data.units import Unit, unit_of
lazy from downslope.data.dates_as_labels import holds_dates
lazy from downslope.data.text import Role, settle


class Table(ABC):
    """Named columns of equal length."""

    names: tuple[str, ...]
    notes: Sequence[str] = ()  # What the report should say about how it was read.
    hint: str = ""  # Ends the message about a column that was not found.

    def read(
        self,
        names: Sequence[str],
        *,
        labels: Collection[str] = (),
        numbers: Collection[str] = (),
        text: Collection[str] = (),
    ) -> dict[str, Column]:
        """Read the columns `names`, and no others.

        Those in `numbers` must be numeric. Those in `labels` may hold any text, and those in `text`
        stay text even if they look like numbers. The rest are decided by their content: mostly text
        is categories, and text among numbers is an error.
        """
        roles = {}
        for name in names:
            if name not in self.names:
                raise ValueError(
                    f"There is no column {name!r}. The columns are {listing(self.names)}."
                    + self.hint
                )
            if self.names.count(name) > 1:
                raise ValueError(f"Several columns are named {name!r}. Rename all but one.")
            stated = {Role.NUMBERS: numbers, Role.TEXT: text, Role.LABELS: labels}
            roles[name] = next((role for role in stated if name in stated[role]), Role.EITHER)
        return self._read(roles) if roles else {}

    def locate(self, row: int) -> str:
        """Say where the user finds the row that `read` put at position `row`."""
        return f"row {row}"

    def unit(self, name: str) -> Unit | None:
        """Return the unit of the numbers that `read` gives for a column, if it has one."""
        return None

    def holds_dates(self, name: str) -> bool:
        """Return whether the numbers that `read` gives for a column of labels stand for dates."""
        return False

    def match(self, name: str) -> str | None:
        """Return the column `name`, or else the only one that differs from it by letter case."""
        return match_name(name, self.names)

    @abstractmethod
    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        """Read columns that are known to exist."""


class MemoryTable(Table):
    """A table whose columns are `source[key]`. Keys that are not text are named by `str`."""

    def __init__(self, source: Any, keys: Sequence) -> None:
        self.names = tuple(map(str, keys))
        self._source = source
        self._keys = dict(zip(self.names, keys, strict=True))

    def _read(self, roles: dict[str, Role]) -> dict[str, Column]:
        source = self._select([self._keys[name] for name in roles])
        columns = {
            name: self._convert(source[self._keys[name]], name, role)
            for name, role in roles.items()
        }
        _check_lengths(columns)
        return columns

    def unit(self, name: str) -> Unit | None:
        return unit_of(self._source[self._keys[name]])

    def holds_dates(self, name: str) -> bool:
        return holds_dates(self._select([self._keys[name]])[self._keys[name]])

    def _select(self, keys: list) -> Any:
        return self._source

    def _convert(self, values: Any, name: str, role: Role) -> Column:
        if is_sparse(values):
            return values
        column = None if isinstance(values, str) else as_exact_column(values, name)
        if column is None or not values_or_codes(column).shape:
            raise ValueError(f"Column {name!r} is a single value; it needs one for each row.")
        if isinstance(column, Categories) and (role is Role.NUMBERS or not is_categorical(values)):
            return settle(column, name, role, self.locate)
        return column


def match_name(name: str, names: Sequence[str]) -> str | None:
    """Find `name` among `names`: exactly, or else as the only one in another letter case."""
    if name in names:
        return name
    similar = [other for other in names if other.casefold() == name.casefold()]
    return similar[0] if len(similar) == 1 else None


def _check_lengths(columns: dict[str, Column]) -> None:
    lengths = {name: values_or_codes(column).shape[0] for name, column in columns.items()}
    (first, expected), *others = lengths.items()
    for name, length in others:
        if length != expected:
            raise ValueError(
                f"Column {name!r} has {length:,} rows, but column {first!r} has {expected:,}."
            )
