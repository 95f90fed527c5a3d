"""Rules that end a hand-set run before its budget does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from downslope.problem.objective import Objective
from downslope.problem.parameters.layout import Parameters, projected_gradient
from downslope.problem.penalties import Penalty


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


@dataclass(frozen=True)
class GradientNorm:
    """Stop once the gradient on all rows is shorter than `tolerance`. Tested once an epoch."""

    tolerance: float

    def __post_init__(self) -> None:
        if not self.tolerance > 0:
            raise ValueError(f"The tolerance must be positive, not {self.tolerance}.")

    @np.errstate(over="ignore", invalid="ignore")  # A run that diverges is reported as such.
    def reason_to_stop(self, objective: Objective, theta: np.ndarray) -> str | None:
        gradient = objective.value_and_smooth_gradient(theta)[1]
        layout, l1 = objective.parameters, objective.penalty.l1
        norm = np.linalg.norm(projected_gradient(theta, gradient, l1, layout.low, layout.high))
        if norm < self.tolerance:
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
        if self._holds_out and not 0 < self.validation < 1:
            raise ValueError(f"validation must lie between 0 and 1, not {self.validation}.")
        if not 0 <= self.tolerance < np.inf:
            raise ValueError(f"The tolerance must be zero or positive, not {self.tolerance}.")

    @property
    def _holds_out(self) -> bool:
        return isinstance(self.validation, int | float | np.number)

    def split(self, objective: Objective, seed: int) -> tuple[Objective, Objective]:
        """Return the objective to train on, and the one to judge by."""
        if self.validation is None:
            return objective, objective
        if self._holds_out:
            rows = objective.rows
            if rows.count < 2:
                raise ValueError("A validation share needs at least two rows.")
            order = np.random.default_rng(seed).permutation(rows.count)
            held = int(np.clip(round(self.validation * rows.count), 1, rows.count - 1))
            validation = objective.on(rows.take(np.sort(order[:held])))
            objective = objective.on(rows.take(np.sort(order[held:])))
        else:
            pair = self.validation if isinstance(self.validation, tuple) else (self.validation,)
            validation = objective.for_other_data(*pair)
        return objective, replace(validation, penalty=Penalty(None, validation.parameters))

    def __repr__(self) -> str:
        """Describe the rule without its rows, since a fit keeps this text."""
        shown = self.validation if self.validation is None or self._holds_out else "<data>"
        return f"Plateau({self.patience}, validation={shown}, tolerance={self.tolerance})"


StopRule = Box | GradientNorm | Plateau

_BEST, _STANDING = "plateau, best point", "plateau, standing"


class PlateauWatch:
    """One run's use of a Plateau. A gain counts if it passes the rule's tolerance plus `slack`."""

    def __init__(
        self, rule: Plateau, loss: Callable[[np.ndarray], float], slack: float = 0.0
    ) -> None:
        self.rule, self.loss, self.slack = rule, loss, slack
        self.best, self.waited = np.empty(0), 0
        self.least = self.mark = self.latest = np.inf

    def begin(self, theta: np.ndarray, memory: Mapping[str, np.ndarray] | None = None) -> None:
        """Count the start as a point, or go on from a `memory` of a run on the same rows."""
        if memory and _BEST in memory and self.loss(memory[_BEST]) == memory[_STANDING][0]:
            self.best, (self.least, self.mark, waited) = memory[_BEST], memory[_STANDING]
            self.waited = int(waited) if waited < self.rule.patience else 0
        else:
            self.best, self.least = theta, np.fmin(self.loss(theta), np.inf)

    def memory(self) -> dict[str, np.ndarray]:
        return {_BEST: self.best, _STANDING: np.array([self.least, self.mark, self.waited])}

    def __call__(self, theta: np.ndarray) -> str | None:
        """Take the point at an epoch's end, and return the reason to stop, if there is one."""
        self.latest = loss = self.loss(theta)
        if loss < self.least:
            self.least, self.best = loss, theta
        self.waited += 1
        if self.gains(loss, self.mark):
            self.mark, self.waited = loss, 0
        if self.waited < self.rule.patience:
            return None
        which = "loss" if self.rule.validation is None else "validation loss"
        return f"the {which} stopped falling for {self.waited} epochs; the best point is returned"

    def gains(self, loss: float, before: float) -> bool:
        return loss + self.rule.tolerance * abs(loss) + self.slack < before

    def best_with(self, theta: np.ndarray) -> np.ndarray:
        """Return the best point, counting one more that may lie within an epoch."""
        return theta if self.loss(theta) < self.least else self.best
