"""A fit for each group or file, from the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FORMULA = "y ~ a*x + b"


@pytest.fixture
def wells(write_csv):
    """wells.csv, in which one well has a missing value; and the lines of the other two."""
    rng = np.random.default_rng(0)
    well, x = np.tile(["=1+1", "B2", "C3"], 10), rng.uniform(0, 5, 30)
    y = np.tile([1, 2, 3], 10) * x + rng.normal(0, 0.1, 30)
    y[5] = np.nan
    write_csv("wells.csv", well=well, x=x, y=y)
    for at, name in enumerate(["one.csv", "two.csv"]):
        write_csv(name, x=x[at::3], y=y[at::3], file=well[at::3])
    return np.array([np.polyfit(x[at::3], y[at::3], 1) for at in (0, 1)])


def test_the_table_is_written_and_text_stays_text(downslope, wells):
    outcome = downslope("fit", "wells.csv", FORMULA, "--by", "well", "--output", "table.csv")
    assert (outcome.code, outcome.out.splitlines()[0]) == (0, "2 converged, 1 failed, of 3 fits.")
    table = pd.read_csv("table.csv")
    assert table["well"].tolist() == ["'=1+1", "B2", "C3"]
    np.testing.assert_allclose(table[["a", "b"]][:2], wells)
    assert "line 7" in table["reason"][2]
    piped = downslope("fit", "wells.csv", FORMULA, "--by", "well", "-o", "-")
    assert (piped.out, piped.err) == (
        Path("table.csv").read_text(),
        "Warning: 1 of 3 fits failed.\n",
    )


def test_a_fit_for_each_file(downslope, wells, write_csv):
    write_csv("none.csv", x=[], y=[])
    found = downslope("fit", "two.csv", "one.csv", "none.csv", FORMULA, "--by-file", "--json").json
    assert found["keys"] == ["none.csv", "one.csv", "two.csv"]
    assert found["reasons"] == ["The data has no rows.", None, None]
    np.testing.assert_allclose(found["params"]["a"][1:], wells[:, 0])


def test_saved_fits_predict_each_row_by_its_group(downslope, wells, write_csv):
    downslope("fit", "wells.csv", FORMULA, "--by", "well", "--save", "wells.fit")
    write_csv("new.csv", well=["B2", "=1+1"], x=[1, 1])
    lines = downslope("predict", "wells.fit", "new.csv").out.split()
    np.testing.assert_allclose(np.array(lines[1:], float), wells.sum(1)[::-1])
    assert "only a single fit" in downslope("resume", "wells.fit", "wells.csv").err


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--by", "wel"], 1, "--by names 'wel', which is not a column"),
        (["--output", "table.csv"], 1, "needs --by"),
        (["--by", "well", "--output", "wells.csv"], 1, "Will not write"),
        (["--by", "well", "--output", "table.xlsx"], 1, "Cannot write .xlsx"),
        (["--by", "x"], 3, "Every fit failed"),
    ],
)
def test_mistakes(downslope, wells, arguments, code, message):
    outcome = downslope("fit", "wells.csv", FORMULA, *arguments)
    assert (outcome.code, message in outcome.err) == (code, True)
