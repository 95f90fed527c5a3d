"""k-means as gradient descent. Writes clusters.png."""

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds


def nearest(X, centres):
    return ((X[:, None] - centres) ** 2).sum(2).min(1)


rng = np.random.default_rng(0)
angles = np.linspace(np.pi / 6, 7 * np.pi / 6, 3)
X = np.vstack([[np.cos(s), np.sin(s)] + 0.15 * rng.normal(size=(50, 2)) for s in angles])
method = ds.SGD(0.02, batch_size=1, epochs=15, record="all")
starts = [rng.choice(X, 3, replace=False) for _ in range(30)]
fits = [ds.fit(nearest, X, loss="model", init={"centres": x}, method=method) for x in starts]
good, bad = fits[:2]
stuck = [fit for fit in fits if fit.loss > 2 * good.loss]
print(f"The first two starts end with the losses {good.loss:.3f} and {bad.loss:.3f}.")
print(f"Of 30 starts, {len(stuck)} end in a local minimum.")

careful = [ds.KMeans(3, random_state=seed).fit(X).inertia_ / len(X) for seed in range(30)]
print(f"The worst of 30 runs of ds.KMeans: {max(careful):.4f}")

figure, axes = plt.subplots(1, 3, figsize=(15, 4.4), layout="constrained")
good.plot(ax=axes[0]).set_title("The lowest minimum")
bad.plot(ax=axes[1]).set_title("A local minimum")
labels = ["lowest minimum", "local minimum"]
ds.plot.history(good, bad, show="full_loss", against="epoch", labels=labels, ax=axes[2])
figure.savefig("clusters.png")
