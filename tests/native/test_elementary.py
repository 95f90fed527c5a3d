"""Our inline functions against NumPy's, over the whole range of each type."""

import math

import numpy as np
import pytest
from expressions import run, trace
from scipy import special

UNARY = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "arctan",
    "sinh",
    "cosh",
    "tanh",
    "sqrt",
    "sign",
]


def numbers(dtype, seed):
    rng = np.random.default_rng(seed)
    info = np.finfo(dtype)
    edges = [
        0,
        1,
        0.5,
        2,
        3,
        10,
        1000,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
    ]
    near_overflow = np.log(info.max) + np.linspace(-1, 40, 5000)
    with np.errstate(invalid="ignore"):
        every_pattern = (
            rng.integers(256, size=40_000 * info.bits // 8, dtype=np.uint8).view(dtype) * 1
        )
    spread = [rng.normal(size=20_000) * scale for scale in (1e-3, 1, 30, 300, 1e9)]
    parts = [edges, near_overflow, 1 + spread[0], np.arange(5000) * np.pi / 2, *spread]
    values = np.concatenate([np.asarray(part, dtype) for part in parts])
    return np.concatenate([values, -values, every_pattern])


def assert_within_4_ulp(function, dtype, *args, exact=None):
    columns = {f"x{position}": arg for position, arg in enumerate(args)}
    node, _ = trace(lambda **inputs: function(*inputs.values()), columns, {})
    (ours,) = run("native", [node], columns, {}, dtype)
    with np.errstate(all="ignore"):
        expected = (exact or function)(*(arg.astype(np.float64) for arg in args)).astype(dtype)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(ours[~finite], expected[~finite])
        size = np.minimum(np.abs(expected[finite]), np.finfo(dtype).max / 1.5)
        assert (np.abs(ours[finite] - expected[finite]) / np.spacing(size)).max() <= 4


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype):
    assert_within_4_ulp(getattr(np, name), dtype, numbers(dtype, 0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_error_functions(name, dtype):
    """Against the C library's, since SciPy's erfc loses digits in its tail."""
    exact = np.vectorize(getattr(math, name))
    assert_within_4_ulp(getattr(special, name), dtype, numbers(dtype, 0), exact=exact)


def test_ndtr():
    columns = {"x": numbers(np.float64, 0)}
    node, _ = trace(lambda x: special.ndtr(x), columns, {})
    (ours,) = run("native", [node], columns, {})
    np.testing.assert_allclose(ours, special.ndtr(columns["x"]), rtol=1e-12, atol=1e-300)


def test_expit():
    assert_within_4_ulp(special.expit, np.float64, numbers(np.float64, 0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("function", [np.power, np.maximum, np.minimum, np.remainder, np.arctan2])
def test_binary(function, dtype):
    x = numbers(dtype, 0)
    edges = np.concatenate([x[:12], -x[:12]])
    assert_within_4_ulp(function, dtype, x, np.random.default_rng(1).permutation(x))
    assert_within_4_ulp(function, dtype, np.repeat(edges, 24), np.tile(edges, 24))


def test_a_logarithm_that_a_power_shares():
    x = numbers(np.float64, 0)
    assert_within_4_ulp(lambda x, y: np.where(y, x**y, np.log(x)), np.float64, x, np.zeros_like(x))


def test_power_near_overflow():
    x = np.random.default_rng(0).uniform(0.5, 2, 100_000)
    assert_within_4_ulp(np.power, np.float64, x, 700 / np.log(x))


def test_power_where_it_passes_to_the_library():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0.3, 3, 400_000), rng.uniform(-150, 150, 400_000)
    assert_within_4_ulp(np.power, np.float64, x, y)


def test_logarithms_are_exact_at_powers_of_their_base():
    columns = {"x": 10.0 ** np.arange(23), "y": 2.0 ** np.arange(23)}
    node, _ = trace(lambda x, y: np.stack([np.log10(x), np.log2(y)], 1), columns, {})
    assert (np.arange(23) == run("native", [node], columns, {})[0].T).all()
