"""Each fit gives what `ds.fit` gives on the same rows, however the rows are divided."""

import signal
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given, settings, strategies as st
from scipy.optimize import curve_fit

import downslope as ds
from downslope.api import progress
from downslope.api.many import problems
from downslope.api.many.spans import fit_spans
from downslope.methods.many import Jobs

START = {"a": 20.0, "k": 1.0, "c": 3.0}
FORMULA = "y ~ a*exp(-k*t) + c"


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def opaque(t, a, k, c):
    return a * np.exp(-k * np.require(t)) + c


def cumulative(t, a, k, c):
    return decay(t, a, k, c) + 1e-3 * np.cumsum(t)


def relative(t, a, k, c):
    return a * np.exp(-k * 5 * t / t.max()) + c


def assert_same(fits, key, fit, rtol=1e-5):
    at, own = fits.keys.index(key), fits[key]
    assert np.ravel(fits.status)[at] == own.status == fit.status
    assert np.ravel(fits.rows)[at] == own.rows == fit.rows
    assert own.dropped == fit.dropped
    np.testing.assert_allclose([np.ravel(fits.loss)[at], own.loss], fit.loss, rtol, 1e-12)
    np.testing.assert_allclose(own.chi_square or 0, fit.chi_square or 0, rtol)
    for member in ("params", "stderr"):
        for name, expected in getattr(fit, member).items():
            together = np.reshape(getattr(fits, member)[name], (len(fits), *np.shape(expected)))
            for found in (together[at], getattr(own, member)[name]):
                np.testing.assert_allclose(found, expected, rtol, 1e-7, err_msg=f"{member} {name}")


def assert_like_a_loop(model, frame, y=None, **keywords):
    fits = ds.fit_each(model, frame, y, by="run", **keywords)
    assert fits.keys == sorted(set(frame["run"]))
    for key, rows in frame.groupby("run"):
        assert_same(fits, key, ds.fit(model, rows, y, **keywords))
    return fits


def test_an_image_agrees_with_scipy(cube):
    t, _, y = cube
    fits = ds.fit_each(decay, t, y, init=START)
    for pixel in np.ndindex(3, 4):
        values, covariance = curve_fit(decay, t, y[pixel], list(START.values()), xtol=1e-12)
        np.testing.assert_allclose([x[pixel] for x in fits.params.values()], values, 1e-6)
        errors = [x[pixel] for x in fits.stderr.values()]
        np.testing.assert_allclose(errors, np.sqrt(covariance.diagonal()), 1e-4)


@pytest.mark.parametrize(
    "keywords",
    [
        {"init": None},
        {"init": {"k": 1.0}},
        {"weights": "w", "sigma": 0.3},
        {"loss": "poisson", "y": "count"},
        {"loss": ds.Huber(0.3)},
        {"loss": lambda prediction, y: np.log1p((prediction - y) ** 2)},
        {"errors": "sandwich"},
        {"errors": None},
        {"penalty": ds.L2(0.01, on="a")},
        {"penalty": [ds.L1(5.0, on="c"), lambda k: (k - 1) ** 2]},
        {"bounds": {"k": (0.75, None)}},
        {"fixed": {"c": 4.0}, "init": {"a": 20.0, "k": 1.0}},
        {"fixed": START, "init": None},
        {"method": ds.Adam(0.01, epochs=20), "seed": 3},
        {"engine": "numpy"},
        {"gradient": "finite"},
    ],
    ids=" ".join,
)
def test_keywords_mean_what_they_do_in_fit(plates, keywords):
    assert_like_a_loop(decay, plates, **({"y": "y", "init": START} | keywords))


@pytest.mark.parametrize("model", [opaque, cumulative, relative])
def test_models_that_are_opaque_or_use_all_their_rows(plates, model):
    plates.loc[3, "y"] = np.nan
    fits = assert_like_a_loop(model, plates, "y", init=START, missing="drop")
    predicted = fits.predict(plates)
    for key, rows in plates.groupby("run"):
        np.testing.assert_allclose(predicted[rows.index], fits[key].predict(rows))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(6, 40), min_size=1, max_size=5),
    seed=st.integers(0, 1000),
    weighing=st.sampled_from([{}, {"weights": "w"}, {"sigma": "s"}]),
    bounded=st.booleans(),
)
def test_any_groups_give_what_fit_gives(sizes, seed, weighing, bounded):
    rng = np.random.default_rng(seed)
    run = rng.permutation(np.repeat(np.arange(len(sizes)) * 7 - 3, sizes))
    t = rng.uniform(0, 5, len(run))
    y = decay(t, 20, 1 + 0.01 * run, 4) + rng.normal(0, 0.01, len(t))
    w, s = rng.uniform(0.5, 2, (2, len(t)))
    y[0], w[1] = np.nan, 0
    frame = pd.DataFrame({"run": run, "t": t, "y": y, "w": w, "s": s})
    bounds = {"c": (None, 4.0)} if bounded else None
    assert_like_a_loop(FORMULA, frame, init=START, missing="drop", bounds=bounds, **weighing)


def test_classes_and_levels_are_those_of_all_the_groups(plates):
    rng = np.random.default_rng(2)
    plates["dose"] = rng.choice(["low", "high"], len(plates))
    plates["month"] = rng.choice([3, 11], len(plates))
    plates["alive"] = rng.choice(["no", "yes"], len(plates))
    assert_like_a_loop("alive ~ linear(t)", plates, loss="logit")
    assert_like_a_loop("y ~ linear(t, dose)", plates)
    assert_like_a_loop("y ~ a[month]*exp(-k*t) + c", plates, init={"k": 1.0})
    plates.loc[plates["run"] == "run 3", "month"] = 11
    fits = ds.fit_each("y ~ a[month]*exp(-k*t) + c", plates, by="run", init={"k": 1.0})
    alone = ds.fit(FORMULA, plates[plates["run"] == "run 3"])
    np.testing.assert_allclose(fits.params["a"][3], [np.nan, alone.params["a"]], 1e-6)
    assert np.isfinite(fits.predict(plates)).all()


def test_each_fit_has_its_own_knots(plates, tmp_path):
    fits = assert_like_a_loop("y ~ linear(spline(t, 3))", plates)
    fits.save(tmp_path / "splines.fit")
    predicted = ds.load(tmp_path / "splines.fit").predict(plates)
    for _, rows in plates.groupby("run"):
        alone = ds.fit("y ~ linear(spline(t, 3))", rows)
        np.testing.assert_allclose(predicted[rows.index], alone.predict(rows))


def test_the_rest_of_the_columns_leaves_out_the_groups(plates):
    fits = ds.fit_each("y ~ linear(...)", plates[["run", "t", "y"]], by="run")
    assert list(fits.params) == ["intercept", "t"]


def test_values_for_each_fit(plates):
    keys, c = [f"run {i}" for i in range(5)], np.linspace(3.8, 4.2, 5)
    low = np.array([0.65, 0.1, 0.85, 0.1, 0.1])
    for form in (np.array, list, lambda x: pd.Series(x, keys)[::-1]):
        init = {"a": form(np.array([20, np.nan, 30, 35, 40]))}
        bounds = {"k": (form(low), None)}
        fits = ds.fit_each(
            FORMULA, plates, by="run", init=init, fixed={"c": form(c)}, bounds=bounds
        )
        for at, (key, rows) in enumerate(plates.groupby("run")):
            own = {"fixed": {"c": c[at]}, "bounds": {"k": (low[at], None)}}
            fit = ds.fit(FORMULA, rows, **own)
            assert_same(fits, key, fit)
            np.testing.assert_allclose(fits.predict(plates)[rows.index], fit.predict(rows), 1e-6)
    fits = ds.fit_each(FORMULA, plates, by="run", bounds={"k": {"run 0": (0.9, 2)}})
    assert fits.params["k"][0] == 0.9 > fits.params["k"][1]


def test_a_fixed_value_that_the_function_needs_as_a_number(plates):
    def series(t, a, n):
        return a * sum(t**power for power in range(int(n)))

    n = np.array([1.0, 2, 3, 1, 2])
    fits = ds.fit_each(series, plates, "y", by="run", fixed={"n": n})
    for at, (key, rows) in enumerate(plates.groupby("run")):
        fit = ds.fit(series, rows, "y", fixed={"n": n[at]})
        assert_same(fits, key, fit)
        np.testing.assert_allclose(fits.predict(plates)[rows.index], fit.predict(rows))


def test_an_array_parameter_as_long_as_the_number_of_fits(cube):
    t, _, y = cube
    fits = ds.fit_each(
        lambda t, w: w[0] + w[1] * t + w[2] * t**2, t, y[:, 0], init={"w": np.zeros(3)}
    )
    np.testing.assert_allclose(fits.params["w"], np.polyfit(t, y[:, 0].T, 2)[::-1].T, 1e-7)


def test_trouble_stays_with_its_own_fit(plates):
    clean = ds.fit_each(FORMULA, plates, by="run", init=START, weights="w")
    row = int(np.flatnonzero(plates["run"] == "run 1")[2])
    troubled = {
        "all missing": ({"y": np.nan}, 9, "Every row has a missing value"),
        "infinite": ({"y": np.inf}, 9, "y is infinite at row"),
        "negative": ({"w": -1.0}, 9, "w must not be negative"),
        "short": ({}, 2, "too few rows: 2 for 3"),
        "weightless": ({"w": 0.0}, 9, "weights are all zero"),
    }
    more = [plates[:rows].assign(run=key, **values) for key, (values, rows, _) in troubled.items()]
    frame = pd.concat([plates, *more], ignore_index=True)
    frame.loc[row, "t"] = np.nan
    fits = ds.fit_each(FORMULA, frame, by="run", init=START, weights="w")
    assert str(fits).startswith("4 converged, 6 failed")
    assert f"t is missing (NaN) at row {row}." in fits.reasons["run 1"]
    for key, (_, _, reason) in troubled.items():
        assert reason in fits.reasons[key]
        assert fits[key].status == "failed"
        assert reason in str(fits[key])
    failed = fits.status == "failed"
    assert np.isnan([fits.params["k"][failed], fits.stderr["k"][failed], fits.loss[failed]]).all()
    np.testing.assert_array_equal(fits.params["k"][~failed], clean.params["k"][[0, 2, 3, 4]])


def test_no_minimum_and_errors_of_the_model_are_reasons(cube):
    t, _, y = cube
    fits = ds.fit_each(decay, t, y, init=START, method=ds.Auto(steps=1))
    assert "still falling" in fits.reasons[0, 0]

    def touchy(t, a):
        if np.require(t).max() > 100:
            raise RuntimeError("out of range")
        return a * t

    fits = ds.fit_each(touchy, np.array([t * 100, t, t]), y[:, 0])
    assert fits.status.tolist() == ["failed", "converged", "converged"]
    assert "out of range" in fits.reasons[0]


def test_a_trace_that_is_wrong_at_some_solution_is_not_used(plates):
    def sly(t, a):
        return a * t * (2 if isinstance(a, float) and a > 3 else 1)

    plates["y"] = plates["t"] * np.array([1.0, 2, 10, 2, 1])[plates["number"]]
    fits = ds.fit_each(sly, plates, "y", by="run", init={"a": 1.0})
    for key, rows in plates.groupby("run"):
        np.testing.assert_allclose(fits[key].params["a"], ds.fit(sly, rows, "y").params["a"])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"by": "rum"}, ValueError, "by names 'rum', which is not a column"),
        ({}, TypeError, "give by="),
        ({"by": "run", "wieghts": "w"}, TypeError, "Did you mean 'weights'"),
        ({"by": "run", "init": {"kk": 1}}, ValueError, "kk"),
        ({"by": "run", "weights": np.ones(3)}, ValueError, "weights has 3 rows"),
        ({"by": "run", "init": {"k": [1, 2]}}, ValueError, r"for each fit needs \(5,\)"),
        ({"by": "run", "method": "adam"}, TypeError, "method must be"),
        ({"by": "run", "threads": 0}, ValueError, "threads must be"),
        ({"by": "run", "checkpoint": "x"}, TypeError, "no checkpoint"),
        ({"by": [np.nan] + [1] * 94}, ValueError, "missing at row 0.*drop"),
    ],
)
def test_a_mistake_in_the_call_is_an_error(plates, keywords, error, message):
    with pytest.raises(error, match=message):
        ds.fit_each(FORMULA, plates, **keywords)


def test_groups_from_other_tables_and_from_files(plates, tmp_path):
    expected = ds.fit_each(FORMULA, plates, by="run", init=START).params["k"]
    plates["day"] = pd.Timestamp("2024-01-30") + pd.to_timedelta(plates["number"], "D")
    plates["half"], plates["rest"] = plates["number"] // 3, plates["number"] % 3
    plates.to_csv(tmp_path / "all.csv", index=False)
    plates.to_parquet(tmp_path / "all.parquet")
    for key, rows in plates.groupby("run"):
        rows[["t", "y"]].to_csv(tmp_path / f"{key}.csv", index=False)
    for data, by in [
        (pl.from_pandas(plates), "number"),
        (plates.set_index("run"), "run"),
        (plates, ["half", "rest"]),
        (plates, plates["number"].to_numpy()),
        (tmp_path / "all.csv", "run"),
        (str(tmp_path / "run*.csv"), "file"),
        (plates, "day"),
        (tmp_path / "all.parquet", "day"),
    ]:
        fits = ds.fit_each(FORMULA, data, by=by, init=START)
        np.testing.assert_allclose(fits.params["k"], expected, 1e-9)
        if isinstance(by, str) and by == "day":
            assert str(fits.keys[0]) == "2024-01-30"
            assert fits[pd.Timestamp("2024-01-31")].params["k"] == fits.params["k"][1]
    assert ds.fit_each(FORMULA, plates, by=["half", "rest"]).keys[3:] == [(1, 0), (1, 1)]
    fits = ds.fit_each(decay, plates["t"], plates["y"], by=plates["run"], init=START)
    np.testing.assert_allclose(fits.params["k"], expected, 1e-9)


def test_arrays_in_any_layout(cube, tmp_path):
    t, _, y = cube
    sigma = np.random.default_rng(0).uniform(0.5, 2, y.shape)
    expected = ds.fit_each(decay, t, y, sigma=sigma, init=START)
    assert_same(expected, (2, 1), ds.fit(decay, t, y[2, 1], sigma=sigma[2, 1], init=START))
    np.save(tmp_path / "y.npy", y)
    first = [np.moveaxis(each, -1, 0) for each in (y, sigma, np.broadcast_to(t, y.shape))]
    for fits in [
        ds.fit_each(decay, t, first[0].copy(), axis=0, sigma=first[1], init=START),
        ds.fit_each(decay, first[2], first[0], axis=0, sigma=first[1], init=START),
        ds.fit_each(decay, t[None, None], y.tolist(), sigma=sigma, init=START),
        ds.fit_each(decay, t, np.load(tmp_path / "y.npy", "r"), sigma=sigma, init=START),
        ds.fit_each(decay, t, da.from_array(y, (2, 3, 10)), sigma=sigma, init=START),
        ds.fit_each(FORMULA, {"t": t, "y": y, "s": sigma}, sigma="s", init=START),
        ds.fit_each(decay, pd.DataFrame({"t": t}), y, sigma=sigma, init=START),
    ]:
        np.testing.assert_array_equal(fits.params["k"], expected.params["k"])
        np.testing.assert_array_equal(fits.stderr["k"], expected.stderr["k"])
        assert fits[2, 1].objective.rows.count == 25
    with pytest.raises(ValueError, match=r"shape \(24,\), but y has shape \(3, 4, 25\)"):
        ds.fit_each(decay, t[1:], y)


def test_masked_pixels_and_dask_blocks_of_them(cube):
    t, k, y = cube
    y[:2, :2], y[2, 3, 5] = np.nan, np.nan
    for each in (y, np.ma.masked_invalid(y), da.from_array(y, (2, 2, 25))):
        fits = ds.fit_each(decay, t, each, missing="drop", init={"k": k}, fixed={"c": 4 + 0 * k})
        assert (fits.status == "failed").sum() == 4
        assert_same(fits, (2, 3), ds.fit(decay, t, y[2, 3], missing="drop", fixed={"c": 4}))


def test_xarray_results_are_labelled_like_y(cube):
    t, k, y = cube
    coords = {"row": ["a", "b", "c"], "x": [10.0, 20, 30, 40], "t": t}
    array = xr.DataArray(y, coords, name="y").transpose("row", "t", "x")
    start = xr.DataArray(k, {"row": coords["row"], "x": coords["x"]}).T[::-1]
    expected = ds.fit_each(decay, t, y, init=START | {"k": k}).params["k"]
    for model, data, target in [
        (decay, array["t"], array),
        (decay, "t", array.chunk({"x": 2})),
        (FORMULA, array.to_dataset(), None),
        (FORMULA, array, None),
    ]:
        fits = ds.fit_each(model, data, target, axis="t", init=START | {"k": start})
        xr.testing.assert_equal(fits.params["k"], start.T[:, ::-1].copy(data=expected))
    assert fits[{"row": "b", "x": 30}].params["k"] == fits["b", 2].params["k"] == expected[1, 2]
    xr.testing.assert_allclose(fits.predict(array["t"]), array, atol=0.2)


def test_results_do_not_depend_on_threads(monkeypatch):
    monkeypatch.setattr(problems, "BLOCK_ROWS", 1000)
    rng, t = np.random.default_rng(0), np.linspace(0, 5, 20)
    y = decay(t, 20, rng.uniform(0.5, 2, (300, 1)), 4) + rng.normal(0, 0.1, (300, 20))
    one, four = (ds.fit_each(decay, t, y, init=START, threads=n) for n in (1, 4))
    for name in START:
        np.testing.assert_array_equal(one.params[name], four.params[name])
        np.testing.assert_array_equal(one.stderr[name], four.stderr[name])


def test_memory_is_the_results_and_a_block(cube, monkeypatch):
    monkeypatch.setattr(problems, "BLOCK_ROWS", 20_000)
    t = np.linspace(0, 5, 1000)
    y = np.broadcast_to(decay(t, 21, 1.1, 4) + 0.01 * np.cos(99 * t), (3000, 1000))
    ds.fit_each(decay, t, y[:2], init=START)
    tracemalloc.start()
    ds.fit_each(decay, t, y, init=START, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.size * 8 / 8


def test_the_bar_counts_fits_and_ctrl_c_ends_the_call(cube, capsys, monkeypatch):
    t, _, y = cube
    monkeypatch.setattr(progress, "PATIENCE", 0.0)
    ds.fit_each(decay, t, y, init=START, progress=True)
    assert "12 of 12 fits" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        ds.fit_each(decay, t, y, callback=lambda fit: signal.raise_signal(signal.SIGINT))


@pytest.mark.parametrize("keywords", [{}, {"errors": "sandwich"}])
def test_spans_of_one_objective(plates, keywords):
    whole = ds.fit(FORMULA, plates, sigma="w", **keywords)
    spans = np.array([[0, 50], [20, 95], [0, 95]])
    starts = np.tile(whole.result.solution.theta, (3, 1))
    low, high = np.full((3, 3), -np.inf), np.full((3, 3), np.inf)
    starts[2, 1] = low[2, 1] = high[2, 1] = 0.7

    def jobs_for(fits):
        return Jobs(whole.objective, spans[fits], starts[fits], low[fits], high[fits])

    fits = fit_spans(jobs_for, 3, whole.setup, ds.Fit, block=2)
    assert_same(fits, 1, ds.fit(FORMULA, plates[20:], sigma="w", **keywords))
    assert_same(fits, 2, ds.fit(FORMULA, plates, sigma="w", fixed={"k": 0.7}, **keywords))


def test_every_parameter_may_be_fixed_for_each_fit():
    x, b = np.arange(5.0), np.arange(1.0, 4)
    fits = ds.fit_each(lambda x, b: b * x, x, np.outer(b, x) + 2, fixed={"b": b})
    assert fits.loss == pytest.approx([4, 4, 4])
