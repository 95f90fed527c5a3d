"""A study against a plain NumPy loop, a landscape against its fit, and the cost of the history."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import downslope as ds
from benchmarks.harness import Row, timed
from downslope.methods.sgd.descent import DescentLoop
from downslope.methods.sgd.looping import Looping
from downslope.methods.sgd.reuse import step_graph
from downslope.methods.solution import Run

RATES, BATCHES = np.linspace(0.02, 0.2, 10), (10, 100, 500, 1000)
START = {"a": 0.0, "c": -5.0}
LOW, HIGH = 0.97, 1.03


def parabola(x, a, c):
    return a * x**2 + c


def peak(x, height, centre, width, floor):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def parabola_data(rows):
    x = -2 + 4 * np.arange(rows) / rows
    return x, x**2 + 1 + np.random.default_rng(0).normal(0, 0.1, rows)


def steps_in_numpy(x, y, rate, batch):
    """Shuffled SGD into the box, with the path kept, as one would write it by hand."""
    rng, path = np.random.default_rng(0), [np.array(list(START.values()))]
    while True:
        order = rng.permutation(len(x))
        for first in range(0, len(x), batch):
            rows = order[first : first + batch]
            squares = x[rows] ** 2
            residuals = path[-1][0] * squares + path[-1][1] - y[rows]
            gradient = np.array([np.mean(2 * residuals * squares), np.mean(2 * residuals)])
            path.append(path[-1] - rate * gradient)
            if LOW <= path[-1][0] <= HIGH and LOW <= path[-1][1] <= HIGH:
                return len(path) - 1


def study_row(job, rates, scale_rate):
    x, y = parabola_data(1000)
    method = ds.SGD(0.1, steps=10**6, stop=ds.Box(a=(LOW, HIGH), c=(LOW, HIGH)))
    problem = ds.Problem(parabola, x, y, init=START)
    ours = timed(lambda: ds.study(problem, method, rates, BATCHES, scale_rate=scale_rate).table)
    cells = [(rate * (batch if scale_rate else 1), batch) for rate in rates for batch in BATCHES]
    theirs = timed(lambda: [steps_in_numpy(x, y, *cell) for cell in cells])
    same_work = abs(ours.result["steps"].sum() / sum(theirs.result) - 1) < 0.03
    return Row(job, ours.best, "NumPy loop", theirs.best, same_work, ours.first, 30)


def landscape_row(name, model, x, y, **options):
    fit = timed(lambda: ds.fit(model, x, y, **options))
    axes = iter([Figure().subplots() for _ in range(40)])
    picture = timed(lambda: ds.plot.landscape(fit.result, ax=next(axes)), seconds=0.3)
    job = f"100 x 100 landscape of {name}, a million rows"
    return Row(job, picture.best, "its fit", fit.best, True, picture.first, 1)


def history_row(problem, batch):
    """Against the same steps by a loop that was compiled with no records at all."""
    objective, method = problem.objective, ds.SGD(0.001, batch_size=batch)

    def recorded():
        descent = DescentLoop(method, objective, Run())
        descent.advance()
        return descent.log.history(descent.start, descent.steps_per_epoch).theta[-1]

    def bare():
        graph = step_graph(method, objective, records=False)
        loop = Looping(graph, objective, batch, method.sampling, seed=0)
        loop.load(graph.first_values(objective.parameters.start) | graph.settings(method, 0))
        for _ in loop.pauses(10 * objective.count):
            pass
        return loop.theta

    # Turns alternate, so that both meet the same noise.
    turns = [[timed(run, seconds=0).best for run in (recorded, bare)] for _ in range(15)]
    with_history, without = np.min(turns, 0)
    job = f"default history, batch {batch}, {objective.count:,} rows"
    same = np.allclose(recorded(), bare(), rtol=1e-9)
    return Row(job, with_history, "no history", without, same, target=0.95)


def rows() -> Iterator[Row]:
    yield study_row("40-cell study", RATES, None)
    yield study_row("40-cell study, loss summed over the batch", RATES / 1000, "linear")

    x, y = parabola_data(1_000_000)
    yield landscape_row("a parabola by SGD", parabola, x, y, init=START, method=ds.SGD(0.01))
    yield landscape_row("a parabola by Auto", parabola, x, y, init=START)
    noisy_peak = peak(x, 5, 0.3, 0.4, 1) + np.random.default_rng(1).normal(0, 0.5, len(x))
    yield landscape_row("a peak by Auto", peak, x, noisy_peak)

    for count in (20_000, 1_000_000):
        problem = ds.Problem(parabola, *parabola_data(count), init=START)
        for batch in (1, 32):
            yield history_row(problem, batch)
