"""Models that are called as they are: what they return, and whether they mix rows."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from downslope.data.rows import Rows
from downslope.graph import build
from downslope.graph.nodes import Node, Shape, column
from downslope.graph.opaque import Opaque
from downslope.problem.agreement import largest_finite, require_repeatable, same_values
from downslope.problem.model import Model
from downslope.problem.models.definitions import Definition, FunctionModel
from downslope.problem.models.snapshots import RecordedCall

_GUARD_ROWS = 200
# How plain Python and solvers say what NumPy says with NaN: that a point is out of range.
_OUT_OF_RANGE = (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError)
_FAILED = (*_OUT_OF_RANGE, IndexError)  # A solver that gives up returns arrays that are too short.


@dataclass(frozen=True)
class Differences:
    """`gradient=ds.Differences(step)`: central differences with a set relative step."""

    step: float | None = None

    def __post_init__(self) -> None:
        if self.step is not None and not 0 < self.step < 1:
            raise ValueError(f"The relative step must lie between 0 and 1, not {self.step}.")


type Gradient = str | Differences | Callable[..., Any]
"""How a model is differentiated: "auto", "finite", with a set step, or by the user's Jacobian."""


def input_node(name: str, values: Any) -> Node:
    return column(name, values.shape[1:], "index" if values.dtype.kind in "iu" else "float")


def has_guesses(model: Model) -> bool:
    """Return whether some parameter has no starting value, so that trial points guess one."""
    return bool(np.isnan(model.parameters.start).any())


def trial_points(model: Model, sizes: tuple[float, ...] = (0.7, 1e-3)) -> Iterator[np.ndarray]:
    """Yield the start, and points around it: at zero, most of a model has no effect."""
    layout = model.parameters
    start = np.nan_to_num(layout.start, nan=1.0)
    wobble = 1 + 0.1 * np.cos(np.arange(1, layout.size + 1) ** 2)
    guessed = (start == 0) | np.isnan(layout.start)
    for theta in (start, *(np.where(guessed, size, start) * wobble for size in sizes)):
        yield np.clip(theta, layout.low, layout.high)


def first_call(model: Model, rows: Rows) -> tuple[dict[str, Any], np.ndarray]:
    """Return parameters that the function accepts, and what it returns for them."""
    errors = []
    for theta in trial_points(model, (0.7, 1e-3, 1e-9, 1e6)):
        params = model.parameters.arguments(theta)
        try:
            return params, _call_with_any_types(model, rows, params)
        except _OUT_OF_RANGE as error:
            errors.append(error)
    raise errors[0]


def _call_with_any_types(model: Model, rows: Rows, params: Mapping[str, Any]) -> np.ndarray:
    """Call the model, and note which inputs must stay whole numbers."""
    whole = [name for name in model.shapes if rows.columns[name].dtype.kind != "f"]
    try:
        return model.call(rows.columns, params)
    except IndexError, TypeError:
        if not whole:
            raise
    model.unconverted = frozenset(whole)
    result = model.call(rows.columns, params)
    for name in whole:
        model.unconverted -= {name}
        try:
            model.call(rows.columns, params)
        except IndexError, TypeError:
            model.unconverted |= {name}
    return result


def _output_shape(model: Model, rows: Rows) -> Shape:
    sample = rows.scattered(_GUARD_ROWS)
    try:
        _, result = first_call(model, sample)
    except Exception:
        result = None
    if result is None or (sample is not rows and result.shape[:1] == (rows.count,)):
        # It may hold arrays as long as the data, and then works only on all the rows.
        model.mixes_rows, sample = True, rows
        try:
            _, result = first_call(model, rows)
        except Exception as error:
            raise model.failure(error) from error
    if result.shape[:1] == (sample.count,):
        return result.shape[1:]
    if result.size == 1 or result.shape == (1, sample.count):
        return ()
    raise ValueError(
        f"The model must return one prediction for each row, but for {sample.count:,} rows it "
        f"returned shape {result.shape}."
    )


def _mixes_rows(model: Model, rows: Rows) -> bool:
    """Return whether some rows alone get other predictions than they do among the rest.

    It stops at the first point where most predictions differ. It also checks that calls repeat.
    """
    sample = rows if model.mixes_rows else rows.scattered(_GUARD_ROWS)
    everyone, (start, *others) = np.arange(sample.count), trial_points(model)
    subsets = [everyone[everyone % 3 > 0], everyone[sample.count // 2 :][:1]]
    seen_to_vary = False
    for theta in (*others[:1], start, *others[1:]):
        output = partial(model.output, params=model.parameters.arguments(theta))
        try:
            together = np.array(output(sample.columns, count=sample.count))
        except Exception:  # Not every point is valid for every model.
            continue
        require_repeatable(partial(output, sample.columns, count=sample.count), "The model")
        if model.mixes_rows:
            return True
        for subset in filter(len, subsets):
            try:
                alone = output(sample.take(subset).columns, count=len(subset))
            except Exception:
                return True
            if not same_values(alone, together[subset], 1e-11, 1e-11 * largest_finite(together)):
                return True
        seen_to_vary |= len(np.unique(together[np.isfinite(together)])) > 1
        if len(np.unique(together)) > sample.count / 2 and np.isfinite(together).all():
            break
    return not seen_to_vary and model.untraced is not None


def _call_at(model: Model, columns: Mapping[str, Any], theta: np.ndarray) -> np.ndarray:
    return model.call(columns, model.parameters.arguments(theta))


def with_recorded_call(model: Model, rows: Rows, theta: np.ndarray) -> Model:
    """Return a copy of a model that has no graph, which remembers what it returns at `theta`."""
    for sample in (rows.scattered(_GUARD_ROWS), *([rows] if model.mixes_rows else [])):
        columns = {name: sample.columns[name].copy() for name in model.shapes}
        with suppress(Exception):  # It may work only on all the rows.
            output = np.array(_call_at(model, columns, theta))
            return replace(model, snapshot=RecordedCall(columns, theta.copy(), output))
    return model


def repeats(model: Model, call: RecordedCall) -> bool:
    """Return whether the function still returns what it did."""
    try:
        return same_values(_call_at(model, call.columns, call.theta), call.output, 1e-9)
    except Exception:
        return False


def opaque_node(model: Model, rows: Rows, gradient: Gradient, shape: Shape | None = None) -> Node:
    """Return the node that calls an untraced model.

    Also notes on the model the `shape` of its output, if unknown, and whether it mixes rows.
    """
    model.output_shape = shape = _output_shape(model, rows) if shape is None else shape
    if math.prod(shape) > 1 and shape[0] == min(rows.count, _GUARD_ROWS):
        few = rows.scattered(shape[0] - 1)
        if not model.mixes_rows and first_call(model, few)[1].shape[1] == few.count:
            raise ValueError(
                "The model pairs every row with every other: is one input a column vector and "
                "another flat?"
            )
    model.mixes_rows = _mixes_rows(model, rows) or model.mixes_rows
    return calling_node(model, rows, gradient, _FAILED)


class _ModelCall:
    """A model as a function of its columns and of theta. Equal ones give the same values.

    `as_nan` are the errors that only rule out the point at which they were raised.
    """

    def __init__(self, model: Model, rows: Rows, gradient: Any, as_nan: tuple) -> None:
        self.model, self.gradient, self.as_nan = replace(model, snapshot=None), gradient, as_nan
        names = list(model.shapes) or list(rows.columns)[:1]
        self.inputs = [input_node(name, rows.columns[name]) for name in names]
        self.dtypes = {name: rows.columns[name].dtype for name in names}
        self.converted = [name for name in names if self.dtypes[name].kind in "bu"]
        # Such columns need only be copied, which matters to a call that takes microseconds.
        self.takes_floats = not (model.levels or model.unconverted) and all(
            type(rows.columns[name]) is np.ndarray and self.dtypes[name] == np.float64
            for name in names
        )
        layout, definition = model.parameters, model.definition
        values = layout.low, layout.high, *layout.fixed_inputs().values()
        self.key = (
            _identity(definition),
            id(gradient) if callable(gradient) else gradient,
            (*self.dtypes.items(), *self.inputs, *model.levels.items()),
            self.takes_floats,
            layout.ties and (layout.ties.tied_values, layout.ties.positions.tobytes()),
            (model.unconverted, model.untraced, model.mixes_rows, model.output_shape, as_nan),
            (layout.declared, layout.variables, *(np.asarray(x).tobytes() for x in values)),
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ModelCall) and self.key == other.key

    def split(self, args: tuple[Any, ...]) -> tuple[dict[str, Any], dict[str, Any], int]:
        columns = dict(zip(self.dtypes, args, strict=False))
        for name in self.converted:
            columns[name] = columns[name].astype(self.dtypes[name])
        return columns, self.model.parameters.arguments(args[-1]), args[0].shape[0]

    def predict(self, *args: Any) -> np.ndarray:
        """Call the model. The engines that use this have silenced NumPy's warnings."""
        model = self.model
        try:
            if not self.takes_floats:
                return model.output(*self.split(args))
            inputs = {name: np.array(args[at], np.float64) for at, name in enumerate(model.shapes)}
            result = model.definition(inputs, model.parameters.arguments(args[-1]))
            return model.as_output(model.as_real(result), len(args[0]))
        except self.as_nan:
            return np.full((args[0].shape[0], *self.model.output_shape), np.nan)

    def jacobian(self, *args: Any) -> np.ndarray:
        model = self.model
        return _own_jacobian(model, model.output_shape, self.gradient, *self.split(args))


def _identity(definition: Definition) -> Hashable:
    """Return a value that is equal for definitions which call one function in one way."""
    if not isinstance(definition, FunctionModel):
        return id(definition)
    if type(definition) is not FunctionModel and definition.variant is None:
        return id(definition)
    names = (
        *definition.sources,
        *definition.names,
        *definition.constants,
        *definition.by_level.items(),
    )
    return id(definition.function), definition.variant, names


@lru_cache(12)  # So that another fit of the function finds all that was derived from its graph.
def _node_of(call: _ModelCall) -> Node:
    model, position = call.model, len(call.inputs)
    layout = model.parameters
    opaque = Opaque(
        call.predict,
        [True] * position + [False],
        getattr(call.gradient, "step", None),
        {position: (layout.low, layout.high)},
        {position: call.jacobian} if callable(call.gradient) else {},
        mixes_rows=model.mixes_rows,
    )
    inputs = [*call.inputs, build.flattened(layout.variables)]
    return build.opaque(opaque, inputs, model.output_shape)


def calling_node(model: Model, rows: Rows, gradient: Gradient, as_nan: tuple = ()) -> Node:
    return _node_of(_ModelCall(model, rows, gradient, as_nan))


def is_call_of(node: Node, model: Model, rows: Rows) -> bool:
    """Return whether `opaque_node` gave the node for this function, bounds and fixed values."""
    return node is calling_node(model, rows, "auto", _FAILED)


def _own_jacobian(
    model: Model,
    shape: Shape,
    function: Callable[..., Any],
    columns: Mapping[str, Any],
    params: Mapping[str, Any],
    count: int,
) -> np.ndarray:
    """Call the user's Jacobian, which returns a dict by name, a list, or one matrix."""
    layout, lead = model.parameters, (count, *shape)
    with np.errstate(all="ignore"):
        definition = model.definition
        result = model.apply(
            partial(definition.call, function)
            if isinstance(definition, FunctionModel)
            else lambda inputs, params: function(**inputs, **params),
            columns,
            params,
        )
    if isinstance(result, list | tuple) and len(result) == len(layout.declared):
        result = {each.name: value for each, value in zip(layout.declared, result, strict=True)}
    try:
        if not isinstance(result, Mapping):
            sizes = [each.size for each in layout.declared]
            if np.shape(result)[0] != count:
                raise ValueError
            blocks = np.split(np.reshape(result, (*lead, sum(sizes))), np.cumsum(sizes)[:-1], -1)
            result = {
                x.name: block.reshape(lead + x.shape)
                for x, block in zip(layout.declared, blocks, strict=True)
            }
        slopes = [
            np.broadcast_to(result[x.name], lead + x.shape).reshape(*lead, x.size)
            for x in layout.moving
        ]
    except KeyError, IndexError, ValueError:
        raise ValueError(
            "The gradient function must return shape "
            f"{(*lead, sum(x.size for x in layout.declared))} "
            f"for {count:,} rows, or a dict with an array of slopes for each of "
            f"{', '.join(x.name for x in layout.moving)}."
        ) from None
    return np.concatenate(slopes, -1, dtype=np.float64)
