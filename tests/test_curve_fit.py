"""`ds.curve_fit` under SciPy's own tests, and beside SciPy's function."""

import inspect

import numpy as np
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
    if "loss" not in keywords:
        assert_allclose(pcov, expected[1], rtol=2e-3)


def test_without_p0_it_finds_what_scipy_misses():
    x = np.arange(400.0, 601, 5)
    assert_allclose(ds.curve_fit(peak, x, peak(x, 5, 520, 15))[0], [5, 520, 15])
