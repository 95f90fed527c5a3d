"""The inline Bessel functions against an integral, and against SciPy's at the edges."""

import numpy as np
import pytest
from expressions import run, trace
from scipy import special

ORDERS = pytest.mark.parametrize(("order", "function"), [(0, special.j0), (1, special.j1)])


def compiled(function, x, dtype=np.float64):
    node, _ = trace(lambda x: function(x), {"x": x}, {})
    return run("native", [node], {"x": x}, {}, dtype)[0]


@ORDERS
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_within_4_ulp_of_the_waves_height(order, function, dtype):
    if np.finfo(np.longdouble).eps > 1e-18:
        pytest.skip("the reference needs extended precision")
    x = np.r_[np.random.default_rng(0).normal(0, 10, 3000), 2.5, -2.5].astype(dtype)
    angles = (np.arange(64, dtype=np.longdouble) + 0.5) * (np.arccos(np.longdouble(-1)) / 64)
    exact = np.cos(order * angles - x[:, None] * np.sin(angles)).mean(1)  # Bessel's integral.
    height = np.minimum(1, np.sqrt(2 / np.pi / abs(x)))
    assert (abs(compiled(function, x, dtype) - exact) / height).max() <= 4 * np.finfo(dtype).eps


@ORDERS
def test_edges_and_large_arguments(order, function):
    x = np.array([0, 1e-300, -1e-20, np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(compiled(function, x), function(x), rtol=4e-16)
    x = np.geomspace(30, 1e14, 200)
    np.testing.assert_allclose(
        (compiled(function, x) - special.jv(order, x)) * x**0.5, 0, atol=1e-13
    )
