"""Remembers what was derived from a graph, so that a repeated fit derives nothing again."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, cast

_MAX_LIGHT, _MAX_HEAVY = 256, 12
_MAX_ENTRIES = 128


def graph_cache[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache a function whose first argument is some nodes, or has `is_heavy`.

    It keeps only a few graphs that hold large constants, or a user's function and its closure.
    """
    light, heavy = lru_cache(_MAX_LIGHT)(function), lru_cache(_MAX_HEAVY)(function)

    @wraps(function)
    def cached(graph: object, *rest: Any, **named: Any) -> Any:
        parts = graph if type(graph) is tuple else (graph,)
        for part in parts:
            if part.is_heavy:
                return heavy(graph, *rest, **named)
        return light(graph, *rest, **named)

    return cast(Function, cached)


def bounded_insert[K, V](cache: dict[K, V], key: K, value: V) -> None:
    """Add an entry to a cache, and drop its oldest if it is full."""
    for oldest in list(cache)[: max(len(cache) + 1 - _MAX_ENTRIES, 0)]:
        cache.pop(oldest, None)
    cache[key] = value
