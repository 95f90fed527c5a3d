"""Bad input gets an error in the user's terms."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from curves import line

import downslope as ds

X = np.arange(1.0, 7)
Y = 2 * X + np.cos(X)
TABLE = {"x": X, "y": Y, "time": X**2, "site": list("aabbcc"), "n": np.arange(6)}
MATRIX = np.column_stack([X, X**2])


def broken(x, a):
    return a * undefined_name  # noqa: F821


def malformed():
    matrix = scipy.sparse.csr_array(MATRIX)
    matrix.indices[-1] = 99
    return matrix


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((line, X, Y[:-1]), {}, "x has 6 rows, but y has 5"),
        ((line, MATRIX.T, Y), {}, "Rows go along the first axis"),
        ((line, [], []), {}, "no rows"),
        ((line, np.empty((6, 0)), Y), {}, "x has no columns"),
        ((line, 3.0, 4.0), {}, "single value"),
        ((line, X), {}, "Give y"),
        ((line, X, "y"), {}, "not a table"),
        ((line, TABLE, "z"), {}, "'z', which is not a column"),
        ((line, MATRIX, Y), {}, r"returns shape \(6, 2\), but y has shape \(6,\)"),
        ((line, X, np.where(X == 3, np.inf, Y)), {"missing": "drop"}, "y is infinite at row 2"),
        ((line, X * np.nan, Y), {"missing": "drop"}, "Every row"),
        ((line, X + 1j, X), {}, "complex"),
        ((line, X, list("abcdef")), {}, "y must hold numbers"),
        ((line, X, Y), {"init": {"c": 1}}, "init names 'c', which is not a parameter"),
        ((line, X, Y), {"init": {"x": 1}}, "it is data"),
        ((line, X, Y), {"init": [1, 2]}, "init must be a dict"),
        ((line, X, Y), {"init": {"a": np.nan}}, "not finite"),
        ((line, X, Y), {"init": {"a": "1"}}, "must be a number"),
        ((line, X, Y), {"fixed": {"B": 1}}, "Did you mean 'b'"),
        ((line, X, Y), {"bounds": {"a": (2, 1)}}, "lower bound of 'a' is above"),
        ((line, X, Y), {"bounds": {"a": 2}}, "must be a pair"),
        ((line, X, Y), {"bounds": {"a": (0, 1)}, "init": {"a": 2}}, "outside its bounds"),
        ((line, X, Y), {"loss": "sqared"}, "Did you mean 'squared'"),
        ((line, X, Y), {"loss": lambda p, y: np.mean((p - y) ** 2)}, "a loss for each row"),
        ((line, X, -Y), {"loss": "poisson"}, "must not be negative"),
        ((line, X, X), {"loss": "logit"}, "needs two classes, but y has 6"),
        ((line, X, X), {"loss": "softmax"}, "a score for each of 6 classes"),
        ((line, X, Y), {"loss": "model"}, "leave y out"),
        ((line, X, Y), {"penalty": ds.L2(1)}, "which parameters the penalty is on"),
        ((line, X, Y), {"penalty": ds.L2(1, on="w")}, "names 'w'"),
        ((line, X, Y), {"penalty": lambda w: w**2}, "names 'w'"),
        ((line, X, Y), {"weights": X - 2}, "must not be negative, but is -1 at row 0"),
        ((line, X, Y), {"weights": 0 * X}, "all zero"),
        ((line, X, Y), {"sigma": 0}, "sigma must be positive"),
        ((line, X, Y), {"wieghts": X}, "Did you mean 'weights'"),
        ((line, X, Y), {"dtype": int}, "float64 or float32"),
        ((line, X, Y), {"method": "adam"}, "method must be"),
        ((line, X, Y), {"gradient": lambda x, a, b: x}, r"must return shape \(6, 2\)"),
        ((lambda x, *p: p[0] * x, X, Y), {}, r"takes \*args"),
        ((lambda x, a=None: x, X, Y), {}, "no parameters"),
        ((lambda u, a: a * u, TABLE, "y"), {}, "named like a column"),
        ((lambda X, w: X @ w, MATRIX, Y), {}, "give it an array in init"),
        ((lambda X, w: X @ w, malformed(), Y), {"init": {"w": [0, 0]}}, "malformed"),
        ((lambda x, a: None, X, Y), {}, "must return real numbers"),
        ((lambda x, a: a * x[:3], X, Y), {}, "one prediction for each row"),
        ((broken, X, Y), {}, r"line \d+ of test_mistakes.py \(return a \* undefined_name"),
        (
            (lambda x, a: np.sqrt(-x - a * a), X, Y),
            {"init": {"a": 1}},
            "at row 0 the model gives nan",
        ),
        ((lambda x, a: np.sqrt(-x - a * a), X, Y), {}, "No starting values were found"),
        ((lambda n, w: w[n], TABLE, "y"), {"init": {"w": [0, 0]}}, "is 2 at row 2"),
        ((lambda n, w: w[2 * n], TABLE, "y"), {"init": {"w": np.zeros(9)}}, "is 10 at row 5"),
        ((lambda y, w: w[y], TABLE, "x"), {"init": {"w": np.zeros(20)}}, "whole number"),
        ((lambda site, w: w[site], TABLE, "y"), {"init": {"w": [0, 0]}}, "3 levels"),
        ((lambda site, a: a * site, TABLE, "y"), {}, "holds categories, not numbers"),
        ((lambda site, a: a * (site == "z"), TABLE, "y"), {}, "'z', which is not a level"),
        (("y ~ a*x", X), {}, "needs named columns"),
        (("y ~ a*x", TABLE, Y), {}, "names its own target"),
        (("y = a*x", TABLE), {}, "target ~ expression"),
        (("y ~ linear(x, time) - 1", TABLE), {}, "fix it at zero"),
        (("y ~ 0 + linear(x)", TABLE), {}, "fix it at zero"),
        (("y ~ a*e^(-k*x)", TABLE), {}, r"Write e\^x as exp"),
        (("y ~ linear(x)", {"x": X, "y": X / 7}), {"loss": "softmax"}, "holds measurements"),
        ((line, pd.Timestamp("2021"), Y), {}, "must be an array or a list"),
        ((line, iter(X), Y), {}, "must be an array or a list"),
        ((line, X, Y), {"loss": lambda residual: residual**2}, r"takes \(prediction, y\)"),
        ((lambda x, m: ((x - m) ** 2).sum(), X), {"loss": "model"}, "Leave out the sum"),
        ((lambda x, time: x * time, TABLE, "y"), {}, "takes 'x', 'time' from the data"),
        ((lambda site, a: a * np.asarray(site), TABLE, "y"), {}, "holds categories, not numbers"),
        (("y ~ a*u + b", TABLE), {}, "None of 'a', 'u', 'b' in the formula is a column"),
        (("y ~ a*pi + b*x", TABLE | {"pi": X}), {}, "A column is named pi"),
        (("y ~ a*x + time", TABLE), {"init": {"time": 1}}, "it is data"),
        (
            ("y ~ linear(x)", {"x": [*X.astype(str), *["ND"] * 12], "y": [*Y] * 3}),
            {},
            "'ND' at row 6",
        ),
        (("y ~ x + time", TABLE), {}, r"y ~ linear\(x, time\)"),
        (("y ~ linear(x + time)", TABLE), {}, "commas"),
        (("y ~ a*tiem", TABLE), {}, "looks like the column 'time'"),
        (("y ~ a*site", TABLE), {}, "site"),
        (("y ~ linear(x, z)", TABLE), {}, "'z', which is not a column"),
        (("y ~ linear(x, x)", TABLE), {}, "twice"),
        (("y ~ a*epx(x)", TABLE), {}, "not a function that formulas have"),
        (("y ~ a*exp(x, x)", TABLE), {}, "takes 1 argument"),
        (("y ~ a*(x", TABLE), {}, "Cannot read"),
        (("y ~ x[a]", TABLE), {}, "Only a parameter"),
        (("y ~ a + 'text'", TABLE), {}, "Text can only be compared"),
        (("y ~ a*x.__class__", TABLE), {}, "cannot hold"),
        (("y ~ __import__('os')", TABLE), {}, "not a function"),
        (("y ~ " + "(" * 60 + "a" + ")" * 60, TABLE), {}, "deeper than the limit"),
        (("y ~ a" + "+x" * 2000, TABLE), {}, "more than the limit"),
        (("y ~ " + "a" * 60_000, TABLE), {}, "longer than the limit"),
    ],
)
def test_the_message_names_the_cause(args, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ds.fit(*args, **keywords)


def test_params_must_be_whole_and_known():
    problem = ds.Problem(line, X, Y)
    with pytest.raises(ValueError, match="no value for 'b'"):
        problem.loss({"a": 1})
    with pytest.raises(ValueError, match="names 'c'"):
        problem.gradient({"a": 1, "b": 1, "c": 1})
