"""Random NumPy programs give the same values in machine code as in NumPy, or are not traced."""

import math
import random

import numpy as np
import pytest
from expressions import run, trace
from numpy.testing import assert_allclose

from downslope.data.rows import Rows
from downslope.graph.errors import UntraceableError
from downslope.graph.paths import traced_call
from downslope.graph.summaries import summaries_in
from downslope.problem.tracing.summaries import with_summaries

# In tenths, so that products land on or next to thresholds. x, y and z have one value for each row.
TENTHS = np.arange(-30, 31)
COLUMNS = {"x": TENTHS / 10, "y": (TENTHS * 7 % 11 - 5) * 1.0, "z": TENTHS + 30.0}
COLUMNS["X"] = np.column_stack([COLUMNS["y"], COLUMNS["z"] % 4, COLUMNS["z"] % 3])
PARAMS = {"a": np.float64(0.1), "b": np.float64(0.7)}

# Names stand for variables of a kind: f floats, n whole numbers, m masks, s numbers, M matrices.
# Every operation here is correctly rounded, so NumPy's result is the only right one.
EXPRESSIONS = {
    "f": [
        *("{f} + {f}", "{f} * {s} - {f}", "{f} * 0.1 - 3", "{f} * {f} + {s}", "{n} / 4", "+{f}"),
        *("{m} * {f}", "{m} + {m} + {s}", "np.sqrt(0.7**2 - {f}**2)", "np.sqrt({f} * {s} - {f})"),
        *("np.floor({f} * {s} + {f})", "{f} // {s}", "{f} % {s}", "{f} // np.abs({n})"),
        *("np.where({m}, {f}, {s})", "np.clip({f}, -1, {s})", "np.round({f} * 0.7 + {s}, 1)"),
        *(
            "{f}[:]",
            "{f}.reshape(-1)",
            "{f}.T",
            "{f}.copy()",
            "{f}.flatten()",
            "{f}[:, None][:, 0]",
        ),
        *("{f}.astype(float, copy=False)", "{m}.astype(float)", "np.full_like({f}, 0.5)", "{f}"),
        *("{M}[:, 1]", "{M}.max(1)", "np.sign({f} * {s} - {s})", "np.round({f} * 30, -1)"),
    ],
    "n": [
        *("({z} * 0.1 - 3).astype(int)", "{m} + 1", "{n} // {n}", "{n} % {n}", "{n} - {m}", "{n}"),
        *("({M} > 1).sum(1)", "np.where({m}, 2, 0)", "np.full_like({n}, 2.5)", "{M}.argmax(1)"),
        *("np.zeros_like({f}, dtype=int)", "np.maximum({n}, {m})", "{n}[:]", "{n} // 0"),
    ],
    "m": [
        *("{f} * 0.1 - 3 > 0", "{f} * {s} - {f} >= 0", "{f} * {s} + {s} == 0", "{f} * {s} != {s}"),
        *("{m} + {m}", "{m} * {m}", "np.maximum({m}, {m})", "~{m}", "{m} ^ {m}", "abs({m})", "{m}"),
        *("np.where({m}, {m}, {m})", "({M} > 1).max(1)", "({M} > 0) @ np.ones(3, bool)", "{m}[:]"),
        *("np.ones_like({m})", "np.stack([{m}, {m}], 1)[:, 1]", "({f} * {s} - 3).astype(bool)"),
    ],
    "s": ["{s}", "{s} * 3", "{s} - 0.7", "np.where({s} > 0, {s}, 2)", "np.copy({s})"],
    "M": ["{M}", "{M}[:, ::-1]", "{M}.T.T", "{M} + {n}[:, None]", "np.einsum('ij->ij', {M})"],
}
WRITES = [
    *(
        "{f} += {f}",
        "{f} *= {s}",
        "{f} -= {m}",
        "{f} /= 4",
        "{f} //= 0.7",
        "{n} += {m}",
        "{n} *= 2",
    ),
    *("{m} += {m}", "{m} *= {m}", "{m} |= {m}", "{s} += {s}", "{s} *= 2", "{M} *= 2", "{M} -= 1"),
    *("np.clip({f}, 0, 2, out={f})", "np.multiply({f}, 0.1, out={f})", "np.less({f}, 1, out={f})"),
    *("np.add({s}, 1, out={f})", "np.max({M}, 1, out={f})", "np.negative({f}, {f})"),
    *("np.add({f}, 1, out={f}, where={m})", "np.round({f}, out={f})", "{f}.clip(max=1, out={f})"),
]

# The same, in the Python that only a rebound copy of the function can trace.
EVERYDAY_EXPRESSIONS = {
    "f": [
        *("np.asarray({f})", "np.array({f})", "np.asarray({n}, float)", "np.array([{f}, {n}])[1]"),
        *("np.zeros(len({f}))", "np.full({f}.shape, {s})", "np.ones({f}.size) * {s}", "{f} * {s}"),
        *("{f} - x[{i}]", "{f} * z.max()", "{f} / len(x)", "{f} + rows[rows > 40].min()"),
        *("{f} + np.diff(rows)[{i}]", "{f} - rows[{i}:].sum()", "sum([{f}, {f}], {s})"),
        *("{f} if {s} > {s} else {f}", "{f} if np.any(rows > 59 + {i}) else -{f}", "{f}[:]"),
        *("np.piecewise({f}, [{m}, {m}], [{s}, lambda v: v * 3, np.negative])", "{f}"),
        *("np.vectorize(lambda u, v: u if u > v else v * 0.5, [float])({f}, {f})", "{M}[:, 0]"),
        *("(({f} + 2j) * ({s} - 1j * {n})).real", "np.conj({f} - 1j * {f}).imag * 1"),
        *("np.vectorize(lambda u: max(u, {s}, 0.5), [float])({f})", "np.nan_to_num({f} / {f})"),
    ],
    "n": [
        *("np.arange(len(x))", "np.zeros(len(x), int)", "np.array({n})", "{n} + int({s} * 9)"),
        *("np.piecewise({n}, [{m}], [2.5])", "np.full(x.shape[0], 2)", "{n} * math.ceil({s})"),
    ],
    "m": ["{f} > {s}", "{f} <= {n}", "np.zeros(len(x), bool)", "~{m}", "np.isclose({f}, {n})"],
    "s": [
        *("max({s}, {s})", "min([{s}, 0.3, {s}])", "float({s})", "math.sqrt(abs({s}))", "{s} - 1"),
        *("{s} if {s} < 0.5 else 2.0", "max({s}, np.sqrt({s} - 0.5))", "math.fmod({s}, 0.25)"),
        *("np.array([{s}, {s}])[1]", "math.copysign({s}, {s})", "{s} or {s}", "y[{i}] * {s}"),
    ],
    "M": ["np.zeros((len(x), 3))", "np.array({M})", "np.asarray({M})", "np.array([x, y, {f}]).T"],
}
EVERYDAY_WRITES = [
    *("{f}[{m}] = {s}", "k = {m}; {f}[k] = {f}[k] * 2", "{f}[{m}] += 1", "{n}[{m}] = {s} * 9"),
    *("k = np.where({m}); {f}[k] = {f}[k] - {n}[k]", "{m}[{m}] = False", "{M}[{M} > 1] = {s}"),
    *("{f}[{i}:] = {s}", "{f}[:{i}] *= 2", "{f}[{i}::2] = x[{i}::2][0]", "{f}[{i}] = {s}"),
    *("{f}[:] = {f}", "{f}.fill({s})", "{M}[:, 1] = {f}", "{M}[:, 2] -= {f}", "{M}[{m}] = 7"),
    *("{M}[:, ::-2] = np.array([{s}, 3])", "{M}[{m}, 0] = {s}", "{f}[5:9] = {f}[5:9] + 1"),
    *("k = {m}; part = {f}[k]; part += 1; {f}[k] = part", "part = {f}[2:]; part *= 3"),
    *("k = {m}.copy(); part = {f}[k]; k[:] = k; {f} *= 2; {f}[k] = part", "{f} += {f}"),
    *("if {s} > 0.3: {f} += 1", "np.copyto({f}, {f}, where={m})", "{f}[1:] = {f}[:-1]"),
]


class Variables(dict):
    """Fills a template, picking a variable of the right kind for each place."""

    def __init__(self, rng):
        super().__init__(f=["x", "y", "z"], n=["n"], m=["m"], s=["a", "b"], M=["X"], z=["rows"])
        self["i"] = ["0", "1", "-1", "-2", "7"]
        self.rng = rng

    def __getitem__(self, kind):
        return self.rng.choice(self.get(kind))


def random_program(rng, expressions=EXPRESSIONS, writes=WRITES):
    """Returns its source. It gives the variables that it made last, and some older ones."""
    variables = Variables(rng)
    lines = ["rows = z.copy()", "n = y.astype(int)", "m = x > 0"]
    for number in range(12):
        if rng.random() < 0.3:
            lines.append(rng.choice(writes).format_map(variables))
        else:
            kind = rng.choice("ffffnnmmmsM")
            lines.append(f"v{number} = {rng.choice(expressions[kind]).format_map(variables)}")
            variables.get(kind).append(f"v{number}")
    results = [name for kind in "fnm" for name in variables.get(kind)[-3:]]
    lines.append(
        f"return np.stack([{', '.join(results)}, {'rows * {s}'.format_map(variables)}], 1)"
    )
    return "\n    ".join(["def program(x, y, z, X, a, b):", *lines])


def compare(source, engines=("native", "numpy")):
    """Returns whether the program was traced."""
    scope = {"np": np, "math": math}
    exec(source, scope)
    try:
        node, _ = trace(lambda **given: traced_call(scope["program"], **given), COLUMNS, PARAMS)
    except UntraceableError:
        return False
    with np.errstate(all="ignore"):
        expected = scope["program"](**{name: x.copy() for name, x in COLUMNS.items()}, **PARAMS)
    rows, summaries = with_summaries(summaries_in((node,)), Rows(COLUMNS, len(TENTHS)))
    for engine in engines:
        (found,) = run(engine, [node], rows.columns, PARAMS | summaries)
        assert_allclose(found, expected, rtol=1e-12, atol=1e-12, err_msg=f"{engine}\n{source}")
    return True


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    rng = random.Random(seed)
    traced = [compare(random_program(rng)) for _ in range(40)]
    assert sum(traced) >= 20  # Falling back is always right, but must not be the rule.


@pytest.mark.parametrize("seed", range(4))
def test_random_everyday_programs(seed):
    rng = random.Random(seed)
    sources = [random_program(rng, EVERYDAY_EXPRESSIONS, EVERYDAY_WRITES) for _ in range(40)]
    traced = [compare(x, ["numpy"] if i % 8 else ["native"]) for i, x in enumerate(sources)]
    assert sum(traced) >= 20
