import numpy as np
import odrpack
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose

import downslope as ds
from downslope.problem.rows.error_bars import error_bars

# Pearson's data with York's weights.
X = np.array([0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4])
Y = np.array([5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5])
BAR_X = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1]) ** -0.5
BAR_Y = np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500]) ** -0.5


def numbers(fit):
    return [*fit.params.values(), *fit.stderr.values()]


def lmfits_numbers(peer):
    return [getattr(x, what) for what in ("value", "stderr") for x in peer.params.values()]


def line(x, a, b):
    return a + b * x


def pair(t, a, k):
    return np.stack([a * np.exp(-k * t), 100 * a * (1 - np.exp(-k * t))], 1)


@pytest.fixture
def outputs():
    rng, t = np.random.default_rng(4), np.linspace(0.1, 4, 15)
    bars = rng.uniform(0.05, 0.1, (15, 2)) * [1, 100]
    return t, pair(t, 2, 0.7) + bars * rng.normal(size=(15, 2)), bars


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("sigma", ["by cell", "by output", "by row", None])
def test_several_outputs_agree_with_lmfit(outputs, by_lmfit, sigma, gaps):
    t, y, bars = outputs
    given = {"by cell": bars, "by output": bars[0], "by row": bars[:, 0], None: None}[sigma]
    bars = {"by row": bars[:, :1], None: 1}.get(sigma, given)
    ds.fit(pair, t, y, sigma=given)
    if gaps:
        y[[0, 3, 7, 7], [0, 1, 0, 1]] = np.nan
    _, peer = by_lmfit(
        lambda a, k: ((pair(t, a, k) - y) / bars)[~np.isnan(y)], sigma is None, a=2, k=1
    )
    fit = ds.fit(pair, t, y, sigma=given, missing="drop")
    assert_allclose(numbers(fit), lmfits_numbers(peer), 1e-5)
    assert (fit.dof, fit.dropped) == (peer.nfree, gaps)
    assert fit.chi_square == (None if sigma is None else pytest.approx(peer.chisqr))


@pytest.mark.parametrize("loss", ["poisson", "huber", "absolute"])
def test_missing_cells_under_other_losses_equal_the_long_form(loss):
    rng, t = np.random.default_rng(5), np.linspace(0, 2, 40)
    y = rng.poisson(np.exp(2 + np.outer(t, [0.5, 1]))).astype(float)
    y[rng.random(y.shape) < 0.3] = np.nan
    long = {"u": np.outer(t, [0.5, 1]).ravel(), "y": y.ravel()}
    common = {"loss": loss, "missing": "drop", "init": {"a": 2, "b": 1}}
    wide = ds.fit(lambda t, a, b: np.exp(a + b * t[:, None] * np.array([0.5, 1])), t, y, **common)
    expected = ds.fit("y ~ exp(a + b*u)", long, **common)
    assert wide.params == pytest.approx(expected.params, 1e-5)
    if loss == "poisson":
        assert wide.stderr == pytest.approx(expected.stderr, 1e-5)


def test_a_missing_cell_is_an_error_unless_it_is_to_be_dropped(outputs):
    t, y, _ = outputs
    y[3, 1] = np.nan
    with pytest.raises(ValueError, match=r"missing \(NaN\) at row 3"):
        ds.fit(pair, t, y)
    masked = np.ma.masked_array(np.nan_to_num(y, nan=1e9), np.isnan(y))
    fits = [ds.fit(pair, t, each, missing="drop") for each in (y, masked)]
    assert fits[0].params == fits[1].params


def covariance_of(bars):
    lags = abs(np.subtract.outer(*[np.arange(bars.size)] * 2))
    return 0.7**lags * np.outer(bars, bars)


@pytest.mark.parametrize("gap", [None, 4])
def test_a_covariance_agrees_with_generalised_least_squares(gap):
    covariance, y, kept = covariance_of(BAR_Y), Y.copy(), np.arange(10) != gap
    y[~kept] = covariance[~kept] = covariance[:, ~kept] = np.nan
    peer = sm.GLS(y[kept], sm.add_constant(X[kept]), covariance[np.ix_(kept, kept)]).fit()
    fit = ds.fit("y ~ a + b*x", {"x": X, "y": y}, sigma=covariance, missing="drop")
    assert_allclose(numbers(fit), [*peer.params, *peer.bse / peer.scale**0.5])
    assert_allclose([fit.chi_square, fit.dof], [peer.ssr, peer.df_resid])
    assert_allclose(fit.predict({"x": X[kept]}), peer.fittedvalues)
    normal = scipy.stats.multivariate_normal(peer.fittedvalues, covariance[np.ix_(kept, kept)])
    assert_allclose(fit.log_likelihood, normal.logpdf(y[kept]))
    assert_allclose(error_bars(fit.objective.rows.columns), BAR_Y[kept])


def test_a_covariance_of_all_the_outputs_agrees_with_scipy(outputs):
    t, y, bars = outputs
    y[2, 0], covariance = np.nan, covariance_of(bars)
    kept = ~np.isnan(y.ravel())
    found, spread = scipy.optimize.curve_fit(
        lambda t, a, k: pair(t, a, k).ravel()[kept],
        t,
        y.ravel()[kept],
        sigma=covariance[np.ix_(kept, kept)],
        absolute_sigma=True,
    )
    fit = ds.fit(pair, t, y, sigma=covariance, missing="drop")
    assert_allclose(numbers(fit), [*found, *np.sqrt(spread.diagonal())], 1e-5)


@pytest.mark.parametrize("gradient", ["auto", "finite"])
def test_a_line_with_errors_in_both_gives_yorks_answer(gradient):
    ds.fit(line, X, Y, sigma=BAR_Y)
    fit = ds.fit(line, X, Y, sigma=BAR_Y, sigma_x=BAR_X, gradient=gradient)
    peer = odrpack.odr_fit(
        lambda x, p: line(x, *p), X, Y, [5, -1], weight_x=BAR_X**-2, weight_y=BAR_Y**-2
    )
    assert_allclose(list(fit.params.values()), [5.47991, -0.480533], 1e-4)
    assert_allclose(list(fit.stderr.values()), np.sqrt(peer.cov_beta.diagonal()), 1e-3)
    assert_allclose(fit.chi_square, peer.sum_square, 1e-6)
    assert_allclose(fit.residuals(), Y - fit.predict(X))


def test_a_curve_gets_the_first_order_of_an_orthogonal_distance_fit(decay, by_lmfit, tmp_path):
    data = decay | {"t": decay["t"] + np.random.default_rng(6).normal(0, 0.05, 30)}
    peer = odrpack.odr_fit(
        lambda t, p: p[0] * np.exp(-p[1] * t) + p[2],
        data["t"],
        data["y"],
        [3, 1, 1],
        weight_x=0.05**-2,
        weight_y=data["bar"] ** -2,
    )
    fit = ds.fit("y ~ a*exp(-k*t) + c", data, sigma="bar", sigma_x={"t": 0.05})
    errors = np.sqrt(peer.cov_beta.diagonal())
    assert (abs(list(fit.params.values()) - peer.beta) < 0.3 * errors).all()

    def residuals(a, k, c):
        term = a * np.exp(-k * data["t"])
        return (term + c - data["y"]) / np.hypot(data["bar"], 0.05 * k * term)

    assert_allclose(
        numbers(fit), lmfits_numbers(by_lmfit(residuals, False, a=3, k=1, c=1)[1]), 1e-5
    )
    fit.save(tmp_path / "both.fit")
    assert ds.load(tmp_path / "both.fit").resume(data).stderr == pytest.approx(fit.stderr, 1e-5)


def test_several_inputs_of_whole_numbers_have_their_own_error_bars():
    data = {"u": np.arange(10), "v": np.arange(10) ** 2 % 7, "y": Y, "du": BAR_X}
    peer = odrpack.odr_fit(
        lambda x, p: p[0] + p[1:] @ x,
        np.array([data["u"], data["v"]], float),
        Y,
        [5, -1, 1],
        weight_x=np.array([BAR_X**-2, np.full(10, 4.0)]),
        weight_y=25.0,
        sstol=1e-14,
    )
    fit = ds.fit("y ~ a + b*u + c*v", data, sigma=0.2, sigma_x={"u": "du", "v": 0.5})
    assert_allclose(numbers(fit), [*peer.beta, *np.sqrt(peer.cov_beta.diagonal())], 1e-4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sigma_x": 0.1}, "needs sigma"),
        ({"sigma": 1, "sigma_x": -BAR_X}, "must not be negative"),
        ({"sigma": 1, "sigma_x": {"z": 1}}, "sigma_x names 'z'"),
        ({"sigma": 1, "sigma_x": BAR_X[1:]}, "has 9"),
        ({"sigma": np.eye(10), "sigma_x": 1}, "a sigma for each row"),
        ({"sigma": np.ones((10, 10))}, "positive definite"),
        ({"sigma": np.tri(10)}, "symmetric"),
        ({"sigma": np.ones((10, 3))}, "one number for each row"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(ValueError, match=message):
        ds.fit(line, X, Y, **keywords)


def test_criteria_and_residuals_leave_out_missing_cells():
    y = np.column_stack([Y, 2 * Y[::-1]])
    y[[0, 4], [0, 1]] = np.nan
    kept, bars = ~np.isnan(y), np.column_stack([BAR_X, BAR_Y])
    design = np.column_stack([np.ones(20), np.outer(X, [1, -2]).ravel()])[kept.ravel()]

    def model(x, a, b):
        return a + b * x[:, None] * np.array([1, -2])

    fit, peer = ds.fit(model, X, y, missing="drop"), sm.OLS(y[kept], design).fit()
    assert_allclose([fit.log_likelihood, fit.deviance], [peer.llf, peer.ssr])
    assert_allclose(fit.residuals(), y - fit.predict(X))
    fit = ds.fit(model, X, y, sigma=bars, missing="drop")
    densities = scipy.stats.norm.logpdf(y, fit.predict(X), bars)
    assert_allclose(fit.log_likelihood, np.nansum(densities))


def test_scaled_residuals_on_given_rows_allow_for_error_bars_on_the_input():
    fit = ds.fit(lambda x, a, b: a * x + b, X, Y, sigma=BAR_Y, sigma_x=BAR_X)
    a, b = fit.params.values()
    found = fit.residuals(X, Y, kind="pearson", sigma=BAR_Y, sigma_x=BAR_X)
    assert_allclose(found, (Y - a * X - b) / np.hypot(BAR_Y, a * BAR_X))
    assert_allclose(fit.residuals(X, Y), Y - a * X - b)
