"""The whole command, from process start to exit, against the script that it replaces."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import Row, timed

FORMULA = "signal ~ a*exp(-k*t) + c"
# The script gets starting values. The command gets none.
SCRIPT = """
import json, sys
import numpy as np, pandas as pd
from scipy.optimize import curve_fit

def decay(t, a, k, c):
    return a * np.exp(-k * t) + c

table = pd.read_csv(sys.argv[1], engine=sys.argv[2])
values, covariance = curve_fit(decay, table["t"].to_numpy(), table["signal"].to_numpy(), [1, 1, 0])
errors = np.sqrt(np.diag(covariance))
print(json.dumps({"params": dict(zip("akc", values)), "stderr": dict(zip("akc", errors))}))
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    # Both sides run from cached bytecode, as installed packages do.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, capture_output=True, check=True, env=environment).stdout


def write_decay(path, count):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 10, count)
    signal = 3 * np.exp(-0.7 * t) + 1 + rng.normal(0, 0.1, count)
    csv.write_csv(pa.table({"t": t, "signal": signal}), path)


def whole_fits(path, count, target):
    write_decay(path, count)
    ours = timed(partial(python, "-m", "downslope", "fit", path, FORMULA, "--json"), 3)
    found = json.loads(ours.result)["params"]
    for engine, label in (("c", "pandas"), ("pyarrow", "pandas (engine='pyarrow')")):
        script = timed(partial(python, "-c", SCRIPT, path, engine), 3)
        known = json.loads(script.result)
        agrees = all(abs(found[x] - known["params"][x]) < 0.1 * known["stderr"][x] for x in found)
        job, peer = f"downslope fit, CSV of {count:,} rows", f"{label} and curve_fit"
        yield Row(job, ours.best, peer, script.best, agrees, ours.first, target)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        yield from whole_fits(Path(folder, "small.csv"), 1000, target=1)
        yield from whole_fits(Path(folder, "large.csv"), 10_000_000, target=4)
    numpy = timed(partial(python, "-c", "import numpy")).best
    starts = {
        "downslope --help": ("-m", "downslope", "--help"),
        "import downslope": ("-c", "import downslope"),
        "from downslope import fit": ("-c", "from downslope import fit"),
    }
    for job, arguments in starts.items():
        yield Row(job, timed(partial(python, *arguments)).best, "import numpy", numpy, True)
