"""Models that are called as they are: their differences, their noise and their cost in calls."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import odeint, solve_ivp

import downslope as ds
from downslope.graph.differences import EPSILON, ForwardDifferences, by_entries

X = np.linspace(0, 10, 120)
NOISE = np.random.default_rng(0).normal(0, 0.05, len(X))


def peak(x, a, m, s, c):
    return a * np.exp(-(((x - m) / s) ** 2)) + c


class Counted:
    """A model that no trace gets past, and that lists the points at which it was called."""

    def __init__(self):
        self.points = []

    def __call__(self, x, a, m, s, c):
        x = np.require(x)
        self.points.append((len(x), a, m, s, c))
        return peak(x, a, m, s, c)


START = {"a": 2.5, "m": 4.2, "s": 1.2, "c": 0.3}
Y = peak(X, 3, 4, 1, 0.5) + NOISE


def test_a_fit_takes_about_as_many_calls_as_scipys_and_repeats_none():
    ours, theirs = Counted(), Counted()
    problem = ds.Problem(ours, X, Y, init=START)
    first = problem.fit()
    ours.points.clear()
    fit = problem.fit()
    values, covariance = scipy.optimize.curve_fit(theirs, X, Y, list(START.values()))
    assert fit.params == first.params
    assert_allclose(list(fit.params.values()), values, rtol=1e-6)
    assert_allclose(list(fit.stderr.values()), np.sqrt(np.diag(covariance)), rtol=1e-4)
    # Its tolerance is ten thousand times tighter than SciPy's, which takes two more Jacobians.
    assert len(set(ours.points)) == len(ours.points) <= len(theirs.points) + 2 * (1 + len(START))


def test_another_fit_of_the_function_has_the_same_graph_unless_its_limits_differ():
    def model(x, a, m, s, c):
        return peak(np.require(x), a, m, s, c)

    first, second = (ds.Problem(model, X, y, init=START).objective.graph for y in (Y, 2 * Y))
    assert first == second
    init = {"a": 2.5, "m": 4.2, "s": 1.2}
    for c in (0.4, 0.5):
        given = {"init": init, "fixed": {"c": c}, "bounds": {"a": (0, 2.4 + c)}}
        assert ds.fit(model, X, Y, **given).params == pytest.approx(
            ds.fit(peak, X, Y, **given).params
        )


@settings(max_examples=40)
@given(st.sampled_from([0, 1, 2e3, 1.7e9]), st.integers(-9, 9), st.sampled_from([0, 1e-12, 1, 1e3]))
def test_differences_suit_any_offset_and_scale(offset, power, c):
    height, x = 10.0**power, X + offset
    forward = ForwardDifferences(-np.inf, np.inf, EPSILON)
    for move in (0.0, 0.3, 0.5):
        theta = np.array([height, offset + 4 + move, 1 + move, c * height])
        z = (x - theta[1]) / theta[2]
        bell = np.exp(-z * z)
        exact = np.array([bell, 2 * bell * z / theta[2], 2 * bell * z * z / theta[2], z**0])
        jet = forward(lambda p: peak(x, *p), theta)
        assert_allclose(jet[1:] / [[1], [height], [height], [1]], exact, atol=1e-4)


def test_rows_far_from_a_peak_have_finite_slopes():
    def density(p):
        return 0.5 + np.where(p[0] > 0, np.exp(-(X[-3:] ** 2) / 4 / p[0] ** 2), np.nan)

    jet = by_entries(density, np.array([0.84]), -np.inf, np.inf, None, EPSILON)
    assert_allclose(jet[1], 0, atol=1e-8)


def test_no_step_crosses_a_bound():
    model = Counted()
    fit = ds.fit(model, X, Y, init=START | {"c": 0.0}, bounds={"c": (0, 0.45)})
    assert fit.params["c"] == 0.45
    assert all(0 <= point[-1] <= 0.45 for point in model.points)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_inside_the_compiled_solver_reaches_the_caller(error):
    def model(x, a, m, s, c):
        if abs(np.require(m) - 4) < 0.02:
            raise error
        return peak(x, a, m, s, c)

    for _ in range(2):
        with pytest.raises(error):
            ds.fit(model, X, Y, init=START)


def test_many_rows_are_called_in_chunks():
    x = np.linspace(0, 10, 200_000)
    y = peak(x, 3, 4, 1, 0.5) + np.random.default_rng(0).normal(0, 0.05, len(x))
    model = Counted()
    fit, traced = (ds.fit(f, x, y, init=START) for f in (model, peak))
    assert fit.params == pytest.approx(traced.params, rel=1e-5)
    assert fit.stderr == pytest.approx(traced.stderr, rel=1e-3)
    assert sum(point[0] for point in model.points) < 30 * len(x)


T = np.linspace(0, 15, 60)
RATES = {"a": 1.1, "b": 0.4, "c": 0.4, "d": 0.1}


def predation(t, y, a, b, c, d):
    return [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]


def prey(t, a, b, c, d):
    return odeint(predation, [10, 5], t, (a, b, c, d), tfirst=True)[:, 0]


@pytest.mark.parametrize(("seed", "scatter"), [(0, 0.3), (1, 0.03), (2, 0.1)])
def test_a_stall_at_a_solvers_noise_says_so(seed, scatter):
    calls = []

    def model(t, a, b, c, d):
        calls.append(1)
        return solve_ivp(
            predation, (0, 15), [10, 5], "RK45", t, events=lambda *_: 1, args=(a, b, c, d)
        ).y[0]

    rng = np.random.default_rng(seed)
    y = prey(T, **RATES) + rng.normal(0, scatter, len(T))
    fit = ds.fit(model, T, y, init={x: RATES[x] * rng.uniform(0.95, 1.05) for x in RATES})
    assert fit.status == "stopped"
    assert "noisy" in str(fit)
    assert fit.params == pytest.approx(RATES, rel=0.15)
    assert len(calls) < 500


def test_slight_noise_is_outreached_by_longer_steps():
    y = prey(T, **RATES) + np.random.default_rng(0).normal(0, 0.3, len(T))
    start = {name: 1.03 * value for name, value in RATES.items()}
    called = ds.fit(lambda t, a, b, c, d: prey(np.require(t), a, b, c, d), T, y, init=start)
    traced = ds.fit(prey, T, y, init=start)
    assert called.status == "converged"
    assert called.stderr == pytest.approx(traced.stderr, rel=0.01)
    assert all(abs(called.params[x] - traced.params[x]) < 0.02 * traced.stderr[x] for x in RATES)
