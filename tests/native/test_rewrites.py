"""Steps of descent, as they are rewritten for machine code, against the NumPy engine's."""

import numpy as np
import pytest
from expressions import run, trace
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds

X = np.tile(np.arange(12.0), 4)[:43]
Y = np.cos(X)


def steps(model, start, batch_size, engine, **options):
    method = ds.SGD(1e-3, batch_size=batch_size, epochs=1, sampling="sequential", record="all")
    init = dict(zip("abc", start, strict=True))
    fit = ds.fit(model, X, Y, init=init, method=method, engine=engine, errors=None, **options)
    return np.array([fit.history.params[name] for name in init])


def assert_same_steps(model, start, batch_size, **options):
    ours, reference = (steps(model, start, batch_size, x, **options) for x in ("native", "numpy"))
    assert np.isfinite(reference).all()
    assert_allclose(ours, reference, rtol=1e-11, atol=1e-14)


def peak(x, a, b, c):
    return a * np.exp(-0.5 * ((x - b) / c) ** 2)


ZERO_TIMES_INFINITY = {
    "root at zero": (lambda x, a, b, c: a * np.sqrt(b * x) + c, (1, 2, 0)),
    "root without amplitude": (lambda x, a, b, c: a * np.sqrt(x + b) * c, (0, 0, 0)),
    "peak without width": (peak, (1, 0.5, 0)),
    "overflowing sigmoid": (lambda x, a, b, c: a / (1 + np.exp(-b * (x - c))), (9, 118.2, 8)),
    "masked root": (lambda x, a, b, c: np.where(x > b, a * np.sqrt(x - b), c), (1, 2.5, 1)),
    "masked quotient": (lambda x, a, b, c: np.where(x > 0, a / x, b) * np.exp(c), (1, 2, 0)),
}


@pytest.mark.parametrize("batch_size", [1, 13])
@pytest.mark.parametrize("name", ZERO_TIMES_INFINITY)
def test_zero_still_wins_over_infinity(name, batch_size):
    assert_same_steps(*ZERO_TIMES_INFINITY[name], batch_size)


@pytest.mark.parametrize("batch_size", [1, 13])
def test_a_row_of_no_weight_may_have_no_value(batch_size):
    def model(x, a, b, c):
        return a * np.log(b * x) + c

    assert_same_steps(model, (1, 2, 0), batch_size, weights=np.minimum(X, 3))


@pytest.mark.parametrize("seed", range(6))
def test_random_products(seed):
    rng = np.random.default_rng(seed)
    forms = ["{} * {}", "-{} * {}", "{} + {}", "{} / (1 + {}**2)", "{} * np.exp(-{}**2)"]
    forms += ["({} - {}) / b", "{} * np.sqrt(abs({})) / (2 * c**2)"]

    def expression(depth):
        if not depth:
            return rng.choice(["a", "b", "c", "(x / 9)", "(x / 9)", "0.5"])
        return f"({rng.choice(forms).format(expression(depth - 1), expression(depth - 1))})"

    model = eval(f"lambda x, a, b, c: {expression(3)} + a * np.tanh(b * x / c)")
    assert_same_steps(model, (0.4, 1.1, -0.9), 13 if seed % 2 else 1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_more_sums_than_a_register_holds(dtype):
    def model(x, w):
        return sum(w[i] * np.cos(i * x / 4) for i in range(0, 37, 2))

    method = ds.SGD(0.5, batch_size=43, steps=1)
    fit = ds.fit(model, X, Y, init={"w": np.zeros(37)}, method=method, dtype=dtype, errors=None)
    expected = np.cos(np.arange(37)[:, None] * X / 4) @ Y / 43 * (np.arange(37) % 2 == 0)
    assert_allclose(fit.params["w"], expected, atol=1e-6)


def test_a_quotient_at_a_threshold_is_not_a_product():
    columns, params = {"x": np.full(40, 49.0)}, {"a": 49.0}  # 49 * (1/49) is under 1.
    node, _ = trace(lambda x, a: np.floor(x / a) + np.sqrt(x / a - 1), columns, params)
    assert_array_equal(run("native", [node], columns, params)[0], 1)
