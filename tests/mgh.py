"""The least-squares problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), from their formulas.

Each model takes the residual's number i, from 1, and the parameters x, and is fitted to zeros.
Problems that need tables of data are left out. `minima` are the paper's sums of squares.
"""

from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    model: object
    residuals: int
    start: list
    minima: tuple = (0.0,)  # Local ones count too, where the paper gives them.


def pick(i, *residuals):
    return sum(np.where(i == number, each, 0) for number, each in enumerate(residuals, 1))


def rosenbrock(i, x):
    pairs = range(0, len(x), 2)
    return pick(i, *(r for k in pairs for r in (10 * (x[k + 1] - x[k] ** 2), 1 - x[k])))


def freudenstein_roth(i, x):
    a, b = x
    return pick(i, -13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b)


def powell_badly_scaled(i, x):
    return pick(i, 1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001)


def brown_badly_scaled(i, x):
    return pick(i, x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def beale(i, x):
    return pick(i, *(y - x[0] * (1 - x[1] ** k) for k, y in enumerate([1.5, 2.25, 2.625], 1)))


def jennrich_sampson(i, x):
    return 2 + 2 * i - np.exp(i * x[0]) - np.exp(i * x[1])


def helical_valley(i, x):
    turn = np.arctan(x[1] / x[0]) / (2 * np.pi) + np.where(x[0] < 0, 0.5, 0)
    return pick(i, 10 * (x[2] - 10 * turn), 10 * (np.hypot(x[0], x[1]) - 1), x[2])


def gulf(i, x):
    y = 25 + (-50 * np.log(i / 100)) ** (2 / 3)
    return np.exp(-(abs(y - x[1]) ** x[2]) / x[0]) - i / 100


def box(i, x):
    t = i / 10
    return np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def powell_singular(i, x):
    def block(a, b, c, d):
        return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2

    return pick(i, *(r for k in range(0, len(x), 4) for r in block(*x[k : k + 4])))


def wood(i, x):
    a, b, c, d = x
    first = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return pick(i, *first, 10**0.5 * (b + d - 2), (b - d) / 10**0.5)


def brown_dennis(i, x):
    t = i / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def biggs(i, x):
    t = i / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * np.exp(-t * x[0]) - x[3] * np.exp(-t * x[1]) + x[5] * np.exp(-t * x[4]) - y


def watson(i, x):
    t, powers = i / 29, range(len(x))
    slope = sum(k * x[k] * t ** (k - 1) for k in powers[1:])
    value = sum(x[k] * t**k for k in powers)
    return np.where(i < 30, slope - value**2 - 1, pick(i - 29, x[0], x[1] - x[0] ** 2 - 1))


def penalty_1(i, x):
    return pick(i, *(1e-5**0.5 * (x - 1)), (x**2).sum() - 0.25)


def penalty_2(i, x):
    n, grown, root = len(x), np.exp(x / 10), 1e-5**0.5
    y = np.exp(np.arange(2, n + 1) / 10) + np.exp(np.arange(1, n) / 10)
    middle = *(root * (grown[1:] + grown[:-1] - y)), *(root * (grown[1:] - np.exp(-0.1)))
    return pick(i, x[0] - 0.2, *middle, (np.arange(n, 0, -1) * x**2).sum() - 1)


def variably_dimensioned(i, x):
    total = (np.arange(1, len(x) + 1) * (x - 1)).sum()
    return pick(i, *(x - 1), total, total**2)


def trigonometric(i, x):
    n = len(x)
    return pick(i, *(n - np.cos(x).sum() + np.arange(1, n + 1) * (1 - np.cos(x)) - np.sin(x)))


def brown_almost_linear(i, x):
    return pick(i, *(x + x.sum() - len(x) - 1)[:-1], x.prod() - 1)


def padded(x):
    return np.concatenate([np.zeros(1), x, np.zeros(1)])


GRID = np.arange(1, 11) / 11


def boundary_value(i, x):
    ends = padded(x)
    return pick(i, *(2 * x - ends[:-2] - ends[2:] + (x + GRID + 1) ** 3 / 2 / 11**2))


def integral_equation(i, x):
    kernel = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return pick(i, *(x + kernel @ (x + GRID + 1) ** 3 / 22))


def broyden_tridiagonal(i, x):
    ends = padded(x)
    return pick(i, *((3 - 2 * x) * x - ends[:-2] - 2 * ends[2:] + 1))


def broyden_banded(i, x):
    offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
    band = 1.0 * ((offsets >= -5) & (offsets <= 1) & (offsets != 0))
    return pick(i, *(x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))))


def linear_full_rank(i, x):
    return pick(i, *x) - 2 * x.sum() / 20 - 1


def linear_rank_1(i, x):
    return i * (np.arange(1, len(x) + 1) * x).sum() - 1


def linear_rank_1_with_zeros(i, x):
    inner = (np.arange(2, len(x)) * x[1:-1]).sum()
    return np.where(i < 20, (i - 1) * inner, 0) - 1


def chebyquad(i, x):
    polynomials = [1 + 0 * x, 2 * x - 1]
    while len(polynomials) <= len(x):
        polynomials.append(2 * polynomials[1] * polynomials[-1] - polynomials[-2])
    integrals = [0 if k % 2 else 1 / (1 - k**2) for k in range(len(polynomials))]
    return pick(
        i, *(p.mean() - area for p, area in zip(polynomials[1:], integrals[1:], strict=True))
    )


TEN = np.arange(1.0, 11)
PROBLEMS = {
    "Rosenbrock": Problem(rosenbrock, 2, [-1.2, 1]),
    "Freudenstein and Roth": Problem(freudenstein_roth, 2, [0.5, -2], (0, 48.9842)),
    "Powell badly scaled": Problem(powell_badly_scaled, 2, [0, 1]),
    "Brown badly scaled": Problem(brown_badly_scaled, 3, [1, 1]),
    "Beale": Problem(beale, 3, [1, 1]),
    "Jennrich and Sampson": Problem(jennrich_sampson, 10, [0.3, 0.4], (124.362,)),
    "helical valley": Problem(helical_valley, 3, [-1, 0, 0]),
    "Gulf": Problem(gulf, 99, [5, 2.5, 0.15]),
    "Box": Problem(box, 10, [0, 10, 20]),
    "Powell singular": Problem(powell_singular, 4, [3, -1, 0, 1]),
    "Wood": Problem(wood, 6, [-3, -1, -3, -1]),
    "Brown and Dennis": Problem(brown_dennis, 20, [25, 5, -5, -1], (85822.2,)),
    "Biggs EXP6": Problem(biggs, 13, [1, 2, 1, 1, 1, 1], (0, 5.65565e-3)),
    "Watson 6": Problem(watson, 31, [0] * 6, (2.28767e-3,)),
    "Watson 9": Problem(watson, 31, [0] * 9, (1.39976e-6,)),
    "Watson 12": Problem(watson, 31, [0] * 12, (4.72238e-10,)),
    "extended Rosenbrock": Problem(rosenbrock, 10, [-1.2, 1] * 5),
    "extended Powell singular": Problem(powell_singular, 8, [3, -1, 0, 1] * 2),
    "penalty I, 4": Problem(penalty_1, 5, TEN[:4], (2.24997e-5,)),
    "penalty I, 10": Problem(penalty_1, 11, TEN, (7.08765e-5,)),
    "penalty II, 4": Problem(penalty_2, 8, [0.5] * 4, (9.37629e-6,)),
    "penalty II, 10": Problem(penalty_2, 20, [0.5] * 10, (2.93660e-4,)),
    "variably dimensioned": Problem(variably_dimensioned, 12, 1 - TEN / 10),
    # The second is the local minimum that later authors report from this start.
    "trigonometric": Problem(trigonometric, 10, [0.1] * 10, (0, 2.79506e-5)),
    "Brown almost linear": Problem(brown_almost_linear, 10, [0.5] * 10, (0, 1)),
    "discrete boundary value": Problem(boundary_value, 10, GRID * (GRID - 1)),
    "discrete integral equation": Problem(integral_equation, 10, GRID * (GRID - 1)),
    "Broyden tridiagonal": Problem(broyden_tridiagonal, 10, [-1] * 10),
    "Broyden banded": Problem(broyden_banded, 10, [-1] * 10),
    "linear, full rank": Problem(linear_full_rank, 20, [1] * 10, (10,)),
    "linear, rank 1": Problem(linear_rank_1, 20, [1] * 10, (20 * 19 / 82,)),
    "linear, rank 1 with zeros": Problem(linear_rank_1_with_zeros, 20, [1] * 10, (454 / 74,)),
    "Chebyquad 7": Problem(chebyquad, 7, TEN[:7] / 8),
    "Chebyquad 8": Problem(chebyquad, 8, TEN[:8] / 9, (3.51687e-3,)),
}
