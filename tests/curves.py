"""Small problems that several tests share."""

import numpy as np


def line(x, a, b):
    return a * x + b


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def peak(x, height, centre, width):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2)


def noisy_decay(rows=200, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 5, rows)
    return t, decay(t, 2.5, 1.3, 0.5) + rng.normal(0, noise, rows)


def values(fit):
    return np.concatenate([np.ravel(value) for value in fit.params.values()])


def errors(fit):
    return np.concatenate([np.ravel(value) for value in fit.stderr.values()])
