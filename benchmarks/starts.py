"""How often a fit with no starting values reaches the best known minimum, and how long it takes.

python -m benchmarks.starts [--draws 40] [--seed 0] [--opaque] [SET or FAMILY ...]

Each problem has random parameters, units, offset, sampling, noise and loss. Its best known minimum
is that of a fit from the true parameters. The held-out families played no part in tuning.
"""

import argparse
import functools
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import cos, exp, log, pi, sin
from scipy import special

import downslope as ds

type Range = tuple[float, float]


@dataclass
class Family:
    """A model, with the ranges of its parameters for an x from 0 to 1 and a y near 1."""

    model: Callable[..., Any]
    ranges: list[Range]
    # A letter for each parameter: y for y's units, s for a slope, x for a length, m for a position,
    # r for a rate, q for its square, and 1 for none.
    units: str
    sampling: tuple[str, ...] = ("even", "random")
    rows: Range = (30, 400)
    noise: Range = (0.003, 0.08)
    losses: tuple[str, ...] = ("squared",) * 5 + ("sigma", "huber", "absolute", "poisson")
    offset: bool = False  # Whether x may lie far from zero.


def gauss(x, h, m, s):
    return h * exp(-0.5 * ((x - m) / s) ** 2)


def two_peaks(x, h1, m1, s1, h2, m2, s2, c):
    return gauss(x, h1, m1, s1) + gauss(x, h2, m2, s2) + c


def three_peaks(x, h1, m1, s1, h2, m2, s2, h3, m3, s3, c):
    return two_peaks(x, h1, m1, s1, h2, m2, s2, c) + gauss(x, h3, m3, s3)


def sine(x, a, w, phase, c):
    return a * sin(w * x + phase) + c


A, SIGNED, BASE, MIDDLE, WIDTH = (0.5, 2), (-2, 2), (0.05, 1), (0.2, 0.8), (0.03, 0.15)
PHASE, LOG, MANY = (-3, 3), ("log",), (100, 600)
F = Family
ORDINARY = {
    "decay": F(lambda x, a, k, c: a * exp(-k * x) + c, [A, (1, 15), BASE], "yry"),
    "rise": F(lambda x, a, t: a * (1 - exp(-x / t)), [A, (0.05, 0.6)], "yx"),
    "growth": F(lambda x, a, k: a * exp(k * x), [(0.05, 0.2), (1, 4)], "yr"),
    "two decays": F(
        lambda x, a, k, b, r: a * exp(-k * x) + b * exp(-r * x),
        [A, (10, 30), A, (0.5, 3)],
        "yryr",
        rows=MANY,
        noise=(0.002, 0.03),
    ),
    "Gaussian": F(
        lambda x, h, m, s, c: gauss(x, h, m, s) + c, [A, MIDDLE, WIDTH, BASE], "ymxy", offset=True
    ),
    "dip on a slope": F(
        lambda x, h, m, s, b, c: c + b * x - gauss(x, h, m, s),
        [A, MIDDLE, WIDTH, (-1, 1), (3, 5)],
        "ymxsy",
    ),
    "Lorentzian": F(
        lambda x, h, m, s, c: h / (1 + ((x - m) / s) ** 2) + c,
        [A, MIDDLE, WIDTH, BASE],
        "ymxy",
        offset=True,
    ),
    "pseudo-Voigt": F(
        lambda x, h, m, s, f, c: (
            h * (f / (1 + ((x - m) / s) ** 2) + (1 - f) * exp(-log(2) * ((x - m) / s) ** 2)) + c
        ),
        [A, MIDDLE, WIDTH, MIDDLE, BASE],
        "ymx1y",
        rows=MANY,
        offset=True,
    ),
    "logistic": F(
        lambda x, a, k, m, c: a / (1 + exp(-k * (x - m))) + c,
        [A, (8, 40), MIDDLE, BASE],
        "yrmy",
        offset=True,
    ),
    "erf edge": F(
        lambda x, a, m, s, c: a * special.erf((x - m) / s) + c,
        [A, MIDDLE, WIDTH, (2, 4)],
        "ymxy",
        offset=True,
    ),
    "Gompertz": F(lambda x, a, b, k: a * exp(-b * exp(-k * x)), [A, (2, 10), (4, 12)], "y1r"),
    "Hill": F(
        lambda x, low, high, e, h: low + (high - low) / (1 + (e / x) ** h),
        [BASE, (2, 3), (0.01, 0.1), (0.7, 3)],
        "yyx1",
        LOG,
        (12, 100),
    ),
    "Michaelis-Menten": F(
        lambda x, v, k: v * x / (k + x), [A, (0.02, 0.5)], "yx", ("even", "log"), (8, 60)
    ),
    "power law": F(lambda x, a, b, c: a * x**b + c, [A, (0.3, 3), BASE], "p1y"),
    "stretched exponential": F(
        lambda x, a, t, b: a * exp(-((x / t) ** b)), [A, (0.1, 0.5), (0.5, 2)], "yx1"
    ),
    "sine": F(sine, [A, (6, 60), PHASE, (2, 4)], "yr1y", rows=(60, 400), offset=True),
    "period": F(
        lambda x, a, b, T, c: a * sin(2 * pi * x / T) + b * cos(2 * pi * x / T) + c,
        [A, SIGNED, (0.08, 0.8), (3, 5)],
        "yyxy",
        rows=(60, 400),
    ),
    "ringing": F(
        lambda x, a, k, f, p, c: a * exp(-k * x) * cos(2 * pi * f * x + p) + c,
        [A, (1, 5), (2, 15), PHASE, (2, 4)],
        "yrr1y",
        rows=MANY,
    ),
    "absorption": F(
        lambda x, a, ka, ke: a * ka / (ka - ke) * (exp(-ke * x) - exp(-ka * x)),
        [A, (10, 40), (1, 4)],
        "yrr",
    ),
    "broken stick": F(
        lambda x, a, b, c, m: a + b * x + c * np.maximum(x - m, 0),
        [A, (-0.4, 1), (2, 5), MIDDLE],
        "yssm",
    ),
    "step": F(lambda x, a, b, m: np.where(x < m, a, b), [BASE, (2, 3), MIDDLE], "yym", offset=True),
    "log-normal peak": F(
        lambda x, a, m, s: a * exp(-0.5 * (log(x / m) / s) ** 2),
        [A, (0.01, 0.3), (0.3, 1)],
        "yx1",
        LOG,
    ),
    "peak on a decay": F(
        lambda x, a, k, h, m, s: a * exp(-k * x) + gauss(x, h, m, s),
        [A, (1, 5), A, MIDDLE, (0.02, 0.08)],
        "yrymx",
        rows=MANY,
    ),
    "two peaks": F(
        two_peaks,
        [A, (0.15, 0.4), (0.02, 0.07), A, (0.6, 0.85), (0.02, 0.07), BASE],
        "ymxymxy",
        rows=MANY,
        offset=True,
    ),
    "logarithm": F(lambda x, a, k, c: a * log(1 + k * x) + c, [A, (3, 50), BASE], "yry"),
}
SQUARED, NARROW = ("squared",), (0.01, 0.04)
HARD = {
    "shoulder": F(
        two_peaks,
        [(2, 4), (0.48, 0.52), (0.04, 0.06), (0.5, 1.5), (0.55, 0.6), (0.02, 0.035), BASE],
        "ymxymxy",
        rows=(300, 500),
        noise=(0.002, 0.01),
        losses=SQUARED,
    ),
    "three peaks": F(
        three_peaks,
        [
            (0.3, 3),
            (0.1, 0.3),
            NARROW,
            (0.3, 3),
            (0.4, 0.6),
            NARROW,
            (0.3, 3),
            (0.7, 0.9),
            NARROW,
            BASE,
        ],
        "ymxymxymxy",
        rows=(200, 600),
        noise=(0.003, 0.03),
        losses=SQUARED,
        offset=True,
    ),
    "two peaks, counts": F(
        two_peaks,
        [(0.3, 3), (0.15, 0.45), NARROW, (0.3, 3), (0.55, 0.85), NARROW, (0.001, 0.1)],
        "ymxymxy",
        rows=MANY,
        losses=("poisson",),
    ),
    "fast sine, random times": F(
        sine, [A, (400, 1300), PHASE, SIGNED], "yr1y", ("random",), (100, 100), (0.1, 0.15), SQUARED
    ),
    "two sines": F(
        lambda x, a, w, p, b, v, q, c: sine(x, a, w, p, c) + b * sin(v * x + q),
        [A, (10, 100), PHASE, (0.2, 1), (110, 250), PHASE, SIGNED],
        "yr1yr1y",
        rows=(150, 500),
        losses=SQUARED,
    ),
    "chirp": F(
        lambda x, a, w, b, p: a * sin(w * x + b * x**2 + p),
        [A, (10, 80), (20, 150), PHASE],
        "yrq1",
        rows=(300, 600),
        losses=SQUARED,
    ),
    "sawtooth": F(
        lambda x, a, T, c: a * (x % T) + c,
        [(5, 20), (0.05, 0.3), BASE],
        "sxy",
        rows=MANY,
        losses=SQUARED,
    ),
    "narrow peak": F(
        lambda x, h, m, s, c: gauss(x, h, m, s) + c,
        [A, MIDDLE, (5e-5, 3e-4), BASE],
        "ymxy",
        rows=(1e5, 2e5),
        noise=(0.05, 0.2),
        losses=SQUARED,
    ),
    "wild outliers": F(
        lambda x, h, m, s, c: gauss(x, h, m, s) + c,
        [A, MIDDLE, WIDTH, BASE],
        "ymxy",
        losses=("wild",),
        offset=True,
    ),
    "sine, wild outliers": F(
        sine, [A, (10, 100), PHASE, SIGNED], "yr1y", rows=MANY, losses=("wild",)
    ),
}
HELD_OUT = {
    "Richards": F(
        lambda x, a, k, m, v: a / (1 + v * exp(-k * (x - m))) ** (1 / v),
        [A, (8, 25), (0.3, 0.6), (0.4, 3)],
        "yrm1",
        offset=True,
    ),
    "Fano": F(
        lambda x, a, q, m, g, c: a * (q + (x - m) / g) ** 2 / (1 + ((x - m) / g) ** 2) + c,
        [A, (0.5, 3), MIDDLE, (0.02, 0.1), BASE],
        "y1mxy",
        rows=MANY,
        offset=True,
    ),
    "sinc squared": F(
        lambda x, a, m, w, c: a * np.sinc((x - m) / w) ** 2 + c,
        [A, MIDDLE, (0.05, 0.2), BASE],
        "ymxy",
        rows=MANY,
    ),
    "substrate inhibition": F(
        lambda x, v, k, i: v * x / (k + x + x**2 / i), [A, (0.005, 0.05), (0.1, 0.6)], "yxx", LOG
    ),
    "resonance": F(
        lambda x, a, f, q: a / np.sqrt((1 - (x / f) ** 2) ** 2 + (x / (f * q)) ** 2),
        [A, (0.3, 0.7), (2, 10)],
        "yx1",
        rows=MANY,
    ),
    "gamma variate": F(
        lambda x, a, t, n: a * (x / t) ** n * exp(-x / t), [A, (0.04, 0.2), (1, 3)], "yx1"
    ),
    "tailed peak": F(
        lambda x, a, m, s, t: a * exp((m - x) / t) * special.erfc((m - x) / s + s / (2 * t)),
        [A, (0.2, 0.5), (0.03, 0.08), (0.05, 0.2)],
        "ymxx",
        rows=MANY,
    ),
    "Morse": F(
        lambda x, d, a, r, c: d * (1 - exp(-a * (x - r))) ** 2 + c,
        [A, (3, 5), (0.15, 0.25), BASE],
        "yrmy",
    ),
    "double logistic": F(
        lambda x, a, m, s, n, t, c: (
            c + a * (special.expit((x - m) / s) - special.expit((x - n) / t))
        ),
        [A, (0.2, 0.35), NARROW, (0.6, 0.8), NARROW, BASE],
        "ymxmxy",
        rows=MANY,
        offset=True,
    ),
    "wave packet": F(
        lambda x, a, m, s, w, c: gauss(x, a, m, s) * cos(w * (x - m)) + c,
        [A, (0.35, 0.65), (0.08, 0.2), (30, 100), (2, 4)],
        "ymxry",
        rows=(200, 600),
    ),
}
SETS = {"ordinary": ORDINARY, "hard": HARD, "held-out": HELD_OUT}


def _between(rng, low, high):
    return exp(rng.uniform(log(low), log(high))) if low > 0 else rng.uniform(low, high)


def draw(family: Family, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, list, dict]:
    """Return x, y, the true parameters and the keywords of a fit."""
    rows, loss = round(_between(rng, *family.rows)), rng.choice(family.losses)
    x = {
        "even": np.linspace(1 / rows, 1, rows),
        "random": rng.uniform(0, 1, rows),
        "log": np.geomspace(1e-3, 1, rows),
    }[rng.choice(family.sampling)]
    length = 10 ** rng.uniform(-6, 6)
    size = 10 ** (rng.uniform(1.5, 3.5) if loss == "poisson" else rng.uniform(-6, 6))
    offset = length * 10 ** rng.uniform(0, 3) if family.offset and rng.random() < 0.5 else 0
    plain = [_between(rng, *each) for each in family.ranges]
    scales = {"y": size, "s": size / length, "x": length, "m": length, "r": 1 / length, "1": 1}
    scales |= {"q": length**-2, "p": size / length ** plain[1] if "p" in family.units else 0}
    pairs = zip(plain, family.units, strict=True)
    truth = [value * scales[unit] + offset * (unit == "m") for value, unit in pairs]
    x = x * length + offset
    clean = family.model(x, *truth)
    if loss == "poisson":
        return x, rng.poisson(clean).astype(float), truth, {"loss": "poisson"}
    noise = _between(rng, *family.noise) * np.ptp(clean)
    sigma = noise * (10 ** rng.uniform(-0.5, 0.3, rows) if loss == "sigma" else 1)
    y = clean + sigma * rng.normal(size=rows)
    if loss in ("squared", "sigma"):
        return x, y, truth, {"sigma": sigma} if loss == "sigma" else {}
    share, reach = (0.12, 30) if loss == "wild" else (0.04, 1)
    y += (rng.random(rows) < share) * reach * np.ptp(clean) * rng.normal(size=rows)
    if loss == "wild":  # A convex loss would rightly put a spike on the largest outlier.
        return x, y, truth, {"loss": lambda p, y: np.log1p(((p - y) / (2 * noise)) ** 2)}
    return x, y, truth, {"loss": ds.Huber(1.5 * noise) if loss == "huber" else "absolute"}


def untraceable(model):
    @functools.wraps(model)
    def wrapped(x, *args, **named):
        return model(np.array(x.tolist()), *args, **named)

    return wrapped


def _loss(model, x, y, options) -> float:
    try:
        return ds.fit(model, x, y, **options).loss
    except ds.FitError as error:
        return error.fit.loss
    except ValueError:
        return np.inf


def trial(name: str, family: Family, seed: int, opaque: bool) -> tuple[bool, float]:
    """Return whether the fit reached the best known minimum, and the seconds that it took."""
    x, y, truth, options = draw(family, np.random.default_rng([zlib.crc32(name.encode()), seed]))
    names = family.model.__code__.co_varnames[1 : len(truth) + 1]
    params = dict(zip(names, truth, strict=True))
    best = _loss(family.model, x, y, options | {"init": params})
    best = min(best, ds.Problem(family.model, x, y, **options).loss(params))
    model, began = untraceable(family.model) if opaque else family.model, time.process_time()
    found = _loss(model, x, y, options)
    seconds = time.process_time() - began
    # A tenth of what one row adds to the loss: far less than one standard error.
    per_row = 0.5 if options.get("loss") == "poisson" else abs(best)
    return bool(found <= best + 0.1 * per_row / len(x)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SETS))
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--opaque", action="store_true", help="hide the models from tracing")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.draws)
    for title, families in SETS.items():
        everything = []
        for name, family in families.items():
            if title in options.names or name in options.names:
                results = [trial(name, family, seed, options.opaque) for seed in seeds]
                missed = [seed for seed, (hit, _) in zip(seeds, results, strict=True) if not hit]
                print(" ", _line(name, results), *(["missed", *missed] if missed else []))
                everything += results
        if everything:
            print(_line(title, everything))


def _line(name: str, results: list[tuple[bool, float]]) -> str:
    hits, seconds = np.transpose(results)
    median, most = 1e3 * np.median(seconds), 1e3 * seconds.max()
    return f"{name}: {hits.mean():.2%} of {len(hits)}, median {median:.1f} ms, most {most:.0f} ms"


if __name__ == "__main__":
    warnings.simplefilter("ignore", ds.UnboundedWarning)
    main()
