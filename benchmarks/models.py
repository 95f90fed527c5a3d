"""Curves with known parameters. Each takes its array module, so that JAX can run it too."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Curve:
    make: Any  # From an array module to the model.
    truth: dict[str, float]
    span: tuple[float, float] = (0, 10)
    noise: float = 0.1

    @property
    def start(self) -> dict[str, float]:
        """A tenth off, to alternate sides."""
        return {name: x * (1 + 0.1 * (-1) ** i) for i, (name, x) in enumerate(self.truth.items())}

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        x = rng.uniform(*self.span, rows)
        return x, self.make(np)(x, **self.truth) + rng.normal(0, self.noise, rows)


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
