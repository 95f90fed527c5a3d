"""`ds.curve_fit` under SciPy's own tests, and beside SciPy's function."""

import inspect

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from curves import decay, noisy_decay, peak
from numpy.testing import assert_allclose
from scipy.optimize.tests import test_minpack

import downslope as ds

# Each of these is listed under the differences in docs/moving.md.
DIFFERENCES = {
    "test_full_output": "infodict has no fjac, ipvt or qtf",
    "test_gh4555b": "the expected covariance has the error of forward differences",
    "test_gh13670": "the model is also called with traced values",
}


class TestSciPys(test_minpack.TestCurveFit):
    @pytest.fixture(autouse=True)
    def use_ours(self, monkeypatch, request):
        if request.node.originalname in DIFFERENCES:
            pytest.skip(DIFFERENCES[request.node.originalname])
        monkeypatch.setattr(test_minpack, "curve_fit", ds.curve_fit)


def test_the_signature_is_scipys():
    ours, theirs = (
        inspect.signature(f).parameters.values() for f in (ds.curve_fit, scipy.optimize.curve_fit)
    )
    assert [(x.name, x.kind, x.default) for x in ours] == [
        (x.name, x.kind, x.default) for x in theirs
    ]


T, Y = noisy_decay(60)
SERIES = pd.Series(T, np.arange(60) + 100)
ROBUST = {"method": "trf", "ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}


def cauchy(z):
    rho = np.empty((3, len(z)))
    rho[:] = np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2
    return rho


GRID = np.meshgrid(np.linspace(0, 1, 10), np.linspace(0, 2, 6))


@pytest.mark.parametrize(
    ("model", "xdata", "keywords"),
    [
        (decay, T, {}),
        (decay, T, {"sigma": 0.1 + T}),
        (decay, T, {"sigma": 0.1 + T, "absolute_sigma": True}),
        (decay, T, {"absolute_sigma": True, "maxfev": 10_000, "ftol": 1e-12}),
        (decay, T, {"sigma": np.where(T > 4, np.inf, 0.1 + T)}),
        (decay, T, {"sigma": np.where(T > 4, np.inf, 0.1 + T), "absolute_sigma": True}),
        (decay, T, {"sigma": np.eye(60) + 0.3}),
        (decay, T, {"bounds": (0, [10, 1, 10])}),
        (decay, T, {"loss": "soft_l1", "f_scale": 0.03, "method": "trf"}),
        (decay, T, {"loss": "cauchy", "f_scale": 0.5, "sigma": 0.1 + T, "method": "trf"}),
        (decay, T, {"loss": "soft_l1", "sigma": 5, "absolute_sigma": True, **ROBUST}),
        (decay, T, {"loss": "huber", "f_scale": 0.05, **ROBUST}),
        (decay, T, {"loss": "arctan", "sigma": np.where(T > 4, np.inf, 0.5), **ROBUST}),
        (decay, T, {"loss": "soft_l1", "sigma": np.eye(60) + 0.3, **ROBUST}),
        (decay, T, {"loss": cauchy, "f_scale": 0.2, **ROBUST}),
        (decay, SERIES, {}),
        (lambda t, a, k: a * np.exp(-k * t.to_numpy()), SERIES, {}),
        (lambda t, a, k: a * np.exp(-k * t / t.std()), SERIES, {}),
        (lambda t, a, b: a * t + b * t.index, SERIES, {}),
        (decay, np.where(T > 4, np.inf, T), {"check_finite": False}),
        (
            lambda t, a, b: a * np.nan_to_num(t) + b,
            np.where(T > 4, np.nan, T),
            {"check_finite": False},
        ),
        (lambda t, *p: np.polyval(p, t), T, {"p0": [1, 1, 1]}),
        (lambda x, a, b, c: a * x[0] + b * np.exp(-c * x[1]), np.array([np.cos(T), T]), {}),
        (lambda x, a, b: a * x[:, 0] + b * x[:, 1], np.array([np.cos(T), T]).T, {}),
        (lambda x, a, b: (a * x[0] + b * x[1]).ravel(), GRID, {}),
        (lambda x, a, b: a * x["t"] + b, {"t": T}, {}),
    ],
)
def test_the_same_answers_as_scipy(model, xdata, keywords):
    popt, pcov = ds.curve_fit(model, xdata, Y, **keywords)
    expected = scipy.optimize.curve_fit(model, xdata, Y, **keywords)
    assert_allclose(popt, expected[0], rtol=2e-4)
    assert_allclose(pcov, expected[1], rtol=2e-3)


def test_correlated_errors_leave_out_missing_points():
    keywords = {"sigma": np.eye(60) + 0.3 * np.outer(T, T), "nan_policy": "omit"}
    arguments = decay, np.where(T[7] == T, np.nan, T), np.where(T[20] == T, np.nan, Y)
    expected = scipy.optimize.curve_fit(*arguments, **keywords)
    for ours, theirs in zip(ds.curve_fit(*arguments, **keywords), expected, strict=True):
        assert_allclose(ours, theirs, rtol=2e-3)


def test_a_callback_sees_the_steps():
    points, results = [], []
    popt, _ = ds.curve_fit(decay, T, Y, [1, 1, 1], callback=points.append)
    assert_allclose(points[-1], popt, rtol=1e-3)
    ds.curve_fit(
        decay,
        T,
        Y,
        [1, 1, 1],
        callback=lambda intermediate_result: results.append(intermediate_result),
    )
    assert_allclose(results[-1].fun, decay(T, *results[-1].x) - Y)


def test_a_callback_can_end_the_fit():
    def stop(x):
        raise StopIteration

    with pytest.raises(RuntimeError, match="Optimal parameters not found: `callback`"):
        ds.curve_fit(decay, T, Y, [1, 1, 1], callback=stop)


@pytest.mark.parametrize("p0", [None, [1]])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyError, ValueError, OSError])
def test_the_exceptions_of_the_model_pass_through(kind, p0):
    def broken(t, a):
        raise kind("of my own")

    with pytest.raises(kind, match=r"^'?of my own'?$"):
        ds.curve_fit(broken, T, Y, p0)


def test_without_p0_it_finds_what_scipy_misses():
    x = np.arange(400.0, 601, 5)
    assert_allclose(ds.curve_fit(peak, x, peak(x, 5, 520, 15))[0], [5, 520, 15])


def spot(xy, height, x0, y0, width):
    x, y = xy
    return (height * np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / width**2)).ravel()


def smeared_spot(xy, height, x0, y0, width):
    """Each row of the image accumulates, which a list of points could not show."""
    x, y = xy
    return np.cumsum(height * np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / width**2), -1).ravel()


def sheared_spot(xy, height, x0, y0, width):
    """At the start, where the height is 2, it looks like `spot`."""
    x, y = xy
    return spot((x + (height - 2) * np.cumsum(x * 0 + 0.1, -1), y), height, x0, y0, width)


@pytest.mark.parametrize("model", [spot, smeared_spot, sheared_spot])
def test_an_image_on_a_meshgrid(model):
    grid, start = np.meshgrid(np.arange(12.0), np.arange(9.0)), [2, 5, 4, 2]
    for seed in range(2):
        z = model(grid, 2.3, 5.5, 4.2, 2.4) + np.random.default_rng(seed).normal(0, 0.05, 108)
        theta, covariance = scipy.optimize.curve_fit(model, grid, z, start, ftol=1e-14)
        found = ds.curve_fit(model, grid, z, start)
        assert_allclose(found[0], theta, rtol=1e-5)
        assert_allclose(found[1].diagonal(), covariance.diagonal(), rtol=1e-3)
