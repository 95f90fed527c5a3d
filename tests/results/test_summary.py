"""What a printed fit says."""

import re

import numpy as np
import pytest

import downslope as ds
from downslope.results.summary import rounded


def test_a_whole_report():
    def stretch(load, stiffness, rest, g=9.8):
        return rest + load * g / stiffness

    table = {"load": [10, 11, 12, 13, 14], "length": [3.1, 3.2, 3.5, 3.6, 3.9]}
    report = re.sub(r"Work .*", "Work", str(ds.fit(stretch, table, "length")))
    assert report.splitlines() == [
        "Converged: a minimum, checked on all rows.",
        "",
        "Model      stretch",
        "Columns    load; target length",
        "Parameters stiffness, rest",
        "Constants  g = 9.8",
        "Rows       5",
        "Loss       0.0024 (mean squared loss)",
        "Goodness   R² 0.971 on 3 degrees of freedom, AIC -12.0",
        "Method     Auto: trust-region Gauss-Newton steps",
        "Work",
        "Errors     classical, scaled by the residuals",
        "",
        "  stiffness  49.0 ± 4.9",
        "  rest       1.06 ± 0.24",
        "",
        "Strongly correlated: stiffness and rest (+0.993).",
    ]


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (1.23456, 0.0123, ("1.235", "0.012")),
        (1234.5, 99.7, ("1230", "100")),
        (-0.0001, 0.5, ("0.00", "0.50")),
        (6.02214e23, 3.1e19, ("6.02214e+23", "0.00031e+23")),
        (2.5e-9, 1.2e-10, ("2.50e-09", "0.12e-09")),
        (3.0, np.inf, ("3", "")),
    ],
)
def test_values_are_rounded_to_their_errors(value, error, shown):
    assert rounded(value, error) == shown


def test_names_stay_text_in_html():
    table = {"<b>": [1, 2, 3, 5], "g": ["<script>", "<script>", "&", "&"], "y": [1, 3, 2, 7]}
    page = ds.fit("y ~ linear(...)", table)._repr_html_()
    assert "g[&lt;script&gt;]" in page
    assert "<b>" not in page
    assert "<script>" not in page


def test_notes_name_entries_by_level_as_the_table_does():
    dose = np.repeat([1, 2, 5], 4)
    table = {"dose": dose, "x": np.where(dose == 2, 0, np.arange(12.0)), "y": np.cos(range(12))}
    assert "cannot determine 'slope[2]'." in repr(ds.fit("y ~ slope[dose]*x", table))
