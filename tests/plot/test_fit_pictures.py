import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from scipy.special import expit

import downslope as ds
from downslope.api.clusters import cluster

RNG = np.random.default_rng(4)
X = RNG.normal(size=(150, 4))
Y = X.sum(1) + RNG.normal(size=150)
WORDS = np.array(["ant", "bee", "cat"])[(X[:, :3] + RNG.normal(size=(150, 3))).argmax(1)]
TABLE = {"u": X[:, 0], "v": X[:, 1], "w": X[:, 2], "y": Y, "kind": WORDS}


def product(X, w):
    return X @ w


def nearest(X, centres):
    return ((X[:, None] - centres) ** 2).sum(2).min(1)


def test_curve_band_and_residuals_match_statsmodels(fit, points, named):
    ax = fit.plot(truth={"a": 2, "b": 1})
    reference = sm.OLS(points[1], sm.add_constant(points[0])).fit()
    x, line = named(ax, "fit").T
    expected = reference.get_prediction(sm.add_constant(x))
    np.testing.assert_allclose(line, expected.predicted_mean, atol=1e-9)
    np.testing.assert_allclose(named(ax, "truth")[:, 1], 2 * x + 1)
    dots, band = ax.collections
    np.testing.assert_array_equal(dots.get_offsets(), np.transpose(points))
    edge = band.get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(edge[edge[:, 0] == x[50], 1]), expected.conf_int()[50])
    below = ax.figure.axes[1]
    np.testing.assert_allclose(below.collections[0].get_offsets()[:, 1], reference.resid, atol=1e-9)


def test_given_axes_are_used_and_returned(fit, sgd):
    figure, axes = plt.subplots(1, 7)
    pictures = [ds.plot.curve, ds.plot.predicted, ds.plot.residuals, ds.plot.history]
    pictures += [ds.plot.parameters, ds.plot.row_counts, ds.plot.landscape]
    for draw, ax in zip(pictures, axes, strict=True):
        assert draw(sgd, ax=ax) is ax
        assert ax.get_xlabel()
        assert ax.get_ylabel()
    assert plt.get_fignums() == [figure.number]


CHOICES = {
    "groups": (lambda: ds.fit("y ~ linear(u, kind)", TABLE), "y"),
    "outputs": (lambda: ds.fit(lambda X, w: X * w, X[:, :1], X[:, 1:3], init={"w": [1, 1]}), "y"),
    "mixed rows": (lambda: ds.fit(lambda x, a: a * (x - x.mean()), X[:, 0], Y), "y"),
    "untraced": (lambda: ds.fit(lambda x, a: a * np.require(x), X[:, 0], Y), "y"),
    "columns": (lambda: ds.fit(product, X, Y, init={"w": np.zeros(4)}), "predicted y"),
    "constant": (lambda: ds.fit("y ~ c", TABLE), "predicted y"),
    "categories": (lambda: ds.fit("y ~ linear(kind)", TABLE), "predicted y"),
    "sparse": (
        lambda: ds.fit(product, scipy.sparse.csr_array(X), Y, init={"w": np.zeros(4)}),
        "predicted y",
    ),
    "hinge": (lambda: ds.fit("y > 0 ~ linear(u)", TABLE, loss="hinge"), "score of"),
    "softmax": (lambda: ds.fit("kind ~ linear(u)", TABLE, loss="softmax"), "probability of each"),
    "boundary": (lambda: ds.fit("kind ~ linear(u, v)", TABLE, loss="softmax"), "v"),
    "confusion": (lambda: ds.fit("kind ~ linear(u, v, w)", TABLE, loss="softmax"), "observed kind"),
    "clusters": (lambda: cluster(TABLE, 3, ["u", "w"]), "w"),
    "wide clusters": (lambda: cluster(X, 3), "second principal"),
    "narrow clusters": (lambda: cluster(X[:, :1], 2), "cluster"),
    "likelihood": (lambda: ds.fit(lambda x, m: (x - m) ** 2, Y, loss="model"), "loss"),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_each_fit_gets_its_picture(kind):
    make, label = CHOICES[kind]
    ax = make().plot()
    ax.figure.draw_without_rendering()
    assert ax.get_ylabel().startswith(label)


def test_a_logarithm_of_a_rate_is_drawn_as_the_rate(named):
    table = {"x": [0, 1, 2, 3], "n": [10, 20, 40, 80]}
    x, line = named(ds.fit("n ~ a + b*x", table, loss="log_poisson").plot(), "fit").T
    np.testing.assert_allclose(line, 10 * 2**x, rtol=1e-6)


def test_many_rows_become_a_density_of_a_sample():
    x = np.linspace(0, 1, 150_000)
    ax = ds.fit(lambda x, a: a * x, x, x + np.sin(1e4 * x)).plot()
    assert ax.collections[0].get_array().sum() == 100_000
    assert "sample of 100,000 of the 150,000 rows" in ax.get_title()


def test_a_fit_without_rows_shows_its_history_or_the_data_given():
    fit = pickle.loads(pickle.dumps(ds.fit("y ~ a*u", TABLE)))
    assert fit.plot().get_xlabel() == "step"
    ax = fit.plot({"u": [1, 2, np.nan], "y": [5, 7, 9]})
    assert ax.collections[0].get_offsets().tolist() == [[1, 5], [2, 7]]
    with pytest.raises(ValueError, match="holds no rows"):
        ds.plot.curve(fit)


def test_other_rows_for_a_function(fit):
    ax = fit.plot([0, 1], [3, 4])
    assert ax.collections[0].get_offsets().tolist() == [[0, 3], [1, 4]]
    with pytest.raises(TypeError, match="Give y"):
        fit.plot([0, 1])


def test_sigmoid_and_accuracy(named):
    fit = ds.fit(lambda x, a, b: a * x + b, X[:, 0], np.where(Y > 0, "yes", "no"), loss="logit")
    a, b = fit.params.values()
    ax = fit.plot()
    x, line = named(ax, "fit").T
    np.testing.assert_allclose(line, expit(a * x + b))
    accuracy = np.mean((a * X[:, 0] + b > 0) == (Y > 0))
    assert ax.get_title() == f"Accuracy {accuracy:.1%} on the training rows"
    assert ax.get_ylabel() == "probability of y = yes"


def test_the_boundary_lies_where_the_score_is_zero():
    fit = ds.fit(product, X[:, :2], Y > 0, loss="logit", init={"w": np.zeros(2)})
    (boundary,) = [each for each in fit.plot().collections if hasattr(each, "levels")]
    np.testing.assert_allclose(boundary.get_paths()[0].vertices @ fit.params["w"], 0, atol=1e-9)


def test_the_confusion_matrix_counts_as_scikit_learn_does():
    from sklearn.metrics import confusion_matrix

    fit = CHOICES["confusion"][0]()
    counts = confusion_matrix(WORDS, fit.classify(TABLE))
    assert [int(text.get_text()) for text in fit.plot().texts] == counts[counts > 0].tolist()


def test_clusters_show_members_centres_and_paths(named):
    rows, method = X[:, :2], ds.SGD(0.05, steps=30)
    fit = ds.fit(nearest, rows, loss="model", init={"centres": rows[:3]}, method=method)
    ax, centres = fit.plot(), fit.params["centres"]
    member = ((rows[:, None] - centres) ** 2).sum(2).argmin(1)
    for k in range(3):
        np.testing.assert_array_equal(ax.collections[k].get_offsets(), rows[member == k])
        np.testing.assert_array_equal(ax.lines[k].get_xydata(), fit.history.params["centres"][:, k])
    np.testing.assert_array_equal(named(ax, "centres"), centres)


def test_histories(problem, sgd, points, named, legend):
    steps = sgd.history
    other = problem.fit(ds.SGD(0.01, batch_size=20, epochs=10, record="all"))
    ax = ds.plot.history(sgd, other)
    assert legend(ax) == ["SGD, rate 0.05, replace", "SGD, rate 0.01, shuffle"]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[steps.step, steps.loss])
    full = ds.plot.history(sgd, show="full_loss", against="epoch").lines[0].get_xydata()
    misses = np.outer(steps.params["a"], points[0]) + steps.params["b"][:, None] - points[1]
    np.testing.assert_allclose(full, np.c_[steps.epoch, (misses**2).mean(1)])
    ax = ds.plot.parameters(sgd, names="b", truth={"b": 1})
    np.testing.assert_array_equal(named(ax, "b")[:, 1], steps.params["b"])
    counts = ds.plot.row_counts(sgd, other).collections
    np.testing.assert_array_equal(counts[0].get_offsets()[:, 1], steps.row_counts)
    assert (counts[1].get_offsets()[:, 1] == 10).all()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (ds.plot.row_counts, 'record="all"'),
        (ds.plot.classifier, "loss of classes"),
        (ds.plot.clusters, 'loss="model"'),
        (lambda fit: ds.plot.history(fit, show="los"), "Did you mean 'loss'"),
        (lambda fit: ds.plot.history(fit, 3), "takes fits"),
        (lambda fit: ds.plot.parameters(fit, names=["z"]), "not a parameter"),
        (lambda fit: fit.plot(band="wide"), "confidence"),
    ],
)
def test_bad_requests(fit, draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(fit)


def test_names_stay_text(legend):
    table = {r"$\bad{$": X[:, 0], "_y": np.where(Y > 0, "_in $^$", r"\$out")}
    fit = ds.fit(r"_y ~ linear(`$\bad{$`)", table, loss="logit")
    ax = fit.plot(labels=["_mine"])
    assert ax.get_xlabel() == r"$\bad{$"
    assert legend(ax) == [r"_y = \$out", "_y = _in $^$", "_mine"]
    assert legend(ds.plot.parameters(fit)) == ["intercept", r"$\bad{$"]
    ds.plot.landscape(fit, labels=["$_$"])
    for number in plt.get_fignums():  # As mathematics, these names would raise here.
        plt.figure(number).draw_without_rendering()
