"""The default method on curves, beside SciPy's `curve_fit` and lmfit from the same start."""

import lmfit
import numpy as np
import pandas as pd
import scipy.optimize
import scipy.sparse

import downslope as ds
from benchmarks.harness import Row, race, timed
from benchmarks.models import CURVES, DECAY, OTHERS, UNTRACEABLE

LARGE = 2_000_000


def contest(name, curve, count, target, ours=None, with_lmfit=False):
    """By default through `ds.curve_fit`. Both sides return the covariance too."""
    (x, y), model, start = curve.data(count), curve.make(np), list(curve.start.values())
    peers = {"curve_fit": lambda: scipy.optimize.curve_fit(model, x, y, start)[0]}
    if with_lmfit:
        peers["lmfit"] = lambda: lmfit.Model(model).fit(y, x=x, **curve.start).best_values.values()
    run = ours(model, x, y) if ours else lambda: ds.curve_fit(model, x, y, start)[0]
    # A twentieth of a standard error adds about this much to the loss.
    tolerance = max(0.05**2 / count, 1e-12)
    loss = lambda values: np.mean((model(x, *values) - y) ** 2)  # noqa: E731
    return race(f"{name}, {count:,} rows", run, peers, loss, tolerance, target, 0.2)


def with_errors(fit):
    assert np.isfinite(list(fit.stderr.values())).all()
    return fit.params.values()


INTERFACES = {
    "function": lambda model, x, y: lambda: with_errors(ds.fit(model, x, y, init=DECAY.start)),
    "function, no start": lambda model, x, y: lambda: with_errors(ds.fit(model, x, y)),
    "formula on pandas": lambda _, x, y: (
        lambda frame=pd.DataFrame({"x": x, "y": y}): with_errors(  # noqa: B008
            ds.fit("y ~ a*exp(-k*x) + c", frame, init=DECAY.start)
        )
    ),
    "ModelRegressor": lambda model, x, y: (
        lambda: ds.ModelRegressor(model, init=DECAY.start).fit(x[:, None], y).params_.values()
    ),
}


def groups(count=1_000_000, levels=100):
    """An amplitude for each group and one shared rate. SciPy gets the sparse Jacobian."""
    rng = np.random.default_rng(0)
    t, group = rng.uniform(0, 5, count), rng.integers(levels, size=count)
    y = rng.uniform(1, 3, levels)[group] * np.exp(-0.8 * t) + rng.normal(0, 0.1, count)

    def residuals(p):
        return p[group] * np.exp(-p[-1] * t) - y

    def slopes(p):
        falling = np.exp(-p[-1] * t)
        values, places = [falling, -p[group] * t * falling], [group, np.full(count, levels)]
        parts = np.ravel(values, "F"), np.ravel(places, "F"), 2 * np.arange(count + 1)
        return scipy.sparse.csr_array(parts)

    def ours():
        table, start = {"t": t, "group": group, "y": y}, {"a": 1, "k": 1}
        return np.append(*ds.fit("y ~ a[group]*exp(-k*t)", table, init=start).params.values())

    peer = {
        "least_squares, sparse": lambda: (
            scipy.optimize.least_squares(residuals, np.ones(levels + 1), slopes).x
        )
    }
    job = f"{levels} group amplitudes, {count:,} rows"
    return race(job, ours, peer, lambda p: np.mean(residuals(p) ** 2), 0.05**2 / count, 2)


def predictions():
    curve = CURVES["two peaks"]
    (x, y), model = curve.data(LARGE), curve.make(np)
    fit = ds.fit(model, x, y, init=curve.start)
    for rows in (x[:1], x):
        ours, plain = (
            timed(lambda x=rows: fit.predict(x), 0.2),
            timed(lambda x=rows: model(x, **fit.params), 0.2),
        )
        same = np.allclose(ours.result, plain.result)
        yield Row(
            f"predict two peaks, {len(rows):,} rows",
            ours.best,
            "the function itself",
            plain.best,
            same,
            ours.first,
        )


def rows():
    ds.curve_fit(lambda x, a: a * x, [1, 2], [2, 5])  # So that no first call pays for imports.
    for name, curve in (CURVES | OTHERS).items():
        count = LARGE // 4 if len(curve.truth) > 12 else LARGE
        yield contest(name, curve, count, 20 if name == "Bessel" else 50)
    yield contest("decay", DECAY, 20_000_000, 50)
    for interface, ours in INTERFACES.items():
        yield contest(f"decay by {interface}", DECAY, LARGE, 30, ours)
    yield groups()
    for count in (100, 1000, 10_000):
        for name, curve in CURVES.items():
            yield contest(name, curve, count, 1, with_lmfit=True)
    for count in (100, 10_000, 1_000_000):
        yield contest("untraceable (scipy.stats)", UNTRACEABLE, count, 1)
    yield from predictions()
