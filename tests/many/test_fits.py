"""What can be done with `Fits`: tables, predictions, derived quantities, pictures and files."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from matplotlib import pyplot

import downslope as ds

START = {"a": 20.0, "k": 1.0, "c": 3.0}
FORMULA = "y ~ a*exp(-k*t) + c"


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


@pytest.fixture
def fits(plates):
    """One fit has failed, one is on a bound, and one was solved alone and is undetermined."""
    more = [plates[:2].assign(run="<b>few"), plates[:9].assign(run="same t", t=1.0)]
    frame = pd.concat([plates, *more])
    return ds.fit_each(FORMULA, frame, by="run", init=START, bounds={"k": (0.65, None)})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_the_table_has_a_row_for_each_fit(fits, cube):
    table = pd.DataFrame(fits.table).set_index("run")
    assert list(table)[:3] == ["status", "a", "a_stderr"]
    assert table.loc["run 2", "k"] == fits["run 2"].params["k"]
    assert table.loc["<b>few", "reason"] == "There are too few rows: 2 for 3 parameters."
    assert (len(fits), list(fits), "run 9" in fits) == (7, fits.keys, False)
    with pytest.raises(KeyError, match="no fit 'run 9'"):
        fits["run 9"]
    image = ds.fit_each(decay, cube[0], cube[2], init=START)
    assert (
        pd.DataFrame(image.table).set_index(["axis_0", "axis_1"])["k"][2, 1]
        == image[2, 1].params["k"]
    )


def test_predictions(fits, plates, cube):
    t = np.array([0.5, np.nan, 2.0])
    expected = decay(t, *(fits.params[name][:, None] for name in START))
    np.testing.assert_allclose(fits.predict(t), expected)
    np.testing.assert_allclose(fits.predict({"t": t}), expected)
    np.testing.assert_allclose(fits.predict(2.0), expected[:, 2])
    own = fits.predict({"t": [2.0, 0.5, 2.0, 2.0], "run": ["run 3", "run 0", None, "<b>few"]})
    np.testing.assert_allclose(own, [expected[4, 2], expected[1, 0], np.nan, np.nan])
    with pytest.raises(ValueError, match="no fit 'run 9'"):
        fits.predict(plates.assign(run="run 9"))
    times, _, y = cube
    image = ds.fit_each(decay, times, np.moveaxis(y, 2, 1), axis=1, init=START)
    expected = decay(t[:, None], *(image.params[name][:, None] for name in START))
    np.testing.assert_allclose(image.predict(t), expected)
    np.testing.assert_allclose(image.predict(np.broadcast_to(t[:, None], (3, 3, 4))), expected)


def test_derive_agrees_with_statsmodels(plates):
    fit = ds.fit("y ~ linear(t, run)", plates)
    test = smf.ols("y ~ t + run", plates).fit().t_test([0, 1, 0, 0, -1, 2])
    expected = [test.effect.item(), test.sd.item(), *test.conf_int(0.1)[0]]
    np.testing.assert_allclose(fit.derive("run[run 1] - run['run 4'] + 2*t", 0.9), expected)


def test_derive_gives_the_error_of_a_reparametrised_fit(plates):
    fit = ds.fit(FORMULA, plates, fixed={"c": 4})
    other = ds.fit("y ~ a*2^(-t/half) + 4", plates)
    expected = other.params["half"], other.stderr["half"]
    for quantity in (
        "c*log(2)/k/4",
        lambda k: math.log(2) / k,
        lambda k: np.log(2) / np.require(k),
    ):
        np.testing.assert_allclose(fit.derive(quantity)[:2], expected, 1e-6)
    assert fit.derive(lambda a, k: np.stack([a, k])).stderr == pytest.approx(
        list(fit.stderr.values())[:2]
    )
    with pytest.raises(ValueError, match="names 'kk', which is not a parameter"):
        fit.derive("1/kk")


def test_derive_knows_what_the_data_determine(plates):
    fit = ds.fit("y ~ a*b*t", plates)
    assert fit.derive("a").stderr == np.inf
    assert fit.derive("a*b").stderr == pytest.approx(ds.fit("y ~ a*t", plates).stderr["a"])


def test_derive_for_each_fit(fits):
    np.testing.assert_allclose(fits.derive("k").stderr, fits.stderr["k"])
    for quantity in ("a/k", "a + c", lambda a: np.require(a) ** 2):
        derived = np.array(fits.derive(quantity))
        assert np.isnan(derived[:, 0]).all()
        for at, key in enumerate(fits.keys[1:], 1):
            np.testing.assert_allclose(derived[:, at], fits[key].derive(quantity))


def test_saved_and_pickled_fits_are_whole(fits, cube, tmp_path):
    t, k, y = cube
    days = np.arange("2024-01-01", "2024-01-04", dtype="M8[D]").astype("M8[ns]")
    array = xr.DataArray(y, {"day": days, "well": list("abcd"), "t": t})
    image = ds.fit_each(decay, t, array, init={"a": 20, "k": 1}, fixed={"c": 4 + k / 100})
    for original, model, key in ((fits, None, "same t"), (image, decay, (1, 2))):
        original.save(tmp_path / "many.fit")
        copies = [ds.load(tmp_path / "many.fit", model)]
        for copy in copies + [pickle.loads(pickle.dumps(original))] * (model is None):
            assert (str(copy), str(copy[key])) == (str(original), str(original[key]))
            pd.testing.assert_frame_equal(pd.DataFrame(copy.table), pd.DataFrame(original.table))
            np.testing.assert_array_equal(copy.predict(t), original.predict(t))
            np.testing.assert_array_equal(copy.derive("a/k"), original.derive("a/k"))
    xr.testing.assert_identical(copies[0].params["k"], image.params["k"])
    image[1, 2].save(tmp_path / "one.fit")
    assert ds.load(tmp_path / "one.fit", decay).params == image[1, 2].params


def test_pictures(fits, cube):
    titles = [ax.get_title() for ax in fits.plot()]
    assert titles[:2] == ["<b>few: failed", "run 0"]
    assert [ax.get_title() for ax in fits.plot("run 3")] == ["run 3"]
    assert [ax.get_ylabel() for ax in fits.plot(show="params")] == list(START)
    image = ds.fit_each(decay, cube[0], cube[2], init=START)
    np.testing.assert_array_equal(image.plot()[1].images[0].get_array(), image.params["k"])


def test_the_report_lists_failed_and_worst_fits_first(fits, tmp_path):
    fits.report(tmp_path / "fits.html")
    page = (tmp_path / "fits.html").read_text()
    assert "<b>few" not in page
    by_loss = [fits.keys[at] for at in np.argsort(-fits.loss) if fits.keys[at].startswith("run")]
    places = [page.index(f">{key}</th>") for key in ("&lt;b&gt;few", "same t", *by_loss)]
    assert places == sorted(places)


def test_predictions_take_the_scale_and_the_treatment_of_new_levels():
    rng = np.random.default_rng(0)
    table = {"x": rng.random(120), "site": np.tile([*"abc"], 40), "run": np.repeat([1, 2], 60)}
    table["y"] = rng.poisson(np.exp(1 + table["x"] * table["run"]))
    fits = ds.fit_each("y ~ linear(x, site)", table, by="run", loss="log_poisson")
    new = {"x": [0.2, 0.4, 0.6, 0.8], "site": [*"zbza"], "run": [1, 1, 2, 2]}
    with pytest.raises(ValueError, match='unseen="nan"'):
        fits.predict(new)
    for unseen in ("nan", "average"):
        each = [fits[run].predict(new, scale="response", unseen=unseen) for run in (1, 2)]
        found = fits.predict(new, scale="response", unseen=unseen)
        np.testing.assert_allclose(found, [*each[0][:2], *each[1][2:]])
        assert np.isnan(found[0]) == (unseen == "nan")
    new |= {"site": [*"abca"], "run": [1, 7, 2, 2]}
    assert np.isnan(fits.predict(new, unseen="nan")).tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match="7"):
        fits.predict(new)


@pytest.mark.parametrize("lacking", ["a", "c"])
@pytest.mark.parametrize("formula", ["y ~ m[site] + s*x", "y ~ linear(x, site)"])
def test_a_level_that_a_group_lacks_is_not_predicted(formula, lacking):
    present = [each for each in "abc" if each != lacking]
    table = {"site": np.array([*"abc" * 4, *present * 6]), "run": np.repeat([1, 2], 12)}
    table["x"] = np.cos(np.arange(24.0))
    table["y"] = table["x"] + (table["site"] == "b") + np.sin(np.arange(24.0) ** 2) / 100
    fits = ds.fit_each(formula, table, by="run")
    new = {"x": [0.5, 0.5], "site": ["b", lacking], "run": [2, 2]}
    for found in (fits[2].predict(new), fits.predict(new)):
        np.testing.assert_allclose(found, [1.5, np.nan], atol=0.02)


def test_an_empty_cell_of_an_interaction_is_not_predicted():
    table = {"g": [*"aabbaa"], "h": [*"uuuuvv"], "y": [1, 1.2, 2, 2.2, 3, 3.2]}
    found = ds.fit("y ~ linear(g, h, g*h)", table).predict({"g": [*"ab"], "h": [*"vv"]})
    np.testing.assert_allclose(found, [3.1, np.nan])
