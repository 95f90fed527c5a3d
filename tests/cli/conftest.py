import json
from typing import NamedTuple

import numpy as np
import pytest

from downslope.cli import main
from downslope.data.scratch import FOLDER_VARIABLE
from downslope.data.threads import reading_threads


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def downslope(capfd, tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(FOLDER_VARIABLE, "")
    monkeypatch.syspath_prepend(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(each) for each in arguments])
        return Outcome(ending.value.code or 0, *capfd.readouterr())

    yield run
    reading_threads.set(None)


@pytest.fixture
def write_csv(tmp_path):
    def write(name, /, **columns):
        rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
        (tmp_path / name).write_text("\n".join([",".join(columns), *rows, ""]), encoding="utf-8")
        return columns

    return write


@pytest.fixture
def line(write_csv):
    """line.csv, and its columns."""
    rng = np.random.default_rng(0)
    x, w = rng.uniform(-2, 2, 200), rng.uniform(0.5, 2, 200)
    return write_csv("line.csv", x=x, y=3 * x + 7 + rng.normal(0, 0.3, 200), w=w)
