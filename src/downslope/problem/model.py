"""A model as a fit remembers it: its definition, and what its inputs and output look like."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from downslope.data.categories import values_or_codes
from downslope.data.inputs import with_single_values_repeated
from downslope.data.rows import Rows, is_sparse
from downslope.graph.nodes import Node, Shape
from downslope.problem.calls import users_line
from downslope.problem.formulas.definition import table_for
from downslope.problem.losses import Loss
from downslope.problem.models.complex_values import as_pairs
from downslope.problem.models.definitions import (
    Definition,
    FunctionModel,
    InputSource,
    column_named,
)
from downslope.problem.models.snapshots import RecordedCall, Trace
from downslope.problem.models.whole_numbers import as_argument
from downslope.problem.parameters.layout import Parameters, entry_name
from downslope.problem.rows.reading import Reading
lazy from downslope.problem.models.text import CodeArray, LabelArray, TextArray, indexable_by_labels

_SIGNS_OF_A_WRONG_SHAPE = ("matmul", "scalar", "index", "unsized", "iterable")
_MAX_DESCRIBED_INPUTS = 12


class ParameterEntry(NamedTuple):
    """One number among the parameters."""

    name: str  # As the report prints it, such as `top[treated]`.
    parameter: str
    at: tuple[int, ...]  # Its index in the parameter.
    position: int  # Among theta, and then the fixed values.


@dataclass
class Model:
    """Holds no rows."""

    definition: Definition
    parameters: Parameters
    loss: Loss
    shapes: dict[str, Shape]  # Of one row of each input.
    levels: dict[str, tuple] = field(default_factory=dict)
    classes: tuple | None = None
    target: str | None = None
    output_shape: Shape = ()  # Of one row's prediction, as the loss takes it.
    dtype: type = np.float64
    # Inputs that the function needs as whole numbers or booleans; all others are passed as floats.
    unconverted: frozenset[str] = frozenset()
    untraced: str | None = None  # Why it is differentiated by differences, if it is.
    mixes_rows: bool = False
    units: dict[str, str] | None = None  # Of the quantities among its columns, if recorded.
    notes: tuple[str, ...] = ()  # On how its data was read.
    indexed_by: dict[str, str] = field(default_factory=dict)  # Parameter -> the column in its [].
    is_complex: bool = False  # The last axis of its output holds a real and an imaginary part.
    summaries: tuple[Node, ...] = ()  # Inputs of its graph that are functions of all the rows.
    unseen: str = "raise"  # What `unseen.read_new_rows` does with a new level. Never saved.
    snapshot: Trace | RecordedCall | None = field(default=None, repr=False)  # Never saved.

    @property
    def takes_booleans(self) -> bool:
        """Whether a column of booleans stays one. In a formula it is zeros and ones."""
        return isinstance(self.definition, FunctionModel)

    @property
    def needs_all_rows(self) -> bool:
        """Whether its prediction for a row depends on the other rows that it is given."""
        return self.mixes_rows or bool(self.summaries)

    @np.errstate(all="ignore")
    def call(self, columns: Mapping[str, Any], params: Mapping[str, Any]) -> np.ndarray:
        return self.as_real(self.apply(self.definition, columns, params))

    def as_real(self, returned: object) -> np.ndarray:
        """Return what the function returned as an array of floats."""
        result = np.asarray(returned)
        if self.is_complex:
            result = as_pairs(result)
        if result.dtype.kind == "c":
            raise TypeError("The model returned complex numbers, but y is real.")
        if result.dtype.kind not in "fiub":
            raise TypeError(f"The model must return real numbers, not {result.dtype} values.")
        return result.astype(np.float64, copy=False)

    def apply(
        self, function: Callable[..., Any], columns: Mapping[str, Any], params: Mapping[str, Any]
    ) -> Any:
        """Call `function(inputs, params)`, with text as labels, or as codes if it refuses those.

        NumPy indexes an ordinary array only with codes, and compares only labels with text.
        """
        inputs = self.inputs(columns)
        texts = [name for name in self.levels if isinstance(self.levels[name][0], str)]
        if texts and self.untraced is not None:
            labelled = {name: LabelArray.like(inputs[name]) for name in texts}
            with suppress(IndexError, KeyError, TypeError, ValueError):
                return function(inputs | labelled, indexable_by_labels(params, labelled.values()))
            inputs = self.inputs(columns)
            inputs |= {name: inputs[name].view(CodeArray) for name in texts}
        return function(inputs, params)

    def checked_call(self, rows: Rows, params: Mapping[str, Any]) -> None:
        try:
            self.call(rows.columns, params)
        except Exception as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> Exception:
        """Return an error of the user's function, reworded with its line."""
        line, message = users_line(error), str(error).rstrip(".")
        numbers = [each.name for each in self.parameters.declared if not each.shape]
        hint = ""
        if numbers and any(word in message for word in _SIGNS_OF_A_WRONG_SHAPE):
            hint = f" To make one of {', '.join(numbers)} an array, give it an array in init."
        kind = TypeError if isinstance(error, TypeError) else ValueError
        place = f" at {line}" if line else ""
        return kind(f"The model failed{place}: {type(error).__name__}: {message}.{hint}")

    def describe_row(self, rows: Rows, row: int) -> str:
        """Return the end of a message that gives a row's numeric inputs, as ` for x = 0`."""
        sources = self.definition.sources
        names = [x for x, shape in self.shapes.items() if not shape and x not in self.levels]
        values = [f"{sources[name].column} = {rows.columns[name][row]:g}" for name in names]
        return f" for {', '.join(values)}" if 0 < len(values) <= _MAX_DESCRIBED_INPUTS else ""

    def inputs(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Return copies of some rows, so that the user's function cannot change the data."""
        return {name: self._argument(name, columns[name]) for name in self.shapes}

    def _argument(self, name: str, column: Any) -> Any:
        if is_sparse(column):
            return column.astype(np.float64)
        if name in self.levels:
            return TextArray.of(
                np.array(column, np.intp), self.definition.sources[name].column, self.levels[name]
            )
        if name in self.unconverted or (column.dtype.kind == "b" and self.takes_booleans):
            return np.array(column, bool if column.dtype == bool else np.intp)
        return as_argument(column)

    def output(
        self, columns: Mapping[str, Any], params: Mapping[str, Any], count: int
    ) -> np.ndarray:
        """Call the model, and return its result in the shape that the loss takes."""
        return self.as_output(self.call(columns, params), count)

    def as_output(self, result: np.ndarray, count: int) -> np.ndarray:
        shape = (count, *self.output_shape)
        if result.shape == shape:
            return result
        if result.size == math.prod(shape):
            return result.reshape(shape)
        return np.broadcast_to(result, shape)  # It ignores the rows, as `y ~ c` does.

    def entry_labels(self, name: str, shape: Shape) -> list[Sequence[Any]]:
        """Return what the positions along each axis of a parameter stand for."""
        labels: list[Sequence[Any]] = [range(extent) for extent in shape]
        if self.indexed_by.get(name) in self.levels:
            labels[0] = self.levels[self.indexed_by[name]]
        if self.loss.target == "classes" and shape[-1:] == (len(self.classes or ()),):
            labels[-1] = self.classes or ()
        return labels

    def entries(self, *parameters: str) -> Iterator[ParameterEntry]:
        """Yield the entries of these parameters, or of all, in the order that users see."""
        places = self.parameters.places
        for name in parameters or places:
            place, shape = places[name]
            axes = self.entry_labels(name, shape)
            for position, at in enumerate(np.ndindex(shape), place.start):
                labels = [axis[i] for axis, i in zip(axes, at, strict=True)]
                yield ParameterEntry(entry_name(name, labels), name, at, position)

    def entry_names(self) -> list[str]:
        """Return a name for each entry of theta."""
        return [x.name for x in self.entries() if x.position < self.parameters.size]

    def read(self, data: object) -> tuple[Rows, np.ndarray | None]:
        """Read new rows for the inputs. Also return which of them have missing values."""
        return self.rows_of(self.reading(data), self.levels)

    def reading(self, data: object) -> Reading:
        """Read the inputs from new data, each category with its own levels."""
        sources = self.definition.sources
        wanted = [source.column for source in sources.values()]
        table = table_for(self.definition, with_single_values_repeated(data), wanted)
        reading = Reading(table)
        if table is not None and not sources:  # Only the number of rows matters.
            (any_column,) = table.read(table.names[:1], labels=table.names).values()
            reading.add("", any_column, "")
        elif table is not None:
            found = {name: column_named(x.column, table, "The fit") for name, x in sources.items()}
            reading.read({name: InputSource(x, self._holds(name)) for name, x in found.items()})
        elif len(needed := dict.fromkeys(source.column for source in sources.values())) > 1:
            raise TypeError(f"The model needs a table with the columns {', '.join(needed)}.")
        else:
            for name in sources or [""]:
                reading.add(name, data, name, "either" if name in self.levels else "numbers")
        reading.convert_to_fitted(self.units)
        return reading

    def rows_of(
        self, reading: Reading, levels: Mapping[str, tuple]
    ) -> tuple[Rows, np.ndarray | None]:
        """Return the rows with their categories as codes into `levels`, as `read` does."""
        sources = self.definition.sources
        reading.levels(levels)
        for name, shape in self.shapes.items():
            self._match_shape(reading, name, shape)
        return reading.rows(), reading.missing_rows(True, finite=False) if sources else None

    def _holds(self, name: str) -> str:
        """Return how an input is to be read.

        Text levels are read as written: 007 must not become 7.
        """
        if name not in self.levels:
            return "numbers"
        return "text" if isinstance(self.levels[name][0], str) else "labels"

    @staticmethod
    def _match_shape(reading: Reading, name: str, shape: Shape) -> None:
        column = reading.columns[name]
        found = values_or_codes(column).shape[1:]
        if found != shape:
            if not isinstance(column, np.ndarray) or np.prod(found) != 1 or np.prod(shape) != 1:
                raise ValueError(
                    f"The fit had rows of shape {shape} in {name!r}, but these have {found}."
                )
            reading.columns[name] = column.reshape(-1, *shape)
