"""What routines need besides NumPy. `native.routines` says what a routine is, and compiles it."""

import ctypes
from collections.abc import Callable
from types import FunctionType

NATIVE_VERSIONS: dict[Callable[..., object], FunctionType] = {}

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def compiled_as[F: Callable[..., object]](loops: Callable[..., object]) -> Callable[[F], F]:
    """Mark a call of a library, such as LAPACK, for which machine code runs these loops."""

    def register(function: F) -> F:
        assert isinstance(loops, FunctionType)
        NATIVE_VERSIONS[function] = loops
        return function

    return register


def run_kernel(address: int, arguments: int, arena: int) -> None:
    """Run a compiled fold, given the addresses of its code, its arguments and its memory."""
    _KERNEL(address)(arguments, arena)
