"""The hand-set methods against their papers' formulas, written out here as plain loops."""

import itertools
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from curves import decay, line, noisy_decay, values
from expressions import generated
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from downslope.methods.sgd.sampling import Orders

START = {"a": 1.0, "k": 1.0, "c": 0.0}


def decay_gradient(w, t, y):
    falling = np.exp(-w[1] * t)
    slopes = np.stack([falling, -w[0] * t * falling, np.ones_like(t)])
    return slopes @ (2 * (w[0] * falling + w[2] - y)) / len(t)


def textbook(name, t, y, batch, epochs, rate=lambda step: 0.01):
    w, m, v, step, path = np.array([1.0, 1.0, 0.0]), 0, 0, 0, []
    for first in [*range(0, len(t), batch)] * epochs:
        g = decay_gradient(w, t[first : first + batch], y[first : first + batch])
        if name in ("momentum", "nesterov"):
            m = 0.9 * m + g
            g = m if name == "momentum" else g + 0.9 * m
        elif name == "adam":
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            g = m / (1 - 0.9 ** (step + 1)) / (np.sqrt(v / (1 - 0.999 ** (step + 1))) + 1e-8)
        elif name == "adagrad":
            v = v + g**2
            g = g / (np.sqrt(v) + 1e-10)
        elif name == "rmsprop":
            v = 0.9 * v + 0.1 * g**2
            g = g / (np.sqrt(v) + 1e-8)
        elif name == "normalised":
            g = g / np.linalg.norm(g)
        w, step = w - rate(step) * g, step + 1
        path.append(w)
    return np.array(path)


class Normalised(ds.Descent):
    def update(self, params, gradient, state, rate, step):
        return params - rate * gradient / np.linalg.norm(gradient), state


class Untraceable(ds.Descent):
    def update(self, params, gradient, state, rate, step):
        return params - float(rate) * np.asarray(gradient), state


RULES = {
    "plain": lambda **keywords: ds.SGD(0.01, **keywords),
    "momentum": lambda **keywords: ds.SGD(0.01, 0.9, **keywords),
    "nesterov": lambda **keywords: ds.SGD(0.01, 0.9, True, **keywords),
    "adam": lambda **keywords: ds.Adam(0.01, **keywords),
    "adagrad": lambda **keywords: ds.AdaGrad(0.01, **keywords),
    "rmsprop": lambda **keywords: ds.RMSProp(0.01, **keywords),
    "normalised": lambda **keywords: Normalised(0.01, **keywords),
    "untraceable": lambda **keywords: Untraceable(0.01, **keywords),
}


@pytest.mark.parametrize(("batch", "engine"), [(1, None), (7, None), (300, None), (7, "numpy")])
@pytest.mark.parametrize("name", RULES)
def test_rules_follow_their_formulas(name, batch, engine):
    t, y = noisy_decay(300)
    method = RULES[name](batch_size=batch, epochs=2, sampling="sequential", record="all")
    fit = ds.fit(decay, t, y, init=START, method=method, engine=engine)
    path = textbook(name, t, y, batch, 2)
    assert_allclose(values(fit), path[-1], rtol=1e-8)
    assert_allclose(fit.history.params["k"], [1, *path[:, 1]], rtol=1e-8)
    assert (fit.status, fit.steps, fit.rows) == ("budget", len(path), 300)
    assert fit.loss == pytest.approx(np.mean((decay(t, **fit.params) - y) ** 2), rel=1e-12)


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (ds.InversePower(0.1, 0.75, 10), lambda s: 0.1 / (1 + s / 10) ** 0.75),
        (ds.Exponential(0.1, 0.5, 10), lambda s: 0.1 * 0.5 ** (s / 10)),
        (ds.StepDecay(0.1, 0.5, 7), lambda s: 0.1 * 0.5 ** (s // 7)),
        (ds.Cosine(0.1, 20), lambda s: 0.05 * (1 + np.cos(np.pi * min(s / 20, 1)))),
        (ds.WarmUp(0.1, 5), lambda s: 0.1 * min((s + 1) / 5, 1)),
        (lambda s: 0.1 / np.sqrt(1 + s),) * 2,
        (lambda s: 0.1 if s < 4 else 0.01,) * 2,
    ],
)
def test_schedules(schedule, rate):
    t, y = noisy_decay(100)
    method = ds.SGD(schedule, batch_size=10, epochs=3, sampling="sequential")
    fit = ds.fit(decay, t, y, init=START, method=method)
    assert_allclose(values(fit), textbook("plain", t, y, 10, 3, rate)[-1], rtol=1e-10)


@pytest.mark.parametrize(("average", "first"), [(True, 15), (0, 0), (22, 22)])
def test_averaging(average, first):
    t, y = noisy_decay(100)
    method = ds.SGD(0.01, batch_size=10, epochs=3, sampling="sequential", average=average)
    fit = ds.fit(decay, t, y, init=START, method=method)
    assert_allclose(values(fit), textbook("plain", t, y, 10, 3)[first:].mean(0), rtol=1e-10)


@given(generated(), st.sampled_from([1, 3, 32, 1000]), st.sampled_from(["shuffle", "sequential"]))
@settings(max_examples=25)
def test_native_loop_matches_numpy(case, batch, sampling):
    model, columns, params = case
    fits = [
        ds.fit(
            lambda X, g, a, w, W: np.tanh(model(X=X, g=g, a=a, w=w, W=W)) ** 2,
            columns,
            init=params,
            loss="model",
            engine=engine,
            errors=None,
            method=ds.SGD(0.01, 0.5, batch_size=batch, steps=12, sampling=sampling),
        )
        for engine in ("native", "numpy")
    ]
    assert_allclose(values(fits[0]), values(fits[1]), rtol=1e-8, atol=1e-10)
    assert_allclose(fits[0].history.loss, fits[1].history.loss, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("rows", [50, 40_003])
@pytest.mark.parametrize("sampling", ["shuffle", "blocks", "sequential", "replace"])
def test_sampling(sampling, rows):
    t, y = noisy_decay(rows)

    def run(seed):
        method = ds.SGD(0.01, epochs=4, sampling=sampling, record="all")
        return ds.fit(decay, t, y, init=START, method=method, seed=seed)

    counts = run(0).history.row_counts
    assert counts.sum() == 4 * rows
    assert counts.std() == pytest.approx(2 if sampling == "replace" else 0, rel=0.3)
    assert run(0).params == run(0).params
    assert (run(0).params == run(1).params) == (sampling == "sequential")


def test_a_batch_cut_into_pieces_gives_the_same_bits(monkeypatch):
    t, y = noisy_decay(30_000)
    method = ds.SGD(0.1, batch_size=20_000, epochs=2)
    whole = ds.fit(decay, t, y, init=START, method=method)
    monkeypatch.setattr("downslope.methods.sgd.looping._FIRST_WORK", 1)
    monkeypatch.setattr("downslope.methods.sgd.looping._PAUSE_SECONDS", 0)
    cut = ds.fit(decay, t, y, init=START, method=method)
    assert cut.params == whole.params
    assert_array_equal(cut.history.loss, whole.history.loss)


@pytest.mark.parametrize("batch", [1, 5, 300])
@pytest.mark.parametrize("name", ["plain", "adagrad", "adam"])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_sparse_rows_take_the_textbook_steps(name, batch, outputs):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((600, 90), density=0.05, rng=rng, format="csr")
    y, init = rng.normal(size=(600, *outputs)), {"w": np.zeros((90, *outputs)), "b": 0}
    method = RULES[name](batch_size=batch, epochs=1)
    sparse, dense = (
        ds.fit(lambda X, w, b: X @ w + b, data, y, init=init, method=method, penalty=None)
        for data in (X, X.toarray())
    )
    assert_allclose(values(sparse), values(dense), atol=1e-9)


@pytest.mark.parametrize("record", [None, 7, "all"])
def test_sparse_steps_of_one_row_with_repeated_columns_and_a_schedule(record):
    rng = np.random.default_rng(0)
    parts = rng.normal(size=1200), rng.integers(40, size=1200), np.arange(0, 1201, 6)
    X, y = scipy.sparse.csr_array(parts, (200, 40)), rng.normal(size=200)
    method = ds.SGD(lambda step: 1 / (50 + step), batch_size=1, epochs=2, record=record)
    init = {"w": np.zeros(40), "b": 0}
    sparse, dense = (
        ds.fit(lambda X, w, b: np.tanh(X @ w) + b, data, y, init=init, method=method, penalty=None)
        for data in (X, X.toarray())
    )
    assert_allclose(values(sparse), values(dense), atol=1e-12)
    assert_allclose(sparse.history.gradient_norm, dense.history.gradient_norm, atol=1e-12)


@pytest.mark.parametrize("batch", [1, 40])
def test_lazy_updates_touch_only_the_batch(batch):
    rng = np.random.default_rng(0)
    table = {"u": rng.integers(30, size=400), "v": rng.integers(20, size=400)}
    init = {"U": rng.normal(size=(31, 4)), "V": rng.normal(size=(20, 4))}
    native, reference = (
        ds.fit(
            lambda u, v, U, V: (U[u] * V[v]).sum(1),
            table,
            np.cos(table["u"] - table["v"]),
            init=init,
            penalty=ds.L2(0.1, on=["U", "V"]),
            method=ds.Adam(0.01, batch_size=batch, epochs=1, lazy=True),
            engine=engine,
        )
        for engine in ("native", "numpy")
    )
    assert_allclose(values(native), values(reference), atol=1e-10)
    assert_array_equal(native.params["U"][30], init["U"][30])


@pytest.mark.parametrize("name", ["plain", "momentum", "adam"])
def test_penalties_bounds_and_weights_lead_to_the_optimum(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 5))
    problem = ds.Problem(
        lambda X, w, b, scale: scale * X @ w + b,
        X,
        X @ [2, 0, 0, -1, 0] + 3,
        init={"w": np.ones(5), "b": 0},
        weights=rng.uniform(1, 3, 80),
        penalty=[ds.ElasticNet(0.4, 0.75, on="w"), lambda w: 0.1 * (w[0] - 1) ** 2],
        bounds={"b": (None, 2.5)},
        fixed={"scale": 1},
    )
    fit, best = problem.fit(RULES[name](batch_size=80, epochs=3000)), problem.fit()
    assert_allclose(values(fit), values(best), atol=1e-3)
    assert_array_equal(fit.params["w"] == 0, [False, True, True, False, True])
    assert fit.params["b"] == 2.5


@pytest.mark.parametrize(("rate", "steps"), [(0.3, 100), (10.0, 2000)])
def test_a_blow_up_is_an_error_with_advice(rate, steps):
    x = np.linspace(-3, 3, 50) + 1
    with pytest.raises(ds.FitError, match="Lower the learning rate") as caught:
        ds.fit(
            line, x, 2 * x, init={"a": 0, "b": 0}, method=ds.SGD(rate, batch_size=50, steps=steps)
        )
    assert caught.value.fit.loss <= np.mean(4 * x**2) * (1 + 1e-12)


def test_leaving_a_perfect_start_is_no_blow_up():
    x = np.linspace(0, 3, 50)
    fit = ds.fit(line, x, 2 * x, init={"a": 2 + 1e-9, "b": 0}, method=ds.RMSProp(0.01))
    assert fit.params["a"] == pytest.approx(2, abs=0.1)


def test_no_steps_shows_the_start():
    t, y = noisy_decay()
    fit = ds.fit(decay, t, y, init=START, method=ds.SGD(0.1, steps=0))
    assert (fit.params, fit.steps, len(fit.history)) == (START, 0, 1)


def test_errors_only_at_an_optimum():
    t, y = noisy_decay()
    problem = ds.Problem(decay, t, y, init=START)
    assert np.isnan(problem.fit(ds.SGD(0.01, epochs=1)).stderr["k"])
    long_run = problem.fit(ds.SGD(0.2, 0.9, batch_size=200, epochs=2000))
    assert long_run.stderr == pytest.approx(problem.fit().stderr, rel=1e-4)


def test_memory_is_one_order_and_buffers():
    t, y = noisy_decay(2_000_000)
    problem = ds.Problem(decay, t, y, init=START)
    problem.fit(ds.Adam(steps=1))
    tracemalloc.start()
    problem.fit(ds.Adam(epochs=2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(t) + 2**22


@pytest.mark.parametrize("batch", [1, 10**6])
def test_ctrl_c_ends_an_endless_fit(batch):
    t, y = noisy_decay(100_000)
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(0.7, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        ds.fit(decay, t, y, init=START, method=ds.SGD(1e-3, batch_size=batch, epochs=10**9))
    assert time.monotonic() - sent[0] < 1


def test_a_long_shuffle_has_no_pattern():
    rows = 100_003
    first, second = (Orders("shuffle", rows, 0).around(at)[0].astype(int) for at in (0, rows))
    assert_array_equal(np.sort(first), np.arange(rows))
    # Under a uniform shuffle, each of these pairs fills a grid evenly, up to chance.
    pairs = [(np.arange(rows), first), (first, second), (first[1:], first[:-1])]
    pairs += [(first[lag:], first[:-lag]) for lag in (2, 32, 1024)]
    for left, right in pairs:
        for cells in (left * 16 // rows * 16 + right * 16 // rows, left % 16 * 16 + right % 16):
            assert scipy.stats.chisquare(np.bincount(cells)).pvalue > 1e-4


def test_a_remembered_step_graph_takes_each_fits_own_numbers():
    x = np.linspace(-1, 1, 20)
    cases = [(0.5, "a", 1.0), (2.0, "a", 7.0), (2.0, "b", 1.0), (0.0, "a", 1.0)]
    for (alpha, on, weight), momentum in itertools.product(cases, (0.5, 0.25)):
        problem = ds.Problem(
            line,
            x,
            3 * x + 1,
            init={"a": 1, "b": 2},
            penalty=ds.L2(alpha, on=on),
            weights=weight * (2 + x),
        )
        params, velocity = np.array([1.0, 2.0]), 0
        for _ in range(2):
            slope = problem.gradient(dict(zip("ab", params, strict=True)))
            velocity = momentum * velocity + np.array([*slope.values()])
            params = params - 0.1 * velocity
        assert_allclose(values(problem.fit(ds.SGD(0.1, momentum, steps=2))), params, rtol=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stop", [None, ds.GradientNorm(0.1)])
def test_a_diverged_run_does_not_depend_on_the_clock(monkeypatch, stop):
    x, failures = np.linspace(-1, 2, 90), []
    method = ds.SGD(2.0, batch_size=1, steps=30_000, stop=stop)
    for seconds in (0, 1e-5, 1):
        monkeypatch.setattr("downslope.methods.sgd.looping._PAUSE_SECONDS", seconds)
        with pytest.raises(ds.FitError, match="no longer finite") as caught:
            ds.fit(line, x, 2 * x + 1, init={"a": -1, "b": 4}, method=method)
        failures.append((caught.value.fit.steps, caught.value.fit.params, str(caught.value)))
    assert failures[0] == failures[1] == failures[2]


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_rows_that_all_pick_the_only_entry_of_a_table(engine):
    table = {"group": np.zeros(4, int)}
    fit = ds.fit(
        lambda group, level, unused: (level[group] - 3) ** 2,
        table,
        init={"level": [1.0], "unused": 0.0},
        loss="model",
        engine=engine,
        method=ds.SGD(0.1, batch_size=4, steps=1),
    )
    assert (fit.history.loss[1], fit.params["level"][0]) == pytest.approx((4, 1.4))
