"""The values that estimators' arguments may take."""

import math
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from downslope.methods.auto import Auto
from downslope.methods.sgd.local_steps import LocalSteps
from downslope.methods.sgd.rules import Descent


@dataclass(frozen=True)
class Allowed:
    """A set of values, with its description for messages. `|` gives the union of two."""

    description: str
    accepts: Callable[[object], bool]

    def __or__(self, other: Allowed) -> Allowed:
        return Allowed(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )


def one_of(names: Iterable[str]) -> Allowed:
    known = sorted(names)
    return Allowed(", ".join(map(repr, known)), lambda x: isinstance(x, str) and x in known)


def instance_of(*kinds: type) -> Allowed:
    names = " or ".join(kind.__name__ for kind in kinds)
    return Allowed(f"a {names}", lambda value: isinstance(value, kinds))


def _number(description: str, test: Callable[[float], bool], kind: type = Real) -> Allowed:
    return Allowed(
        description, lambda x: isinstance(x, Real) and isinstance(x, kind) and test(float(x))
    )


NONE = Allowed("None", lambda value: value is None)
AUTO = one_of(["auto"])
BOOLEAN = Allowed("True or False", lambda value: isinstance(value, bool | np.bool_))
FUNCTION = Allowed("a function", callable)
ARRAY = Allowed("an array", lambda value: isinstance(value, Sized) and not isinstance(value, str))
COUNT = _number("a whole number from 1 up", lambda x: x >= 1, Integral)
NOT_NEGATIVE = _number("a number from 0 up", lambda x: 0 <= x < math.inf)
SHARE = _number("a number from 0 to 1", lambda x: 0 <= x <= 1)
PROPER_SHARE = _number("a number strictly between 0 and 1", lambda x: 0 < x < 1)
SEED = (
    _number("a whole number from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, Integral)
    | instance_of(np.random.RandomState)
    | NONE
)
METHOD = instance_of(Descent, LocalSteps, Auto) | NONE
CLASS_WEIGHT = instance_of(dict) | one_of(["balanced"]) | NONE
