"""Compiled code is never stale, memory stays flat, and no input reaches outside an array."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from curves import line, values
from numpy.testing import assert_allclose

import downslope as ds

X = np.linspace(0.5, 2, 40)
Y = 3 * X**2
POWER = 1.0
# One step of this rate from zero ends at the mean of y times the model's slope.
ONE_STEP = {"method": ds.SGD(0.5, batch_size=40, steps=1), "init": {"a": 0}}


class Power:
    def __init__(self, power):
        self.power = power

    def __call__(self, x, a):
        return a * x**self.power


def by_global(x, a):
    return a * x**POWER


def by_default(x, a, power=1.0):
    return a * x**power


def helper(x):
    return x


INSTANCE, LONG = Power(1.0), np.ones(5000)


def change_global(patch, power):
    patch.setitem(globals(), "POWER", power)
    return by_global


def change_default(patch, power):
    patch.setattr(by_default, "__defaults__", (power,))
    return by_default


def change_attribute(patch, power):
    patch.setattr(INSTANCE, "power", power)
    return INSTANCE


def change_helper(patch, power):
    patch.setitem(globals(), "helper", lambda x: x**power)
    return lambda x, a: a * helper(x)


def change_middle_of_array(_, power):
    LONG[2000:2040] = X**power
    return lambda x, a: a * np.interp(x, np.r_[-2000:0, X, 3:2963], LONG)


def change_untraced(patch, power):
    patch.setitem(globals(), "POWER", power)
    return lambda x, a: a * np.require(x) ** POWER


@pytest.mark.parametrize(
    "change",
    [
        *(change_global, change_default, change_attribute, change_helper),
        *(change_middle_of_array, change_untraced),
    ],
)
def test_a_changed_model_is_never_served_old_code(change, monkeypatch):
    for power in (1.0, 2.0, 2.5, 2.5 + 1e-6, 1.0):
        model, slope = change(monkeypatch, power), X**power
        best = ds.fit(model, X, Y, engine="native").params["a"]
        stepped = ds.fit(model, X, Y, **ONE_STEP).params["a"]
        assert_allclose([best, stepped], [slope @ Y / (slope @ slope), np.mean(slope * Y)], 1e-9)


def test_nor_is_a_changed_loss_penalty_schedule_or_rule():
    factor = [1.0]

    class Scaled(ds.Descent):
        def update(self, params, gradient, state, rate, step):
            return params - factor[0] * rate * gradient, ()

    budget = {"batch_size": 40, "steps": 1}
    variants = [
        {"loss": lambda prediction, y: factor[0] * (prediction - y) ** 2},
        {"penalty": lambda a: -2 * (factor[0] - 1) * np.mean(X * Y) * a},
        {"method": ds.SGD(lambda step: 0.5 * factor[0], **budget)},
        {"method": Scaled(0.5, **budget)},
    ]
    for factor[0] in (1.0, 0.25, 0.3):
        found = [ds.fit(Power(1.0), X, Y, **ONE_STEP | each).params["a"] for each in variants]
        assert_allclose(found, factor[0] * np.mean(X * Y))


def interpolating(number):
    """A new model, which holds a megabyte."""
    knots = np.linspace(0, 3 + number, 2**17)
    return lambda x, a: a * np.interp(x, knots, knots)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("count", "most_bytes", "fit"),
    [
        (500, 2e6, lambda _: ds.fit(line, X, Y)),
        (500, 2e6, lambda _: ds.fit(Power(1.0), X, Y, **ONE_STEP)),
        (30, 15e6, lambda number: ds.fit(interpolating(number), X, Y, **ONE_STEP)),
    ],
    ids=["one model", "one compiled model", "ever new models"],
)
def test_memory_stays_flat(count, most_bytes, fit):
    sizes = []
    for start in (0, count):  # The first round fills the caches.
        for number in range(start, start + count):
            fit(number)
        sizes.append(resident_bytes())
    assert sizes[1] - sizes[0] < most_bytes


@pytest.mark.parametrize("keywords", [{}, {"engine": "native"}, {"gradient": "finite"}, ONE_STEP])
def test_rows_are_let_go_with_the_fit(keywords):
    x, y = X.copy(), Y.copy()
    watched = [weakref.ref(x), weakref.ref(y)]
    ds.fit(Power(1.5), x, y, **keywords)
    del x, y
    gc.collect()
    assert [each() for each in watched] == [None, None]


FAR = 2**30


@pytest.mark.parametrize(
    ("kind", "part", "place", "value"),
    [
        ("csr", "indices", 0, FAR),
        ("csr", "indices", 0, -1),
        ("csr", "indptr", 2, FAR),
        ("csr", "indptr", slice(None), [0, FAR, 0, 0, 0, 0, 0]),
        ("csr", "indptr", slice(None), [0, 2**31 - 1, -(2**31), -1, 0, 0, 1]),
        ("csc", "indices", 0, FAR),
        ("csc", "indptr", slice(None), [0, FAR, 0, 0, 0]),
        ("bsr", "indices", 0, 2**20),
        ("coo", "row", 0, FAR),
        ("coo", "col", 0, -5),
        ("lil", "rows", 0, [FAR]),
        ("lil", "data", 0, [1.0] * 100_000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_malformed_sparse_matrix_is_refused(kind, part, place, value):
    whole = scipy.sparse.csr_array(np.eye(6, 4))
    matrix, keywords = whole.asformat(kind, copy=True), {"init": {"w": np.zeros(4)}}
    getattr(matrix, part)[place] = value
    with pytest.raises(ValueError, match="malformed"):
        ds.fit(lambda X, w: X @ w, matrix, Y[:6], method=ds.SGD(0.1), **keywords)
    with pytest.raises(ValueError, match="malformed"):
        ds.fit(lambda X, w: X @ w, whole, Y[:6], **keywords).predict(matrix)


def look_up(group, w):
    return w[group]


@pytest.mark.parametrize("index", [3, -4, 2**32, np.iinfo(np.int64).min, 1e300, 0.5])
def test_an_index_out_of_range_is_refused(index):
    keywords = {"init": {"w": np.zeros(3)}, "method": ds.SGD(0.1)}
    with pytest.raises(ValueError, match="indexes an array of 3"):
        ds.fit(look_up, [0, 1, index], Y[:3], **keywords)
    fit = ds.fit(look_up, [0, 1, 2], Y[:3], **keywords)
    with pytest.raises(ValueError, match="indexes an array of 3"):
        fit.predict(np.full(600_000, index))  # So many that the model is compiled.


def test_an_index_spoilt_after_the_check_stays_inside_the_array():
    group = np.arange(3)
    problem = ds.Problem(look_up, group, Y[:3], init={"w": np.zeros(3)})
    group[1] = 2**40
    assert np.isfinite(values(problem.fit(ds.SGD(0.1)))).all()


@pytest.mark.parametrize("make", [np.zeros, scipy.sparse.csr_array])
@pytest.mark.parametrize(("shape", "message"), [((0, 2), "no rows"), ((3, 0), "no columns")])
def test_an_empty_axis_is_refused(make, shape, message):
    with pytest.raises(ValueError, match=message):
        ds.fit(lambda X, w: X @ w, make(shape), np.zeros(shape[0]), init={"w": np.zeros(2)})


def test_cells_beyond_the_reach_of_32_bits(tmp_path):
    """The file is all holes but for its last column, so it takes little disk or memory."""
    cells = np.memmap(tmp_path / "cells", np.int8, "w+", shape=(40, 2**27))
    cells[:, -1] = np.arange(40)
    x = cells[:, -1]
    fit = ds.fit(line, x, 3.0 * x + 7, engine="native")
    assert_allclose(values(fit), [3, 7])


def test_threads_share_a_problem_and_its_compiled_loop():
    problem = ds.Problem(line, X, Y, init={"a": 0, "b": 0})
    methods = [ds.Adam(rate / 1000, batch_size=1, epochs=2000) for rate in range(1, 9)]
    with ThreadPoolExecutor(4) as threads:
        together = [fit.params for fit in threads.map(problem.fit, methods)]
    assert together == [problem.fit(method).params for method in methods]
