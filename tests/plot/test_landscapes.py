import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from PIL import Image

import downslope as ds
from downslope.plot.contours import Contours, levels_for
from downslope.plot.loss_grid import LossGrid

RNG = np.random.default_rng(1)
X = RNG.normal(size=(60, 3))
Y = X @ [1, -2, 0.5] + RNG.normal(size=60)
W = {"w": np.array([0.5, -1, 2])}


def product(X, w):
    return X @ w


PROBLEMS = {
    "array": lambda: ds.Problem(product, X, Y, init=W),
    "sparse": lambda: ds.Problem(product, scipy.sparse.csr_array(X), Y, init=W),
    "weights": lambda: ds.Problem(product, X, Y, init=W, weights=np.arange(60)),
    "penalty": lambda: ds.Problem(product, X, Y, init=W, penalty=ds.ElasticNet(0.3, on="w")),
    "classes": lambda: ds.Problem(product, X, Y > 0, init=W, loss="logit"),
    "numpy": lambda: ds.Problem(product, X, Y, init=W, engine="numpy"),
    "untraced": lambda: ds.Problem(lambda X, w: np.require(X) @ w, X, Y, init=W),
    "mixed rows": lambda: ds.Problem(lambda X, w: np.cumsum(X @ w), X, Y, init=W),
    "indexed": lambda: ds.Problem(lambda g, w: w[g], np.arange(60) % 3, Y, init=W),
}


@pytest.mark.parametrize("kind", PROBLEMS)
def test_heights_are_the_objective(kind):
    problem = PROBLEMS[kind]()
    loss_grid = LossGrid(problem.objective, W["w"], [2, 0], None)
    last, first = np.random.default_rng(2).normal(size=(2, 600))  # More than one call's worth.
    heights = loss_grid(last, first)
    for i in (0, 1, 511, 512, 599):
        assert heights[i] == pytest.approx(problem.loss({"w": [first[i], -1, last[i]]}), rel=1e-12)


def test_a_sample_has_its_minimum_where_all_rows_have_theirs():
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 1, 200_000)
    y = 2 * x + 1 + rng.normal(size=len(x))
    best = np.polyfit(x, y, 1)
    problem = ds.Problem(lambda x, a, b: a * x + b, x, y)
    loss_grid = LossGrid(problem.objective, best, [0, 1], None)
    offsets = np.linspace(-0.01, 0.01, 21)  # A plain sample's minimum is ten times as far.
    heights = loss_grid(best[0] + offsets[:, None], best[1] + offsets)
    assert np.unravel_index(heights.argmin(), heights.shape) == (10, 10)
    assert heights.min() == pytest.approx(np.mean((np.polyval(best, x) - y) ** 2), rel=1e-6)
    ax = ds.plot.landscape(problem, a=(0, 4), b=(0, 2))
    assert "sample of 1,000 of the 200,000 rows" in ax.get_title()


def test_the_sample_grows_until_it_holds_a_rare_group():
    group = (np.arange(50_000) % 500 == 7).astype(int)
    problem = ds.Problem(lambda g, w: w[g], group, 3.0 * group, init={"w": np.zeros(2)})
    heights = LossGrid(problem.objective, np.array([0.0, 3]), [0, 1], None)(0.0, np.array([3.0, 4]))
    assert heights == pytest.approx([0, 1 / 500], rel=0.3)


def test_the_grid_follows_a_narrow_valley():
    def height(x, y):
        return 1e4 * (y - 0.7 * x - 0.013) ** 2 + x**2

    contours = Contours.of(height, np.array([[-1, 1], [-1, 1]]), 100)
    floor = contours.loss.min(0)  # On an even grid this would ripple by 1.
    assert floor == pytest.approx(contours.x[0] ** 2, abs=0.06)
    assert contours.y[[0, -1]] == pytest.approx(np.outer([-1, 1], np.ones(100)))


@settings(max_examples=100)
@given(st.lists(st.floats(-1e200, 1e200) | st.just(np.nan), max_size=30), st.floats(-1e9, 1e9))
def test_levels_always_rise_from_the_lowest_point(losses, finite):
    levels = levels_for(np.array([*losses, finite]))
    assert levels[0] == np.nanmin([*losses, finite])
    assert (np.diff(levels) > 0).all()


def test_paths_ranges_and_truth(problem, fit, sgd, named, legend):
    ax = ds.plot.landscape(problem, fit, sgd, b=(-5, 5), a=(-2, 3), truth={"a": 2, "b": 1})
    assert (ax.get_xlabel(), ax.get_xlim()) == ("b", (-5, 5))
    assert (ax.get_ylabel(), ax.get_ylim()) == ("a", (-2, 3))
    assert legend(ax) == ["Auto", "SGD", "truth"]
    steps = sgd.history.params
    np.testing.assert_array_equal(named(ax, "SGD")[:101], np.c_[steps["b"], steps["a"]])
    assert named(ax, "truth").tolist() == [[1, 2]]


def test_the_chosen_window_holds_the_path_within_the_bounds(points):
    fit = ds.fit(lambda x, a, b: a * x + b, *points, init={"a": 0, "b": 3}, bounds={"a": (0, 2.2)})
    ax = ds.plot.landscape(fit)
    assert ax.get_xlim() == (0, 2.2)
    assert ax.get_ylim()[0] < fit.params["b"] < 3 < ax.get_ylim()[1]


def test_a_diverged_path_does_not_blow_up_the_window(problem):
    with pytest.raises(ds.FitError) as caught:
        problem.fit(ds.SGD(0.6, batch_size=200, steps=5000))
    ax = ds.plot.landscape(caught.value.fit)
    ax.figure.canvas.draw()
    assert np.abs([ax.get_xlim(), ax.get_ylim()]).max() < 1000


def test_entries_of_arrays_and_levels_by_name():
    table = {"g": np.array(["u", "v", "w"])[np.arange(60) % 3], "y": Y}
    ax = ds.plot.landscape(ds.fit("y ~ m[g]", table), over={"m[w]": (-3, 3)})
    assert (ax.get_xlabel(), ax.get_xlim(), ax.get_ylabel()) == ("m[w]", (-3, 3), "m[u]")
    assert "held at the fit" in ax.get_title()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"c": (0, 1)}, "'c', which is not a parameter"),
        ({"a": (1, 0)}, "must be finite and rise"),
        ({"a": 3}, "must be a pair"),
        ({"over": ["a[1]"]}, "not an entry of 'a'"),
        ({"labels": ["one", "two"]}, "2 labels"),
        ({"resolution": 1}, "resolution must be"),
        ({"truth": {"z": 1}}, "'z'"),
    ],
)
def test_bad_requests(problem, fit, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ds.plot.landscape(problem, fit, **keywords)


def test_what_is_lacking_is_named(problem, fit, points):
    with pytest.raises(ValueError, match="needs a value for 'b'"):
        ds.plot.landscape(ds.Problem(lambda x, a, b: a * x + b, *points), a=(0, 1))
    with pytest.raises(ValueError, match="over 3 parameters, but the model has 2"):
        ds.plot.volume(problem, fit)
    rowless = pickle.loads(
        pickle.dumps(ds.fit("y ~ a*x + b", dict(zip("xy", points, strict=True))))
    )
    with pytest.raises(ValueError, match="holds no rows"):
        ds.plot.landscape(rowless)
    assert ds.plot.landscape(problem, rowless).get_xlabel() == "a"


def test_three_parameters():
    fit = PROBLEMS["array"]().fit()
    ax = ds.plot.volume(fit, resolution=20)
    ax.figure.canvas.draw()
    assert [ax.get_xlabel(), ax.get_ylabel(), ax.get_zlabel()] == ["w[0]", "w[1]", "w[2]"]
    (path,) = [line for line in ax.lines if line.get_label() == "Auto"]
    np.testing.assert_array_equal(np.array(path.get_data_3d())[:, -1], fit.params["w"])


def test_an_animation_grows_to_the_whole_path(problem, sgd, tmp_path, named):
    from matplotlib import pyplot

    ax = pyplot.subplot()
    film = ds.plot.animation(problem, sgd, frames=4, ax=ax)
    film.save(tmp_path / "descent.gif", writer="pillow", dpi=40)
    with Image.open(tmp_path / "descent.gif") as image:
        assert image.n_frames == 4
    assert named(ax, "SGD")[-1].tolist() == list(sgd.params.values())
    assert ax.get_title("right") == "step 100"
