"""Helpers that make files in memory and read them back as lists."""

import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from downslope.data.categories import Categories
from downslope.data.files import Files
from downslope.data.inputs import as_table


def plain(column):
    if isinstance(column, Categories):
        return [column.levels[code] if code >= 0 else None for code in column.codes]
    return [None if value != value else value for value in column.tolist()]


def read(*paths, names="xy", labels=(), numbers=(), **options):
    table = as_table(Files(*paths, **options), wanted=[*names, "a", "b"])
    columns = table.read([table.match(n) or n for n in names], labels=labels, numbers=numbers)
    return {name: plain(column) for name, column in zip(names, columns.values(), strict=True)}


def parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()
