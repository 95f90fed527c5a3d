"""Makes the objective for a repeated call from that of the last one like it.

Nearly all the work of assembling an objective follows from the model, the columns' names and types,
and which parameters are given values. A template keeps that. It accepts only calls that leave
nothing to decide: clean columns of numbers, and settings that are numbers. Every other call, and so
every mistake in one, is assembled in full.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, MethodType
from typing import NamedTuple

import numpy as np

from downslope.data.categories import Categories
from downslope.data.rows import Rows, looks_finite
from downslope.graph.caching import bounded_insert
from downslope.graph.nodes import Node, ancestry
from downslope.problem.engines import Engine
from downslope.problem.formulas.definition import FormulaModel
from downslope.problem.losses import Loss, is_own_loss
from downslope.problem.model import Model
from downslope.problem.models.definitions import Definition, FunctionModel, is_definition
from downslope.problem.models.snapshots import Trace
from downslope.problem.models.whole_numbers import FLOAT32_LIMIT, exceeds
from downslope.problem.objective import Objective, updated
from downslope.problem.options import Options
from downslope.problem.parameters.layout import Values
from downslope.problem.penalties import Penalty
from downslope.problem.rows.reading import SIGMA, TARGET, WEIGHTS, row_weight
from downslope.problem.rows.weighting import has_fractions, weighting_of_rows
from downslope.problem.tracing.fingerprints import code_of, fingerprint
from downslope.problem.tracing.prediction import has_indices, retraced
from downslope.problem.tracing.summaries import with_summaries
from downslope.problem.tracing.untraced import is_call_of

_MAX_VALUES = 1 << 23  # In a column. Beyond this, assembling in full is a small part of a fit.
_MAX_CACHED_VALUES = 100_000
_MAX_MAGNITUDE = 1e150  # Of a value, so that sums of squares do not overflow.
_NUMBERS = (float, int, np.float64, np.int64)
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


class ProblemArguments(NamedTuple):
    """The arguments of `ds.Problem`."""

    model: object
    data: object
    y: object
    options: Options


class _Column(NamedTuple):
    """Where a column of the rows comes from: the table's column of this name, or an argument."""

    key: str
    name: str | None
    dtype: np.dtype
    shape: tuple[int, ...]


class Template(NamedTuple):
    objective: Objective  # Without rows, and without the user's function.
    columns: list[_Column]
    last_traced: list[Node]  # The graph of the last call, where each call is traced.

    def filled(self, call: ProblemArguments, most_rows: float = math.inf) -> Objective | None:
        """Return the objective for a call with this template's key, if its values are plain."""
        model, data, y, options = call
        rows = self.rows(data, y, options.weights, options.sigma, most_rows)
        if rows is None:
            return None
        filled = self.objective_on(rows, model, options.init, options.bounds, options.fixed)
        snapshot = filled.model.snapshot
        if isinstance(snapshot, Trace) and not snapshot.fingerprint:
            if (current := self._retraced(filled.model)) is None:
                return None
            filled.model = current
        if filled.model.untraced and not is_call_of(filled.graph.prediction, filled.model, rows):
            return None
        if options.penalty is not None:
            filled.penalty = Penalty(options.penalty, filled.parameters)
        if options.weights is None and options.sigma is None:
            return filled
        return filled if _weigh(filled) else None

    def _retraced(self, model: Model) -> Model | None:
        """Return the model with its function's present constants, if nothing else has changed."""
        current = retraced(model)
        if current is None or not isinstance(current.snapshot, Trace):
            return None
        node, is_repeated = current.snapshot.node, self.last_traced == [current.snapshot.node]
        # Once its constants stay the same, a function repays a template that needs no tracing.
        if is_repeated and fingerprint(getattr(model.definition, "function", None)):
            return None
        self.last_traced[:] = [node]
        return current

    def objective_on(
        self,
        rows: Rows,
        model: object,
        init: Values | None,
        bounds: Values | None = None,
        fixed: Values | None = None,
    ) -> Objective:
        """Return the objective with these rows and values, but with no weights or penalty yet."""
        kept = self.objective.model
        parameters = kept.parameters.with_values(init, bounds, fixed)
        own = updated(kept, definition=_definition(kept.definition, model), parameters=parameters)
        count = rows.count
        filled = updated(
            self.objective, model=own, rows=rows, count=count, counted=count, visits=[0], passes={}
        )
        if kept.summaries:
            filled.variables = with_summaries(kept.summaries, rows)[1]
        return filled

    def rows(
        self,
        data: object,
        y: object,
        weights: object = None,
        sigma: object = None,
        most: float = math.inf,
    ) -> Rows | None:
        """Return a call's rows, if they are clean, of the template's types, and not over `most`."""
        if isinstance(y, Categories):  # Their levels are part of the key.
            y = y.codes if y.codes.min(initial=0) >= 0 else None
        given = {TARGET: y, WEIGHTS: weights, SIGMA: sigma}
        columns, count = {}, 0
        for key, name, dtype, shape in self.columns:
            values = _as_array(given.get(key, data) if name is None else data[name])  # type: ignore[index]
            if values is None or values.dtype is not dtype or not values.ndim:
                return None
            count = count or len(values)
            is_within_limits = 0 < count <= most and values.size <= _MAX_VALUES
            if not (values.shape == (count, *shape) and is_within_limits and _is_clean(values)):
                return None
            columns[key] = values
        if self.objective.graph.loss.target == "counts":
            y = columns[TARGET]
            if y.min() < 0 or has_fractions(y):
                return None
        return Rows(columns, count)


_templates: dict[Hashable, Template] = {}


def key_of(call: ProblemArguments) -> Hashable | None:
    """Return all that a template depends on but the model, or None if the call can have none."""
    _, data, y, options = call
    of_table = table_key(data)
    init, fixed = _shapes(options.init), _shapes(options.fixed)
    is_plain_loss = type(options.loss) is str or isinstance(options.loss, Loss)
    bounds = options.bounds
    if None in (of_table, init, fixed) or not is_plain_loss:
        return None
    if not (options.tied is options.priors is options.sigma_x is None):
        return None
    if options.gradient != "auto" or (bounds is not None and not _are_plain_bounds(bounds)):
        return None
    if options.trials is not None or options.clusters is not None:
        return None
    roles: list[Hashable] = [
        x if x is None or type(x) is str else ... for x in (y, options.weights, options.sigma)
    ]
    choices = options.loss, options.dtype, options.engine, tuple(bounds or ())
    if isinstance(y, Categories):
        roles[0] = *y.levels, *map(type, y.levels), y.order
    return of_table, init, fixed, *roles, *choices


def recalled(key: Hashable, call: ProblemArguments) -> Objective | None:
    template = look_up(_templates, call.model, key)
    return None if template is None else template.filled(call)


def remember(key: Hashable, call: ProblemArguments, objective: Objective) -> None:
    """Keep a template of an objective, if nothing in it depends on the values of its rows."""
    model, graph = objective.model, objective.graph
    has_read_classes = model.classes and not isinstance(call.y, Categories)
    has_labels = model.levels or has_read_classes or model.indexed_by or model.units or model.notes
    has_other_inputs = len(objective.variables) > len(model.summaries)
    is_plain = not (has_labels or has_other_inputs or objective.weighting.has_fractions)
    if not is_plain or is_own_loss(graph.loss) or has_indices(graph.prediction):
        return
    snapshot = model.snapshot
    is_heavy = graph.is_heavy or (isinstance(snapshot, Trace) and snapshot.node.is_heavy)
    if is_heavy and not objective.calls_python:  # It would keep a large constant alive.
        return
    fixed = model.parameters.fixed_variables.values()
    if not model.untraced and not set(ancestry([graph.prediction])).issuperset(fixed):
        return  # Their values are constants of the graph.
    has_knots = isinstance(model.definition, FormulaModel) and model.definition.knots
    if has_knots or graph.loss.needs_positive_target:
        return
    names = _column_names(call, model.definition)
    if names is None or objective.rows.columns.keys() != names.keys():
        return
    if isinstance(snapshot, Trace):
        if not set(snapshot.kinds.values()) <= {"float", "index"}:
            return
        snapshot = replace(snapshot, sample=None)
    definition = model.definition
    if isinstance(definition, FunctionModel):
        definition = updated(definition, function=None)
    light = objective.without_rows()
    light.model = updated(model, definition=definition, snapshot=snapshot)
    light.penalty = Penalty(None, model.parameters)
    light.engine = Engine(objective.engine.native, model.dtype, model.mixes_rows)
    found = objective.rows.columns
    columns = [_Column(x, name, found[x].dtype, found[x].shape[1:]) for x, name in names.items()]
    template = Template(light, columns, [])
    is_supported = all(x.dtype in (_FLOAT64, _INT64) for x in columns)
    if not (
        is_supported and template.rows(call.data, call.y, call.options.weights, call.options.sigma)
    ):
        return
    if by_values := _values_key(call.model):
        bounded_insert(_templates, (by_values, key), template)
    if by_code := _code_key(call.model):
        if isinstance(snapshot, Trace):
            unproven = updated(light.model, snapshot=replace(snapshot, fingerprint=None))
            template = Template(updated(light, model=unproven), columns, [])
        bounded_insert(_templates, (by_code, key), template)


def templates_for(call: ProblemArguments) -> Iterator[tuple[Hashable, Template]]:
    """Yield the templates that suit a call, each with the model's part of its key."""
    key = key_of(call)
    for of_model in (_values_key(call.model), _code_key(call.model)):
        if template := _templates.get((of_model, key)):
            yield of_model, template


def look_up[T](cache: Mapping[Hashable, T], model: object, key: Hashable) -> T | None:
    """Return the entry for a model that is proven to be the same, or else for one of its code."""
    return cache.get((_values_key(model), key)) or cache.get((_code_key(model), key))


def _values_key(model: object) -> Hashable | None:
    """Return a key that is equal only for models that compute the same, if there is one."""
    if isinstance(model, FunctionModel):
        inner = model.variant and fingerprint(model.function)
        return inner and (inner, model.variant)
    if isinstance(model, str):
        return model
    return fingerprint(model) or (getattr(model, "key", None) if is_definition(model) else None)


def _code_key(model: object) -> Hashable | None:
    """Return a key that is equal for functions which take the same arguments in the same way."""
    if isinstance(model, FunctionModel):  # It never asks what its function takes.
        return model.variant and (code_of(model.function), model.variant)
    function = model.__func__ if type(model) is MethodType else model
    if not isinstance(function, FunctionType):
        return None
    has_defaults = function.__defaults__ or function.__kwdefaults__
    return None if has_defaults or function.__dict__ else (function.__code__, function is model)


def _definition(kept: Definition, model: object) -> Definition:
    if isinstance(model, FunctionModel):
        return model
    if isinstance(kept, FunctionModel):
        return updated(kept, function=model, description=getattr(model, "__name__", "f"))
    return kept


def table_key(data: object) -> Hashable | None:
    if type(data) is np.ndarray:
        return "array"
    if type(data) is dict:
        return "dict", *data
    if _is_pandas(data, "DataFrame"):
        return "frame", tuple(data.index.names), *data.columns.tolist()  # type: ignore[attr-defined]
    return "array" if type(data) is list or _is_pandas(data, "Series") else None


def _is_pandas(value: object, kind: str) -> bool:
    return type(value).__name__ == kind and type(value).__module__.startswith("pandas")


def _shapes(values: Mapping[str, object] | None) -> Hashable | None:
    """Return the names in `init` or `fixed`, with their arrays' shapes; None if any is labelled."""
    if values is None:
        return ()
    if type(values) is not dict:
        return None
    found: list[Hashable] = [*values]
    for name, value in values.items():
        if type(value) is np.ndarray:
            found.append((name, value.shape))
        elif type(value) not in _NUMBERS:
            return None
    return tuple(found)


def _are_plain_bounds(bounds: Mapping[str, object]) -> bool:
    return type(bounds) is dict and all(
        type(pair) is tuple and all(x is None or type(x) in _NUMBERS for x in pair)
        for pair in bounds.values()
    )


def _column_names(call: ProblemArguments, definition: Definition) -> dict[str, str | None] | None:
    """Return, for each column of the rows, its name in the table; None for an argument."""
    _, data, y, options = call
    is_table = table_key(data) != "array"
    names = {x: source.column if is_table else None for x, source in definition.sources.items()}
    given = {TARGET: y, WEIGHTS: options.weights, SIGMA: options.sigma}
    if isinstance(definition, FormulaModel):
        target = definition.formula.target
        if not is_table or (target and not target.bare_name):
            return None
        if target and target.bare_name:
            given[TARGET] = definition.target_columns[target.bare_name]
    names |= {key: x if isinstance(x, str) else None for key, x in given.items() if x is not None}
    return names if all(x is None or x in data for x in names.values()) else None  # type: ignore[operator]


def _as_array(values: object) -> np.ndarray | None:
    if type(values) is np.ndarray:
        return values
    if type(values) is list and all(type(each) in _NUMBERS for each in values):
        return np.array(values)
    if _is_pandas(values, "Series") and isinstance(values.dtype, np.dtype):  # type: ignore[attr-defined]
        return values.values  # type: ignore[attr-defined]
    return None


def _is_clean(values: np.ndarray) -> bool:
    """Return whether an array has no missing or infinite values, and none that need exact sums."""
    if not values.flags.aligned:
        return False
    if values.dtype is _FLOAT64 and values.size > _MAX_CACHED_VALUES:  # Then one pass is quicker.
        return looks_finite(values)
    if values.dtype is _FLOAT64:
        return values.min() > -_MAX_MAGNITUDE and values.max() < _MAX_MAGNITUDE
    return not exceeds(values, FLOAT32_LIMIT)


def _weigh(objective: Objective) -> bool:
    """Set what follows from the weights and error bars, or return False unless all are positive."""
    columns, count = objective.rows.columns, objective.count
    given = {key: 1.0 * columns[key] for key in (WEIGHTS, SIGMA) if key in columns}
    if objective.graph.loss.is_likelihood or not all(x.min() > 1e-100 for x in given.values()):
        return False
    weights = row_weight(given)
    total, objective.weighting = float(weights.sum()), weighting_of_rows(weights)
    objective.mean_weight = total / count
    if SIGMA in given:
        objective.precision = (
            total * count / float(given[WEIGHTS].sum() if WEIGHTS in given else count)
        )
    return 0 < total < math.inf
