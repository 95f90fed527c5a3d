"""`downslope predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import downslope as ds
from downslope.data import records, scratch


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Make a small file take many blocks."""
    monkeypatch.setattr(records, "BLOCK_SIZE", 2048)


@pytest.fixture
def predicted(downslope):
    def run(*arguments):
        outcome = downslope("predict", *arguments)
        assert outcome.code == 0, outcome.err
        Path("out.csv").write_text(outcome.out, encoding="utf-8")
        return pd.read_csv("out.csv", dtype={"id": str, "site": str})

    return run


@pytest.mark.parametrize(("kind", "prefix"), [("confidence", "mean"), ("prediction", "obs")])
def test_intervals_are_those_of_statsmodels(downslope, predicted, line, kind, prefix):
    downslope("fit", "line.csv", "y ~ linear(x)", "--save", "a.fit")
    table = predicted("a.fit", "line.csv", "--interval", kind, "--level", 0.9)
    known = sm.OLS(line["y"], sm.add_constant(line["x"])).fit().get_prediction().summary_frame(0.1)
    assert list(table) == ["prediction", "low", "high"]
    np.testing.assert_allclose(table, known[["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]])


def test_new_error_bars_widen_each_row(downslope, predicted, line):
    downslope("fit", "line.csv", "y ~ linear(x)", "--sigma", 1e-9, "--save", "a.fit")
    table = predicted("a.fit", "line.csv", "--interval", "prediction", "--sigma", "w")
    np.testing.assert_allclose(table["high"] - table["prediction"], 1.959964 * line["w"], 1e-6)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv.gz", pd.read_csv),
        ("out.tsv", lambda path: pd.read_csv(path, sep="\t")),
        ("out.parquet", pd.read_parquet),
    ],
)
def test_one_row_for_each_input_row(downslope, write_csv, name, read):
    ds.fit("y ~ a*x", {"x": [1, 2], "y": [2, 4]}).save("a.fit")
    x = np.arange(2000.0)
    x[[0, 1000, 1999]] = np.nan
    write_csv("new.csv", id=[f"r{i}" for i in range(2000)], X=x, prediction=np.ones(2000))
    assert downslope("predict", "a.fit", "new.csv", "-o", name, "--keep", "*").code == 0
    assert list(read(name)) == ["id", "X", "prediction", "fitted_prediction"]
    assert list(read(name)["id"]) == [f"r{i}" for i in range(2000)]
    np.testing.assert_allclose(read(name)["fitted_prediction"], 2 * x)
    assert downslope("predict", "a.fit", "new.csv", "-o", name).code == 0
    np.testing.assert_allclose(read(name)["prediction"], 2 * x)


def test_a_large_file_needs_no_scratch_space(predicted, write_csv, monkeypatch):
    ds.fit("y ~ a*x", {"x": [1, 2], "y": [2, 4]}).save("a.fit")
    write_csv("new.csv", x=np.arange(20_000) + 0.5)
    monkeypatch.setattr(scratch, "MEMORY_LIMIT", 32_000)
    monkeypatch.setenv(scratch.FOLDER_VARIABLE, "no/such/folder")
    assert len(predicted("a.fit", "new.csv")) == 20_000


def test_labels_that_look_like_numbers_stay_apart(predicted, write_csv):
    ds.fit("y ~ level[site]", {"site": ["007", "7", "A", "B", "C"], "y": range(5)}).save("a.fit")
    write_csv("new.csv", site=["007"] * 2000 + ["7"] * 2000)
    table = predicted("a.fit", "new.csv", "--keep", "site")
    assert table.groupby("site")["prediction"].agg("max").round(6).to_dict() == {"007": 0, "7": 1}


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 1], [False, True], ["a", "b", "c"]])
def test_classes_and_probabilities(predicted, write_csv, labels):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    codes = np.digitize(x + rng.normal(size=300), [0, 1][: len(labels) - 1])
    loss = "logit" if len(labels) == 2 else "softmax"
    ds.fit("y ~ linear(x)", {"x": x, "y": np.take(labels, codes)}, loss=loss).save("a.fit")
    write_csv("new.csv", x=[*x, "NA"], other=range(301))
    table = predicted("a.fit", "new.csv")
    known = sm.MNLogit(codes, sm.add_constant(x)).fit(disp=False).predict()
    assert list(table) == ["class", *(f"probability_{label}" for label in labels)]
    np.testing.assert_allclose(table.iloc[:-1, 1:], known, atol=1e-6)
    assert list(table["class"][:-1]) == list(np.take(labels, known.argmax(1)))
    assert table.iloc[-1].isna().all()


def test_a_model_that_mixes_rows_sees_them_all(downslope, predicted, line):
    Path("own.py").write_text("def centred(x, a, b):\n    return a * (x - x.mean()) + b\n")
    downslope("fit", "line.csv", "--model", "own.py:centred", "-y", "y", "--save", "a.fit")
    table = predicted("a.fit", "line.csv", "--model", "own.py:centred")
    expected = np.polyval(np.polyfit(line["x"], line["y"], 1), line["x"])
    np.testing.assert_allclose(table["prediction"], expected, 1e-6)


def test_text_cannot_become_a_spreadsheet_formula(predicted, write_csv):
    rows = {"x": [0, 1, 2, 3], "y": ["=1+1", "@SUM(A1)"] * 2}
    ds.fit("y ~ linear(x)", rows, loss="logit").save("a.fit")
    notes = ["+cmd|x", "-2+3", "-2.5", " =A1", "fine"]
    write_csv("new.csv", **{"x": [-9, 9, 9, 9, 9], "=note": notes})
    table = predicted("a.fit", "new.csv", "--keep", "=note")
    assert list(table["'=note"]) == ["'+cmd|x", "'-2+3", "-2.5", "' =A1", "fine"]
    assert list(table["class"][:2]) == ["'=1+1", "'@SUM(A1)"]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_late_fault_names_its_line_and_leaves_the_old_output(downslope, write_csv, name):
    ds.fit("y ~ a*x", {"x": [1, 2], "y": [2, 4]}).save("a.fit")
    write_csv("new.csv", x=[*range(3000), "oops"])
    Path(name).write_text("old")
    outcome = downslope("predict", "a.fit", "new.csv", "-o", name)
    assert (outcome.code, "line 3002" in outcome.err) == (1, True)
    assert Path(name).read_text() == "old"
    assert len(list(Path().iterdir())) == 3
