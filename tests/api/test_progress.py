"""The bar, and the table of steps."""

import io
import sys

import numpy as np
import pytest

import downslope as ds
from downslope.api import progress

x = np.linspace(-1, 1, 40)
LINE = ("y ~ a*x + b", {"x": x, "y": 3 * x + 7 + np.cos(9 * x)})
START = {"a": 0.0, "b": 0.0}


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def slow(monkeypatch):
    """Makes any fit count as one that has lasted a second."""
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize(("name", "stream"), [("stderr", Terminal), ("stdout", Notebook)])
def test_a_long_fit_shows_its_loss_and_the_time_left(name, stream, slow, monkeypatch):
    monkeypatch.setattr(sys, name, screen := stream())
    ds.fit(*LINE, method=ds.SGD(0.1), progress=False)
    assert not screen.getvalue()
    ds.fit(*LINE, method=ds.SGD(0.1))
    assert all(word in screen.getvalue() for word in ("loss", "%", "left"))
    ds.fit(*LINE)
    assert "nan" not in screen.getvalue()


def test_a_pipe_gets_nothing(slow, capsys):
    ds.fit(*LINE, method=ds.SGD(0.1))
    assert capsys.readouterr() == ("", "")


def test_a_short_fit_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 1e6)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    ds.fit(*LINE, method=ds.SGD(0.1))
    assert not screen.getvalue()


def test_the_table_has_every_nth_step_of_a_plain_loop(capsys):
    method = ds.SGD(0.001, batch_size=40, steps=3500)
    ds.fit(*LINE, init=START, method=method, progress=700)
    header, *lines = capsys.readouterr().err.splitlines()
    assert " ".join(header.split()) == "epoch step loss gradient norm step length a b d/d a d/d b"

    design, theta, expected = np.vander(x, 2), np.zeros(2), []
    for step in range(1, 3501):
        residuals = design @ theta - LINE[1]["y"]
        slope = 2 * residuals @ design / 40
        theta = theta - 0.001 * slope
        norm = np.linalg.norm(slope)
        if step % 700 == 0:
            expected.append([step, step, np.mean(residuals**2), norm, norm / 1000, *theta, *slope])
    np.testing.assert_allclose(np.loadtxt(lines[1:]), expected, rtol=1e-5)
    assert method.record is None


def test_the_table_ends_with_the_last_step_and_changes_no_result(capsys):
    method = ds.Adam(0.1, steps=25)
    shown = ds.fit(*LINE, method=method, progress=10)
    steps = np.loadtxt(capsys.readouterr().err.splitlines()[1:])[:, 1]
    assert list(steps) == [0, 10, 20, 25]
    assert shown.params == ds.fit(*LINE, method=method).params


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"progress": "yes"}, "progress must be"),
        ({"progress": 0.5}, "progress must be"),
        ({"callback": 3}, "callback must be"),
        ({"checkpoint": "no/such/folder/run.fit"}, "no folder"),
        ({"progres": True}, "Did you mean 'progress'"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ds.fit(*LINE, **keywords)
