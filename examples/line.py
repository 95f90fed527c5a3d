"""A line by SGD against the closed form, and when to stop. Writes line.png."""

import numpy as np

import downslope as ds


def line(x, intercept, slope):
    return intercept + slope * x


rng = np.random.default_rng(0)
x = np.arange(50) - 25
y = (rng.random(50) * 0.2 + 0.3) * x + rng.random(50) * 5 + 5
problem = ds.Problem(line, x, y, init={"intercept": 0, "slope": 0})

least_squares = problem.fit()
sgd = problem.fit(ds.SGD(0.002, batch_size=25, sampling="replace", steps=10_000, record="all"))
print("Closed form:", np.polyfit(x, y, 1)[::-1])
print("Default method:", least_squares.params)
print("SGD:", sgd.params)

full_batch = problem.fit(ds.SGD(0.002, batch_size=50, steps=10_000, stop=ds.GradientNorm(0.1)))
print("On all rows, the gradient is shorter than 0.1 after", full_batch.steps, "steps")

# A batch's gradient can be short by luck, so it is no reason to stop.
history = sgd.history
lucky_steps = np.flatnonzero(history.gradient_norm < 0.1)
understated = []
for step in lucky_steps:
    point = {name: path[step - 1] for name, path in history.params.items()}
    on_all_rows = np.hypot(*problem.gradient(point).values())
    understated.append(on_all_rows / history.gradient_norm[step])
print(f"{len(lucky_steps)} batches had so short a gradient too.")
print(f"On all rows it was then up to {max(understated):.0f} times longer.")

ds.plot.curve(least_squares, sgd, labels=["least squares", "SGD"]).figure.savefig("line.png")
