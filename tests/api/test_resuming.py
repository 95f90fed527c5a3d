"""A run that is saved, interrupted or killed goes on to the same bits as one that was not."""

import copy
import pickle
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

import downslope as ds

rng = np.random.default_rng(0)
x = rng.uniform(0, 4, 203)
y = 3 * np.exp(-0.7 * x) + rng.normal(0, 0.05, 203)
START = {"a": 1.0, "k": 1.0}


def decay(x, a, k):
    return a * np.exp(-k * x)


class Signs(ds.Descent):
    def init(self, params):
        return (np.zeros_like(params),)

    def update(self, params, gradient, state, rate, step):
        mean = 0.9 * state[0] + gradient
        return params - rate * np.sign(mean), (mean,)


METHODS = {
    "momentum": partial(ds.SGD, 0.02, momentum=0.9, nesterov=True),
    "schedule": partial(ds.Adam, ds.WarmUp(ds.Cosine(0.1, 70), 5), sampling="replace"),
    "average": partial(ds.RMSProp, 0.01, average=20, batch_size=7),
    "one row": partial(ds.AdaGrad, 0.1, batch_size=1, sampling="blocks"),
    "plateau": partial(ds.SGD, 0.5, stop=ds.Plateau(7, validation=0.2, tolerance=0.9)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fit"


def fitted(method, **keywords):
    return ds.fit(decay, x, y, init=START, method=method, seed=3, **keywords)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_five_epochs_and_five_more_are_ten(method, path):
    limits = {"penalty": ds.L2(0.01, on="k"), "bounds": {"a": (0, 2.9)}}
    whole = fitted(method(epochs=10), **limits)
    fitted(method(epochs=5), **limits).save(path)
    resumed = ds.load(path, decay).resume(x, y, epochs=5)
    assert (resumed.params, resumed.loss, resumed.steps) == (whole.params, whole.loss, whole.steps)


def test_a_pause_within_an_epoch_and_the_history_across_it():
    whole = fitted(ds.Adam(0.05, steps=25, record="all"))
    first = fitted(ds.Adam(0.05, steps=10, record="all"))
    before = pickle.dumps(first.result.solution)
    resumed = first.resume(x, y, steps=15)
    assert resumed.params == whole.params
    for name in ("step", "params", "loss", "row_counts"):
        np.testing.assert_equal(getattr(resumed.history, name), getattr(whole.history, name))
    assert pickle.dumps(first.result.solution) == before


def test_the_history_stays_bounded():
    fit = fitted(ds.SGD(0.01, epochs=140))
    for _ in range(4):
        fit = fit.resume(x, y)
    assert len(fit.history) <= 2048
    assert list(fit.history.step[[0, -1]]) == [0, 5 * 140 * 7]


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("method", {"method": Signs(0.01)}),
        ("method", {"method": ds.Adam(lambda step: 0.1 / (1 + step))}),
        ("weights", {"weights": 1 + x}),
        ("loss", {"loss": lambda prediction, y: abs(prediction - y)}),
        ("penalty", {"penalty": lambda k: k**4}),
    ],
)
def test_code_and_rows_are_asked_for_again(name, keywords, path):
    first = fitted(**{"method": ds.Adam(0.1)} | keywords)
    first.save(path)
    loaded = ds.load(path, decay)
    with pytest.raises(TypeError, match=f"give `{name}` again"):
        loaded.resume(x, y)
    twice_as_long = copy.copy(keywords.get("method", ds.Adam(0.1)))
    twice_as_long.epochs = 20
    whole = fitted(**keywords | {"method": twice_as_long})
    assert loaded.resume(x, y, **keywords).params == whole.params


def test_another_method_starts_from_the_parameters():
    rough = fitted(ds.SGD(0.01, epochs=1))
    polished = rough.resume(x, y, method=ds.Auto())
    assert polished.params == pytest.approx(fitted(None).params, rel=1e-6)
    assert (np.diff(polished.history.step) > 0).all()
    with pytest.raises(ValueError, match="sets its own budget"):
        polished.resume(x, y, epochs=3)
    with pytest.raises(ValueError, match="epochs must be"):
        rough.resume(x, y, epochs=-1)


def test_an_interrupted_run_finishes_its_own_budget(path):
    def interrupt(fit):
        if fit.steps == 21:
            raise KeyboardInterrupt

    method = ds.Adam(0.05, epochs=10, average=True)
    with pytest.raises(KeyboardInterrupt):
        fitted(method, callback=interrupt, checkpoint=path)
    assert ds.load(path, decay).status == "running"
    resumed = ds.load(path, decay).resume(x, y, checkpoint=path)
    assert (resumed.steps, resumed.params) == (70, fitted(method).params)
    assert ds.load(path, decay).params == resumed.params


def test_a_run_that_blows_up_leaves_its_last_checkpoint(path):
    fitted(ds.SGD(0.01), checkpoint=path)
    kept = path.read_bytes()
    with pytest.raises(ds.FitError):
        ds.fit("y ~ a*x", {"x": x * 1e100, "y": y}, method=ds.SGD(1), checkpoint=path)
    assert path.read_bytes() == kept


ENDLESS = """
import sys, numpy as np, downslope as ds
x = np.linspace(0, 4, 5000)
rows = {"x": x, "y": 3 * np.exp(-x) + np.cos(1e4 * x)}
def fit(epochs, **keywords):
    method = ds.Adam(0.01, epochs=epochs, batch_size=50)
    return ds.fit("y ~ a*exp(-k*x)", rows, init={"a": 1, "k": 2}, method=method, **keywords)
if __name__ == "__main__":
    fit(10**9, checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX signals.")
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_a_killed_process_leaves_a_whole_checkpoint(ending, path):
    restore = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "-c", ENDLESS, path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=restore) as process:
        try:
            while process.poll() is None and not (path.exists() and ds.load(path).steps > 300):
                time.sleep(0.01)
            process.send_signal(getattr(signal, ending))
            assert process.wait(30) != 0
        finally:
            process.kill()
    script = {}
    exec(ENDLESS, script)
    saved = ds.load(path)
    unbroken = script["fit"](saved.steps // 100 + 3)
    assert saved.resume(script["rows"], epochs=3).params == unbroken.params
