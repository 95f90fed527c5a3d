"""The default method against certified answers and exact solvers."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from curves import values
from numpy.testing import assert_allclose
from public_data import index, read_csv
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.svm import SVC

import downslope as ds

NONLINEAR, LINEAR = index("nist/problems.json"), index("nist_linear/problems.json")
ONLY_ROUNDING = ("Lanczos1", "Wampler1", "Wampler2")


def fit_nist(problem, start):
    names = [f"b{i + 1}" for i in range(len(problem["certified"]))]
    init = start and dict(zip(names, problem[start], strict=True))
    return ds.fit(f"y ~ {problem['formula']}", read_csv(problem["path"]), init=init), names


@pytest.mark.parametrize("start", ["start1", "start2"])
@pytest.mark.parametrize("problem", NONLINEAR + LINEAR)
def test_nist(problem, start):
    fit, names = fit_nist(problem, start)
    assert fit.status == "converged"
    assert_allclose([fit.params[name] for name in names], problem["certified"], rtol=1e-6)
    if problem["name"] not in ONLY_ROUNDING:
        assert_allclose([fit.stderr[name] for name in names], problem["certified_sd"], rtol=1e-4)


@pytest.mark.parametrize("problem", NONLINEAR)
def test_nist_with_no_starting_values(problem):
    fit, _ = fit_nist(problem, None)
    assert fit.loss * fit.rows == pytest.approx(problem["rss"], rel=1e-6, abs=1e-20)


LOSSES = {"squared": "squared", "logistic": "logit", "softmax": "softmax", "poisson": "log_poisson"}
TABLES = [x for x in index("tables/reference.json") if x.marks or "svm" not in x.values[0]["file"]]


@pytest.mark.parametrize("table", TABLES)
def test_real_tables_as_they_are(table):
    terms = (f"cat(`{x}`)" if x in table["categorical"] else f"`{x}`" for x in table["features"])
    fit = ds.fit(
        f"{table['target']} ~ linear({', '.join(terms)})",
        pd.read_parquet(table["path"]),
        loss=LOSSES[table["task"]],
        penalty=ds.L2(table["alpha"]) if table["alpha"] else None,
    )
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(table["objective"], rel=1e-9)
    assert_allclose(fit.params["intercept"], table["intercept"], rtol=1e-4, atol=1e-4)
    assert np.isfinite(fit.stderr["intercept"]).all()


def linear(X, w, b):
    return X @ w + b


def regression(rows, columns, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) * 10 ** rng.uniform(-2, 3, columns) + 5
    y = (X / X.std(0)) @ rng.normal(size=columns) + rng.standard_t(2, rows)
    return X, y, {"w": np.zeros(columns), "b": 0}


def linear_program(X, y, above, below, margin=0.0):
    """The least mean of above·max(r − margin, 0) + below·max(−r − margin, 0), by its dual."""
    design = scipy.sparse.csr_array(np.column_stack([X, np.ones(len(y))]).T)
    result = scipy.optimize.linprog(
        np.concatenate([margin - y, margin + y]),
        A_eq=scipy.sparse.hstack([design, -design]),
        b_eq=np.zeros(X.shape[1] + 1),
        bounds=[(0, above)] * len(y) + [(0, below)] * len(y),
    )
    return -result.fun / len(y)


@pytest.mark.parametrize(("rows", "columns"), [(12, 2), (400, 12), (12_000, 4)])
@pytest.mark.parametrize(
    ("loss", "program"),
    [
        ("absolute", (1, 1)),
        (ds.Quantile(0.9), (0.9, 0.1)),
        (ds.Quantile(0.01), (0.01, 0.99)),
        (ds.EpsilonInsensitive(0.7), (1, 1, 0.7)),
        (lambda p, y: np.abs(p - y), (1, 1)),
        (lambda p, y: np.where(y > p, 0.3 * (y - p), 0.7 * (p - y)), (0.3, 0.7)),
    ],
)
def test_losses_with_corners_match_linear_programs(loss, program, rows, columns):
    X, y, init = regression(rows, columns, rows)
    fit = ds.fit(linear, X, y, init=init, loss=loss)
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(linear_program(X, y, *program), rel=1e-7)


def test_hinge_matches_libsvm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    y = X[:, 0] + rng.normal(size=300) > 0
    problem = ds.Problem(
        linear, X, y, init={"w": np.zeros(5), "b": 0}, loss="hinge", penalty=ds.L2(0.01, on="w")
    )
    exact = SVC(kernel="linear", C=1 / 3, tol=1e-10).fit(X, y)
    assert problem.fit().loss == pytest.approx(
        problem.loss({"w": exact.coef_[0], "b": exact.intercept_[0]}), rel=1e-7
    )


@pytest.mark.parametrize(("rows", "columns"), [(200, 10), (20, 50), (30_000, 10)])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_elastic_net_matches_coordinate_descent(rows, columns, l1_ratio):
    X, y, init = regression(rows, columns, 1)
    fit = ds.fit(linear, X, y, init=init, penalty=ds.ElasticNet(0.4, l1_ratio, on="w"))
    exact = ElasticNet(alpha=0.2, l1_ratio=l1_ratio, tol=1e-14, max_iter=10**6).fit(X, y)
    assert_allclose(values(fit), [*exact.coef_, exact.intercept_], rtol=1e-5)


def test_sparse_logistic_matches_saga():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 8))
    y = X[:, 0] - X[:, 1] + rng.logistic(size=300) > 0
    fit = ds.fit(
        linear, X, y, init={"w": np.zeros(8), "b": 0}, loss="logit", penalty=ds.L1(0.03, on="w")
    )
    exact = LogisticRegression(l1_ratio=1, alpha=9, solver="saga", tol=1e-12, max_iter=10**5).fit(
        X, y
    )
    assert_allclose(values(fit), [*exact.coef_[0], *exact.intercept_], rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_bounds_match_bounded_least_squares(seed):
    X, y, init = regression(60, 25, seed)
    fit = ds.fit(linear, X, y, init=init, bounds={"w": (0, 0.5)}, fixed={"b": 0})
    exact = scipy.optimize.lsq_linear(X, y, (0, 0.5), "bvls", tol=1e-14)
    assert_allclose(fit.params["w"], exact.x, atol=1e-8)
