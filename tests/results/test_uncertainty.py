"""Standard errors and intervals against statsmodels, SciPy and simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from curves import decay, errors, line, noisy_decay, values
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import downslope as ds

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": rng.normal(50, 5, 600), "g": rng.choice(list("abc"), 600), "w": rng.uniform(1, 4, 600)}
)
SCORE = (FRAME["x"] - 50) / 5 + 0.5 * (FRAME["g"] == "b")
FRAME["y"] = SCORE + rng.normal(size=600)
FRAME["event"] = 1 * (SCORE + rng.logistic(size=600) > 0)
FRAME["n"] = rng.poisson(np.exp(SCORE))
FRAME["kind"] = np.digitize(FRAME["y"], [-0.5, 0.7])


@pytest.mark.parametrize("kind", ["auto", "sandwich"])
@pytest.mark.parametrize(
    ("target", "keywords", "peer"),
    [
        ("y", {}, smf.ols),
        ("y", {"weights": "w"}, lambda *args: smf.wls(*args, weights=FRAME["w"])),
        ("event", {"loss": "logit"}, smf.logit),
        ("n", {"loss": "log_poisson"}, smf.poisson),
    ],
)
def test_errors_agree_with_statsmodels(target, keywords, peer, kind):
    fit = ds.fit(f"{target} ~ linear(g, x)", FRAME, errors=kind, **keywords)
    model = peer(f"{target} ~ g + x", FRAME)
    theirs = model.fit(disp=0)
    covariance = theirs.cov_params().to_numpy()
    if kind == "sandwich" and target == "y":
        covariance = theirs.cov_HC2
    elif kind == "sandwich":  # For a likelihood, statsmodels' HC2 leaves out the leverage.
        leverage = theirs.get_influence().hat_matrix_diag
        scores = model.score_obs(theirs.params) / np.sqrt(1 - leverage)[:, None]
        covariance = covariance @ scores.T @ scores @ covariance
    assert_allclose(values(fit), theirs.params, rtol=1e-6)
    assert_allclose(fit.covariance, covariance, rtol=1e-5)
    assert ("sandwich" if kind == "sandwich" else "classical") in str(fit)


def test_softmax_contrasts_agree_with_statsmodels():
    fit, theirs = (
        ds.fit("kind ~ linear(x)", FRAME, loss="softmax"),
        smf.mnlogit("kind ~ x", FRAME).fit(disp=0),
    )
    against_first = np.kron(np.eye(2), np.array([[-1, 1, 0], [-1, 0, 1]]))
    assert_allclose(against_first @ values(fit), theirs.params.to_numpy().ravel(), rtol=1e-6)
    spread = np.sqrt((against_first @ fit.covariance @ against_first.T).diagonal())
    assert_allclose(spread, theirs.bse.to_numpy().ravel(), rtol=1e-5)
    assert_allclose(fit.probability(FRAME), theirs.predict(FRAME), rtol=1e-6)


def test_robust_errors_are_near_statsmodels():
    quantile = ds.fit("y ~ linear(g, x)", FRAME, loss=ds.Quantile(0.7))
    assert_allclose(errors(quantile), smf.quantreg("y ~ g + x", FRAME).fit(0.7).bse, rtol=0.3)
    theirs = smf.rlm("y ~ g + x", FRAME, M=sm.robust.norms.HuberT()).fit()
    huber = ds.fit("y ~ linear(g, x)", FRAME, loss=ds.Huber(1.345 * theirs.scale))
    assert_allclose(values(huber), theirs.params, rtol=1e-4)
    assert_allclose(errors(huber), theirs.bse, rtol=0.2)  # Theirs assume one spread for all rows.


def test_intervals_agree_with_statsmodels():
    few = FRAME[:15]
    fit = ds.fit("y ~ linear(g, x)", few)
    theirs = smf.ols("y ~ g + x", few).fit().get_prediction(FRAME)
    assert_allclose(np.transpose(fit.interval(FRAME, 0.9)), theirs.conf_int(alpha=0.1))
    assert_allclose(np.transpose(fit.interval(FRAME, kind="prediction")), theirs.conf_int(obs=True))


def test_error_bars_set_the_scale():
    t, y = noisy_decay()
    sigma = 0.02 + 0.03 * t
    fit = ds.fit(decay, t, y, sigma=sigma)
    popt, pcov = curve_fit(decay, t, y, sigma=sigma, absolute_sigma=True)
    assert_allclose(fit.covariance, pcov, rtol=1e-4)
    assert fit.chi_square == pytest.approx(np.sum(((decay(t, *popt) - y) / sigma) ** 2))
    assert_allclose(
        errors(ds.fit(decay, t, y, sigma=sigma, weights=np.full(len(t), 7))), errors(fit)
    )


@pytest.mark.parametrize(
    ("loss", "rows", "runs"),
    [("squared", 12, 800), (ds.Huber(0.07), 200, 200), ("absolute", 200, 150)],
)
def test_intervals_cover_about_95_percent(loss, rows, runs):
    truth, hits = {"a": 2.5, "k": 1.3, "c": 0.5}, []
    at, rng = np.array([0.5, 2, 4.5]), np.random.default_rng(1)
    t, mean = np.linspace(0, 5, rows), decay(at, **truth)
    for _ in range(runs):
        fit = ds.fit(decay, t, decay(t, **truth) + rng.normal(0, 0.05, rows), init=truth, loss=loss)
        low, high = fit.interval(at)
        hits.append((low < mean) & (mean < high))
        if loss == "squared":
            (low, high), new = fit.interval(at, kind="prediction"), mean + rng.normal(0, 0.05, 3)
            hits.append((low < new) & (new < high))
    assert np.mean(hits) == pytest.approx(0.95, abs=0.02 if loss == "squared" else 0.04)


def test_no_error_on_a_bound_or_without_spare_rows():
    x = np.arange(1.0, 7)
    bounded = ds.fit(line, x, 2 * x + np.cos(3 * x), bounds={"a": (None, 1)})
    assert np.isnan(bounded.stderr["a"])
    assert bounded.stderr["b"] == pytest.approx(np.std(x + np.cos(3 * x), ddof=1) / 6**0.5)
    assert "on its upper bound" in str(bounded)
    assert np.isinf(errors(ds.fit(line, [1, 2], [3, 5]))).all()


def test_an_interval_where_the_data_says_nothing_is_infinite():
    x = np.arange(1.0, 7)
    fit = ds.fit("y ~ linear(u, v)", {"u": x, "v": 2 * x, "y": x + np.cos(3 * x)})
    low, high = fit.interval({"u": [3, 3], "v": [6, 0]})
    assert np.isfinite([low[0], high[0]]).all()
    assert (low[1], high[1]) == (-np.inf, np.inf)
