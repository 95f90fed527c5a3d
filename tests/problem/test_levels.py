"""Whole numbers that index a parameter are levels, and values for a parameter go by label."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import downslope as ds

RNG = np.random.default_rng(0)
MONTH, X = RNG.integers(5, 10, 200), RNG.uniform(0, 2, 200)
WEATHER = pd.DataFrame({"month": MONTH, "x": X, "temp": 3.0 * MONTH + RNG.normal(size=200)})
MEANS = WEATHER.groupby("month").temp.mean()


@pytest.mark.parametrize("dtype", [int, np.uint8, float, "Int64", "category"])
@pytest.mark.parametrize("model", ["temp ~ m[month]", lambda month, m: m[month]])
def test_whole_numbers_are_levels(model, dtype):
    data = WEATHER.astype({"month": dtype})
    fit = ds.fit(model, data, None if isinstance(model, str) else "temp")
    assert fit.levels == {"month": (5, 6, 7, 8, 9)}
    assert_allclose(fit.params["m"], MEANS)
    assert np.isfinite(fit.stderr["m"]).all()
    assert "m[9]" in str(fit)
    assert_allclose(fit.predict({"month": [9, 5, np.nan]}), [MEANS[9], MEANS[5], np.nan])
    with pytest.raises(ValueError, match=r"'month' holds 4, which the fit has not seen"):
        fit.predict({"month": [4]})


@pytest.mark.parametrize("labels", [[2001, 2008, 2012], [-7, 0, 10**15], [False, True]])
def test_any_whole_numbers_will_do(labels):
    group = np.repeat(labels, 2)
    fit = ds.fit(lambda group, a: a[group], group, np.arange(len(group)))
    assert_allclose(fit.params["a"], 0.5 + 2 * np.arange(len(labels)))


TABLE = np.arange(10.0) ** 2


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("y ~ m[month] + b*x*month", X * MONTH),
        ("y ~ m[month] + b*x*(month > 6)", X * (MONTH > 6)),
        (lambda month, x, m, b: m[month.astype(int)] + b * x * month.astype(float), X * MONTH),
        (lambda month, x, m, b: m[month] + b * x * np.take(TABLE, month), X * MONTH**2),
        (lambda month, x, m, b: scipy.stats.norm.cdf(x) * b + m[month], scipy.stats.norm.cdf(X)),
    ],
)
def test_an_index_is_still_a_number_elsewhere(model, extra):
    data = {"month": MONTH, "x": X, "y": np.sin(MONTH) + 2 * extra}
    fit = ds.fit(model, data, None if isinstance(model, str) else "y")
    assert_allclose([*fit.params["m"], fit.params["b"]], [*np.sin(range(5, 10)), 2], atol=1e-6)
    assert_allclose(fit.predict(data), data["y"], atol=1e-6)


def test_a_constant_in_brackets_is_a_level_too():
    fit = ds.fit("temp ~ m[month] + m[5]*(month > 5)", WEATHER)
    assert_allclose(fit.params["m"], [MEANS[5], *(MEANS.loc[6:] - MEANS[5])])


def test_an_array_in_init_makes_them_positions():
    data = {"g": MONTH, "x": X, "y": MONTH * X + np.sin(MONTH)}
    fit = ds.fit("y ~ slope[g]*x + offset[g]", data, init={"slope": np.zeros(10)})
    assert_allclose(fit.params["slope"][5:], range(5, 10))
    assert_allclose(fit.params["offset"], np.sin(range(5, 10)))


@pytest.mark.parametrize("teams", [np.array([10, 20, 30, 40]), np.array(list("abcd"))])
def test_columns_that_index_one_parameter_share_their_levels(teams):
    home, away = np.array([0, 1, 2, 0]), np.array([1, 2, 3, 3])
    skill = np.array([0.0, 1, 3, 7])
    games = {"home": teams[home], "away": teams[away], "margin": skill[home] - skill[away]}
    fit = ds.fit("margin ~ s[home] - s[away]", games, fixed={"s": {teams[0]: 0}})
    assert_allclose(fit.params["s"], skill, atol=1e-8)


def test_measurements_index_nothing():
    with pytest.raises(ValueError, match="x indexes a parameter, so must be"):
        ds.fit("temp ~ m[x]", WEATHER)


def test_partitions_agree_on_the_levels():
    fit = ds.fit("temp ~ m[month]", dd.from_pandas(WEATHER.sort_values("month"), 4, sort=False))
    assert_allclose(fit.params["m"], MEANS)


def test_a_fit_resumes_on_some_of_its_levels():
    fit = ds.fit("temp ~ m[month]", WEATHER, method=ds.SGD(0.1, epochs=1))
    resumed = fit.resume(WEATHER[WEATHER.month == 9], method=ds.Auto())
    assert_allclose(resumed.params["m"], [*fit.params["m"][:4], MEANS[9]])


def test_a_fit_saved_with_positions_predicts_as_it_did():
    """Version 1 fitted the means 10, 20 and 30 to the months 2, 3 and 5."""
    fit = ds.load(Path(__file__).with_name("positions_version1.fit"))
    assert fit.params["m"].shape == (6,)
    assert_allclose(fit.predict({"month": [5, 2, 4, 0]}), [30, 10, 0, 0])


IDS = [2**60 + 1, 2**60 + 1, 2**60 + 2, None, 2**60 + 3]


@pytest.mark.parametrize(
    "ids",
    [
        IDS,
        np.array(IDS),
        pd.Series(IDS, dtype="Int64"),
        pl.Series(IDS),
        pa.array(IDS),
        np.ma.masked_equal([each or 0 for each in IDS], 0),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ linear(cat(id))", "y ~ a[id]"])
def test_huge_ids_stay_apart_beside_a_missing_one(formula, ids):
    data = {"id": ids, "y": [1, 3, 5, 100, 9]}
    fit = ds.fit(formula, data, missing="drop")
    assert_allclose(fit.predict(data), [2, 2, 5, np.nan, 9])


STATE = np.repeat(["untreated", "treated"], 10)
CONC = np.tile(np.linspace(0.1, 1, 10), 2)
ENZYME = {
    "state": STATE,
    "conc": CONC,
    "rate": np.where(STATE == "treated", 212, 160) * CONC / (0.06 + CONC),
}
VM = {"untreated": 160, "treated": 212}
MENTEN = "rate ~ Vm[state]*conc/(K + conc)"


@pytest.mark.parametrize(
    "fixed",
    [
        {"Vm": VM},
        {"Vm": pd.Series(VM)},
        {"Vm": pd.Series(VM | {"other": 1})},
        {"Vm": xr.DataArray(pd.Series(VM))},
        {"Vm": {"untreated": 160}},
        {"Vm[treated]": 212},
    ],
)
@pytest.mark.parametrize(
    "model", [MENTEN, lambda state, conc, Vm, K: np.require(conc) / (K + conc) * Vm[state]]
)
def test_fixed_values_go_by_label(model, fixed):
    fit = ds.fit(model, ENZYME, None if model == MENTEN else "rate", fixed=fixed)
    assert_allclose([*fit.params["Vm"], fit.params["K"]], [212, 160, 0.06], rtol=1e-6)
    assert 0 in fit.stderr["Vm"]


def test_labels_hold_where_a_function_of_the_parameter_is_indexed():
    fixed = {"v": np.log(pd.Series(VM))}
    fit = ds.fit(
        lambda state, conc, v, K: np.exp(v)[state] * conc / (K + conc), ENZYME, "rate", init=fixed
    )
    assert_allclose(np.exp(fit.history.params["v"][0]), [212, 160])


def test_starts_go_by_label():
    init = {"Vm": pd.Series(VM), "K": 1}
    fit = ds.fit(MENTEN, ENZYME, init=init, method=ds.SGD(1e-9, steps=1))
    assert_allclose(fit.history.params["Vm"][0], [212, 160])
    partly = ds.fit(MENTEN, ENZYME, init={"Vm": {"treated": 1}}, bounds={"Vm": (0, None)})
    assert_allclose(partly.params["Vm"], [212, 160])


@pytest.mark.parametrize(
    "bounds",
    [
        {"Vm": (None, pd.Series({"untreated": 150, "treated": 300}))},
        {"Vm": {"untreated": (0, 150)}},
        {"Vm[untreated]": (None, 150), "Vm": (0, 1000)},
    ],
)
def test_bounds_go_by_label(bounds):
    fit = ds.fit(MENTEN, ENZYME, bounds=bounds, fixed={"K": 0.06})
    assert_allclose(fit.params["Vm"], [212, 150])


def test_whole_number_labels_are_not_positions():
    fit = ds.fit("temp ~ m[month]", WEATHER, fixed={"m": pd.Series({9: 1.0, 5: 2.0})})
    assert_allclose(fit.params["m"], [2, *MEANS.loc[6:8], 1])


def test_the_coefficients_of_a_category_go_by_label():
    fit = ds.fit("temp ~ linear(cat(month))", WEATHER, fixed={"month": {9: 4.0}})
    assert fit.params["month[9]"] == 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fixed": {"Vm": {"traeted": 1}}}, "not a level of Vm. Did you mean 'treated'"),
        ({"init": {"Vm": pd.Series([1, 2])}}, "names 0, which is not a level"),
        ({"fixed": {"Vm[traeted]": 1}}, r"Did you mean 'Vm\[treated\]'"),
        ({"fixed": {"Vm[treated]": 1}, "bounds": {"Vm": (2, 3)}}, "outside its bounds"),
        ({"init": {"K": {"treated": 1}}}, "no column indexes K"),
    ],
)
def test_mistaken_labels_are_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ds.fit(MENTEN, ENZYME, **keywords)
