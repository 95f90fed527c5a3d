"""What must not change the answer. The references are SciPy and statsmodels, on plain data."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.optimize
import scipy.sparse
import statsmodels.api as sm
from curves import decay, errors, peak, values
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose

import downslope as ds

few = settings(max_examples=25)
seeds = st.integers(0, 10_000)
units = st.integers(-36, 36).map(lambda power: 10 ** (power / 3))


class Curve(NamedTuple):
    function: Any
    formula: str
    truth: tuple
    x_powers: tuple  # The parameters' dimensions.
    y_powers: tuple


CURVES = {
    "decay": Curve(
        lambda x, a, k, c: decay(x, a, k, c),
        "a*exp(-k*x) + c",
        (90, 0.04, 20),
        (0, -1, 0),
        (1, 0, 1),
    ),
    "peak": Curve(peak, "a*exp(-0.5*((x - m)/s)^2)", (100, 60, 11), (0, 1, 1), (1, 0, 0)),
    "saturation": Curve(lambda x, v, k: v * x / (k + x), "v*x/(k + x)", (110, 15), (0, 1), (1, 0)),
    "growth": Curve(
        lambda x, a, r, m: a / (1 + np.exp(-r * (x - m))),
        "a/(1 + exp(-r*(x - m)))",
        (100, 0.1, 50),
        (0, -1, 1),
        (1, 0, 0),
    ),
}


class Sample(NamedTuple):
    """Its numbers are small and whole, so that every type holds them exactly."""

    curve: Curve
    x: np.ndarray
    y: np.ndarray

    def __repr__(self):
        return f"{len(self.x)} rows of {self.curve.formula}"

    def check(self, fit, scale=1.0, repeats=1):
        x, y = self.x.repeat(repeats), self.y.repeat(repeats)
        best, covariance = scipy.optimize.curve_fit(
            self.curve.function, x, y, self.curve.truth, xtol=1e-14, ftol=1e-14
        )
        spread = np.sqrt(np.diag(covariance))
        assert fit.status == "converged"
        assert_allclose((np.abs(values(fit)) / scale - best) / spread, 0, atol=1e-3)
        if np.ndim(repeats) == 0:
            assert_allclose(errors(fit) / scale, spread, rtol=1e-3)


@cache
def sample_of(name, rows, seed):
    rng, curve = np.random.default_rng(seed), CURVES[name]
    x = np.linspace(0, 120, rows).round()
    return Sample(curve, x, (curve.function(x, *curve.truth) + rng.normal(0, 2, rows)).round())


samples = st.builds(sample_of, st.sampled_from([*CURVES]), st.sampled_from([20, 65, 1001]), seeds)


@settings(max_examples=60)
@given(samples, units, units)
def test_units(sample, x_unit, y_unit):
    curve = sample.curve
    fit = ds.fit(curve.function, sample.x * x_unit, sample.y * y_unit)
    sample.check(fit, x_unit ** np.array(curve.x_powers) * y_unit ** np.array(curve.y_powers))


@few
@given(samples, seeds)
def test_row_order_and_seed(sample, seed):
    order = np.random.default_rng(seed).permutation(len(sample.x))
    sample.check(ds.fit(sample.curve.function, sample.x[order], sample.y[order], seed=seed))


@few
@given(
    samples,
    st.sampled_from(["i1", "u1", "i2", "u4", "u8", "f2", "f4", ">f8", ">i2", "g", "O"]),
    st.sampled_from(["i1", "i8", "f2", "f4", ">f4", "O"]),
    st.sampled_from(["auto", "finite"]),
)
def test_stored_type(sample, x_type, y_type, gradient):
    x, y = sample.x.astype(x_type), sample.y.astype(y_type)
    sample.check(ds.fit(sample.curve.function, x, y, gradient=gradient))


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), offset=1)


def field(x):
    return np.rec.fromarrays([x.astype("i1"), x]).f1


HOLDERS = [
    lambda x: x.repeat(3)[::3],
    lambda x: x[::-1].copy()[::-1],
    lambda x: np.column_stack([x, x])[:, 1],
    lambda x: pd.Series(x, index=np.arange(len(x))[::-1]),
    lambda x: pd.array(x, "Int64"),
    lambda x: pa.chunked_array([x[:7], x[7:]]),
    lambda x: pa.array(np.r_[0, x])[1:],
    *(unaligned, field, np.ma.array, np.ndarray.tolist, tuple, pl.Series),
]
holders, engines = st.sampled_from(HOLDERS), st.sampled_from(["native", "numpy"])


@settings(max_examples=50)
@given(samples, holders, holders, engines)
def test_layout_container_and_engine(sample, hold_x, hold_y, engine):
    sample.check(ds.fit(sample.curve.function, hold_x(sample.x), hold_y(sample.y), engine=engine))


@few
@given(samples, st.sampled_from([dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table]))
def test_formula_on_any_table(sample, make):
    sample.check(ds.fit(f"y ~ {sample.curve.formula}", make({"y": sample.y, "x": sample.x})))


@few
@given(samples, seeds, units)
def test_weights_are_repeated_rows(sample, seed, unit):
    repeats = np.random.default_rng(seed).integers(0, 5, len(sample.x))
    fit = ds.fit(sample.curve.function, sample.x, sample.y, weights=unit * repeats)
    sample.check(fit, repeats=repeats)


FAMILIES = {
    "squared": sm.families.Gaussian(),
    "logit": sm.families.Binomial(),
    "log_poisson": sm.families.Poisson(),
}
MATRICES = [
    np.asfortranarray,
    scipy.sparse.csr_matrix,
    *(
        getattr(scipy.sparse, f"{name}_array")
        for name in ("csr", "csc", "coo", "lil", "dok", "bsr")
    ),
]


def linear(X, w, b):
    return X @ w + b


def linear_rows(loss, columns, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(400, columns)) * (rng.random((400, columns)) < 0.4)
    mean = FAMILIES[loss].link.inverse(X @ rng.normal(0, 0.3, columns))
    draw = {
        "squared": rng.normal,
        "logit": lambda p: rng.binomial(1, p),
        "log_poisson": rng.poisson,
    }
    return X, draw[loss](mean)


@settings(max_examples=40)
@given(st.sampled_from([*FAMILIES]), st.sampled_from(MATRICES), st.sampled_from([1, 6]), seeds)
def test_sparse_or_dense_columns_in_any_units(loss, make, columns, seed):
    X, y = linear_rows(loss, columns, seed)
    scale = 10 ** np.random.default_rng(seed).uniform(-8, 8, columns)
    expected = sm.GLM(y, sm.add_constant(X, False), FAMILIES[loss]).fit(tol=1e-12)
    fit = ds.fit(linear, make(X * scale), y, loss=loss, init={"w": np.zeros(columns)})
    assert_allclose(values(fit) * [*scale, 1], expected.params, atol=1e-6)
    assert_allclose(errors(fit) * [*scale, 1], expected.bse, rtol=1e-4)


@settings(max_examples=15)
@given(
    st.sampled_from([ds.SGD, ds.Adam, ds.AdaGrad, ds.RMSProp]),
    st.sampled_from([1, 7, 32, 400]),
    st.sampled_from(["shuffle", "replace", "sequential", "blocks"]),
    seeds,
)
def test_hand_set_steps_on_any_engine_and_storage(rule, batch_size, sampling, seed):
    X, y = linear_rows("logit", 6, seed)
    keywords = {"loss": "logit", "init": {"w": np.zeros(6), "b": 0}, "seed": seed}
    method = rule(0.01, batch_size=batch_size, sampling=sampling, steps=70)
    expected = values(ds.fit(linear, X, y, method=method, engine="numpy", **keywords))
    for data in (X, scipy.sparse.csr_array(X)):
        found = values(ds.fit(linear, data, y, method=method, engine="native", **keywords))
        assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("loss", ["squared", ds.Huber(1.0)])
@settings(max_examples=3)
@given(st.sampled_from([*CURVES]), st.integers(250_000, 400_000), st.integers(2, 7))
def test_threads_change_no_bit(loss, name, rows, threads):
    sample = sample_of.__wrapped__(name, rows, 0)
    problem = ds.Problem(sample.curve.function, sample.x, sample.y, loss=loss)
    one, many = problem.fit(threads=1), problem.fit(threads=threads)
    assert (one.params, one.stderr, one.loss) == (many.params, many.stderr, many.loss)
