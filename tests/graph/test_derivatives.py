"""Values against NumPy itself and derivatives against central differences, on both engines."""

from dataclasses import replace

import numpy as np
import pytest
from expressions import ENGINES, MODELS, differences, generated, run, sample, trace
from hypothesis import given, settings
from numpy.testing import assert_allclose
from scipy import special

from downslope.graph import build
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.operations import OPERATIONS
from downslope.graph.rewrite import narrow_extrema


def check(engine, model, columns, params):
    node, variables = trace(model, columns, params)
    node = narrow_extrema(node)
    squares = build.reduce(build.apply("square", node), "sum", range(len(node.shape)))
    outputs = [node, *gradient(squares, variables, summed=True), *jacobian(node, variables)]
    values, *slopes = run(engine, outputs, columns, params)

    with np.errstate(invalid="ignore"):
        direct = model(**columns, **params)
        values = np.broadcast_to(values, direct.shape)
        assert_allclose(values, direct, rtol=1e-11, atol=1e-12)
        for name, summed, by_row in zip(params, slopes, slopes[len(params) :], strict=False):
            expected = differences(lambda moved: model(**columns, **moved), params, name)
            scale = 1e-6 * max(1, np.abs(expected).max())
            assert_allclose(np.broadcast_to(by_row, expected.shape), expected, atol=scale)
            total = np.tensordot(2 * values, expected, values.ndim)
            assert_allclose(summed, total, atol=scale * np.abs(values).sum())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", MODELS)
def test_ordinary_numpy(engine, name):
    check(engine, MODELS[name], *sample(301))


@pytest.mark.parametrize("engine", ENGINES)
@given(generated())
@settings(max_examples=40)
def test_generated_expressions_and_shapes(engine, case):
    check(engine, *case)


SMOOTH = [name for name, op in OPERATIONS.items() if all(op.partials) and op.gives == "float"]


def operation_case(name):
    operation = OPERATIONS[name]
    x = np.linspace(0.11, 0.39, 9) + (name == "arccosh")
    params = {
        f"p{position}": 0.171 * position + 0.05 for position in range(len(operation.partials))
    }
    function = getattr(special, name) if operation.special else operation.function
    return (lambda x, **shifts: function(*(x + each for each in shifts.values()))), {"x": x}, params


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SMOOTH)
def test_every_operation(engine, name):
    check(engine, *operation_case(name))


def test_the_check_catches_a_wrong_derivative(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "sin", replace(OPERATIONS["sin"], partials=(lambda r, x: r,)))
    with pytest.raises(AssertionError):
        check("numpy", *operation_case("sin"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: np.sqrt(a * b * x),
        lambda x, a, b: (x / a) ** b,
        lambda x, a, b: a * x**b,
        lambda x, a, b: 1 / (1 + (a / x) ** b),
        lambda x, a, b: np.where(x > 0, a * np.log(b * x), 0),
        lambda x, a, b: np.where(x > 1, a * np.sqrt(b * x - 1), 0),
        lambda x, a, b: 1 / (1 + a * np.exp(b * (2000 - x))),
    ],
)
def test_zero_wins_over_infinity(engine, model):
    columns, params = {"x": np.zeros(3)}, {"a": 2.0, "b": 0.5}
    node, variables = trace(model, columns, params)
    assert run(engine, gradient(node, variables, summed=True), columns, params) == [0, 0]
