"""The inputs that break fitting tools, through each door to which they apply."""

import contextlib
import inspect
import io
import json
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from curves import decay, errors, line, noisy_decay, peak, values
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import downslope as ds
from downslope.cli import main

MODELS = {
    "a*x": lambda x, a: a * x,
    "a*x + b": line,
    "a*x**2": lambda x, a: a * x**2,
    "a*x**b": lambda x, a, b: a * x**b,
    "a*sqrt(b*x + x**2)": lambda x, a, b: a * np.sqrt(b * x + x**2),
    "a/(1 + (x/k)**h)": lambda x, a, k, h: a / (1 + (x / k) ** h),
    "a*exp(-k*x) + c": decay,
    "a*exp(-((x - m)/s)**2/2)": peak,
    "a/(1 + ((x - m)/s)**2)": lambda x, a, m, s: a / (1 + ((x - m) / s) ** 2),
    "a/(1 + exp(-k*(x - m)))": lambda x, a, k, m: a / (1 + np.exp(-k * (x - m))),
    "a*x + 0*b": lambda x, a, b: a * x + 0 * b,
    "a*b*x": lambda x, a, b: a * b * x,
    "a*exp(b - x)": lambda x, a, b: a * np.exp(b - x),
}
LINE = "a*x + b"


def run(*arguments):
    """The command's exit code, and all that it printed on each stream."""
    out, err = io.StringIO(), io.StringIO()
    redirected = contextlib.redirect_stdout(out), contextlib.redirect_stderr(err)
    with redirected[0], redirected[1], pytest.raises(SystemExit) as ending:
        main([str(each) for each in arguments])
    return ending.value.code or 0, out.getvalue(), err.getvalue()


def fit_file(path, formula, *options):
    code, out, err = run("fit", path, formula, "--json", *options)
    if code:
        raise ValueError(err)
    return json.loads(out)


# A door returns the parameters and their errors, or None for errors if it gives none.


def by_function(model, x, y, **keywords):
    fit = ds.fit(MODELS[model], x, y, **keywords)
    return values(fit), errors(fit)


def by_formula(model, x, y, **keywords):
    fit = ds.fit(f"y ~ {model}", {"x": x, "y": y}, **keywords)
    return values(fit), errors(fit)


def by_curve_fit(model, x, y, init=None, bounds=None, weights=None, missing=None):
    popt, pcov = ds.curve_fit(
        MODELS[model],
        x,
        y,
        p0=init and list(init.values()),
        sigma=None if weights is None else np.power(weights, -0.5),
        bounds=np.transpose(list(bounds.values())) if bounds else (-np.inf, np.inf),
        nan_policy=missing and "omit",
    )
    return popt, np.sqrt(np.diag(pcov))


def by_model_regressor(model, x, y, weights=None, **keywords):
    fit = ds.ModelRegressor(MODELS[model], **keywords).fit(np.c_[x], y, weights).fit_
    return values(fit), errors(fit)


def by_linear_regressor(model, x, y, weights=None, loss="squared"):
    estimator = ds.LinearRegressor(loss=loss.removeprefix("log_")).fit(np.c_[x], y, weights)
    return np.append(estimator.coef_, estimator.intercept_), None


def by_command(model, x, y, init=None, bounds=None, weights=None, **keywords):
    options = [f"--{name}={value}" for name, value in keywords.items()]
    options += [f"--init={name}={value}" for name, value in (init or {}).items()]
    options += [f"--bounds={name}={low}:{high}" for name, (low, high) in (bounds or {}).items()]
    options += [] if weights is None else ["--weights=w"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        pd.DataFrame({"x": x, "y": y, "w": weights}).to_parquet(path)
        result = fit_file(path, f"y ~ {model}", *options)
    return tuple(np.array(list(result[key].values()), float) for key in ("params", "stderr"))


WITH_ERRORS = [by_function, by_formula, by_curve_fit, by_model_regressor, by_command]
DOORS = [*WITH_ERRORS, by_linear_regressor]


def takes(door, model, keywords):
    named = inspect.signature(door).parameters
    if door is by_linear_regressor and model != LINE:
        return False
    if door is by_model_regressor and "missing" in keywords:
        return False
    return "keywords" in named or keywords.keys() <= named.keys()


def exact(model, x, truth, **keywords):
    return model, x, MODELS[model](np.asarray(x, float), *truth), truth, keywords


def doubling(step, first):
    counts = first * 2 ** np.arange(4)
    truth = [np.log(2) / step, np.log(first)]
    return LINE, step * np.arange(4), counts, truth, {"loss": "log_poisson"}


def offset(start, step, **keywords):
    truth = [2 / step, 4 - 2 * start / step]
    return LINE, start + step * np.arange(30), 4 + 2 * np.arange(30), truth, keywords


def bounded(start, low, high, slope):
    return exact("a*x", np.arange(1, 7), [slope], init={"a": start}, bounds={"a": (low, high)})


def gappy(x, y):
    return "a*x", x, y, [2], {"weights": [1, 9, 1, 1], "missing": "drop"}


def weighted(weights):
    x, y = np.arange(4.0), np.array([1.0, 4, 4, 9])
    repeats = np.rint(np.divide(weights, min(weights))).astype(int)
    return LINE, x, y, np.polyfit(x.repeat(repeats), y.repeat(repeats), 1), {"weights": weights}


def by_size(sign):
    t, y = noisy_decay(3000)
    order = np.argsort(sign * t if sign else y)
    truth = scipy.optimize.curve_fit(decay, t, y, xtol=1e-14, ftol=1e-14)[0]
    return "a*exp(-k*x) + c", t[order], y[order], truth, {}


EVEN, GAP = np.linspace(-1, 1, 50), np.nan
KINDS = {
    "unscaled column": [
        exact(LINE, np.arange(100, 2001, 100), [3, 7]),
        exact(LINE, np.geomspace(1e3, 1e9, 12), [-2e-4, 5e4]),
        exact(LINE, np.linspace(1e-9, 8e-9, 9), [4e9, -3]),
    ],
    "large offset": [
        offset(1.8e12, 500),
        offset(1.8e12, 500, loss="huber"),
        offset(2_460_000, 1 / 64),
        offset(-4e15, 1e6, loss="huber"),
    ],
    "units change the stop": [exact("a*x", EVEN, [slope]) for slope in (2e-4, 200, 3e-19)]
    + [exact(LINE, EVEN, [size, size]) for size in (2e-14, 2e14)],
    "overflow on the way": [doubling(2000, 10), doubling(1e7, 3), doubling(-5e4, 10**9)],
    "no starting values": [
        exact("a*exp(-((x - m)/s)**2/2)", np.arange(400, 601, 5), [5, 520, 15]),
        exact("a/(1 + ((x - m)/s)**2)", np.linspace(2.86e9, 2.88e9, 90), [-3e-6, 2.871e9, 8e5]),
        exact("a/(1 + exp(-k*(x - m)))", np.arange(1790, 2021, 10), [4.8e8, 0.021, 1985]),
    ],
    "start on a bound": [
        *(bounded(start, 0, 10, 2) for start in (0, 5, 10)),
        bounded(0, -np.inf, 0, -3e-7),
    ],
    "NaN slope": [
        exact("a*x**b", [0, 1, 4, 9], [2, 0.5]),
        exact("a*sqrt(b*x + x**2)", [0, 1, 4, 9], [2, 3]),
        exact("a/(1 + (x/k)**h)", [0, 1, 3, 10, 30, 100], [90, 8, 0.7]),
    ],
    "no noise": [
        exact("a*exp(-k*x) + c", np.linspace(0, 5, rows), [2.5, 1.3, 0.5]) for rows in (4, 30, 9000)
    ],
    "narrow types": [
        exact("a*x**2", np.array([50, 100, 200, 300], np.int16), [0.5]),
        exact("a*x**2", np.array([50, 100, 200, 250], np.uint8), [0.5]),
        exact("a*x**2", np.array([5e19, 1e20, 2e20], np.float32), [0.5]),
        exact(LINE, np.array([-120, 5, 127], np.int8), [3, 7]),
    ],
    "missing values": [
        gappy([1, 2, 3, 4], [2, GAP, 6, 8]),
        gappy([1, GAP, 3, 4], [2, 99, 6, 8]),
        gappy([GAP, 2, 3, 4], [GAP, 4, 6, GAP]),
    ],
    "scale of weights": [weighted(x) for x in ([1e-4] * 4, [1, 3, 2, 5], [1e12, 3e12, 1e12, 2e12])],
    "sorted rows": [by_size(sign) for sign in (1, -1, 0)],
}


@pytest.mark.parametrize(
    ("door", "case"),
    [
        pytest.param(door, case, id=f"{kind} {number} {door.__name__}")
        for kind, cases in KINDS.items()
        for number, case in enumerate(cases)
        for door in DOORS
        if takes(door, case[0], case[-1])
    ],
)
def test_the_right_parameters(door, case):
    model, x, y, truth, keywords = case
    found = door(model, x, y, **keywords)[0]
    if "/s)**2" in model:  # A width has no sign.
        found[-1] = abs(found[-1])
    assert_allclose(found, truth, rtol=1e-6)


@pytest.mark.parametrize("door", WITH_ERRORS)
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e6, 1), (1e-3, 1e-9)])
def test_best_value_is_zero(door, x_unit, y_unit):
    x, y = x_unit * np.arange(-2, 3), y_unit * np.array([3.1, 2.9, 3, 2.9, 3.1])
    assert_allclose(door(LINE, x, y)[1] / [y_unit / x_unit, y_unit], [0.0365, 0.0516], atol=5e-5)


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
@pytest.mark.parametrize("door", WITH_ERRORS)
@pytest.mark.parametrize("model", ["a*x + 0*b", "a*b*x", "a*exp(b - x)"])
def test_parameter_with_no_effect(door, model):
    x = np.arange(1.0, 9)
    assert not np.isfinite(door(model, x, 2 * x + 0.1 * np.cos(7 * x))[1][1])


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("row", [0, 1, 3])
def test_missing_values_are_an_error(door, row):
    x = np.arange(1.0, 5)
    named = "y contains NaN" if door in (by_model_regressor, by_linear_regressor) else "y is miss"
    with pytest.raises(ValueError, match=named):
        door(LINE, x, np.where(x == row + 1, GAP, 2 * x))


def read_only_map(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize("door", [door for door in DOORS if door is not by_command])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, y, _: (x[:, None], y),
        lambda x, y, _: (x, y[:, None]),
        lambda x, y, _: (x[:, None], y[:, None]),
        lambda x, y, folder: (read_only_map(x, folder), y),
        lambda x, y, _: (x.repeat(3)[::3], np.asfortranarray([y, y])[0]),
        lambda x, y, _: (x[::-1], y[::-1]),
    ],
)
def test_column_vectors_and_layouts(door, arrange, tmp_path):
    x, y = arrange(np.arange(4.0), np.array([1.0, 4, 4, 9]), tmp_path)
    before = np.array(x), np.array(y)
    assert_allclose(door(LINE, x, y)[0], [2.4, 0.9])
    assert_array_equal(x, before[0])
    assert_array_equal(y, before[1])


OWN_MODELS = """
import numpy as np
from scipy.integrate import odeint

def rate(x, A, Ea, R=8.314):
    return A * np.exp(-Ea / (R * (300 + 20 * x)))

def power(x, a, b, *, n=2):
    return a * x**n + b

def flagged(x, a, b, bend=True):
    return a * (np.sqrt(x) if bend else x) + b

def solved(x, a, b):
    return odeint(lambda y, t: -b * y, a, x, rtol=1e-11, atol=1e-11).ravel()

def centred(x, a, b):
    return a * (x - x.mean()) + b

def smoothed(x, a, b):
    return np.convolve(a * np.exp(-b * x), np.ones(9) / 9, "same")
"""


@pytest.mark.parametrize("name", ["rate", "power", "flagged", "solved", "centred", "smoothed"])
def test_constants_in_the_signature_and_models_that_mix_rows(name, tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODELS)
    model = runpy.run_path(str(tmp_path / "own.py"))[name]
    x, truth = np.linspace(0, 5, 5000), (1e7, 5e4) if name == "rate" else (2, 0.5)
    y = model(x, *truth) + np.random.default_rng(0).normal(0, 0.01, len(x))
    expected = scipy.optimize.curve_fit(model, x, y, truth)[0]
    frame = pd.DataFrame({"x": x, "y": y})
    frame.to_csv(tmp_path / "rows.csv")
    command = fit_file(tmp_path / "rows.csv", f"--model={tmp_path}/own.py:{name}", "--target=y")
    for found in (
        values(ds.fit(model, x, y)),
        values(ds.ModelRegressor(model).fit(frame[["x"]], y).fit_),
        ds.curve_fit(model, x, y, truth)[0],
        list(command["params"].values()),
    ):
        assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "function"),
    [
        ("a*b*x", MODELS["a*b*x"]),
        ("a*a*x + b*b", lambda x, a, b: a * a * x + b * b),
        ("a*tanh(b*x)", lambda x, a, b: a * np.tanh(b * x)),
    ],
)
def test_start_at_a_saddle(model, function, monkeypatch):
    monkeypatch.setitem(MODELS, model, function)
    y = function(EVEN, 2, 1.5)
    for door in WITH_ERRORS:
        with warnings.catch_warnings(action="ignore", category=scipy.optimize.OptimizeWarning):
            found = door(model, EVEN, y, init={"a": 0, "b": 0})[0]
        assert_allclose(function(EVEN, *found), y, atol=1e-7)


@pytest.mark.parametrize("rate", [1.05, 1.3, 30])
def test_finite_blow_up(rate, tmp_path):
    y, start = 2 * EVEN + 1, {"a": 0, "b": 0}
    method = ds.SGD(rate, batch_size=50, epochs=250)
    for fit in (
        lambda: by_function(LINE, EVEN, y, init=start, method=method),
        lambda: by_formula(LINE, EVEN, y, init=start, method=method),
        lambda: by_model_regressor(LINE, EVEN, y, init=start, method=method),
        lambda: ds.LinearRegressor(method=ds.SGD(2 * rate, batch_size=50, epochs=250)).fit(
            np.c_[EVEN], y
        ),
    ):
        with pytest.raises(ds.FitError, match=r"(?i)lower"):
            fit()
    options = {"learning-rate": rate, "batch-size": 50, "epochs": 250}
    with pytest.raises(ValueError, match=r"(?i)lower"):
        by_command(LINE, EVEN, y, init=start, method="sgd", **options)


def classified(x, labels, new, folder):
    """The command's JSON, and from each door the classes and the last class's probability."""
    rows, saved, out = folder / "rows.csv", folder / "saved.fit", folder / "out.csv"
    pd.DataFrame({"x": x, "y": labels}).to_csv(rows)
    pd.DataFrame({"x": new}).to_csv(folder / "new.csv")
    report = fit_file(rows, "y ~ linear(x)", "--loss=logit", "--save", saved)
    assert run("predict", saved, folder / "new.csv", "-o", out)[0] == 0
    table = pd.read_csv(out)
    fit = ds.fit("y ~ linear(x)", {"x": x, "y": labels}, loss="logit")
    estimator = ds.LinearClassifier(alpha=0).fit(np.c_[x], labels)
    chances = estimator.predict_proba(np.c_[new])
    assert_allclose([chances.sum(1), table.iloc[:, -2:].sum(axis=1)], 1)
    return report, [
        (table["class"].tolist(), table.iloc[:, -1]),
        (fit.classify({"x": new}).tolist(), fit.probability({"x": new})),
        (estimator.predict(np.c_[new]).tolist(), chances[:, 1]),
    ]


@pytest.mark.filterwarnings("ignore::downslope.UnboundedWarning")
@pytest.mark.parametrize("x", [[-2, -1, 1, 2], [1e-8, 2e-8, 3e-8, 4e-8], [1990, 1999, 2000, 2024]])
def test_separable_classes(x, tmp_path):
    report, answers = classified(x, [0, 0, 1, 1], x, tmp_path)
    assert (report["status"], set(report["stderr"].values())) == ("unbounded", {None})
    assert [classes for classes, _ in answers] == [[0, 0, 1, 1]] * 3


@pytest.mark.parametrize("pair", [(0, 1), (-1, 1), (False, True), (3, 7), ("no", "yes")])
def test_labels_sorted_by_class_and_extreme_scores(pair, tmp_path):
    rng = np.random.default_rng(0)
    later = np.arange(3000) >= 2000
    x, new = rng.normal(size=3000) + later, [-1e6, -800, 0.3, 800, 1e300]
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(np.c_[x], later)
    for classes, chances in classified(x, np.array(pair)[1 * later], new, tmp_path)[1]:
        assert classes == [pair[0]] * 3 + [pair[1]] * 2
        assert_allclose(chances, reference.predict_proba(np.c_[new])[:, 1], atol=1e-6)


ESTIMATORS = [
    ds.LinearRegressor(),
    ds.LinearClassifier(),
    ds.KMeans(2),
    ds.MLPRegressor(hidden_layer_sizes=(3,)),
    ds.MLPClassifier(hidden_layer_sizes=(3,)),
    ds.ModelRegressor(lambda u, v, a, b: a * u + b * v),
]
FRAME = pd.DataFrame({"u": EVEN, "v": 100 * np.cos(9 * EVEN)})
FLAGS = 1 * (EVEN + np.sin(40 * EVEN) > 0)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda each: type(each).__name__)
def test_pickling_and_changed_columns(estimator):
    fitted = clone(estimator).fit(FRAME, FLAGS)
    expected = fitted.predict(FRAME)
    copy = pickle.loads(cloudpickle.dumps(fitted))  # As joblib sends it to a worker.
    assert_array_equal(copy.predict(FRAME), expected)
    with pytest.raises(ValueError, match=r"\bv\b"):
        copy.predict(FRAME[["u"]])
    for changed in (FRAME[["v", "u"]], FRAME.assign(w=1.0)):
        if isinstance(estimator, ds.ModelRegressor):
            assert_array_equal(copy.predict(changed), expected)
        else:
            with pytest.raises(ValueError, match="feature names"):
                copy.predict(changed)


@pytest.mark.parametrize("estimator", ESTIMATORS[:3], ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_wide_sparse_data(estimator, index):
    rng, width = np.random.default_rng(0), 1_000_000
    places = np.sort(rng.integers(0, width, (100, 5)), 1).ravel().astype(index)
    X = scipy.sparse.csr_array((np.ones(500), places, np.arange(0, 501, 5, index)), (100, width))
    tracemalloc.start()
    fitted = clone(estimator).fit(X, np.arange(100) % 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40 * 8 * width  # The dense matrix would take 100 numbers for each column.
    assert set(np.rint(fitted.predict(X))) == {0, 1}


@pytest.mark.parametrize("method", ["auto", "adam", "rmsprop"])
def test_threads_in_the_command(method, tmp_path):
    t, y = noisy_decay(300_000)
    pd.DataFrame({"t": t, "y": y}).to_parquet(tmp_path / "rows.parquet")
    options = [f"--method={method}", *["--batch-size=300000", "--epochs=2"] * (method != "auto")]
    found = [
        fit_file(tmp_path / "rows.parquet", "y ~ a*exp(-k*t) + c", *options, "--threads", threads)
        for threads in (1, 2, 4)
    ]
    assert found[0]["params"] == found[1]["params"] == found[2]["params"]


def test_ctrl_c_in_the_command(tmp_path):
    pd.DataFrame({"x": EVEN, "y": 2 * EVEN}).to_csv(tmp_path / "rows.csv")
    saved = tmp_path / "run.fit"
    command = [sys.executable, "-m", "downslope", "fit", tmp_path / "rows.csv", "y ~ a*x"]
    command += ["--method=adam", "--epochs=1000000000000", "--checkpoint", saved]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not saved.exists() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.wait(5) == 130
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()
    assert ds.load(saved).status == "running"


def whole_numbers_then(last, folder):
    rows = "".join(f"{i % 7},{i % 5}\n" for i in range(50_000))
    (folder / "rows.csv").write_text(f"t,T\n{rows}{last}\n")
    return folder / "rows.csv"


FILE_DOORS = [lambda *args: ds.fit(*args[::-1]).params, lambda *args: fit_file(*args)["params"]]


@pytest.mark.parametrize("door", FILE_DOORS)
@pytest.mark.parametrize("last", ["1.5,2.7", "3e2,-0.25", "5000000000,1"])
def test_type_changes_late_in_a_file(door, last, tmp_path):
    path = whole_numbers_then(last, tmp_path)
    t, T = np.loadtxt(path, delimiter=",", skiprows=1).T
    assert door(path, "T ~ a*t")["a"] == pytest.approx(t @ T / (t @ t), rel=1e-9)


@pytest.mark.parametrize("door", FILE_DOORS)
@pytest.mark.parametrize("last", ["NA,1", "#DIV/0!,1", "s,K", "1", "1,2,3", "1,2,3,4"])
def test_text_or_a_ragged_row_names_its_line(door, last, tmp_path):
    with pytest.raises(ValueError, match=r"(?i)line 50,?002"):
        door(whole_numbers_then(last, tmp_path), "T ~ linear(t)")
