import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import downslope as ds
from downslope.api import study_runs
from downslope.native.jit import MachineCode

X = np.linspace(-1, 2, 90)
Y = 2 * X + 1 + np.random.default_rng(0).normal(0, 0.2, len(X))
BOX = ds.Box(a=(1.9, 2.1), b=(0.9, 1.1))
COLUMNS = ["learning_rate", "batch_size", "seed", "steps", "passes", "seconds", "loss", "status"]


def line(x, a, b):
    return a * x + b


@pytest.fixture(scope="module")
def problem():
    return ds.Problem(line, X, Y, init={"a": -1, "b": 4})


def alone(problem, method, seed):
    try:
        fit = problem.fit(method, seed=seed, errors=None)
    except ds.FitError as error:
        return error.fit.steps, error.fit.passes, np.inf, "diverged"
    return fit.steps, fit.passes, fit.loss, fit.status


def outcomes(study):
    return list(zip(*(study.table[x] for x in ("steps", "passes", "loss", "status")), strict=True))


def test_the_table_keeps_the_order_given(problem):
    table = ds.study(problem, ds.SGD(1, steps=5), [0.2, 0.1], [30, 7], repeats=2, seed=4).table
    assert list(table) == COLUMNS
    assert table["learning_rate"].tolist() == [0.2] * 4 + [0.1] * 4
    assert table["batch_size"].tolist() == [30, 30, 7, 7] * 2
    assert table["seed"].tolist() == [4, 5] * 4
    assert (table["seconds"] > 0).all()


def test_full_batches_match_a_numpy_loop(problem):
    table = ds.study(problem, ds.SGD(1, steps=25), [0.01, 0.3], [90]).table
    design = np.c_[X, np.ones(90)]
    for rate, loss in zip(table["learning_rate"], table["loss"], strict=True):
        w = np.array([-1.0, 4])
        for _ in range(25):
            w -= rate * 2 * design.T @ (design @ w - Y) / 90
        assert loss == pytest.approx(np.mean((design @ w - Y) ** 2), rel=1e-12)


@settings(max_examples=60)
@given(
    rule=st.sampled_from([ds.SGD, ds.Adam]),
    rates=st.lists(st.floats(1e-3, 3), min_size=1, max_size=3),
    batches=st.lists(st.sampled_from([1, 7, 45, 90, 500]), min_size=1, max_size=2),
    sampling=st.sampled_from(["shuffle", "replace", "sequential"]),
    steps=st.sampled_from([0, 1, 40, 3000]),
    more=st.sampled_from([{}, {"stop": BOX}, {"average": True}, {"stop": ds.GradientNorm(0.1)}]),
)
def test_each_run_is_the_fit_alone_to_the_bit(problem, rule, rates, batches, sampling, steps, more):
    keywords = {"sampling": sampling, "steps": steps, **more}
    study = ds.study(problem, rule(1, **keywords), rates, batches, repeats=2)
    methods = [rule(rate, batch_size=batch, **keywords) for rate in rates for batch in batches]
    assert outcomes(study) == [alone(problem, x, seed) for x in methods for seed in (0, 1)]
    assert [fit.steps for fit in study.fits] == study.table["steps"].tolist()


@pytest.mark.parametrize("options", [{}, {"engine": "numpy"}, {"penalty": ds.L1(0.1, on="a")}])
def test_searched_starts_and_other_options(options):
    problem = ds.Problem(line, X, Y, **options)
    study = ds.study(problem, ds.SGD(1, batch_size=2, steps=3), [0.01, 0.001])
    methods = [ds.SGD(rate, batch_size=2, steps=3) for rate in (0.01, 0.001)]
    assert outcomes(study) == [alone(problem, method, 0) for method in methods]


def test_threads_change_no_bit(problem, monkeypatch):
    monkeypatch.setattr(study_runs, "_PATIENCE", 0)
    monkeypatch.setattr(study_runs, "_SLOW_SECONDS", 0)
    method = ds.Adam(stop=ds.Plateau(3, validation=0.2), epochs=30)
    runs = [ds.study(problem, method, [0.1, 1], [5, 30], 2, threads=n) for n in (1, 2, 4)]
    assert outcomes(runs[0]) == outcomes(runs[1]) == outcomes(runs[2])


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_ends_runs_on_threads(problem, monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    monkeypatch.setattr(study_runs, "_PATIENCE", 0)
    monkeypatch.setattr(study_runs, "_SLOW_SECONDS", 0)
    method, before = ds.SGD(1, steps=10**8, stop=BOX), set(threading.enumerate())
    ds.study(problem, method, [0.1])
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):  # The first diverges; the others would take long.
        ds.study(problem, method, [9, 1e-300, 1e-300], threads=2)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


def test_a_long_study_shows_a_bar_only_on_request_when_piped(problem, monkeypatch, capsys):
    monkeypatch.setattr("downslope.api.progress.PATIENCE", 0)
    method = ds.SGD(0.1, stop=ds.Plateau())
    ds.study(problem, method, [0.1, 0.2])
    assert capsys.readouterr() == ("", "")
    ds.study(problem, method, [0.1, 0.2], progress=True)
    assert "50%" in capsys.readouterr().err


def test_a_method_compiles_once(problem, monkeypatch):
    method = ds.RMSProp(decay=0.8765, steps=10)
    ds.study(problem, method, [0.1], [10])
    monkeypatch.setattr(MachineCode, "__init__", lambda *_: pytest.fail("It compiled again."))
    assert len(ds.study(problem, method, [0.2, 0.3, 1e9], [5, 20], repeats=2).fits) == 12


def test_divergence_is_recorded_and_never_best(problem):
    study = ds.study(problem, ds.SGD(1, steps=100), [5, 0.001, 0.1], [90])
    assert study.table["status"].tolist() == ["diverged", "budget", "budget"]
    assert study.best["learning_rate"] == 0.1
    assert problem.fit(study.best_method).loss == study.best["loss"]
    assert str(study).startswith("Best: learning rate 0.1, batch size 90. It ended with the lowest")
    hopeless = ds.study(problem, ds.SGD(1, steps=100), [5, 50])
    assert hopeless.best is None
    assert "Every setting diverged" in str(hopeless)


def test_with_a_target_the_best_reaches_it_with_least_work(problem):
    study = ds.study(problem, ds.SGD(1, steps=300, stop=BOX), [1e-5, 0.05], [90, 9], repeats=3)
    assert (study.best["learning_rate"], study.best["batch_size"]) == (0.05, 9)


def test_several_methods_and_samplings(problem):
    methods = [ds.SGD(0.1, steps=9), ds.SGD(0.1, momentum=0.5, steps=9), ds.Adam(0.2, steps=9)]
    study = ds.study(problem, methods, samplings=["shuffle", "replace"])
    assert study.table["method"][::2].tolist() == ["SGD, momentum 0", "SGD, momentum 0.5", "Adam"]
    assert study.table["sampling"].tolist() == ["shuffle", "replace"] * 3
    assert outcomes(study)[-1] == alone(problem, ds.Adam(0.2, steps=9, sampling="replace"), 0)
    assert methods[2].sampling == "shuffle"


@pytest.mark.parametrize(("scaling", "factors"), [("linear", [9, 90]), ("sqrt", [3, 90**0.5])])
def test_rates_scale_with_the_rows_in_a_batch(problem, scaling, factors):
    study = ds.study(problem, ds.SGD(1, steps=9), [0.001], [9, 1000], scale_rate=scaling)
    pairs = zip(factors, (9, 90), strict=True)
    methods = [ds.SGD(0.001 * factor, batch_size=batch, steps=9) for factor, batch in pairs]
    assert outcomes(study) == [alone(problem, method, 0) for method in methods]
    assert study.table["learning_rate"].tolist() == [0.001, 0.001]
    assert "multiplied by" in str(study)


def test_a_schedule_keeps_its_shape(problem):
    def method(rate):
        return ds.SGD(ds.WarmUp(ds.Cosine(rate, 20), 5), steps=20)

    study = ds.study(problem, method(1), [0.1, 0.2])
    assert outcomes(study) == [alone(problem, method(rate), 0) for rate in (0.1, 0.2)]


def test_a_run_can_be_saved_and_resumed(tmp_path):
    table = {"x": X, "y": Y}
    problem = ds.Problem("y ~ a*x + b", table, init={"a": 0, "b": 0})
    ds.study(problem, ds.Adam(epochs=2), [0.1]).fits[0].save(tmp_path / "run")
    resumed = ds.load(tmp_path / "run").resume(table, epochs=2)
    assert resumed.params == problem.fit(ds.Adam(0.1, epochs=4)).params


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"learning_rates": []}, "learning_rates is empty"),
        ({"learning_rates": [0.1, -1]}, "positive number"),
        ({"batch_sizes": [2.5]}, "whole number"),
        ({"samplings": "shufle"}, "Did you mean 'shuffle'"),
        ({"repeats": 0}, "repeats must be"),
        ({"seed": -1}, "seed must be"),
        ({"threads": 0}, "threads must be"),
        ({"scale_rate": "square"}, "scale_rate"),
        ({"method": ds.Auto()}, "hand-set"),
        ({"method": ds.SGD(lambda step: 0.1), "learning_rates": [1]}, "is a function"),
    ],
)
def test_bad_settings(problem, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ds.study(problem, **{"method": ds.SGD(0.1)} | keywords)
