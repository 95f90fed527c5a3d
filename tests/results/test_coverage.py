"""A quick, seeded part of benchmarks/coverage.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import downslope as ds

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "coverage.py"))


@pytest.mark.parametrize(
    ("name", "draws"),
    [
        ("sandwich, 8 rows", 400),
        ("Huber, 8 rows", 200),
        ("absolute, 20 rows", 400),
        ("quantile 0.9, 30 rows", 150),
        ("proportions, 5 doses of 50", 400),
        ("rates, 8 rows", 400),
        ("counts, 30 rows, dispersion 4", 400),
        ("negative_binomial, 15 rows", 600),
    ],
)
def test_default_intervals_cover(name, draws):
    shares = SIMULATION["coverage"](SIMULATION["CASES"][name], draws)
    assert 0.93 <= np.mean(list(shares.values())) <= 0.98


X = np.linspace(-1, 1, 12)


@pytest.mark.parametrize(
    ("loss", "y"), [("hinge", X > 0.3), (ds.EpsilonInsensitive(0.3), X + np.cos(9 * X) / 10)]
)
def test_rows_that_all_lie_within_the_margin_give_no_interval(loss, y):
    fit = ds.fit("y ~ a + b*x", {"x": X, "y": y}, loss=loss)
    assert np.isnan([*fit.stderr.values(), *fit.confint()["b"]]).all()
    assert "beyond the margin" in str(fit)
