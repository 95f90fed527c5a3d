import matplotlib.pyplot as plt
import numpy as np
import pytest

import downslope as ds

plt.switch_backend("Agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def points():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 3, 200)
    return x, 2 * x + 1 + rng.normal(0, 0.3, len(x))


@pytest.fixture(scope="session")
def problem(points):
    return ds.Problem(lambda x, a, b: a * x + b, *points, init={"a": -1, "b": 4})


@pytest.fixture(scope="session")
def fit(problem):
    return problem.fit()


@pytest.fixture(scope="session")
def sgd(problem):
    return problem.fit(ds.SGD(0.05, batch_size=20, epochs=10, sampling="replace", record="all"))


@pytest.fixture(scope="session")
def named():
    """Finds the data of the line with a label."""

    def find(ax, label):
        (line,) = [each for each in ax.lines if each.get_label() == label]
        return line.get_xydata()

    return find


@pytest.fixture(scope="session")
def legend():
    return lambda ax: [text.get_text() for text in ax.get_legend().get_texts()]
