"""The package's names load on first use, and behave as ordinary ones do."""

import subprocess
import sys

import pytest

HEAVY = "{'numpy', 'scipy', 'pyarrow', 'llvmlite', 'matplotlib', 'sklearn', 'rich'}"
SCRIPTS = {
    "import and dir": f"""
assert set(dir(ds)) >= set(ds.__all__)
assert not {HEAVY} & sys.modules.keys()
""",
    "the command's help": f"""
from downslope.cli.app import app
for command in ([], *([name] for name in app.commands)):
    app([*command, "--help"], standalone_mode=False)
assert not {HEAVY} & sys.modules.keys()
""",
    "a small fit from a start": """
import numpy as np
x = np.linspace(0, 5, 20)
y = 3 * np.exp(-x) + np.cos(7 * x) / 50
ds.fit(lambda t, a, k: a * np.exp(-k * t), x, y, init={"a": 1, "k": 2})
unused = {"scipy", "pyarrow", "numpy.ma", "numpy.random", "downslope.problem.formulas.syntax"}
assert not unused & sys.modules.keys()
""",
    "a time prepended to those of an ODE": """
import numpy as np
from scipy.integrate import odeint
t = np.linspace(1, 5, 20)
model = lambda t, k: odeint(lambda y, _: -k * y, 1, np.append(0, t))[1:, 0]
assert ds.Problem(model, t, np.exp(-t), init={"k": 1}).objective.model.untraced is None
""",
    "star import, pickling and help": """
import pickle, pydoc
from downslope import *
for name in set(ds.__all__) - {"plot"}:
    assert callable(globals()[name]), name
    assert pickle.loads(pickle.dumps(globals()[name])) is getattr(ds, name), name
assert plot is sys.modules["downslope.plot"]
assert "class KMeans" in pydoc.plain(pydoc.render_doc(ds))
""",
    "help before any use": """
import pydoc
assert "curve_fit(" in pydoc.plain(pydoc.render_doc(ds))
""",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_in_a_fresh_process(script):
    command = [sys.executable, "-W", "error", "-c", f"import sys, downslope as ds\n{script}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
