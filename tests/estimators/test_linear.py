"""The linear estimators and `ModelRegressor`."""

import gzip
import pickle
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import public_data
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from sklearn import linear_model as peers
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.utils.estimator_checks import check_estimator

import downslope as ds
from downslope.problem.moments import Moments


def line(X, w, b):
    return X @ w + b


def zeros_for_line(X):
    return {"w": np.zeros(X.shape[1])}


def decay(t, a, k):
    return a * np.exp(-k * t)


def data(rows=600, columns=5, seed=0):
    """Correlated columns, and a noisy signal in them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    return X, X @ rng.normal(size=columns) / columns**0.5 + rng.normal(size=rows)


def in_odd_units(X):
    return X * np.logspace(-4, 4, X.shape[1]) + np.linspace(0, 1e4, X.shape[1])


def streamed(estimator, X, y, size, **keywords):
    for start in range(0, len(y), size):
        estimator.partial_fit(X[start : start + size], y[start : start + size], **keywords)
    return estimator


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [ds.LinearRegressor(), ds.LinearClassifier(), ds.ModelRegressor(line, init=zeros_for_line)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learns_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert not [(x["check_name"], x["exception"]) for x in results if x["status"] == "failed"]


@pytest.mark.parametrize("table", public_data.index("tables/reference.json"))
def test_public_tables(table):
    if "nonzeros" in table:
        with gzip.open(table["path"]) as file:
            X, y = load_svmlight_file(file, n_features=table["features"])
    else:
        frame = pd.read_parquet(table["path"])
        X = pd.get_dummies(frame[table["features"]], columns=table["categorical"], drop_first=True)
        y = frame[table["target"]].to_numpy()
    task, alpha = table["task"], table["alpha"]
    if task in ("squared", "poisson"):
        fitted = ds.LinearRegressor(task, alpha=alpha).fit(X, y)
        mean = fitted.predict(X)
        loss = np.mean((y - mean) ** 2 if task == "squared" else mean - y * np.log(mean))
    else:
        fitted = ds.LinearClassifier(alpha=alpha).fit(X, y)
        loss = -fitted.predict_log_proba(X)[
            np.arange(len(y)), fitted.classes_.searchsorted(y)
        ].mean()
    assert loss + alpha / 2 * np.sum(fitted.coef_**2) == pytest.approx(table["objective"], rel=1e-6)


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (ds.LinearRegressor(fit_intercept=False), peers.LinearRegression(fit_intercept=False)),
        (ds.LinearRegressor(alpha=0.1), peers.Ridge(alpha=60)),
        (
            ds.LinearRegressor(alpha=0.2, l1_ratio=0.7),
            peers.ElasticNet(0.2, l1_ratio=0.7, tol=1e-9),
        ),
        (ds.LinearRegressor("poisson", alpha=0.1), peers.PoissonRegressor(alpha=0.1, tol=1e-9)),
        (
            ds.LinearRegressor("quantile", quantile=0.9),
            peers.QuantileRegressor(quantile=0.9, alpha=0),
        ),
        (
            ds.LinearRegressor("epsilon_insensitive", alpha=1 / 60),
            SVR(kernel="linear", C=0.1, tol=1e-8),
        ),
    ],
)
def test_regressors_mean_what_scikit_learns_do(ours, peer):
    X, y = data()
    y = y - y.min()
    assert ours.fit(X, y).predict(X) == pytest.approx(peer.fit(X, y).predict(X), abs=1e-4)


@pytest.mark.parametrize("edges", [[0.5], [-1, 1]])
def test_classifier_means_what_scikit_learns_does(edges):
    X, y = data()
    labels = np.array(["low", "middle", "top"])[np.digitize(y, edges)]
    peer = peers.LogisticRegression(alpha=6, class_weight="balanced", tol=1e-10).fit(X, labels)
    ours = ds.LinearClassifier(alpha=0.01, class_weight="balanced").fit(X, labels)
    assert ours.coef_ == pytest.approx(peer.coef_, abs=1e-5)
    assert ours.intercept_ == pytest.approx(peer.intercept_, abs=1e-5)
    assert np.array_equal(ours.predict(X), peer.predict(X))


def test_hinge_sets_each_class_against_the_rest():
    X, y = data()
    labels, machine = np.digitize(y, [-1, 1]), ds.LinearClassifier("hinge", alpha=0.01)
    together = machine.fit(X, labels).coef_
    assert together[2] == pytest.approx(machine.fit(X, labels == 2).coef_[0], abs=1e-3)
    assert not hasattr(machine, "predict_proba")


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.5]))
def test_the_default_penalty_ignores_units_and_storage(seed, l1_ratio):
    X, y = data(40, seed=seed)
    X[abs(X) < 0.7] = 0
    labels, classifier = y > np.median(y), ds.LinearClassifier(l1_ratio=l1_ratio)
    expected = classifier.fit(X, labels).predict_proba(X)
    for form in (in_odd_units(X), scipy.sparse.csr_array(X)):
        assert classifier.fit(form, labels).predict_proba(form) == pytest.approx(expected, abs=1e-5)


def test_separable_classes_work_unless_the_penalty_is_off():
    X, y = np.array([[-2], [-1], [1], [2]]), [3, 3, 7, 7]
    assert ds.LinearClassifier().fit(X, y).predict(X).tolist() == y
    with pytest.warns(ds.UnboundedWarning):
        ds.LinearClassifier(alpha=0).fit(X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_are_neither_copied_nor_kept(dtype):
    X, y = data(60_000, 60)
    X, classifier = X.astype(dtype), ds.LinearClassifier()
    classifier.fit(X, y > 0).predict(X)
    tracemalloc.start()
    scores = classifier.fit(X, y > 0).decision_function(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * X.nbytes
    assert len(pickle.dumps(classifier)) < 50_000
    assert scores == pytest.approx(X @ classifier.coef_[0] + classifier.intercept_)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("rows", [100, 200_000])
def test_moments(form, rows):
    X, y = data(rows, 3)
    X[:, 0], X[:, 1], weights = X[:, 0] + 1e9, np.maximum(X[:, 1], 0), abs(y)
    moments = Moments.of(form(X[:30]), weights[:30]) + Moments.of(form(X[30:]), weights[30:])
    assert moments.variance == pytest.approx(np.cov(X.T, aweights=weights, ddof=0).diagonal())
    assert moments.filled == pytest.approx(np.average(X != 0, 0, weights))


def test_changed_columns_are_an_error():
    X, y = data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    regressor = ds.LinearRegressor().fit(frame, y)
    for changed in (frame[list("bacde")], frame[list("abcd")], frame.assign(f=1)):
        with pytest.raises(ValueError, match="feature names"):
            regressor.predict(changed)
        with pytest.raises(ValueError, match="feature names"):
            regressor.partial_fit(changed, y)


def test_search_and_a_lambda_on_workers():
    X, y = data()
    grid = {"linearregressor__alpha": [1e-3, 100]}
    search = GridSearchCV(make_pipeline(StandardScaler(), ds.LinearRegressor()), grid, n_jobs=2)
    assert search.fit(X, y).best_params_ == {"linearregressor__alpha": 1e-3}
    fitted = ds.ModelRegressor(lambda X, a, b: a * X[:, 0] + b).fit(X, y)
    (remote,) = joblib.Parallel(2)([joblib.delayed(fitted.predict)(X)])
    assert remote == pytest.approx(np.polyval(np.polyfit(X[:, 0], y, 1), X[:, 0]))


@pytest.mark.parametrize("size", [1, 50])
def test_streamed_least_squares_is_least_squares(size):
    X, y = data()
    expected = peers.LinearRegression().fit(X, y).predict(X) + 1e6
    regressor = streamed(ds.LinearRegressor(), in_odd_units(X), y + 1e6, size)
    assert regressor.predict(in_odd_units(X)) == pytest.approx(expected, rel=0, abs=0.03)


@pytest.mark.parametrize("loss", ["huber", "quantile", "epsilon_insensitive", "poisson"])
@pytest.mark.parametrize("size", [40, 2000])
def test_streams_come_near_the_fit(loss, size):
    X, y = data(2000)
    X, y = in_odd_units(X), y + 30
    whole = ds.LinearRegressor(loss, quantile=0.8).fit(X, y).predict(X)
    parts = streamed(ds.LinearRegressor(loss, quantile=0.8), X, y, size).predict(X)
    assert np.mean((whole - parts) ** 2) < 0.01


@pytest.mark.parametrize("edges", [[0], [-1, 1]])
def test_a_stream_may_open_with_one_class(edges):
    X, y = data(2000)
    X, labels = in_odd_units(X), np.digitize(y, edges)
    classifier, opening = ds.LinearClassifier(), np.flatnonzero(labels == 1)[:20]
    classifier.partial_fit(X[opening], labels[opening], classes=np.unique(labels))
    best = log_loss(labels, ds.LinearClassifier().fit(X, labels).predict_proba(X))
    assert log_loss(labels, streamed(classifier, X, labels, 50).predict_proba(X)) < 1.005 * best
    with pytest.raises(ValueError, match="y has 9"):
        classifier.partial_fit(X[:1], [9])


@pytest.mark.parametrize("columns", [5, 400])
@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_a_stream_whose_scale_changes(columns, factor):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(8000, columns)), rng.normal(size=columns)
    X[4000:] *= factor
    y = X @ w + rng.normal(size=8000)
    assert streamed(ds.LinearRegressor(), X, y, 100).coef_ == pytest.approx(w, abs=0.15)
    classifier = streamed(ds.LinearClassifier(), X, X @ w > 0, 100)
    large = X[:4000] if factor < 1 else X[4000:]
    assert classifier.score(large, large @ w > 0) > 0.9


def test_a_sparse_stream_with_exact_zeros():
    rng = np.random.default_rng(0)
    parts = np.ones(90_000), (rng.random(90_000) ** 4 * 5000).astype(int), np.arange(0, 90_001, 10)
    X = scipy.sparse.csr_array(parts, (9000, 5000))
    y = X @ rng.normal(size=5000) + rng.normal(size=9000)
    (X, y), new = (X[:5000], y[:5000]), (X[5000:], y[5000:])
    whole, parts = (ds.LinearRegressor(alpha=1e-3, l1_ratio=1) for _ in range(2))
    assert streamed(parts, X, y, 100).score(*new) > whole.fit(X, y).score(*new) - 0.05
    assert np.count_nonzero(parts.coef_) < 1.5 * np.count_nonzero(whole.coef_) < 2500


@pytest.mark.parametrize(
    "estimator", [ds.LinearRegressor(), ds.ModelRegressor(line, init=zeros_for_line)]
)
def test_a_stream_goes_on_from_a_fit(estimator):
    X, y = data()
    estimator = pickle.loads(pickle.dumps(estimator.fit(X[:500], y[:500])))
    expected = peers.LinearRegression().fit(X, y).predict(X)
    assert streamed(estimator, X[500:], y[500:], 50).predict(X) == pytest.approx(expected, abs=0.02)


def test_plain_sgd_takes_scikit_learns_steps():
    X, y = np.split(np.random.default_rng(0).normal(size=(200, 4)), [3], 1)
    method = ds.SGD(0.01, batch_size=1, sampling="sequential", epochs=2)
    ours = ds.LinearRegressor(alpha=0.1, method=method).fit(X, y[:, 0])
    theirs = peers.SGDRegressor(
        alpha=0.1, learning_rate="constant", eta0=0.01, shuffle=False, max_iter=2, tol=None
    )
    assert ours.coef_ == pytest.approx(theirs.fit(X, y[:, 0]).coef_)


def test_a_hand_set_stream_is_the_same_as_one_epoch():
    X, y = data()
    labels = np.sort(np.digitize(y, [-1, 1]))
    method = ds.Adam(0.01, batch_size=10, sampling="sequential", epochs=1)
    whole, parts = (ds.LinearClassifier(alpha=0.01, method=method) for _ in range(2))
    streamed(parts, X, labels, 100, classes=[0, 1, 2])
    assert parts.coef_ == pytest.approx(whole.fit(X, labels).coef_)


@pytest.mark.parametrize("model", [decay, "signal ~ a*exp(-k*t)"])
def test_a_model_takes_columns_by_name(model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"note": "text", "t": rng.uniform(0, 5, 1000)})
    y = decay(frame["t"], 3, 0.7) + rng.normal(0, 0.05, 1000)
    expected = scipy.optimize.curve_fit(decay, frame["t"], y)[0]
    regressor = ds.ModelRegressor(model).fit(frame, y)
    assert list(regressor.params_.values()) == pytest.approx(expected, rel=1e-6)
    assert regressor.predict(frame[["t", "note"]]) == pytest.approx(decay(frame["t"], *expected))
    in_parts = streamed(ds.ModelRegressor(model), frame, y, 50).params_
    assert list(in_parts.values()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("layout", [scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_a_malformed_matrix_is_refused_by_every_method(layout):
    X, y = layout(np.eye(6, 4)), np.arange(6.0)
    fitted = ds.LinearRegressor().fit(X, y)
    X.indices[0] = 2**30
    for call in (fitted.partial_fit, fitted.score, ds.MLPRegressor().fit, ds.KMeans(2).fit):
        with pytest.raises(ValueError, match="malformed"):
            call(X, y)


def test_a_lasso_on_many_rows_goes_on_from_a_samples_hessian_to_the_optimum():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 100)) + rng.normal(size=(100_000, 1))
    y = X @ rng.normal(0, 0.1, 100) + rng.normal(size=len(X))
    ours = ds.LinearRegressor(alpha=0.01, l1_ratio=1).fit(X, y)
    theirs = peers.Lasso(0.01, precompute=True, tol=1e-10, max_iter=100_000).fit(X, y)
    assert np.allclose(ours.coef_, theirs.coef_, atol=2e-4)
