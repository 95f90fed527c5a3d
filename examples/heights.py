"""Two groups told apart by height, with the logistic loss.

Writes before_training.png, heights.png and contest.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit

import downslope as ds


def score(height, b0, b1):
    return b0 + b1 * height


def chance(height, b0, b1):
    return expit(b0 + b1 * height)


rng = np.random.default_rng(0)
drawn = [rng.normal(mean, 0.035, 1000) for mean in (1.75, 1.62)]
height = np.concatenate([each[(each >= 1.55) & (each <= 1.8)][:100] for each in drawn])
group = np.repeat([0, 1], 100)
data, start = {"height": height, "group": group}, {"b0": 32, "b1": -20}
problem = ds.Problem(score, data, "group", loss="logit", init=start)

before = problem.fit(ds.SGD(0.5, steps=0))
slow, fast = (problem.fit(ds.SGD(rate, batch_size=10, epochs=120)) for rate in (0.5, 5))
optimum = problem.fit()
fits = {"start": before, "rate 0.5": slow, "rate 5": fast, "optimum": optimum}
accuracy = {name: np.mean(fit.classify(height) == group) for name, fit in fits.items()}
for name, fit in fits.items():
    print(f"{name}: {fit.params}, loss {fit.loss:.6f}, accuracy {accuracy[name]}")

# Here the probabilities round to 1, and the loss as textbooks write it would be NaN.
print("Far away, the loss is", problem.loss({"b0": 120, "b1": -10}))
as_probability = ds.fit(chance, data, "group", loss="bernoulli", init=start)
print(as_probability)

budget = {"batch_size": 10, "epochs": 120}
methods = [ds.SGD(1, **budget), ds.SGD(1, momentum=0.9, **budget), ds.Adam(**budget)]
rates = [0.03, 0.1, 0.3, 1, 3, 10, 30, 100]
contest = ds.study(problem, methods, rates, repeats=15)
print(contest)

ds.plot.classifier(before, labels=["start"]).figure.savefig("before_training.png")
contest.plot("loss").figure.savefig("contest.png")

figure, axes = plt.subplots(1, 2, figsize=(13, 4.8), layout="constrained")
ds.plot.classifier(before, slow, optimum, labels=["start", "rate 0.5", "optimum"], ax=axes[0])
ds.plot.landscape(problem, slow, fast, optimum, ax=axes[1])
figure.savefig("heights.png")
