"""A quick, seeded part of benchmarks/coverage.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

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
