"""Three ways down one curved valley. Writes descent.png, the picture in the README."""

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds


def decay(t, amplitude, rate):
    return amplitude * np.exp(-rate * t)


rng = np.random.default_rng(0)
t = rng.uniform(0, 4, 400)
data = {"t": t, "signal": decay(t, 3, 1.2) + rng.normal(0, 0.2, len(t))}
problem = ds.Problem(decay, data, "signal", init={"amplitude": 0.4, "rate": 2.6})

fits = {
    "default": problem.fit(),
    "SGD": problem.fit(ds.SGD(0.15, batch_size=8, epochs=8)),
    "Adam": problem.fit(ds.Adam(0.1, batch_size=8, epochs=8)),
}

figure, axes = plt.subplots(1, 2, figsize=(10, 3.9), width_ratios=(4, 5), layout="constrained")
fits["default"].plot(ax=axes[0], band="prediction")
ds.plot.landscape(
    problem, *fits.values(), labels=list(fits), amplitude=(0, 4.5), rate=(0, 3), ax=axes[1]
)
figure.savefig("descent.png", dpi=130)
