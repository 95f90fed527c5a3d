"""Each way in which the default method ends, and the verdicts that are easy to get wrong."""

import numpy as np
import pytest
import scipy.optimize
from curves import decay, errors, noisy_decay, values
from numpy.testing import assert_allclose

import downslope as ds
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, minimise

X = np.arange(1.0, 9)
START = {"a": 1, "k": 9, "c": 0}


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize(
    ("ending", "arguments", "keywords", "evaluations"),
    [
        (Ending.CONVERGED, (decay, *noisy_decay()), {"init": START}, 100),
        (Ending.STEP_LIMIT, (decay, *noisy_decay()), {"init": START}, 3),
        (Ending.NOT_FINITE, (lambda x, a: np.log(a) * x, X, X), {"init": {"a": -1}}, 100),
        (Ending.UNBOUNDED, (lambda x, a: a * x, X, X > 0), {"loss": "logit", "init": {"a": 0}}, 99),
        (
            Ending.SADDLE,
            (lambda x, a, b: x * (a**2 - b**2), X),
            {"loss": "model", "init": {"a": 0, "b": 0}},
            100,
        ),
        (Ending.STALLED, (lambda x, a: x * (a - 9 * (a > 1)), X, 3 * X), {"init": {"a": 0.5}}, 900),
    ],
)
def test_one_descent(ending, arguments, keywords, evaluations, engine):
    objective = ds.Problem(*arguments, **keywords, engine=engine).objective
    outcome = minimise(objective, objective.parameters.start, DescentOptions(1e-7, evaluations))
    assert outcome.ending is ending
    assert outcome.is_regular == (ending is Ending.CONVERGED)


def test_both_engines_take_the_same_steps():
    ours, plain = (ds.fit(decay, *noisy_decay(), init=START, engine=x) for x in ("native", "numpy"))
    assert ours.steps == plain.steps
    assert_allclose(ours.history.params["k"], plain.history.params["k"], rtol=1e-9)


def test_a_callback_sees_every_step_of_machine_code_and_changes_no_bit():
    seen, problem = [], ds.Problem(decay, *noisy_decay(), init=START)
    fit = problem.fit(callback=lambda fit: seen.append(fit.params["k"]))
    assert seen == fit.history.params["k"][1:].tolist()
    assert fit.params == problem.fit().params
    stopped = problem.fit(callback=lambda fit: fit.steps == 3)
    assert (stopped.status, stopped.steps, stopped.params["k"]) == ("stopped", 3, seen[2])


def test_a_long_descent_keeps_its_whole_history():
    t = np.arange(1990.0, 2021)
    y = 5 * np.exp(0.1 * (t - 1990))
    fit = ds.fit(lambda t, a, k: a * np.exp(k * t), t, y, init={"a": 1, "k": 0.001})
    assert fit.steps > 100
    assert fit.history.step.tolist() == list(range(fit.steps + 1))
    assert fit.params["k"] == pytest.approx(0.1, rel=1e-9)


@pytest.mark.parametrize("rate", [0.18, 0.3, -0.25])
def test_squared_slopes_may_leave_the_range_of_float64(rate):
    t = np.arange(1990.0, 2021)
    y = 5 * np.exp(rate * (t - 2000)) * (1 + 1e-3 * np.cos(t))
    shifted, covariance = scipy.optimize.curve_fit(
        lambda t, a, k: a * np.exp(k * t), t - 2000, y, [5, rate], ftol=1e-14
    )
    start = {"a": 5 * np.exp(-0.9 * rate * 2000), "k": 0.9 * rate}
    fit = ds.fit(lambda t, a, k: a * np.exp(k * t), t, y, init=start)
    assert fit.params["k"] == pytest.approx(shifted[1], rel=1e-7)
    assert fit.stderr["k"] == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-3)
    assert 0 < fit.stderr["a"] / fit.params["a"] < 1


def parabola_in_unix_time(seconds, rows):
    u = np.linspace(-1, 1, rows)
    y = u**2 + 0.3 * u + np.random.default_rng(0).normal(0, 0.02, rows)
    return {"t": 1.7e9 + seconds * (u + 1) / 2, "y": y}, np.polyfit(u, y, 2, full=True)[1][0] / rows


@pytest.mark.parametrize("rows", [60, 3600, 100_000])
def test_a_parabola_over_an_hour_of_unix_time(rows):
    data, least = parabola_in_unix_time(3600, rows)
    fit = ds.fit("y ~ a*t^2 + b*t + c", data)
    assert fit.loss == pytest.approx(least, rel=3e-3)
    assert np.isfinite(errors(fit)).all()
    assert fit.passes < 40


@pytest.mark.parametrize("seconds", [5, 120])
def test_where_float64_cannot_hold_the_answer_the_error_says_to_shift(seconds):
    with pytest.raises(ds.FitError, match=r"Shift it, as in t - 17000000"):
        ds.fit("y ~ a*t^2 + b*t + c", parabola_in_unix_time(seconds, 200)[0])


def test_redundancy_is_not_blamed_on_an_offset():
    fit = ds.fit("y ~ a*t + b*t + c", parabola_in_unix_time(3600, 200)[0])
    assert fit.status == "converged"
    assert np.isinf(errors(fit)).tolist() == [True, True, False]


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize(
    ("formula", "y", "start"),
    [
        ("a*exp(-k*t) + c", 3 - 0.4 * X, {"a": 2, "k": 0.3, "c": 1}),
        ("a*t/(k + t)", 2 * X, {"a": 10, "k": 5}),
        ("a*tanh(k*t)", 0.5 * X, {"a": 3, "k": 0.2}),
        ("a*(1 - exp(-t/k))", 3 * X, {"a": 10, "k": 5}),
    ],
)
def test_a_curve_fitted_to_its_own_limit_is_unbounded(formula, y, start, has_start):
    with pytest.warns(ds.UnboundedWarning, match="'a'"):
        fit = ds.fit(f"y ~ {formula}", {"t": X, "y": y}, init=start if has_start else None)
    assert fit.status == "unbounded"


def test_a_valley_in_which_large_terms_cancel_is_followed_to_its_limit():
    x, start = np.linspace(0, 1, 10), {"a": -10, "tau": 3, "c": 11}
    with pytest.warns(ds.UnboundedWarning, match="'tau'"):
        ds.fit("y ~ a*exp(-t/tau) + c", {"t": x, "y": 1 + 3 * x}, init=start)


def test_an_exact_fit_with_large_terms_is_no_divergence():
    t = 1.7e9 + np.linspace(0, 20, 50)
    y, start = np.sin(0.5 * (t - 1.7e9)), {"w": 0.5, "phase": 0.1 - 0.85e9}
    assert ds.fit("y ~ sin(w*t + phase)", {"t": t, "y": y}, init=start).status == "converged"


@pytest.mark.parametrize("seed", range(8))
def test_a_minimum_in_a_corner_of_the_model_passes_the_gradient_test(seed):
    x = np.arange(15.0)
    y = np.maximum(x - 7, 0) - 0.8 * (x == 7) + np.random.default_rng(seed).normal(0, 0.05, 15)
    fit = ds.fit("y ~ a + b*maximum(x - c, 0)", {"x": x, "y": y}, init={"a": 0, "b": 1, "c": 6.4})
    exact = np.polyfit(np.maximum(x - 7, 0), y, 1)
    assert fit.status == "converged"
    assert_allclose(values(fit), [exact[1], exact[0], 7], atol=1e-4)


@pytest.mark.parametrize("formula", ["a*b*t", "(a + b)*t", "(a + b^2)*t", "a*exp(b + t/9)"])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_redundant_parameters_do_not_diverge(formula, noise):
    y = (-3 * np.exp(X / 9) if "exp" in formula else -3 * X) + noise * np.cos(9 * X)
    fit = ds.fit(f"y ~ {formula}", {"t": X, "y": y}, init={"a": -4, "b": 1.2})
    assert fit.status == "converged"
    assert np.isinf(errors(fit)).all()
