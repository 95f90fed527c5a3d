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
    it = run("heights")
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


def test_line(run):
    it = run("line")
    assert values(it.least_squares.params) == approx([7.896963, 0.445580], abs=1e-6)
    assert it.least_squares.loss == approx(3.105139, abs=1e-6)
    assert values(it.sgd.params) == approx([7.896963, 0.445580], abs=0.1)
    assert (it.full_batch.status, it.full_batch.steps) == ("stopped", 1265)
    assert max(it.understated) > 60


def test_clusters(run):
    it = run("clusters")
    assert it.optimum.loss == approx(0.0806194, abs=1e-7)
    assert it.sgd.loss < 0.10
    assert it.adam.loss < 0.087
    assert 5 <= len(it.wrong) <= 19  # 12 of 30, give or take what other random starts bring.
    assert it.careful == approx([0.0806194] * 30, abs=1e-7)


def test_the_readme_picture(run):
    for fit in run("descent").fits.values():
        assert values(fit.params) == approx([3, 1.2], abs=0.15)
