"""The hand-set methods: each is an update rule in NumPy, compiled into the loop with the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from downslope.methods.sgd.descent import DescentLoop
from downslope.methods.sgd.sampling import SAMPLINGS
from downslope.methods.sgd.schedules import LearningRate
from downslope.methods.sgd.stops import Plateau, StopRule
from downslope.methods.solution import Run, Solution
from downslope.problem.names import unknown
from downslope.problem.objective import Objective

State = tuple[Any, ...]  # A rule runs on arrays and on traced values alike.


def _whole(value: object, name: str, least: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.integer | np.floating)
        or not value >= least
        or value % 1
    ):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _fraction(value: float, name: str) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and under 1, not {value}.")
    return value


def _size(value: object, name: str) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not 0 <= value < np.inf:
        raise ValueError(f"{name} must be zero or positive, not {value!r}.")
    return float(value)


class Descent:
    """The base of every hand-set method. For a rule of your own, override `update` (and `init`).

    Args:
        learning_rate: A number, a schedule, or a NumPy function of the step number.
        batch_size: From 1 up; all the rows, or more, is plain gradient descent.
        sampling: "shuffle", "replace", "sequential" or "blocks".
        epochs, steps: The budget, whichever ends first; 10 epochs if neither is given.
        stop: A `Box`, `GradientNorm` or `Plateau`, or a list of them.
        average: True returns the mean iterate of the second half; a number, from that step on.
        record: "all" keeps every step and each row's count; a number n keeps every nth step.
        lazy: Update only the entries that a batch touches, in sparse or indexed parameters.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        batch_size: int = 32,
        sampling: str = "shuffle",
        epochs: int | None = None,
        steps: int | None = None,
        stop: StopRule | Sequence[StopRule] | None = None,
        average: bool | int = False,
        record: str | int | None = None,
        lazy: bool = False,
    ) -> None:
        is_rate = isinstance(learning_rate, int | float | np.number) and 0 < learning_rate < np.inf
        if not is_rate and not callable(learning_rate):
            raise ValueError(
                "learning_rate must be a positive number or a function of the step, "
                f"not {learning_rate!r}."
            )
        if sampling not in SAMPLINGS:
            raise unknown(sampling, "sampling", "a kind of sampling", SAMPLINGS)
        self.learning_rate, self.sampling, self.lazy = learning_rate, sampling, lazy
        self.batch_size = _whole(batch_size, "batch_size", 1)
        self.epochs = None if epochs is None else _whole(epochs, "epochs", 0)
        self.steps = None if steps is None else _whole(steps, "steps", 0)
        self.average = (
            bool(average)
            if average is None or isinstance(average, bool)
            else _whole(average, "average", 0)
        )
        self.record = (
            record if record in (None, "all") else _whole(record, 'record, if not "all",', 1)
        )
        self.stop = list(stop) if isinstance(stop, Sequence) else [] if stop is None else [stop]
        for rule in self.stop:
            if not isinstance(rule, StopRule):
                raise TypeError(f"stop takes ds.Box, ds.GradientNorm or ds.Plateau, not {rule!r}.")
        if sum(isinstance(rule, Plateau) for rule in self.stop) > 1:
            raise ValueError("stop takes one Plateau at most, since each has its own best point.")

    def init(self, params: np.ndarray) -> State:
        """Return the rule's state at the start: arrays shaped like `params`, or numbers."""
        return ()

    def update(
        self, params: Any, gradient: Any, state: State, rate: Any, step: Any
    ) -> tuple[Any, State]:
        """Return the new parameters and state, from a batch's mean gradient. `step` is from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define update().")

    def result(self, params: np.ndarray, state: State) -> np.ndarray:
        """Return the point to report, if it is not the one at which gradients are taken."""
        return params

    def minimise(self, objective: Objective, run: Run) -> Solution:
        return DescentLoop(self, objective, run).solve()

    def __repr__(self) -> str:
        shown = (
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if value is not None and value is not False and not (key == "stop" and not value)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class SGD(Descent):
    """v ← momentum·v + g; w ← w − rate·v. Nesterov's form steps along g + momentum·v."""

    def __init__(
        self,
        learning_rate: LearningRate,
        momentum: float = 0,
        nesterov: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(learning_rate, **keywords)
        self.momentum, self.nesterov = _fraction(momentum, "momentum"), nesterov

    def init(self, params: np.ndarray) -> State:
        return (np.zeros_like(params),) if self.momentum else ()

    def update(
        self, params: Any, gradient: Any, state: State, rate: Any, step: Any
    ) -> tuple[Any, State]:
        if not self.momentum:
            return params - rate * gradient, ()
        velocity = self.momentum * state[0] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return params - rate * direction, (velocity,)


class Adam(Descent):
    """w ← w − rate·m̂/(√v̂ + epsilon), with debiased means of g and g² (Kingma and Ba, 2015)."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **keywords: Any,
    ) -> None:
        super().__init__(learning_rate, **keywords)
        self.beta1, self.beta2, self.epsilon = (
            _fraction(beta1, "beta1"),
            _fraction(beta2, "beta2"),
            _size(epsilon, "epsilon"),
        )

    def init(self, params: np.ndarray) -> State:
        return np.zeros_like(params), np.zeros_like(params)

    def update(
        self, params: Any, gradient: Any, state: State, rate: Any, step: Any
    ) -> tuple[Any, State]:
        mean = self.beta1 * state[0] + (1 - self.beta1) * gradient
        square = self.beta2 * state[1] + (1 - self.beta2) * gradient**2
        spread = np.sqrt(square * debiasing(self.beta2, step)) + self.epsilon
        return params - rate * debiasing(self.beta1, step) * mean / spread, (mean, square)


def debiasing(decay: float, step: Any) -> Any:
    """Return 1/(1 − decay^(step + 1)), which makes up for a running mean's start at zero."""
    return -1 / np.expm1((step + 1) * np.log(decay)) if decay else 1.0


class AdaGrad(Descent):
    """G ← G + g²; w ← w − rate·g/(√G + epsilon) (Duchi, Hazan and Singer, 2011)."""

    def __init__(
        self, learning_rate: LearningRate = 0.01, epsilon: float = 1e-10, **keywords: Any
    ) -> None:
        super().__init__(learning_rate, **keywords)
        self.epsilon = _size(epsilon, "epsilon")

    def init(self, params: np.ndarray) -> State:
        return (np.zeros_like(params),)

    def update(
        self, params: Any, gradient: Any, state: State, rate: Any, step: Any
    ) -> tuple[Any, State]:
        squares = state[0] + gradient**2
        return params - rate * gradient / (np.sqrt(squares) + self.epsilon), (squares,)


class RMSProp(Descent):
    """v ← decay·v + (1 − decay)·g²; w ← w − rate·g/(√v + epsilon) (Tieleman and Hinton, 2012)."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        decay: float = 0.9,
        epsilon: float = 1e-8,
        **keywords: Any,
    ) -> None:
        super().__init__(learning_rate, **keywords)
        self.decay, self.epsilon = _fraction(decay, "decay"), _size(epsilon, "epsilon")

    def init(self, params: np.ndarray) -> State:
        return (np.zeros_like(params),)

    def update(
        self, params: Any, gradient: Any, state: State, rate: Any, step: Any
    ) -> tuple[Any, State]:
        square = self.decay * state[0] + (1 - self.decay) * gradient**2
        return params - rate * gradient / (np.sqrt(square) + self.epsilon), (square,)
