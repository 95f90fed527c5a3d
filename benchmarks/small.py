"""Small fits beside SciPy's `curve_fit`: repeated calls with new data, errors included."""

import itertools
import math
from functools import partial

import numpy as np
import scipy.optimize

import downslope as ds
from benchmarks.harness import Row, race, timed

# Each formula, the true values of its parameters, and how far off the start is.
CURVES = {
    "saturation": ("a*x/(k + x)", {"a": 3, "k": 1}, 0.3),
    "power law": ("a*x**b", {"a": 0.3, "b": 1.4}, 0.2),
    "decay": ("a*exp(-k*x) + c", {"a": 2.5, "k": 0.6, "c": 0.5}, 0.2),
    "Gompertz": ("a*exp(-b*exp(-c*x))", {"a": 3, "b": 5, "c": 0.6}, 0.2),
    "Hill": ("c + a/(1 + (k/x)**h)", {"a": 3, "k": 4, "h": 2.5, "c": 0.5}, 0.1),
    "peak": ("a*exp(-0.5*((x - m)/s)**2) + c", {"a": 3, "m": 5, "s": 1, "c": 0.5}, 0.1),
    "ringing": ("a*exp(-k*x)*cos(w*x + p) + c", {"a": 3, "k": 0.3, "w": 2, "p": 0.5, "c": 1}, 0.05),
    "edge and line": (
        "a*tanh((x - m)/w) + b*x + c",
        {"a": 2, "m": 4, "w": 0.7, "b": 0.1, "c": 1},
        0.1,
    ),
    "two Lorentzians": (
        "a/(1 + ((x - m)/s)**2) + b/(1 + ((x - n)/t)**2) + d*x + c",
        {"a": 3, "m": 3, "s": 0.5, "b": 2, "n": 7, "t": 0.8, "d": 0.1, "c": 1},
        0.05,
    ),
    "three peaks": (
        "a*exp(-((x - m)/s)**2) + b*exp(-((x - n)/t)**2) + d*exp(-((x - o)/u)**2) + c",
        {"a": 3, "m": 2, "s": 0.8, "b": 2, "n": 5, "t": 0.9, "d": 2.5, "o": 8, "u": 0.7, "c": 1},
        0.04,
    ),
}
DATA_SETS = 20


def as_function(formula, names):
    functions = {name: getattr(np, name) for name in ("exp", "cos", "tanh")}
    return eval(f"lambda x, {', '.join(names)}: {formula}", functions)


def contests(name, count):
    formula, truth, off = CURVES[name]
    model, rng = as_function(formula, truth), np.random.default_rng(count)
    init = {each: value * (1 + off * (-1) ** i) for i, (each, value) in enumerate(truth.items())}
    p0, x = list(init.values()), np.linspace(0.1, 10, count)
    ys = list(model(x, **truth) + rng.normal(0, 0.05, (DATA_SETS, count)))
    text = f"y ~ {formula}"

    def with_errors(fit):
        return fit.params, fit.stderr

    def on_each(fit):
        return lambda: [fit(y)[0] for y in ys]

    def loss(found):
        found = [[p[each] for each in truth] if isinstance(p, dict) else p for p in found]
        return sum(np.mean((model(x, *p) - y) ** 2) for p, y in zip(found, ys, strict=True))

    interfaces = {
        "curve_fit": lambda y: ds.curve_fit(model, x, y, p0),
        "function": lambda y: with_errors(ds.fit(model, x, y, init=init)),
        "formula": lambda y: with_errors(ds.fit(text, {"x": x, "y": y}, init=init)),
    }
    peer = {"curve_fit": on_each(lambda y: scipy.optimize.curve_fit(model, x, y, p0))}
    for interface, fit in interfaces.items():
        timed(on_each(fit), 0.02)  # The solver itself is compiled once, by the first of all.
        row = race(name, on_each(fit), peer, loss, 1e-9, seconds=0.1)
        yield (
            interface,
            Row(name, row.ours / DATA_SETS, row.peer, row.theirs / DATA_SETS, row.as_good),
        )


def geometric_mean(values):
    return math.exp(np.mean(np.log(list(values))))


def rows():
    for count, aim in ((20, 2), (100, 2), (1000, 4)):
        found = sorted((x for name in CURVES for x in contests(name, count)), key=lambda x: x[0])
        for interface, pairs in itertools.groupby(found, lambda x: x[0]):
            own = [row for _, row in pairs]
            ours, theirs = (
                geometric_mean(getattr(x, side) for x in own) for side in ("ours", "theirs")
            )
            job = f"{count:,} rows, by {interface}"
            as_good = all(x.as_good for x in own)
            yield Row(f"{job}: mean of ten curves", ours, "curve_fit", theirs, as_good, target=aim)
            worst = min(own, key=lambda x: x.ratio)
            worst.job, worst.target = f"{job}: the worst ({worst.job})", 1
            yield worst

    yield from with_options()


def with_options():
    formula, truth, _ = CURVES["decay"]
    model, x, rng = as_function(formula, truth), np.linspace(0, 10, 100), np.random.default_rng(0)
    sigma, p0, values = rng.uniform(0.03, 0.07, len(x)), [2, 1, 0.3], itertools.count()
    y, start = model(x, **truth) + rng.normal(0, sigma), {"a": 2, "k": 1}

    def with_new_fixed_value():
        fit = ds.fit(model, x, y, init=start, fixed={"c": 0.5 + 1e-14 * next(values)})
        return [*fit.params.values()][:2], fit.stderr

    def enclosing(fit):
        c = 0.5 + 1e-14 * next(values)
        return fit(lambda x, a, k: model(x, a, k, c), x, y, [2, 1])

    jobs = {
        "with a new constant in its closure each time": enclosing,
        "with error bars": lambda fit: fit(model, x, y, p0, sigma),
        "with bounds": lambda fit: fit(model, x, y, p0, bounds=(0, 10)),
        "with no start": lambda fit: fit(model, x, y),
    }
    pairs = {
        job: (partial(call, ds.curve_fit), partial(call, scipy.optimize.curve_fit))
        for job, call in jobs.items()
    }
    pairs["with a new fixed value each time"] = (
        with_new_fixed_value,
        lambda: scipy.optimize.curve_fit(lambda x, a, k: model(x, a, k, 0.5), x, y, [2, 1]),
    )
    for job, calls in pairs.items():
        ours, theirs = (timed(call, 0.3) for call in calls)
        is_same = np.allclose(ours.result[0], theirs.result[0], rtol=1e-4)
        aim = None if "start" in job else 1
        yield Row(f"100 rows, {job}", ours.best, "curve_fit", theirs.best, is_same, ours.first, aim)
