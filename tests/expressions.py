"""Models that cover every kind of node, and helpers that run their graphs on either engine."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

from downslope.graph.nodes import column, variable
from downslope.graph.numpy_engine import NumPyFold
from downslope.graph.programs import Fold
from downslope.graph.tracer import Traced
from downslope.native.kernels import NativeFold

KNOTS = np.array([-1.5, -0.4, 0.1, 0.3, 1.2])

# Each takes x (rows), X (rows, 5), g (rows; whole numbers under 5), a (), w (5,) and W (5, 3).
MODELS = {
    "curve": lambda x, X, g, a, w, W: w[0] * np.exp(-a * x) + w[1] / (1 + x**2) + w[-1],
    "linear": lambda x, X, g, a, w, W: X @ w + a,
    "transposed": lambda x, X, g, a, w, W: (W.T @ X.T).T,
    "network": lambda x, X, g, a, w, W: np.tanh(X @ W + w[:3]) @ w[2:] * a,
    "slices": lambda x, X, g, a, w, W: X[:, ::-2] * w[1:4] + X[:, 1, None] * W[-1],
    "groups": lambda x, X, g, a, w, W: w[g] * x + W[g, 1] + (W[g] * W[g - 2]).sum(1),
    "constant index": lambda x, X, g, a, w, W: X[:, [0, 0, 3]] * w[np.array([4, 1, 1])],
    "nearest": lambda x, X, g, a, w, W: ((X[:, None] - W.T) ** 2).sum(2).min(1),
    "softmax": lambda x, X, g, a, w, W: (z := X @ W) - z.max(1, keepdims=True),
    "statistics": lambda x, X, g, a, w, W: (X * w).std(1) + (X + w).prod(-1) * W.mean(),
    "polyval": lambda x, X, g, a, w, W: np.polyval(w, x * a),
    "interp": lambda x, X, g, a, w, W: np.interp(x - a, KNOTS, w),
    "kinks": lambda x, X, g, a, w, W: (
        np.clip(a * x, w[0] - 1, 1) + abs(x - w[1]) + np.minimum(x, w[2])
    ),
    "guarded root": lambda x, X, g, a, w, W: np.where(x > 0, np.sqrt(a * a * x), w[0] * x),
    "stack": lambda x, X, g, a, w, W: np.column_stack([x * a, X[:, :2] * w[:2]]) @ W[:3],
    "stack first": lambda x, X, g, a, w, W: w[:2] @ np.stack([x, np.sin(a * x)]),
    "reshape": lambda x, X, g, a, w, W: (X[:, :, None] * W).reshape(-1, 15)[:, 2:9] * W.ravel()[:7],
    "einsum": lambda x, X, g, a, w, W: np.einsum("ni,ij,nj->n", X, W, X[:, 2:]),
    "cumsum": lambda x, X, g, a, w, W: np.diff(np.cumsum(X * w, axis=1) ** 2),
    "norm": lambda x, X, g, a, w, W: np.linalg.norm(X - w, axis=1) + np.dot(w, w),
    "peaks": lambda x, X, g, a, w, W: (W[:, 0] * np.exp(-((x[:, None] - w) ** 2))).sum(1),
    "special": lambda x, X, g, a, w, W: special.erf(a * x) + special.gammaln(2 + (w[0] * x) ** 2),
    "voigt": lambda x, X, g, a, w, W: special.voigt_profile(x - a, 1 + w[0] ** 2, 1 + w[1] ** 2),
    "argmax": lambda x, X, g, a, w, W: np.take_along_axis(X * w, X.argmax(1)[:, None], 1),
    "no rows": lambda x, X, g, a, w, W: np.ones_like(x) * a + w.max(),
}
SHAPES = {"a": (), "w": (5,), "W": (5, 3)}


def sample(rows, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "x": rng.normal(size=rows),
        "X": rng.normal(size=(rows, 5)),
        "g": rng.integers(5, size=rows),
    }
    return columns, {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


def trace(model, columns, params):
    """The model's node, and those of its parameters."""
    inputs = {
        name: Traced(
            column(name, array.shape[1:], "index" if array.dtype.kind == "i" else "float"), 0
        )
        for name, array in columns.items()
    }
    variables = [variable(name, np.shape(value)) for name, value in params.items()]
    result = model(**inputs, **{each.detail: Traced(each) for each in variables})
    assert result.row_axis == 0
    return result.node, variables


ENGINES = {"numpy": NumPyFold, "native": NativeFold}


def run(engine, outputs, columns, params, dtype=np.float64):
    rows = next(iter(columns.values())).shape[0]
    out = [np.full((rows, *node.shape), -7, dtype) for node in outputs if node.per_row]
    sums = ENGINES[engine](Fold(tuple(outputs), dtype), columns, out)(params, np.array([[0, rows]]))
    written, summed = iter(out), iter(sums)
    return [next(written if node.per_row else summed) for node in outputs]


def differences(function, params, name, step=1e-6):
    """The slopes of `function(params)` by one parameter, whose axes come last."""
    slopes = []
    for entry in np.ndindex(np.shape(params[name])):
        shift = np.zeros(np.shape(params[name]))
        shift[entry] = step
        above, below = (function(params | {name: params[name] + each}) for each in (shift, -shift))
        slopes.append((above - below) / (2 * step))
    return np.stack(slopes, -1).reshape(np.shape(slopes[0]) + np.shape(params[name]))


_UNARY = [np.sin, np.cos, np.tanh, np.arctan, np.square, special.expit, lambda v: np.log1p(v * v)]
_BINARY = [np.add, np.subtract, np.multiply, np.logaddexp, lambda u, v: u / (1 + v * v)]


@st.composite
def generated(draw):
    """A random model on random shapes, with its data. Each row has 1, d or k values."""
    rows, d, k = draw(st.integers(1, 300)), draw(st.integers(1, 40)), draw(st.integers(1, 20))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    layout = draw(st.sampled_from([np.ascontiguousarray, np.asfortranarray, np.flip]))
    columns = {"X": layout(rng.normal(size=(rows, d))), "g": rng.integers(d, size=rows)}
    params = {"a": rng.normal(), "w": rng.normal(size=d), "W": rng.normal(size=(d, k)) / d**0.5}

    def expression(axis, depth):
        if depth == 0:
            leaves = {
                "1": [lambda v: v["X"][:, :1], lambda v: v["w"][v["g"], None] * v["a"]],
                "d": [lambda v: v["X"] * v["w"], lambda v: v["X"][:, ::-1] - v["W"][:, -1]],
                "k": [lambda v: v["W"][v["g"]], lambda v: v["X"] @ v["W"]],
            }
            return draw(st.sampled_from(leaves[axis]))
        move = draw(st.sampled_from(["unary", "binary", "shared", "change axis"]))
        if move == "change axis":
            inner = expression({"1": "k", "d": "k", "k": "d"}[axis], depth - 1)
            if axis == "1":
                how = draw(st.sampled_from([np.mean, np.max, np.min]))
                return lambda v: how(inner(v), axis=1, keepdims=True)
            return lambda v: inner(v) @ (v["W"] if axis == "k" else v["W"].T)
        inner, unary = expression(axis, depth - 1), draw(st.sampled_from(_UNARY))
        if move == "unary":
            return lambda v: unary(inner(v))
        binary = draw(st.sampled_from(_BINARY))
        if move == "shared":
            return lambda v: binary(value := inner(v), unary(value))
        other = expression(draw(st.sampled_from([axis, "1"])), depth - 1)
        return lambda v: binary(inner(v), other(v))

    body = expression(draw(st.sampled_from("1dk")), draw(st.integers(1, 4)))
    return (lambda **values: body(values)), columns, params
