"""The default method where steps alone fall short: outliers, walls, corners and fragile models."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import statsmodels.api as sm
from curves import decay, errors, noisy_decay, values

import downslope as ds

x = np.linspace(0.1, 5, 60)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, k: [a * math.exp(-k * v) for v in x],
        lambda x, a, k: [a * math.sqrt(v + k) for v in x],
        lambda x, a, k: abs(a / (1 + 1j * x * k)),
        lambda x, a, k: np.float32(a * np.exp(-k * x)),
    ],
    ids=["overflows", "has a domain", "is even in its amplitude", "computes in float32"],
)
def test_fragile_models_need_no_start(model):
    assert abs(values(ds.fit(model, x, model(x, 3, 2)))) == pytest.approx([3, 2], rel=1e-5)


def test_an_error_at_some_row_is_reported_with_its_line():
    with pytest.raises(ValueError, match=r"failed at line .* expected a positive input"):
        ds.fit(lambda x, a: [a * math.log(v) for v in x], np.arange(999.0)[::-1], np.ones(999))


@pytest.mark.parametrize("gradient", ["auto", "finite"])
def test_a_model_that_overflows_at_ones(gradient):
    def planck(wavelength, A, T):
        return A / wavelength**5 / np.expm1(1.4388e-2 / (wavelength * T))

    wavelength = np.linspace(2e-7, 3e-6, 100)
    fit = ds.fit(planck, wavelength, planck(wavelength, 1.19e-16, 5778), gradient=gradient)
    assert values(fit) / [1.19e-16, 5778] == pytest.approx(1)


def test_a_model_with_no_slope_is_never_converged():
    with pytest.raises(ds.FitError, match="effect"):
        ds.fit(lambda x, a: np.floor(a * x), x, np.floor(3 * x) + 0.25, init={"a": 1})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["absolute", ds.Huber(6e-5)], ids=str)
def test_outliers_do_not_mislead_the_search(loss, seed):
    def edge(t, a, m, w, c):
        return a * scipy.special.erf((t - m) / w) + c

    t, rng = np.linspace(12.1, 12.9, 60), np.random.default_rng(seed)
    truth = {"a": -2e-3, "m": 12.43, "w": 0.05, "c": 2e-3}
    y = edge(t, **truth) + rng.normal(0, 4e-5, 60)
    y[rng.choice(60, 3, replace=False)] += 0.04
    problem = ds.Problem(edge, t, y, loss=loss)
    assert problem.fit().loss <= problem.loss(truth)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: 0.2 * abs(w).sum(),
        lambda w: 0.2 * abs(np.diff(w)).sum(),
        lambda w: 0.4 * np.linalg.norm(w[:2]) + 0.4 * np.linalg.norm(w[2:]),
    ],
    ids=["lasso", "fused", "groups"],
)
def test_a_penalty_of_ones_own_with_corners(penalty):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 4))
    y = X @ [1, 2, 0, 0.01] + rng.normal(size=100)
    simplex = scipy.optimize.minimize(
        lambda w: np.mean((X @ w - y) ** 2) + penalty(w),
        np.ones(4),
        method="Nelder-Mead",
        options={"xatol": 1e-9, "fatol": 1e-12, "maxiter": 10_000},
    )
    fit = ds.fit(lambda X, w: X @ w, X, y, init={"w": np.zeros(4)}, penalty=penalty)
    assert fit.loss <= simplex.fun * (1 + 1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_counts_whose_background_is_zero(seed):
    t = np.linspace(0, 100, 200)
    counts = np.random.default_rng(seed).poisson(50 * np.exp(-t / 5))
    without = sm.GLM(counts, sm.add_constant(t), sm.families.Poisson()).fit().params
    fit = ds.fit(decay, t, counts, loss="poisson")
    assert values(fit) == pytest.approx([np.exp(without[0]), -without[1], 0], abs=1e-3)
    assert np.isnan(fit.stderr["c"])


def test_errors_of_proportions_reflect_their_trials():
    rng = np.random.default_rng(0)
    dose, trials = rng.normal(size=2000), rng.integers(1, 30, 2000)
    hits = rng.binomial(trials, scipy.special.expit(0.3 + dose))
    known = sm.GLM(np.c_[hits, trials - hits], sm.add_constant(dose), sm.families.Binomial()).fit()
    fit = ds.fit(lambda x, a, b: a + b * x, dose, hits / trials, loss="logit", weights=trials)
    assert values(fit) == pytest.approx(known.params)
    assert errors(fit) == pytest.approx(known.bse, rel=0.1)


def test_an_idle_parameter_hides_no_redundancy():
    t, y = noisy_decay(100)
    assert np.isinf(errors(ds.fit(decay, 0 * t, y))).all()


def test_k_means_in_ones_own_words_finds_every_cluster():
    truth = 10.0 * np.arange(24).reshape(12, 2)
    X = np.repeat(truth, 50, 0) + np.random.default_rng(0).normal(size=(600, 2))
    fit = ds.fit(
        lambda X, C: ((X[:, None] - C) ** 2).sum(2).min(1), X, loss="model", init={"C": X[:12]}
    )
    assert np.sort(fit.params["C"], 0) == pytest.approx(X.reshape(12, 50, 2).mean(1))


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (lambda x, a, m, s, c: a * np.exp(-0.5 * ((x - m) / s) ** 2) + c, (0.2, 41.3, 1, 3)),
        (lambda x, a, w, phase: a * np.sin(w * x + phase), (0.05, 3.3, 1)),
    ],
    ids=["peak", "tone"],
)
def test_a_feature_that_no_sample_shows_needs_no_start(model, truth):
    x = np.linspace(0, 100, 400_000)
    noise = np.random.default_rng(0).normal(size=len(x))
    assert ds.fit(model, x, model(x, *truth) + noise).loss <= np.mean(noise**2)


def test_a_broad_wrong_valley_does_not_hold_the_search():
    def recovery(t, size, T1, flip):
        return abs(size * (1 - flip * np.exp(-t / T1)))

    t = np.linspace(50, 5000, 14)
    fit = ds.fit(recovery, t, recovery(t, 1400, 900, 1.9))
    assert abs(values(fit)) == pytest.approx([1400, 900, 1.9])
