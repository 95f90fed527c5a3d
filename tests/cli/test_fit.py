"""`downslope fit`, `resume`, `cluster` and `study`."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import downslope as ds
from downslope.data import delimited

LINE = "y ~ a*x + b"
OWN_CODE = """
import numpy as np
import downslope as ds
def line(x, a, b):
    return a * x + b
def quartic(prediction, y):
    return (prediction - y) ** 4
class Signs(ds.Descent):
    def update(self, params, gradient, state, rate, step):
        return params - rate * np.sign(gradient), ()
if __name__ == "__main__":
    raise SystemExit("The script's own work must not run.")
"""


def test_a_line_has_numpys_values_and_errors(downslope, line):
    values, covariance = np.polyfit(line["x"], line["y"], 1, cov=True)
    result = downslope("fit", "line.csv", LINE, "--json").json
    assert (result["status"], result["rows"]) == ("converged", 200)
    assert list(result["params"].values()) == pytest.approx(values)
    assert list(result["stderr"].values()) == pytest.approx(np.diag(covariance) ** 0.5)
    plain = downslope("fit", "line.csv", LINE)
    assert (plain.out.startswith("Converged"), plain.err) == (True, "")


SAME_AS_PYTHON = {
    "--bounds a=:2.5,b=0: --init a=1 --init b=1": {
        "bounds": {"a": (None, 2.5), "b": (0, None)},
        "init": {"a": 1, "b": 1},
    },
    "--fixed b=-1e0 --weights w": {"fixed": {"b": -1}, "weights": "w"},
    "--sigma w --errors sandwich": {"sigma": "w", "errors": "sandwich"},
    "--sigma 0.3 --gradient finite:1e-4": {"sigma": 0.3, "gradient": ds.Differences(1e-4)},
    "--loss quantile:0.9 --errors none": {"loss": ds.Quantile(0.9), "errors": None},
    "--penalty elastic-net:0.5,0.2 --penalty-on a,b": {
        "penalty": ds.ElasticNet(0.5, 0.2, on=["a", "b"])
    },
    "--method auto:tolerance=0.1 --engine numpy": {"method": ds.Auto(0.1), "engine": "numpy"},
    "--method sgd --learning-rate 0.01 --momentum 0.9 --nesterov --average --seed 4": {
        "method": ds.SGD(0.01, 0.9, True, average=True),
        "seed": 4,
    },
    "--method adam:beta1=0.5 --learning-rate cosine:1,50 --steps 40 --batch-size 7 "
    "--sampling replace --dtype float32": {
        "method": ds.Adam(ds.Cosine(1, 50), 0.5, steps=40, batch_size=7, sampling="replace"),
        "dtype": "float32",
    },
    "--method adagrad --learning-rate 1 --epochs 99 --stop box:a=2:4,b=6: --stop plateau:3,0.2": {
        "method": ds.AdaGrad(1, epochs=99, stop=[ds.Box(a=(2, 4), b=(6, None)), ds.Plateau(3, 0.2)])
    },
}


@pytest.mark.parametrize("options", SAME_AS_PYTHON)
def test_options_mean_what_the_keywords_do(downslope, line, options):
    fit = ds.fit(LINE, line, **SAME_AS_PYTHON[options])
    result = downslope("fit", "line.csv", LINE, "--json", *options.split()).json
    assert (result["params"], result["status"]) == (fit.params, fit.status)
    assert result["stderr"] == {k: x if np.isfinite(x) else None for k, x in fit.stderr.items()}


def test_json_has_null_for_an_infinite_error(downslope, line):
    assert downslope("fit", "line.csv", "y ~ a*x + 0*b", "--json").json["stderr"]["b"] is None


def test_a_label_cannot_command_the_terminal(downslope, write_csv):
    write_csv("a.csv", site=["a", "b\x1b[2J"] * 2, y=[1, 2, 3, 4])
    assert "level[b\\x1b[2J]" in downslope("fit", "a.csv", "y ~ level[site]").out


def test_a_failed_fit_still_gives_json(downslope, line):
    outcome = downslope("fit", "line.csv", LINE, "--method", "sgd", "--learning-rate", 9, "--json")
    assert (outcome.code, json.loads(outcome.out)["status"]) == (3, "diverged")
    assert "Lower the learning rate" in outcome.err


def test_own_function_loss_and_rule(downslope, line):
    Path("own.py").write_text(OWN_CODE)
    own = ["fit", "line.csv", "--model", "own.py:line", "-y", "y", "--json"]
    assert downslope(*own).json["params"]["a"] == pytest.approx(
        np.polyfit(line["x"], line["y"], 1)[0]
    )
    quartic = ds.fit(LINE, line, loss=lambda p, y: (p - y) ** 4)
    assert downslope(*own, "--loss", "own.py:quartic").json["loss"] == pytest.approx(quartic.loss)
    signs = ["--method", "own.py:Signs", "--learning-rate", 0.25, "--steps", 2]
    assert downslope(*own, *signs).json["params"]["b"] == 0.5


def test_every_option_for_files(downslope):
    Path("a.txt").write_text(
        "title\nday~größe\n01/02/2024~1.000,5\n02/02/2024~1.002,5\nend\n", "cp1252"
    )
    options = "--encoding cp1252 --separator ~ --decimal , --header 2 --footer 1 --scratch ."
    formula = "größe ~ a*(day - 19754) + b"
    result = downslope(
        "fit", "a.txt", formula, *options.split(), "--date-format", "%d/%m/%Y", "--json"
    )
    assert result.json["params"] == pytest.approx({"a": 2, "b": 1000.5})

    Path("b1.txt").write_text("1 2\n2 4\n")
    Path("b2.txt").write_text("3 6\n")
    result = downslope("fit", "b*.txt", "y ~ a*x", "--header", "x,y", "--json").json
    assert (result["rows"], result["params"]["a"]) == (3, pytest.approx(2))


def test_threads_reach_the_reader(downslope, line, monkeypatch):
    sizes, pool = [], delimited.ThreadPoolExecutor
    monkeypatch.setattr(delimited, "ThreadPoolExecutor", lambda n: sizes.append(n) or pool(n))
    ds.fit(LINE, "line.csv", threads=3)
    downslope("fit", "line.csv", LINE, "--threads", 1)
    assert sizes == [3, 1]


def test_pictures_and_tables_leave_standard_output_alone(downslope, line):
    outputs = ["--plot", "fit.png", "--report", "fit.html", "--table", 10, "--method", "adam"]
    outcome = downslope("fit", "line.csv", LINE, "--json", *outputs)
    assert outcome.json["steps"] == 70
    assert len(outcome.err.splitlines()) == 1 + 8
    assert Path("fit.png").read_bytes().startswith(b"\x89PNG")
    assert "a*x + b" in Path("fit.html").read_text(encoding="utf-8")


def test_resume_gives_the_bits_of_an_unbroken_run(downslope, line):
    adam = ["fit", "line.csv", LINE, "--method", "adam", "--weights", "w", "--json"]
    downslope(*adam, "--epochs", 5, "--checkpoint", "run.fit")
    resumed = downslope("resume", "run.fit", "line.csv", "--epochs", 5, "--json").json
    assert resumed["params"] == downslope(*adam, "--epochs", 10).json["params"]


def test_cluster_then_predict(downslope, write_csv):
    truth = np.arange(90) % 3
    points = np.array([[0, 0], [10, 0], [0, 20]])[truth] + np.random.default_rng(0).normal(
        size=(90, 2)
    )
    write_csv("points.csv", name=[f"p{i}" for i in truth], u=points[:, 0], v=points[:, 1])
    result = downslope(
        "cluster", "points.csv", "-k", 3, "--columns", "u,v", "--json", "--save", "k.fit"
    )
    rows = list(csv.DictReader(io.StringIO(downslope("predict", "k.fit", "points.csv").out)))
    centres = np.array(result.json["params"]["centres"])[[int(row["cluster"]) for row in rows]]
    means = np.array([points[truth == label].mean(0) for label in truth])
    assert centres == pytest.approx(means)
    distances = [float(row["distance"]) for row in rows]
    assert distances == pytest.approx(np.linalg.norm(points - means, axis=1))


def test_study_finds_the_known_step_counts(downslope, write_csv):
    x = -2 + 4 * np.arange(1000) / 1000
    write_csv("p.csv", x=x, y=x**2 + 1 + np.random.default_rng(0).normal(0, 0.1, 1000))
    options = "--learning-rates 0.02,0.2,0.3 --batch-sizes 1000 --init a=0,c=-5 --steps 900 "
    options += "--stop box:a=0.97:1.03,c=0.97:1.03 --json -o runs.csv"
    result = downslope("study", "p.csv", "y ~ a*x^2 + c", *options.split()).json
    assert result["table"]["steps"][:2] == [339, 32]
    assert result["table"]["status"] == ["stopped", "stopped", "diverged"]
    assert (result["best"]["learning_rate"], result["steps"]) == (0.2, 32)
    runs = csv.DictReader(Path("runs.csv").read_text().splitlines())
    assert [run["status"] for run in runs] == result["table"]["status"]


def imported(*arguments, stdin=""):
    """The output of a real process, and the modules that it loaded."""
    command = [sys.executable, "-X", "importtime", "-m", "downslope", *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_standard_input_and_no_needless_import():
    out, modules = imported("fit", "-", "y ~ a*x", "--json", stdin="x;y\n1;2,5\n2;5\n")
    assert json.loads(out)["params"] == pytest.approx({"a": 2.5})
    assert not modules & {"pandas", "matplotlib", "sklearn", "rich", "jinja2"}


def test_help_loads_nothing_heavy():
    out, modules = imported("fit", "--help")
    assert "Examples:" in out
    assert not modules & {"numpy", "pyarrow", "rich"}


@pytest.mark.parametrize("command", ["fit", "predict", "resume", "cluster", "study"])
def test_every_command_has_examples(downslope, command):
    assert f"downslope {command} " in downslope(command, "--help").out.partition("Examples:")[2]


def test_version_and_completion(downslope, monkeypatch):
    assert downslope("--version").out == f"downslope {ds.__version__}\n"
    assert "compdef" in downslope("--show-completion", "zsh").out
    monkeypatch.setenv("_DOWNSLOPE_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "downslope fit --date")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert downslope().out.split() == ["plain,--date-format"]


def test_a_date_format_may_name_its_column(downslope):
    Path("prices.csv").write_text("year,price\n1970,1000\n1971,1365\n1972,1730\n")
    arguments = "fit", "prices.csv", "price ~ a*year + b", "--json", "--date-format"
    assert "--date-format 'year=%Y'" in downslope(*arguments, "%Y").err
    assert downslope(*arguments, "year=%Y").json["params"] == pytest.approx({"a": 1, "b": 1000})


def test_a_models_file_runs_as_a_module_and_leaves_no_trace(downslope, line):
    Path("own.py").write_text(
        "import dataclasses, linecache\n"
        "@dataclasses.dataclass\nclass Unit:\n    size: 'float' = 1\n"
        "linecache.lazycache(__file__, globals())\n"
        "def model(x, a, b):\n    return a * x / Unit().size + b\n"
    )
    outcome = downslope("fit", "line.csv", "--model", "own.py:model", "-y", "y", "--json")
    assert (outcome.json["status"], outcome.err) == ("converged", "")
    assert not Path("__pycache__").exists()
