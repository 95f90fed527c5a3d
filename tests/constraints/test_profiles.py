import lmfit
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from iminuit import Minuit
from numpy.testing import assert_allclose

import downslope as ds

FORMULA = "y ~ a*exp(-k*t) + c"
ONE_SIGMA = 0.6826894921370859


def pairs(limits):
    return np.array(list(limits.values()))


def residuals_of(data):
    return lambda a, k, c: a * np.exp(-k * data["t"]) + c - data["y"]


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_least_squares_agrees_with_lmfits_f_test(decay, by_lmfit, engine):
    minimiser, result = by_lmfit(residuals_of(decay), a=2, k=1, c=1)
    peer = lmfit.conf_interval(minimiser, result, sigmas=[0.95])
    found = ds.fit(FORMULA, decay, engine=engine).confint(method="profile")
    assert list(found) == list(peer)
    assert_allclose(pairs(found), [(x[0][1], x[-1][1]) for x in peer.values()], 2e-4)


def minos(cost, **starts):
    peer = Minuit(cost, **starts)
    peer.tol = 1e-6
    peer.migrad().minos()
    return [(peer.values[x] + e.lower, peer.values[x] + e.upper) for x, e in peer.merrors.items()]


def test_error_bars_and_a_prior_agree_with_minos(decay):
    def cost(a, k, c):
        return ((residuals_of(decay)(a, k, c) / decay["bar"]) ** 2).sum() + ((k - 0.7) / 0.1) ** 2

    fit = ds.fit(FORMULA, decay, sigma="bar", priors={"k": (0.7, 0.1)})
    assert_allclose(pairs(fit.confint(ONE_SIGMA, "profile")), minos(cost, a=3, k=1, c=1), 2e-4)


def test_a_likelihood_agrees_with_minos():
    x, y = np.arange(8.0), np.array([0, 1, 0, 2, 1, 4, 3, 8])
    peer = minos(lambda a, b: 2 * (a * np.exp(b * x) - y * (np.log(a) + b * x)).sum(), a=0.3, b=0.4)
    fit = ds.fit("y ~ a*exp(b*x)", {"x": x, "y": y}, loss="poisson")
    assert_allclose(pairs(fit.confint(ONE_SIGMA, "profile")), peer, 1e-3)


@pytest.mark.parametrize("errors", ["auto", "sandwich"])
@pytest.mark.parametrize("offset", [0, 2000])
def test_a_linear_model_has_its_wald_intervals(decay, errors, offset):
    fit = ds.fit("y ~ a + b*t + c*t^2", decay | {"t": decay["t"] + offset}, errors=errors)
    assert_allclose(pairs(fit.confint(0.9, "profile")), pairs(fit.confint(0.9)), 1e-5)


def test_a_limit_that_the_data_do_not_set_is_infinite():
    x = np.linspace(0.1, 1, 10)
    y = 10 * x / (12 + x) + np.random.default_rng(0).normal(0, 0.1, 10)
    fit = ds.fit("y ~ top*x/(k + x)", {"x": x, "y": y}, init={"top": 5, "k": 5})
    low, high = fit.confint(method="profile")["k"]
    shape = x / (low + x)
    squares = y @ y - (shape @ y) ** 2 / (shape @ shape)
    assert_allclose(8 * (squares / (10 * fit.loss) - 1), scipy.stats.f.ppf(0.95, 1, 8), 1e-4)
    assert high == np.inf


def test_separated_classes_have_one_finite_limit():
    x, y = np.array([-2.0, -1, 1, 2]), np.array([0, 0, 1, 1])
    with pytest.warns(ds.UnboundedWarning):
        fit = ds.fit("y ~ b*x", {"x": x, "y": y}, loss="logit")
    low = scipy.optimize.brentq(lambda b: 2 * np.logaddexp(0, -b * abs(x)).sum() - 3.841459, 0, 9)
    assert_allclose(fit.confint(method="profile")["b"], (low, np.inf), 1e-4)


def test_parameters_that_are_not_determined_have_no_limits(decay):
    limits = ds.fit("y ~ a + b + c*t", decay).confint(method="profile")
    assert limits["a"] == limits["b"] == (-np.inf, np.inf)
    assert_allclose(limits["c"], ds.fit("y ~ a + c*t", decay).confint()["c"], 1e-5)


def test_bounds_and_fixed_values_hold(decay):
    plain = ds.fit(FORMULA, decay, fixed={"c": 1.4})
    near, (low, high) = plain.params["k"] + 0.01, plain.confint(method="profile")["k"]
    found = ds.fit(FORMULA, decay, fixed={"c": 1.4}, bounds={"k": (0, near)})
    limits = found.confint(method="profile")
    assert near < high
    assert_allclose(limits["k"], (low, near), 1e-5)
    assert limits["c"] == (1.4, 1.4)


def test_a_parameter_on_its_bound_has_an_upper_limit():
    y = np.array([-0.3, 0.1, -0.2, 0.0])
    fit = ds.fit("y ~ m", {"y": y}, sigma=0.2, bounds={"m": (0, None)})
    high = y.mean() + np.hypot(y.mean(), 0.1 * scipy.stats.norm.ppf(0.975))
    assert_allclose(fit.confint(method="profile")["m"], (0, high), 1e-5)


def test_a_tied_parameter_has_the_limits_that_it_would_have_if_it_were_free(decay):
    tied = ds.fit(FORMULA, decay, tied={"c": "a*k^2"}).confint(method="profile")
    free = ds.fit("y ~ c/k^2*exp(-k*t) + c", decay).confint(method="profile")
    assert_allclose([tied["c"], tied["k"]], [free["c"], free["k"]], 1e-5)


def test_the_curves_cross_their_quantiles_at_the_limits(decay):
    fit = ds.fit(FORMULA, decay)
    curves, limits = fit.profile(), fit.confint(method="profile")
    for name, (values, roots, dof) in curves.items():
        assert (np.diff(values) > 0).all()
        crossings = np.interp(scipy.stats.t.ppf([0.025, 0.5, 0.975], dof), roots, values)
        assert_allclose(crossings, [limits[name][0], fit.params[name], limits[name][1]], 1e-3)
    assert list(fit.profile("k")) == ["k"]


def test_a_loaded_fit_takes_its_own_rows(decay, tmp_path):
    fit = ds.fit(FORMULA, decay, priors={"c": (1.4, 0.1)})
    fit.save(tmp_path / "decay.fit")
    loaded = ds.load(tmp_path / "decay.fit")
    found = loaded.confint(method="profile", data=decay)
    assert_allclose(pairs(found), pairs(fit.confint(method="profile")), 1e-5)
    with pytest.raises(ValueError, match="data="):
        loaded.confint(method="profile")
    with pytest.raises(ValueError, match="not the rows"):
        loaded.confint(method="profile", data=decay | {"y": decay["y"] + 0.1})


def test_a_loss_with_corners_is_refused(decay):
    with pytest.raises(ValueError, match="bootstrap"):
        ds.fit(FORMULA, decay, loss="absolute").confint(method="profile")
