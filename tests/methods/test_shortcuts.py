"""Newton's steps with less work than a dense Hessian of all the rows give the same answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import downslope as ds

ROWS = 220_000


def line(X, w, b):
    return X @ w + b


def logistic(X, y, **options):
    return ds.fit(line, X, y, init={"w": np.zeros(X.shape[1]), "b": 0}, loss="logit", **options)


def table(change=lambda X, y: None):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, 14)) + rng.normal(size=(ROWS, 1))
    y = X @ rng.normal(0, 0.2, 14) + rng.logistic(size=ROWS) > 0
    change(X, y)
    return X, y


def rare_column(X, y):
    X[:, 0] = np.arange(ROWS) % 10_000 == 7


def large_outliers(X, y):
    X[::50_000, 1] = 300


def twin_columns(X, y):
    X[:, 0] = X[:, 1] + 1e-3 * X[:, 0]


@pytest.mark.parametrize("change", [lambda X, y: None, rare_column, large_outliers, twin_columns])
def test_a_batch_lends_its_curvature_to_steps_but_not_to_errors(change):
    X, y = table(change)
    fit, design = logistic(X, y), np.c_[X, np.ones(ROWS)]
    scores = design @ np.append(fit.params["w"], fit.params["b"])
    chance = expit(scores)
    slope, covariance = (
        (chance - y) @ design,
        np.linalg.inv(design.T * chance * (1 - chance) @ design),
    )
    assert slope @ covariance @ slope < 0.05**2
    assert fit.loss == pytest.approx(np.mean(np.logaddexp(0, scores) - y * scores), rel=1e-11)
    assert_allclose(fit.stderr["w"], np.sqrt(covariance.diagonal()[:-1]), rtol=3e-3)


def test_a_column_that_separates_some_rows_is_still_noticed():
    def separate(X, y):
        X[:, 0] = y & (np.arange(ROWS) % 100 == 0)

    with pytest.warns(ds.UnboundedWarning):
        assert logistic(*table(separate)).status == "unbounded"


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("weighted", [False, True])
def test_picked_entries_have_the_errors_of_their_dense_columns(engine, weighted):
    rng = np.random.default_rng(1)
    (first, second), x = rng.integers(9, size=(2, 600)), rng.normal(size=600)
    data = {"first": first, "second": second, "x": x}
    y = first * x - second + rng.normal(size=600)
    options = {
        "init": {"c": 0, "a": np.zeros(9), "d": 0, "e": 0, "b": np.zeros(8)},
        "weights": rng.integers(3, size=600) if weighted else None,
        "engine": engine,
    }

    def picking(first, second, x, c, a, d, e, b):
        levels = np.concatenate([np.zeros(1), b])
        return c + a[first] * x + a[second] * x**2 + d * x**3 + e * x**4 + levels[second]

    def multiplying(first, second, x, c, a, d, e, b):
        one, other = (each[:, None] == np.arange(9) for each in (first, second))
        return c + one @ a * x + other @ a * x**2 + d * x**3 + e * x**4 + other[:, 1:] @ b

    ours, dense = (ds.fit(model, data, y, **options) for model in (picking, multiplying))
    assert ours.loss == pytest.approx(dense.loss, rel=1e-12)
    assert_allclose(ours.covariance, dense.covariance, rtol=1e-8, atol=1e-14)


def test_steps_may_be_a_whole_float():
    assert ds.fit(lambda x, a: a * x, [1, 2], [2, 5], method=ds.Auto(steps=1e3)).steps
    with pytest.raises(ValueError, match="whole number"):
        ds.Auto(steps=2.5)
