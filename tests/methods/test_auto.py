"""The default method on large, awkward and unusual problems."""

import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from curves import decay, errors, line, noisy_decay, peak, values
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose

import downslope as ds

MILLION = 1_000_000


def three_peaks(x, h1, m1, s1, h2, m2, s2, h3, m3, s3):
    return peak(x, h1, m1, s1) + peak(x, h2, m2, s2) + peak(x, h3, m3, s3)


def assert_near_optimum(fit, optimum, most_passes):
    assert fit.status == "converged"
    assert (np.abs(values(fit) - optimum) < 0.05 * errors(fit)).all()
    assert fit.passes < most_passes


@pytest.mark.parametrize("init", [None, {"a": 1, "k": 1, "c": 0}])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_million_rows(init, is_sorted):
    t, y = noisy_decay(MILLION)
    order = np.argsort(t) if is_sorted else slice(None)
    optimum = scipy.optimize.curve_fit(decay, t, y, [2.5, 1.3, 0.5], xtol=1e-14)[0]
    problem = ds.Problem(decay, t[order], y[order], init=init)
    fit = problem.fit()
    assert_near_optimum(fit, optimum, 3)
    assert fit.loss == pytest.approx(problem.loss(fit.params), rel=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_peak_survives_small_batches(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([3, 2, 0.5, 2, 5, 0.7, 0.03, 8, 0.3])
    x = rng.uniform(0, 10, 300_000)
    y = three_peaks(x, *truth) + rng.normal(0, 0.3, len(x))
    start = truth * [1.2, 1.05, 0.8, 0.9, 0.97, 1.2, 1.3, 1.01, 1.2]
    names = three_peaks.__code__.co_varnames[1:]
    fit = ds.fit(three_peaks, x, y, init=dict(zip(names, start, strict=True)), seed=seed)
    assert_near_optimum(fit, scipy.optimize.curve_fit(three_peaks, x, y, truth, ftol=1e-13)[0], 8)


@pytest.mark.parametrize("loss", ["squared", "logit", "log_poisson"])
@pytest.mark.parametrize("intercept", [0, -7])
def test_rare_columns_and_rare_events(loss, intercept):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(MILLION), rng.normal(5e4, 1e3, MILLION), np.zeros(MILLION)])
    score = intercept + (X[:, 1] - 5e4) / 2e3
    family = {"squared": "Gaussian", "logit": "Binomial", "log_poisson": "Poisson"}[loss]
    y = {
        "squared": score + rng.normal(size=MILLION),
        "logit": score + rng.logistic(size=MILLION) > 0,
        "log_poisson": rng.poisson(np.exp(score)),
    }[loss] * 1.0
    X[[17, 500_000, 900_001], 2], y[[17, 500_000, 900_001]] = 1, [0, 1, 1]
    # By default, counts take one more pass, to test their dispersion.
    fit = ds.fit(lambda X, w: X @ w, X, y, loss=loss, init={"w": np.zeros(3)}, errors="classical")
    exact = sm.GLM(y, X, getattr(sm.families, family)()).fit(values(fit), tol=1e-12, maxiter=3)
    assert_near_optimum(fit, exact.params, 4 if intercept == 0 or loss == "squared" else 20)
    assert_allclose(errors(fit), exact.bse, rtol=0.02)


def test_no_matrix_of_rows_by_parameters_is_held():
    t, y = noisy_decay(2 * MILLION)
    ds.fit(decay, t, y)
    tracemalloc.start()
    ds.fit(decay, t, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < t.nbytes / 4


MODELS = {  # The model, its truth, and each parameter's powers of the units of x and y.
    "decay": (decay, [2.5, 1.3, 0.5], [0, -1, 0], [1, 0, 1]),
    "peak": (peak, [2, 3, 0.4], [0, 1, 1], [1, 0, 0]),
    "saturation": (lambda x, top, half: top * x / (half + x), [3, 0.7], [0, 1], [1, 0]),
    "dose": (lambda x, top, k, h: top / (1 + (k / x) ** h), [3, 2, 2.5], [0, 1, 0], [1, 0, 0]),
    "growth": (
        lambda x, top, r, m: top / (1 + np.exp(-r * (x - m))),
        [3, 2, 2],
        [0, -1, 1],
        [1, 0, 0],
    ),
    "wave": (lambda x, a, w, c: a * np.cos(w * x) + c, [1, 17, 2], [0, -1, 0], [1, 0, 1]),
}


@pytest.mark.parametrize("name", MODELS)
@given(st.integers(-9, 9), st.integers(-9, 9), st.integers(0, 99), st.booleans())
@settings(max_examples=12)
def test_units_and_row_order_change_nothing_else(name, x_power, y_power, seed, has_start):
    model, truth, per_x, per_y = MODELS[name]
    rng = np.random.default_rng(seed)
    x = rng.uniform(0.01, 5, 150)
    y = model(x, *truth) + rng.normal(0, 0.05, len(x))
    expected, covariance = scipy.optimize.curve_fit(model, x, y, truth, ftol=1e-14, xtol=1e-14)
    units = 10.0 ** (np.multiply(per_x, x_power) + np.multiply(per_y, y_power))
    init = dict(zip(model.__code__.co_varnames[1:], 1.01 * units * truth, strict=True))
    order = rng.permutation(len(x))
    fit = ds.fit(
        model, x[order] * 10.0**x_power, y[order] * 10.0**y_power, init=init if has_start else None
    )
    assert_allclose(values(fit) / units, expected, rtol=1e-6)
    assert_allclose(errors(fit) / units, np.sqrt(covariance.diagonal()), rtol=1e-4)


def huber(r):
    return np.where(abs(r) < 0.1, r**2 / 2, 0.1 * (abs(r) - 0.05))


@pytest.mark.parametrize("rows", [200, 40_000])
@pytest.mark.parametrize(
    ("loss", "function"),
    [
        (ds.Huber(0.1), lambda p, y: huber(p - y)),
        ("absolute", lambda p, y: abs(p - y)),
        (None, lambda p, y: huber(p - y)),
        (None, lambda p, y: np.log1p((10 * (p - y)) ** 2)),
        (None, lambda p, y: np.logaddexp(p - y, y - p)),
        (None, lambda p, y: (p - y) ** 2 + abs(p - y)),
        (None, lambda p, y: (p - y) ** 4),
        (None, lambda p, y: -scipy.stats.t.logpdf(y, 3, p, 0.1)),
    ],
)
def test_other_losses_on_a_curve(loss, function, rows):
    t, y = noisy_decay(rows)
    y[::20] += 2
    fit = ds.fit(decay, t, y, loss=loss or function)
    polished = scipy.optimize.minimize(
        lambda w: function(decay(t, *w), y).mean(),
        values(fit),
        method="Nelder-Mead",
        options={"fatol": 1e-12, "maxfev": 300},
    )
    assert fit.status == "converged"
    assert fit.loss <= polished.fun + 1e-7 * abs(polished.fun)
    assert fit.loss <= function(decay(t, 2.5, 1.3, 0.5), y).mean()


@pytest.mark.parametrize("rows", [300, 100_000])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, m, s: np.log(s) + 0.5 * ((x - m) / s) ** 2,
        lambda x, m, s: -scipy.stats.norm.logpdf(x, m, s),
    ],
)
def test_a_likelihood_as_the_model(model, rows):
    x = np.random.default_rng(0).normal(4000, 30, rows)
    fit = ds.fit(model, x, loss="model")
    assert_allclose(values(fit), [x.mean(), x.std()], rtol=1e-5)
    assert_allclose(errors(fit), x.std() / np.sqrt([rows, 2 * rows]), rtol=0.15)


def test_a_median_as_the_model():
    x = np.random.default_rng(0).exponential(size=101)
    assert ds.fit(lambda x, m: abs(x - m), x, loss="model").params["m"] == pytest.approx(
        np.median(x)
    )


def test_a_dead_centre_is_revived():
    rng = np.random.default_rng(0)
    X = np.concatenate(
        [centre + rng.normal(0, 0.1, (50, 2)) for centre in ([0, 0], [3, 0], [0, 3])]
    )
    start = {"centres": [[0, 0], [2, 1], [90, 90]]}
    fit = ds.fit(
        lambda X, centres: ((X[:, None] - centres) ** 2).sum(2).min(1), X, loss="model", init=start
    )
    assert fit.loss == pytest.approx(X.reshape(3, 50, 2).var(1).sum(1).mean())


@pytest.mark.parametrize("seed", range(6))
def test_a_corner_in_the_model(seed):
    rng = np.random.default_rng(seed)
    x = np.arange(12.0)
    y = 1 + 2 * np.maximum(x - 5, 0) + rng.normal(0, 0.8, 12)
    fit = ds.fit(lambda x, a, b, c: a + b * np.maximum(x - c, 0), x, y)
    profile = [
        np.polyfit(np.maximum(x - c, 0), y, 1, full=True)[1][0] for c in np.arange(3, 8, 0.01)
    ]
    assert fit.loss * 12 <= min(profile) * (1 + 1e-6)


def test_a_slope_that_vanishes_at_the_optimum():
    x = np.arange(1.0, 9)
    fit = ds.fit(lambda x, a, b: a**2 * x + b, x, -x, init={"a": 1, "b": 0})
    assert fit.loss == pytest.approx(x.var())


@pytest.mark.parametrize("loss", ["logit", "log_poisson"])
@pytest.mark.parametrize("rows", [200, 300_000])
def test_one_level_with_no_events_has_no_optimum(loss, rows):
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=rows), "rare": np.arange(rows) < 5}
    table["y"] = (rng.random(rows) < 0.4) & ~table["rare"]
    with pytest.warns(ds.UnboundedWarning, match="'rare' grow"):
        assert ds.fit("y ~ linear(x, rare)", table, loss=loss).status == "unbounded"
    for remedy in ({"penalty": ds.L2(1e-9)}, {"bounds": {"rare": (-12, 12)}}):
        assert ds.fit("y ~ linear(x, rare)", table, loss=loss, **remedy).status == "converged"


def test_a_loss_that_falls_for_ever_is_never_converged():
    with pytest.raises(ds.FitError) as caught:
        ds.fit(lambda x, a: a * x, np.arange(1.0, 5), loss="model", init={"a": 0})
    assert caught.value.fit.loss < 0


def test_a_limit_on_steps_is_final():
    with pytest.raises(ds.FitError, match="still falling"):
        ds.fit(decay, *noisy_decay(), init={"a": 1, "k": 9, "c": 0}, method=ds.Auto(steps=2))


@pytest.mark.parametrize("loss", ["poisson", "bernoulli"])
@pytest.mark.parametrize("rows", [400, 100_000])
def test_losses_on_the_scale_of_y(loss, rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, rows)
    mean = 0.2 + 0.06 * x
    y = rng.poisson(mean) if loss == "poisson" else rng.random(rows) < mean
    family = getattr(sm.families, "Poisson" if loss == "poisson" else "Binomial")
    with pytest.warns(sm.tools.sm_exceptions.DomainWarning):
        exact = sm.GLM(
            1.0 * y, np.column_stack([x, x**0]), family(sm.families.links.Identity())
        ).fit(tol=1e-13)
    for fit in (
        ds.fit(line, x, y, loss=loss),
        ds.fit("y ~ linear(x)", {"x": x, "y": y}, loss=loss),
    ):
        assert_allclose(sorted(values(fit)), exact.params, rtol=1e-5)
        assert_allclose(sorted(errors(fit)), exact.bse, rtol=1e-4)


def test_several_outputs_for_each_row():
    t, y = noisy_decay(100)
    both = ds.fit(
        lambda t, a, k, c: np.stack([decay(t, a, k, c)] * 2, 1), t, np.column_stack([y, y + 0.1])
    )
    stacked = ds.fit(decay, np.tile(t, 2), np.concatenate([y, y + 0.1]))
    assert_allclose([values(both), errors(both)], [values(stacked), errors(stacked)], rtol=1e-6)
    assert both.loss == pytest.approx(2 * stacked.loss)


@pytest.mark.parametrize("seed", range(3))
def test_a_likelihood_that_is_bottomless_outside_its_domain(seed):
    def gamma(x, shape, scale):
        return (
            scipy.special.gammaln(shape)
            + shape * np.log(scale)
            - (shape - 1) * np.log(x)
            + x / scale
        )

    x = np.random.default_rng(0).gamma(3, 200, 5000)
    shape, _, scale = scipy.stats.gamma.fit(x, floc=0)
    assert_allclose(values(ds.fit(gamma, x, loss="model", seed=seed)), [shape, scale], rtol=1e-6)


@pytest.mark.parametrize("activation", [np.tanh, lambda z: np.maximum(z, 0)])
def test_a_small_network_ends_on_a_plateau(activation):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 3))
    y = np.sin(X[:, 0]) * X[:, 1] + rng.normal(0, 0.1, 1000)
    init = {"W": rng.normal(size=(3, 16)), "b": np.zeros(16), "v": rng.normal(0, 0.1, 16)}
    fit = ds.fit(lambda X, W, b, v: activation(X @ W + b) @ v, X, y, init=init)
    assert fit.status == "stopped"
    assert fit.loss < 0.025
