"""k-means as gradient descent. Writes clusters.png."""

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds


def nearest(X, centres):
    return ((X[:, None] - centres) ** 2).sum(2).min(1)


rng = np.random.default_rng(0)
angles = np.linspace(np.pi / 6, 7 * np.pi / 6, 3)
X = np.vstack([[np.cos(s), np.sin(s)] + 0.2 * rng.normal(size=(50, 2)) for s in angles])
problem = ds.Problem(nearest, X, loss="model", init={"centres": X[[0, 50, 100]]})

plain = ds.SGD(0.05, batch_size=1, steps=5000, sampling="replace")
sgd = problem.fit(plain)
adam = problem.fit(ds.Adam(0.01, batch_size=1, epochs=15, record="all"))
optimum = problem.fit()
print(f"SGD {sgd.loss:.4f}, Adam {adam.loss:.4f}, the optimum {optimum.loss:.7f}")

# A centre that is nearest to no row has no gradient, and so stays where it started.
starts = [np.random.default_rng(seed).normal(size=(3, 2)) for seed in range(30)]
from_anywhere = [
    ds.fit(nearest, X, loss="model", init={"centres": x}, method=plain) for x in starts
]
wrong = [fit for fit in from_anywhere if fit.loss > 2 * optimum.loss]
print(f"From random starts, plain SGD ends with a wrong clustering {len(wrong)} times in 30.")
careful = [ds.KMeans(3, random_state=seed).fit(X).inertia_ / len(X) for seed in range(30)]
print(f"The worst of 30 runs of ds.KMeans: {max(careful):.7f}")

figure, axes = plt.subplots(1, 3, figsize=(15, 4.4), layout="constrained")
adam.plot(ax=axes[0]).set_title("Adam, from three of the rows")
wrong[0].plot(ax=axes[1]).set_title("SGD, from a bad start")
ds.plot.history(sgd, adam, show="full_loss", against="epoch", labels=["SGD", "Adam"], ax=axes[2])
figure.savefig("clusters.png")
