"""When small batches beat full gradient descent, and when they lose. Writes small_batches.png."""

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds


def line(x, intercept, slope):
    return intercept + slope * x


def within(distance, fit):
    return ds.Box(**{name: (at - distance, at + distance) for name, at in fit.params.items()})


rng = np.random.default_rng(0)
x = rng.uniform(-25, 25, 100_000)
y = 8 + 0.4 * x + rng.normal(0, 1, 100_000)
start = {"intercept": 0, "slope": 0}
problem = ds.Problem(line, x, y, init=start)
answer = problem.fit()

rates, batches = [0.001, 0.002, 0.004], [10, 100, 1000, 10_000, 100_000]
method = ds.SGD(0.004, steps=10_000, stop=within(0.01, answer))
rough = ds.study(problem, method, rates, batches, threads=1)
print(rough, end="\n\n")

# The noise of a small batch keeps it out of a narrow box.
method = ds.SGD(0.004, steps=100_000, stop=within(1e-6, answer))
precise = ds.study(problem, method, batch_sizes=[100, 100_000], threads=1)
print(precise, end="\n\n")

# With few rows, a step on all of them is cheap too.
small = ds.Problem(line, x[:200], y[:200], init=start)
method = ds.SGD(0.004, steps=10_000, stop=within(0.01, small.fit()))
few_rows = ds.study(small, method, batch_sizes=[10, 200], repeats=25, threads=1)
print(few_rows)

figure, axes = plt.subplots(1, 2, figsize=(12, 4.4), layout="constrained")
rough.plot("steps", against="batch_size", ax=axes[0])
rough.plot("seconds", ax=axes[1])
figure.savefig("small_batches.png")
