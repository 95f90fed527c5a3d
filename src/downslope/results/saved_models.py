"""A fitted model as plain data. Of a user's function, only its names and a few values are kept."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope.data.tables import MemoryTable
from downslope.methods.kmeans.model import NearestCentre
from downslope.problem.constraints.tying import with_ties
from downslope.problem.formulas.definition import FormulaModel
from downslope.problem.losses import as_loss
from downslope.problem.model import Model
from downslope.problem.models.definitions import Definition, FunctionModel, InputSource
from downslope.problem.models.snapshots import RecordedCall
from downslope.problem.parameters.layout import Parameter, Parameters
from downslope.problem.tracing.prediction import (
    take_snapshot,
)
from downslope.results.archive import ArchiveError, copied, require
from downslope.results.function_checks import gives_outputs, trial_inputs, trial_outputs
from downslope.results.recipes import described, rebuilt
from downslope.results.schema import (
    SavedDefinition,
    SavedModel,
    SavedParameter,
    SavedParameters,
    SavedSource,
)


def saved_model(model: Model, theta: np.ndarray) -> SavedModel:
    return copied(
        model,
        SavedModel,
        definition=_saved_definition(model, theta),
        parameters=_saved_parameters(model.parameters),
        loss=described(model.loss),
        dtype="float32" if np.dtype(model.dtype) == np.float32 else "float64",
        unconverted=sorted(model.unconverted),
        mixes_rows=model.needs_all_rows,
    )


def _saved_parameters(layout: Parameters) -> SavedParameters:
    lower, upper = (
        {name: _as_array(pair[side]) for name, pair in layout.bounds.items()} for side in (0, 1)
    )
    fixed = {
        name: np.broadcast_to(np.asarray(value, float), layout.places[name][1])
        for name, value in layout.fixed.items()
    }
    declared = [copied(x, SavedParameter) for x in layout.declared]
    tied = {}
    for name, rule in layout.ties.rules.items() if layout.ties else ():
        if not isinstance(rule, str):
            raise TypeError(f"A saved fit holds no code, so write tied[{name!r}] as a formula.")
        tied[name] = rule
    return SavedParameters(declared=declared, lower=lower, upper=upper, fixed=fixed, tied=tied)


def _as_array(limit: object) -> np.ndarray | None:
    return None if limit is None else np.asarray(limit, float)


def _saved_definition(model: Model, theta: np.ndarray) -> SavedDefinition:
    definition = model.definition
    saved = SavedDefinition(
        kind="function",
        description=definition.description,
        sources=_saved_sources(definition.sources),
        columns=[],
        constants={},
        outputs=None,
        inputs={},
        by_level=dict(getattr(definition, "by_level", {})),
        knots=getattr(definition, "knots", {}),
        orders=getattr(definition, "orders", {}),
    )
    if isinstance(definition, FormulaModel):
        used = {*definition.target_columns.values(), *(x.column for x in saved.sources.values())}
        saved.kind, saved.columns = "formula", [x for x in definition.columns if x in used]
    elif isinstance(definition, FunctionModel):
        saved.constants = _numbers_among(definition.constants)
        saved.inputs = trial_inputs(model)
        saved.outputs = trial_outputs(model, saved.inputs, theta)
    elif isinstance(definition, NearestCentre):
        saved.kind, saved.columns = "clusters", list(definition.columns or ())
    else:
        raise TypeError(f"A fit of {definition.description} cannot be saved.")
    return saved


def _saved_sources(sources: dict[str, InputSource]) -> dict[str, SavedSource]:
    return {name: copied(x, SavedSource) for name, x in sources.items()}


def _numbers_among(constants: dict[str, Any]) -> dict[str, float]:
    return {name: float(x) for name, x in constants.items() if isinstance(x, int | float)}


def read_model(record: SavedModel, theta: np.ndarray, function: Callable[..., Any] | None) -> Model:
    saved, layout = record.definition, _layout(record.parameters, theta)
    loss = as_loss(rebuilt(record.loss))
    definition = _definition(saved, layout, function)
    if isinstance(definition, FormulaModel | FunctionModel):
        definition.by_level = saved.by_level
    model = Model(
        definition=definition,
        parameters=layout,
        loss=loss,
        shapes=record.shapes,
        levels=record.levels,
        classes=record.classes,
        target=record.target,
        output_shape=record.output_shape,
        dtype=np.dtype(record.dtype).type,
        unconverted=frozenset(record.unconverted),
        untraced=record.untraced,
        mixes_rows=record.mixes_rows,
        is_complex=record.is_complex,
        indexed_by=record.indexed_by,
        units=record.units,
        notes=record.notes,
    )
    require(_saved_sources(definition.sources) == saved.sources, "the list of columns")
    _check(model)
    if isinstance(definition, FormulaModel):
        per_class = len(model.classes or ()) if loss.target == "classes" else None
        expected = definition.parameters(model.levels, per_class)
        names = [[(x.name, x.labels) for x in each] for each in (expected, layout.declared)]
        require(names[0] == names[1], "the list of parameters")
    if record.parameters.tied:
        model.parameters = with_ties(model, record.parameters.tied)
    if saved.outputs is not None and not gives_outputs(model, saved.inputs, theta, saved.outputs):
        raise ArchiveError(
            f"is a fit of another function: {definition.description} does not give the values "
            f"that {saved.description} gave when it was saved."
        )
    if saved.kind == "function":
        take_snapshot(model)
    if (
        saved.inputs
        and saved.outputs is not None
        and (outputs := trial_outputs(model, saved.inputs, theta)) is not None
    ):
        model.snapshot = RecordedCall(saved.inputs, theta, outputs)
    return model


def _check(model: Model) -> None:
    require(model.shapes.keys() == model.definition.sources.keys(), "the list of columns")
    for shape in (*model.shapes.values(), model.output_shape):
        require(min(shape, default=1) > 0 and math.prod(shape) < 1 << 36, "the shape of a row")
    require(not model.is_complex or model.output_shape[-1:] == (2,), "the shape of a row")
    counts = {"two classes": (2,), "classes": model.output_shape}.get(model.loss.target, (0,))
    require((len(model.classes or ()),) == counts, "the list of classes")
    require(model.levels.keys() <= model.shapes.keys(), "the list of levels")
    for name, inputs in getattr(model.definition, "by_level", {}).items():
        require(name in model.parameters.places and model.levels.keys() >= {*inputs}, "an index")
    for name, (_, shape) in model.parameters.places.items():
        require(tuple(map(len, model.entry_labels(name, shape))) == shape, "the list of levels")


def _layout(saved: SavedParameters, theta: np.ndarray) -> Parameters:
    declared = [
        Parameter(name=x.name, shape=x.shape, labels=x.labels, role=x.role) for x in saved.declared
    ]
    stored = theta.size + sum(value.size for value in saved.fixed.values())
    is_whole = all(extent > 0 for each in saved.declared for extent in each.shape)
    require(is_whole and sum(x.size for x in declared) <= stored, "a parameter's shape")
    require(all(x.shape[:1] == (len(x.labels),) for x in saved.declared if x.labels), "a term")
    bounds = {name: (saved.lower[name], saved.upper[name]) for name in saved.lower}
    layout = Parameters(declared, {}, bounds, saved.fixed)
    require(theta.shape == (layout.size,) and theta.dtype == float, "the number of parameters")
    return layout


def _definition(saved: SavedDefinition, layout: Parameters, function: object) -> Definition:
    names = [each.name for each in layout.declared]
    if saved.kind == "function":
        return _function_model(saved, names, function)
    if function is not None and function != saved.description:
        raise ArchiveError(f"holds its own model, {saved.description}, and takes no other.")
    if saved.kind == "formula":
        return _formula_model(saved, names)
    return NearestCentre(saved.columns or None)


def _formula_model(saved: SavedDefinition, names: list[str]) -> FormulaModel:
    definition = FormulaModel(saved.description, MemoryTable({}, saved.columns), names)
    definition.knots, definition.orders = saved.knots, saved.orders
    for spline in (x for x in definition.factors if x.kind == "spline"):
        gaps = np.diff(saved.knots.get(spline.label, ()))
        require(len(gaps) == spline.size and bool(np.all((gaps > 0) & (gaps < np.inf))), "a spline")
    for name, source in saved.sources.items():
        # Format 1 read factors as numbers, and columns that are compared with a date as labels.
        if source.holds in ("numbers", "labels") and name in definition.sources:
            definition.sources[name] = InputSource(definition.sources[name].column, source.holds)
    return definition


def _function_model(saved: SavedDefinition, names: list[str], function: object) -> FunctionModel:
    fitted = f"is a fit of the function {saved.description}({', '.join([*saved.sources, *names])})"
    if not callable(function):
        raise ArchiveError(f"{fitted}. A saved fit holds no code, so give it again with model=.")
    try:
        definition = FunctionModel(function, list(saved.sources), names)
    except (TypeError, ValueError) as error:
        raise ArchiveError(f"{fitted}. {error}") from None
    if set(definition.names) != set(names) or _saved_sources(definition.sources) != saved.sources:
        raise ArchiveError(f"{fitted}, but {definition.description} has other arguments.")
    for name, value in saved.constants.items():
        if not np.array_equal(definition.constants.get(name, np.inf), value, equal_nan=True):
            raise ArchiveError(f"{fitted} in which {name} was {value}, as it no longer is.")
    return definition
