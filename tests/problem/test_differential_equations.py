"""Models that call `odeint` or `solve_ivp`, against closed forms and SciPy at tight tolerances."""

import math
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy import integrate
from scipy.integrate import odeint, solve_ivp

import downslope as ds
from downslope.problem.tracing.ode import integration

T = np.linspace(0, 6, 40)
NOISE = np.random.default_rng(0).normal(0, 0.02, (40, 2))
TIGHT = {"rtol": 1e-12, "atol": 1e-13}


def chain(y, t, ka, ke):
    return [-ka * y[0], ka * y[0] - ke * y[1]]


def chain_by_time(t, y, ka, ke):
    gut, blood = y
    return [-ka * gut, ka * gut - ke * blood]


def bateman(t, dose, ka, ke):
    return dose * ka / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))


def is_traced(fit):
    return fit.compiled


def assert_same_fit(fit, other, rtol=1e-5):
    assert fit.status == other.status == "converged"
    assert fit.params == pytest.approx(other.params, rel=rtol)
    assert fit.stderr == pytest.approx(other.stderr, rel=10 * rtol)


def with_closure(t, dose, ka, ke):
    rates = np.array([[-ka, 0], [ka, -ke]])
    return integrate.odeint(lambda y, _: rates @ y, np.array([dose, 0]), t).T[1]


def filled_by_item(t, dose, ka, ke):
    def slope(t, y):
        dy = np.zeros(2)
        dy[0] = -ka * y[0]
        dy[1] = ka * y[0] - ke * y[1]
        return dy

    solution = solve_ivp(slope, [0, 6], [dose, 0], "LSODA", t)
    return solution.y[1, :] if solution.success else np.full_like(t, np.inf)


def on_a_grid(t, dose, ka, ke):
    return np.interp(t, T, odeint(chain, [dose, 0], T, args=(ka, ke))[:, 1])


CALLS = {
    "odeint": lambda t, dose, ka, ke: odeint(chain, [dose, 0], t, args=(ka, ke))[:, 1],
    "tfirst": lambda t, dose, ka, ke: odeint(
        chain_by_time, (dose, 0), t, (ka, ke), tfirst=True, rtol=1e-4, mxstep=900
    )[:, -1],
    "one state": lambda t, dose, ka, ke: odeint(
        lambda y, t: dose * ka * math.exp(-ka * t) - ke * y, 0, t
    ).ravel(),
    "t_eval": lambda t, dose, ka, ke: solve_ivp(
        chain_by_time, (t[0], t[-1]), [dose, 0], t_eval=t, args=(ka, ke)
    ).y[1],
    "dense output": lambda t, dose, ka, ke: solve_ivp(
        chain_by_time, (0, 7), [dose, 0], "Radau", dense_output=True, args=(ka, ke)
    ).sol(t)[1],
    "closure": with_closure,
    "filled by item": filled_by_item,
    "on a grid": on_a_grid,
}
START = {"dose": 2.0, "ka": 2.0, "ke": 0.3}
Y = bateman(T, 3, 1.5, 0.4) + NOISE[:, 0]


@pytest.mark.parametrize("name", CALLS)
def test_a_solver_call_gives_the_fit_of_the_closed_form(name):
    for _ in range(2):
        fit = ds.fit(CALLS[name], T, Y, init=START)
        assert is_traced(fit)
        assert_same_fit(fit, ds.fit(bateman, T, Y, init=START))
    assert "could not be traced" not in str(fit)
    assert_allclose(fit.predict(T), bateman(T, **fit.params), atol=1e-7)


def test_dense_output_predicts_beyond_its_span():
    fit, later = ds.fit(CALLS["dense output"], T, Y, init=START), np.array([9.0, 1.0])
    assert_allclose(fit.predict(later), bateman(later, **fit.params), rtol=1e-7)


def test_each_group_has_its_own_solution():
    t = np.concatenate([T, 2 * T[:30]])
    table = {"t": t, "run": np.repeat([1, 2], [40, 30])}
    table["y"] = bateman(t, table["run"], 1.5, 0.4) + NOISE.ravel()[:70]
    fits, closed = (
        ds.fit_each(f, table, "y", by="run", init=START) for f in (CALLS["t_eval"], bateman)
    )
    assert fits[2].compiled
    for name in START:
        assert_allclose(fits.params[name], closed.params[name], rtol=1e-5)


def test_times_may_repeat_or_be_unsorted_where_scipy_allows():
    repeated, shuffled = np.repeat(np.arange(0, 40, 2), 2), np.random.default_rng(1).permutation(40)
    for name, rows in [("odeint", repeated), ("dense output", shuffled)]:
        fit = ds.fit(CALLS[name], T[rows], Y[rows], init=START)
        assert is_traced(fit)
        assert_same_fit(fit, ds.fit(bateman, T[rows], Y[rows], init=START))
    with pytest.raises(ValueError, match="monotonic"):
        ds.fit(CALLS["odeint"], T[shuffled], Y[shuffled], init=START)


@pytest.mark.parametrize(
    "from_zero",
    [
        lambda t: np.concatenate([[0], t]),
        lambda t: np.insert(t, 0, 0),
        lambda t: np.append(0, t),
        lambda t: np.r_[0, t],
    ],
)
def test_a_start_before_the_first_row_may_be_prepended(from_zero):
    def model(t, dose, ka, ke):
        return odeint(chain, [dose, 0], from_zero(t), args=(ka, ke))[1:, 1]

    fit = ds.fit(model, T[3:], Y[3:], init=START)
    assert is_traced(fit)
    assert_same_fit(fit, ds.fit(bateman, T[3:], Y[3:], init=START))


@pytest.mark.parametrize("flatten", [np.ravel, lambda y: np.concatenate([y[:, 0], y[:, 1]])])
def test_curve_fit_takes_several_states_laid_end_to_end(flatten):
    calls = []

    def slope(y, t, ka, ke):
        calls.append(1)
        return chain(y, t, ka, ke)

    def model(t, dose, ka, ke):
        return flatten(odeint(slope, [dose, 0], t, (ka, ke)))

    def closed(t, dose, ka, ke):
        return flatten(np.stack([dose * np.exp(-ka * t), bateman(t, dose, ka, ke)], 1))

    y = closed(T, 3, 1.5, 0.4) + NOISE.ravel()
    expected = scipy.optimize.curve_fit(closed, T, y, [2, 2, 0.3])
    for _ in range(2):
        calls.clear()
        for found, wanted in zip(ds.curve_fit(model, T, y, [2, 2, 0.3]), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-4 * abs(wanted).max())
    assert len(calls) < 10


def test_several_states_are_fitted_with_bounds_and_fixed_values():
    def both(t, dose, ka, ke):
        return np.stack([dose * np.exp(-ka * t), bateman(t, dose, ka, ke)], 1)

    def solved(t, dose, ka, ke):
        return odeint(chain, [dose, 0], t, args=(ka, ke))

    y = both(T, 3, 1.5, 0.4) + NOISE
    for dose in (3.0, 3.1):
        given = {"init": {"ka": 2, "ke": 0.3}, "fixed": {"dose": dose}, "bounds": {"ke": (0, 9)}}
        assert_same_fit(ds.fit(solved, T, y, **given), ds.fit(both, T, y, **given))


def test_other_losses_intervals_and_pickles_work():
    counts = np.random.default_rng(2).poisson(bateman(T, 300, 1.5, 0.4))
    given = {"init": START | {"dose": 200.0}, "loss": "poisson"}
    fit, closed = (ds.fit(f, T, counts, **given) for f in (with_closure, bateman))
    assert_same_fit(fit, closed)
    assert_allclose(fit.interval(T), closed.interval(T), rtol=1e-4, atol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(T), fit.predict(T))


def test_a_likelihood_gets_second_derivatives():
    def likelihood(model):
        return lambda t, y, dose, ka, ke: (y - model(t, dose, ka, ke)) ** 2

    fit, closed = (
        ds.fit(likelihood(f), {"t": T, "y": Y}, loss="model", init=START)
        for f in (CALLS["odeint"], bateman)
    )
    assert is_traced(fit)
    assert_same_fit(fit, closed)


def robertson(t, a, b, **options):
    def slope(y, _):
        fast = 3e7 * y[1] ** 2
        return [-a * y[0] + b * y[1] * y[2], a * y[0] - b * y[1] * y[2] - fast, fast]

    return odeint(slope, [1, 0, 0], t, **options) * [1, 1e4, 1]


def test_a_stiff_system_matches_scipy_at_a_tight_tolerance():
    t = np.append(0, np.geomspace(1e-4, 1e6, 39))
    y = robertson(t, 0.04, 1e4) + NOISE[:, :1] / 4
    fit = ds.fit(lambda t, a, b: robertson(t, a, b), t, y, init={"a": 0.06, "b": 7e3})
    tight = {"rtol": 1e-11, "atol": 1e-16, "mxstep": 5000}
    found = scipy.optimize.least_squares(
        lambda p: (robertson(t, *p, **tight) - y).ravel(),
        [0.04, 1e4],
        "3-point",
        x_scale="jac",
        diff_step=1e-4,
    )
    errors = np.sqrt(
        np.diag(np.linalg.inv(found.jac.T @ found.jac)) * 2 * found.cost / (y.size - 2)
    )
    assert is_traced(fit)
    assert_allclose(list(fit.params.values()), found.x, rtol=1e-5)
    assert_allclose(list(fit.stderr.values()), errors, rtol=1e-4)


def linear_system(t, rates, start):
    return odeint(lambda y, _: rates @ y, start, t)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([1, 1e3, 1e7]), st.sampled_from([1e-9, 1, 1e12]))
def test_linear_systems_match_the_matrix_exponential(seed, stiffness, size):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    blocks = scipy.linalg.block_diag(-stiffness, [[-0.2, 1], [-1, -0.2]]) * rng.uniform(0.5, 2)
    params = {"rates": basis @ blocks @ basis.T, "start": rng.normal(size=3) * size}
    t = np.sort(rng.uniform(0, 8, 12)) + rng.choice([0, 1990])
    y = rng.normal(size=(12, 3)) * size

    def loss(rates, start):
        return np.sum((scipy.linalg.expm((t - t[0])[:, None, None] * rates) @ start - y) ** 2) / 12

    problem = ds.Problem(linear_system, t, y, init=params)
    assert problem.objective.model.untraced is None
    assert problem.loss(params) == pytest.approx(loss(**params), rel=1e-6)
    gradient = problem.gradient(params)
    for name, scale in [("rates", 1), ("start", size)]:
        step = 1e-3 * scale * rng.normal(size=params[name].shape)
        far = [loss(**params | {name: params[name] + i * step}) for i in (-2, -1, 1, 2)]
        change = np.dot(far, [1, -8, 8, -1]) / 12
        assert np.sum(gradient[name] * step) == pytest.approx(change, abs=1e-7 * far[0])


def test_time_may_run_backwards():
    fit = ds.fit(
        lambda t, a, k: odeint(lambda y, _: -k * y, a, t)[:, 0],
        T[::-1],
        2 * np.exp(-0.3 * (T[::-1] - 6)),
        init={"a": 1, "k": 0.5},
    )
    assert is_traced(fit)
    assert fit.params == pytest.approx({"a": 2, "k": 0.3}, rel=1e-7)


def test_a_solution_that_blows_up_rules_out_the_point():
    def model(t, k):
        return solve_ivp(lambda _, y: k * y**2, (0, 6), [1], t_eval=t).y[0]

    y = 1 / (1 - 0.16 * T)
    assert not np.isfinite(ds.Problem(model, T, y, init={"k": 0.1}).loss({"k": 0.2}))
    for init in ({"k": 0.01}, None):
        fit = ds.fit(model, T, y, init=init)
        assert is_traced(fit)
        assert fit.params["k"] == pytest.approx(0.16, rel=1e-7)


def infusion(t, rate, k, stop):
    return rate / k * (1 - np.exp(-k * np.minimum(t, stop))) * np.exp(-k * np.maximum(t - stop, 0))


def test_a_jump_in_the_slope_counts_also_where_a_parameter_moves_it():
    def solved(t, rate, k, stop):
        return odeint(lambda y, t: (rate if t < stop else 0) - k * y, 0, t)[:, 0]

    y, init = infusion(T, 2, 0.7, 2.2) + NOISE[:, 0], {"rate": 1.5, "k": 0.5}
    for options in ({"init": init | {"stop": 2.1}}, {"init": init, "fixed": {"stop": 2.2}}):
        fit = ds.fit(solved, T, y, **options)
        assert is_traced(fit)
        assert_same_fit(fit, ds.fit(infusion, T, y, **options), 1e-3)


def test_a_short_pulse_is_not_stepped_over():
    def solved(t, rate, k):
        return odeint(lambda y, t: rate * (3 < t < 3.05) - k * y, 0, t, hmax=0.02)[:, 0]

    y = infusion(np.maximum(T - 3, 0), 20, 0.7, 0.05)
    fit = ds.fit(solved, T, y, init={"rate": 10, "k": 1})
    assert is_traced(fit)
    assert fit.params == pytest.approx({"rate": 20, "k": 0.7}, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda t, dose, ka, ke: solve_ivp(
                chain_by_time,
                (0, 6),
                [dose, 0],
                "DOP853",
                t,
                False,
                lambda *_: 1,
                args=(ka, ke),
                **TIGHT,
            ).y[1],
            "events",
        ),
        (
            lambda t, dose, ka, ke: odeint(chain, [dose, 0], t, (ka, ke), tcrit=[6], **TIGHT)[:, 1],
            "tcrit",
        ),
        (
            lambda t, dose, ka, ke: odeint(chain, [dose, 0], t * ka, (1, ke / ka), **TIGHT)[:, 1],
            "depend on a parameter",
        ),
    ],
)
def test_what_is_not_supported_is_called(model, reason):
    fit = ds.fit(model, T, Y, init=START)
    assert reason in str(fit)
    assert_same_fit(fit, ds.fit(bateman, T, Y, init=START), 1e-4)


def test_a_right_side_that_is_traced_wrongly_is_called():
    def slope(y, t, ka, ke):
        return chain(y, t, ka, ke if repr(y).startswith("array") else 2 * ke)

    fit = ds.fit(
        lambda t, dose, ka, ke: odeint(slope, [dose, 0], t, (ka, ke))[:, 1], T, Y, init=START
    )
    assert not is_traced(fit)
    assert fit.params == pytest.approx(ds.fit(bateman, T, Y, init=START).params, rel=1e-3)


@pytest.mark.parametrize("k", [1.0, 1e5])
def test_the_methods_run_in_python_too(monkeypatch, k):
    monkeypatch.setattr(integration, "can_compile", lambda: False)
    t, params = np.linspace(0, 1, 5), {"k": k}

    def model(t, k):
        return odeint(lambda y, _: [-k * (y[0] - y[1]), -y[1] / 8], [k / (k - 1 / 8), 1], t)[:, 0]

    problem = ds.Problem(model, t, k / (k - 1 / 8) * np.exp(-t / 8), init=params, engine="numpy")
    assert problem.objective.model.untraced is None
    assert problem.loss(params) < 1e-14
