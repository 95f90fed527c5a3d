"""Hand-set descent on curves beside a jitted JAX `lax.scan` with optax: one epoch, stored order."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import downslope as ds
from benchmarks.harness import Row, timed
from benchmarks.models import EIGHT_PARAMETERS

ROWS = 2**21
RATE = 1e-4
TARGETS = {1: 1, 32: 5, 4096: 3}
METHODS = {"SGD": (ds.SGD, optax.sgd), "Adam": (ds.Adam, optax.adam)}


def jax_epoch(model, optimiser):
    def step(carry, batch):
        (theta, state), (x, y) = carry, batch
        slope = jax.grad(lambda theta: jnp.mean((model(x, *theta) - y) ** 2))(theta)
        change, state = optimiser.update(slope, state)
        return (optax.apply_updates(theta, change), state), None

    def epoch(theta, x, y):
        """The parameters, and their loss on all rows, which every fit of ours reports too."""
        (theta, _), _ = jax.lax.scan(step, (theta, optimiser.init(theta)), (x, y))
        return jnp.array([*theta, jnp.mean((model(x, *theta) - y) ** 2)])

    return jax.jit(epoch)


def contest(name, curve, method_name, batch):
    x, y = curve.data(ROWS)
    ours, theirs = METHODS[method_name]
    model, method = curve.make(np), ours(RATE, batch_size=batch, epochs=1, sampling="sequential")
    mine = timed(lambda: ds.fit(model, x, y, init=curve.start, method=method), 0.3)

    batches = [jnp.asarray(column.reshape(-1, batch)) for column in (x, y)]
    start = [jnp.asarray(value) for value in curve.start.values()]
    runs, compile_times = [], []
    for theta in (start, jnp.array(start)):  # Separate numbers or one vector: whichever is faster.
        began = time.perf_counter()
        epoch = jax_epoch(curve.make(jnp), theirs(RATE)).lower(theta, *batches).compile()
        compile_times.append(time.perf_counter() - began)
        runs.append(timed(lambda f=epoch, at=theta: np.array(f(at, *batches)), 0.3))
    best = min(runs, key=lambda run: run.best)
    same = np.allclose([*mine.result.params.values(), mine.result.loss], best.result, rtol=1e-6)
    job = f"{method_name}, batch {batch:,}, {name}"
    yield Row(job, mine.best, "JAX", best.best, same, mine.first, TARGETS[batch])
    if batch == 32:
        compiling = mine.first - mine.best
        yield Row(f"Compiling {job}", compiling, "JAX", min(compile_times), same, target=2)


def shuffled_halves():
    """A row of a straight line costs 0.5 ns in stored order, and should cost 2 ns shuffled."""
    x = np.random.default_rng(0).random(ROWS)
    y, start = 2 * x + 1, {"a": 0.0, "b": 0.0}

    def descend(sampling):
        method = ds.SGD(0.5, batch_size=ROWS // 2, epochs=20, sampling=sampling)
        return timed(lambda: ds.fit(lambda x, a, b: a * x + b, x, y, init=start, method=method))

    shuffled, stored = descend("shuffle"), descend("sequential")
    same = np.isclose(shuffled.result.loss, stored.result.loss, rtol=0.05)
    job = "SGD on a line, shuffled batches of half the rows"
    yield Row(job, shuffled.best, "stored order", stored.best, same, shuffled.first, 0.25)


def rows():
    yield from shuffled_halves()
    jax.config.update("jax_enable_x64", True)
    for name, curve in EIGHT_PARAMETERS.items():
        for method_name in METHODS:
            for batch in TARGETS:
                yield from contest(name, curve, method_name, batch)
