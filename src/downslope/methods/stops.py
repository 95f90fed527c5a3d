"""Rules that end a hand-set run before its budget does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from downslope.data.rows import Rows
from downslope.problem.objective import Objective
from downslope.problem.parameters import Parameters


class Box:
    """Stop once every named parameter is within its (low, high). Tested after every update."""

    def __init__(self, limits: dict[str, Any] | None = None, /, **named: Any) -> None:
        self.limits = {**(limits or {}), **named}
        if not self.limits:
            raise ValueError("A Box needs limits, as in Box(a=(0.97, 1.03)).")

    def edges(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        for name in self.limits:
            parameters.place(name, "The Box")
        box = Parameters(parameters.declared, {}, self.limits, parameters.fixed)
        return box.low, box.high

    def __repr__(self) -> str:
        return f"Box({', '.join(f'{name}={pair}' for name, pair in self.limits.items())})"


class Watch:
    """One run's use of a rule that is tested once an epoch."""

    best: np.ndarray | None = None  # The point to return, if not the last.

    def __call__(self, theta: np.ndarray) -> str | None:
        """The reason to stop, if there is one."""
        raise NotImplementedError


@dataclass(frozen=True)
class GradientNorm:
    """Stop once the gradient on all rows is shorter than `tolerance`. Tested once an epoch."""

    tolerance: float

    def __post_init__(self) -> None:
        if not self.tolerance > 0:
            raise ValueError(f"The tolerance must be positive, not {self.tolerance}.")


class GradientWatch(Watch):
    def __init__(self, rule: GradientNorm, objective: Objective) -> None:
        self.rule, self.objective = rule, objective

    def __call__(self, theta: np.ndarray) -> str | None:
        slope = self.objective.value_and_smooth_gradient(theta)[1]
        l1 = self.objective.penalty.l1
        norm = np.linalg.norm(self.objective.parameters.feasible_slope(theta, slope, l1))
        if norm < self.rule.tolerance:
            return f"the gradient's length on all rows fell to {norm:.3g}"
        return None


@dataclass(frozen=True)
class Plateau:
    """Stop after `patience` epochs without a relative gain of `tolerance`; return the best point.

    The loss is that of the training rows, unless `validation` is a share of them to hold out, or
    other data: a table, or a pair (data, y).
    """

    patience: int = 5
    validation: Any = None
    tolerance: float = 1e-4

    def __post_init__(self) -> None:
        if not isinstance(self.patience, int | np.integer) or self.patience < 1:
            raise ValueError(f"patience must be a whole number of epochs, not {self.patience!r}.")
        if np.isscalar(self.validation) and not isinstance(self.validation, str):
            if not 0 < self.validation < 1:  # type: ignore[operator]
                raise ValueError(f"validation must lie between 0 and 1, not {self.validation}.")

    def split(self, objective: Objective, seed: int) -> tuple[Objective, Objective]:
        """The objective to train on, and the one to judge by."""
        if self.validation is None:
            return objective, objective
        if isinstance(self.validation, float | np.floating):
            rows: Rows = objective.rows
            order = np.random.default_rng(seed).permutation(rows.count)
            held = int(np.clip(round(self.validation * rows.count), 1, rows.count - 1))
            judge, objective = (
                objective.on(rows.take(np.sort(x))) for x in np.split(order, [held])
            )
        else:
            pair = self.validation if isinstance(self.validation, tuple) else (self.validation,)
            judge = objective.for_other_data(*pair)
        return objective, replace(judge, penalty=type(judge.penalty)(None, judge.parameters))


class PlateauWatch(Watch):
    def __init__(self, rule: Plateau, loss: Callable[[np.ndarray], float]) -> None:
        self.rule, self.loss = rule, loss
        self.least = self.mark = np.inf
        self.waited = 0

    def __call__(self, theta: np.ndarray) -> str | None:
        loss = self.loss(theta)
        if loss < self.least:
            self.least, self.best = loss, theta
        self.waited += 1
        if loss + self.rule.tolerance * abs(loss) < self.mark:
            self.mark, self.waited = loss, 0
        if self.waited < self.rule.patience:
            return None
        which = "loss" if self.rule.validation is None else "validation loss"
        return f"the {which} gained nothing in {self.waited} epochs; the best point is returned"
