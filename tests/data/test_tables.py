"""Tables in memory."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from downslope.data.inputs import as_table

COLUMNS = {"x": [1.5, 2.5], "g": ["b", "a"]}


def structured(columns):
    return pd.DataFrame(columns).to_records(index=False)


@pytest.mark.parametrize(
    "make", [dict, structured, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch]
)
def test_every_kind_of_table_reads_alike(make):
    table = as_table(make(COLUMNS))
    assert table.names == ("x", "g")
    columns = table.read(["g", "x"])
    assert_array_equal(columns["x"], [1.5, 2.5])
    assert columns["g"].levels == ("a", "b")
    assert as_table(table) is table


@pytest.mark.parametrize(
    "data",
    [np.ones(2), [1, 2], ["a", "b"], [], pd.Series([1]), pl.Series([1]), sparse.eye(2), None],
)
def test_arrays_are_not_tables(data):
    assert as_table(data) is None


def test_unused_columns_do_not_count():
    assert list(as_table({"x": [1], "z": [1j, 2j]}).read(["x"])) == ["x"]
    assert list(as_table(pd.DataFrame([[1, 2, 3]], columns=[0, "z", "z"])).read(["0"])) == ["0"]


def test_sparse_values_pass_through():
    matrix = sparse.eye(2, format="csr")
    assert as_table({"X": matrix, "y": [1, 2]}).read(["X", "y"])["X"] is matrix


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1, 2], "y": [1]}, "'y' has 1 rows, but column 'x' has 2"),
        ({"x": [1], "y": 2.0}, "'y' is a single value"),
        ({"x": [1]}, "no column 'y'. The columns are 'x'"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "y", "y"]), "Several columns are named 'y'"),
        ({"x": [1, 2, 3], "y": [1.5, "#DIV/0!", 2]}, "'#DIV/0!' at row 1"),
        ({"x": [1, 2], "y": ["$4", "$5"]}, r"'\$4' at row 0"),
        ({"x": [1, 2], "y": ["01/02/2024", "02/02/2024"]}, "Write valid dates as"),
    ],
)
def test_bad_tables(data, message):
    with pytest.raises(ValueError, match=message):
        as_table(data).read(["x", "y"])


def test_the_role_decides_what_text_means():
    table = as_table(
        {"x": ["1", "NA", "2.5"], "g": ["1", "2", "3+"], "c": pd.Categorical([*"121"])}
    )
    assert_array_equal(table.read(["x"])["x"], [1, np.nan, 2.5])
    assert table.read(["g"], labels=["g"])["g"].levels == ("1", "2", "3+")
    assert table.read(["c"])["c"].levels == ("1", "2")
    assert_array_equal(table.read(["c"], numbers=["c"])["c"], [1, 2, 1])
    with pytest.raises(ValueError, match="'b' at row 0"):
        as_table(COLUMNS).read(["g"], numbers=["g"])


def test_match_allows_another_case_only_when_it_is_clear():
    table = as_table(dict.fromkeys(["t", "T", "Signal", "ab", "AB"], ()))
    assert [table.match(name) for name in ("T", "signal", "Ab", "z")] == ["T", "Signal", None, None]
