"""Streams whose earlier rows a quadratic model would misrepresent."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss

import downslope as ds


def streamed(estimator, X, y, size, **keywords):
    for start in range(0, len(y), size):
        estimator.partial_fit(X[start : start + size], y[start : start + size], **keywords)
    return estimator


@pytest.mark.parametrize("is_sorted", [False, True])
def test_counts_with_outlying_rows(is_sorted):
    rng = np.random.default_rng(0)
    X = rng.normal(6, 1, (20_000, 1)) + rng.normal(0, 0.05, (20_000, 3))
    y = np.rint(np.exp(X @ [0.1, 0.4, 0.3] + 2 + rng.normal(0, 0.2, 20_000)))
    X[rng.integers(20_000, size=12), rng.integers(1, 3, 12)] *= [0, 0, 10] * 4  # Typing errors.
    order = np.argsort(y) if is_sorted else np.arange(20_000)
    expected = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(X, y).coef_
    ours = streamed(ds.LinearRegressor("poisson"), X[order], y[order], 500)
    assert ours.coef_ == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("load", "loss", "size"),
    [
        (datasets.load_wine, "log_loss", 10),
        (datasets.load_iris, "hinge", 10),
    ],
)
def test_a_stream_sorted_by_class(load, loss, size):
    X, y = load(return_X_y=True)
    X, y = X[np.argsort(y)], np.sort(y)
    ours = streamed(ds.LinearClassifier(loss), X, y, size, classes=np.unique(y))
    assert ours.score(X, y) > 0.94


def test_a_long_sorted_stream_is_bounded():
    X, y = datasets.make_classification(40_000, 5, weights=[0.9], random_state=0)
    X, y = X[np.argsort(y)], np.sort(y)
    ours = streamed(ds.LinearClassifier(), X, y, 1000, classes=[0, 1])
    assert ours._stream.reservoir.size < len(X) / 6
    assert ours.score(X, y) > ds.LinearClassifier().fit(X, y).score(X, y) - 0.005


@pytest.mark.parametrize("is_count", [False, True])
def test_a_pickled_stream_holds_no_rows_and_goes_on(is_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    counts = rng.poisson(np.exp(X @ [1, 0.5]))
    y, given = (counts, {}) if is_count else (counts > 1, {"classes": [False, True]})
    ours = ds.LinearRegressor("log_poisson") if is_count else ds.LinearClassifier()
    saved = pickle.dumps(streamed(ours, X[:3000], y[:3000], 500, **given))
    assert not any(value.tobytes() in saved for value in X.flat)
    loaded = streamed(pickle.loads(saved), X[3000:], y[3000:], 500)
    assert np.allclose(loaded.coef_, ours.fit(X, y).coef_, atol=0.005)


def test_a_row_whose_expected_count_would_overflow():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = rng.poisson(np.exp(X @ [1, 0.5]))
    X[550, 0] = 9999
    expected = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10).fit(X, y).coef_
    ours = streamed(ds.LinearRegressor("poisson"), X, y, 100)
    assert ours.coef_ == pytest.approx(expected, abs=0.03)


def test_an_overflow_is_an_error():
    X = np.random.default_rng(0).normal(size=(20, 2))
    with pytest.raises(OverflowError, match="units"):
        ds.LinearRegressor().partial_fit(X * 1e200, X[:, 0])


def test_a_stream_goes_on_from_a_classifiers_fit():
    X, y = datasets.make_classification(3000, 8, n_informative=5, random_state=0)
    ours = streamed(ds.LinearClassifier(alpha=1e-3).fit(X[:2000], y[:2000]), X[2000:], y[2000:], 50)
    expected = LogisticRegression(alpha=3, tol=1e-8).fit(X, y).predict_proba(X)
    assert ours.predict_proba(X) == pytest.approx(expected, abs=0.01)


def test_a_wide_sparse_stream_sorted_by_class():
    rng, rows, words, length = np.random.default_rng(0), 14_000, 50_000, 100
    chances = np.exp(rng.normal(0, 0.25, (2, words))) / np.arange(1, words + 1)
    drawn = [rng.choice(words, rows * length // 2, p=each / each.sum()) for each in chances]
    parts = np.ones(rows * length), np.concatenate(drawn), np.arange(0, rows * length + 1, length)
    X, y = scipy.sparse.csr_array(parts, (rows, words)), np.arange(rows) // (rows // 2)
    is_new = np.arange(rows) % 7 == 0
    old, new = (X[~is_new], y[~is_new]), (X[is_new], y[is_new])
    ours = streamed(ds.LinearClassifier(), *old, 500, classes=[0, 1])
    assert ours.score(*new) > LogisticRegression(alpha=100).fit(*old).score(*new) - 0.01


def test_a_sorted_streams_probabilities_stay_sound():
    X, y = datasets.load_digits(return_X_y=True)
    X, y = X[np.argsort(y, kind="stable")], np.sort(y)
    ours = streamed(ds.LinearClassifier(), X, y, 100, classes=range(10))
    assert ours.score(X, y) > 0.94
    assert log_loss(y, ours.predict_proba(X)) < 0.1
