"""The scripts in examples/. The figures come from plain NumPy loops and closed forms."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import downslope as ds

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script, checks that it wrote its pictures, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")

    def script(name, *more_pictures):
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert {path.stem for path in tmp_path.glob("*.png")} == {name, *more_pictures}
        return SimpleNamespace(**variables)

    yield script
    plt.close("all")


def values(by_name):
    return list(by_name.values())


def test_parabola(run):
    it = run("parabola")
    optimum = [0.997694, 0.998272]
    assert values(it.least_squares.params) == approx(optimum, abs=1e-6)
    assert it.least_squares.loss == approx(0.0095329, abs=1e-7)
    assert values(it.least_squares.stderr) == approx([0.002592, 0.004636], abs=1e-6)
    by_differences = ds.Problem(it.parabola, it.x, it.y, gradient="finite")
    for problem in (it.problem, by_differences):
        assert problem.loss(it.start) == approx(55.132616, abs=1e-6)
        assert values(problem.gradient(it.start)) == approx([-22.380708, -14.657066], abs=1e-6)
    assert values(it.ten_steps.params) == approx([1.982877510857384, -1.0917000162967057], 1e-12)
    for fit in (it.shuffled, it.replaced):
        assert values(fit.params) == approx(optimum, abs=0.02)
    assert values(it.stored.params) == approx([0.994182, 0.998360], abs=1e-6)
    assert (it.shuffled.history.row_counts == 50).all()
    assert it.replaced.history.row_counts.std() == approx(7.07, abs=0.5)


def test_rates_and_batches(run):
    it = run("rates_and_batches", "grid_of_paths")
    full_batch = [339, 169, 112, 83, 66, 55, 47, 41, 36, 32]
    steps, passes = (
        np.median(it.study.table[x].reshape(10, 4, -1), 2) for x in ("steps", "passes")
    )
    assert (it.study.table["status"] == "stopped").all()
    assert steps[:, -1].tolist() == full_batch
    for smaller in steps.T[:-1]:
        assert smaller == approx(full_batch, rel=0.15)
    assert (passes[:, 0] < passes[:, -1] / 20).all()
    lengths = np.reshape([fit.history.step_norm.sum() for fit in it.study.fits], (10, 4, -1))
    assert (lengths[:, 0].mean(1) > lengths[:, -1].mean(1)).all()  # Small batches zigzag.
    assert it.edge.table["status"].tolist() == ["stopped", "diverged"]
    design = np.c_[it.x**2, np.ones(1000)]
    assert 2 / np.linalg.eigvalsh(2 * design.T @ design / 1000)[-1] == approx(0.2612, abs=1e-4)
    assert it.summed.table["learning_rate"][-4:] == approx(2e-4)
    assert it.summed.table["steps"][-4:] == approx([3412, 340, 66, 32], rel=0.03)


def test_heights(run):
    it = run("heights", "before_training", "contest")
    assert (it.before.loss, it.accuracy["start"]) == approx((0.534816, 0.64), abs=1e-6)
    assert it.problem.loss({"b0": 120, "b1": -10}) == approx(51.273134, abs=1e-6)
    assert 37.9 <= it.slow.params["b0"] <= 38.4
    assert it.accuracy["rate 0.5"] >= 0.93
    assert 82 <= it.fast.params["b0"] <= 88
    for fit in (it.optimum, it.as_probability):
        assert values(fit.params) == approx([160.9639, -95.3202], abs=1e-4)
        assert values(fit.stderr) == approx([29.927, 17.684], abs=1e-3)
        assert fit.loss == approx(0.0974029, abs=1e-7)
        assert np.mean(fit.classify(it.height) == it.group) == 0.97
    losses = np.median(it.contest.table["loss"].reshape(3, len(it.rates), -1), 2)
    assert [it.rates[best] for best in losses.argmin(1)] == [10, 1, 3]


def test_line(run):
    it = run("line")
    assert values(it.least_squares.params) == approx([7.896963, 0.445580], abs=1e-6)
    assert it.least_squares.loss == approx(3.105139, abs=1e-6)
    assert values(it.sgd.params) == approx([7.896963, 0.445580], abs=0.1)
    assert (it.full_batch.status, it.full_batch.steps) == ("stopped", 1265)
    assert max(it.understated) > 60


def test_small_batches(run):
    it = run("small_batches")
    design = np.c_[np.ones(len(it.x)), it.x]
    answer = np.linalg.lstsq(design, it.y)[0]
    hessian = 2 * design.T @ design / len(it.x)
    steps, passes = (it.rough.table[x].reshape(3, 5) for x in ("steps", "passes"))
    for rate, counted in zip(it.rates, steps[:, -1], strict=True):
        error, expected = -answer, 0
        while np.abs(error).max() > 0.01:
            error, expected = error - rate * hessian @ error, expected + 1
        assert counted == expected
    assert (it.rough.table["status"] == "stopped").all()
    assert steps[:, 0] == approx(steps[:, -1], rel=0.2)
    assert (passes[:, 0] < passes[:, -1] / 500).all()
    assert it.precise.table["status"].tolist() == ["budget", "stopped"]
    assert (it.few_rows.table["status"] == "stopped").all()
    assert len(it.axes[1].get_legend_handles_labels()[1]) == len(it.rates)


def test_clusters(run):
    it = run("clusters")
    groups = it.X.reshape(3, 50, 2)
    lowest = groups.var(1).sum(1).mean()
    assert it.good.loss == approx(lowest, rel=0.03)
    assert it.careful == approx([lowest] * 30, abs=1e-7)
    assert len(it.stuck) == 6

    # The bad fit is a minimum: each centre lies at the mean of the rows that are nearest to it.
    centres = it.bad.params["centres"]
    owner = ((it.X[:, None] - centres) ** 2).sum(2).argmin(1)
    assert centres == approx(np.array([it.X[owner == k].mean(0) for k in range(3)]), abs=0.15)
    assert np.bincount(owner).max() >= 95
    assert it.bad.loss > 8 * lowest


def test_the_readme_picture(run):
    for fit in run("descent").fits.values():
        assert values(fit.params) == approx([3, 1.2], abs=0.15)
