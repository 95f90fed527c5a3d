"""Curves with known parameters. Each takes its array module, so that JAX can run it too."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats


@dataclass
class Curve:
    make: Any  # From an array module to the model.
    truth: dict[str, float]
    span: tuple[float, float] = (0, 10)
    noise: float = 0.1
    off: float = 0.1  # How far the start is from the truth, relative to it.

    @property
    def start(self) -> dict[str, float]:
        """Off to alternate sides."""
        return {
            name: x * (1 + self.off * (-1) ** i) for i, (name, x) in enumerate(self.truth.items())
        }

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        x = rng.uniform(*self.span, rows)
        return x, self.make(np)(x, *self.truth.values()) + rng.normal(0, self.noise, rows)


def decay(np):
    return lambda x, a, k, c: a * np.exp(-k * x) + c


def growth(np):
    return lambda x, top, rate, middle, base: base + top / (1 + np.exp(-rate * (x - middle)))


def two_peaks(np):
    def model(x, a, k, h1, m1, s1, h2, m2, s2):
        first, second = (x - m1) / s1, (x - m2) / s2
        return a * np.exp(-k * x) + h1 * np.exp(-0.5 * first**2) + h2 * np.exp(-0.5 * second**2)

    return model


def ringing(np):
    def model(x, a, k, w, phase, b, w2, slope, c):
        return a * np.exp(-k * x) * np.cos(w * x + phase) + b * np.sin(w2 * x) + slope * x + c

    return model


def lorentzians(np):
    def model(x, h1, m1, s1, h2, m2, s2, slope, c):
        return h1 / (1 + ((x - m1) / s1) ** 2) + h2 / (1 + ((x - m2) / s2) ** 2) + slope * x + c

    return model


DECAY = Curve(decay, {"a": 2.5, "k": 0.6, "c": 0.5})
GROWTH = Curve(growth, {"top": 3.0, "rate": 1.2, "middle": 5.0, "base": 0.4})
PEAKS = {"h1": 3.0, "m1": 3.0, "s1": 0.5, "h2": 2.0, "m2": 7.0, "s2": 0.8}
WAVES = {"a": 3.0, "k": 0.3, "w": 2.0, "phase": 0.5, "b": 0.7, "w2": 0.8, "slope": 0.1, "c": 1.0}
EIGHT_PARAMETERS = {
    "two peaks": Curve(two_peaks, {"a": 2.0, "k": 0.3, **PEAKS}),
    "ringing": Curve(ringing, WAVES),
    "Lorentzians": Curve(lorentzians, {**PEAKS, "slope": 0.1, "c": 1.0}),
}
CURVES = {"decay": DECAY, "growth": GROWTH, **EIGHT_PARAMETERS}


def _plain(model):
    return lambda _: model


def _many_peaks(x, *p):
    return sum(p[i] * np.exp(-0.5 * ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(0, len(p), 3))


def _skewed(x, height, centre, width, skew):
    z = (x - centre) / width
    return height * np.exp(-0.5 * z**2) * (1 + special.erf(skew * z))


def _harmonics(x, a1, b1, a2, b2, a3, b3, w):
    waves = enumerate([(a1, b1), (a2, b2), (a3, b3)], 1)
    return sum(a * np.cos(k * w * x) + b * np.sin(k * w * x) for k, (a, b) in waves)


def _curve(model, *truth, **keywords):
    names = list(inspect.signature(model).parameters)[1:]
    names = names if len(names) == len(truth) else [f"p{i}" for i in range(len(truth))]
    return Curve(_plain(model), dict(zip(names, map(float, truth), strict=True)), **keywords)


# Models that nothing was tuned on. They run in NumPy only.
OTHERS = {
    "Hill": _curve(lambda x, top, k, h, c: c + top / (1 + (k / x) ** h), 3, 4, 2.5, 0.5),
    "stretched exponential": _curve(lambda x, a, t, b: a * np.exp(-((x / t) ** b)), 3, 2, 0.7),
    "power law": _curve(lambda x, a, b, c: a * x**b + c, 0.3, 1.4, 1),
    "Gompertz": _curve(lambda x, a, b, c: a * np.exp(-b * np.exp(-c * x)), 3, 5, 0.6),
    "rational": _curve(lambda x, a, b, c, d: (a + b * x) / (1 + c * x + d * x**2), 1, 4, 0.3, 0.2),
    "tanh edge": _curve(lambda x, a, m, w, c: a * np.tanh((x - m) / w) + c, 2, 4, 0.7, 1),
    "arctan edge": _curve(lambda x, a, m, w, c: a * np.arctan((x - m) / w) + c, 2, 6, 0.5, 1),
    "three harmonics": _curve(_harmonics, 2, 1, 0.8, -0.6, 0.4, 0.3, 0.7),
    "skewed peak (erf)": _curve(_skewed, 2, 4, 1.5, 1.2),
    "Bessel": _curve(lambda x, a, k, c: a * special.j0(k * x) + c, 3, 0.9, 0.5),
    "broken stick": _curve(
        lambda x, a, b, c, m: a + b * x + c * np.maximum(x - m, 0), 1, 0.2, 1, 6
    ),
    "eight peaks": _curve(
        _many_peaks,
        *(x for i in range(8) for x in (2 + i % 3, i - 3.5, 0.3)),
        span=(-5, 5),
        off=0.03,
    ),
}
UNTRACEABLE = _curve(
    lambda x, a, m, s, c: a * stats.norm.pdf(np.require(x), m, s) + c, 5, 4, 0.8, 0.5
)
