"""Array-likes of every make become numbers or categories."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from downslope.data.categories import Categories, as_categories, recode
from downslope.data.columns import as_column

NAN = np.nan
NOON = dt.datetime(1970, 1, 2, 12)
PLUS_SIX = dt.timezone(dt.timedelta(hours=6))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f4", "f8"])
def test_usable_arrays_are_not_copied(dtype):
    array = np.ones((6, 4), dtype, order="F")[::-2, 1:]
    assert as_column(array, "x") is array


@pytest.mark.parametrize("series", [pd.Series, pl.Series, pa.array])
def test_series_are_not_copied(series):
    array = np.arange(4, dtype=np.float32)
    values = series(array)
    column = as_column(values, "x")
    assert column.dtype == np.float32
    assert np.shares_memory(column, np.asarray(values))


@pytest.mark.parametrize(
    "values",
    [
        np.array([1, 2], np.float16),
        np.array([1, 2], np.longdouble),
        np.array([1, 2], np.dtype(int).newbyteorder()),
        np.frombuffer(b"\0" + np.array([1.0, 2.0]).tobytes(), offset=1),
    ],
)
def test_awkward_types_become_float64(values):
    column = as_column(values, "x")
    assert column.dtype == np.float64
    assert column.flags.aligned
    assert_array_equal(column, [1, 2])


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 0],
        [Decimal(1), Decimal("NaN"), 0.0],
        np.array([True, pd.NA, False], object),
        np.ma.array([1, 5, 0], mask=[0, 1, 0]),
        pd.Series([1, None, 0], dtype="Int32"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([1, None, 0], dtype="float32[pyarrow]"),
        pd.Series([1, NAN, 0], dtype="Sparse[float]"),
        pl.Series([1, None, 0], dtype=pl.UInt8),
        pl.Series([Decimal(1), None, Decimal(0)]),
        pa.array([False] * 9 + [True, None, False])[9:],
        pa.chunked_array([[1], [None, 0]]),
        pa.array([7, 1, None, 0], pa.float16())[1:],
    ],
)
def test_nulls_become_nan(values):
    assert_array_equal(as_column(values, "x"), [1, NAN, 0])


@pytest.mark.parametrize(
    "values",
    [
        [NOON, None],
        [NOON.replace(hour=18, tzinfo=PLUS_SIX), None],
        [dt.timedelta(hours=36), None],
        np.array([NOON, "NaT"], "M8[ns]"),
        np.array([36, "NaT"], "m8[h]"),
        pd.Series([NOON, None]),
        pd.Series([NOON, None]).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        pd.Series([NOON, None]).dt.to_period("h"),
        pl.Series([NOON, None]),
        pa.array([dt.timedelta(hours=36), None]),
    ],
)
def test_times_are_days(values):
    assert_array_equal(as_column(values, "t"), [1.5, NAN])


@pytest.mark.parametrize("make", [list, pa.array, pl.Series])
def test_dates_and_times_of_day(make):
    assert_array_equal(as_column(make([dt.date(1969, 12, 30)]), "t"), [-2])
    assert_array_equal(as_column(make([dt.time(6)]), "t"), [0.25])


@pytest.mark.parametrize(
    "values",
    [
        ["b", NAN, "a"],
        np.array([b"b", None, b"a"], object),
        np.ma.array(["b", "z", "a"], mask=[0, 1, 0]),
        pd.Series(["b", None, "a"]),
        pd.Series(pd.Categorical(["b", None, "a"], ["z", "b", "a"])),
        pl.Series(["b", None, "a"]),
        pl.Series(["b", None, "a"], dtype=pl.Enum(["z", "b", "a"])),
        pa.chunked_array(
            [pa.array(["b"]).dictionary_encode(), pa.array([None, "a"]).dictionary_encode()]
        ),
    ],
)
def test_text_becomes_sorted_categories(values):
    column = as_column(values, "g")
    assert column.levels == ("a", "b")
    assert_array_equal(column.codes, [1, -1, 0])


def test_a_categorical_of_numbers_stays_categories():
    assert as_column(pd.Categorical([10.0, 2.0, None]), "g").levels == (2, 10)


@pytest.mark.parametrize(
    "values",
    [pd.Series([np.ones(2)] * 3), pl.Series(np.ones((3, 2))), pd.DataFrame(np.ones((3, 2)))],
)
def test_rows_may_be_vectors(values):
    assert_array_equal(as_column(values, "X"), np.ones((3, 2)))


@pytest.mark.parametrize("values", [np.array([1j]), [1j, None], [{}, {}]])
def test_unusable_types_name_the_column(values):
    with pytest.raises(TypeError, match="'z'"):
        as_column(values, "z")


def test_ragged_rows_name_the_column():
    with pytest.raises(ValueError, match="'z' have different lengths"):
        as_column([[1], [1, 2]], "z")


@pytest.mark.parametrize("scale", [1, 0.5, 1e9])
def test_as_categories_agrees_with_unique(scale):
    values = np.random.default_rng(0).integers(-200, 200, 300_000) * scale
    levels, codes = np.unique(values, return_inverse=True)
    column = as_categories(np.append(values, NAN))
    assert column.levels == tuple(levels)
    assert type(column.levels[0]) is (float if scale == 0.5 else int)
    assert_array_equal(column.codes, [*codes, -1])


def test_booleans_stay_booleans():
    assert repr(as_categories(np.array([True, False])).levels) == "(False, True)"


def test_recode_uses_the_remembered_levels():
    column = Categories(np.array([1, -1, 0]), ("a", "c"))
    assert_array_equal(recode(column, ("a", "b", "c"), "g"), [2, -1, 0])
    with pytest.raises(ValueError, match="'g' holds 'c'"):
        recode(column, ("a", "b"), "g")


def test_recode_knows_a_number_that_was_text():
    assert_array_equal(recode(as_categories(np.array([7])), ("1b", "7"), "g"), [1])
    with pytest.raises(ValueError, match=r"'1\.10'"):
        recode(as_column(["1.10"], "g"), ("1.1", "x"), "g")
