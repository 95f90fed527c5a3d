import base64
import pickle
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm

import downslope as ds


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        """The words in each."""
        encoded = [link.partition(",")[2] for link in self.links if link.startswith("data:image")]
        return [list(ElementTree.fromstring(base64.b64decode(x)).itertext()) for x in encoded]


@pytest.mark.filterwarnings("error")
def test_a_report_is_one_page_in_which_names_stay_text(points, tmp_path):
    name = "<script>$温度^$&</script>"
    fit = ds.fit(f"y ~ linear(`{name}`)", {name: points[0], "y": points[1]})
    fit.report(tmp_path / "fit.html")
    page = Page(tmp_path / "fit.html")
    assert [each.name for each in tmp_path.iterdir()] == ["fit.html"]
    assert all(link.startswith("data:") for link in page.links)
    assert "script" not in page.tags
    assert page.text.index("Converged") < page.text.index("Standard error")
    assert name in page.text
    curve, correlations = page.pictures
    assert name in curve
    assert name[:15] in "".join(correlations)
    assert not plt.get_fignums()


def test_a_report_gives_intervals_and_leaves_out_a_short_descent(fit, points, tmp_path):
    fit.report(tmp_path / "fit.html")
    page = Page(tmp_path / "fit.html")
    reference = sm.OLS(points[1], sm.add_constant(points[0])).fit()
    assert "{:.3f} to {:.3f}".format(*reference.conf_int()[1]) in page.text
    curve, correlations = page.pictures
    covariance = reference.cov_params()
    assert "residual" in curve
    assert f"{covariance[0, 1] / reference.bse.prod():+.2f}" in correlations


def test_a_hand_set_fit_reports_its_descent_even_without_rows(points, tmp_path):
    fit = ds.fit("y ~ a*x", dict(zip("xy", points, strict=True)), method=ds.SGD(0.01, steps=20))
    pickle.loads(pickle.dumps(fit)).report(tmp_path / "fit.html")
    assert ["step" in words for words in Page(tmp_path / "fit.html").pictures] == [True, True]


def test_a_failed_fit_has_a_report_too(problem, tmp_path):
    with pytest.raises(ds.FitError) as caught:
        problem.fit(ds.SGD(50.0, steps=1000))
    caught.value.fit.report(tmp_path / "fit.html")
    assert "Diverged" in Page(tmp_path / "fit.html").text


@pytest.fixture(scope="module")
def study(problem):
    method = ds.SGD(0.1, steps=200, stop=ds.Box(a=(1.9, 2.1), b=(0.9, 1.1)))
    return ds.study(problem, method, [0.001, 0.1, 5], [50, 200], repeats=3)


def test_a_study_report(study, tmp_path):
    study.report(tmp_path / "study.html")
    page = Page(tmp_path / "study.html")
    assert "Best: learning rate 0.1, batch size 50" in page.text
    assert len(page.pictures) == 5
    assert not plt.get_fignums()


def test_a_sweep_shows_medians_and_marks_failures(study, named, legend):
    ax = study.plot()
    assert legend(ax) == ["batch 50", "batch 200", "diverged", "budget ran out"]
    median = np.median(study.table["steps"][6:9])
    np.testing.assert_array_equal(named(ax, "batch 50"), [[0.001, 200], [0.1, median], [5, np.nan]])
    assert study.plot("seconds_per_step").get_xlabel() == "batch size"


def test_the_grid_has_each_path_in_its_place(study):
    given = plt.subplots(2, 3)[1]
    grid = study.plot("paths", ax=given, a=(-2, 3))
    assert (grid == given).all()
    assert grid[1, 2].get_title() == "rate 5\ndiverged"
    assert grid[1, 0].get_ylabel() == "batch 200\nb"
    steps = study.fits[9].history.params
    np.testing.assert_array_equal(grid[1, 1].lines[0].get_xydata()[:-1], np.c_[*steps.values()])


def test_schedules_and_methods_in_a_sweep(problem, legend):
    rates = [ds.Cosine(0.1, 50), ds.InversePower(0.1), 0.01]
    ax = ds.study(problem, [ds.SGD(1, steps=50), ds.Adam(steps=50)], rates).plot()
    assert legend(ax) == ["SGD", "Adam"]
    assert [each.get_text()[:6] for each in ax.get_xticklabels()] == ["Cosine", "Invers", "0.01"]
