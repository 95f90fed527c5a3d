"""Models that combine rows are traced, and have the values and derivatives of NumPy and SciPy."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, signal

import downslope as ds

FIXED = np.array([0.1, 0.5, 0.3, 0.1])
GRID = np.linspace(-1, 1, 5)

# Each takes the times and two columns that depend on parameters, and a parameter.
OPERATIONS = {
    "cumsum": lambda t, u, v, w: np.cumsum(u) * v,
    "cumsum of a table": lambda t, u, v, w: np.stack([u, v], 1).cumsum(axis=0) @ [1, 2],
    "cumsum of data": lambda t, u, v, w: u * np.cumsum(t),
    "integral": lambda t, u, v, w: integrate.cumulative_trapezoid(u, t, initial=0),
    "integral by dx": lambda t, u, v, w: integrate.cumulative_trapezoid(u, dx=w, initial=0),
    "integral over a curve": lambda t, u, v, w: integrate.cumulative_trapezoid(u, v, initial=0),
    "normalised": lambda t, u, v, w: u / u.sum() + v / np.trapezoid(v, t) - np.mean(u),
    "extremes": lambda t, u, v, w: u / u.max() - v.min(),
    "fixed kernel": lambda t, u, v, w: np.convolve(u, FIXED, "same"),
    "fitted kernel": lambda t, u, v, w: np.convolve(np.exp(-w * GRID**2), u, mode="same"),
    "two columns": lambda t, u, v, w: np.convolve(u, v / v.sum(), "same"),
    "causal": lambda t, u, v, w: np.convolve(u, v)[: len(t)] * (t[1] - t[0]),
    "scaled and cut": lambda t, u, v, w: (w * np.convolve(u, FIXED))[1:-2],
    "fftconvolve": lambda t, u, v, w: signal.fftconvolve(u, v, mode="same"),
    "full fftconvolve": lambda t, u, v, w: signal.fftconvolve(u, v)[: t.size],
    "signal.convolve": lambda t, u, v, w: signal.convolve(u, FIXED * w, "same"),
}


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(list(OPERATIONS)), min_size=1, max_size=2),
    st.integers(6, 40),
    st.integers(0, 10**6),
)
def test_values_and_gradients_are_numpys(names, count, seed):
    def model(t, a, k, w):
        u, v = a * np.exp(-k * t), 1 + np.exp(-((t - k) ** 2) * w)
        for name in names:
            u = OPERATIONS[name](t, u, v, w)
        return u

    rng = np.random.default_rng(seed)
    t, y = np.sort(rng.uniform(0, 3, count)), rng.normal(size=count)
    params = dict(zip("akw", rng.uniform(0.5, 1.5, 3), strict=True))
    problem = ds.Problem(model, t, y, init=params, engine="numpy")
    assert problem.objective.model.untraced is None
    assert problem.objective.model.mixes_rows

    def loss(**changes):
        return np.mean((model(t, **params | changes) - y) ** 2)

    assert problem.loss(params) == pytest.approx(loss(), rel=1e-10)
    for name, slope in problem.gradient(params).items():
        above, below = (loss(**{name: params[name] + step}) for step in (1e-6, -1e-6))
        assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-7 * loss())


def lifetime(t, height, tau, centre, width):
    response = np.exp(-(((t - centre) / width) ** 2))
    return height * np.convolve(np.exp(-t / tau), response / response.sum())[: len(t)] + 2


@pytest.mark.parametrize("count", [300, 3000])
def test_a_decay_under_an_instrument_response_is_fitted_as_by_scipy(count):
    t = np.linspace(0, 20, count)
    y = lifetime(t, 100, 3, 2, 0.4) + np.random.default_rng(0).normal(0, 1, count)
    start = {"height": 80, "tau": 2, "centre": 2.2, "width": 0.5}
    values, covariance = scipy.optimize.curve_fit(lifetime, t, y, list(start.values()))
    fit = ds.fit(lifetime, t, y, init=start)
    assert "could not be traced" not in str(fit)
    assert_allclose(list(fit.params.values()), values, rtol=1e-6)
    assert_allclose(list(fit.stderr.values()), np.sqrt(np.diag(covariance)), rtol=1e-4)
    assert_allclose(fit.predict(t[:50]), lifetime(t[:50], **fit.params))


def test_a_running_sum_is_never_split_into_chunks():
    x = np.random.default_rng(0).uniform(0, 1, 300_000)
    fit = ds.fit(
        lambda x, a, k: np.cumsum(a * x**k), x, np.cumsum(2 * x**1.5), init={"a": 1, "k": 1}
    )
    assert fit.result.model.untraced is None
    assert fit.params == pytest.approx({"a": 2, "k": 1.5})


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a: np.convolve(a * x, FIXED)[::-1][: len(x)],
        lambda x, a: np.convolve(a * x, FIXED)[:5].sum() * x,
        lambda x, a: np.append(0, integrate.cumulative_trapezoid(a * x, x)),
    ],
)
def test_other_uses_are_called(model):
    x = np.linspace(1, 2, 20)
    assert ds.fit(model, x, model(x, 3), init={"a": 1}).params["a"] == pytest.approx(3)


def test_a_summed_likelihood_is_still_refused():
    with pytest.raises(ValueError, match="Leave out the sum"):
        ds.fit(lambda x, m: np.sum((x - m) ** 2), np.arange(9.0), loss="model")


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_slope_that_is_the_same_in_every_row_is_combined_like_any_other(name):
    def model(t, b, c):
        return np.cumsum(OPERATIONS[name](t, np.exp(-t) + b, t + c, 0.7) + b)

    t, params = np.linspace(0, 3, 12), {"b": 0.6, "c": 1.3}
    slopes = ds.Problem(model, t, t, init=params, engine="numpy").gradient(params)
    expected = scipy.optimize.approx_fprime([0.6, 1.3], lambda p: np.mean((model(t, *p) - t) ** 2))
    assert_allclose(list(slopes.values()), expected, rtol=1e-4, atol=1e-6)


def test_a_convolved_baseline_has_scipys_covariance():
    def model(t, a, k, c):
        return np.convolve(a * np.exp(-k * t) + c, FIXED, "same")

    t = np.linspace(0, 5, 60)
    y = model(t, 3, 0.8, 0.5) + np.random.default_rng(0).normal(0, 0.03, 60)
    expected = scipy.optimize.curve_fit(model, t, y, [2, 1, 1])
    for ours, theirs in zip(ds.curve_fit(model, t, y, [2, 1, 1]), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-3)
