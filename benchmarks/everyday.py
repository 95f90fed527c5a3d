"""Models as people write them, beside SciPy's `curve_fit` and beside their own tidy forms."""

import math

import numpy as np
import scipy.optimize
from astropy.modeling import models
from lmfit import lineshapes
from scipy import special, stats

import downslope as ds
from benchmarks.harness import race


def gaussian(x, area, centre, width):
    return area / (math.sqrt(math.tau) * width) * np.exp(-((x - centre) ** 2) / (2 * width**2))


def voigt(x, area, centre, sigma, gamma):
    return area * special.voigt_profile(x - centre, sigma, gamma)


def lognormal(x, area, centre, width):
    return gaussian(np.log(x), area, centre, width) / x


def broken_power_law(x, height, knee, first, second, delta):
    bend = ((1 + (x / knee) ** (1 / delta)) / 2) ** ((first - second) * delta)
    return height * (x / knee) ** -first * bend


def by_stats(x, area, centre, width):
    return area * stats.norm.pdf(x, centre, width)


def by_masks(x, level, start, rate):
    y = np.full(len(x), level)
    y[x > start] = level * np.exp(-rate * (x[x > start] - start))
    return y


def by_where(x, level, start, rate):
    return np.where(x > start, level * np.exp(-rate * (x - start)), level)


def from_first_row(x, height, rate):
    return height * np.exp(-rate * (np.asarray(x) - x[0]))


def from_one(x, height, rate):
    return height * np.exp(-rate * (x - 1))


# A model, its tidy form and the true parameters.
MODELS = {
    "lmfit's gaussian": (lineshapes.gaussian, gaussian, [3, 5, 0.8]),
    "lmfit's voigt": (lineshapes.voigt, voigt, [3, 5, 0.6, 0.4]),
    "lmfit's lognormal": (lineshapes.lognormal, lognormal, [3, 1.2, 0.4]),
    "Astropy's smoothly broken power law": (
        models.SmoothlyBrokenPowerLaw1D.evaluate,
        broken_power_law,
        [2, 4, -1.5, 2, 0.2],
    ),
    "stats.norm.pdf": (by_stats, gaussian, [3, 5, 0.8]),
    "assignment by mask": (by_masks, by_where, [2, 4, 0.7]),
    "x - x[0]": (from_first_row, from_one, [2, 0.7]),
}


def contests(name, count):
    model, tidy, truth = MODELS[name]
    x, start = np.linspace(1, 10, count), [1.1 * each for each in truth]
    y = tidy(x, *truth) + np.random.default_rng(0).normal(0, 0.02, count)
    peers = {
        "curve_fit": (lambda: scipy.optimize.curve_fit(model, x, y, start)[0], 2),
        "its tidy form": (lambda: ds.curve_fit(tidy, x, y, start)[0], 0.8),
    }
    for peer, (run, target) in peers.items():
        yield race(
            f"{name}, {count:,} rows",
            lambda: ds.curve_fit(model, x, y, start)[0],
            {peer: run},
            lambda values: np.mean((tidy(x, *values) - y) ** 2),
            0.05**2 / count,
            target,
            0.2,
        )


def rows():
    ds.curve_fit(lambda x, a: a * x, [1, 2], [2, 5])  # So that no first call pays for imports.
    for count in (100, 100_000):
        for name in MODELS:
            yield from contests(name, count)
