"""Slopes of special functions where differences and textbook formulas fail."""

import numpy as np
import pytest
from expressions import ENGINES, run, trace
from numpy.testing import assert_allclose
from scipy import special, stats

from downslope.graph.gradient import jacobian

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def slopes(engine, function, *points):
    """The partial derivatives at each point, by every argument."""
    arrays = np.broadcast_arrays(*(np.atleast_1d(np.asarray(each, float)) for each in points))
    columns = {f"x{i}": each.copy() for i, each in enumerate(arrays)}
    params = {f"p{i}": 0.0 for i in range(len(points))}

    def model(**values):
        return function(*(values[f"x{i}"] + values[f"p{i}"] for i in range(len(points))))

    return run(engine, jacobian(*trace(model, columns, params)), columns, params)


FAR = np.array([1e-9, 0.3, 7, 300, 1e5])
CASES = {
    "jv": (lambda x: special.jv(2, x), FAR, special.jvp(2, FAR)),
    "yv": (lambda x: special.yv(1.5, x), FAR, special.yvp(1.5, FAR)),
    "iv": (lambda x: special.iv(2, x), FAR[:4], special.ivp(2, FAR[:4])),
    "kv": (lambda x: special.kv(0.3, x), FAR[:4], special.kvp(0.3, FAR[:4])),
    "exprel": (special.exprel, [0, 1e-12, -1e-12, 1, -1e9], [0.5, 0.5, 0.5, 1, 1e-18]),
    "exprel's series": (special.exprel, 0.099, special.hyp1f1(2, 3, 0.099) / 2),
    "log_ndtr": (
        special.log_ndtr,
        [-1e9, -1e4, -2, 3, 50],
        [1e9, 1e4 + 1e-4, *(stats.norm.pdf([-2, 3]) / stats.norm.cdf([-2, 3])), 0],
    ),
    "erfcx": (
        special.erfcx,
        [41, 1e9],
        [82 * special.erfcx(41) - 2 / np.pi**0.5, -1e-18 / np.pi**0.5],
    ),
    "dawsn": (special.dawsn, [41, -1e9], [1 - 82 * special.dawsn(41), -5e-19]),
    "psi": (special.psi, FAR, special.polygamma(1, FAR)),
    "psi below zero": (special.psi, -2.5, np.pi**2 - special.polygamma(1, 3.5)),
    "ellipk": (special.ellipk, [0, 1e-12, 1 - 2.0**-45], [np.pi / 8, np.pi / 8, 2.0**44]),
    "ellipe": (special.ellipe, [0, 1e-12], [-np.pi / 8] * 2),
    "i0e": (special.i0e, [1e-12, -1e-12], [-1, 1]),
    "i1e": (special.i1e, [0, 1e-12], [0.5, 0.5]),
    "gammainc": (lambda x: special.gammainc(2.5, x), FAR, stats.gamma.pdf(FAR, 2.5)),
    "gammaincc": (lambda x: special.gammaincc(1, x), [0, 2], -np.exp([0, -2])),
    "betainc": (lambda x: special.betainc(2, 1, x), [0, 1e-9, 1], [0, 2e-9, 2]),
    "stdtr": (lambda t: special.stdtr(4, t), FAR, stats.t.pdf(FAR, 4)),
    "binom": (lambda n: special.binom(n, 2), [1, 5], [0.5, 4.5]),
}


@pytest.mark.parametrize("name", CASES)
def test_exact_slopes(engine, name):
    function, x, expected = CASES[name]
    assert_allclose(slopes(engine, function, x)[0], expected, rtol=1e-9)


def test_a_voigt_profile_with_no_gaussian_width_is_a_lorentzian(engine):
    x, gamma = np.array([-3, 0, 0.5, 40]), 0.7
    scale = np.pi * (x**2 + gamma**2) ** 2
    expected = [-2 * x * gamma / scale, 0 * x, (x**2 - gamma**2) / scale]
    assert_allclose(slopes(engine, special.voigt_profile, x, 0, gamma), expected, rtol=1e-12)


def test_a_voigt_profile_with_no_lorentzian_width_is_a_gaussian(engine):
    x = np.array([-9, -3, 0, 0.5, 7])
    by_x, by_sigma, _ = slopes(engine, special.voigt_profile, x, 1, 0)
    assert_allclose([by_x, by_sigma], [-x, x**2 - 1] * stats.norm.pdf(x), rtol=1e-12)


@pytest.mark.parametrize(("sigma", "gamma"), [(1, 0.4), (0.2, 3), (-1, 0.4), (1, -0.4), (-1, -2)])
def test_a_voigt_profile_against_the_faddeeva_function(engine, sigma, gamma):
    x = np.linspace(-14, 14, 57)
    z = (x + 1j * gamma) / (sigma * 2**0.5)
    w = special.wofz(z)
    first = (2j / np.pi**0.5 - 2 * z * w) / (2 * sigma**2 * np.pi**0.5)
    by_sigma = -(w.real / (sigma * (2 * np.pi) ** 0.5) + ((x + 1j * gamma) * first).real) / sigma
    found = slopes(engine, special.voigt_profile, x, sigma, gamma)
    assert_allclose(found, [first.real, by_sigma, -first.imag], rtol=1e-8, atol=1e-11)
