"""Differential equations, convolutions and opaque models, beside SciPy's `curve_fit`."""

import numpy as np
import scipy.optimize
from scipy import stats
from scipy.integrate import odeint, solve_ivp
lazy import diffrax
lazy import jax
lazy import optimistix

import downslope as ds
from benchmarks.harness import Row, race, timed

TIMES = np.linspace(0, 15, 100)
RATES, START = [1.1, 0.4, 0.4, 0.1], [1.14, 0.39, 0.41, 0.096]


def predation(t, y, a, b, c, d):
    return [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]


def by_odeint(t, a, b, c, d, **options):
    return odeint(predation, [10, 5], t, (a, b, c, d), tfirst=True, **options)[:, 0]


def by_solve_ivp(t, a, b, c, d):
    return solve_ivp(predation, (0, 15), [10, 5], t_eval=t, args=(a, b, c, d)).y[0]


def kinetics(y, _, a, b):
    slow, fast = a * y[0] - b * y[1] * y[2], 3e7 * y[1] ** 2
    return [-slow, slow - fast, fast]


def robertson(t, a, b, **options):
    return odeint(kinetics, [1, 0, 0], t, (a, b), **options)[:, 0]


def lifetime(t, height, tau, centre, width):
    response = np.exp(-(((t - centre) / width) ** 2))
    return height * np.convolve(np.exp(-t / tau), response / response.sum())[: len(t)]


def opaque_peak(x, a, m, s, c):
    return a * stats.norm.pdf(np.require(x), m, s) + c


def noisy(values, scatter):
    return values + np.random.default_rng(0).normal(0, scatter, len(values))


def tightly(model):
    return lambda t, *values: model(t, *values, rtol=1e-11, atol=1e-14, mxstep=10_000)


def contest(job, model, x, y, start, target, exact=None):
    """Answers are judged by `exact`: the model with an accurate solver."""
    init = dict(zip(model.__code__.co_varnames[1:], start, strict=False))

    def ours():
        fit = ds.fit(model, x, y, init=init)
        assert np.isfinite(list(fit.stderr.values())).all()
        return fit.params.values()

    peer = {"curve_fit": lambda: scipy.optimize.curve_fit(model, x, y, start)[0]}
    loss = lambda values: np.mean(((exact or model)(x, *values) - y) ** 2)  # noqa: E731
    # Long enough to outlast the pause in which a new integrator is optimised.
    return race(job, ours, peer, loss, 0.05**2 / len(x), target, 2.0)


def beside_diffrax(y):
    """Its solver is held to our tolerance. Its time to compile is not counted."""
    jax.config.update("jax_enable_x64", True)

    def residuals(values, y):
        states = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, state, args: jax.numpy.array(predation(t, state, *args))),
            diffrax.Dopri8(),
            0,
            15,
            None,
            jax.numpy.array([10.0, 5.0]),
            values,
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
            adjoint=diffrax.ForwardMode(),
        )
        return states.ys[:, 0] - y

    solver = optimistix.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
    fit = jax.jit(lambda start, y: optimistix.least_squares(residuals, solver, start, y).value)
    theirs = timed(lambda: np.array(fit(np.array(START), y)), 3)
    init = dict(zip("abcd", START, strict=True))
    ours = timed(lambda: list(ds.fit(by_odeint, TIMES, y, init=init).params.values()), 0.5)
    same = np.allclose(ours.result, theirs.result, rtol=1e-4)
    return Row("predator and prey", ours.best, "diffrax, optimistix", theirs.best, same, None, 3)


def rows():
    exact = tightly(by_odeint)
    y = noisy(exact(TIMES, *RATES), 0.3)
    model = lambda t, a, b, c, d: by_odeint(t, a, b, c, d)  # noqa: E731
    yield contest("predator and prey, odeint", model, TIMES, y, START, 20, exact)
    yield contest("predator and prey, solve_ivp", by_solve_ivp, TIMES, y, START, 100, exact)
    yield beside_diffrax(y)

    t, exact = np.append(0, np.geomspace(0.01, 1e5, 60)), tightly(robertson)
    y, model = noisy(exact(t, 0.04, 1e4), 0.005), lambda t, a, b: robertson(t, a, b)
    yield contest("Robertson's stiff kinetics, odeint", model, t, y, [0.05, 8e3], 2, exact)

    t = np.linspace(0, 20, 500)
    y = noisy(lifetime(t, 100, 3, 2, 0.4), 1)
    yield contest("convolved decay, 500 rows", lifetime, t, y, [80, 2, 2.2, 0.5], None)

    for count, target in [(100, 0.8), (10_000, 0.8), (1_000_000, 2)]:
        x = np.linspace(0, 10, count)
        y = noisy(opaque_peak(x, 5, 4, 0.8, 0.5), 0.05)
        yield contest(f"opaque peak, {count:,} rows", opaque_peak, x, y, [4, 4.3, 1, 0.3], target)
