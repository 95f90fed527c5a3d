"""Profile intervals beside lmfit's, and the bootstrap beside a loop over SciPy's `curve_fit`."""

import lmfit
import numpy as np
import scipy.optimize

import downslope as ds
from benchmarks.harness import Row, timed
from benchmarks.small import CURVES, as_function

ROWS, RESAMPLES = 100, 1000


def profiles(name, model, x, y, fit):
    peer = lmfit.Model(model).fit(y, x=x, **fit.params)
    ours = timed(lambda: fit.confint(method="profile"))
    theirs = timed(lambda: lmfit.conf_interval(peer, peer, sigmas=[0.95]))
    agrees = all(
        np.allclose(ours.result[each], (low, high), rtol=0, atol=0.01 * fit.stderr[each])
        for each, ((_, low), _, (_, high)) in theirs.result.items()
    )
    job = f"Profile intervals: {name}, {len(fit.params)} parameters"
    return Row(job, ours.best, "lmfit", theirs.best, agrees, ours.first, 20)


def bootstrap(name, model, x, y, fit):
    start = list(fit.params.values())

    def loop():
        draws = np.random.default_rng(1).integers(ROWS, size=(RESAMPLES, ROWS))
        return [scipy.optimize.curve_fit(model, x[rows], y[rows], start)[0] for rows in draws]

    ours, theirs = timed(lambda: fit.bootstrap(RESAMPLES).params), timed(loop)
    spreads = [each.std() for each in ours.result.values()]
    agrees = np.allclose(spreads, np.std(theirs.result, axis=0), rtol=0.15)
    job = f"{RESAMPLES:,} resamples: {name}, {ROWS} rows"
    return Row(job, ours.best, "curve_fit", theirs.best, agrees, ours.first, 20)


def rows():
    for contest in (profiles, bootstrap):
        for name in ("saturation", "decay", "Hill", "peak"):
            formula, truth, _ = CURVES[name]
            model, x = as_function(formula, truth), np.linspace(0.1, 10, ROWS)
            y = model(x, **truth) + np.random.default_rng(0).normal(0, 0.05, ROWS)
            yield contest(name, model, x, y, ds.fit(model, x, y, init=truth))
