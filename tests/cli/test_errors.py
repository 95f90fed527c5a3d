"""Trials, kinds of errors, weighted prediction intervals and comparisons, from the command."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose


def test_trials(downslope, write_csv):
    write_csv("table.csv", x=[0, 1], k=[40, 70], n=[200, 200])
    for trials in ("n", 200):
        options = "--loss", "logit", "--trials", trials, "--json"
        found = downslope("fit", "table.csv", "k ~ a + b*x", *options).json
        assert found["stderr"]["b"] == pytest.approx((1 / 40 + 1 / 160 + 1 / 70 + 1 / 130) ** 0.5)


def test_clustered_errors(downslope, write_csv, line):
    frame = pd.DataFrame(write_csv("g.csv", **line, g=np.arange(200) // 10))
    found = downslope("fit", "g.csv", "y ~ a + b*x", "--errors", "clustered:g", "--json").json
    theirs = smf.ols("y ~ x", frame).fit(cov_type="cluster", cov_kwds={"groups": frame.g})
    assert_allclose(list(found["stderr"].values()), theirs.bse)
    assert "clustered:COLUMN" in downslope("fit", "g.csv", "y ~ a*x", "--errors", "clustered").err


def test_compare(downslope, line):
    for name, formula in [("a.fit", "y ~ a + b*x"), ("b.fit", "y ~ a + b*x + c*w")]:
        assert "R² 0.99" in downslope("fit", "line.csv", formula, "--save", name).out
    small, large = (smf.ols(x, pd.DataFrame(line)).fit() for x in ("y ~ x", "y ~ x + w"))
    found = downslope("compare", "a.fit", "b.fit", "--json").json
    assert found["p"][1] == pytest.approx(large.compare_f_test(small)[1])
    assert "F test on 1 and 197" in downslope("compare", "a.fit", "b.fit").out


def test_a_prediction_interval_reads_the_weights(downslope, line):
    downslope("fit", "line.csv", "y ~ a + b*x", "--weights", "w", "--save", "a.fit")
    outcome = downslope("predict", "a.fit", "line.csv", "--interval", "prediction")
    assert outcome.code == 0, outcome.err
    theirs = smf.wls("y ~ x", pd.DataFrame(line), weights=line["w"]).fit().get_prediction()
    assert_allclose(
        pd.read_csv(io.StringIO(outcome.out))[["low", "high"]], theirs.conf_int(obs=True)
    )
