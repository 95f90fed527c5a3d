"""Penalty paths, against scikit-learn's and against a grid search."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from matplotlib.figure import Figure
from sklearn import linear_model as peers
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, StratifiedKFold
from sklearn.utils.estimator_checks import check_estimator

import downslope as ds
from downslope.methods.active_set import GramOperator, L1Quadratic

ALPHAS = [0.3, 0.03, 0.003]


def data(rows=200, columns=6, seed=0, shared=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + shared * rng.normal(size=(rows, 1))
    return X, X[:, :3] @ [1, -1, 0.5] + rng.normal(size=rows)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [ds.LinearRegressorCV, ds.LinearClassifierCV])
def test_scikit_learns_checks(kind):
    results = check_estimator(kind(alphas=[0.1, 0.01], cv=2), on_fail=None)
    assert not [(x["check_name"], x["exception"]) for x in results if x["status"] == "failed"]


@pytest.mark.parametrize("shape", [(200, 6), (40, 150)])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
@pytest.mark.parametrize("cv", [3, ShuffleSplit(2, train_size=0.5, random_state=0)])
def test_least_squares_is_elastic_net_cv(shape, l1_ratio, cv):
    X, y = data(*shape)
    options = {"l1_ratio": l1_ratio, "cv": cv, "alphas": 8, "eps": 0.03}
    weights = np.arange(len(y)) % 3
    peer = peers.ElasticNetCV(tol=1e-11, max_iter=10**5, **options).fit(X, y, weights)
    ours = ds.LinearRegressorCV(**options).fit(X + 1e6, y, weights)
    assert ours.alphas_ == pytest.approx(peer.alphas_)
    assert ours.mse_path_ == pytest.approx(peer.mse_path_, rel=1e-5)
    assert ours.alpha_ == pytest.approx(peer.alpha_)
    assert ours.predict(X + 1e6) == pytest.approx(peer.predict(X), abs=1e-5)
    assert np.array_equal(ours.coef_ == 0, peer.coef_ == 0)


@pytest.mark.parametrize("edges", [[0], [-1, 1]])
@pytest.mark.parametrize(("l1_ratio", "form"), [(0, np.array), (1, scipy.sparse.csr_array)])
def test_a_classifiers_path_is_that_of_separate_fits(edges, l1_ratio, form):
    X, y = data()
    labels = np.array(["a", "b", "c"])[np.digitize(y, edges)]
    cv = StratifiedKFold(3, shuffle=True, random_state=0)
    ours = ds.LinearClassifierCV(alphas=ALPHAS, l1_ratio=l1_ratio, cv=cv).fit(form(X), labels)

    def peer(alpha, rows):
        options = {"l1_ratio": l1_ratio, "solver": "saga", "tol": 1e-9, "max_iter": 10**5}
        model = peers.LogisticRegression(alpha=alpha * len(labels[rows]), **options)
        return model.fit(X[rows], labels[rows])

    train, test = next(cv.split(X, labels))
    expected = [log_loss(labels[test], peer(x, train).predict_proba(X[test])) for x in ALPHAS[1:]]
    assert ours.loss_path_[1:, 0] == pytest.approx(expected, rel=1e-4)
    best = peer(ours.alpha_, slice(None))
    assert ours.predict_proba(X) == pytest.approx(best.predict_proba(X), abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "poisson"},
        {"loss": "huber", "fit_intercept": False},
        {"fit_intercept": False, "l1_ratio": 0.5},
    ],
)
def test_other_losses_and_scores_match_a_grid_search(options):
    X, y = data()
    y, groups, search = y - y.min(), np.arange(200) % 7, {"cv": GroupKFold(2), "scoring": "r2"}
    ours = ds.LinearRegressorCV(alphas=ALPHAS, **options, **search).fit(X, y, groups=groups)
    grid = GridSearchCV(ds.LinearRegressor(**options), {"alpha": ALPHAS}, **search)
    grid.fit(X, y, groups=groups)
    assert ours.scores_.mean(1) == pytest.approx(grid.cv_results_["mean_test_score"], rel=1e-4)
    assert ours.coef_ == pytest.approx(grid.best_estimator_.coef_, abs=1e-6)


def test_columns_that_are_constant_repeated_or_in_one_fold_only():
    X, y = data()
    X = np.column_stack([X, X[:, 0], np.full(200, 0.1), 0.3 * (np.arange(200) < 5)])
    ours = ds.LinearRegressorCV(l1_ratio=1, cv=KFold(4), alphas=10).fit(X, y)
    peer = peers.LassoCV(cv=KFold(4), alphas=10, tol=1e-11, max_iter=10**5).fit(X, y)
    assert ours.mse_path_ == pytest.approx(peer.mse_path_, rel=1e-6)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(3, 30), st.integers(3, 40), st.booleans())
def test_the_active_set_method_meets_the_optimality_conditions(seed, rows, columns, is_compiled):
    X, y = data(rows, columns, seed, shared=10)
    hessian = X.T @ X if is_compiled else GramOperator(X)
    quadratic = L1Quadratic(hessian, -X.T @ y, np.zeros(columns))
    for l1 in (10, 0.01, 1):
        w = quadratic.solve(l1)
        gradient = X.T @ (X @ w - y) / l1
        assert abs(gradient).max() < 1 + 1e-5
        assert gradient[w != 0] == pytest.approx(-np.sign(w[w != 0]), abs=1e-5)


@pytest.mark.parametrize("loss", ["squared", "log_loss"])
def test_a_lasso_on_thousands_of_correlated_columns(loss):
    X, y = data(60, 2100, shared=30)
    if loss == "squared":
        fitted = ds.LinearRegressor(alpha=0.01, l1_ratio=1).fit(X, y)
        residuals = fitted.predict(X) - y
    else:
        fitted = ds.LinearClassifier(alpha=0.001, l1_ratio=1).fit(X, y > X[:, 0] / 2)
        residuals = fitted.predict_proba(X)[:, 1] - (y > X[:, 0] / 2)
    gradient, w = X.T @ residuals / 60 / fitted.alpha, fitted.coef_.ravel()
    assert abs(gradient).max() < 1 + 1e-4
    assert gradient[w != 0] == pytest.approx(-np.sign(w[w != 0]), abs=1e-4)


@pytest.mark.parametrize("alphas", [[], [-1], [np.nan], ["a"], 0])
def test_bad_alphas_are_refused(alphas):
    with pytest.raises(ValueError, match="alphas"):
        ds.LinearRegressorCV(alphas=alphas).fit(*data())


def test_the_picture_names_the_largest_coefficients():
    X, y = data()
    fitted = ds.LinearRegressorCV(l1_ratio=1).fit(pd.DataFrame(X, columns=list("abcdef")), y)
    upper, lower = fitted.plot(Figure().subplots(2))
    assert set(upper.get_legend_handles_labels()[1][:3]) == set("abc")
    assert lower.lines[1].get_ydata() == pytest.approx(fitted.mse_path_.mean(1))


def test_a_methods_settings_can_be_searched():
    method = ds.SGD(0.5, momentum=0.5, epochs=3)
    grid = {"method__learning_rate": [1e-6, 0.03]}
    search = GridSearchCV(ds.LinearRegressor(method=method), grid, cv=2).fit(*data())
    best = search.best_estimator_.method
    assert (best.learning_rate, best.momentum, method.learning_rate) == (0.03, 0.5, 0.5)
    with pytest.raises(ValueError, match="learning_rate"):
        search.estimator.set_params(method__learningrate=1)


@pytest.mark.parametrize("columns", [100, 1600])
def test_sparse_least_squares(columns):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((300, columns), density=0.03, format="csr", rng=rng)
    y, weights = X[:, :9].sum(1) + rng.normal(0, 0.1, 300), rng.random(300)
    options = {"cv": 2, "alphas": 4, "eps": 0.1}
    ours = ds.LinearRegressorCV(l1_ratio=1, **options).fit(X, y, weights)
    peer = peers.LassoCV(tol=1e-10, **options).fit(X.toarray(), y, weights)
    assert ours.mse_path_ == pytest.approx(peer.mse_path_, rel=1e-4)
    assert ours.coef_ == pytest.approx(peer.coef_, abs=1e-6)


def test_a_wide_l2_path():
    X, y = data(120, 210)
    ours = ds.LinearClassifierCV(alphas=ALPHAS, cv=2).fit(X, y > 0)
    peer = peers.LogisticRegression(solver="newton-cholesky", tol=1e-10)
    grid = {"alpha": 60 * np.array(ALPHAS)}
    search = GridSearchCV(peer, grid, cv=2, scoring="neg_log_loss").fit(X, y > 0)
    assert ours.scores_.mean(1) == pytest.approx(search.cv_results_["mean_test_score"], rel=1e-3)
