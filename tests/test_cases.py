"""Inputs of the kinds that break fitting tools, under default settings."""

import numpy as np
import pytest
import scipy.optimize
from curves import decay, errors, line, noisy_decay, peak, values
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import odeint

import downslope as ds


def test_unscaled_column():
    x = np.arange(100, 2001, 100)
    assert_allclose(values(ds.fit(line, x, 3 * x + 7)), [3, 7], rtol=1e-10)


@pytest.mark.parametrize("loss", ["squared", ds.Huber(1.0), "absolute"])
@pytest.mark.parametrize("offset", [1.8e12, -3e9])
def test_large_offset(loss, offset):
    x, y = offset + 500 * np.arange(30), 4 + 2 * np.arange(30)
    fit = ds.fit(line, x, y, loss=loss)
    assert fit.params["a"] == pytest.approx(0.004, rel=1e-6)
    assert_allclose(fit.predict(x), y, atol=1e-4)


@pytest.mark.parametrize("slope", [2e-4, 200, 1e-30, 1e30])
def test_no_tolerance_is_absolute(slope):
    x = np.linspace(-1, 1, 50)
    assert ds.fit(line, x, slope * x).params["a"] == pytest.approx(slope, rel=1e-12, abs=0)


@pytest.mark.parametrize("init", [None, {"a": 1, "b": 1}, {"a": 0.01, "b": 0}])
def test_overflow_on_the_way(init):
    fit = ds.fit(line, [0, 2000, 4000, 6000], [10, 20, 40, 80], loss="log_poisson", init=init)
    assert_allclose(values(fit), [np.log(2) / 2000, np.log(10)], rtol=1e-7)


@pytest.mark.parametrize("init", [None, {"height": 1, "centre": 1, "width": 1}])
def test_no_useful_starting_values(init):
    x = np.arange(400, 601, 5)
    fit = ds.fit(peak, x, peak(x, 5, 520, 15), init=init)
    assert_allclose(np.abs(values(fit)), [5, 520, 15], rtol=1e-8)


@pytest.mark.parametrize("start", [0, 5, 10])
def test_start_on_a_bound(start):
    x = np.arange(1, 7)
    fit = ds.fit(lambda x, a: a * x, x, 2 * x, init={"a": start}, bounds={"a": (0, 10)})
    assert fit.params["a"] == pytest.approx(2)


@pytest.mark.parametrize("gradient", ["auto", "finite"])
def test_best_value_is_zero(gradient):
    table = {"x": np.arange(-2, 3), "y": [3.1, 2.9, 3, 2.9, 3.1]}
    assert_allclose(
        errors(ds.fit("y ~ a + b*x", table, gradient=gradient)), [0.0516, 0.0365], atol=5e-5
    )


@pytest.mark.parametrize("gradient", ["auto", "finite"])
@pytest.mark.parametrize(
    ("formula", "unknown"), [("a*x + 0*b", "b"), ("a*b*x", "ab"), ("a*x + b + c", "bc")]
)
def test_parameter_with_no_effect(formula, unknown, gradient):
    x = np.arange(1.0, 9)
    fit = ds.fit(f"y ~ {formula}", {"x": x, "y": 2 * x + 0.1 * np.cos(7 * x)}, gradient=gradient)
    assert fit.status == "converged"
    assert "".join(name for name, error in fit.stderr.items() if not np.isfinite(error)) == unknown
    assert f"cannot determine '{unknown[0]}'" in str(fit)
    assert_allclose(fit.predict({"x": x}), 2 * x, atol=0.1)


@pytest.mark.parametrize("init", [None, {"a": 1, "b": 1}])
def test_nan_slope_where_the_value_is_fine(init):
    fit = ds.fit(lambda x, a, b: a * x**b, [0, 1, 4, 9], [0, 2, 4, 6], init=init)
    assert_allclose(values(fit), [2, 0.5], rtol=1e-9)


@pytest.mark.parametrize("rows", [5, 100, 300_000])
def test_data_with_no_noise(rows):
    fit = ds.fit(decay, *noisy_decay(rows, noise=0))
    assert fit.status == "converged"
    assert_allclose(values(fit), [2.5, 1.3, 0.5], rtol=1e-9)


def test_constant_in_the_signature():
    def rate(T, A, Ea, R=8.314):
        return A * np.exp(-Ea / (R * T))

    T = np.linspace(300, 400, 12)
    fit = ds.fit(rate, T, rate(T, 1e7, 5e4))
    assert fit.params == pytest.approx({"A": 1e7, "Ea": 5e4}, rel=1e-7)
    assert "R = 8.314" in str(fit)
    assert "R" in ds.fit(rate, T, rate(T, 1e7, 5e4), init={"R": 8}, fixed={"Ea": 5e4}).params


@pytest.mark.parametrize(
    ("model", "takes_batches"),
    [
        (lambda x, a, b: odeint(lambda y, t: -b * y, a, x).ravel(), False),
        (lambda x, a, b: a * (x - x.mean()) + b, True),
        (lambda x, a, b: a * np.cumsum(x) / len(x) + b, False),
        (lambda x, a, b: a * np.asarray(x) / max(x) + b, True),
    ],
)
@pytest.mark.parametrize("init", [None, {"a": 1, "b": 1}])
def test_model_that_mixes_rows(model, takes_batches, init):
    x = np.linspace(0, 5, 12_000)
    y = model(x, 2, 0.5) + np.random.default_rng(0).normal(0, 0.05, len(x))
    expected = scipy.optimize.curve_fit(model, x, y)[0]
    assert_allclose(values(ds.fit(model, x, y, init=init)), expected, rtol=1e-5)
    by_batches = {"init": {"a": 0, "b": 0}, "method": ds.SGD(0.01, batch_size=32, epochs=40)}
    if takes_batches:  # The summary is of all the rows, and not of a batch.
        assert_allclose(values(ds.fit(model, x, y, **by_batches)), expected, atol=0.005)
    else:
        with pytest.raises(ValueError, match="depends on other rows"):
            ds.fit(model, x, y, **by_batches)


def test_start_at_a_saddle():
    rng = np.random.default_rng(0)
    user, item = np.divmod(np.arange(48), 6)
    y = (rng.normal(size=(8, 2)) @ rng.normal(size=(2, 6))).ravel()
    fit = ds.fit(
        lambda user, item, U, V: (U[user] * V[item]).sum(1),
        {"user": user, "item": item},
        y,
        init={"U": np.zeros((8, 2)), "V": np.zeros((6, 2))},
    )
    assert fit.loss < 1e-12


@pytest.mark.parametrize("rows", [4, 50_000])
def test_separable_classes(rows):
    x = np.concatenate([np.linspace(-2, -1, rows // 2), np.linspace(1, 2, rows // 2)])
    with pytest.warns(ds.UnboundedWarning, match="separated"):
        fit = ds.fit(line, x, x > 0, loss="logit")
    assert fit.status == "unbounded"
    assert fit.passes < 50
    assert_array_equal(fit.classify(x), x > 0)
    assert not np.isfinite(errors(fit)).any()


def test_extreme_scores():
    scores = {"b": np.array([-900.0, -950, -1000])}
    problem = ds.Problem(
        lambda x, b: x[:, None] * b, np.ones(3), [0, 1, 2], loss="softmax", init=scores
    )
    assert problem.loss(scores) == pytest.approx(50)
    start = problem.fit(ds.SGD(1, steps=0))
    assert_allclose(start.probability(np.ones(2)).sum(1), 1)
    logistic = ds.Problem(lambda x, a: a * x, [-1, 1], [1, 0], loss="logit")
    assert logistic.loss({"a": 800}) == 800
    assert logistic.gradient({"a": 800}) == {"a": 1}


@pytest.mark.parametrize(
    "labels", [(0, 1), (-1, 1), (False, True), (3, 7), ("no", "yes"), (0.5, 2.5)]
)
@pytest.mark.parametrize("loss", ["logit", "hinge"])
def test_labels(labels, loss):
    x, later = np.arange(8.0), np.array([0, 0, 0, 1, 0, 1, 1, 1])
    fit = ds.fit(line, x, [labels[each] for each in later], loss=loss)
    assert fit.params["a"] > 0
    assert fit.classify([0, 7]).tolist() == list(labels)
    assert type(fit.classify([0]).tolist()[0]) is type(labels[0])


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float32, np.float16])
@pytest.mark.parametrize("gradient", ["auto", "finite"])
def test_narrow_types(dtype, gradient):
    x = np.array([50, 100, 200, 300], dtype)
    fit = ds.fit(lambda x, a: a * x**2, x, 0.5 * x.astype(float) ** 2, gradient=gradient)
    assert fit.params["a"] == pytest.approx(0.5, rel=1e-10)
    assert fit.predict(x)[-1] == pytest.approx(45_000)


@pytest.mark.parametrize(("x_shape", "y_shape"), [((4, 1), (4,)), ((4,), (4, 1)), ((4, 1), (4, 1))])
@pytest.mark.parametrize("gradient", ["auto", "finite"])
def test_column_vector(x_shape, y_shape, gradient):
    x = np.arange(4.0)
    fit = ds.fit(line, x.reshape(x_shape), (2 * x + 1).reshape(y_shape), gradient=gradient)
    assert_allclose(values(fit), [2, 1])
    assert fit.predict(x.reshape(x_shape)).shape == y_shape


@pytest.mark.parametrize("method", [None, ds.Adam(0.01, batch_size=7), ds.Adam(0.01, batch_size=1)])
def test_layout(tmp_path, method):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 3)), rng.normal(size=50)
    np.save(tmp_path / "X.npy", X)
    layouts = [
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        np.asfortranarray(X),
        np.repeat(np.repeat(X, 2, 0), 3, 1)[::2, ::3],
        X[::-1, ::-1].copy()[::-1, ::-1],
        X.astype(">f8"),
        X.tolist(),
    ]
    expected = ds.fit(lambda X, w: X @ w, X.copy(), y, init={"w": np.zeros(3)}, method=method)
    for data in layouts:
        fit = ds.fit(lambda X, w: X @ w, data, y, init={"w": np.zeros(3)}, method=method)
        assert_allclose(values(fit), values(expected), rtol=1e-10)
        assert_array_equal(data, X)


@pytest.mark.parametrize("gradient", ["auto", "finite"])
def test_a_model_that_writes_to_its_input_changes_nothing(gradient):
    def careless(x, a, b):
        x -= b
        return a * x

    x = np.arange(5.0)
    assert_allclose(values(ds.fit(careless, x, 2 * x - 6, gradient=gradient)), [2, 3])
    assert_array_equal(x, np.arange(5))


def test_missing_values():
    problem = {
        "model": lambda x, a: a * x,
        "data": [1, 2, 3, 4],
        "y": [2, np.nan, 6, 8],
        "weights": [1, 9, 1, 1],
    }
    with pytest.raises(ValueError, match=r"y is missing \(NaN\) at row 1"):
        ds.fit(**problem)
    fit = ds.fit(**problem, missing="drop")
    assert (fit.params["a"], fit.rows, fit.dropped) == (pytest.approx(2), 3, 1)
    assert "1 dropped" in str(fit)


def test_scale_of_weights():
    t, y = noisy_decay(30)
    counts = np.arange(30) % 4
    plain, tiny = ds.fit(decay, t, y), ds.fit(decay, t, y, weights=np.full(30, 1e-4))
    assert_allclose([values(tiny), errors(tiny)], [values(plain), errors(plain)], rtol=1e-6)
    weighted, repeated = (
        ds.fit(decay, t, y, weights=counts),
        ds.fit(decay, t.repeat(counts), y.repeat(counts)),
    )
    assert_allclose(
        [*values(weighted), weighted.loss], [*values(repeated), repeated.loss], rtol=1e-7
    )


@pytest.mark.parametrize("rows", [3000, 60_000])
def test_sorted_rows(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    y = x + rng.logistic(size=rows) > 1
    shuffled = values(ds.fit(line, x, y, loss="logit"))
    for order in (np.argsort(y), np.argsort(x)):
        assert_allclose(values(ds.fit(line, x[order], y[order], loss="logit")), shuffled, rtol=1e-6)


@pytest.mark.parametrize("method", [None, ds.Adam(0.01, epochs=1)])
def test_threads(method):
    problem = ds.Problem(decay, *noisy_decay(700_000), init={"a": 1, "k": 1, "c": 0})
    fits = [problem.fit(method, threads=threads) for threads in (1, 2, 4)]
    assert len({(fit.loss, *values(fit)) for fit in fits}) == 1


def test_columns_that_differ_only_in_case():
    t, T = np.arange(6.0), np.arange(6.0) ** 2
    assert_allclose(values(ds.fit("y ~ a*t + b*T", {"t": t, "T": T, "y": 2 * t + 3 * T})), [2, 3])


def test_changed_columns():
    table = {"u": np.arange(6.0), "v": np.arange(6.0) ** 2}
    fit = ds.fit("y ~ linear(u, v)", table | {"y": table["u"] - table["v"]})
    assert fit.predict({"extra": [0], "v": [3], "u": [1]}) == pytest.approx(-2)
    with pytest.raises(ValueError, match="'v', which is not a column"):
        fit.predict({"u": [1]})


@pytest.mark.parametrize("sampling", ["shuffle", "sequential"])
def test_threads_on_large_batches(sampling):
    t, y = noisy_decay(1_500_000)
    method = ds.Adam(0.1, batch_size=1_400_000, epochs=2, sampling=sampling)
    problem = ds.Problem(decay, t, y, init={"a": 1, "k": 1, "c": 0})
    fits = [problem.fit(method, threads=threads) for threads in (1, 3)]
    assert fits[0].params == fits[1].params
    reference = ds.fit(decay, t, y, init={"a": 1, "k": 1, "c": 0}, method=method, engine="numpy")
    assert_allclose(values(fits[0]), values(reference), rtol=1e-10)
