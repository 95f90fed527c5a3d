"""A parabola, fitted with rows drawn with and without replacement. Writes parabola.png."""

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds


def parabola(x, a, c):
    return a * x**2 + c


x = -2 + 4 * np.arange(1000) / 1000
y = x**2 + 1 + np.random.default_rng(0).normal(0, 0.1, 1000)
start = {"a": 0, "c": -5}
problem = ds.Problem(parabola, x, y, init=start)

print("At the start, the loss is", problem.loss(start), "and its gradient", problem.gradient(start))
ten_steps = problem.fit(ds.SGD(0.1, batch_size=1000, steps=10))
print("Ten steps on all rows reach", ten_steps.params)
least_squares = problem.fit()
print(least_squares)

shuffled, replaced, stored = (
    problem.fit(ds.SGD(0.02, batch_size=10, steps=5000, sampling=sampling, record="all"))
    for sampling in ("shuffle", "replace", "sequential")
)
for name, fit in {"Shuffled": shuffled, "With replacement": replaced, "As stored": stored}.items():
    print(f"{name}: {fit.params}; row counts vary by {fit.history.row_counts.std():.2f}")

figure, axes = plt.subplots(1, 3, figsize=(15, 4.4), layout="constrained")
labels = ["shuffled", "with replacement"]
shuffled.plot(ax=axes[0], truth={"a": 1, "c": 1})
ds.plot.landscape(problem, shuffled, replaced, a=(-10, 10), c=(-10, 10), labels=labels, ax=axes[1])
ds.plot.row_counts(shuffled, replaced, labels=labels, ax=axes[2])
figure.savefig("parabola.png")
