"""The errors of a small hand-set fit, which are computed only once they are read."""

import pickle

import numpy as np
import pytest
from scipy import stats

import downslope as ds


def line_fit(steps):
    x = np.linspace(-1, 1, 50)
    y = 2 * x + np.cos(40 * x)
    method = ds.SGD(0.5, batch_size=50, steps=steps)
    return x, y, ds.fit(lambda x, a, b: a * x + b, x, y, init={"a": 0, "b": 0}, method=method)


def test_they_describe_the_rows_as_they_were():
    x, y, fit = line_fit(steps=200)
    expected = stats.linregress(x, y)
    x *= 3
    y[:] = 0
    assert fit.stderr == pytest.approx({"a": expected.stderr, "b": expected.intercept_stderr})


def test_a_pickle_has_them_and_no_rows():
    x, y, fit = line_fit(steps=200)
    pickled = pickle.dumps(fit.result.solution)
    assert pickle.loads(pickled).information is not None
    assert y.tobytes() not in pickled
    assert x.tobytes() not in pickled


def test_a_fit_far_from_the_optimum_says_so():
    assert "did not end at an optimum" in line_fit(steps=1)[2].result.solution.no_errors
