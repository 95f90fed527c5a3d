"""How often the default 95% intervals hold the truth, in simulated draws.

Run `python -m benchmarks.coverage [DRAWS [WORD...]]` for the cases whose names have any WORD.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

import downslope as ds

type Draw = Callable[[np.random.Generator], ds.Fit]

LINE = "y ~ a + b*x"


class Case(NamedTuple):
    draw: Draw
    truth: dict[str, float]


def _line(rows, rng, *, shift=0.0, fan=0.0, **keywords):
    x = np.linspace(-1, 1, rows)
    y = 1 + 2 * x + (rng.normal(size=rows) - shift) * (1 + fan * x)
    return ds.fit(LINE, {"x": x, "y": y}, **keywords)


def _proportions(rows, trials, rng):
    x = np.linspace(-1, 1, rows)
    y = rng.binomial(trials, scipy.special.expit(0.3 + x)) / trials
    return ds.fit(LINE, {"x": x, "y": y}, weights=np.full(rows, trials), loss="logit")


def _sampled(rows, rng):
    x = np.linspace(-1, 1, rows)
    y = rng.binomial(1, scipy.special.expit(0.3 + x))
    return ds.fit(LINE, {"x": x, "y": y}, weights=rng.lognormal(0, 0.7, rows), loss="logit")


def _chance(x):
    return scipy.special.expit(0.3 + 2 * x)


def _margins(rows, rng):
    x = rng.uniform(-2, 2, rows)
    return ds.fit(LINE, {"x": x, "y": rng.random(rows) < _chance(x)}, loss="hinge")


def _least_expected_hinge():
    x = np.linspace(-2, 2, 20_001)

    def expected(values):
        score, chance = values[0] + values[1] * x, _chance(x)
        return np.mean(chance * np.maximum(1 - score, 0) + (1 - chance) * np.maximum(1 + score, 0))

    found = scipy.optimize.minimize(expected, [0, 1], method="Nelder-Mead", tol=1e-7)
    return dict(zip("ab", found.x.tolist(), strict=True))


def _three_classes(rows, rng):
    x = rng.normal(size=rows)
    y = (np.stack([0 * x, 0.3 + x, -x], 1) + rng.gumbel(size=(rows, 3))).argmax(1)
    if len(set(y)) < 3:
        return _three_classes(rows, rng)
    return ds.fit(
        lambda x, a, b, c, d: np.stack([0 * x, a + b * x, c + d * x], 1), x, y, loss="softmax"
    )


def _rates(rows, rng):
    x, exposure = np.linspace(-1, 1, rows), rng.uniform(2, 10, rows)
    y = rng.poisson(exposure * np.exp(0.3 + x)) / exposure
    return ds.fit(LINE, {"x": x, "y": y}, weights=exposure, loss="log_poisson")


def _counts(rows, dispersion, rng):
    x = np.linspace(-1, 1, rows)
    mean = np.exp(3 + x)
    if dispersion > 1:
        mean = rng.gamma(mean / (dispersion - 1), dispersion - 1)
    return ds.fit(LINE, {"x": x, "y": rng.poisson(mean)}, loss="log_poisson")


def _amounts(rows, loss, rng):
    x = np.linspace(-1, 1, rows)
    mean = np.exp(3 + x)
    if isinstance(loss, ds.Tweedie):
        y = rng.gamma(rng.poisson(2 * np.sqrt(mean)), np.sqrt(mean) / 2)
    else:
        y = rng.gamma(5, mean / 5)
    y = rng.poisson(y) if loss == "negative_binomial" else y
    return ds.fit("y ~ exp(a + b*x)", {"x": x, "y": y}, loss=loss, init={"a": 3, "b": 0})


def _clustered(clusters, rng):
    group, x = np.repeat(np.arange(clusters), 8), rng.normal(size=8 * clusters)
    y = 1 + 2 * x + rng.normal(size=clusters)[group] + rng.normal(size=len(x))
    return ds.fit(LINE, {"x": x, "y": y, "g": group}, errors=ds.Clustered("g"))


def _lifetimes(events, rng):
    t = rng.exponential(2, rng.poisson(events))
    return ds.fit(
        lambda t, n, tau, count: n / count - np.log(n / tau) + t / tau,
        t,
        loss="model",
        init={"n": events, "tau": 2},
        fixed={"count": len(t)},
    )


def _cases() -> Iterator[tuple[str, Case]]:
    line, score = {"a": 1.0, "b": 2.0}, {"a": 0.3, "b": 1.0}
    yield "squared, 8 rows", Case(partial(_line, 8), line)
    yield "sandwich, 8 rows", Case(partial(_line, 8, errors="sandwich"), line)
    yield "sandwich, 20 fanned rows", Case(partial(_line, 20, errors="sandwich", fan=0.8), line)
    for rows in (8, 20, 100):
        yield f"Huber, {rows} rows", Case(partial(_line, rows, loss="huber"), line)
        yield f"absolute, {rows} rows", Case(partial(_line, rows, loss="absolute"), line)
    yield "absolute, 100 fanned rows", Case(partial(_line, 100, loss="absolute", fan=0.8), line)
    for rows in (30, 100):
        upper = partial(_line, rows, loss=ds.Quantile(0.9), shift=scipy.special.ndtri(0.9))
        yield f"quantile 0.9, {rows} rows", Case(upper, line)
    for rows in (10, 100):
        insensitive = partial(_line, rows, loss=ds.EpsilonInsensitive(0.3))
        yield f"epsilon-insensitive, {rows} rows", Case(insensitive, line)
    yield "proportions, 5 doses of 50", Case(partial(_proportions, 5, 50), score)
    yield "logit, 50 rows", Case(partial(_proportions, 50, 1), score)
    yield "logit, 100 rows with sampling weights", Case(partial(_sampled, 100), score)
    hinge = _least_expected_hinge()
    for rows in (20, 50, 300):
        yield f"hinge, {rows} rows", Case(partial(_margins, rows), hinge)
        classes = {"a": 0.3, "b": 1.0, "c": 0.0, "d": -1.0}
        yield f"softmax, {rows} rows", Case(partial(_three_classes, rows), classes)
    yield "rates, 8 rows", Case(partial(_rates, 8), score)
    for rows, dispersion in ((10, 1), (10, 4), (30, 4)):
        counts = Case(partial(_counts, rows, dispersion), {"a": 3.0, "b": 1.0})
        yield f"counts, {rows} rows, dispersion {dispersion}", counts
    for name, loss in (("gamma",) * 2, ("Tweedie", ds.Tweedie(1.5)), ("negative_binomial",) * 2):
        for rows in (15, 50):
            yield f"{name}, {rows} rows", Case(partial(_amounts, rows, loss), {"a": 3.0, "b": 1.0})
    yield "clustered, 10 clusters", Case(partial(_clustered, 10), line)
    for events in (20, 400):
        lifetimes = Case(partial(_lifetimes, events), {"n": events, "tau": 2.0})
        yield f"extended likelihood, {events} events", lifetimes


CASES = dict(_cases())


def coverage(case: Case, draws: int, seed: int = 0) -> dict[str, float]:
    """Return for each parameter the share of its intervals that held the truth.

    A draw whose report says that it has no interval is left out.
    """
    rng, limits = np.random.default_rng(seed), []
    with warnings.catch_warnings(action="ignore", category=ds.UnboundedWarning):
        for _ in range(draws):
            found = case.draw(rng).confint()
            limits.append([found[name] for name in case.truth])
    low, high = np.moveaxis(limits, -1, 0)
    truth = np.array(list(case.truth.values()))
    shares = ((low <= truth) & (truth <= high)).sum(0) / (~np.isnan(low)).sum(0)
    return dict(zip(case.truth, shares.tolist(), strict=True))


def main(draws: str = "2000", *words: str) -> None:
    for name, case in CASES.items():
        if not words or any(word in name for word in words):
            shares = coverage(case, int(draws)).items()
            print(f"{name:<42}", *(f"{x} {share:.1%}" for x, share in shares), sep="  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
