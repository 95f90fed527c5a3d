"""What is fitted, and what predicts, is the function that the user wrote."""

import pickle
from typing import TYPE_CHECKING

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy import special

import downslope as ds

if TYPE_CHECKING:
    from numpy.typing import NDArray

X = np.arange(51.0)


def is_traced(fit):
    return fit.result.model.untraced is None


def test_out_is_written():
    def model(x, a, b):
        z = a * x + b
        np.clip(z, 0, 50, out=z)
        return z

    fit = ds.fit(model, X, model(X, 2, 1), init={"a": 0.5, "b": 1})
    assert fit.params == pytest.approx({"a": 2, "b": 1})
    assert is_traced(fit)


@pytest.mark.parametrize(
    ("term", "compiled"),
    [
        (lambda x: np.maximum(x > 5, x < 1) + (x > 40), True),
        (lambda x: np.minimum((x + 1) // 0, 3), True),
        (lambda x: x.astype(int) // 0 + 1, True),
        (lambda x: -x // np.inf, True),
        (lambda x: np.isnan(special.xlogy(0 * x, np.where(x > 9, np.nan, np.inf))), True),
        (lambda x: np.ones_like(x, dtype=bool) + (x > 9), True),
        (lambda x: np.full_like(x, 2.5, dtype=int), True),
        (lambda x: np.exp(x > 9), False),
        (lambda x: (x * 6).astype(int).astype(np.uint8), False),
        (lambda x: (x / 7).astype(np.float32), False),
        (lambda x: np.clip(x, 0, 9, where=x > 20, out=x * 2), False),
        (lambda x: np.add(x, 0.5, dtype=int, casting="unsafe"), False),
    ],
)
def test_types_and_keywords_mean_what_they_do_in_numpy(term, compiled):
    with np.errstate(all="ignore"):
        y = 2 * term(X).astype(float)
    fit = ds.fit(lambda x, a: a * term(x), X, y)
    assert fit.params["a"] == pytest.approx(2, rel=1e-9)
    assert fit.loss < 1e-15
    assert is_traced(fit) == compiled


def test_a_penalty_that_rebinds_a_number():
    def penalty(a, b):
        s = a
        s += b
        return 10 * (s - a) ** 2

    problem = ds.Problem(lambda x, a, b: a * x + b, X, 2 * X + 1, penalty=penalty)
    assert problem.loss({"a": 2, "b": 1}) == pytest.approx(10)
    assert not problem.objective.calls_python


def writes_through_a_view(prediction, y):
    r = prediction - y
    view = r[:]
    view -= 3
    return r**2


def writes_to_its_arguments(prediction, y):
    y += 3
    prediction[:] -= y
    return prediction**2


@pytest.mark.parametrize("loss", [writes_through_a_view, writes_to_its_arguments])
def test_a_loss_that_writes(loss):
    y = 2 * X + 1
    fit = ds.fit(lambda x, a, b: a * x + b, X, y, loss=loss)
    assert fit.params == pytest.approx({"a": 2, "b": 4}, rel=1e-6)
    assert_allclose(y, 2 * X + 1)


def capped(value, cap):
    """Hides its branch from the tracer, as a careless `except` does."""
    try:
        return np.minimum(np.require(value), cap)
    except TypeError:
        return value


def test_a_model_is_checked_at_the_solution():
    def model(x, a):
        return capped(a * x, 400)

    fit = ds.fit(model, X, model(X, 10), init={"a": 1})
    assert fit.params["a"] == pytest.approx(10)
    assert_allclose(fit.predict([50.0]), 400)


def test_a_loss_is_checked_at_the_solution():
    def loss(prediction, y):
        return (capped(prediction, 400) - y) ** 2

    fit = ds.fit(lambda x, a: a * x, X, np.minimum(10 * X, 400), loss=loss, init={"a": 1})
    assert fit.params["a"] == pytest.approx(10)


def test_a_penalty_is_checked_at_the_solution():
    fit = ds.fit(lambda x, a: a * x, [1.0], [10.0], penalty=lambda a: capped(a, 2) ** 2)
    assert (fit.params["a"], fit.loss) == pytest.approx((10, 4))


def test_a_schedule_is_checked_over_the_steps_taken():
    def in_a_window(step):  # Its graph is wrong only from step 11 to step 39.
        return 0.01 + 0.01 * (capped((abs(step - 25) < 15) * 1.0, 0))

    fit = ds.fit(
        lambda x, a: a * x, [1.0], [1.0], init={"a": 0}, method=ds.SGD(in_a_window, steps=50)
    )
    assert fit.params["a"] == pytest.approx(1 - 0.98**50)


def test_a_problem_outlives_a_change_to_its_closure():
    problems = [ds.Problem(lambda x, a: a * x / T, X, 5 * X) for T in (1.0, 2.0)]  # noqa: B023
    assert [each.fit().params["a"] for each in problems] == pytest.approx([5, 10])


def test_the_first_and_last_rows_are_checked():
    def model(x, a, b):  # Its graph multiplies out the cube, and so rounds otherwise.
        return a * np.sqrt(np.power(0.3, 3) - x**3) + b

    x = np.linspace(0, 0.3, 1001)
    assert ds.fit(model, x, model(x, 2, 1)).params == pytest.approx({"a": 2, "b": 1})


def test_cancellation_is_no_disagreement():
    t = 1e5 + X

    def cubic(t, a, b, c, d):
        return a * t**3 + b * t**2 + c * t + d

    start = {"a": 1, "b": -3e5, "c": 3e10, "d": -1e15}
    assert is_traced(ds.fit(cubic, t, X**3, init=start, method=ds.SGD(1e-60, steps=1)))


T0 = 17 * 10**17
TIMES = T0 + 10 * np.arange(1000)


def shifts_in_place(t, a, k):
    t -= T0
    t *= -k
    return a * np.exp(t)


@pytest.mark.parametrize(
    ("model", "compiled"),
    [
        (lambda t, a, k: a * np.exp(-k * (t - T0)), True),
        (lambda t, a, k: a * np.exp(k * (np.int64(T0) - t)), True),
        (lambda t, a, k: a * np.exp(-k * (t % 10**6)), True),
        (lambda t, a, k: a * np.exp(-k * 10 * (t // 10 - T0 // 10)), True),
        (lambda t, a, k: a * np.exp(-k * (t - T0)) * ((t == T0) + (t > T0 + 1)), True),
        (lambda t, a, k: a * np.exp(-k * (t - T0)) + 0 * np.sqrt(t * t), True),
        (shifts_in_place, True),
        (lambda t, a, k: a * np.exp(-k * (np.asarray(t) - T0)), True),
        (lambda t, a, k: a * np.exp(-k * (np.require(t) - T0)), False),
        (lambda t, a, k: a * np.exp(-k * (t - t[0])), False),
        (lambda t, a, k: a * np.exp(-k * (t - t.min())), False),
        ("y ~ a*exp(-k*(t - 1700000000000000000))", True),
        ("y ~ a*exp(-k*(t - start))", True),
    ],
)
def test_whole_numbers_are_subtracted_before_they_are_rounded(model, compiled):
    y = 3 * np.exp(-5e-4 * (TIMES - T0))
    table = {"t": TIMES, "start": np.full(1000, T0), "y": y}
    fit = ds.fit(model, table, *["y"] * callable(model), init={"a": 1, "k": 1e-3})
    assert fit.params == pytest.approx({"a": 3, "k": 5e-4}, rel=1e-8)
    assert_allclose(fit.predict(table), y, rtol=1e-8)
    assert is_traced(fit) == compiled


GROUPS = np.array(["b", "a", "c"] * 17)
OFFSETS = np.array([1.0, 0.0, 0.0])


@pytest.mark.parametrize(
    "is_a",
    [
        lambda g: np.asarray(g) == "a",
        lambda g: np.array(g) == "a",
        lambda g: np.isin(g, ["b", "c"], invert=True),
        lambda g: np.isin(np.asarray(g), ["a"]),
        lambda g: np.strings.startswith(g, "a"),
        lambda g: g < "b",
        lambda g: OFFSETS[g],
    ],
)
def test_text_is_text(is_a):
    fit = ds.fit(lambda g, a, b: a * is_a(g) + b, {"g": GROUPS}, 2.0 * (GROUPS == "a") + 1)
    assert fit.params == pytest.approx({"a": 2, "b": 1})
    assert_allclose(fit.predict({"g": ["c", "a"]}), [1, 3])


def test_text_both_indexes_and_is_compared():
    def model(x, g, h, a):
        return h[g] + a * x * (np.asarray(g) == "a")

    y = np.tile([2, 1, 3], 17) + 4 * X * (GROUPS == "a")
    fit = ds.fit(model, {"x": X, "g": GROUPS}, y)
    assert_allclose([*fit.params["h"], fit.params["a"]], [1, 2, 3, 4])


def test_a_fit_predicts_with_the_model_that_it_fitted():
    fits = [ds.fit(lambda x, a: a * x / T, X, 5 * X) for T in (1.0, 2.0, 3.0)]  # noqa: B023
    for fit in fits:
        assert_allclose([fit.predict(1), fit.predict(1.5)], [5, 7.5])
        assert_allclose(fit.interval([1.0]), [[5], [5]])
    assert_allclose(fits[0].predict(np.ones(600_000)), 5)


SCALE = [1.0]


def scaled(x, a):
    return a * x * SCALE[0]


def test_pickled_saved_and_loaded_fits_keep_their_model(tmp_path):
    fit = ds.fit(scaled, X, 5 * X)
    fit.save(tmp_path / "before.fit")
    loaded = ds.load(tmp_path / "before.fit", model=scaled)
    SCALE[0] = 2.0
    try:
        for each in (pickle.loads(pickle.dumps(fit)), loaded):
            assert_allclose(each.predict([1.5]), 7.5)
        fit.save(tmp_path / "after.fit")
        with pytest.raises(ValueError, match="a fit of another function"):
            ds.load(tmp_path / "after.fit", model=scaled)
    finally:
        SCALE[0] = 1.0
    assert_allclose(ds.load(tmp_path / "after.fit", model=scaled).predict([1]), 5)


def test_a_changed_model_of_sparse_rows():
    matrix, scale = scipy.sparse.csr_array(np.eye(3)), 1
    fit = ds.fit(lambda X, w: X @ w * scale, matrix, [1, 2, 3], init={"w": np.zeros(3)})
    assert_allclose(fit.predict(np.eye(3)), [1, 2, 3], rtol=1e-6)
    scale = 2
    assert_allclose(fit.predict(matrix), [1, 2, 3], rtol=1e-6)
    with pytest.raises(ValueError, match="has changed since it was fitted"):
        fit.predict(np.eye(3))


@pytest.mark.parametrize("opaque", [np.require, lambda x: np.require(x).cumsum()])
def test_an_opaque_model_that_has_changed_is_an_error(opaque):
    fits = [ds.fit(lambda x, a: a * opaque(x) / T, X, 5 * opaque(X)) for T in (1, 2)]  # noqa: B023
    assert_allclose(fits[1].predict([1.0]), 5)
    with pytest.raises(ValueError, match="has changed since it was fitted"):
        fits[0].predict([1.0])


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "keywords",
    [
        {"model": lambda x, a: a * x + RNG.normal(size=len(x))},
        {"model": lambda x, a: a * x + RNG.normal()},
        {"model": lambda x, a: a * x * RNG.normal(1, 0.01), "init": {"a": 0}},
        {"model": lambda x, a: RNG.normal(a * x, 1e-3)},
        {"loss": lambda prediction, y: (prediction - y + RNG.normal()) ** 2},
        {"penalty": lambda a: (a - RNG.normal()) ** 2},
    ],
)
def test_random_numbers_are_refused(keywords):
    with pytest.raises(ValueError, match="different values for the same arguments"):
        ds.fit(**{"model": lambda x, a: a * x} | keywords, data=X, y=2 * X)


def test_annotations_are_not_evaluated():
    def model(x: NDArray, a: NDArray) -> NDArray:
        return a * x

    def loss(prediction: NDArray, y: NDArray) -> NDArray:
        return (prediction - y) ** 2

    def penalty(a: NDArray) -> NDArray:
        return (a - 2) ** 2

    assert ds.fit(model, X, 2 * X, loss=loss, penalty=penalty).params["a"] == pytest.approx(2)
    assert_allclose(ds.curve_fit(model, X, 2 * X + np.cos(X) * 1e-9)[0], 2)


@pytest.mark.parametrize("growth", [lambda x: x**3, lambda x: x**7, lambda x: np.exp(x / 10)])
def test_loading_compares_each_value(tmp_path, growth):
    x = X / 10
    ds.fit(lambda x, a, b: a * growth(x) + b * x, x, 2 * growth(x) + x).save(tmp_path / "a.fit")
    ds.load(tmp_path / "a.fit", model=lambda x, a, b: x * b + growth(x) * a)
    with pytest.raises(ValueError, match="a fit of another function"):
        ds.load(tmp_path / "a.fit", model=lambda x, a, b: a * growth(x) - b * x)
