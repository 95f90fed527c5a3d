"""How numbers and dates are written in text, as far as can be told without parsing a column."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

# Patterns in this package are shared by Python's `re` and Arrow's RE2, and match whole cells.
MISSING_LABELS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"}
)
# These could be real labels (sodium, no treatment, negative), but never real numbers.
MISSING_NUMBERS = MISSING_LABELS | {"na", "Na", "NAN", "-nan", "None", "Null", "-", "--", ".", "?"}

_SIGN = "[-+−]?"
_EXPONENT = "([eE][-+−]?[0-9]+)?"
_COMMA_DECIMAL = re.compile(rf"{_SIGN}[0-9]*,[0-9]+{_EXPONENT}")
_POINT_DECIMAL = re.compile(rf"{_SIGN}[0-9]*\.[0-9]+{_EXPONENT}")
_MAYBE_THOUSANDS = re.compile(rf"{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")

# What a person would take for a quantity, even where we cannot read it: such text is no label.
QUANTITY = "|".join(
    [
        rf"[-+−(<>~]?[$€£¥]? ?{_SIGN}[.,]?[0-9０-９][0-9０-９.,:/' \xa0{chr(0x202F)}]*{_EXPONENT}"
        r"([-)%€$£]| ?°[CF]?| [^ 0-9][^ ]{0,5})?",
        r"[0-9]{1,4}[-/. ]([0-9]{1,2}|[A-Za-z]{3,9})[-/. ][0-9]{2,4}([ T][0-9].*)?",
        r"[A-Za-z]{3,9} [0-9]{1,2},? [0-9]{4}.*",
        r"#[A-Z/0]+[!?]",
    ]
)


@dataclass(frozen=True)
class Notation:
    """The conventions of one file. A `decimal` of None is still to be found from the cells."""

    decimal: str | None = None
    grouped: bool = False
    """Whether thousands may be grouped, which is safe only once the user has named the mark."""
    date_format: str | None = None
    """The format of any column whose cells fit it."""
    column_formats: Mapping[str, str] = field(default_factory=dict)
    """The formats of particular columns, by their names in folded case."""
    is_date_column: bool = False
    """Whether the column at hand must hold dates, even if they look like numbers."""
    day_first: bool | None = None
    """How the column at hand orders 01/02/2024, if that is known."""

    def of(self, column: str) -> Notation:
        """Return the conventions of one column."""
        own = self.column_formats.get(column.casefold())
        return self if own is None else replace(self, date_format=own, is_date_column=True)

    @property
    def group_marks(self) -> str:
        """A character class of the marks that may separate thousands."""
        return f"[{'.' if self.decimal == ',' else ','}' \xa0\u202f]"

    @property
    def number_pattern(self) -> str:
        """A pattern for the numbers that can be read."""
        mark = re.escape(self.decimal or ".")
        digits = "[0-9]+"
        if self.grouped:
            digits = f"([0-9]+|[1-9][0-9]{{0,2}}({self.group_marks}[0-9]{{3}})+)"
        return f"{_SIGN}(({digits}({mark}[0-9]*)?|{mark}[0-9]+){_EXPONENT}|(?i:inf|infinity))"


def find_decimal(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that the cells show, or None if they leave it open, as 1,234 does."""
    telling = [cell for cell in cells if not _MAYBE_THOUSANDS.fullmatch(cell)]
    commas = sum(bool(_COMMA_DECIMAL.fullmatch(cell)) for cell in telling)
    points = sum(bool(_POINT_DECIMAL.fullmatch(cell)) for cell in telling)
    if commas > points:
        return ","
    return "." if points else None
