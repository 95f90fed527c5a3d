"""Generalised linear models on a million rows, beside statsmodels and scikit-learn."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

import downslope as ds
from benchmarks.harness import race
from benchmarks.linear import SECONDS, dense

ROWS, COLUMNS = 1_000_000, 20
FORMULA = "y ~ exp(linear(...))"


def targets(mean):
    """By the Tweedie power of their distribution; negative binomial counts are under None."""
    rng = np.random.default_rng(1)
    claims = rng.poisson(2 * np.sqrt(mean))
    return {
        1: rng.poisson(mean).astype(float),
        1.5: rng.gamma(claims, np.sqrt(mean) / 2),
        2: rng.gamma(2, mean / 2),
        None: rng.poisson(rng.gamma(2, mean / 2)).astype(float),
    }


def coefficients(model):
    """The intercept first, from any library's fit."""
    if hasattr(model, "coef_"):
        return np.append(model.intercept_, model.coef_)
    return np.array([*model.params.values()]) if isinstance(model, ds.Fit) else model.params


def tweedie_rows(name, design, table, power, losses, regressor):
    """`losses` are ours for the estimator and for the formula, which also computes errors."""
    X, y = np.ascontiguousarray(design[:, 1:]), table["y"].to_numpy()
    special = {1: sm.families.Poisson(), 2: sm.families.Gamma(sm.families.links.Log())}
    family = special.get(power) or sm.families.Tweedie(var_power=power)

    def deviance(model):
        return mean_tweedie_deviance(y, np.exp(design @ coefficients(model)), power=power)

    peers = {
        f"scikit-learn, {solver}": lambda solver=solver: regressor(alpha=0, solver=solver).fit(X, y)
        for solver in ("newton-cholesky", "lbfgs")
    }
    ours = ds.LinearRegressor(losses[0])
    job = f"{name}, {ROWS:,} × {COLUMNS}"
    yield race(job, lambda: ours.fit(X, y), peers, deviance, 1e-6, 2, SECONDS)
    formula, loss = losses[1:]
    yield race(
        f"{job}, with errors",
        lambda: with_errors(ds.fit(formula, table, loss=loss)),
        {"statsmodels GLM": lambda: sm.GLM(y, design, family).fit()},
        deviance,
        1e-6,
        10,
        SECONDS,
    )


def with_errors(fit):
    assert fit.stderr
    return fit


def negative_binomial_row(design, table):
    y = table["y"].to_numpy()

    def loss(model):
        alpha = model.dispersion if isinstance(model, ds.Fit) else model.params[-1]
        mean = np.exp(design @ coefficients(model)[: COLUMNS + 1])
        return -stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean)).mean()

    return race(
        f"Negative binomial, {ROWS:,} × {COLUMNS}, with its alpha and errors",
        lambda: with_errors(ds.fit(FORMULA, table, loss="negative_binomial")),
        {"statsmodels NegativeBinomial": lambda: sm.NegativeBinomial(y, design).fit(disp=False)},
        loss,
        1e-6,
        10,
        SECONDS,
    )


def rows():
    X, _, _ = dense(ROWS, COLUMNS)
    design, table = sm.add_constant(X), pd.DataFrame(X).add_prefix("x")
    y = targets(np.exp(0.5 + X @ np.linspace(-0.2, 0.25, COLUMNS)))
    tweedie = ds.Tweedie(1.5)
    for name, power, losses, regressor in [
        ("Poisson", 1, ("poisson", "y ~ linear(...)", "log_poisson"), PoissonRegressor),
        ("Gamma", 2, ("gamma", FORMULA, "gamma"), GammaRegressor),
        ("Tweedie", 1.5, (tweedie, FORMULA, tweedie), partial(TweedieRegressor, power=1.5)),
    ]:
        yield from tweedie_rows(name, design, table.assign(y=y[power]), power, losses, regressor)
    yield negative_binomial_row(design, table.assign(y=y[None]))
