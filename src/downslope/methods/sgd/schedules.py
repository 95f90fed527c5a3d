"""Learning rates that change with the step number, which counts from 0."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

# A function is called with a number, an array of steps, or a traced value.
type LearningRate = float | Callable[[Any], Any]


@dataclass(frozen=True)
class RateSchedule:
    """The base of the ready-made schedules, whose numbers must all be positive."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if not callable(value) and not (0 < value < np.inf or value == each.default):
                raise ValueError(
                    f"{type(self).__name__}'s {each.name} must be positive, not {value}."
                )


@dataclass(frozen=True)
class InversePower(RateSchedule):
    """rate / (1 + step/scale)^power."""

    rate: float
    power: float = 0.5
    scale: float = 1.0

    def __call__(self, step: Any) -> Any:
        return self.rate / (1 + step / self.scale) ** self.power


@dataclass(frozen=True)
class Exponential(RateSchedule):
    """rate · factor^(step/every): a smooth decay by `factor` in `every` steps."""

    rate: float
    factor: float
    every: float = 1.0

    def __call__(self, step: Any) -> Any:
        return self.rate * np.exp(np.log(self.factor) / self.every * step)


@dataclass(frozen=True)
class StepDecay(RateSchedule):
    """rate · factor^⌊step/every⌋: a drop by `factor` after each `every` steps."""

    rate: float
    factor: float
    every: int

    def __call__(self, step: Any) -> Any:
        return self.rate * np.exp(np.log(self.factor) * np.floor(step / self.every))


@dataclass(frozen=True)
class Cosine(RateSchedule):
    """Half a cosine from `rate` down to `final` in `steps` steps (Loshchilov and Hutter, 2017)."""

    rate: float
    steps: int
    final: float = 0.0

    def __call__(self, step: Any) -> Any:
        left = (1 + np.cos(np.pi * np.minimum(step / self.steps, 1))) / 2
        return self.final + (self.rate - self.final) * left


@dataclass(frozen=True)
class WarmUp(RateSchedule):
    """A linear rise over the first `steps` steps to `rate`, a number or another schedule."""

    rate: LearningRate
    steps: int

    def __call__(self, step: Any) -> Any:
        rate = self.rate(np.maximum(step - self.steps, 0)) if callable(self.rate) else self.rate
        return rate * np.minimum((step + 1) / self.steps, 1)
