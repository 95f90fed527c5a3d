"""Learning rate against batch size. Writes rates_and_batches.png and grid_of_paths.png."""

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds


def parabola(x, a, c):
    return a * x**2 + c


x = -2 + 4 * np.arange(1000) / 1000
y = x**2 + 1 + np.random.default_rng(0).normal(0, 0.1, 1000)
problem = ds.Problem(parabola, x, y, init={"a": 0, "c": -5})

method = ds.SGD(0.1, steps=50_000, stop=ds.Box(a=(0.97, 1.03), c=(0.97, 1.03)))
rates, batches = np.linspace(0.02, 0.2, 10), [10, 100, 500, 1000]
study = ds.study(problem, method, rates, batches, repeats=25)
print(study, end="\n\n")

# Past 2 / (the largest curvature) = 0.2612, each step overshoots by more than the last.
edge = ds.study(problem, method, learning_rates=[0.26, 0.262], batch_sizes=[1000])
print(edge, end="\n\n")

# Summing the loss over the batch, as courses often do, multiplies the rate by the batch size.
summed = ds.study(problem, method, rates / 1000, batches, scale_rate="linear")
print(summed)

figure, axes = plt.subplots(2, 2, figsize=(12, 8), layout="constrained")
study.plot("steps", ax=axes[0, 0])
summed.plot("steps", ax=axes[0, 1])
study.plot("seconds", ax=axes[1, 0])
study.plot("seconds_per_step", ax=axes[1, 1])
figure.savefig("rates_and_batches.png")
ds.plot.paths(study)[0, 0].figure.savefig("grid_of_paths.png")
