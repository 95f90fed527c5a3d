"""A perceptron as a NumPy model, its first weights, and the rows that it learns from."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from downslope.api.problem import Problem
from downslope.estimators.blocks import as_labels
from downslope.estimators.scaling import Scaling
from downslope.graph.operations import expit
from downslope.methods.solution import Method
from downslope.problem.partitions import is_dask
from downslope.problem.penalties import L2

Layers = dict[str, np.ndarray]
"""W0, b0, W1, b1 and so on."""

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
    "logistic": expit,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
}
_BIAS_SIZE = 0.3  # Spreads the hidden units' bends over the bulk of their inputs.
_PREDICTED_CELLS = 1 << 16  # Of a hidden layer at a time, so that it stays in cache.
_ALPHAS = 10 / 5.0 ** np.arange(7)  # From what very noisy rows need, to next to nothing.
_HELD_OUT = 0.2
_CLEARLY_WORSE = 1.02  # Two penalties that both flatten a network differ by less.


@dataclass(frozen=True)
class Network:
    activation: str

    def __call__(self, X: Any, shift: Any = None, gain: Any = None, **layers: Any) -> Any:
        signal = X if shift is None else (X - shift) * gain
        for depth in range(len(layers) // 2):
            signal = ACTIVATIONS[self.activation](signal) if depth else signal
            signal = signal @ layers[f"W{depth}"] + layers[f"b{depth}"]
        return signal

    def outputs(self, X: Any, inputs: Scaling, layers: Layers) -> np.ndarray:
        biases = list(layers.values())[1::2]
        outputs = np.empty((X.shape[0], len(biases[-1])), np.result_type(X.dtype, biases[-1]))
        length = max(_PREDICTED_CELLS // max(map(len, biases)), 256)
        for first in range(0, len(outputs), length):
            rows = slice(first, first + length)
            outputs[rows] = self(**inputs.table(X[rows], outputs.dtype), **layers)
        return outputs


def typical_sizes(widths: Sequence[int], inputs: Scaling) -> Layers:
    """Return sizes at which each layer's weights keep the strength of their signal."""
    sizes = {}
    for depth, (fan_in, width) in enumerate(itertools.pairwise(widths)):
        power = fan_in if depth else max(inputs.power, 1)
        sizes[f"W{depth}"] = np.broadcast_to(power**-0.5, (fan_in, width))
        sizes[f"b{depth}"] = np.broadcast_to(_BIAS_SIZE, width)
    return sizes


def random_layers(sizes: Layers, seed: int) -> Layers:
    rng = np.random.default_rng(seed)
    return {name: size * rng.normal(size=size.shape) for name, size in sizes.items()}


@dataclass(frozen=True)
class Examples:
    """`y` has standardised targets, or each row's position among so many `classes`."""

    X: Any
    y: np.ndarray
    weights: np.ndarray | None
    inputs: Scaling
    dtype: np.dtype
    classes: int = 0

    @property
    def count(self) -> int:
        return len(self.y) if self.weights is None else int(np.count_nonzero(self.weights))

    @property
    def loss_factor(self) -> float:
        """Our loss over scikit-learn's, which halves a squared error."""
        return 1.0 if self.classes else 2.0

    def problem(self, network: Network, layers: Layers, strength: float) -> Problem:
        """Return the problem of fitting these layers. `strength` is alpha over the rows."""
        return Problem(
            network,
            self.inputs.scaled_blocks(self.X, self.dtype)
            if is_dask(self.X)
            else self.inputs.table(self.X, self.dtype),
            as_labels(self.y, self.classes, self.X) if self.classes else self.y,
            init=layers,
            loss={0: "squared", 2: "logit"}.get(self.classes, "softmax"),
            weights=self.weights,
            penalty=L2(self.loss_factor * strength, list(layers)[::2]) if strength else None,
            dtype=self.dtype,
        )

    def best_alpha(self, network: Network, layers: Layers, method: Method, seed: int) -> float:
        """Return the alpha with the least held-out loss, trying ever weaker ones until it rises."""
        rows = np.arange(len(self.y)) if self.weights is None else np.flatnonzero(self.weights)
        order, held = np.random.default_rng(seed).permutation(rows), int(_HELD_OUT * len(rows))
        held_out, training = (
            self._take(order[:held]).problem(network, layers, 0),
            self._take(order[held:]),
        )
        losses: list[float] = []
        for alpha in _ALPHAS:
            problem = training.problem(network, layers, alpha / training.count)
            fit = problem.fit(method, seed=seed, errors=None, progress=False)
            losses.append(held_out.loss(fit.params))
            if losses[-1] > _CLEARLY_WORSE * min(losses):
                break
        return float(_ALPHAS[np.argmin(losses)])

    def _take(self, rows: np.ndarray) -> Examples:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, X=self.X[rows], y=self.y[rows], weights=weights)
