"""Criteria, residuals, tables and comparisons, against statsmodels and SciPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from curves import decay, noisy_decay
from numpy.testing import assert_allclose

import downslope as ds

rng = np.random.default_rng(1)
FRAME = pd.DataFrame(
    {
        "x": rng.normal(5, 1, 80),
        "z": rng.normal(size=80),
        "g": rng.choice(list("abc"), 80),
        "w": rng.uniform(1, 4, 80),
    }
)
SCORE = FRAME.x - 5 + 0.5 * (FRAME.g == "b")
FRAME["y"] = SCORE + rng.normal(size=80)
FRAME["event"] = 1 * (SCORE + rng.logistic(size=80) > 0)
FRAME["n"] = rng.poisson(np.exp(SCORE))
FRAME["kind"] = np.digitize(FRAME.y, [-0.5, 0.7])


def glm(formula, family):
    return smf.glm(formula, FRAME, family=family).fit()


@pytest.mark.parametrize(
    ("formula", "weights", "theirs"),
    [
        ("y ~ linear(g, x)", None, smf.ols("y ~ g + x", FRAME)),
        ("y ~ linear(g, x)", "w", smf.wls("y ~ g + x", FRAME, weights=FRAME.w)),
        ("y ~ b*x", None, smf.ols("y ~ 0 + x", FRAME)),
        ("y ~ m[g] + b*x", None, smf.ols("y ~ 0 + g + x", FRAME)),
    ],
)
def test_least_squares_agrees_with_statsmodels(formula, weights, theirs):
    fit, theirs = ds.fit(formula, FRAME, weights=weights), theirs.fit()
    assert_allclose(
        [fit.dof, fit.r_squared, fit.deviance, fit.log_likelihood, fit.aic, fit.bic],
        [theirs.df_resid, theirs.rsquared, theirs.ssr, theirs.llf, theirs.aic, theirs.bic],
    )
    assert_allclose(fit.residuals(), theirs.resid, atol=1e-8)
    assert_allclose(fit.table["p"], theirs.pvalues, rtol=1e-5)
    assert_allclose(list(fit.confint(0.9).values()), theirs.conf_int(0.1))
    assert_allclose(fit.correlation, theirs.cov_params() / np.outer(theirs.bse, theirs.bse))


@pytest.mark.parametrize(
    ("formula", "loss", "family"),
    [
        ("event ~ linear(g, x)", "logit", sm.families.Binomial()),
        ("event ~ expit(linear(g, x))", "bernoulli", sm.families.Binomial()),
        ("n ~ linear(g, x)", "log_poisson", sm.families.Poisson()),
        ("n ~ exp(linear(g, x))", "poisson", sm.families.Poisson()),
    ],
)
def test_likelihoods_agree_with_statsmodels(formula, loss, family):
    fit, theirs = ds.fit(formula, FRAME, loss=loss), glm(formula.split()[0] + " ~ g + x", family)
    assert_allclose(
        [fit.dof, fit.deviance, fit.log_likelihood, fit.aic, fit.bic],
        [theirs.df_resid, theirs.deviance, theirs.llf, theirs.aic, theirs.bic_llf],
    )
    assert fit.r_squared is None
    assert_allclose(fit.table["p"], theirs.pvalues, rtol=1e-3)
    for kind in ("response", "pearson", "deviance"):
        assert_allclose(fit.residuals(kind=kind), getattr(theirs, f"resid_{kind}"), atol=1e-5)


def test_softmax_agrees_with_statsmodels():
    fit = ds.fit("kind ~ linear(x)", FRAME, loss="softmax")
    theirs = smf.mnlogit("kind ~ x", FRAME).fit(disp=0)
    assert_allclose([fit.dof, fit.aic, fit.bic], [theirs.df_resid, theirs.aic, theirs.bic])
    assert_allclose(fit.residuals().sum(1), 0, atol=1e-12)


def test_error_bars_give_the_normal_likelihood():
    t, y = noisy_decay()
    sigma = 0.02 + 0.03 * t
    fit = ds.fit(decay, t, y, sigma=sigma)
    assert fit.log_likelihood == pytest.approx(
        scipy.stats.norm.logpdf(y, fit.predict(t), sigma).sum()
    )
    assert fit.deviance == pytest.approx(fit.chi_square)


def test_a_large_offset_costs_r_squared_no_digits():
    fits = [ds.fit("y ~ linear(x)", FRAME.assign(y=FRAME.y + by)) for by in (0, 1e8)]
    assert fits[1].r_squared == pytest.approx(fits[0].r_squared, rel=1e-6)


def test_what_has_no_meaning_is_none():
    fit = ds.fit("y ~ linear(x)", FRAME, loss="absolute")
    assert [fit.r_squared, fit.deviance, fit.log_likelihood, fit.aic, fit.bic] == [None] * 5
    assert (fit.dof, fit.residuals().shape, fit.residuals(kind="pearson")) == (78, (80,), None)
    assert ds.fit("y ~ linear(x)", FRAME, penalty=ds.L2(0.1)).aic is None


def test_a_fixed_parameter_has_no_width_no_test_and_no_cost():
    t, y = noisy_decay()
    fit = ds.fit(decay, t, y, fixed={"k": 1.3})
    assert list(fit.table) == ["name", "value", "stderr", "low", "high", "p"]
    assert fit.confint()["k"] == (1.3, 1.3)
    assert np.isnan(fit.table["p"]).tolist() == [False, True, False]
    assert fit.dof == len(t) - 2


def test_criteria_survive_saving_and_residuals_take_the_rows(tmp_path):
    ds.fit("y ~ linear(g, x)", FRAME, weights="w").save(tmp_path / "a.fit")
    fit = ds.fit("y ~ linear(g, x)", FRAME, weights="w")
    for other in (pickle.loads(pickle.dumps(fit)), ds.load(tmp_path / "a.fit")):
        assert (other.r_squared, other.aic) == (fit.r_squared, fit.aic)
        assert_allclose(other.residuals(data=FRAME), fit.residuals())
        assert_allclose(
            other.residuals(FRAME[:3], kind="pearson"), fit.residuals(kind="pearson")[:3]
        )
        with pytest.raises(ValueError, match="give `data`"):
            other.residuals()


def test_rows_that_changed_after_the_fit_give_no_criteria():
    t, y = (each.copy() for each in noisy_decay())
    fit = ds.fit(decay, t, y)
    y += 1
    assert "Goodness" not in str(fit)
    with pytest.raises(ValueError, match="changed after the fit"):
        _ = fit.r_squared


def test_nested_fits_get_the_f_test():
    formulas = ["x", "x, g", "x, g, z"]
    table = ds.compare(*(ds.fit(f"y ~ linear({each})", FRAME) for each in formulas)).table
    theirs = [smf.ols("y ~ " + each.replace(",", " +"), FRAME).fit() for each in formulas]
    assert_allclose(table["aic"], [each.aic for each in theirs])
    for at in (1, 2):
        expected = theirs[at].compare_f_test(theirs[at - 1])[:2]
        assert_allclose([table["statistic"][at], table["p"][at]], expected)


def test_nested_likelihoods_get_the_likelihood_ratio_test():
    fits = [ds.fit(f"event ~ linear({each})", FRAME, loss="logit") for each in ("x, g", "x")]
    large, small = (glm(f"event ~ {each}", sm.families.Binomial()) for each in ("x + g", "x"))
    comparison = ds.compare(*fits)
    expected = scipy.stats.chi2.sf(small.deviance - large.deviance, 2)
    assert comparison.table["p"][1] == pytest.approx(expected)
    assert "likelihood-ratio test on 2" in str(comparison)


@pytest.mark.parametrize("small", ["y ~ linear(z)", "y ~ a + b*sin(x)"])
def test_models_that_are_not_nested_get_no_test(small):
    comparison = ds.compare(ds.fit(small, FRAME), ds.fit("y ~ linear(x, g)", FRAME))
    assert np.isnan(comparison.table["p"]).all()
    assert "neither model is a case of the other" in str(comparison)


@pytest.mark.parametrize("other", [FRAME[1:], FRAME.assign(y=FRAME.y + 1e-3)])
def test_fits_of_different_rows_are_refused(other):
    with pytest.raises(ValueError, match="different rows"):
        ds.compare(ds.fit("y ~ linear(x)", FRAME), ds.fit("y ~ linear(x, z)", other))


def test_the_likelihood_of_an_exact_fit_follows_from_its_loss():
    t = np.linspace(0, 5, 30)
    fit = ds.fit(lambda t, a, k: a * np.exp(-k * t), t, 2 * np.exp(-t), init={"a": 1, "k": 0.5})
    with np.errstate(divide="ignore"):
        assert fit.log_likelihood == pytest.approx(-15 * (np.log(2 * np.pi * fit.loss) + 1))
