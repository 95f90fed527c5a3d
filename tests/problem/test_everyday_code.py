"""Models as people write them compile unchanged, and what is not understood falls back."""

import cmath
import math
import pickle
import threading
from functools import partial
from math import exp

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from lmfit import lineshapes
from numpy.testing import assert_allclose
from scipy import special
from scipy.stats import norm

import downslope as ds
from downslope.problem.tracing.summaries import inputs_for_spans

X = np.linspace(0.1, 6, 300)
POINTS = [{"a": 2.0, "k": 0.7}, {"a": -0.4, "k": 3.1}, {"a": 0.5, "k": -0.2}]


class Decay:
    def __init__(self, floor):
        self.floor = floor

    @property
    def rate(self):
        return max(self.k, self.floor)

    def __call__(self, x, a, k):
        self.k = k
        return a * self.shape(x)

    def shape(self, x):
        return np.exp(-float(self.rate) * x)


class Shifted(Decay):
    def shape(self, x):
        return super().shape(np.asarray(x) - 1)


def imports_inside(x, a, k):
    from math import cosh

    return a * x * cosh(k)


def branches(x, a, k):
    if k < 0:
        return np.full(len(x), 1e3)
    if a > 1 and not k > 2:
        a = math.sqrt(a)
    return a * np.exp(-k * x)


def masks(x, a, k):
    y = np.empty(x.shape)
    early = x < k
    y[early] = a * np.sqrt(k - x[early])
    y[~early] = np.where(x[~early] > 4, a, 0)
    y[x > 5] += k
    return y


def slices(x, a, k):
    half = len(x) // 2
    y = np.zeros(len(x))
    y[:half] = a * x[:half]
    y[half:] = np.sin(k * x[half:])
    y[-3:] *= 2
    y[0] = k
    return y


def design_matrix(x, a, k):
    columns, weights = np.ones((x.size, 3)), np.zeros(3)
    for power in range(1, 3):
        columns[:, power] *= x**power
        weights[power] = a / power + k
    return columns @ weights


def impedance(x, a, k):
    total = np.zeros_like(x, dtype=complex)
    for tau in (k, 2.0):
        total += a / (1 + (1j * x * tau) ** 0.8)
    return abs(total * cmath.exp(1j * a)) + np.angle(total)


def one_number(x, a, k):
    if x < k:
        return a * exp(x - k)
    return max(a, x) if x < 5 else 0


SHAPES = {"decay": lambda x, k: exp(-k) * x}
COMPILED = {
    "arrays": lambda x, a, k: np.array([a, k]) @ np.array([np.asarray(x, dtype=float), x**2]),
    "math": lambda x, a, k: x * math.log(abs(k), 3) + math.floor(a + 0.3) + math.erf(a),
    "built-ins": lambda x, a, k: sum(min(a, k, i) * x**i for i in range(3)) + max([a, 1]),
    "types": lambda x, a, k: a * x * float(k if isinstance(k, int | float) else k[0]),
    "vectorize": lambda x, a, k: np.vectorize(one_number, otypes=[float])(x, a, k),
    "piecewise": lambda x, a, k: np.piecewise(x, [x < k, x > 5], [lambda v: a * v, k, np.cos]),
    "summaries": lambda x, a, k: a * (x - x[0]) / x.max() + k * np.median(x) / len(x) + min(x),
    "spacing": lambda x, a, k: a * x * np.diff(x).mean() + k * x[:5].sum() * x[x > 3].std(),
    "row numbers": lambda x, a, k: a * np.arange(len(x)) + k * np.gradient(x) / x.shape[0],
    "if on data": lambda x, a, k: a * x + (k if np.any(x > 5.99) else -k),
    "stats": lambda x, a, k: a * norm.pdf(x, k, 2) + norm(loc=a).cdf(x),
    "wofz": lambda x, a, k: a * special.wofz(x + 1j * k).imag,
    "table of functions": lambda x, a, k: a * SHAPES["decay"](x, k),
    "partial": partial(lambda x, a, k, of: a * x * of(k), of=math.sin),
    "object": Decay(0.1),
    "subclass": Shifted(0.1),
    **{each.__name__: each for each in (imports_inside, branches, masks, slices, design_matrix)},
    "impedance": impedance,
}


def catches_a_domain_error(x, a, k):
    try:
        return a * x + math.log(k)
    except ValueError:
        return a * x


def loops_until_small(x, a, k):
    term, total = abs(k), 0
    while term > 1e-9:
        term, total = term / 2, total + term
    return a * x + total


def writes_through_a_slice(x, a, k):
    y = a * x
    head = y[:10]
    head += k
    return y


def reverses(x, a, k):
    y = np.zeros_like(x)
    y[::-1] = a * x + k
    return y


def shifts(x, a, k):
    y = np.zeros_like(x)
    y[1:] = (a * x + k)[:-1]
    return y


NOT_UNDERSTOOD = {
    "count of a selection": lambda x, a, k: a * x * len(x[x > k]),
    "mean of a selection": lambda x, a, k: a * x + x[x > k].mean(),
    "many branches": lambda x, a, k: a * x + sum(1 if k > i / 3 else 0 for i in range(9)),
    "truncating vectorize": lambda x, a, k: np.vectorize(lambda v: a * v * k if v > 1 else 0)(x),
    **{
        each.__name__: each
        for each in (catches_a_domain_error, loops_until_small, writes_through_a_slice)
    },
    "reverses": reverses,
    "shifts": shifts,
}


@pytest.mark.parametrize("name", [*COMPILED, *NOT_UNDERSTOOD])
def test_the_loss_is_that_of_the_function(name):
    model = (COMPILED | NOT_UNDERSTOOD)[name]
    problem = ds.Problem(model, X, np.cos(X), init=POINTS[0], engine="numpy")
    assert (problem.objective.model.untraced is None) == (name in COMPILED)
    for point in POINTS:
        expected = np.mean((model(X.copy(), **point) - np.cos(X)) ** 2)
        assert problem.loss(point) == pytest.approx(expected, rel=1e-11)


def test_tracing_leaves_modules_and_objects_as_they_were():
    seen, model = [], Decay(0.1)

    def watched(x, a):
        thread = threading.Thread(target=eval, args=("seen.append(np.asarray)", outside))
        thread.start()
        thread.join()
        return a * np.asarray(x)

    outside = {"np": np, "seen": seen}
    assert ds.fit(watched, X, 2 * X).compiled
    assert set(seen) == {np.asarray}
    ds.fit(model, X, np.exp(-X), init=POINTS[0])
    assert isinstance(model.k, float)


def test_a_path_that_raises_is_ruled_out():
    def model(x, k):
        if k <= 0:
            raise ValueError("k must be positive")
        return x * math.log(k)

    fit = ds.fit(model, X, -6 * X, init={"k": 1})
    assert fit.compiled
    assert fit.params["k"] == pytest.approx(math.exp(-6))


def test_losses_and_penalties_compile_too():
    def loss(prediction, y):
        r = np.asarray(prediction - y)
        out = r**2
        out[r > 0] = 3 * out[r > 0]
        return out

    keywords = {"loss": loss, "penalty": lambda a: max(0, math.exp(a) - 9) ** 2}
    fit = ds.fit(lambda x, a: a + 0 * x, [0.0, 0.0], [0.0, 4.0], **keywords)
    assert fit.compiled
    assert fit.params["a"] == pytest.approx(1)


def test_compiled():
    keywords = [
        {"engine": "numpy"},
        {"gradient": "finite"},
        {"loss": lambda p, y: np.require(p - y) ** 2},
    ]
    fits = [ds.fit(lambda x, a: a * x, X, 2 * X, **each) for each in ({}, *keywords)]
    fits.append(ds.fit(lambda x, a: a * np.require(x), X, 2 * X))
    assert [fit.compiled for fit in fits] == [True, False, False, False, False]


def centred(x, a, b):
    return a * (x - x.mean()) + b * x[-1] / len(x)


def test_summaries_are_of_all_the_rows(tmp_path):
    x = np.random.default_rng(0).exponential(size=200_000)
    for rows in (x, x[:50], x[50:90]):
        fit = ds.fit(centred, rows, centred(rows, 2, 3e4), init={"a": 1, "b": 1})
        assert fit.compiled
        assert fit.params == pytest.approx({"a": 2, "b": 3e4})
    fit.save(tmp_path / "a.fit")
    for each in (fit, pickle.loads(pickle.dumps(fit)), ds.load(tmp_path / "a.fit", model=centred)):
        for new in (x[:7], np.tile(x, 3)):
            assert_allclose(each.predict(new), centred(new, 2, 3e4), atol=1e-6)
    assert_allclose(np.mean(fit.interval(x[:7]), 0), centred(x[:7], 2, 3e4))


def test_summaries_of_dask_partitions_and_of_rows_without_a_target():
    y = centred(X, 2, 3)
    fit = ds.fit(centred, da.from_array(X, 70), da.from_array(y, 70))
    assert fit.params == pytest.approx({"a": 2, "b": 3})
    assert_allclose(fit.predict(da.from_array(X, 70)).compute(), y)
    fit = ds.fit(centred, X, np.where(X > 5, np.nan, y), missing="drop")
    assert fit.params == pytest.approx({"a": 2, "b": 3})
    assert (fit.rows, fit.dropped) == ((X <= 5).sum(), (X > 5).sum())


def test_summaries_in_batches_and_spans():
    problem = ds.Problem(lambda x, a: a * x / x.max(), X, X / 2, init={"a": 0})
    assert problem.fit(ds.SGD(0.3, batch_size=7, epochs=20)).params["a"] == pytest.approx(3)
    objective = problem.objective
    (largest,) = inputs_for_spans(
        objective.model, objective.rows, np.array([[0, 9], [9, 300]])
    ).values()
    assert_allclose(largest, X[[8, -1]])


def test_a_model_of_one_number_at_a_time():
    y = [one_number(each, 2, 3.05) for each in X]
    fit = ds.fit(one_number, X, y, init={"a": 1.5, "k": 3.05})
    assert fit.compiled
    assert_allclose(fit.predict(X), y, atol=1e-9)

    def integral(x, a):
        return scipy.integrate.quad(lambda t: a * t, 0, x)[0]

    assert_allclose(ds.curve_fit(integral, X[:20], X[:20] ** 2, [1])[0], 2)
    with pytest.raises(TypeError, match=r"Write `np.where"):
        ds.fit(lambda x, a: a * math.exp(x - np.mean(x)), X, X)


def test_a_function_with_only_defaults_is_fitted_from_them():
    truth = {"amplitude": 3, "center": 2, "sigma": 0.6}
    y = lineshapes.voigt(X, **truth)
    for _ in range(2):
        assert ds.fit(lineshapes.voigt, X, y).params == pytest.approx(truth)
    limited = ds.fit(lineshapes.voigt, X, y, fixed={"sigma": 0.6}, bounds={"center": (1, 4)})
    assert limited.params == pytest.approx(truth)
    assert ds.fit(lineshapes.voigt, X, y, init={"center": 1}).params.keys() == {"center"}


def circuit(w, R, tau):
    return R / (1 + 1j * w * tau)


@pytest.mark.parametrize("model", [circuit, lambda w, R, tau: circuit(np.require(w), R, tau)])
def test_both_parts_of_a_complex_target_are_fitted(model, tmp_path):
    y = circuit(X, 5, 0.8) + np.random.default_rng(0).normal(0, 0.05, (300, 2)) @ [1, 1j]
    popt, pcov = scipy.optimize.curve_fit(
        lambda w, *p: circuit(w, *p).view(float), X, y.view(float), [1, 1], xtol=1e-13
    )
    fit = ds.fit(model, pd.DataFrame({"w": X, "Z": y}), "Z")
    assert fit.compiled == (model is circuit)
    assert_allclose([*fit.params.values()], popt, rtol=1e-5)
    assert_allclose(fit.covariance, pcov, rtol=1e-3)
    for ours, theirs in zip(ds.curve_fit(model, X, y, [1, 1]), (popt, pcov), strict=True):
        assert_allclose(ours, theirs, rtol=1e-3)
    fit.save(tmp_path / "a.fit")
    for each in (fit, ds.load(tmp_path / "a.fit", model=model)):
        assert_allclose(each.predict({"w": X}), circuit(X, **fit.params))
    with pytest.raises(TypeError, match="complex numbers, but y is real"):
        ds.fit(model, X, y.real)


@pytest.mark.parametrize("opaque", [np.asarray, np.require])
def test_booleans_stay_booleans(opaque):
    table = {"b": X > 2, "c": X < 4}
    fit = ds.fit(lambda b, c, a: a * (opaque(b) + c) + ~b, table, 3.0 + (X <= 2))
    assert fit.params["a"] == pytest.approx(3)
    assert_allclose(fit.predict(table), 3 + (X <= 2))
    # NumPy refuses to subtract booleans, so only numbers can be meant.
    fit = ds.fit(lambda b, c, a: a * (opaque(b) - c), table, 3.0 * (X > 2) - 3.0 * (X < 4))
    assert fit.params["a"] == pytest.approx(3)


@pytest.mark.parametrize(
    "of", [np.log, np.log10, np.exp, np.tanh, lambda x: x**3, lambda x: x**-2, lambda x: x**1.7]
)
def test_a_row_on_a_threshold_falls_as_in_numpy(of):
    x = np.arange(1, 301) / 100
    table = {"x": x, "threshold": of(x)}
    problem = ds.Problem(lambda x, threshold, a: a * (of(x) == threshold), table, np.ones(300))
    assert problem.objective.model.untraced is None
    assert problem.loss({"a": 1}) == 0


def test_text_that_indexes_a_constant_is_still_text():
    offsets, g = np.array([1.0, 5.0]), np.array(["b", "a"] * 9)
    fit = ds.fit(lambda g, a: offsets[g] + a * (np.asarray(g) == "a"), {"g": g}, [5.0, 4.0] * 9)
    assert fit.params["a"] == pytest.approx(3)


def test_a_vectorized_function_is_a_model():
    @np.vectorize
    def model(x, a, k):
        return a * math.exp(-k * x) if x > 1 else a

    x = np.linspace(0, 4, 20)
    fit = ds.fit(model, x, model(x, 3.0, 0.7), engine="numpy")
    assert fit.params == pytest.approx({"a": 3, "k": 0.7})
