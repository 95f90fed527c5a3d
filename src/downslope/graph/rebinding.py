"""Copies of Python functions, in which names such as `math.exp` accept traced values.

No module is patched, since other threads use it. A copy has its own globals and cells, which give
a replacement for each name in the table, and a copy for each further Python function.
"""

import builtins
import enum
import functools
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from downslope.graph.errors import UntraceableError
from downslope.graph.stand_ins import StandIn, holds_traced

_NEVER_COPIED = frozenset({"downslope", "numpy", "scipy", "pandas", *sys.stdlib_module_names})
_MAX_SEARCHED_ITEMS = 256  # A longer container holds data, not functions.
_PLAIN_TYPES = frozenset({float, int, str, bool, types.NoneType, np.ndarray, np.float64})
_IMMUTABLE_TYPE = 1 << 8  # The flag of classes that are written in C.


class _Replacement(NamedTuple):
    module: str
    function: Callable[..., Any]
    always: bool


type Replacements = dict[str, list[_Replacement]]
"""Replacements, by the last part of the name of what they replace."""

_REPLACEMENTS: Replacements = {}
_INSTANCE_REPLACEMENTS: dict[tuple[str, str], Callable[[Any], Any]] = {}


def replaces[F: Callable[..., Any]](
    *names: str, always: bool = False, table: Replacements = _REPLACEMENTS
) -> Callable[[F], F]:
    """Register a function to be called in place of those with these dotted names.

    Unless `always`, the original is called where no argument holds a traced value.
    """

    def register(function: F) -> F:
        for dotted in names:
            module, _, name = dotted.rpartition(".")
            table.setdefault(name, []).append(_Replacement(module, function, always))
        return function

    return register


def replaces_instances[F: Callable[[Any], Any]](package: str, *classes: str) -> Callable[[F], F]:
    """Register a function that returns what is to stand for an instance of these classes."""

    def register(function: F) -> F:
        _INSTANCE_REPLACEMENTS.update({(package, name): function for name in classes})
        return function

    return register


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_library(module: str | None) -> bool:
    return _package(module) in _NEVER_COPIED


class _Proxy:
    """Stands for `_original`, and gives rebound attributes. Writes do not reach the original."""

    def __init__(self, original: Any, scope: Scope) -> None:
        vars(self).update(_original=original, _scope=scope)

    def __getattr__(self, name: str) -> Any:
        return self._scope.rebound(getattr(self._original, name))

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __eq__(self, other: object) -> Any:
        return self._original == original(other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __bool__(self) -> bool:
        return bool(self._original)

    def __or__(self, other: object) -> Any:
        return self._original | original(other)

    def __ror__(self, other: object) -> Any:
        return original(other) | self._original


def original(value: object) -> Any:
    """Return what a rebound module, class, object or library function stands for."""
    return vars(value)["_original"] if issubclass(type(value), _Proxy) else value


class _Replaced(_Proxy):
    """A library function or type from the table."""

    def __init__(self, function: Any, scope: Scope, replacement: _Replacement) -> None:
        super().__init__(function, scope)
        self._replacement = replacement
        if isinstance(function, type):  # As in `dtype=float`.
            self.dtype: np.dtype = np.dtype(function)
            self.__numpy_dtype__ = self.dtype

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self._replacement.always or holds_traced([*args, *keywords.values()]):
            return self._replacement.function(*args, **keywords)
        return self._original(*args, **keywords)


class _Object(_Proxy):
    """An instance or class of the user's, whose methods are copied and get this proxy as `self`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        member = getattr(type(self._original), name, None)
        if type(member) is property and member.fget is not None:
            return self._scope.rebound(member.fget)(self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(getattr(type(self._original), name, None), "__set__"):
            raise UntraceableError(f"it sets the property {name}")
        vars(self)[name] = value

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if isinstance(self._original, type):
            return self._scope.rebound(self._original(*args, **keywords))
        return self.__getattr__("__call__")(*args, **keywords)

    def __getitem__(self, key: object) -> Any:
        return self.__getattr__("__getitem__")(key)

    def __iter__(self) -> Any:
        return map(self._scope.rebound, self._original)

    def __len__(self) -> int:
        return len(self._original)


class _Namespace(dict[str, Any]):
    """The globals or built-ins of copied functions. Each name is rebound when it is first read."""

    def __init__(self, names: dict[str, Any], scope: Scope) -> None:
        self._names, self._scope = names, scope

    def __missing__(self, name: str) -> Any:
        value = self[name] = self._scope.rebound(self._names[name])
        return value


def is_copied(frame: types.FrameType) -> bool:
    """Return whether a frame runs a copied function."""
    return isinstance(frame.f_globals, _Namespace)


def _is_users_class(kind: type) -> bool:
    """Return whether this is an ordinary Python class from outside the array libraries."""
    return (
        not _is_library(kind.__module__)
        and not issubclass(kind, enum.Enum)
        and not hasattr(kind, "__array__")
        and not any(base.__flags__ & _IMMUTABLE_TYPE for base in kind.__mro__[:-1])
    )


class Scope:
    """The copies made for one call, which share globals and cells as their originals do."""

    def __init__(self, table: Replacements = _REPLACEMENTS) -> None:
        self._table = table
        self._copies: dict[int, tuple[object, Any]] = {}  # By id, with the original kept alive.
        self._builtins = _Namespace(vars(builtins), self)
        self._builtins["__import__"] = lambda *args: self.rebound(__import__(*args))

    def rebound(self, value: object) -> Any:
        """Return what copied functions see in place of `value`."""
        if issubclass(type(value), _Proxy | StandIn):
            return value
        if type(value) in _PLAIN_TYPES:
            return value
        if id(value) not in self._copies:
            self._keep(value, value)  # For a container that holds itself.
            self._keep(value, self._copy(value))
        return self._copies[id(value)][1]

    def _keep[T](self, value: object, copy: T) -> T:
        self._copies[id(value)] = value, copy
        return copy

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.LazyImportType:
            return self.rebound(value.resolve())
        if isinstance(value, types.ModuleType):
            return _Proxy(value, self)
        if kind in (list, tuple, dict):
            return self._container(value)
        name = getattr(value, "__name__", None) if callable(value) else None
        for each in self._table.get(name, ()) if isinstance(name, str) else ():
            if getattr(sys.modules.get(each.module), str(name), None) is value:
                return _Replaced(value, self, each)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            owner = self.rebound(value.__self__)
            if issubclass(type(owner), _Object):
                return types.MethodType(self.rebound(value.__func__), owner)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is functools.partial:
            parts = self.rebound((value.func, *value.args))
            return functools.partial(*parts, **self.rebound(value.keywords))
        for base in kind.__mro__:
            if replace := _INSTANCE_REPLACEMENTS.get((_package(base.__module__), base.__name__)):
                return replace(value)
        is_users = _is_users_class(value if isinstance(value, type) else kind)
        return _Object(value, self) if is_users else value

    def _container(self, value: Any) -> Any:
        """Copy a container, so that what the function stores stays out of the original."""
        if len(value) > _MAX_SEARCHED_ITEMS:
            return value
        if isinstance(value, dict):
            return {key: self.rebound(item) for key, item in value.items()}
        return type(value)(map(self.rebound, value))

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        names = function.__globals__
        if isinstance(names, _Namespace) or _is_library(names.get("__name__")):
            return function
        namespace = self._namespace(names)
        originals = function.__closure__ or ()
        fresh = [cell for cell in originals if id(cell) not in self._copies]
        for cell in fresh:
            self._keep(cell, types.CellType())
        cells = tuple(self._copies[id(cell)][1] for cell in originals)
        copy = types.FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self._keep(function, copy)  # Before its cells are filled, since it may call itself.
        for name, cell in zip(function.__code__.co_freevars, originals, strict=True):
            if any(cell is each for each in fresh) and cell != types.CellType():
                contents = cell.cell_contents  # `super()` needs the class itself.
                filled = contents if name == "__class__" else self.rebound(contents)
                self._copies[id(cell)][1].cell_contents = filled
        copy.__defaults__ = self.rebound(function.__defaults__)
        copy.__kwdefaults__ = self.rebound(function.__kwdefaults__)
        vars(copy).update(vars(function))
        return copy

    def _namespace(self, names: dict[str, Any]) -> _Namespace:
        key = -id(names)  # The same dict may be a value too, as `globals()` makes it.
        if key not in self._copies:
            namespace = _Namespace(names, self)
            namespace.update(__builtins__=self._builtins, __name__=names.get("__name__"))
            self._copies[key] = names, namespace
        return self._copies[key][1]


SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


def rebound(value: object) -> Any:
    """Return the copy of a function that belongs to the trace in progress."""
    scope = SCOPE.get()
    return value if scope is None else scope.rebound(value)


def with_rebound_attributes(value: object) -> Any:
    """Return a stand-in for an object, whose attributes are those of the trace in progress."""
    return _Proxy(value, SCOPE.get() or Scope())
