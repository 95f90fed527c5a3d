"""Functions and formulas: what their names mean, and the road for those that cannot be traced."""

import math
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.stats
from curves import decay, errors, noisy_decay, values
from hypothesis import example, given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import downslope as ds

T, Y = noisy_decay()
EXPECTED = ds.fit(decay, T, Y)


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
@pytest.mark.parametrize("model", [decay, "signal ~ a*exp(-k*t) + c"])
def test_tables_of_any_make(make, model):
    table = make({"note": ["x"] * len(T), "t": T, "signal": Y, "unused": T * np.nan})
    fit = ds.fit(model, table, *["signal"] * callable(model))
    assert fit.params == pytest.approx(EXPECTED.params, rel=1e-7)
    assert_allclose(fit.predict(table), fit.predict(T))


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("-a^2*x", lambda x, a: -(a**2) * x),
        ("a*2^-x^2", lambda x, a: a * 2 ** -(x**2)),
        ("a*np.sin(2*pi*x) % 1e-1", lambda x, a: a * np.sin(2 * np.pi * x) % 0.1),
        (
            "where((x > 1) & (x <= 2), a, abs(x - a))",
            lambda x, a: np.where((x > 1) & (x <= 2), a, abs(x - a)),
        ),
        ("clip(a*x, .5, 1.) - (x < 1)", lambda x, a: np.clip(a * x, 0.5, 1) - (x < 1)),
        ("expit(a*`dose (µg)`) + lambda", lambda x, a: expit(a * x) + x),
        ("a" + " + x" * 900, lambda x, a: a + 900 * x),
    ],
)
def test_formulas_mean_what_python_does(formula, function):
    table = {"x": T, "dose (µg)": T, "lambda": T, "y": Y}
    loss = ds.Problem(f"y ~ {formula}", table).loss({"a": 0.7})
    assert loss == pytest.approx(np.mean((function(T, 0.7) - Y) ** 2), rel=1e-12)


SITES = np.array(["north", "east", "west"] * 20)
FRAME = {"site": SITES, "month": np.arange(60) % 4 + 1, "depth": np.linspace(1, 9, 60)}
FRAME["y"] = 1 + 2 * (SITES == "north") - 3 * (FRAME["month"] == 4) + 0.5 * np.log(FRAME["depth"])


def test_linear_terms_and_their_names():
    fit = ds.fit("y ~ linear(site, cat(month), log(depth))", FRAME)
    zeros = dict.fromkeys(["site[west]", "month[2]", "month[3]"], 0)
    assert fit.params == pytest.approx(
        {"intercept": 1, "site[north]": 2, "month[4]": -3, "log(depth)": 0.5} | zeros
    )
    assert list(fit.params)[:3] == ["intercept", "site[north]", "site[west]"]
    new = {"site": ["north", None], "month": [4, 1], "depth": [1, 1]}
    assert_allclose(fit.predict(new), [0, np.nan], atol=1e-12)
    with pytest.raises(ValueError, match="'south', which the fit has not seen"):
        fit.predict(new | {"site": ["south", "east"]})


def test_three_dots_take_the_other_columns():
    fit = ds.fit(
        "log(y + 9) ~ linear(cat(month), ...)",
        FRAME | {"w": np.ones(60)},
        weights="w",
        fixed={"site[west]": 0},
    )
    assert list(fit.params)[4:] == ["site[north]", "site[west]", "depth"]
    assert (fit.params["site[west]"], fit.stderr["site[west]"]) == (0, 0)


@pytest.mark.parametrize("gradient", ["auto", "finite"])
@pytest.mark.parametrize(
    "model", ["y ~ size[site]*depth^p", lambda site, depth, size, p: size[site] * depth**p]
)
def test_a_text_column_indexes_a_parameter(model, gradient):
    table = FRAME | {"y": np.tile([2, 1, 3], 20) * FRAME["depth"] ** 1.5}
    fit = ds.fit(model, table, *["y"] * callable(model), gradient=gradient)
    assert_allclose(values(fit), [1, 2, 3, 1.5])
    assert fit.levels == {"site": ("east", "north", "west")}
    assert "size[west]" in str(fit)
    assert fit.predict({"site": ["west"], "depth": [4]}) == pytest.approx(24)


def test_a_text_column_compared_with_a_level():
    fit = ds.fit("y ~ a + b*(site == 'north')", {"site": SITES, "y": 1 + 2.0 * (SITES == "north")})
    assert_allclose(values(fit), [1, 2])


@pytest.mark.parametrize(
    "model",
    [
        lambda site, a, b: [a + b * (each == "north") for each in site],
        lambda site, a, b: [a + b * {"north": 1}.get(each, 0) for each in site.tolist()],
        lambda site, a, b: a + b * np.asarray(site == "north"),
    ],
)
def test_an_untraced_model_sees_the_labels(model):
    fit = ds.fit(model, {"site": SITES}, 1 + 2.0 * (SITES == "north"))
    assert_allclose(values(fit), [1, 2])
    assert_allclose(fit.predict({"site": ["north"]}), [3])


def test_a_flag_indexes_a_parameter_in_a_formula():
    table = {"late": T > 2, "t": T, "y": np.where(T > 2, 5, 3) + np.maximum(T, 1)}
    assert_allclose(values(ds.fit("y ~ level[late] + b*max(t, 1)", table)), [3, 5, 1])


def branching(t, a, k, c):
    if k < 0:
        return np.repeat(np.nan, len(t))
    return decay(t, a, k, c)


@pytest.mark.parametrize(
    "model",
    [
        branching,
        lambda t, a, k, c: decay(np.require(t), a, k, c),
        lambda t, a, k, c: a * math.exp(np.require(-k)) ** t + c,
        lambda t, a, k, c: np.r_[a, c] @ np.c_[np.exp(-k * t), t**0].T,
        lambda t, a, k, c: a * scipy.stats.lomax.sf(np.expm1(k * t), 1) + c,
        lambda t, a, k, c: [decay(each, a, k, c) for each in t],
        lambda t, a, k, c: decay(t, a, k, c if isinstance(t, np.ndarray) else 2 * c),
    ],
)
def test_models_that_cannot_be_traced(model):
    problem = ds.Problem(model, T, Y, init={"a": 1, "k": 1, "c": 0})
    fit = problem.fit()
    assert_allclose([values(fit), errors(fit)], [values(EXPECTED), errors(EXPECTED)], rtol=1e-6)
    assert_allclose(fit.interval(T), EXPECTED.interval(T), rtol=1e-6)
    assert "could not be traced" in str(fit)
    by_hand = ds.fit(decay, T, Y, init=problem.options.init, method=ds.Adam(0.05, epochs=1))
    assert_allclose(values(problem.fit(ds.Adam(0.05, epochs=1))), values(by_hand), rtol=1e-6)


def test_the_report_names_the_line_that_prevented_tracing():
    fit = ds.fit(lambda t, a, k: a * np.exp(-k * np.require(t)), T, Y)
    assert "test_models.py (fit = ds.fit(lambda t, a, k:" in str(fit)


def test_whole_numbers_stay_whole_only_where_they_index():
    offsets, table = (
        np.array([10.0, 20.0]),
        {"g": np.array([0, 1, 0, 1]), "x": np.array([1, 2, 3, 4]) * 10**9},
    )
    fit = ds.fit(
        lambda g, x, a: offsets[g] + a * x**3,
        table,
        offsets[table["g"]] + 2e-27 * table["x"] ** 3.0,
    )
    assert fit.params["a"] == pytest.approx(2e-27, rel=1e-8, abs=0)


def test_a_model_that_holds_an_array_as_long_as_the_data():
    t, y = noisy_decay(20_000)
    background = np.cos(np.arange(len(t)))
    fit = ds.fit(lambda t, a, k, c: decay(t, a, k, c) + background, t, y + background)
    assert_allclose(values(fit), values(ds.fit(decay, t, y)), rtol=1e-6)


def slopes(t, a, k, c):
    return [np.exp(-k * t), -a * t * np.exp(-k * t), 1]


@pytest.mark.parametrize(
    "gradient",
    [
        "finite",
        ds.Differences(1e-5),
        slopes,
        lambda t, a, k, c: dict(zip("akc", slopes(t, a, k, c), strict=True)),
        lambda t, a, k, c: np.column_stack(np.broadcast_arrays(*slopes(t, a, k, c))),
    ],
)
def test_other_kinds_of_gradient(gradient):
    point = {"a": 1, "k": 2, "c": 0}
    exact = ds.Problem(decay, T, Y).gradient(point)
    assert ds.Problem(decay, T, Y, gradient=gradient).gradient(point) == pytest.approx(
        exact, rel=1e-8
    )


@given(st.floats(-12, 12), st.floats(-6, 6))
@example(10.205078125, 4.0)
@settings(max_examples=25)
def test_differences_suit_any_offset_and_width(offset, width):
    centre, width = 10.0 ** min(offset, width + 7), 10.0**width
    x = centre + width * np.linspace(-2, 3, 20)
    point, model = {"m": centre, "s": width}, lambda x, m, s: np.exp(-(((x - m) / s) ** 2))
    exact, differenced = (
        ds.Problem(model, x, x * 0 + np.linspace(0, 1, 20), gradient=g).gradient(point)
        for g in ("auto", "finite")
    )
    assert differenced == pytest.approx(exact, rel=1e-5, abs=0)


def test_differences_stay_in_bounds():
    def picky(x, a):
        assert 1 <= float(a) <= 2
        return a**2 * x

    problem = ds.Problem(picky, [1.0, 2.0], [0, 0], bounds={"a": (1, 2)})
    assert [problem.gradient({"a": a})["a"] for a in (1, 2)] == pytest.approx([10, 80])


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("squared", 2.0, 1.7**2),
        ("absolute", 2.0, 1.7),
        (ds.Huber(0.5), 2.0, scipy.special.huber(0.5, 1.7)),
        (ds.Huber(2), 2.0, scipy.special.huber(2, 1.7)),
        (ds.Quantile(0.9), 2.0, 0.9 * 1.7),
        (ds.Quantile(0.9), -2.0, 0.1 * 2.3),
        (ds.EpsilonInsensitive(0.5), 2.0, 1.2),
        ("poisson", 1, -scipy.stats.poisson.logpmf(1, 0.3)),
        ("log_poisson", 1, -scipy.stats.poisson.logpmf(1, np.exp(0.3))),
        ("bernoulli", 0, -np.log(0.7)),
        ("logit", 0, -np.log(expit(-0.3))),
        ("logit", 0.25, -0.25 * np.log(expit(0.3)) - 0.75 * np.log(expit(-0.3))),
        ("hinge", 1, 0.7),
    ],
)
def test_each_loss_and_its_slope(loss, y, expected):
    problem = ds.Problem(lambda x, a: a * x, [1.0], [y], loss=loss)
    assert problem.loss({"a": 0.3}) == pytest.approx(expected)
    slope = (problem.loss({"a": 0.3 + 1e-6}) - problem.loss({"a": 0.3 - 1e-6})) / 2e-6
    assert problem.gradient({"a": 0.3})["a"] == pytest.approx(slope)


def test_a_changed_closure_is_never_served_old_code():
    settings = {"power": 1.0, "table": np.ones(2)}

    def model(x, a):
        return a * x ** settings["power"] * np.interp(x, [0, 9], settings["table"])

    found = [ds.fit(model, [2.0], [8.0]).params["a"]]
    settings["power"] = 2.2
    found.append(ds.fit(model, [2.0], [8.0]).params["a"])
    settings["table"] *= 2
    found.append(ds.fit(model, [2.0], [8.0]).params["a"])
    assert_allclose(found, [4, 8 / 2**2.2, 4 / 2**2.2])


def test_a_pickled_fit_holds_no_rows():
    t, y = noisy_decay(100_000)
    data = pickle.dumps(fit := ds.fit(decay, t, y))
    assert len(data) < 20_000
    assert str(pickle.loads(data)) == str(fit)


def fit_with_power(power):
    return ds.fit(lambda t, a, k, c: a * np.exp(-k * t**power) + c, *noisy_decay(300_000)).params


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fits_from_threads_and_after_a_fork():
    fit_with_power(0.9)  # Python itself cannot fork while another thread is importing a module.
    powers = [0.91, 0.92, 0.93, 0.91]
    with ThreadPoolExecutor(4) as threads:
        running = threads.map(fit_with_power, powers)
        with multiprocessing.get_context("fork").Pool(1) as child:
            forked = child.map_async(fit_with_power, powers[:2]).get(60)
    assert list(running) == [*forked, fit_with_power(0.93), forked[0]]
