"""The code for other vectors than this processor has."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from downslope.native.jit import vector_registers

TESTS = Path(__file__).parents[1]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("cpu", "features", "width"), [("haswell", "+avx2,+fma", 32), ("x86-64", "", 16)]
)
def test_the_same_answers(cpu, features, width):
    if vector_registers()[0] <= width:
        pytest.skip("the other tests already run with these vectors")
    assert_tests_pass_after(f"jit._host(); jit._host = lambda: ({cpu!r}, {features!r})")


def test_the_plans_for_the_widest_vectors():
    """LLVM splits them into this processor's own."""
    if vector_registers()[0] == 64:
        pytest.skip("the other tests already run with these vectors")
    assert_tests_pass_after("jit.vector_registers = lambda: (64, 32)")


def assert_tests_pass_after(change):
    program = (
        f"import sys, pytest; from downslope.native import jit; {change};"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = ["native/test_elementary.py", "native/test_wide_shapes.py", "graph/test_derivatives.py"]
    chosen = "test_elementary or test_wide_shapes or (test_ordinary_numpy and native)"
    run = subprocess.run(
        [sys.executable, "-c", program, "-q", "-k", chosen, *(os.fspath(TESTS / x) for x in files)],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:]
