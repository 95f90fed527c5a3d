"""Dense rows in memory, which the linear estimators solve without the default method."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.linear_model import LassoLars, LogisticRegression, PoissonRegressor

import downslope as ds


def data(seed=0, rows=3000, columns=40, classes=2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    scores = X @ rng.normal(0, 0.2, (columns, classes))
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(1), rng


def logistic(X, y, alpha=0, weights=None, **options):
    peer = LogisticRegression(alpha=alpha, solver="newton-cholesky", tol=1e-12, **options)
    return peer.fit(X, y, weights).predict_proba(X)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([2, 3]), st.booleans())
def test_weighted_classes_with_a_rare_column(seed, classes, has_intercept):
    X, y, rng = data(seed, classes=classes)
    X[3:, 0], weights = 0, rng.exponential(size=len(X))
    ours = ds.LinearClassifier(alpha=1e-4, fit_intercept=has_intercept).fit(X, y, weights)
    expected = logistic(X, y, 1e-4 * weights.sum(), weights, fit_intercept=has_intercept)
    assert ours.predict_proba(X) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("closeness", [1e-3, 1e-7])
def test_columns_too_alike_for_float32_or_for_float64(closeness):
    X, y, _ = data()
    alike = X.copy()
    alike[:, 1] = X[:, 0] + closeness * X[:, 1]
    ours = ds.LinearClassifier(alpha=0).fit(alike, y)
    assert ours.predict_proba(alike) == pytest.approx(logistic(X, y), abs=1e-5)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_columns_whose_squares_do_not_fit_in_float32(unit):
    X, y, _ = data()
    ours = ds.LinearClassifier(alpha=0).fit(unit * X, y)
    assert ours.predict_proba(unit * X) == pytest.approx(logistic(X, y), abs=1e-5)


def test_a_lasso_with_no_intercept_to_take_up_an_offset():
    X, _, rng = data(0, 300, 3)
    y = X @ [1, -1, 0] + 0.01 * rng.normal(size=len(X))
    ours = ds.LinearRegressor(alpha=1e-4, l1_ratio=1, fit_intercept=False).fit(X + 1e9, y)
    assert ours.coef_ == pytest.approx([1, -1, 0], abs=0.01)


def test_a_level_with_one_class_has_no_finite_coefficient():
    X, y, _ = data()
    X[:, 0] = (y == 1) & (np.arange(len(y)) < 20)
    with pytest.warns(ds.UnboundedWarning):
        ds.LinearClassifier(alpha=0).fit(X, y)


def test_counts_in_the_millions():
    X, _, rng = data()
    y = rng.poisson(np.exp(15 + X[:, 0] / 3))
    expected = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y / 1e6).coef_
    assert ds.LinearRegressor("poisson").fit(X, y).coef_ == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shape", [(200, 40), (60, 150)])
def test_a_lasso_is_exact(shape):
    X, _, rng = data(0, *shape)
    y = X[:, :5].sum(1) + rng.normal(size=len(X))
    ours, peer = ds.LinearRegressor(alpha=0.02, l1_ratio=1).fit(X + 1e4, y), LassoLars(0.02)
    assert ours.coef_ == pytest.approx(peer.fit(X, y).coef_, abs=1e-8)
    assert ours.predict(X + 1e4) == pytest.approx(peer.predict(X), abs=1e-6)
