"""A repeated call reuses what it can, and notices all that has changed."""

import pickle
import types

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from curves import decay, errors, noisy_decay, values
from numpy.testing import assert_allclose

import downslope as ds
from downslope.api import problem
from downslope.native.jit import MachineCode
from downslope.problem import assemble, templates
from downslope.problem.tracing.fingerprints import fingerprint

START = {"a": 2, "k": 1, "c": 0}
X = np.linspace(1, 2, 30)
SCALE = 1.0


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called again."))


def from_first_row(t, a, k, c):
    return a * np.exp(-4 * k * (t - t[0]) / t.max()) + c


def untraced(t, a, k, c):
    return a * np.exp(-k * np.require(t)) + c


CALLS = {
    "summaries": lambda t, y: ds.fit(from_first_row, t, y, init=START),
    "untraced": lambda t, y: ds.fit(untraced, t, y, init=START),
    "function": lambda t, y: ds.fit(decay, t, y, init=START),
    "lists": lambda t, y: ds.fit(decay, t.tolist(), y.tolist(), init=START),
    "whole numbers": lambda t, y: ds.fit(decay, t.astype(int), y, init=START),
    "formula": lambda t, y: ds.fit("y ~ a*exp(-k*t) + c", {"t": t, "y": y}),
    "frame": lambda t, y: ds.fit(decay, pd.DataFrame({"t": t, "y": y}), "y", init=START),
    "weighted": lambda t, y: ds.fit(decay, t, y, init=START, weights=1 + t, sigma=0.1 + t / 50),
    "bounded": lambda t, y: ds.fit(decay, t, y, init=START, bounds={"k": (0, 1 + t[0] / 50)}),
    "penalised": lambda t, y: ds.fit(decay, t, y, init=START, penalty=ds.L2(t[0], on="c")),
    "fixed": lambda t, y: ds.fit(decay, t, y, fixed={"c": y[0] / 10}),
    "counts": lambda t, y: ds.fit(decay, t, np.rint(50 * y), loss="poisson"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_gives_the_bits_of_a_first_one(name, monkeypatch):
    data = noisy_decay(80, seed=1)
    monkeypatch.setattr(templates, "_templates", {})
    first = CALLS[name](*data)
    templates._templates.clear()
    CALLS[name](*noisy_decay(50, seed=2))
    forbid(monkeypatch, assemble, "_assemble_in_full")
    again = CALLS[name](*data)
    assert repr((again.params, again.stderr, again.loss, again.chi_square, again.rows)) == repr(
        (first.params, first.stderr, first.loss, first.chi_square, first.rows)
    )
    assert pickle.loads(pickle.dumps(again)).params == first.params


@pytest.mark.parametrize("model", [from_first_row, untraced])
def test_a_shortcut_serves_other_rows_for_summaries_and_untraced_models(model, monkeypatch):
    start, (t, y) = [*START.values()], noisy_decay(80, seed=1)
    t, y = np.sort(t) + 0.25, y[np.argsort(t)]
    for _ in range(2):  # The first fit of an untraced model also measures its noise.
        ds.curve_fit(model, t[3:], y[3:], start)
        ds.fit(model, t[3:], y[3:], init=START)
    forbid(monkeypatch, problem.Problem, "fit")
    theta, covariance = scipy.optimize.curve_fit(model, t, y, start, ftol=1e-14, xtol=1e-14)
    found, fit = ds.curve_fit(model, t, y, start), ds.fit(model, t, y, init=START)
    assert_allclose([found[0], values(fit)], [theta, theta], rtol=1e-6)
    assert_allclose(found[1], covariance, rtol=1e-4)
    assert_allclose(fit.predict(t), model(t, *theta), rtol=1e-6)


def of_two_columns(x, a, k, c):
    return a * np.exp(-k * x[0]) + c * x[1]


@pytest.mark.parametrize(
    ("model", "arrange", "keywords"),
    [
        (decay, np.float32, {"maxfev": 10_000, "method": "lm"}),
        (decay, np.ndarray.tolist, {"nan_policy": "omit", "xtol": 1e-14}),
        (of_two_columns, lambda t: (t, t**0), {}),
        (of_two_columns, lambda t: np.array([t, t**0]), {"check_finite": False}),
    ],
)
def test_a_shortcut_serves_the_usual_spellings(model, arrange, keywords, monkeypatch):
    t, y = noisy_decay(80, seed=1)
    ds.curve_fit(model, arrange(t[3:]), y[3:], [2, 1, 0], **keywords)
    forbid(monkeypatch, problem.Problem, "fit")
    theta, covariance = scipy.optimize.curve_fit(model, arrange(t), y, [2, 1, 0], ftol=1e-14)
    found = ds.curve_fit(model, arrange(t), y, [2, 1, 0], **keywords)
    assert_allclose(found[0], theta, rtol=1e-6)
    assert_allclose(found[1], covariance, rtol=1e-4)


@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_a_shortcut_takes_error_bars_as_scipy_does(absolute_sigma, monkeypatch):
    t, y = noisy_decay(80, seed=1)
    ds.curve_fit(decay, t[3:], y[3:], [2, 1, 0], 1 + t[3:])
    forbid(monkeypatch, problem.Problem, "fit")
    arguments = decay, t, y, [2, 1, 0], 0.02 + t / 50, absolute_sigma
    theta, covariance = scipy.optimize.curve_fit(*arguments, ftol=1e-14, xtol=1e-14)
    found = ds.curve_fit(*arguments)
    assert_allclose(found[0], theta, rtol=1e-6)
    assert_allclose(found[1], covariance, rtol=1e-4)


@pytest.mark.parametrize(
    "names", [["sigma"], ["weights"], ["fixed"], ["sigma", "weights", "fixed"]]
)
@pytest.mark.parametrize("model", [decay, "y ~ a*exp(-k*t) + c"])
def test_a_shortcut_with_options_gives_the_usual_fit(model, names, monkeypatch):
    def fit(rows, **more):
        t, y = noisy_decay(rows, seed=rows)
        given = {"sigma": 0.02 + t / rows, "weights": 1 + t, "fixed": {"k": 1 + 10 / rows}}
        init = {"a": 2, "c": 0} if "fixed" in names else START
        data = (t, y) if callable(model) else ({"t": t, "y": y},)
        return ds.fit(model, *data, init=init, **{x: given[x] for x in names}, **more)

    def summary(x):
        return repr((x.params, x.stderr, x.loss, x.chi_square, x.covariance, x.interval({"t": X})))

    usual = fit(40, progress=False)
    fit(30)
    forbid(monkeypatch, problem.Problem, "fit")
    assert summary(fit(40)) == summary(usual)


def test_a_shortcut_for_an_untraced_function_does_not_serve_its_twin():
    t, y = noisy_decay(80, seed=1)
    for scale in (np.array([1.0]), np.array([2.0])):

        def model(t, a, k, c):
            return scale * untraced(t, a, k, c)  # noqa: B023

        found = [ds.curve_fit(model, t, y, [2, 1, 0])[0] for _ in range(3)]
        assert_allclose(found[1], scipy.optimize.curve_fit(model, t, y, [2, 1, 0])[0], rtol=1e-4)
        assert_allclose(found[2], found[0], rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.where(X > 1.5, np.nan, X)}, "missing"),
        ({"y": X[1:]}, "rows"),
        ({"data": X * np.inf}, "infinite"),
        ({"data": X[:0], "y": X[:0], "sigma": X[:0]}, "no rows"),
        ({"sigma": -X}, "positive"),
        ({"init": {"a": np.nan}}, "not finite"),
        ({"bounds": {"a": (2, 3)}}, "outside"),
    ],
)
def test_a_repeated_call_is_still_checked(change, message):
    good = {"data": X, "y": X, "sigma": X, "init": {"a": 1}, "bounds": {"a": (0, 3)}}

    def model(x, a):
        return a * x

    ds.fit(model, **good)
    with pytest.raises(ValueError, match=message):
        ds.fit(model, **good | change)


def test_a_changed_value_is_noticed_wherever_the_function_finds_it(monkeypatch):
    box, array, items = types.SimpleNamespace(scale=1.0), np.ones(1), [1.0]

    def helper(x):
        return x * SCALE

    for scale in (1.0, 2.0, 2.0 + 1e-9):
        box.scale = array[0] = items[0] = scale
        monkeypatch.setitem(globals(), "SCALE", scale)
        for model in (
            lambda x, a: a * x * SCALE,
            lambda x, a: a * helper(x),
            lambda x, a: a * x * scale,  # noqa: B023
            lambda x, a, s=scale: a * x * s,
            lambda x, a: a * x * box.scale,
            lambda x, a: a * x * array[0],
            lambda x, a: a * x * items[0],
        ):
            fit = ds.fit(model, X, 6 * X + np.cos(99 * X) / 10)
            expected = X @ (6 * X + np.cos(99 * X) / 10) / (X @ X) / scale
            assert fit.params["a"] == pytest.approx(expected, rel=1e-12)
            assert ds.curve_fit(model, X, 6 * X, [1])[0] == pytest.approx(6 / scale, rel=1e-12)


def test_only_what_cannot_change_unseen_has_a_fingerprint():
    def imports(x):
        import os

        return x * len(os.environ)

    spline = scipy.interpolate.CubicSpline(X, X)
    assert fingerprint(decay) == fingerprint(decay) is not None
    for function in (imports, lambda x: spline(x), lambda x: eval("x"), np.frompyfunc(abs, 1, 1)):
        assert fingerprint(lambda x: function(x)) is None  # noqa: B023


@pytest.mark.parametrize("method", [None, ds.Adam(0.02, epochs=300)], ids=["Auto", "Adam"])
def test_a_new_fixed_value_needs_no_compiling(method, monkeypatch):
    t, y = noisy_decay()
    options = {"init": {"a": 2, "k": 1}, "method": method}
    ds.fit(decay, t, y, fixed={"c": 0.4}, **options)
    forbid(monkeypatch, MachineCode, "__init__")
    fit = ds.fit(decay, t, y, fixed={"c": 0.55}, **options)
    expected, covariance = scipy.optimize.curve_fit(lambda t, a, k: decay(t, a, k, 0.55), t, y)
    assert_allclose(values(fit)[:2], expected, rtol=0.03 if method else 1e-5)
    assert_allclose(fit.predict(t), decay(t, *values(fit)))
    if method is None:
        assert_allclose(errors(fit)[:2], covariance.diagonal() ** 0.5, rtol=1e-4)


def test_a_fixed_value_may_count_the_terms_of_a_loop():
    def series(x, a, n):
        return a * sum(x**power for power in range(int(n)))

    for n in (2, 3):
        assert ds.fit(series, X, series(X, 5, n), fixed={"n": n}).params["a"] == pytest.approx(5)


def test_the_penalty_on_a_fixed_parameter_counts_in_the_loss():
    problem = ds.Problem(decay, *noisy_decay(), fixed={"c": 0.5}, penalty=ds.L2(0.1, on=["a", "c"]))
    fit = problem.fit()
    assert fit.loss == pytest.approx(problem.loss(fit.params), rel=1e-12)


def test_a_repeated_fit_builds_the_rest_only_when_asked_and_builds_the_same(monkeypatch, tmp_path):
    t, y = noisy_decay(60, seed=3)
    usual, start = ds.Problem(decay, t, y, init=START).fit(), dict(START)
    ds.fit(decay, *noisy_decay(), init=START)
    with monkeypatch.context() as patch:
        forbid(patch, ds.Problem, "__init__")
        quick = ds.fit(decay, t, y, init=start)
    start["a"] = 99
    assert "result" not in vars(quick)
    assert (quick.params, quick.stderr, quick.loss) == (usual.params, usual.stderr, usual.loss)
    assert (quick.steps, quick.passes, quick.rows) == (usual.steps, usual.passes, usual.rows)
    assert np.array_equal(quick.history.params["a"], usual.history.params["a"])
    assert np.array_equal(quick.interval(t), usual.interval(t))
    assert quick.resume(t, y).params == pytest.approx(usual.params)
    quick.save(tmp_path / "quick.fit")
    assert ds.load(tmp_path / "quick.fit", decay).stderr == usual.stderr
    assert not hasattr(quick, "nothing")


def test_a_repeated_curve_fit_gives_the_bits_of_the_usual_one(monkeypatch):
    t, y = noisy_decay(60, seed=4)
    usual = ds.curve_fit(decay, t, y, [2, 1, 0], full_output=True)[:2]
    ds.curve_fit(decay, *noisy_decay(), [2, 1, 0])
    forbid(monkeypatch, ds.Problem, "__init__")
    for ours, theirs in zip(ds.curve_fit(decay, t, y, np.array([2, 1, 0])), usual, strict=True):
        assert np.array_equal(ours, theirs)


def test_an_irregular_repeat_is_fitted_in_the_usual_way():
    t, y = noisy_decay()
    ds.fit(decay, t, y, init=START)
    assert np.isinf(errors(ds.fit(decay, 0 * t, y, init=START))).all()
    with pytest.raises(ValueError, match="missing"):
        ds.fit(decay, t, y * np.nan, init=START)
    with pytest.raises(TypeError, match="must be a number"):
        ds.fit(decay, t, y, init=START | {"a": "one"})
