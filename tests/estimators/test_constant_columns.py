"""Beside an intercept, a constant column gets no coefficient, as in scikit-learn."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

import downslope as ds

X, Y = load_diabetes(return_X_y=True)
PADDED = np.c_[X, np.ones(len(X)), np.full(len(X), -0.3)]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, da.from_array])
def test_regression(form):
    ours, peer = ds.LinearRegressor().fit(form(PADDED), Y), LinearRegression().fit(X, Y)
    assert not ours.coef_[-2:].any()
    assert_allclose([*ours.coef_[:-2], ours.intercept_], [*peer.coef_, peer.intercept_], rtol=1e-6)


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
@pytest.mark.parametrize("edges", [[150], [100, 200]])
def test_classes(loss, edges):
    labels = np.digitize(Y, edges)
    padded, plain = (ds.LinearClassifier(loss).fit(each, labels) for each in (PADDED, X))
    assert not padded.coef_[:, -2:].any()
    assert_allclose(padded.decision_function(PADDED), plain.decision_function(X), atol=1e-2)


def test_rows_without_weight_do_not_count():
    changed, weights = PADDED.copy(), np.arange(len(X)) % 2
    changed[::2, -1] = 5
    assert ds.LinearRegressor().fit(changed, Y, weights).coef_[-1] == 0


def test_one_row_that_differs_keeps_the_column():
    changed = PADDED.copy()
    changed[1, -1] = 5
    assert ds.LinearRegressor().fit(changed, Y).predict(changed)[1] == pytest.approx(Y[1])


def test_without_an_intercept_it_stands_in():
    ours = ds.LinearRegressor(fit_intercept=False).fit(PADDED[:, :-1], Y)
    assert ours.coef_[-1] == pytest.approx(LinearRegression().fit(X, Y).intercept_)


@pytest.mark.parametrize("alpha", [1e-3, None])
def test_millions_of_empty_columns_are_left_out(alpha):
    narrow, labels = scipy.sparse.csr_array(X), np.digitize(Y, [100, 200])
    parts = narrow.data, narrow.indices * 1000, narrow.indptr
    wide = scipy.sparse.csr_array(parts, (len(X), 2**21))
    ours, plain = (ds.LinearClassifier(alpha=alpha).fit(each, labels) for each in (wide, narrow))
    assert_allclose(ours.coef_[:, :10_000:1000], plain.coef_, atol=1e-6)
    assert np.count_nonzero(ours.coef_) == plain.coef_.size
