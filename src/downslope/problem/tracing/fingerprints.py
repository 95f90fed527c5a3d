"""Tells, without tracing it again, that a function still computes what it did.

A fingerprint covers a function's code and the values of all that it refers to. It exists only if
none of those can change unseen: numbers, text, small arrays, NumPy's, SciPy's and `math`'s
functions, and other such Python functions. An object with attributes, or a list, rules it out.
"""

import builtins
import dis
import sys
from collections.abc import Hashable
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType

import numpy as np

_LIBRARIES = ("numpy", "scipy", "math", "cmath")
_BUILTINS = "abs all any bool complex enumerate float int isinstance len list max min pow range"
_PURE_BUILTINS = {*_BUILTINS.split(), "reversed", "round", "sum", "tuple", "zip", "ValueError"}
_PURE_BUILTINS |= {"hasattr", "type", "AssertionError", "TypeError"}
_MAX_ARRAY_BYTES, _MAX_DEPTH = 4096, 8


class _ChangeableError(Exception):
    """A value could change without its fingerprint doing so."""


def fingerprint(function: object) -> Hashable | None:
    """Return a value that is equal only for functions that compute the same, or None."""
    try:
        return _of(function, _MAX_DEPTH)
    except _ChangeableError, ValueError:  # The latter is from a cell that has no value yet.
        return None


def _of(value: object, depth: int) -> Hashable:
    kind = type(value)
    if kind is ModuleType and _is_library(value.__name__):  # type: ignore[attr-defined]
        return value
    if isinstance(value, FunctionType) and not value.__dict__ and depth:
        return value if _is_library(value.__module__) else _of_function(value, depth - 1)
    if isinstance(value, float):
        return "float", value.hex()
    if value is None or kind in (int, bool, str, complex) or isinstance(value, np.number):
        return kind.__name__, value
    if isinstance(value, tuple) and kind is tuple:
        return tuple([_of(each, depth) for each in value])
    if isinstance(value, np.ndarray) and kind is np.ndarray and value.dtype.kind in "fiub":
        if value.nbytes <= _MAX_ARRAY_BYTES:
            return value.dtype.str, value.shape, value.tobytes()
    elif callable(value) and (_is_library_function(value) or _is_stateless(value)):
        return value
    raise _ChangeableError


def _of_function(function: FunctionType, depth: int) -> Hashable:
    code, scope = function.__code__, function.__globals__
    parts: list[Hashable] = [code]
    for name in _global_names(code):
        if name in scope:
            parts.append(_of(scope[name], depth))
        elif name in _PURE_BUILTINS:
            parts.append(getattr(builtins, name))
        else:
            raise _ChangeableError
    if function.__closure__:
        parts += [_of(cell.cell_contents, depth) for cell in function.__closure__]
    if function.__defaults__ or function.__kwdefaults__:
        keywords = tuple((function.__kwdefaults__ or {}).items())
        parts.append(_of((function.__defaults__, keywords), depth))
    return tuple(parts)


@lru_cache(256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Return the globals that some code reads. An import counts as one that cannot be known."""
    names = [
        "import" if each.opname == "IMPORT_NAME" else each.argval
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    ]
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(dict.fromkeys([*names, *(name for each in inner for name in each)]))


@lru_cache(256)
def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_library_function(value: object) -> bool:
    """Return whether this is a library's function, and no object that may hold data."""
    if isinstance(value, np.ufunc):
        return "(vectorized)" not in value.__name__  # From `frompyfunc`.
    is_function = isinstance(value, type(np.sum) | type(abs) | FunctionType)
    owner = getattr(value, "__self__", None)
    is_unbound = owner is None or isinstance(owner, ModuleType)
    return is_function and is_unbound and _is_library(getattr(value, "__module__", None))


def _is_stateless(value: object) -> bool:
    """Return whether this is a type of array, or one of SciPy's own unfrozen distributions."""
    if isinstance(value, type):
        return issubclass(value, np.ndarray)
    name = getattr(value, "name", None)
    return isinstance(name, str) and getattr(sys.modules.get("scipy.stats"), name, None) is value


def code_of(function: object) -> object:
    """Return the code that a call of a function, a method, a partial or an object begins with."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", type(function))
