"""Public data with known answers. It is kept beside the checkout, and tests skip without it."""

import json
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[2] / "shared" / "data"


def index(name):
    """An index of problems as test parameters: one that skips, if the data is absent."""
    if not (FOLDER / name).exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{FOLDER / name} is absent"))]
    folder = (FOLDER / name).parent
    entries = json.loads((FOLDER / name).read_text())
    return [
        pytest.param(
            entry | {"name": key, "path": folder / entry.get("file", f"{key}.csv")}, id=key
        )
        for key, entry in entries.items()
    ]


def read_csv(path):
    table = np.genfromtxt(path, delimiter=",", names=True)
    return {name: table[name].copy() for name in table.dtype.names}
