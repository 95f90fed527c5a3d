"""Routines give in machine code what they give in Python."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from downslope.native.jit import Effort
from downslope.native.routines import Routine, binding

LIMIT = 1.5


def spread(vector):
    return vector.max() - vector.min()


class Inner:
    def __init__(self, matrix):
        self.matrix, self.calls = matrix, 0

    def times(self, vector):
        self.calls += 1
        return self.matrix @ vector - vector @ abs(self.matrix)


class Sample:
    def __init__(self, seed, size):
        rng = np.random.default_rng(seed)
        self.inner, self.vector = Inner(rng.normal(size=(size, size))), rng.normal(size=size)
        self.mask, self.order = rng.random(size) < 0.5, rng.permutation(size)
        self.records = np.zeros(3, [("count", int), ("flag", bool), ("values", float, size)])
        self.weight = 0.5

    def run(self, rounds):
        total, vector = 0.0, self.vector
        for i in range(rounds):
            moved = np.clip(self.inner.times(vector), -LIMIT, LIMIT)
            moved[self.order] = np.where(self.mask | (vector > 0), np.sqrt(abs(vector)), -vector)
            moved += np.sign(moved) * self.inner.matrix.diagonal() / (1 + np.square(moved))
            if -1 < moved[0] <= 1 and not self.mask.all():
                total += spread(moved)
            elif total > 3 or (moved < -LIMIT).any():
                break
            else:
                total, self.weight = max(total, self.weight), min(total, 2)
            vector[:] = np.maximum(moved, -1)
            self.inner.matrix[:] = self.inner.matrix * 0.5 + vector[:, None] * vector / len(vector)
            record = self.records[i if i < 3 else 2]
            record["count"], record["flag"] = record["count"] + 1, np.isfinite(total)
            record["values"][:] = total * vector
        while total > 1:
            total /= 2
        self.vector[0] = total
        return self.inner.calls


@given(st.integers(0, 999), st.integers(1, 9))
@settings(max_examples=60)
def test_machine_code_agrees_with_python(seed, size):
    python, native = Sample(seed, size), Sample(seed, size)
    routine = Routine(native.run, size)
    assert [routine(4), routine(1)] == [python.run(4), python.run(1)]
    assert_allclose(native.vector, python.vector, rtol=1e-11)
    for name in python.records.dtype.names:
        assert_allclose(native.records[name], python.records[name], rtol=1e-11)


def test_optimising_and_the_cache_change_no_bit(monkeypatch, tmp_path):
    def result():
        sample = Sample(1, 7)
        Routine(sample.run, 7)(5)
        return sample.records["values"]

    def forget():
        monkeypatch.setattr(binding, "_compiled_method", cache(binding._CompiledMethod))

    monkeypatch.setattr("sys.pycache_prefix", str(tmp_path))
    forget()
    first = result()
    compiled = Routine(Sample(0, 2).run, 2).compiled
    compiled.compile(Sample(0, 2), Effort.FULL)
    assert_array_equal(result(), first)

    forget()
    with monkeypatch.context() as patch:
        patch.setattr(binding, "object_code", lambda *_: pytest.fail("It compiled again."))
        assert_array_equal(result(), first)
    compiled.path.write_bytes(compiled.path.read_bytes()[:-9])
    forget()
    assert_array_equal(result(), first)

    Routine(Sample(0, 7).run, 7).specialise()
    forget()
    assert [Routine(Sample(0, size).run, size).compiled.size for size in (6, 7)] == [None, 7]
    assert_array_equal(result(), first)


class Unsupported:
    def __init__(self):
        self.vector = np.zeros(2)

    def rebinds(self):
        self.vector = self.vector + 1
        return 0

    def sorts(self):
        self.vector[:] = np.sort(self.vector)
        return 0

    def narrows(self):
        count = 0
        count = count + 0.5
        return 0


@pytest.mark.parametrize("name", ["rebinds", "sorts", "narrows"])
def test_what_would_differ_from_python_is_refused(name):
    with pytest.raises(NotImplementedError):
        Routine(getattr(Unsupported(), name), 2)


class Total:
    def __init__(self):
        self.values = np.arange(5)

    def run(self):
        return 1 if self.values.sum() > 9 else 0


def test_a_routine_without_arguments_keeps_its_size():
    routine = Routine(Total().run, 5)
    assert [routine(), routine()] == [1, 1]
