"""Writes a saved fit in the current format, which every later version must still open.

Run `python tests/results/sample_fits.py` when the format changes. A released version's file is
never written again.
"""

from pathlib import Path

import numpy as np

import downslope as ds
from downslope.results.schema import VERSION

ROWS = {"t": np.arange(12.0), "site": ["north", "south", "west"] * 4}
ROWS["y"] = 2 + 0.5 * ROWS["t"] + np.tile([0, 1, -1], 4) + 0.3 * np.cos(ROWS["t"])


def sample_path(version):
    return Path(__file__).with_name(f"version{version}.fit")


def sample_fit(epochs):
    method = ds.Adam(ds.InversePower(0.3), batch_size=4, epochs=epochs, sampling="sequential")
    return ds.fit("y ~ linear(t, site)", ROWS, method=method)


if __name__ == "__main__":
    sample_fit(epochs=5).save(sample_path(VERSION))
