"""`fit_each` beside loops over SciPy's `curve_fit`, and a batched solver in JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize

import downslope as ds
from benchmarks.harness import Row, timed

FITS, ROWS = 20_000, 100
LOOPED = 2000  # A loop's time is in proportion to its fits, so the peers' loops make only so many.
START = {"height": 2.0, "centre": 0.0, "width": 1.0, "base": 0.5}
JAX_STEPS = 10


def peak(x, height, centre, width, base):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + base


def truths(count, rng):
    return rng.uniform([1.5, -0.5, 0.7, 0], [3, 0.5, 1.3, 1], (count, 4))


def curves(count):
    rng, x = np.random.default_rng(0), np.linspace(-5, 5, ROWS)
    return x, peak(x, *truths(count, rng).T[..., None]) + rng.normal(0, 0.05, (count, ROWS))


def ragged_frame():
    """Return interleaved groups of 50 to 150 rows."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(FITS), rng.integers(50, 151, FITS)))
    x = rng.uniform(-5, 5, len(group))
    y = peak(x, *truths(FITS, rng)[group].T) + rng.normal(0, 0.05, len(x))
    return pd.DataFrame({"group": group, "x": x, "y": y})


def ours(*arguments, threads=1, **keywords):
    """Return each fit's values, once its errors have been computed too."""
    fits = ds.fit_each(peak, *arguments, threads=threads, progress=False, **keywords)
    assert np.isfinite(list(fits.stderr.values())).all()
    return np.column_stack(list(fits.params.values()))


def by_scipy(x, y):
    return scipy.optimize.curve_fit(peak, x, y, list(START.values()))[0]


def in_jax(x):
    """Return Levenberg-Marquardt steps under `vmap`, which give the values and their errors."""
    jax.config.update("jax_enable_x64", True)

    def residuals(p, y):
        return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3] - y

    def fit(y):
        def step(_, state):
            p, damping = state
            r, jacobian = residuals(p, y), jax.jacfwd(residuals)(p, y)
            normal = jacobian.T @ jacobian
            new = p - jnp.linalg.solve(normal + damping * jnp.diag(jnp.diag(normal)), r @ jacobian)
            is_better = jnp.sum(residuals(new, y) ** 2) < r @ r
            return jnp.where(is_better, new, p), damping * jnp.where(is_better, 0.1, 10)

        p, _ = jax.lax.fori_loop(0, JAX_STEPS, step, (jnp.array(list(START.values())), 1e-3))
        r, jacobian = residuals(p, y), jax.jacfwd(residuals)(p, y)
        return p, jnp.sqrt(jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)) * (r @ r) / (ROWS - 4))

    batched = jax.jit(jax.vmap(fit))
    return lambda y: np.asarray(jax.block_until_ready(batched(y))[0])


def row(job, mine, peer, theirs, losses, target):
    """Compare fit by fit. The peer's time is scaled up if it made fewer."""
    count = len(theirs.result)
    as_good = (losses(mine.result[:count]) <= losses(theirs.result) * (1 + 1e-9)).all()
    seconds = theirs.best * len(mine.result) / count
    return Row(job, mine.best, peer, seconds, bool(as_good), mine.first, target)


def on_arrays():
    x, y = curves(FITS)
    job = f"{FITS:,} peaks of {ROWS} rows"

    def losses(values):
        return ((peak(x, *values.T[..., None]) - y[: len(values)]) ** 2).sum(1)

    mine = timed(lambda: ours(x, y, init=START))
    loop = timed(lambda: np.array([by_scipy(x, each) for each in y[:LOOPED]]))
    yield row(job, mine, "a loop over curve_fit", loop, losses, 40)
    solver = in_jax(x)
    yield row(job, mine, f"{JAX_STEPS} batched steps in JAX", timed(lambda: solver(y)), losses, 3)
    unstarted = timed(lambda: ours(x, y))
    yield row(f"{job}, no start", unstarted, "that loop, given a start", loop, losses, 2)

    more = np.tile(y, (10, 1))
    tenfold = timed(lambda: ours(x, more, init=START))
    is_same = np.array_equal(tenfold.result[-FITS:], mine.result)
    yield Row(
        f"{10 * FITS:,} of them",
        tenfold.best,
        f"ten calls of {FITS:,}",
        10 * mine.best,
        is_same,
        target=1,
    )

    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count()))
    two = timed(lambda: ours(x, more, init=START, threads=2))
    os.sched_setaffinity(0, pinned)
    is_same = np.array_equal(two.result, tenfold.result)
    yield Row(
        f"{10 * FITS:,} on two threads", two.best, "one thread", tenfold.best, is_same, target=1.7
    )


def on_a_frame():
    frame = ragged_frame()
    some = frame[frame["group"] < LOOPED]
    group, x, y = (some[name].to_numpy() for name in ("group", "x", "y"))

    def by_pandas():
        return np.array(
            [
                by_scipy(rows["x"].to_numpy(), rows["y"].to_numpy())
                for _, rows in some.groupby("group")
            ]
        )

    def losses(values):
        return np.bincount(group, (peak(x, *values[group].T) - y) ** 2)

    mine = timed(lambda: ours(frame, "y", by="group", init=START))
    job = f"{FITS:,} ragged, interleaved groups of a data frame"
    yield row(job, mine, "groupby with curve_fit", timed(by_pandas), losses, 30)


def rows():
    yield from on_arrays()
    yield from on_a_frame()
