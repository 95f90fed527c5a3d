"""LLVM text -> a callable function. The only module that touches llvmlite."""

import ctypes
import ctypes.util
import os
from collections.abc import Iterable
from enum import IntEnum
from functools import cache

import llvmlite.binding as llvm
import numpy as np
lazy from scipy.special import cython_special

# llvmlite holds this lock in every call, even in a finaliser, which can run on any thread. A child
# forked while another thread held it would wait forever.
_llvm_lock = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock.release,
    )

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


@cache
def _host() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def can_execute() -> bool:
    """Whether this process may make memory executable, which a security policy can forbid."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


@cache
def has_feature(name: str) -> bool:
    return f"+{name}" in _host()[1].split(",")


def vector_registers() -> tuple[int, int]:
    """The width in bytes of this processor's vector registers, and how many it has."""
    if has_feature("avx512dq"):
        return 64, 32
    return (32, 16) if has_feature("avx2") else (16, 16)


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's stable C interface."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("loops", ctypes.POINTER(ctypes.c_void_p)),
    )


@cache
def _address(symbol: str) -> int:
    """Find `special.NAME.ARITY` in SciPy, `numpy.NAME` in NumPy, and all else in the C library."""
    if symbol.startswith("numpy."):
        ufunc = getattr(np, symbol.removeprefix("numpy."))
        return _Ufunc.from_address(id(ufunc)).loops[ufunc.types.index("d" * ufunc.nin + "->d")]
    if not symbol.startswith("special."):
        library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
        return int(ctypes.cast(library[symbol], ctypes.c_void_p).value or 0)

    _, name, arity = symbol.split(".")
    signature = f"double ({'double, ' * int(arity)}int __pyx_skip_dispatch)".encode()
    is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    for exported, capsule in cython_special.__pyx_capi__.items():
        plain = exported.removeprefix("__pyx_fuse_").lstrip("0123456789_")
        if plain == name and is_valid(("PyCapsule_IsValid", ctypes.pythonapi))(capsule, signature):
            return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature))
    raise LookupError(f"SciPy has no compiled {name} for real numbers")


class Effort(IntEnum):
    """How hard LLVM works. Arithmetic that it may not fuse gives the same bits at every level."""

    LEAST = 0  # A fifth of the time to compile, for code that is half as fast.
    LIGHT = 1  # Enough for text that is already vectorised and unrolled.
    FULL = 2


def target() -> str:
    """Return all that object code depends on besides its text."""
    return f"{llvm.llvm_version_info} {llvm.get_process_triple()} {_host()}"


def _machine(effort: Effort) -> llvm.TargetMachine:
    cpu, features = _host()
    architecture = llvm.Target.from_triple(llvm.get_process_triple())
    return architecture.create_target_machine(cpu, features, opt=min(effort, 1), jit=True)


def object_code(text: str, effort: Effort = Effort.LIGHT) -> bytes:
    """Compile a module."""
    with _llvm_lock:
        machine = _machine(effort)
        # A context of its own, so that LLVM frees its types and constants afterwards.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
            if effort is Effort.FULL:
                passes = builder.getModulePassManager()
            else:
                passes = llvm.create_new_module_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
            passes.run(module, builder)
            return machine.emit_object(module)


class MachineCode:
    """The function `run(arguments, arena)` of some object code. It releases the GIL as it runs."""

    def __init__(self, code: bytes, symbols: Iterable[str] = ()) -> None:
        with _llvm_lock:
            for symbol in symbols:  # One left unresolved would be a crash, not an exception.
                llvm.add_symbol(symbol, _address(symbol))
            self._engine = llvm.create_mcjit_compiler(
                llvm.parse_assembly(""), _machine(Effort.LEAST)
            )
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.address = self._engine.get_function_address("run")
            self.run = _SIGNATURE(self.address)
