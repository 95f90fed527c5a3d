"""Gamma, Tweedie and negative binomial regression, against statsmodels and SciPy."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from public_data import FOLDER
from scipy import special, stats

import downslope as ds

LOG = sm.families.links.Log()
FAMILIES = {
    "gamma": ("gamma", sm.families.Gamma(LOG)),
    "amount": (ds.Tweedie(1.5), sm.families.Tweedie(LOG, 1.5)),
    "count": ("negative_binomial", None),
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "g": rng.choice(["a", "b"], 400)})
    mean = np.exp(1 + 0.5 * frame.x + 0.3 * (frame.g == "b"))
    frame["gamma"], frame["count"] = rng.gamma(3, mean / 3), rng.poisson(rng.gamma(2, mean / 2))
    frame["amount"] = rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))
    frame["w"] = rng.uniform(0.5, 2, 400)
    return frame


def fit(formula, data, loss, **options):
    return ds.fit(formula, data, loss=loss, **{"engine": "numpy"} | options)


def reference(formula, data, family, **options):
    if family is None:
        model = smf.negativebinomial(formula, data, **options)
        return model.fit(model.fit(disp=False, maxiter=500).params, method="newton", disp=False)
    return smf.glm(formula, data, family=family, **options).fit(tol=1e-12)


def assert_agrees(found, expected, errors=1e-5, within=1e-4):
    """`within` is in standard errors. statsmodels names a level `g[T.b]`."""
    names = {x.replace("[T.", "[").replace("Int", "int"): x for x in expected.params.index}
    theirs = [names[name] for name in found.params]
    distances = ([*found.params.values()] - expected.params[theirs]) / expected.bse[theirs]
    assert abs(distances).max() < within
    stderr = expected.bse.copy()
    if "alpha" in stderr:  # Ours are those at the estimate of alpha.
        stderr[:-1] = (
            np.diag(np.linalg.inv(-expected.model.hessian(expected.params.values)[:-1, :-1])) ** 0.5
        )
    assert_allclose([*found.stderr.values()], stderr[theirs], rtol=errors)
    assert found.log_likelihood == pytest.approx(expected.llf, rel=1e-7)
    assert found.aic == pytest.approx(expected.aic, rel=1e-7)
    dispersion = expected.params.get("alpha", expected.scale)
    assert found.dispersion == pytest.approx(dispersion, rel=1e-5)


@pytest.mark.parametrize("y", FAMILIES)
def test_a_family_agrees_with_statsmodels_on_every_kind_of_data(table, y, tmp_path):
    loss, family = FAMILIES[y]
    expected, formula = reference(f"{y} ~ x + g", table, family), f"{y} ~ exp(linear(x, g))"
    table.to_csv(tmp_path / "t.csv", index=False)
    for data in (table, tmp_path / "t.csv", dd.from_pandas(table, 2)):
        found = fit(formula, data, loss)
        assert_agrees(found, expected)
    found.save(tmp_path / "a.fit")
    loaded = ds.load(tmp_path / "a.fit")
    assert loaded.dispersion == found.dispersion
    assert_allclose(
        loaded.interval(table[:3], kind="prediction"), found.interval(table[:3], kind="prediction")
    )
    assert loaded.resume(table).params == pytest.approx(found.params, rel=1e-5)


@pytest.mark.parametrize("y", FAMILIES)
def test_other_ways_to_fit_agree(table, y):
    loss, formula = FAMILIES[y][0], f"{y} ~ exp(linear(x))"
    expected = fit(formula, table, loss)
    by_hand = fit(formula, table, loss, method=ds.SGD(0.2, epochs=150, batch_size=400))
    assert by_hand.params == pytest.approx(expected.params, rel=1e-4)
    each = ds.fit_each(formula, table, by="g", loss=loss)["b"]
    alone = fit(formula, table[table.g == "b"], loss)
    assert each.params == pytest.approx(alone.params, rel=1e-5)
    assert each.stderr == pytest.approx(alone.stderr, rel=1e-5)
    estimator = ds.LinearRegressor(loss).fit(table[["x"]], table[y])
    assert_allclose(estimator.predict(table[["x"]]), expected.predict(table), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("y", ["gamma", "amount"])
def test_the_unit_of_y_moves_only_the_intercept(table, y, scale):
    plain, scaled = (fit(f"{y}*{x} ~ exp(linear(x))", table, FAMILIES[y][0]) for x in (1, scale))
    assert scaled.params["x"] == pytest.approx(plain.params["x"], rel=1e-6)
    assert scaled.stderr == pytest.approx(plain.stderr, rel=1e-5)


@pytest.mark.filterwarnings("ignore:The .* link function")
def test_other_links_and_weights(table):
    family, near = sm.families.Gamma(), table[table.x < 1.5]
    assert_agrees(fit("gamma ~ 1/linear(x)", near, "gamma"), reference("gamma ~ x", near, family))
    expected = reference("gamma ~ x", table, FAMILIES["gamma"][1], var_weights=table.w)
    assert_agrees(fit("gamma ~ exp(linear(x))", table, "gamma", weights="w"), expected)


@pytest.mark.parametrize("right", ["w*exp(linear(x))", "exp(linear(x) + log(w))"])
def test_an_exposure_is_a_factor_or_an_offset(table, right):
    expected = reference("count ~ x", table, None, exposure=table.w)
    assert_agrees(fit(f"count ~ {right}", table, "negative_binomial"), expected)


def test_counts_that_scatter_little_get_poissons_fit(table):
    even = table.assign(count=np.rint(np.exp(1 + table.x / 2)))
    found = fit("count ~ exp(linear(x))", even, "negative_binomial")
    assert found.dispersion == 0
    assert found.params == pytest.approx(fit("count ~ linear(x)", even, "log_poisson").params)


@pytest.mark.parametrize("y", FAMILIES)
def test_prediction_intervals_hold_the_rows(table, y):
    found = fit(f"{y} ~ exp(linear(x, g))", table, FAMILIES[y][0])
    low, high = found.interval(table, 0.9, "prediction")
    assert (table[y] < low).mean() < 0.08
    assert 0.02 < (table[y] > high).mean() < 0.08


def test_a_given_alpha_is_kept(table):
    found = fit("count ~ exp(linear(x))", table, ds.NegativeBinomial(2.0))
    expected = reference("count ~ x", table, sm.families.NegativeBinomial(alpha=2.0))
    assert_allclose([*found.params.values()], expected.params, rtol=1e-6)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 10**5), st.floats(1e-3, 1e5), st.floats(1e-4, 1e3))
def test_the_negative_binomial_density_is_scipys(count, mean, alpha):
    found = ds.NegativeBinomial(alpha).log_density(np.float64(mean), np.float64(count), 1.0)
    expected = stats.nbinom.logpmf(count, 1 / alpha, 1 / (1 + alpha * mean))
    assert found == pytest.approx(expected, rel=1e-7, abs=1e-8)


@pytest.mark.skipif(not FOLDER.exists(), reason="The public tables are absent.")
@pytest.mark.parametrize(
    ("name", "y", "terms", "kind"),
    [
        ("diamonds", "price", ["carat", "cut", "color"], "gamma"),
        ("randhie", "mdvis", ["lncoins", "idp", "disea"], "amount"),
        ("randhie", "mdvis", ["lncoins", "idp", "disea"], "count"),
    ],
)
def test_public_tables(name, y, terms, kind):
    data, (loss, family) = pd.read_parquet(FOLDER / "tables" / f"{name}.parquet"), FAMILIES[kind]
    found = ds.fit(f"{y} ~ exp(linear({', '.join(terms)}))", data, loss=loss)
    expected = reference(f"{y} ~ {' + '.join(terms)}", data, family)
    assert_agrees(found, expected, errors=1e-4, within=1e-2)


def test_targets_outside_the_range_are_refused(table):
    fit("y ~ exp(linear(x))", {"x": table.x.values, "y": np.ceil(table.gamma.values)}, "gamma")
    with pytest.raises(ValueError, match=r"y must be positive for the gamma loss.*row"):
        fit("y ~ exp(linear(x))", {"x": table.x.values, "y": np.ceil(table.amount.values)}, "gamma")
    with pytest.raises(ValueError, match="must not be negative"):
        fit("x ~ exp(linear(w))", table, ds.Tweedie(1.5))
    with pytest.raises(ValueError, match="must be positive"):
        ds.LinearRegressor("gamma").fit(table[["x"]], table.amount)
    with pytest.raises(ValueError, match="1 or more"):
        ds.Tweedie(0.5)


def test_an_identity_link_is_fitted_and_pointed_out(table):
    found = fit("count ~ linear(g)", table, "poisson")
    assert found.params["intercept"] == pytest.approx(table["count"][table.g == "a"].mean())
    assert 'loss="log_poisson"' in str(found)
    assert "exp(linear(...))" in str(fit("gamma ~ linear(g)", table, "gamma"))
    assert "identity" not in str(fit("count ~ exp(linear(g))", table, "poisson"))


@pytest.mark.parametrize("power", [1.02, 1.2, 1.5, 1.8, 1.99])
def test_the_tweedie_density_is_a_poisson_mixture_of_gamma_laws(power):
    shape, y = (2 - power) / (power - 1), np.full(200, 1.7)
    rate = np.geomspace(1e-3, 300, len(y))
    precision = rate * (2 - power) / y ** (2 - power)
    count = np.arange(1, 500)[:, None]
    amounts = stats.gamma.logpdf(y, count * shape, scale=y / rate / shape)
    expected = special.logsumexp(stats.poisson.logpmf(count, rate) + amounts, 0)
    found = ds.Tweedie(power).log_density(y, y, precision)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)
