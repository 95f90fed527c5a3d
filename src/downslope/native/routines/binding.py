"""Compiles a routine once for each method, and runs it on any object of that class.

It is first compiled in a hurry, and again with full effort once it has run for long enough to repay
that. It can also be specialised for one size. All versions give the same bits. The object code is
kept in `__pycache__`, as bytecode is.
"""

import importlib.util
import marshal
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType

import numpy as np

from downslope.native.jit import Effort, MachineCode, object_code, target
from downslope.native.routines.values import Word, read_word
lazy from downslope.native.routines.translation import translate

_SECONDS_BEFORE_OPTIMISING = 0.1
_PACKAGE = Path(__file__).parents[2]


@cache
def _source_version(source: Path) -> list:
    """Return what a saved method's object code depends on."""
    files = (path.stat() for path in [source, *sorted(_PACKAGE.rglob("*.py"))])
    return [target(), *((each.st_mtime_ns, each.st_size) for each in files)]


class _CompiledMethod:
    """The machine code of one method, for one size or for any. It has none until it is compiled."""

    def __init__(self, function: FunctionType, size: int | None) -> None:
        source = Path(function.__code__.co_filename)
        self.function, self.size, self.version = function, size, _source_version(source)
        self.path = Path(importlib.util.cache_from_source(source)).with_suffix(
            f".{function.__qualname__}.{size or 'any'}.code"
        )
        self.codes: list[MachineCode] = []  # Another thread may still be running the earlier one.
        self.seconds_left = _SECONDS_BEFORE_OPTIMISING
        with suppress(OSError, zlib.error):
            version, *saved = marshal.loads(zlib.decompress(self.path.read_bytes()))
            if version == self.version:
                self._load(*saved)

    def compile(self, example: object, effort: Effort) -> None:
        text, words = translate(self.function, example, self.size)
        saved = object_code(text, effort), words, effort is Effort.FULL
        self._load(*saved)
        with suppress(OSError):  # The checksum tells a file that was written only in part.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(zlib.compress(marshal.dumps((self.version, *saved)), 1))

    def _load(self, code: bytes, words: list[Word], is_optimised: bool) -> None:
        self.codes.append(MachineCode(code))
        self.run, self.words = self.codes[-1].run, words
        self.seconds_left = np.inf if is_optimised else _SECONDS_BEFORE_OPTIMISING


_compiled_method = cache(_CompiledMethod)


class Routine:
    """A method as machine code. It takes whole numbers and returns one.

    Objects of one class must be alike but for `size` and for the lengths of the arrays that are
    only indexed. One thread may use a routine at a time.
    """

    def __init__(self, method: Callable[..., int], size: int, specialises: bool = False) -> None:
        """With `specialises`, the code that is compiled with full effort is for this size alone."""
        self.size, self.specialises = size, specialises
        assert isinstance(method, MethodType)
        function, self.owner = method.__func__, method.__self__
        assert isinstance(function, FunctionType)
        self.specialised = self.compiled = _compiled_method(function, size)
        if not self.compiled.codes:
            self.compiled = _compiled_method(function, None)
        if not self.compiled.codes:
            self.compiled.compile(self.owner, Effort.LEAST)
        count = function.__code__.co_argcount - 1
        words = (read_word(self.owner, word) for word in self.compiled.words)
        self.table = np.array([*[0] * count, size, *words])
        self.pack, self.address = struct.Struct(f"{count + 1}q").pack_into, self.table.ctypes.data
        self.memory = memoryview(self.table)

    def specialise(self) -> None:
        """Switch to code for this size alone. Unrolled, its short loops are twice as fast."""
        if not self.specialised.codes:
            self.specialised.compile(self.owner, Effort.FULL)
        self.compiled = self.specialised

    def _optimise(self) -> None:
        if self.specialises:
            self.compiled.seconds_left = _SECONDS_BEFORE_OPTIMISING
            self.specialise()
        else:
            self.compiled.seconds_left = np.inf
            self.compiled.compile(self.owner, Effort.FULL)

    def __call__(self, *arguments: int) -> int:
        compiled, began = self.compiled, time.perf_counter()
        self.pack(self.memory, 0, *arguments, self.size)  # The last result may have replaced it.
        compiled.run(self.address, None)
        compiled.seconds_left -= time.perf_counter() - began
        if compiled.seconds_left < 0:
            self._optimise()
        return self.memory[0]
