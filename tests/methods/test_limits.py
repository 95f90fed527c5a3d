"""`Auto(steps=..., tolerance=...)` binds whichever solver the default method picks."""

import numpy as np
import pytest
import scipy.sparse

import downslope as ds


def sparse_regression():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((1500, 700), density=0.05, format="csr", rng=rng)
    y = X @ rng.normal(size=700) + rng.normal(size=1500)
    options = {"init": {"w": np.zeros(700)}, "penalty": ds.L2(0.01, on="w")}
    return ds.Problem(lambda X, w: X @ w, X, y, **options)


def network():
    """It has 603 parameters."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 7))
    y = np.sin(X[:, 0]) * X[:, 1] + rng.normal(0, 0.3, 3000)
    init = {"W": rng.normal(0, 0.3, (7, 67)), "b": np.zeros(67), "v": rng.normal(0, 0.1, 67)}
    return ds.Problem(lambda X, W, b, v: np.maximum(X @ W + b, 0) @ v, X, y, init=init)


def factorisation():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(150, 3)) @ rng.normal(size=(3, 80)) + rng.normal(size=(150, 80))
    user, item = np.divmod(np.arange(matrix.size), 80)
    init = {"U": rng.normal(size=(150, 3)), "V": rng.normal(size=(80, 3))}
    table, y = {"user": user, "item": item}, matrix.ravel()
    return ds.Problem(lambda user, item, U, V: (U[user] * V[item]).sum(1), table, y, init=init)


def clusters():
    X = np.random.default_rng(0).random((3000, 2))
    model = lambda X, centres: ((X[:, None] - centres) ** 2).sum(2).min(1)  # noqa: E731
    return ds.Problem(model, X, init={"centres": X[:12]}, loss="model")


def fitted(problem, **limits):
    try:
        return problem.fit(ds.Auto(**limits))
    except ds.FitError as error:
        return error.fit


@pytest.mark.parametrize(
    ("make", "solver", "status"),
    [
        (sparse_regression, "L-BFGS", "failed"),
        (network, "schedule-free", "budget"),
        (factorisation, "schedule-free", "budget"),
        (clusters, "Lloyd", "budget"),
    ],
)
def test_steps_is_the_budget_of_the_whole_fit(make, solver, status):
    problem = make()
    needed = fitted(problem).steps
    for steps in (2, needed // 2, needed - 2):
        fit = fitted(problem, steps=steps)
        assert solver in fit.result.solution.method
        assert (fit.steps, fit.history.step[-1], fit.status) == (steps, steps, status)
        assert fit.loss < fit.history.loss[0]


@pytest.mark.parametrize("make", [sparse_regression, network, factorisation, clusters])
def test_a_looser_tolerance_ends_sooner(make):
    problem = make()
    loose, tight = (problem.fit(ds.Auto(tolerance)) for tolerance in (1.0, 0.05))
    assert loose.steps < tight.steps
    assert tight.loss < loose.loss
    assert loose.status == tight.status != "budget"
