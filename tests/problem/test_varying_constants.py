"""A loop over a model's constants shares one program, and each fit still has its own answer."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.optimize
from curves import decay, errors, noisy_decay, values
from numpy.testing import assert_allclose
from scipy.integrate import odeint

import downslope as ds
from downslope.native import kernels

T, Y = noisy_decay(60)
T, Y = np.sort(T), Y[np.argsort(T)]
START = {"a": 2, "k": 1}
TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


class Instrument:
    def __init__(self, level):
        self.level = level

    def signal(self, t, a, k):
        return decay(t, a, k, self.level)


def enclosed(c):
    return lambda t, a, k: decay(t, a, k, c)


def with_an_array(c):
    weights = np.array([c, c / 7])
    return lambda t, a, k: a * np.exp(-k * t) + np.stack([t**0, t], 1) @ weights


def integrated(c):
    def model(t, a, k):
        return odeint(lambda y, _: -k * y, [a * (1 + c)], np.append(0, t), rtol=1e-11, atol=1e-12)[
            1:, 0
        ]

    return model


MODELS = {
    "closure": enclosed,
    "default": lambda c: lambda t, a, k, c=c: decay(t, a, k, c),
    "partial": lambda c: partial(decay, c=c),
    "method": lambda c: Instrument(c).signal,
    "exponent": lambda c: lambda t, a, k: a * np.exp(-k * t ** (c + 0.2)),
    "threshold": lambda c: lambda t, a, k: a * np.exp(-k * t) + 0.4 * (t > 3 * c),
    "array": with_an_array,
    "initial value": integrated,
}


@pytest.mark.parametrize("name", MODELS)
def test_later_constants_compile_nothing_and_give_scipys_answers(name, monkeypatch):
    for count, c in enumerate([0.41, 0.43, 0.47, 0.47, 0.47, 0.53, 0.41]):
        if count == 2:
            monkeypatch.setattr(kernels, "object_code", lambda *_: pytest.fail("It compiled."))
        model = MODELS[name](c)
        theta, covariance = scipy.optimize.curve_fit(model, T, Y, [2, 1], **TIGHT)
        fit, found = ds.fit(model, T, Y, init=START), ds.curve_fit(model, T, Y, [2, 1])
        assert_allclose([values(fit), found[0]], [theta, theta], rtol=1e-5)
        assert_allclose([errors(fit) ** 2, found[1].diagonal()], [covariance.diagonal()] * 2, 2e-3)


def test_each_fit_keeps_its_own_constant(tmp_path):
    levels = [0.31, 0.37, 0.43, 0.59]
    fits = [ds.fit(enclosed(c), T, Y, init=START) for c in levels]
    for c, fit in zip(levels, fits, strict=True):
        expected = decay(T, *values(fit), c)
        fit.save(tmp_path / "one.fit")
        loaded = ds.load(tmp_path / "one.fit", enclosed(c))
        assert_allclose([fit.predict(T), loaded.predict(T)], [expected] * 2, rtol=1e-12)
        assert_allclose(fit.residuals(), Y - expected, atol=1e-12)
        fixed = ds.fit(decay, T, Y, init=START, fixed={"c": c})
        assert_allclose(fit.confint(method="profile")["k"], fixed.confint(method="profile")["k"])
        assert_allclose(fit.bootstrap(5).params["k"], fixed.bootstrap(5).params["k"], rtol=1e-6)


def test_formulas_searches_and_many_fits_take_constants_too():
    for c in (0.31, 0.37, 0.43):
        theta = scipy.optimize.curve_fit(enclosed(c), T, Y, [2, 1], **TIGHT)[0]
        fit = ds.fit(f"y ~ a*exp(-k*t) + {c}", {"t": T, "y": Y})
        fits = ds.fit_each(enclosed(c), T, [Y, Y])
        found = [values(pickle.loads(pickle.dumps(fit))), values(fits[1])]
        assert_allclose(found, [theta, theta], rtol=1e-6)


def test_priors_take_constants_too():
    for c in (0.31, 0.37, 0.43):
        fit = ds.fit(enclosed(c), T, Y, init=START, sigma=0.1, priors={"k": (0.5, 0.02)})
        expected = scipy.optimize.least_squares(
            lambda p, c=c: np.append((decay(T, *p, c) - Y) / 0.1, (p[1] - 0.5) / 0.02), [2, 1]
        )
        assert_allclose(values(fit), expected.x, rtol=1e-5)


def test_what_needs_the_rows_again_uses_the_function_as_it_was_fitted():
    instrument = Instrument(0.31)
    fit = ds.fit(instrument.signal, T, Y, init=START)
    fits = ds.fit_each(instrument.signal, T, [Y, Y], init=START)
    limits, expected = fit.confint(method="profile")["k"], Y - decay(T, *values(fit), 0.31)
    instrument.level = 0.9
    assert_allclose([fit.residuals(T, Y), fits[1].residuals()], [expected] * 2, atol=1e-6)
    assert_allclose(fits[1].confint(method="profile")["k"], limits, rtol=1e-5)
    assert_allclose(values(fit.resume(T, Y)), values(fit), rtol=1e-6)


def test_rows_that_were_overwritten_after_the_fit_are_refused():
    y = Y.copy()
    fit = ds.fit(enclosed(0.31), T, y, init=START)
    y *= 2
    for method in (fit.residuals, fit.profile, fit.bootstrap):
        with pytest.raises(ValueError, match="Was the data changed"):
            method()


def test_rounding_in_an_exact_fit_is_not_taken_for_overwritten_rows():
    z = np.linspace(0, 1, 200)
    data = {"t": 1.7e9 + 20 * z, "y": np.sin(10 * z)}
    fit = ds.fit("y ~ sin(w*t + p)", data, init={"w": 0.5, "p": 0.1 - 0.85e9})
    assert abs(fit.residuals()).max() < 1e-6
