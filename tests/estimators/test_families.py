"""Gamma, Tweedie and negative binomial losses, in streams and along penalty paths."""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance
from sklearn.model_selection import KFold

import downslope as ds

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 3))
MEAN = np.exp(X @ [0.5, -0.3, 0] + 1)
POWERS = {"gamma": 2, "tweedie": 1.5}
Y = {
    "gamma": RNG.gamma(2, MEAN / 2),
    "tweedie": RNG.gamma(RNG.poisson(MEAN**0.5), MEAN**0.5),
    "negative_binomial": RNG.negative_binomial(2, 2 / (2 + MEAN)),
}


def tweedie(loss, alpha):
    return TweedieRegressor(power=POWERS[loss], alpha=alpha, solver="newton-cholesky", tol=1e-10)


def negative_binomial(alpha):
    """Return the coefficients and the dispersion, by SciPy's density."""

    def objective(theta):
        size, mean = np.exp(-theta[4]), np.exp(X @ theta[:3] + theta[3])
        densities = scipy.stats.nbinom.logpmf(Y["negative_binomial"], size, size / (size + mean))
        return alpha / 2 * theta[:3] @ theta[:3] - densities.mean()

    theta = scipy.optimize.minimize(objective, np.zeros(5)).x
    return theta[:3], np.exp(theta[4])


def streamed(loss, order):
    ours = ds.LinearRegressor(loss)
    for rows in np.split(order, [3, 10, *range(100, len(X), 100)]):
        ours.partial_fit(X[rows], Y[loss][rows])
    return ours


@pytest.mark.parametrize("loss", POWERS)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_stream_ends_near_the_fit(loss, is_sorted):
    ours = streamed(loss, np.argsort(Y[loss]) if is_sorted else np.arange(len(X)))
    allowed = 0.032 if is_sorted else 0.004  # A standard error is 0.016.
    assert ours.coef_ == pytest.approx(tweedie(loss, 0).fit(X, Y[loss]).coef_, abs=allowed)


def test_a_streams_dispersion_is_not_that_of_its_first_rows():
    ours = streamed("negative_binomial", np.arange(len(X)))
    coefficients, dispersion = negative_binomial(0)
    assert ours.coef_ == pytest.approx(coefficients, abs=0.005)
    assert ours.dispersion_ == pytest.approx(dispersion, rel=0.05)


@pytest.mark.parametrize("loss", POWERS)
def test_a_path_has_each_folds_deviance(loss):
    y, ours = Y[loss], ds.LinearRegressorCV(loss, alphas=[1, 0.01]).fit(X, Y[loss])
    train, test = next(KFold().split(X))
    predicted = tweedie(loss, 1).fit(X[train], y[train]).predict(X[test])
    deviance = mean_tweedie_deviance(y[test], predicted, power=POWERS[loss])
    assert 2 * ours.loss_path_[0, 0] == pytest.approx(deviance, rel=1e-4)
    assert ours.coef_ == pytest.approx(tweedie(loss, 0.01).fit(X, y).coef_, abs=1e-6)


def test_a_path_estimates_the_dispersion_at_its_penalty():
    ours = ds.LinearRegressorCV("negative_binomial", alphas=[10, 0.1])
    ours.fit(X, Y["negative_binomial"])
    coefficients, dispersion = negative_binomial(0.1)
    assert ours.alpha_ == 0.1
    assert [*ours.coef_, ours.dispersion_] == pytest.approx([*coefficients, dispersion], abs=1e-4)
