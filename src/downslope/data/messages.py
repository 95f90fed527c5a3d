"""Words for messages, and the check of a count that every interface words alike."""

from collections.abc import Sequence

import numpy as np


def listing(values: Sequence, limit: int = 12) -> str:
    """Spell out names or labels for a message, cutting a long list short."""
    shown = ", ".join(repr(value) for value in values[:limit]) or "none"
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, as in "1 step" and "1,200 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def require_whole_number(name: str, value: object, least: int) -> None:
    if not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
