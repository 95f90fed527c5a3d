"""Shapes for which the code asks for memory ahead of its use, which must change no result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import downslope as ds


def linear(X, w):
    return X @ w


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_sparse_rows_that_pick_from_a_large_table(outputs):
    rng = np.random.default_rng(0)
    X = sparse.random_array((300, 70_000), density=5e-5, format="csr", rng=rng)
    y, w = rng.normal(size=(300, *outputs)), rng.normal(size=(70_000, *outputs))
    problem = ds.Problem(linear, X, y, init={"w": w})
    assert_allclose(problem.gradient({"w": w})["w"], X.T @ (X @ w - y) * 2 / 300, atol=1e-14)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_wide_rows_in_a_shuffled_order(batch_size):
    X, y = np.eye(6, 200), np.arange(6.0)  # Each row moves its own coefficient.
    method = ds.SGD(0.5 * batch_size, batch_size=batch_size, epochs=1)
    fit = ds.fit(linear, X, y, init={"w": np.zeros(200)}, method=method, errors=None)
    assert_allclose(fit.params["w"], y @ X)
