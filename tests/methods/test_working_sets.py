"""Piecewise linear losses on many rows, solved on the rows near their corners."""

import numpy as np
import pytest
import scipy.optimize

import downslope as ds


@pytest.mark.parametrize("q", [0.5, 0.9])
def test_quantiles_of_groups_in_under_ten_passes(q):
    rng = np.random.default_rng(0)
    group = np.sort(rng.integers(3, size=1_000_000))
    y = (1 + group) * rng.standard_t(3, len(group))
    problem = ds.Problem("y ~ m[group]", {"group": group, "y": y}, loss=ds.Quantile(q))
    fit, exact = problem.fit(), [np.quantile(y[group == each], q) for each in range(3)]
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(problem.loss({"m": exact}), rel=2e-9)
    assert fit.loss == pytest.approx(problem.loss(fit.params), rel=1e-12)
    assert fit.passes < 10


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_great_leverage_join_the_working_set(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 2.5, 200_000)
    y = 2 * x + (1 + x) * rng.normal(size=len(x))
    fit = ds.fit(lambda x, a: a * x, x, y, loss="absolute")
    exact = np.quantile(y / x, 0.5, weights=x, method="inverted_cdf")
    assert fit.loss == pytest.approx(np.mean(abs(y - exact * x)), rel=1e-8)


def test_a_penalty_and_weights_carry_over():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=300_000), rng.integers(3, size=300_000)
    labels = x + rng.logistic(size=len(x)) > 0
    penalty = ds.L2(0.3, on="a")
    problem = ds.Problem(
        lambda x, a: a * x, x, labels, loss="hinge", weights=weights, penalty=penalty
    )
    exact = scipy.optimize.minimize_scalar(lambda a: problem.loss({"a": a}), (0, 2), tol=1e-10)
    assert problem.fit().loss == pytest.approx(exact.fun, rel=1e-8)
