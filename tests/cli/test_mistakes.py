"""A user's mistake gives one clear message and a non-zero exit, never a traceback."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import downslope as ds

FIT = "fit line.csv 'y ~ a*x + b'"
MISTAKES = {
    "fit line.csv": "then a formula",
    "fit 'y ~ a*x' line.csv": "then a formula",
    "fit absent.csv 'y ~ a*x'": "No such file: absent.csv",
    "fit . 'y ~ a*x'": "is a folder",
    "fit https://example.invalid/a.csv 'y ~ a*x'": "is a URL",
    "fit line.csv 'why ~ a*x'": "not a column",
    "fit line.csv 'y ~ x + w'": "linear(x, w)",
    "fit line.csv 'y ~ a*x.__class__'": "cannot hold",
    """fit line.csv 'y ~ open("x")'""": "not a function that formulas have",
    f"fit line.csv 'y ~ {'(' * 99}a{')' * 99}'": "limit",
    "fit line.csv 'y ~ x[a]'": "Only a parameter",
    "fit gaps.csv 'y ~ a*x'": "--missing drop",
    "fit latin.csv 'y ~ a*x'": "--encoding",
    f"{FIT} --init a": "--init takes values such as",
    f"{FIT} --init q=1": "--init names 'q'",
    f"{FIT} --init a=one": "must be a number",
    f"{FIT} --init a=1,a=2": "twice",
    f"{FIT} --bounds a=1": "k=0:10",
    f"{FIT} --loss hubre": "Did you mean 'huber'",
    f"{FIT} --loss huber:x": "huber:delta",
    f"{FIT} --loss squared:1": "no numbers",
    f"{FIT} --penalty l2:1": "--penalty-on",
    f"{FIT} --penalty-on a": "needs a --penalty",
    f"{FIT} --penalty own.py:line --penalty-on a": "ready made",
    f"{FIT} --epochs 3": "Add --method",
    f"{FIT} --method sgd": "needs a --learning-rate",
    f"{FIT} --method adam --momentum 0.9": "for --method sgd",
    f"{FIT} --method adam --batch-size 0": "--batch-size must be",
    f"{FIT} --method adam --stop box:a=1": "pair",
    f"{FIT} --threads 0": "--threads must be",
    f"{FIT} --scratch nowhere": "not a folder",
    f"{FIT} --save line.csv": "is read by this command",
    f"{FIT} --save out --report out": "two outputs",
    f"{FIT} --save no/a.fit": "no folder",
    f"{FIT} --plot a.doc": ".png",
    "fit line.csv --model own.py:line": "--target",
    "fit line.csv --model own.py -y y": "model.py:decay",
    "fit line.csv --model absent.py:f -y y": "No such file",
    "fit line.csv --model own.py:lines -y y": "Did you mean 'line'",
    "fit line.csv --model own.py:faulty -y y": "line 4 of own.py",
    "fit line.csv --model broken.py:f -y y": "SyntaxError",
    "predict line.csv a.fit": "not a fit saved by downslope",
    "predict a.fit other.csv": "not a column",
    "predict a.fit line.csv -o a.fit": "is read by this command",
    "predict a.fit line.csv -o a.xlsx": "Choose .csv",
    "predict a.fit line.csv --keep nothing": "--keep names 'nothing'",
    "predict a.fit line.csv --interval wide": "confidence",
    "resume a.fit line.csv --epochs 2": "own budget",
    "cluster line.csv -k 0": "number of clusters",
    "cluster line.csv -k 500": "rows",
    "study line.csv 'y ~ a*x'": "--learning-rates",
    "study line.csv 'y ~ a*x' --learning-rates fast": "takes numbers",
}


@pytest.mark.parametrize("command", MISTAKES, ids=lambda command: command[:60])
def test_mistake(downslope, line, command):
    Path("gaps.csv").write_text("x,y\n1,2\n2,\n3,6\n")
    Path("other.csv").write_text("t,u\n1,2\n")
    Path("latin.csv").write_text("x,y,größe\n1,2,3\n", "cp1252")
    Path("broken.py").write_text("def f(x, a)\n")
    Path("own.py").write_text("def line(x, a):\n return a*x\ndef faulty(x, a):\n return np.exp(x)")
    ds.fit("y ~ a*x", line).save("a.fit")
    before = {path: path.read_bytes() for path in Path().iterdir()}

    outcome = downslope(*shlex.split(command))
    assert (outcome.code, outcome.out) == (1, "")
    assert outcome.err.startswith("Error: ")
    assert outcome.err.count("\n") == 1
    assert MISTAKES[command] in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


WORDS = ["x", "y", "g", "a", "b", "2", '"t"', "`x`", "exp(", "linear(", "cat(", "...", "__class__"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*WORDS, *"+-*/^@<()[],.~ \0"]), max_size=7).map("".join))
def test_any_formula_is_read_or_refused(text):
    rows = {"x": [1.0, 2.0, 3.0], "y": [2.0, 4.0, 7.0], "g": ["s", "t", "s"]}
    try:
        problem = ds.Problem(f"y ~ {text}", rows)
    except ValueError, TypeError:
        return
    assert problem.objective.model.definition.sources.keys() <= {"x", "y", "g"}
