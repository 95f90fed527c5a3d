"""Predictions on the scale of y, and for levels that a fit has not seen."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import downslope as ds

NEW = pd.DataFrame({"x": [0.5, 1.0, 2.0], "g": ["b", "new", "a"], "h": [1, 2, 7]})


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "g": rng.choice([*"abc"], 300)})
    frame["h"] = rng.integers(1, 3, 300)
    frame["y"] = rng.poisson(np.exp(1 + frame.x / 2 + (frame.g == "b")))
    frame["many"] = 1 * (frame.y > 4)
    return frame


def fit(model, *data, **options):
    return ds.fit(model, *data, engine="numpy", **options)


@pytest.mark.parametrize(
    ("y", "loss", "peer"), [("y", "log_poisson", smf.poisson), ("many", "logit", smf.logit)]
)
def test_the_mean_and_its_interval_are_statsmodels(table, y, loss, peer):
    found, rows = fit(f"{y} ~ linear(x, g)", table, loss=loss), table[:5]
    expected = peer(f"{y} ~ x + g", table).fit(disp=False).get_prediction(rows)
    assert_allclose(found.predict(rows, scale="response"), expected.predicted, rtol=1e-6)
    assert_allclose(found.interval(rows, scale="response"), expected.conf_int().T, rtol=1e-5)


def test_a_new_count_has_nearly_poissons_quantiles(table):
    found = fit("y ~ linear(x, g)", table, loss="log_poisson")
    limits = found.interval(table[:9], kind="prediction", scale="response")
    expected = stats.poisson.interval(0.95, found.predict(table[:9], scale="response"))
    assert_allclose(limits, expected, atol=1)


def test_a_new_level_is_an_error_that_names_the_choices(table):
    found = fit("y ~ linear(x, g)", table)
    with pytest.raises(ValueError, match=r"'new'.*unseen=\"average\""):
        found.predict(NEW)
    with pytest.raises(ValueError, match="'average'"):
        found.predict(NEW, unseen="averge")
    with pytest.raises(ValueError, match="'response'"):
        found.predict(table, scale="respons")


def test_a_new_level_can_give_nan(table):
    found = fit("many ~ linear(x, g, cat(h))", table, loss="logit")
    expected = [found.probability(NEW[:1])[0], np.nan, np.nan]
    assert_allclose(found.probability(NEW, unseen="nan"), expected)
    assert_allclose(found.probability(dd.from_pandas(NEW, 2), unseen="nan").compute(), expected)
    assert found.classify(NEW, unseen="nan").tolist()[1:] == [None, None]
    assert np.isnan(found.interval(NEW, unseen="nan").low).tolist() == [False, True, True]


@pytest.mark.parametrize(
    "right", ["linear(x, cat(g, 'c'), cat(h), x*g, g*cat(h))", "a[g] + b[h]*x + c*(g == 'a')*0"]
)
def test_the_average_level_of_a_linear_model_gives_the_average_prediction(table, right, tmp_path):
    fit(f"y ~ {right}", table).save(tmp_path / "a.fit")
    found = ds.load(tmp_path / "a.fit")
    expected = [
        found.predict(NEW[:1])[0],
        found.predict({"x": [1.0] * 3, "g": [*"abc"], "h": [2] * 3}).mean(),
        found.predict({"x": [2.0] * 2, "g": ["a"] * 2, "h": [1, 2]}).mean(),
    ]
    assert_allclose(found.predict(NEW, unseen="average"), expected)


def test_the_average_levels_interval_is_that_of_the_contrast(table):
    found = fit("y ~ linear(g, x)", table).interval(NEW[1:2], unseen="average")
    expected = smf.ols("y ~ g + x", table).fit().t_test([1, 1 / 3, 1 / 3, 1]).conf_int()
    assert_allclose(found, expected.T)


def test_a_function_computes_with_a_new_number_and_its_average_entry(table):
    found = fit(lambda x, h, a, b: a[h] + b * h * x, table, "y")
    expected = found.params["a"].mean() + found.params["b"] * 7 * 2
    assert found.predict(NEW, unseen="average")[2] == pytest.approx(expected)


def test_a_model_that_more_levels_would_change_has_no_average(table):
    found = fit(lambda g, a: a[g] + a.sum(), table, "y", init={"a": np.ones(3)})
    with pytest.raises(ValueError, match="no average level"):
        found.predict(NEW, unseen="average")
