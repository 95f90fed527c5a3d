import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import downslope as ds

LINE = "fit", "line.csv", "y ~ a*x + b"


def test_ties_priors_and_errors_on_the_input_are_the_librarys(downslope, line):
    more = "--tied", "b=max(2*a, 1)", "--prior", "a=3:0.01", "--sigma", 0.3, "--sigma-x", "x=w"
    found = downslope(*LINE, *more, "--json").json
    keywords = {"tied": {"b": "2*a"}, "priors": {"a": (3, 0.01)}, "sigma_x": {"x": "w"}}
    fit = ds.fit(LINE[2], line, sigma=0.3, **keywords)
    assert found["params"] == pytest.approx(fit.params)
    assert found["stderr"] == pytest.approx(fit.stderr)


def test_intervals_and_derived_quantities_agree_with_statsmodels(downslope, line):
    more = "--intervals", "profile", "--level", 0.9, "--derive", "at_2=2*a + b", "--derive", "-b/a"
    found, peer = (
        downslope(*LINE, *more, "--json").json,
        sm.OLS(line["y"], np.vander(line["x"], 2)).fit(),
    )
    assert_allclose(list(found["intervals"].values()), peer.conf_int(0.1), 1e-6)
    derived = found["derived"]["at_2"]
    assert_allclose([[derived["low"], derived["high"]]], peer.t_test([2, 1]).conf_int(0.1))
    text = downslope(*LINE, *more).out
    assert f"90% intervals (profile)\n  a  {peer.conf_int(0.1)[0, 0]:.3f} to" in text
    assert f"-b/a  {-peer.params[1] / peer.params[0]:.3f} ±" in text


def test_a_derived_quantity_is_a_column_of_many_fits(downslope, write_csv):
    write_csv("runs.csv", run=[1, 1, 2, 2], y=[1, 3, 4, 8])
    command = "fit", "runs.csv", "y ~ m", "--by", "run", "--derive", "twice=2*m"
    table = np.genfromtxt(
        downslope(*command, "-o", "-").out.splitlines(), delimiter=",", names=True
    )
    assert_allclose([table["twice"], table["twice_stderr"]], [[4, 12], [2, 4]])
    assert "12.0 ± 4.0" in downslope(*command).out


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--tied", "b"], "--tied takes values such as"),
        (["--tied", "a=b,b=a"], "cycle"),
        (["--prior", "a=3"], "--prior takes values such as"),
        (["--derive", "2*z"], "names 'z'"),
        (["--intervals", "profile", "--by", "w"], "single fit"),
    ],
)
def test_mistakes(downslope, line, more, message):
    outcome = downslope(*LINE, *more)
    assert outcome.code
    assert message in outcome.err
