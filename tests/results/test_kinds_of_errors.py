"""Trials, exposures, overdispersion, sandwiches and clusters, against statsmodels and iminuit."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from curves import errors, values
from numpy.testing import assert_allclose

import downslope as ds

rng = np.random.default_rng(3)
ROWS = 240
FRAME = pd.DataFrame(
    {
        "x": rng.normal(size=ROWS),
        "g": rng.choice(list("abc"), ROWS),
        "school": rng.integers(0, 30, ROWS),
        "n": rng.integers(5, 40, ROWS),
        "w": rng.uniform(0.5, 4, ROWS),
    }
)
SCORE = 0.5 * FRAME.x + 0.4 * (FRAME.g == "b")
FRAME["y"] = SCORE + rng.normal(size=30)[FRAME.school] + rng.normal(size=ROWS) / FRAME.w**0.5
FRAME["k"] = rng.binomial(FRAME.n, scipy.special.expit(SCORE))
FRAME["event"] = 1 * (SCORE + rng.logistic(size=ROWS) > 0)
FRAME["events"] = rng.poisson(FRAME.w * np.exp(SCORE + 1))
FRAME["bursts"] = 4 * rng.poisson(np.exp(SCORE + 1))
FRAME["share"], FRAME["rate"] = FRAME.k / FRAME.n, FRAME.events / FRAME.w
BINOMIAL, POISSON = sm.families.Binomial(), sm.families.Poisson()


@pytest.mark.parametrize(
    ("target", "keywords"),
    [("k", {"trials": "n"}), ("k", {"trials": FRAME.n.to_numpy()}), ("share", {"weights": "n"})],
)
def test_trials_give_the_binomial_likelihood(target, keywords):
    fit = ds.fit(f"{target} ~ linear(g, x)", FRAME, loss="logit", **keywords)
    # A family remembers its trials, so this fit gets its own.
    theirs = smf.glm("k + I(n - k) ~ g + x", FRAME, family=sm.families.Binomial()).fit()
    assert_allclose(values(fit), theirs.params, rtol=1e-5)
    assert_allclose(errors(fit), theirs.bse, rtol=1e-5)
    assert_allclose([fit.deviance, fit.aic], [theirs.deviance, theirs.aic])
    assert "weights as trials" in str(fit)


def test_a_two_by_two_table_has_errors():
    table = {"x": [0, 1], "share": [0.2, 0.35], "n": [200, 200]}
    fit = ds.fit("share ~ a + b*x", table, weights="n", loss="logit")
    assert fit.stderr["b"] == pytest.approx((1 / 40 + 1 / 160 + 1 / 70 + 1 / 130) ** 0.5)


def test_rounded_proportions_are_still_trials():
    rounded = FRAME.assign(share=FRAME.share.round(4))
    fits = [ds.fit("share ~ linear(x)", x, weights="n", loss="logit") for x in (FRAME, rounded)]
    assert_allclose(*map(errors, fits), rtol=1e-4)


def test_exposures_give_the_poisson_likelihood():
    fit = ds.fit("rate ~ linear(g, x)", FRAME, weights="w", loss="log_poisson")
    theirs = smf.glm("events ~ g + x", FRAME, family=POISSON, exposure=FRAME.w).fit()
    assert_allclose(errors(fit), theirs.bse, rtol=1e-5)
    assert_allclose([fit.deviance, fit.log_likelihood], [theirs.deviance, theirs.llf])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trials": 6}, r"k has \d+ successes out of 6 trials at row"),
        ({"trials": "w"}, "w must be a whole number of trials"),
        ({"trials": "n", "loss": "poisson"}, "exposure as weights"),
        ({"trials": "n", "errors": "clustered"}, "ds.Clustered"),
        ({"trials": "n", "errors": ds.Clustered("schol")}, "school"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises((ValueError, KeyError), match=message):
        ds.fit("k ~ linear(x)", FRAME, **{"loss": "logit"} | keywords)


@pytest.mark.parametrize("weights", ["w", "n"])
def test_sampling_weights_get_the_sandwich_at_any_scale(weights):
    fit, scaled = (
        ds.fit("event ~ linear(x)", FRAME, weights=each * FRAME[weights], loss="logit")
        for each in (1, 1000)
    )
    model = smf.glm("event ~ x", FRAME, family=BINOMIAL, var_weights=FRAME[weights])
    assert_allclose(errors(fit), model.fit(cov_type="HC0").bse, rtol=0.02)
    assert_allclose(errors(fit), errors(scaled), rtol=1e-6)
    assert "sampling weights" in str(fit)


def test_overdispersion_widens_the_errors_and_is_reported():
    model = smf.glm("bursts ~ g + x", FRAME, family=POISSON)
    fit, classical = (
        ds.fit("bursts ~ linear(g, x)", FRAME, loss="log_poisson", errors=kind)
        for kind in ("auto", "classical")
    )
    assert_allclose(errors(fit), model.fit(scale="X2").bse, rtol=1e-5)
    assert_allclose(errors(classical), model.fit().bse, rtol=1e-5)
    assert "overdispersed" in str(fit)
    assert "overdispersed" not in str(classical)


def test_overdispersion_that_grows_with_the_mean_gets_the_sandwich():
    x = np.linspace(-2, 3, 400)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 + x) * rng.gamma(4, 1 / 4, 400))})
    fit = ds.fit("y ~ linear(x)", table, loss="log_poisson")
    theirs = smf.glm("y ~ x", table, family=POISSON).fit(cov_type="HC0")
    assert_allclose(errors(fit), theirs.bse, rtol=0.03)


def test_a_stray_count_in_an_empty_tail_is_not_overdispersion():
    x = np.arange(60.0)
    y = np.round(400 * np.exp(-x / 4))
    y[-1] = 1
    assert "overdispersed" not in str(ds.fit("y ~ linear(x)", {"x": x, "y": y}, loss="log_poisson"))


@pytest.mark.parametrize(
    ("formula", "loss"),
    [("y ~ linear(g, x)", "log_poisson"), ("y ~ exp(linear(g, x))", "poisson")],
)
@pytest.mark.parametrize("empty", ["a", "c"])
@pytest.mark.filterwarnings("ignore::downslope.UnboundedWarning")
def test_a_level_with_no_events_leaves_the_other_errors(formula, loss, empty):
    frame = FRAME.assign(y=np.random.default_rng(0).poisson(np.exp(SCORE)) * (FRAME.g != empty))
    fit = ds.fit(formula, frame, loss=loss)
    theirs = smf.glm("y ~ g + x", frame[frame.g != empty], family=POISSON).fit()
    assert fit.table["stderr"][-1] == pytest.approx(theirs.bse["x"], rel=1e-3)
    assert not (fit.table["stderr"] < 1e3).all()
    new = pd.DataFrame({"g": ["b"], "x": [0.5]})
    limits = np.ravel(fit.interval(new))
    expected = theirs.get_prediction(new).conf_int()[0]
    assert_allclose(np.exp(limits) if loss == "log_poisson" else limits, expected, rtol=1e-3)


def test_a_rate_of_zero_leaves_the_other_rates_errors():
    table = {"g": list("aaabbbccc"), "y": [4, 6, 5, 0, 0, 0, 9, 12, 9]}
    fit = ds.fit("y ~ rate[g]", table, loss="poisson", init={"rate": 1})
    assert_allclose(fit.stderr["rate"], [15**0.5 / 3, np.nan, 30**0.5 / 3], rtol=1e-4)
    assert "at its limit" in str(fit)


@pytest.mark.parametrize(
    ("formula", "loss", "family"),
    [
        ("event ~ expit(linear(x))", "bernoulli", BINOMIAL),
        ("k ~ exp(linear(x))", "poisson", POISSON),
    ],
)
def test_limits_of_probabilities_and_rates_stay_in_range(formula, loss, family):
    few, new = FRAME[:25], pd.DataFrame({"x": [-9.0, 0, 9]})
    fit = ds.fit(formula, few, loss=loss, errors="classical")
    theirs = smf.glm(formula.split()[0] + " ~ x", few, family=family).fit()
    assert_allclose(
        np.transpose(fit.interval(new)), theirs.get_prediction(new).conf_int(), rtol=1e-4
    )
    assert (fit.interval(new, kind="prediction").low >= 0).all()


def test_a_prediction_interval_uses_the_new_rows_weight():
    few = FRAME[:20]
    ds.fit("y ~ a + b*x", few)
    theirs = smf.wls("y ~ x", few, weights=few.w).fit().get_prediction(FRAME, weights=FRAME.w)
    for _ in range(2):
        named = ds.fit("y ~ a + b*x", few, weights="w").interval(FRAME, kind="prediction")
        assert_allclose(np.transpose(named), theirs.conf_int(obs=True))
    fit = ds.fit("y ~ a + b*x", few, weights=few.w.to_numpy())
    assert_allclose(fit.interval(FRAME, kind="prediction", weights=FRAME.w), named)
    with pytest.raises(ValueError, match="differ in their weights"):
        fit.interval(FRAME, kind="prediction")


def test_the_sandwich_is_hc2_with_fewer_degrees_of_freedom_for_a_small_level():
    frame = FRAME.assign(g=np.where(np.arange(ROWS) < 5, "small", "large"))
    fit = ds.fit("y ~ m[g]", frame, errors="sandwich")
    assert_allclose(errors(fit), smf.ols("y ~ 0 + g", frame).fit(cov_type="HC2").bse)
    exact = scipy.stats.ttest_1samp(frame.y[:5], 0).confidence_interval()
    assert np.ptp(fit.confint()["m[small]"]) == pytest.approx(np.ptp(exact), rel=0.02)


def test_a_level_with_one_row_borrows_the_others_variance():
    frame = FRAME.assign(g=np.where(np.arange(ROWS) < 1, "one", "rest"))
    fit = ds.fit("y ~ m[g]", frame, errors="sandwich")
    assert fit.stderr["m"][0] == pytest.approx(frame.y[1:].std())


def test_an_extended_likelihood_has_the_errors_of_minuit():
    def loss(t, n=300, tau=1):
        return n / 400 - np.log(n / tau) + t / tau

    t, init = np.random.default_rng(0).exponential(2, 400), {"n": 300, "tau": 1}
    fit, classical = (
        ds.fit(loss, t, loss="model", init=init, errors=x) for x in ("auto", "classical")
    )
    assert_allclose(errors(classical), [20, t.mean() / 20], rtol=1e-4)
    assert fit.stderr["n"] == pytest.approx(20, rel=1e-3)
    assert fit.stderr["tau"] == pytest.approx(t.mean() / 20, rel=0.15)
    assert classical.log_likelihood == pytest.approx(-400 * classical.loss)
    assert fit.log_likelihood is None


@pytest.mark.parametrize("scale", [1e-4, 30])
def test_a_model_loss_that_is_no_likelihood_gets_the_sandwich(scale):
    x = scale * np.random.default_rng(0).normal(size=300)
    fit = ds.fit(lambda x, m: (x - m) ** 2, x, loss="model", init={"m": 0})
    assert fit.stderr["m"] == pytest.approx(scipy.stats.sem(x))


def test_too_few_rows_beyond_a_quantile_give_no_errors():
    fit = ds.fit("y ~ linear(x)", FRAME[:12], loss=ds.Quantile(0.9))
    assert np.isnan(errors(fit)).all()
    assert "too few rows lie beyond the 0.9 quantile" in str(fit)


def test_quantile_errors_on_engels_data_are_near_the_bootstraps():
    frame = sm.datasets.engel.load_pandas().data
    for q, bootstrap in [(0.1, 0.046), (0.5, 0.035), (0.9, 0.026)]:
        fit = ds.fit("foodexp ~ linear(income)", frame, loss=ds.Quantile(q))
        assert fit.stderr["income"] == pytest.approx(bootstrap, rel=0.5 if q == 0.9 else 0.15)


@pytest.mark.parametrize(
    ("target", "keywords", "peer"),
    [
        ("y", {}, smf.ols),
        ("y", {"weights": "w"}, lambda *args: smf.wls(*args, weights=FRAME.w)),
        ("event", {"loss": "logit"}, smf.logit),
        ("events", {"loss": "log_poisson"}, smf.poisson),
    ],
)
def test_clustered_errors_agree_with_statsmodels(target, keywords, peer):
    fit = ds.fit(f"{target} ~ linear(g, x)", FRAME, errors=ds.Clustered("school"), **keywords)
    theirs = peer(f"{target} ~ g + x", FRAME).fit(
        cov_type="cluster", cov_kwds={"groups": FRAME.school}, use_t=True, disp=0
    )
    assert_allclose(fit.covariance, theirs.cov_params(), rtol=1e-5)
    assert_allclose(list(fit.confint().values()), theirs.conf_int(), rtol=1e-4)
    assert "clustered, from 30 clusters" in str(fit)


def test_clustered_errors_from_files_dask_problems_and_saved_fits(tmp_path):
    frame = FRAME[["y", "x"]].assign(school="s" + FRAME.school.astype(str))
    formula, kind = "y ~ linear(x)", ds.Clustered("school")
    plain, fit = ds.fit(formula, frame), ds.fit(formula, frame, errors=kind)
    assert errors(fit)[0] > 1.5 * errors(plain)[0]
    frame.to_csv(tmp_path / "a.csv", index=False)
    fit.save(tmp_path / "a.fit")
    loaded = ds.load(tmp_path / "a.fit")
    for other in (
        ds.fit(formula, tmp_path / "a.csv", errors=kind),
        ds.fit(formula, dd.from_pandas(frame, npartitions=5), errors=kind),
        ds.Problem(formula, frame).fit(errors=kind),
        loaded,
        loaded.resume(frame),
    ):
        assert_allclose(other.table["low"], fit.table["low"], rtol=1e-6)
    everything = ds.fit("y ~ linear(...)", frame, errors=kind)
    assert list(everything.params) == list(fit.params)
    with pytest.raises(ValueError, match="at least two clusters"):
        ds.fit(formula, frame.assign(school=1), errors=kind)


@pytest.mark.parametrize(
    ("target", "keywords"),
    [
        ("k", {"loss": "logit", "trials": "n"}),
        ("rate", {"loss": "log_poisson", "weights": "w"}),
        ("bursts", {"loss": "log_poisson"}),
        ("y", {"errors": ds.Clustered("school")}),
        ("y", {"loss": "absolute"}),
    ],
)
def test_fit_each_gives_the_errors_of_fit(target, keywords):
    fits = ds.fit_each(f"{target} ~ a + b*x", FRAME, by="g", **keywords)
    for at, (key, rows) in enumerate(FRAME.groupby("g")):
        alone = ds.fit(f"{target} ~ a + b*x", rows, **keywords)
        assert fits.stderr["b"][at] == pytest.approx(alone.stderr["b"], rel=1e-3)
        assert_allclose(fits[key].table["low"], alone.table["low"], rtol=1e-3)
