"""The demonstration: a trend and a yearly cycle in the Mauna Loa record."""

from pathlib import Path

import numpy as np
import pytest

CO2 = Path(__file__).parents[2] / "examples" / "co2.csv"
CYCLE = "s*sin(2*pi*year) + c*cos(2*pi*year)"
DEMO = f"co2 ~ level + rise*(year - 1980) + bend*(year - 1980)^2 + {CYCLE}"
# A hand-set method scales nothing, so its formula counts the years in twenties.
SCALED = f"co2 ~ level + rise*(year - 1980)/20 + bend*((year - 1980)/20)^2 + {CYCLE}"


@pytest.mark.parametrize(
    "arguments",
    [
        [DEMO],
        ["co2 ~ a + b*year + c*year^2 + height*sin(2*pi*year + phase)"],
        [SCALED, "--method", "sgd", "--learning-rate", "0.02", "--epochs", "100"],
        [SCALED, "--method", "adam", "--learning-rate", "cosine:1,7000", "--epochs", "100"],
    ],
    ids=["demo", "raw years and a phase", "sgd", "adam"],
)
def test_loss_is_within_one_percent_of_least_squares(downslope, arguments):
    year, co2 = np.loadtxt(CO2, delimiter=",", skiprows=1, unpack=True)
    angle = 2 * np.pi * year
    design = np.column_stack([np.vander(year - 1980, 3), np.sin(angle), np.cos(angle)])
    least = np.linalg.lstsq(design, co2)[1][0] / len(co2)

    result = downslope("fit", CO2, *arguments, "--json").json
    assert result["rows"] == 2225
    assert result["loss"] == pytest.approx(least, rel=0.01)
