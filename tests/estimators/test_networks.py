"""The network estimators, beside scikit-learn's."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from public_data import FOLDER
from scipy.special import expit, softmax
from sklearn import neural_network
from sklearn.datasets import load_diabetes, load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import downslope as ds

UNITS, OFFSETS = np.array([1e-3, 1, 1e5]), np.array([0, 2000, 1e9])


def surface(rows=2000, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, np.sin(X[:, 0]) * X[:, 1] + abs(X[:, 2]) + rng.normal(0, 0.1, rows)


def sectors(X, count):
    return (np.arctan2(X[:, 0], X[:, 1]) * count / np.pi // 1 % count).astype(int)


def excused(_):
    checks = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    return dict.fromkeys(checks, "Repeated rows make other batches than weights do.")


@parametrize_with_checks([ds.MLPRegressor(), ds.MLPClassifier()], expected_failed_checks=excused)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_raw_digits_score_as_well_as_scikit_learn_on_standardised_ones():
    digits, scores = load_digits(return_X_y=True), []
    for seed in range(3):
        X, X_new, y, y_new = train_test_split(*digits, random_state=seed)
        peer = make_pipeline(StandardScaler(), neural_network.MLPClassifier(random_state=seed))
        scores.append([x.fit(X, y).score(X_new, y_new) for x in (ds.MLPClassifier(), peer)])
    ours, theirs = np.mean(scores, axis=0)
    assert ours >= theirs


@pytest.mark.skipif(not FOLDER.exists(), reason=f"{FOLDER} is absent")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_raw_california_housing_scores_as_well():
    frame = pd.read_parquet(FOLDER / "tables" / "california_housing.parquet")
    price = frame.pop("median_house_value")
    frame = pd.get_dummies(frame)
    X, X_new, y, y_new = train_test_split(frame, price, random_state=0)
    peer = make_pipeline(StandardScaler(), neural_network.MLPRegressor(random_state=0))
    theirs = peer.fit(X, y / y.std()).score(X_new, y_new / y.std())
    assert ds.MLPRegressor().fit(X, y).score(X_new, y_new) >= theirs


def test_few_rows_are_neither_overfitted_nor_flattened():
    X, X_new, y, y_new = train_test_split(*load_diabetes(return_X_y=True), random_state=1)
    linear = Ridge(0.1).fit(X, y).score(X_new, y_new)
    assert ds.MLPRegressor().fit(X, y).score(X_new, y_new) > linear - 0.08
    x = np.linspace(-6, 6, 80)[:, None]
    assert ds.MLPRegressor().fit(x, np.sin(x[:, 0])).score(x, np.sin(x[:, 0])) > 0.98
    corners, xor = [[0, 0], [0, 1], [1, 0], [1, 1]], ["no", "yes", "yes", "no"]
    assert ds.MLPClassifier().fit(corners, xor).predict(corners).tolist() == xor


@given(st.integers(-40, 40), st.integers(-40, 40))
@settings(max_examples=5)
def test_units_change_nothing(x_power, y_power):
    X, y = surface(300)
    units, model = 2.0 ** (x_power * np.array([1, 0, -1])), ds.MLPRegressor(8, alpha=0.1)
    plain = model.fit(X, y).predict(X)
    assert_allclose(model.fit(X * units, y * 2.0**y_power).predict(X * units), plain * 2.0**y_power)


@pytest.mark.parametrize(
    ("activation", "function"),
    [("relu", lambda z: z.clip(0)), ("tanh", np.tanh), ("logistic", expit)],
)
def test_weights_are_in_the_users_units(activation, function):
    X, y = surface()
    X, y = X * UNITS + OFFSETS, np.column_stack([1e4 * y + 1e6, -y])
    model = ds.MLPRegressor((16, 8), activation, alpha=0.01).fit(X, y)
    (W0, W1, W2), (b0, b1, b2) = model.coefs_, model.intercepts_
    by_hand = function(function(X @ W0 + b0) @ W1 + b1) @ W2 + b2
    assert_allclose(model.predict(X), by_hand, atol=1e-7)
    assert model.score(X, y) > 0.95
    assert (model.n_layers_, model.n_outputs_, len(model.loss_curve_)) == (4, 2, model.n_iter_)


def test_alpha_goes_with_half_the_squared_error():
    X, y = surface(500)
    X, y = StandardScaler().fit_transform(X), (y - y.mean()) / y.std()
    model = ds.MLPRegressor(8, alpha=2.0).fit(X, y)
    penalty = 2.0 / 2 * sum(np.sum(W**2) for W in model.coefs_) / 500
    assert model.loss_ == pytest.approx(np.mean((model.predict(X) - y) ** 2) / 2 + penalty)


@pytest.mark.parametrize("labels", [["b", "a"], [7, -1, 3]])
def test_probabilities_follow_from_the_weights(labels):
    X = surface()[0]
    y, X = np.array(labels)[sectors(X, len(labels))], X * UNITS + OFFSETS
    model = ds.MLPClassifier(16, alpha=0.1).fit(X, y)
    (W0, W1), (b0, b1) = model.coefs_, model.intercepts_
    scores = (X @ W0 + b0).clip(0) @ W1 + b1
    expected = softmax(scores, 1) if len(labels) > 2 else expit(np.hstack([-scores, scores]))
    assert_allclose(model.predict_proba(X), expected, atol=1e-8)
    assert model.score(X, y) > 0.97


def test_float32_stays_float32_and_is_neither_copied_nor_kept():
    X = np.random.default_rng(0).standard_normal((200_000, 60), np.float32)
    y, model = abs(X[:, 0]), ds.MLPRegressor(8)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert model.predict(X[:5]).dtype == model.coefs_[0].dtype == np.float32
    assert model.score(X, y) > 0.99
    assert len(pickle.dumps(model)) < 20_000


def test_sparse_rows_are_scaled_as_dense_ones_are():
    X, y = surface(600)
    X = np.column_stack([X * UNITS + OFFSETS, np.eye(20)[np.arange(600) % 20]])
    dense, sparse = (
        ds.MLPRegressor(8, method=ds.SGD(0.01, epochs=3)).fit(rows, y).predict(rows)
        for rows in (X, scipy.sparse.csr_array(X))
    )
    assert_allclose(sparse, dense, atol=1e-8)


def test_rows_without_weight_count_for_nothing():
    X, y = surface()
    wrong = np.arange(len(y)) % 2 == 0
    spoilt = np.where(wrong[:, None], 1e6 * X, X), np.where(wrong, 1e9, y)
    assert ds.MLPRegressor(32).fit(*spoilt, sample_weight=~wrong).score(X, y) > 0.95


@pytest.mark.parametrize(
    ("class_weight", "share"), [(None, 0.1), ("balanced", 0.5), ({1: 3}, 0.25)]
)
def test_class_weights_set_the_odds(class_weight, share):
    X, y = surface(4000)[0], np.arange(4000) % 10 == 0
    model = ds.MLPClassifier(4, class_weight=class_weight).fit(X, y.astype(int))
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(share, abs=0.03)


def test_a_hand_set_method_brings_its_budget_and_can_blow_up():
    X, y = surface()
    assert ds.MLPRegressor(8, method=ds.Adam(0.01, epochs=7)).fit(X, y).n_iter_ == 7
    with pytest.raises(ds.FitError, match="Lower the learning rate"):
        ds.MLPRegressor(8, "identity", method=ds.SGD(10.0)).fit(X, y)


def test_max_iter_warns_and_a_warm_start_goes_on():
    X, y = surface()
    model = ds.MLPRegressor(32, alpha=0.1, max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        losses = [model.fit(X, y).loss_ for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    assert (model.n_iter_, len(model.loss_curve_)) == (2, 6)


def test_early_stopping_ends_before_the_noise_is_learnt():
    X, X_new, y, y_new = train_test_split(*load_diabetes(return_X_y=True), random_state=1)
    early, late = (ds.MLPRegressor(alpha=0, early_stopping=x).fit(X, y) for x in (True, False))
    assert early.score(X_new, y_new) > late.score(X_new, y_new) + 0.2


@pytest.mark.parametrize(("x_change", "y_change"), [(1, 1), (1e3, 1), (1e6, 1e6), (1e-3, 1e-3)])
def test_a_stream_whose_scale_changes(x_change, y_change):
    model = ds.MLPRegressor(32)
    for chunk in range(120):
        X, y = surface(200, chunk)
        X, y = (X * x_change, y * y_change) if chunk >= 40 else (X, y)
        assert model.partial_fit(X, y).score(X, y) > -1
    X, y = surface(seed=999)
    assert model.score(X * x_change, y * y_change) > 0.9


def test_a_stream_of_single_rows_goes_on_after_pickling():
    X = surface(600)[0]
    y, model = np.array(["a", "b", "c"])[sectors(X, 3)], ds.MLPClassifier(32)
    for row in range(599):
        model.partial_fit(X[row : row + 1], y[row : row + 1], classes=["a", "b", "c"])
    twin = pickle.loads(pickle.dumps(model))
    assert_array_equal(*(x.partial_fit(X[-1:], y[-1:]).predict_proba(X) for x in (model, twin)))
    assert model.score(X, y) > 0.7


def test_a_flag_that_is_set_half_the_time_does_not_jolt_a_stream():
    model, scores = ds.MLPRegressor(8), []
    for chunk in range(80):
        flag = np.arange(200) < (98 if chunk == 0 else 96 + 8 * (chunk % 2))
        scores.append(model.partial_fit(flag[:, None], flag).score(flag[:, None], flag))
    assert min(scores[40:]) > 0.99


def test_a_stream_keeps_what_a_fit_learnt():
    model = ds.MLPRegressor(32).fit(*surface())
    assert model.partial_fit(*surface(100, 1)).score(*surface(seed=2)) > 0.95


def test_frames_in_a_parallel_search():
    X, y = surface(400)
    frame = pd.DataFrame(X * UNITS, columns=["a", "b", "c"])
    search = GridSearchCV(ds.MLPRegressor(16), {"alpha": [1e4, 0.1]}, cv=2, n_jobs=2).fit(frame, y)
    assert search.best_params_ == {"alpha": 0.1}
    with pytest.raises(ValueError, match="feature names"):
        search.predict(frame[["c", "b", "a"]])


@pytest.mark.parametrize(
    "bad",
    [{"hidden_layer_sizes": (8, 0)}, {"activation": "gelu"}, {"alpha": -1}, {"method": "adam"}],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ds.MLPRegressor(**bad).fit(*surface(50))
