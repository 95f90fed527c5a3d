"""Which files to read, and the options that settle what their content leaves open."""

import codecs
import os
from collections.abc import Mapping, Sequence
from functools import cached_property

from downslope.data import date_formats
from downslope.data.notation import Notation
lazy from downslope.data.sources import Source, find_sources

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


class Files:
    """Local files to be read as one table. A bare path does the same with the default options.

    Args:
        paths: Files or glob patterns; `"-"` is standard input. They may be delimited or aligned
            text (compressed too), Parquet files or workbooks.
        encoding: The encoding of text files.
        separator: The character between fields, or `"tab"`, or `"space"` for aligned columns.
        decimal: The decimal mark, `"."` or `","`. Stating it also allows grouped thousands.
        header: The line that holds the column names, counted from 1; or the names themselves,
            for files that have none.
        footer: The number of lines below the data, such as totals or notes, to leave out.
        sheet: A workbook's sheet, by name or counted from 1.
        date_format: A `strptime` format for dates that are unclear, such as 01/02/24; or a
            dictionary of such formats by column.

    Options that are left out are found from each file's first lines.
    """

    USUAL_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".parquet", ".xlsx", ".gz", ".bz2", ".zst")

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        encoding: str = "utf-8",
        separator: str | None = None,
        decimal: str | None = None,
        header: int | Sequence[str] | None = None,
        footer: int | None = None,
        sheet: str | int | None = None,
        date_format: str | Mapping[str, str] | None = None,
    ) -> None:
        if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise TypeError("Files takes one or more paths, as in Files('a.csv', 'b.csv').")
        if decimal not in (None, ".", ","):
            raise ValueError(f"The `decimal` option must be '.' or ',', not {decimal!r}.")
        if footer is not None and not (isinstance(footer, int) and footer >= 0):
            raise ValueError(f"The `footer` option must be a number of lines, not {footer!r}.")
        self.paths = tuple(os.fspath(path) for path in paths)
        self.encoding = _checked_encoding(encoding)
        self.separator = _checked_separator(separator)
        self.header = _checked_header(header)
        self.footer = footer
        self.sheet = sheet
        self.notation = _checked_notation(decimal, date_format)

    def __repr__(self) -> str:
        return f"Files({', '.join(map(repr, self.paths))})"

    @cached_property
    def sources(self) -> list[Source]:
        """The files that the paths name. They are kept, since a pipe can be read only once."""
        return find_sources(self.paths)


def _checked_notation(decimal: str | None, date_format: str | Mapping[str, str] | None) -> Notation:
    by_column = date_format if isinstance(date_format, Mapping) else {}
    general = None if isinstance(date_format, Mapping) else date_format
    for each in by_column.values() if general is None else [general]:
        if not date_formats.is_valid(each):
            raise ValueError(
                "The `date_format` option must be a format for Python's strptime, such as "
                f"'%d/%m/%Y', not {each!r}."
            )
    return Notation(
        decimal,
        grouped=decimal is not None,
        date_format=general,
        column_formats={str(name).casefold(): each for name, each in by_column.items()},
    )


def _checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(
            f"The `encoding` option names no known encoding: {encoding!r}. "
            "Common ones are utf-8, utf-16 and cp1252."
        ) from None
    return codecs.lookup(encoding).name


def _checked_separator(separator: str | None) -> str | None:
    if separator is None:
        return None
    separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise ValueError(
            f"The `separator` option must be one character, 'tab' or 'space', not {separator!r}."
        )
    return separator


def _checked_header(header: int | Sequence[str] | None) -> int | tuple[str, ...] | None:
    if header is None or (type(header) is int and header >= 1):
        return header
    if isinstance(header, list | tuple) and header and all(isinstance(n, str) for n in header):
        return tuple(header)
    raise ValueError(
        "The `header` option must be the line of the column names, counted from 1, or a list of "
        f"names for a file that has none; not {header!r}."
    )
