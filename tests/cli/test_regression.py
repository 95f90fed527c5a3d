"""Families, means and unseen levels in the command."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import downslope as ds


@pytest.fixture
def counts(write_csv):
    rng = np.random.default_rng(0)
    x, film = rng.normal(size=200), rng.choice([*"abc"], 200)
    write_csv("new.csv", x=[0.5, 1.0], film=["a", "z"])
    return write_csv("counts.csv", x=x, film=film, y=1 + rng.poisson(rng.gamma(2, np.exp(1 + x))))


def table_of(outcome):
    assert outcome.code == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


@pytest.mark.parametrize(
    ("name", "loss"),
    [("gamma", "gamma"), ("tweedie:1.3", ds.Tweedie(1.3)), ("negative_binomial",) * 2],
)
def test_families_have_names(downslope, counts, name, loss):
    formula, engine = "y ~ exp(linear(x))", ("--engine", "numpy")
    found = downslope("fit", "counts.csv", formula, "--loss", name, *engine, "--json").json
    expected = ds.fit(formula, counts, loss=loss, engine="numpy")
    assert found["stderr"] == pytest.approx(expected.stderr)
    assert found["dispersion"] == pytest.approx(expected.dispersion)


def test_predict_adds_the_mean_and_can_allow_new_levels(downslope, counts):
    fit = ds.fit("y ~ linear(x, film)", counts, loss="log_poisson", engine="numpy")
    fit.save("a.fit")
    assert "--unseen" in downslope("predict", "a.fit", "new.csv").err
    blanked = table_of(downslope("predict", "a.fit", "new.csv", "--unseen", "nan"))
    assert blanked["mean"].isna().tolist() == [False, True]
    command = "predict", "a.fit", "new.csv", "--unseen", "average", "--interval"
    found = table_of(downslope(*command, "confidence"))
    assert [*found] == ["prediction", "low", "high", "mean", "mean_low", "mean_high"]
    assert_allclose(found.prediction, fit.predict("new.csv", unseen="average"))
    assert_allclose(found.iloc[:, 3:], np.exp(found.iloc[:, :3]))
    new_counts = table_of(downslope(*command, "prediction"))
    assert (new_counts.low < found.mean_low).all()
    assert (new_counts.high > found.mean_high).all()
