"""Masks, units, gaps and Dask partitions mean the same through every interface."""

import astropy.units as u
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pint
import pytest
from astropy.table import MaskedColumn, QTable, Table
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose
from scipy.integrate import odeint

import downslope as ds

X = np.linspace(1, 5, 40)
Y = 2 * X + 1
BAD = np.arange(40) % 10 == 3
SPOILT = np.where(BAD, -999, Y)


def line(x, a, b):
    return a * x + b


MASKED = [
    np.ma.masked_array(SPOILT, BAD),
    MaskedColumn(SPOILT, mask=BAD),
    Masked(SPOILT * u.Jy, BAD),
]
ESTIMATORS = [ds.LinearRegressor(), ds.MLPRegressor(), ds.ModelRegressor(line)]


@pytest.mark.parametrize("masked", MASKED, ids=["numpy", "column", "quantity"])
class TestMasked:
    def test_rows_are_left_out_on_request(self, masked):
        assert ds.fit(line, X, masked, missing="drop").params == pytest.approx({"a": 2, "b": 1})
        assert_allclose(ds.curve_fit(line, X, masked, nan_policy="omit")[0], [2, 1])
        assert_allclose(ds.curve_fit(line, masked, X, nan_policy="omit")[0], [0.5, -0.5])
        centre = ds.cluster({"y": masked}, 1, missing="drop").params["centres"]
        assert_allclose(centre, [[Y[~BAD].mean()]])

    def test_they_are_otherwise_refused(self, masked):
        rows = X[:, None]
        calls = [
            lambda: ds.fit(line, X, masked),
            lambda: ds.curve_fit(line, X, masked),
            lambda: ds.curve_fit(line, masked, Y),
            lambda: ds.curve_fit(line, X, Y * u.Jy, sigma=masked),
            lambda: ds.LinearRegressor().fit(rows, Y, sample_weight=masked),
            lambda: ds.LinearRegressor().fit(rows, Y).score(rows, masked),
            lambda: ds.LinearClassifier().fit(rows, masked),
            *(lambda each=each: each.fit(rows, masked) for each in ESTIMATORS),
        ]
        for call in calls:
            with pytest.raises(ValueError, match=r"missing \(NaN\) at row 3 and 3 more"):
                call()


@pytest.mark.parametrize("estimator", [*ESTIMATORS, ds.KMeans(2)])
def test_estimators_refuse_masked_inputs(estimator):
    with pytest.raises(ValueError, match="X is missing"):
        estimator.fit(MASKED[0][:, None], Y)


def test_masks_hold_beside_dask_arrays():
    x = da.from_array(X, 10)
    for y in (MASKED[0], da.ma.masked_equal(da.from_array(SPOILT, 10), -999)):
        assert ds.fit(line, x, y, missing="drop").params == pytest.approx({"a": 2, "b": 1})
        with pytest.raises(ValueError, match="NaN"):
            ds.LinearRegressor().fit(x[:, None], y)


NOISY = Y + 0.1 * np.cos(np.arange(40) ** 2)
PINT = pint.UnitRegistry()


@pytest.mark.parametrize(
    ("y", "sigma"),
    [
        (NOISY * u.Jy, np.full(40, 100) * u.mJy),
        (NOISY * u.Jy, 100 * u.mJy),
        (NOISY * u.ABmag, 0.1 * u.mag),
        (NOISY * PINT.volt, np.full(40, 100) * PINT.millivolt),
    ],
)
def test_error_bars_are_converted_to_the_unit_of_y(y, sigma):
    expected = np.polyfit(X, NOISY, 1, w=np.full(40, 10), cov="unscaled")[1]
    assert_allclose(ds.fit(line, X, y, sigma=sigma).covariance, expected)
    assert_allclose(ds.curve_fit(line, X, y, sigma=sigma, absolute_sigma=True)[1], expected)


@pytest.mark.parametrize("table", [dict, Table, QTable])
def test_new_rows_are_converted_to_the_units_of_the_fit(table):
    fit = ds.fit("y ~ a*x + b", table({"x": X * u.micron, "y": Y * u.Jy}))
    assert_allclose(fit.predict(table({"x": [20_000] * u.AA})), 5)
    assert_allclose(fit.predict([20_000] * u.AA), 5)
    assert_allclose(fit.predict([2]), 5)
    resumed = fit.resume(table({"x": 1000 * X * u.nm, "y": 1000 * Y * u.mJy}))
    assert resumed.params == pytest.approx({"a": 2, "b": 1})


@pytest.mark.parametrize("estimator", [ds.LinearRegressor(), ds.ModelRegressor(line)])
def test_estimators_convert_units(estimator):
    estimator.fit(X[:, None] * u.micron, Y * u.Jy)
    assert_allclose(estimator.predict([[20_000]] * u.AA), 5)
    assert estimator.score(1000 * X[:, None] * u.nm, 1000 * Y * u.mJy) == pytest.approx(1)


def test_a_new_rows_error_bar_is_converted_to_the_unit_of_y():
    fit = ds.fit(line, X, Y * u.Jy, sigma=1e-9)
    low, high = fit.interval([2], kind="prediction", sigma=100 * u.mJy)
    assert_allclose([low, high], [[5 - 0.196], [5 + 0.196]], rtol=1e-5)


def test_a_parameter_is_converted_to_the_unit_of_the_data():
    fit = ds.fit("y ~ a*(x - x0)", {"x": X * u.micron, "y": Y}, fixed={"x0": -500 * u.nm})
    assert fit.params == pytest.approx({"a": 2, "x0": -0.5})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ds.fit(line, X, Y * u.Jy, sigma=1 * u.s), "cannot be converted to Jy"),
        (lambda: ds.fit(line, X, Y, sigma=1 * u.mJy), "y has no unit"),
        (lambda: ds.fit(line, X, Y).predict(X * u.AA), "the fit's x has no unit"),
        (lambda: ds.fit(line, X * u.m, Y).predict(X * u.s), "cannot be converted to m"),
        (lambda: ds.fit(line, X * u.m, Y, init={"a": 1 / u.cm}), "as a plain number"),
        (lambda: ds.fit("y ~ a*(t - s)", {"y": Y, "t": X * u.s, "s": X * u.ms}), "one unit"),
        (lambda: ds.curve_fit(line, X * u.m, Y, p0=[1, 1] * u.cm), "as plain numbers"),
    ],
)
def test_units_that_cannot_be_converted_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


T = np.linspace(0, 8, 81)
PULSE = np.exp(-((T - 3) ** 2))


def smoothed(t, tau):
    return np.convolve(np.exp(-((t - 3) ** 2)), np.exp(-t / tau))[: len(t)]


def smoothed_pulse(t, tau):
    return np.convolve(PULSE, np.exp(-t / tau))[: len(PULSE)] + 0 * t


def relaxed(t, tau):
    return odeint(lambda y, _: -y / tau, 1.0, t, rtol=1e-11, atol=1e-13)[:, 0]


@pytest.mark.parametrize("gap", [slice(30, 40), slice(0, 1)])
@pytest.mark.parametrize("model", [smoothed, smoothed_pulse, relaxed])
def test_a_model_that_mixes_rows_gets_those_whose_target_is_missing(model, gap):
    y = model(T, 1.0)
    y[gap] = np.nan
    fit = ds.fit(model, T, y, missing="drop", init={"tau": 1.5})
    assert fit.params["tau"] == pytest.approx(1, rel=1e-6)
    assert (fit.rows, fit.dropped) == (81 - len(T[gap]), len(T[gap]))
    assert_allclose(ds.curve_fit(model, T, y, [1.5], nan_policy="omit")[0], 1, rtol=1e-6)


def test_rows_left_out_of_the_loss_do_not_count_in_the_errors():
    y = np.where(BAD, np.nan, NOISY)
    fit = ds.fit(lambda x, a, b: a * np.cumsum(x) + b, X, y, missing="drop")
    values, covariance = np.polyfit(np.cumsum(X)[~BAD], y[~BAD], 1, cov=True)
    assert_allclose(list(fit.params.values()), values)
    assert_allclose(fit.covariance, covariance, rtol=1e-5)


def test_a_model_that_mixes_rows_needs_every_input():
    with pytest.raises(ValueError, match=r"t is missing .* row 31\. In this model one row affects"):
        ds.fit(smoothed, np.where(T[31] == T, np.nan, T), T, missing="drop")


@pytest.fixture(params=["sort_values", "shuffle", "read_parquet"])
def frame(request, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    rows = pd.DataFrame({"x": x, "y": 2 * x + 1, "key": rng.integers(0, 50, 2000)})
    frame = dd.from_pandas(rows.assign(**{f"unused {i}": x for i in range(6)}), 4)
    if request.param == "read_parquet":
        frame.to_parquet(tmp_path)
        return dd.read_parquet(tmp_path)
    return getattr(frame, request.param)("key")


def test_dask_collections_stay_aligned(frame):
    y, weights = frame["y"], frame["x"] ** 2
    for data in (frame, frame["x"], {"x": frame["x"]}):
        assert ds.fit(line, data, y, weights=weights).params == pytest.approx({"a": 2, "b": 1})


@pytest.mark.parametrize("estimator", [ds.LinearRegressor(), ds.ModelRegressor("y ~ a*x + b")])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_dask_collections_stay_aligned_in_estimators(frame, estimator, method):
    fitted = getattr(type(estimator)(**estimator.get_params()), method)(frame[["x"]], frame["y"])
    assert_allclose(fitted.predict(pd.DataFrame({"x": [0.0, 1]})), [1, 3], rtol=1e-5)
    assert fitted.score(frame[["x"]], frame["y"]) == pytest.approx(1)


def test_pictures_show_no_point_where_the_target_is_missing():
    fit = ds.fit(lambda x, a: a * np.cumsum(x), X, np.where(BAD, np.nan, Y), missing="drop")
    points = fit.plot().collections[0].get_offsets()
    assert_allclose(np.ma.compress_rows(np.ma.masked_invalid(points)), np.c_[X, Y][~BAD])


def test_a_column_of_periods_counts_in_days():
    frame = pd.DataFrame({"t": pd.period_range("1970-01-01", periods=5), "y": np.arange(5.0)})
    assert ds.fit("y ~ a*t", frame).params["a"] == pytest.approx(1)
