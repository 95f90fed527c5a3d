import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm

import downslope as ds
from downslope.plot.scales import suits_log_x, suits_log_y

RNG = np.random.default_rng(1)
DOSES = np.repeat(np.r_[0, np.logspace(-9, -3, 7)], 2)
WELLS = {
    "t": np.tile(np.arange(6.0), 11),
    "well": np.repeat([f"${i:02}^$" for i in range(11)], 6),
    "heat": np.full(66, 37.0),
    "u": RNG.normal(size=66),
    "salt": np.repeat([0, 1, 5.0], 22),
    "y": np.tile(np.arange(6.0), 11) + RNG.normal(size=66),
}


def residuals_in(ax):
    return ax.figure.axes[1].collections[0].get_offsets()[:, 1]


@pytest.mark.parametrize(
    ("x", "is_log"),
    [
        (DOSES, True),
        (2.0 ** np.arange(8), True),
        (np.arange(1000.0), False),
        (RNG.uniform(0, 1, 1000), False),
        (RNG.exponential(1, 1000), False),
        (np.r_[-1, DOSES], False),
    ],
)
def test_which_columns_get_a_log_axis(x, is_log):
    assert suits_log_x(x) is is_log


def test_noise_about_zero_keeps_y_linear():
    decay = np.exp(-np.linspace(0, 10, 50))
    assert suits_log_y(decay * RNG.lognormal(0, 0.1, 50), decay)
    assert not suits_log_y(decay + RNG.normal(0, 0.01, 50), decay)


def test_a_dose_response_curve_keeps_its_control(named):
    table = {"d": DOSES, "y": 100 / (1 + DOSES / 1e-6) + RNG.normal(0, 3, len(DOSES))}
    fit = ds.fit("y ~ top / (1 + d/ec)", table)
    ax = fit.plot()
    assert (ax.get_xscale(), ax.get_yscale()) == ("symlog", "linear")
    assert ax.get_xlim()[0] < 0
    assert np.histogram(named(ax, "fit")[:, 0], np.logspace(-9, -3, 7))[0].min() > 40
    assert fit.plot({name: x[2:] for name, x in table.items()}).get_xscale() == "log"
    assert fit.plot(logx=False).get_xscale() == "linear"
    assert fit.plot(logy=True).get_yscale().endswith("log")


def test_eleven_groups_and_a_constant_column_get_panels():
    fit = ds.fit("y ~ a[well] + b*t*heat", WELLS)
    axes = fit.plot()
    assert [ax.get_title() for ax in axes] == [f"well = ${i:02}^$" for i in range(11)]
    x, line = axes[3].lines[0].get_xydata().T
    np.testing.assert_allclose(line, fit.params["a"][3] + fit.params["b"] * 37 * x)
    np.testing.assert_array_equal(axes[3].collections[0].get_offsets()[:, 1], WELLS["y"][18:24])
    assert len(fit.plot(ax=plt.subplots()[1]).lines) == 11


def test_a_constant_column_is_no_axis(named):
    assert ds.fit("y ~ a[well]*heat", WELLS).plot().get_ylabel() == "predicted y"
    ax = ds.fit("y > 2.5 ~ a*heat + b*t", WELLS, loss="logit").plot()
    assert named(ax, "fit")[[0, -1], 0].tolist() == [0, 5]


def test_a_column_of_few_values_gets_a_curve_or_a_panel_for_each(legend):
    fit = ds.fit("y ~ linear(t, salt)", WELLS)
    names = ["salt = 0", "salt = 1", "salt = 5"]
    assert legend(fit.plot())[:3] == names
    assert [ax.get_title() for ax in fit.plot(by="salt")] == names


def test_x_holds_the_other_columns_at_their_medians():
    fit = ds.fit("y ~ linear(t, u, heat*u*u)", WELLS)
    t, u, y = WELLS["t"], WELLS["u"], WELLS["y"]
    reference = sm.OLS(y, np.c_[t**0, t, u, u * u]).fit()
    line = reference.params @ np.broadcast_arrays(1, t, np.median(u), np.median(u) ** 2)
    dots = fit.plot(x="t").collections[0].get_offsets()
    np.testing.assert_allclose(dots, np.c_[t, line + reference.resid], atol=1e-8)
    for keywords in ({"x": "tt"}, {"by": "well"}):
        with pytest.raises(ValueError, match="that the model uses"):
            fit.plot(**keywords)


def test_error_bars_on_both_axes_and_on_other_rows():
    table = {"x": [1, 2, 3, 4.0], "y": [2, 4.5, 5.5, 8], "s": [0.5, 0.4, 0.3, 0.2]}
    fit = ds.fit("y ~ a*x", table, sigma="s", sigma_x=0.1)
    for ax in (fit.plot(), fit.plot(table)):
        across, up = (np.ptp(x.get_segments(), axis=1) / 2 for x in ax.containers[0][2])
        np.testing.assert_allclose(np.c_[across[:, 0], up[:, 1]], np.c_[[0.1] * 4, table["s"]])
        assert (residuals_in(ax) ** 2).sum() == pytest.approx(fit.chi_square)
    assert not fit.plot({"x": [1, 2], "y": [2, 4]}).containers


def test_a_missing_cell_is_not_drawn():
    y = np.array([[1, 2], [2, np.nan], [3, 6.5]])
    fit = ds.fit(lambda x, w: x[:, None] * w, [1, 2, 3], y, init={"w": [1, 1]}, missing="drop")
    assert fit.plot().collections[1].get_offsets().tolist() == [[1, 2], [3, 6.5]]


def test_residuals_are_scaled_as_in_statsmodels():
    x, w = np.linspace(0, 3, 40), RNG.uniform(1, 9, 40)
    table = {"x": x, "n": RNG.poisson(np.exp(1 + x)), "y": x + RNG.normal(size=40) / w**0.5}
    counts = sm.GLM(table["n"], sm.add_constant(x), sm.families.Poisson()).fit()
    ax = ds.fit("n ~ linear(x)", table, loss="log_poisson").plot()
    np.testing.assert_allclose(residuals_in(ax), counts.resid_pearson, atol=1e-5)
    weighted = sm.WLS(table["y"], sm.add_constant(x), w).fit()
    ax = ds.fit("y ~ linear(x)", table, weights=w).plot()
    np.testing.assert_allclose(residuals_in(ax), weighted.resid_pearson, atol=1e-8)


def test_successes_out_of_trials_are_drawn_as_proportions(named):
    table = {"dose": 10.0 ** np.arange(5), "dead": [1, 3, 9, 16, 19]}
    ax = ds.fit("dead ~ a + b*log(dose)", table, loss="logit", trials=20).plot()
    shares = np.divide(table["dead"], 20)
    design = sm.add_constant(np.log(table["dose"]))
    reference = sm.GLM(shares, design, sm.families.Binomial(), var_weights=np.full(5, 20)).fit()
    assert ax.get_xscale() == "log"
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], shares)
    np.testing.assert_allclose(named(ax, "fit")[[0, -1], 1], reference.mu[[0, -1]], atol=1e-6)
    np.testing.assert_allclose(residuals_in(ax), reference.resid_pearson, atol=1e-5)


def test_correlated_errors_give_decorrelated_residuals():
    x, y = np.arange(6.0), RNG.normal(size=6)
    covariance = 0.8 ** abs(x[:, None] - x)
    ax = ds.fit(lambda x, a: a * x, x, y, sigma=covariance).plot()
    misses = sm.GLS(y, x, covariance).fit().resid
    expected = np.linalg.solve(np.linalg.cholesky(covariance), misses)
    np.testing.assert_allclose(residuals_in(ax), expected, atol=1e-7)
    assert len(ax.lines[0].get_xdata()) > 100  # The curve is not held to the rows.


def test_the_terms_of_a_sum(named):
    t = np.linspace(0, 3, 30)
    fit = ds.fit(lambda t, a, k, b, c: a * np.exp(-k * t) - (b * t - c), t, 2 * np.exp(-t) - t + 3)
    ax = fit.plot(terms=True)
    x = named(ax, "fit")[:, 0]
    for name, values in (("term 1: a, k", 2 * np.exp(-x)), ("term 2: b", -x), ("term 3: c", 3)):
        np.testing.assert_allclose(named(ax, name)[:, 1], values, atol=1e-6)
    with pytest.raises(ValueError, match="needs a model that is a sum"):
        ds.fit(lambda t, a: a * t, t, t).plot(terms=True)


def test_a_density_needs_none_of_its_constants(named):
    rows = RNG.normal(5, 2, 500)
    fit = ds.fit(lambda x, m, s: np.log(s) + ((x - m) / s) ** 2 / 2, rows, loss="model")
    ax = fit.plot()
    (x, line), normal = named(ax, "fit").T, scipy.stats.norm(rows.mean(), rows.std())
    width, share = np.diff(ax.patches[0].get_data().edges)[0], np.ptp(normal.cdf(x))
    np.testing.assert_allclose(line, 500 * width * normal.pdf(x) / share, rtol=2e-3)


def test_the_components_of_a_mixture_add_up(named):
    def mixture(x, f):
        return -np.log(f * np.exp(-x) + (1 - f) * np.exp(-x / 3) / 3)

    rows = RNG.exponential(RNG.choice([1, 3], 400))
    ax = ds.fit(mixture, rows, loss="model", init={"f": 0.5}).plot(terms=True)
    first, second, whole = (named(ax, x)[:, 1] for x in ("term 1: f", "term 2: f", "fit"))
    np.testing.assert_allclose(first + second, whole)


def test_the_profile_of_a_line_is_its_parabola(fit, points, named):
    reference = sm.OLS(points[1], sm.add_constant(points[0])).fit()
    (ax,) = ds.plot.profiles(fit, "a")
    x, rise = named(ax, "profile").T
    expected = ((x - reference.params[1]) / reference.bse[1]) ** 2
    np.testing.assert_allclose(rise, expected, atol=1e-4)
    assert named(ax, "95% limit")[0, 1] == pytest.approx(scipy.stats.f.ppf(0.95, 1, 198))


def test_the_bootstrap_shows_pairs_and_percentiles(fit):
    fits = fit.bootstrap(100)
    axes, pairs = fits.plot(), np.c_[*fits.params.values()]
    np.testing.assert_array_equal(axes[1, 0].collections[0].get_offsets(), pairs)
    limits = [line.get_xdata()[0] for line in axes[1, 1].lines]
    np.testing.assert_allclose(limits, np.percentile(pairs[:, 1], [2.5, 97.5]))
    assert ds.plot.bootstrap(fits, "b").shape == (1, 1)
    with pytest.raises(TypeError, match=r"fit\.bootstrap"):
        ds.plot.bootstrap(fit)
