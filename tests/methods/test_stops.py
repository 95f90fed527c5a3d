"""Stop rules, against a plain NumPy loop's step counts; and runs that go on from a resume state."""

from dataclasses import replace

import numpy as np
import pytest
from curves import decay, line, noisy_decay
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_array_equal

import downslope as ds
from downslope.methods.solution import Run

BOX = ds.Box(a=(0.97, 1.03), c=(0.97, 1.03))
RATES = np.linspace(0.02, 0.2, 10)
FULL_BATCH_STEPS = [339, 169, 112, 83, 66, 55, 47, 41, 36, 32]


@pytest.fixture(scope="module")
def parabola():
    x = -2 + 4 * np.arange(1000) / 1000
    y = x**2 + 1 + np.random.default_rng(0).normal(0, 0.1, 1000)
    return ds.Problem(lambda x, a, c: a * x**2 + c, x, y, init={"a": 0, "c": -5})


def overfitting(rows=60, columns=50, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, 2 * X[:, 0] + rng.normal(size=rows)


def linear_problem(X, y, **options):
    return ds.Problem(lambda X, w: X @ w, X, y, init={"w": np.zeros(X.shape[1])}, **options)


def test_box_takes_the_steps_of_a_plain_loop(parabola):
    fits = [parabola.fit(ds.SGD(rate, batch_size=1000, steps=9999, stop=BOX)) for rate in RATES]
    assert [fit.steps for fit in fits] == FULL_BATCH_STEPS
    assert {fit.status for fit in fits} == {"stopped"}


@pytest.mark.parametrize("batch", [10, 100, 500])
def test_box_with_smaller_batches(parabola, batch):
    for rate, expected in zip(RATES[:6], FULL_BATCH_STEPS, strict=False):
        method = ds.SGD(rate, batch_size=batch, steps=9999, stop=BOX)
        steps = [parabola.fit(method, seed=seed, errors=None).steps for seed in range(15)]
        assert np.median(steps) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("record", [None, "all", 7])
def test_box_ends_at_the_first_point_inside(parabola, record):
    method = ds.SGD(0.001, batch_size=10, steps=99_999, stop=[BOX, ds.Plateau(999)], record=record)
    fit = parabola.fit(method)
    assert all(0.97 <= value <= 1.03 for value in fit.params.values())
    assert (fit.history.step[-1], fit.history.params["c"][-1]) == (fit.steps, fit.params["c"])
    assert fit.history.params["c"][-2] < 0.97 or fit.history.params["a"][-2] > 1.03


def test_a_box_that_is_never_reached_leaves_the_budget(parabola):
    fit = parabola.fit(ds.SGD(0.02, epochs=3, stop=ds.Box(a=(50, None))))
    assert (fit.status, fit.steps) == ("budget", 96)


def test_gradient_norm_is_that_of_all_rows():
    rng = np.random.default_rng(0)
    x = np.arange(50) - 25
    y = (rng.random(50) * 0.2 + 0.3) * x + rng.random(50) * 5 + 5
    problem, stop = ds.Problem(line, x, y, init={"a": 0, "b": 0}), ds.GradientNorm(0.1)
    assert problem.fit(ds.SGD(0.002, batch_size=50, steps=9999, stop=stop)).steps == 1265
    fit = problem.fit(ds.SGD(0.002, batch_size=25, sampling="replace", steps=10**6, stop=stop))
    assert fit.status == "stopped"
    assert np.hypot(*problem.gradient(fit.params).values()) < 0.1


def test_gradient_norm_leaves_out_what_a_bound_holds():
    x = np.linspace(-1, 1, 20)
    method = ds.SGD(0.3, batch_size=20, steps=999, stop=ds.GradientNorm(1e-9))
    fit = ds.fit(line, x, 3 * x + 1, init={"a": 0, "b": 0}, bounds={"a": (0, 2)}, method=method)
    assert (fit.status, fit.params) == ("stopped", pytest.approx({"a": 2, "b": 1}))


def test_plateau_returns_the_best_epoch(parabola):
    losses = []
    method = ds.SGD(0.1, batch_size=5, epochs=999, stop=ds.Plateau(4, tolerance=0))
    fit = parabola.fit(method, callback=lambda fit: losses.append(fit.loss))
    assert (fit.status, np.argmin(losses)) == ("stopped", len(losses) - 5)
    assert fit.loss == min(losses) == parabola.loss(fit.params)


@pytest.mark.parametrize("as_table", [False, True])
def test_plateau_judges_by_other_data_without_the_penalty(as_table):
    (X, y), (X_new, y_new) = overfitting(), overfitting(500, seed=1)
    data, validation = ({"X": X, "y": y}, "y"), {"X": X_new, "y": y_new}
    if not as_table:
        data, validation = (X, y), (X_new, y_new)
    problem = ds.Problem(
        lambda X, w: X @ w, *data, init={"w": np.zeros(50)}, penalty=ds.L2(0.01, on="w")
    )
    path = []
    method = ds.SGD(0.02, batch_size=60, epochs=999, stop=ds.Plateau(3, validation=validation))
    fit = problem.fit(method, callback=lambda fit: path.append(fit.params["w"]))
    held_out = [np.mean((X_new @ w - y_new) ** 2) for w in path]
    assert fit.status == "stopped"
    assert_array_equal(fit.params["w"], path[np.argmin(held_out)])
    assert fit.loss == pytest.approx(problem.loss(fit.params))
    assert "<data>" in fit.result.solution.method


def test_rows_that_are_held_out_are_never_stepped_on():
    X, y = np.eye(40), np.ones(40)
    fit = linear_problem(X, y).fit(ds.SGD(1.0, epochs=2, stop=ds.Plateau(9, validation=0.25)))
    assert not fit.params["w"].any()  # They gain nothing, so the start stays the best point.
    seen = []
    method = ds.SGD(1.0, epochs=1, stop=ds.Plateau(9, validation=0.25))
    linear_problem(X, y).fit(method, callback=lambda fit: seen.append(fit.params["w"]))
    assert np.count_nonzero(seen[0]) == 30


def test_a_plateau_does_not_hide_a_blow_up(parabola):
    with pytest.raises(ds.FitError, match="Lower the learning rate"):
        parabola.fit(ds.SGD(0.4, batch_size=100, epochs=99, stop=ds.Plateau(2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ds.Plateau(0),
        lambda: ds.Plateau(2.5),
        lambda: ds.Plateau(validation=1),
        lambda: ds.Plateau(tolerance=-1),
        lambda: ds.GradientNorm(0),
        ds.Box,
        lambda: ds.SGD(0.1, stop=[ds.Plateau(), ds.Plateau(2)]),
    ],
)
def test_bad_rules(make):
    with pytest.raises(ValueError, match=r"must|needs|at most"):
        make()


def test_a_box_names_parameters(parabola):
    with pytest.raises(ValueError, match="'b'"):
        parabola.fit(ds.SGD(0.1, stop=ds.Box(b=(0, 1))))


@given(
    st.integers(0, 150),
    st.sampled_from(["shuffle", "replace", "sequential", "blocks"]),
    st.sampled_from([{}, {"average": 20}, {"stop": ds.Plateau(3, validation=0.2)}]),
)
@settings(max_examples=40)
def test_a_bookmark_goes_on_to_the_same_bits(first, sampling, keywords):
    objective = ds.Problem(decay, *noisy_decay(100), init={"a": 1, "k": 1, "c": 0}).objective

    def descend(steps, run):
        method = ds.Adam(0.2, batch_size=7, steps=steps, sampling=sampling, **keywords)
        return method.minimise(objective, run)

    run = Run(seed=3, errors=False)
    whole, part = descend(300, run), descend(first, run)
    if part.status == "budget":
        part = descend(300 - first, replace(run, seed=0, resume_state=part.resume_state))
    assert (part.status, part.steps) == (whole.status, whole.steps)
    assert_array_equal(part.theta, whole.theta)
