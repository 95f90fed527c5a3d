"""The default method on models with many parameters that are not linear."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from downslope.methods.schedule_free.rule import ScheduleFreeRule

NOISE = 0.3**2


def swish_network(X, W1, b1, w2, b2):
    hidden = X @ W1 + b1
    return (hidden / (1 + np.exp(-hidden))) @ w2 + b2


def rectified_network(X, W1, b1, w2, b2):
    return np.maximum(X @ W1 + b1, 0) @ w2 + b2


def surface(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 20))
    signal = np.sin(X[:, 0]) * X[:, 1] + abs(X[:, 2]) + 0.2 * X[:, 3:].sum(1)
    return X, signal + rng.normal(0, NOISE**0.5, rows)


def first_weights(size=1.0, columns=20):
    rng = np.random.default_rng(0)
    W1, w2 = size * rng.normal(0, 0.2, (columns, 32)), size * rng.normal(0, 0.2, 32)
    return {"W1": W1, "b1": np.zeros(32), "w2": w2, "b2": 0.0}


def factors(user, item, U, V):
    return (U[user] * V[item]).sum(1)


def full_matrix(scale=1.0):
    """Every rating is known, so the singular values give the optimum."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(150, 3)) @ rng.normal(size=(3, 80)) + rng.normal(size=(150, 80))
    user, item = np.divmod(np.arange(matrix.size), 80)
    return {"user": user, "item": item}, scale * matrix


def decays(t, group, a, k):
    return a[group] * np.exp(-k[group] * t)


def groups(count=400, each=20):
    rng = np.random.default_rng(0)
    table = {"t": rng.uniform(0, 4, count * each), "group": np.repeat(np.arange(count), each)}
    truth = 10 ** rng.uniform(0.5, 2, count), rng.uniform(0.3, 1.5, count)
    return table, decays(*table.values(), *truth) + rng.normal(0, 0.1, count * each), truth


def test_the_rule_is_the_papers():
    rng, rule = np.random.default_rng(0), ScheduleFreeRule(0.1)
    params = fast = mean = rng.normal(size=3)
    state, square, total = rule.init(params), 0, 0
    for step in range(40):
        gradient = rng.normal(size=3)
        params, state = rule.update(params, gradient, state, 0.1, step)
        square = 0.99 * square + 0.01 * gradient**2
        spread = np.sqrt(square / (1 - 0.99 ** (step + 1)))
        fast = fast - 0.1 * min((step + 1) / 20, 1) * gradient / spread
        total += (weight := (step + 1) * (step + 2))
        mean = mean + weight / total * (fast - mean)
        assert_allclose(params, 0.1 * fast + 0.9 * mean)
        assert_allclose(rule.result(params, state), mean)


@pytest.mark.parametrize(
    ("model", "start_size", "column_units", "y_unit", "y_offset", "dtype"),
    [
        (swish_network, 1, 1, 1, 0, np.float64),
        (swish_network, 0, 1, 1e-4, 0, np.float64),
        (rectified_network, 1, 1, 1e3, 1e5, np.float64),
        (rectified_network, 1, np.logspace(-3, 4, 20), 1, 0, np.float64),
        (rectified_network, 0, 1e3, 1, 0, np.float32),
    ],
)
def test_a_users_network_nears_the_noise(model, start_size, column_units, y_unit, y_offset, dtype):
    (X, y), (X_new, y_new) = surface(20_000, 0), surface(5000, 1)
    init = first_weights(start_size)
    fit = ds.fit(model, X * column_units, y * y_unit + y_offset, init=init, dtype=dtype)
    predicted = (fit.predict(X_new * column_units) - y_offset) / y_unit
    assert fit.status == "stopped"
    assert np.mean((predicted - y_new) ** 2) < 1.4 * NOISE  # A linear model has 9 times the noise.
    assert fit.loss == np.min(fit.history.loss) == fit.history.loss[-1]


@given(st.integers(-8, 8), st.sampled_from([0.0, 0.01, 1.0]), st.integers(0, 9))
@settings(max_examples=12)
def test_a_factorisation_reaches_the_singular_values(power, start_size, seed):
    table, matrix = full_matrix(10.0**power)
    rng = np.random.default_rng(seed)
    init = {"U": start_size * rng.normal(size=(150, 3)), "V": start_size * rng.normal(size=(80, 3))}
    fit = ds.fit(factors, table, matrix.ravel(), init=init, seed=seed)
    least = np.sum(np.linalg.svd(matrix, compute_uv=False)[3:] ** 2) / matrix.size
    assert fit.status == "stopped"
    assert fit.loss == pytest.approx(least, rel=1e-5, abs=0)


def test_a_penalty_shrinks_the_singular_values_and_unused_rows_rest():
    table, matrix = full_matrix()
    init, alpha = {"U": np.zeros((151, 3)), "V": np.zeros((80, 3))}, 0.005
    fit = ds.fit(factors, table, matrix.ravel(), init=init, penalty=ds.L2(alpha, on=["U", "V"]))
    expected = np.linalg.svd(matrix, compute_uv=False)[:3] - alpha * matrix.size / 2
    found = np.linalg.svd(fit.params["U"] @ fit.params["V"].T, compute_uv=False)[:3]
    assert_allclose(found, expected, rtol=2e-3)
    assert not fit.params["U"][150].any()


@pytest.mark.parametrize("has_init", [True, False])
def test_each_group_matches_its_own_curve_fit(has_init):
    table, y, truth = groups()
    init = {"a": np.ones(400), "k": np.ones(400)} if has_init else {}
    time_unit = 1 if has_init else 1e4
    fit = ds.fit(decays, table | {"t": table["t"] * time_unit}, y, init=init)
    for group in range(0, 400, 7):
        rows, start = table["group"] == group, [each[group] for each in truth]
        best, covariance = scipy.optimize.curve_fit(
            lambda t, a, k: a * np.exp(-k * t), table["t"][rows], y[rows], start
        )
        found = fit.params["a"][group], fit.params["k"][group] * time_unit
        assert (abs(found - best) < 0.2 * np.sqrt(np.diag(covariance))).all()


def test_bounds_and_weights_hold():
    table, y, truth = groups()
    y[::5], weights = 1e3, np.arange(len(y)) % 5 > 0
    fit = ds.fit(decays, table, y, weights=weights, bounds={"k": (0.5, None)})
    assert_array_equal(fit.params["k"][truth[1] < 0.45], 0.5)
    assert np.median(abs(fit.params["k"] - truth[1])[truth[1] > 0.5]) < 0.02


def test_counts_with_a_large_mean():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.outer(rng.uniform(20, 60, 600), rng.uniform(20, 60, 12)))
    row, column = np.divmod(np.arange(counts.size), 12)
    table = {"row": row, "column": column}
    fit = ds.fit(
        lambda row, column, a, b: a[row] * b[column], table, counts.ravel(), loss="poisson"
    )
    independent = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    assert_allclose(fit.predict(table), independent.ravel(), rtol=1e-3)


def test_an_l1_penalty_gives_exact_zeros():
    X, y = surface(4000, 0)
    X[:, 10:] = np.random.default_rng(1).normal(size=(4000, 10))
    penalty = [ds.L1(0.003, on="W1"), ds.L2(0.003, on="w2")]
    fit = ds.fit(rectified_network, X, y, init=first_weights(), penalty=penalty)
    assert np.mean(fit.params["W1"][10:] == 0) > 0.5
    assert np.mean((fit.predict(X) - y) ** 2) < 0.7  # The lost columns are worth 0.4.


def test_sparse_rows_into_a_classifier():
    rng = np.random.default_rng(0)
    words = rng.integers(100, size=(8000, 2)) + np.array([0, 100])
    X = scipy.sparse.csr_array((np.ones(16_000), words.ravel(), np.arange(0, 16_001, 2)))
    y = words.sum(1) % 2 == 0  # No linear model does better than chance.
    init = first_weights(columns=200)
    fit = ds.fit(rectified_network, X[:7000], y[:7000], init=init, loss="logit")
    assert np.mean(fit.classify(X[7000:]) == y[7000:]) > 0.99


def test_steps_out_of_the_models_range_are_taken_back():
    rng = np.random.default_rng(0)
    group, truth = np.repeat(np.arange(700), 10), rng.uniform(0.01, 1, 700)
    x = rng.uniform(0, 1, 7000)
    y = np.sqrt(truth[group]) * x
    fit = ds.fit(
        lambda x, group, a: np.sqrt(a[group]) * x,
        {"x": x, "group": group},
        y,
        init={"a": np.ones(700)},
    )
    assert_allclose(fit.params["a"], truth, rtol=1e-3)


def test_a_start_with_no_slope_anywhere_near_is_an_error():
    X, y = surface(500, 0)
    with pytest.raises(ds.FitError, match="no slope"):
        ds.fit(
            lambda X, W1, b1, w2, b2: np.maximum(rectified_network(X, W1, b1, w2, b2) - 1e9, 0),
            X,
            y,
            init=first_weights(),
        )


def test_a_start_that_is_not_finite_is_named():
    table, y, _ = groups()
    with pytest.raises(ValueError, match="not finite at the starting values"):
        ds.fit(decays, table, y, init={"a": np.ones(400), "k": np.full(400, -1e3)})


def test_a_callback_ends_the_fit_and_threads_change_no_bit():
    problem = ds.Problem(rectified_network, *surface(20_000, 0), init=first_weights())

    def three_epochs(**keywords):
        losses = []
        fit = problem.fit(callback=lambda x: losses.append(x.loss) or len(losses) == 3, **keywords)
        assert (fit.status, fit.loss, len(losses)) == ("stopped", min(losses), 3)
        return fit.params["W1"]

    assert_array_equal(three_epochs(threads=1), three_epochs(threads=2))
    assert not np.array_equal(three_epochs(), three_epochs(seed=1))


@pytest.mark.parametrize("seed", range(4))
def test_no_peak_of_many_is_lost_without_starting_values(seed):
    def peaks(x, group, height, centre, width):
        return height[group] * np.exp(-0.5 * ((x - centre[group]) / width[group]) ** 2)

    rng = np.random.default_rng(seed)
    table = {"x": rng.uniform(400, 600, 60_000), "group": np.repeat(np.arange(1500), 40)}
    truth = [rng.uniform(*limits, 1500) for limits in ((3, 8), (490, 530), (12, 25))]
    noise = rng.normal(0, 0.1, 60_000)
    y = peaks(*table.values(), *truth) + noise
    errors = ds.fit(peaks, table, y).predict(table) - y
    found, at_truth = (np.bincount(table["group"], x**2) for x in (errors, noise))
    assert (found < 1.01 * at_truth).all()
