"""Generated code stays inside its arrays, whatever happens to a matrix after it was checked."""

import numpy as np
import pytest
import scipy.sparse

import downslope as ds


@pytest.mark.parametrize("value", [2**30, -(2**30)])
@pytest.mark.parametrize("part", ["indices", "indptr"])
def test_a_matrix_that_changes_later(part, value):
    X = scipy.sparse.random_array((200, 70_000), density=1e-4, format="csr", rng=0)
    start = {"w": np.zeros(70_000)}
    problem = ds.Problem(lambda X, w: X @ w, X, np.ones(200), init=start, engine="native")
    getattr(X, part)[50] = value
    assert np.isfinite(problem.gradient(start)["w"]).all()
    for batch in (1, 8):
        assert problem.fit(ds.SGD(1e-4, batch_size=batch, epochs=1)).loss < 1
