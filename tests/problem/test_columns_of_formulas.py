"""Which of a model's names are columns."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import downslope as ds

T = np.linspace(0, 4, 30)
SERIES = pd.Series(3 * np.exp(-0.7 * T), pd.Index(T, name="t"), name="v")
FRAME = SERIES.to_frame()
DECAY = "v ~ a*exp(-k*t)"


@pytest.mark.parametrize(
    "data",
    [
        FRAME,
        SERIES,
        FRAME.assign(run=1).set_index("run", append=True),
        dd.from_pandas(FRAME, 3),
        FRAME.to_xarray(),
        SERIES.to_xarray(),
    ],
    ids=["frame", "series", "two levels", "dask", "dataset", "array"],
)
def test_an_index_or_a_coordinate_is_a_column(data):
    fit = ds.fit(DECAY, data)
    assert fit.params == pytest.approx({"a": 3, "k": 0.7})
    assert_allclose(np.asarray(fit.predict(data)), SERIES)


def test_a_function_finds_the_index_too():
    fit = ds.fit(lambda t, a, k: a * np.exp(-k * t), FRAME, "v")
    assert fit.params == pytest.approx({"a": 3, "k": 0.7})


def test_coordinates_span_a_grid():
    depth = np.linspace(1, 2, 30)
    values = np.exp(-0.7 * T) + 2 * depth[:, None]
    grid = xr.Dataset({"v": (("depth", "t"), values)}, {"t": T, "depth": depth})
    assert ds.fit("v ~ exp(-k*t) + b*depth", grid).params == pytest.approx({"k": 0.7, "b": 2})


def test_an_index_is_not_among_the_other_columns():
    assert list(ds.fit("v ~ linear(...)", FRAME.assign(x=T**2)).params) == ["intercept", "x"]


WAGES = {"wage": 2 * T + 1, "education": T, "experience": T**2, "topic": T, "DOSE": T}


@pytest.mark.parametrize(
    ("formula", "data", "message"),
    [
        (DECAY, FRAME.reset_index(drop=True), "None of 'a', 'k', 't' in the formula is a column"),
        ('wage ~ a*education + h*(site == "summit")', WAGES, "'site', which is not a column"),
        ("wage ~ a*education + h[site]", WAGES, "'site', which is not a column"),
        ("wage ~ educ + experience", WAGES, "'educ' is not a column.*'education'"),
        ("wage ~ a + b*educ + c*experience", WAGES, "'educ' is not a column.*'education'"),
        ("wage ~ a*exp(b*exper) + c*education", WAGES, "'exper' is not a column.*'experience'"),
        ("v ~ a*t + b*x", {"v": T, "T": T, "x": T}, "'t' is not a column.*'T'"),
    ],
)
def test_a_missing_column_is_no_parameter(formula, data, message):
    with pytest.raises(ValueError, match=message):
        ds.fit(formula, data)


def test_a_parameter_may_begin_like_a_column():
    assert ds.fit("wage ~ top*education + c", WAGES).params == pytest.approx({"top": 2, "c": 1})


def test_another_letter_case_will_do(tmp_path):
    fit = ds.fit("WAGE ~ a*dose + b", WAGES)
    assert fit.params == pytest.approx({"a": 2, "b": 1})
    fit.save(tmp_path / "wage.fit")
    assert_allclose(ds.load(tmp_path / "wage.fit").predict({"Dose": [3]}), 7)


def test_a_name_stays_a_parameter_if_its_column_is_in_use_or_init_names_it():
    assert ds.fit("Rate ~ rate*x", {"Rate": 2 * T, "x": T}).params == pytest.approx({"rate": 2})
    fit = ds.fit("wage ~ dose*education + 1", WAGES, init={"dose": 1})
    assert fit.params == pytest.approx({"dose": 2})
