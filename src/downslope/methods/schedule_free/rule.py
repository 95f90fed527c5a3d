"""Schedule-free Adam (Defazio and others, 2024), with steps in each parameter's own scale."""

from typing import Any

import numpy as np

from downslope.methods.sgd.rules import Descent, State, debiasing

_MOMENTUM, _DECAY = 0.9, 0.99
_WARM_UP = 20  # Steps, while the mean square is still that of a few batches.
_RECENCY = 3  # Step t counts in the mean as t², so that the poor first points fade soon.
_TINY = 1e-15  # Keeps an entry with no gradient at rest; its square is still normal in float32.


class ScheduleFreeRule(Descent):
    """Takes gradients between a fast point z and its running mean x, and reports x.

    z ← z − rate·scale·g/√v̂; x ← x + c·(z − x); the parameters are 0.1·z + 0.9·x.

    The state has the fast point's lead over the parameters, not the point itself, so that it
    follows when a bound or an L1 penalty moves them.
    """

    def init(self, params: np.ndarray) -> State:
        """Return the lead, the gradient's mean square, and the scale."""
        return np.zeros_like(params), np.zeros_like(params), np.ones_like(params)

    def update(
        self, params: Any, gradient: Any, state: State, rate: Any, step: Any
    ) -> tuple[Any, State]:
        lead, square, scale = state
        scaled = gradient * scale
        square = _DECAY * square + (1 - _DECAY) * scaled**2 + _TINY**2
        size = rate * np.minimum((step + 1) / _WARM_UP, 1) / np.sqrt(debiasing(_DECAY, step))
        stride = size * scale * scaled / np.sqrt(square)
        newest = _RECENCY / (step + _RECENCY)  # The fast point's weight in the mean.
        moved = params + newest * lead - (1 - _MOMENTUM * (1 - newest)) * stride
        return moved, ((1 - newest) * (lead - _MOMENTUM * stride), square, scale)

    def result(self, params: np.ndarray, state: State) -> np.ndarray:
        mean = params - (1 - _MOMENTUM) / _MOMENTUM * state[0]
        return np.where(params == 0, 0, mean)  # An L1 penalty's zeros stay exact.
