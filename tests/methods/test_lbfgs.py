"""The default method on wide and sparse linear models, against answers from elsewhere."""

import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given, settings, strategies as st
from sklearn.linear_model import ElasticNet, LassoLars, LogisticRegression, QuantileRegressor, Ridge
from sklearn.svm import SVC

import downslope as ds
from downslope.methods import auto
from downslope.methods.lbfgs import solve as lbfgs
from downslope.methods.lbfgs.sums import column_means, linear_core
from downslope.methods.monitor import Monitor
from downslope.methods.termination import Ending


class OnlyLBFGS:
    """The method itself, so that small problems reach it."""

    def minimise(self, objective, run):
        return lbfgs.solve(objective, Monitor(objective, run, "L-BFGS"))


def line(X, w, b):
    return X @ w + b


def fit(X, y, outputs=(), method=OnlyLBFGS(), **options):  # noqa: B008
    init = {"w": np.zeros((X.shape[1], *outputs)), "b": np.zeros(outputs)}
    return ds.fit(line, X, y, init=init, method=method, **options)


def sparse_data(rows=400, columns=40, seed=0):
    rng = np.random.default_rng(seed)
    cells = rng.normal(1, 1, (rows, columns)) * (rng.random((rows, columns)) < 0.15)
    signal = cells @ rng.normal(size=columns) / 2
    return scipy.sparse.csr_array(cells), signal - signal.mean() + rng.normal(size=rows)


def ridge(X, y, alpha, weights):
    """By the dual, which holds for more columns than rows too."""
    shares = weights / weights.sum()
    centred = np.sqrt(shares)[:, None] * (X - shares @ X)
    kernel = centred @ centred.T + alpha / 2 * np.eye(len(X))
    return centred.T @ np.linalg.solve(kernel, np.sqrt(shares) * (y - shares @ y))


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([20, 200]), st.floats(-3, 1))
def test_weighted_ridge_whichever_side_is_longer(seed, rows, power):
    X, y = sparse_data(rows, seed=seed)
    weights = np.random.default_rng(seed).integers(0, 4, rows) + np.eye(rows)[0]
    result = fit(X, y, weights=weights, penalty=ds.L2(10**power, on="w"))
    assert result.params["w"] == pytest.approx(ridge(X.toarray(), y, 10**power, weights), abs=1e-4)


def test_raw_correlated_columns_with_offsets():
    rng = np.random.default_rng(1)
    plain = np.cumsum(rng.normal(size=(1500, 650)), 1)
    y = plain @ rng.normal(size=650) / 100 + rng.normal(size=1500)
    X = plain * 10 ** rng.uniform(-3, 3, 650)
    X[:, 0] = 1.7e9 + 600 * plain[:, 0]
    design = np.column_stack([plain, np.ones(1500)])
    result = fit(X, y, method=None)
    assert result.status == "converged"
    assert result.predict(X) == pytest.approx(design @ np.linalg.lstsq(design, y)[0], abs=1e-5)
    assert result.history.loss[0] > result.history.loss[-1] == result.loss


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_elastic_net_has_the_same_exact_zeros(l1_ratio):
    X, y = sparse_data()
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    peer = ElasticNet(0.05, l1_ratio=l1_ratio, tol=1e-12).fit(X.toarray(), y)
    w = fit(X, y, penalty=ds.ElasticNet(0.1, l1_ratio, on="w")).params["w"]
    assert 0 < np.count_nonzero(w) < len(w)
    assert np.array_equal(w == 0, peer.coef_ == 0)
    assert w == pytest.approx(peer.coef_, abs=1e-5)


def test_repeated_entries_add_up():
    X, y = sparse_data()
    parts = np.repeat(abs(X.data), 9) / 9, np.repeat(X.indices % 3, 9), 9 * X.indptr
    X = scipy.sparse.csr_array(parts, (400, 3))
    expected = np.linalg.lstsq(np.c_[X.toarray(), np.ones(400)], y)[0]
    assert fit(X, y).params["w"] == pytest.approx(expected[:-1], abs=1e-6)


def test_bounds():
    X, y = sparse_data()
    limits = np.r_[np.zeros(40), -np.inf], np.r_[np.full(40, 0.5), np.inf]
    peer = scipy.optimize.lsq_linear(np.c_[X.toarray(), np.ones(400)], y, limits, method="bvls")
    assert fit(X, y, bounds={"w": (0, 0.5)}).params["w"] == pytest.approx(peer.x[:-1], abs=1e-5)


def test_softmax_with_either_layout_of_the_classes():
    X, y = sparse_data()
    X, labels = X.toarray() + 100, np.digitize(y, [-1, 0, 1])
    peer = LogisticRegression(alpha=4, solver="newton-cholesky", tol=1e-12).fit(X, labels)
    options = {"loss": "softmax", "penalty": ds.L2(0.01, on="w")}
    assert pytest.approx(peer.coef_, abs=1e-5) == fit(X, labels, (4,), **options).params["w"].T
    init = {"w": np.zeros((4, 40)), "b": np.zeros(4)}
    turned = ds.fit(
        lambda X, w, b: X @ w.T + b, X, labels, init=init, method=OnlyLBFGS(), **options
    )
    assert turned.params["w"] == pytest.approx(peer.coef_, abs=1e-5)


@pytest.mark.parametrize(
    "loss", [ds.Quantile(0.8), lambda p, y: np.where(y > p, 0.8 * (y - p), 0.2 * (p - y))]
)
def test_quantile_against_a_linear_program(loss):
    X, y = sparse_data()
    peer = QuantileRegressor(quantile=0.8, alpha=0.003).fit(X.toarray(), y)
    residuals = y - peer.predict(X.toarray())
    best = np.maximum(0.8 * residuals, -0.2 * residuals).mean() + 0.003 * abs(peer.coef_).sum()
    assert fit(X, y, loss=loss, penalty=ds.L1(0.003, on="w")).loss == pytest.approx(best, rel=1e-6)


def test_hinge_against_libsvm():
    X, y = sparse_data()
    peer = SVC(C=1 / 4, kernel="linear", tol=1e-9).fit(X.toarray(), y > 0)
    result = fit(X, y > 0, loss="hinge", penalty=ds.L2(0.01, on="w"))
    assert result.params["w"] == pytest.approx(peer.coef_[0], abs=2e-3)


def test_corners_do_not_hide_a_long_valley():
    """Only the intercept can fit the empty row, and every other row must make up for it."""
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_array(np.vstack([np.diag(rng.uniform(0.1, 1, 100)), np.zeros(100)]))
    assert fit(X, np.append(rng.normal(size=100), 3), loss="absolute").loss < 1e-9


def test_a_penalty_function():
    X, y = sparse_data()
    differences = np.diff(np.eye(41)[:40], axis=0)
    design = np.c_[X.toarray(), np.ones(400)]
    best = np.linalg.solve(design.T @ design / 400 + differences.T @ differences, y @ design / 400)
    result = fit(X, y, penalty=lambda w: ((w[1:] - w[:-1]) ** 2).sum())
    assert result.params["w"] == pytest.approx(best[:-1], abs=1e-6)


@pytest.fixture
def counts():
    rng = np.random.default_rng(2)
    group = rng.permutation(np.arange(30_000) % 1000)
    return {"group": group, "n": rng.poisson(np.exp(rng.normal(1.5, 0.5, 1000))[group])}


@pytest.mark.parametrize(
    ("formula", "loss"),
    [("n ~ linear(cat(group))", "log_poisson"), ("n ~ exp(linear(cat(group)))", "poisson")],
)
def test_a_thousand_levels(counts, formula, loss):
    logs = np.log(np.bincount(counts["group"], counts["n"]) / 30)
    params = ds.fit(formula, counts, loss=loss).params
    assert list(params.values()) == pytest.approx([logs[0], *(logs[1:] - logs[0])], abs=1e-5)


@pytest.mark.parametrize(("level", "name"), [(9, r"group\[9\]"), (0, "intercept")])
def test_a_level_with_no_counts_is_unbounded(counts, level, name):
    counts["n"][counts["group"] == level] = 0
    with pytest.warns(ds.UnboundedWarning, match=name):
        assert ds.fit("n ~ linear(cat(group))", counts, loss="log_poisson").status == "unbounded"


def test_separable_classes_are_unbounded():
    X, y = sparse_data(30)
    with pytest.warns(ds.UnboundedWarning):
        result = fit(X, y > 0, loss="logit")
    assert np.array_equal(result.classify(X), y > 0)


def test_group_means_take_up_an_offset():
    rng = np.random.default_rng(3)
    group, seconds = np.arange(7000) % 700, rng.uniform(0, 3600, 7000)
    data = {"group": group, "t": 1.7e9 + seconds, "y": group % 7 + 0.01 * seconds}
    result = ds.fit(lambda group, t, a, b: a[group] + b * t, data, "y")
    assert result.params["b"] == pytest.approx(0.01, rel=1e-6)


def test_a_million_columns_take_memory_in_proportion():
    rng = np.random.default_rng(4)
    parts = rng.normal(size=500), rng.choice(10**6, 500, replace=False), np.arange(0, 501, 5)
    X, y = scipy.sparse.csr_array(parts, (100, 10**6)), rng.normal(size=100)
    tracemalloc.start()
    w = fit(X, y, method=None, penalty=ds.L2(0.01, on="w")).params["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert w[X.indices] == pytest.approx(
        ridge(X[:, X.indices].toarray(), y, 0.01, y * 0 + 1), abs=1e-5
    )
    assert np.count_nonzero(w) == 500
    assert peak < 30 * w.nbytes


def test_budget_and_callback():
    X, y = sparse_data(columns=700)
    penalty = ds.L2(0.01, on="w")
    with pytest.raises(ds.FitError, match="still falling after 2 steps") as caught:
        fit(X, y, method=ds.Auto(steps=2), penalty=penalty)
    stopped = fit(X, y, method=None, penalty=penalty, callback=lambda so_far: so_far.steps == 2)
    assert (stopped.status, stopped.loss) == ("stopped", caught.value.fit.loss)


def test_errors_follow_where_there_are_few_enough_parameters():
    X, y = sparse_data()
    design = np.c_[X.toarray(), np.ones(400)]
    variance = np.linalg.lstsq(design, y)[1] / (400 - 41)
    errors = np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    assert fit(X, y).stderr["w"] == pytest.approx(errors[:-1])


def test_column_sums_see_through_factors_and_signs():
    X = np.random.default_rng(5).normal(size=(50, 3))
    init = {"w": np.zeros(3), "b": 0}
    objective = ds.Problem(lambda X, w, b: b / 2 - X @ (3 * w), X, X[:, 0], init=init).objective
    _, means, squares = column_means(objective, np.zeros(4), by_curvature=False)
    columns = np.c_[-3 * X, np.full(50, 0.5)]
    assert np.array([means, squares]) == pytest.approx(np.mean([columns, columns**2], 1))


@pytest.mark.parametrize(
    ("model", "has_core"),
    [
        (lambda X, w: X @ w, True),
        (lambda X, w: 1 / (1 + np.exp(-X @ w)), True),
        (lambda X, w: (X @ w) ** 2, False),
        (lambda X, w: np.maximum(X @ w, 0), False),
        (lambda X, w: X @ np.exp(w), False),
    ],
)
def test_which_models_have_a_linear_core(model, has_core):
    problem = ds.Problem(model, np.eye(3), np.ones(3), init={"w": np.ones(3)})
    assert (linear_core(problem.objective.graph) is not None) == has_core


@pytest.mark.parametrize("l1_ratio", [0, 1], ids=["ridge", "lasso"])
def test_spectra_with_more_columns_than_rows(l1_ratio):
    rng = np.random.default_rng(0)
    X = np.cumsum(rng.normal(size=(60, 700)), 1)
    y = X[:, [50, 200]] @ [0.1, -0.1] + rng.normal(size=60)
    exact = (LassoLars(0.002) if l1_ratio else Ridge(0.002 * 60)).fit(X, y)
    ours = ds.LinearRegressor(alpha=0.002, l1_ratio=l1_ratio).fit(X, y)
    assert ours.coef_ == pytest.approx(exact.coef_, abs=1e-5)


@pytest.mark.parametrize("has_intercept", [True, False])
def test_a_linear_rate_of_many_columns_finds_a_start_above_zero(has_intercept):
    rng = np.random.default_rng(0)
    X = rng.random((2000, 100))
    y = rng.poisson(X @ rng.random(100))
    fixed = {} if has_intercept else {"b": 0.0}
    result = fit(X, y, loss="poisson", method=ds.Auto(), errors=None, fixed=fixed)
    assert result.status == "converged"
    assert (y / result.predict(X) - 1) @ X / len(y) == pytest.approx(0, abs=1e-6)


def test_it_goes_on_from_where_the_trust_region_stalled(monkeypatch):
    def stalls_at_the_optimum(objective, monitor, plan):
        solution = trust_region(objective, monitor, plan)
        monitor.ending = Ending.STALLED
        return solution

    X = np.linspace(-1, 1, 50)[:, None]
    y = np.random.default_rng(0).poisson(5 + X[:, 0])
    problem = ds.Problem(lambda X, w, b: X @ w + b - 9, X, y, init={"w": [0.0]}, loss="poisson")
    expected, trust_region = problem.fit(), auto.solve_by_trust_region
    monkeypatch.setattr(auto, "solve_by_trust_region", stalls_at_the_optimum)
    result = problem.fit()
    assert "L-BFGS" in result.result.solution.method
    assert result.loss == pytest.approx(expected.loss)
    assert result.steps <= expected.steps + 1


def rare_levels():
    rng = np.random.default_rng(0)
    parts = np.ones(5000), rng.zipf(1.4, 5000) % 700, np.arange(5001)
    X = scipy.sparse.csr_array(parts, (5000, 700))
    return X, rng.poisson(np.exp(X @ rng.normal(0, 1.5, 700) - 1))


def test_rare_levels_without_events_diverge():
    with pytest.warns(ds.UnboundedWarning):
        fit(*rare_levels(), loss="log_poisson", errors=None)


def test_a_penalty_that_smooths_levels_beside_an_intercept():
    X, y = rare_levels()
    result = fit(X, y, penalty=lambda w: 1e-4 * np.sum(np.diff(w) ** 2), errors=None)
    differences = np.diff(np.eye(700), axis=0)
    expected = np.linalg.solve(X.T @ X + 0.5 * differences.T @ differences, X.T @ y)
    assert result.params["w"] + result.params["b"] == pytest.approx(expected, abs=1e-4)
    assert result.steps < 120


def test_a_ridge_on_more_columns_than_rows_in_unequal_units():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(100, 500)) + rng.normal(size=(100, 1))) * np.logspace(-1, 1, 500)
    y = rng.normal(size=100)
    result = fit(X, y, penalty=ds.L2(0.01, on="w"), errors=None)
    assert result.params["w"] == pytest.approx(ridge(X, y, 0.01, np.ones(100)), abs=1e-6)
    assert result.steps < 500


def test_an_offset_in_y_costs_an_absolute_loss_few_steps():
    X, y = sparse_data()
    plain, offset = (fit(X, y + each, loss="absolute", errors=None) for each in (0, 1e7))
    assert offset.loss == pytest.approx(plain.loss)
    assert offset.steps < 1.5 * plain.steps
