"""The outputs of many fits on new rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from downslope.api.many.problems import BLOCK_ROWS
from downslope.api.many.splitting import inputs_in
from downslope.data.categories import values_or_codes
from downslope.data.messages import listing
from downslope.data.rows import Rows
from downslope.data.scratch import allocate
from downslope.data.splits.axes import AlongAxis
from downslope.data.splits.groups import Groups
from downslope.data.splits.keys import GridKeys, GroupKeys, Keys, is_labelled_array
from downslope.data.splits.split import Split, blocks
from downslope.graph.nodes import Node, ancestry, column
from downslope.graph.rewrite import substitute
from downslope.problem import partitions
from downslope.problem.engines import Engine, Pass
from downslope.problem.formulas.definition import names_in, table_for
from downslope.problem.models.complex_values import from_pairs
from downslope.problem.tracing.prediction import output_node
from downslope.problem.unseen import Unseen, read_new_rows, treating_unseen
from downslope.results.derived import flat_values
from downslope.results.many.store import Results
from downslope.results.prediction import Scale, is_response, lacks_levels, mean_of, predict

_MAX_INTERPRETED = 1 << 21  # Rows. On more, compiling the model repays its time.


def predict_each(
    results: Results, keys: Keys, data: object, by: object, scale: Scale, unseen: Unseen
) -> Any:
    """Return each row's own fit's output if the rows name their groups, and else every fit's."""
    models = {at: treating_unseen(own, unseen) for at, own in results.models.items()}
    results = replace(results, model=treating_unseen(results.model, unseen), models=models)
    definition = results.model.definition
    if not isinstance(data, str) and np.isscalar(data):
        return keys.shaped(_on_shared_rows(results, [data], scale)[:, 0], "prediction")
    if isinstance(keys, GridKeys):
        return _on_grid(results, keys, data, scale)
    (data,) = partitions.in_memory(data)
    table = table_for(definition, data, [*names_in(definition), *keys.columns])
    if by is None and table is not None:
        is_by_file = hasattr(table, "files_of_rows") and "file" in keys.columns
        absent = [x for x in keys.columns if not (table.match(x) or (is_by_file and x == "file"))]
        by = None if absent else list(keys.columns)
        if 0 < len(absent) < len(keys.columns):
            raise ValueError(
                f"To tell which fit a row belongs to, the data needs {listing(absent)}."
            )
    data = data if table is None else table
    if by is None:
        return _on_shared_rows(results, data, scale)
    return _by_group(results, keys, data, by, scale)


def _by_group(
    results: Results, keys: GroupKeys, data: object, by: object, scale: Scale
) -> np.ndarray:
    groups = Groups(data, by, {}, names_in(results.model.definition), drop=True)
    results.model.reading(groups.any_row().data)  # So that one pass brings these and the labels.
    fits, is_new = np.zeros(len(groups.edges) - 1, int), np.zeros(len(groups.edges) - 1, bool)
    for group, key in enumerate(groups.keys.values):
        try:
            fits[group] = keys.position(key)
        except KeyError as error:
            if results.model.unseen != "nan":
                raise ValueError(*error.args) from None
            is_new[group] = True
    outputs = _outputs(results, groups, fits, scale)
    outputs[np.repeat(is_new, np.diff(groups.edges))] = np.nan
    return groups.in_original_order(outputs)


def _on_shared_rows(results: Results, data: object, scale: Scale) -> np.ndarray:
    columns = inputs_in(results.model.definition, data, names_in(results.model.definition))
    length = len(next(iter(columns.values())))
    split = AlongAxis.shared(columns, len(results), length)
    outputs = _outputs(results, split, np.arange(len(results)), scale)
    return outputs.reshape(len(results), length, *outputs.shape[1:])


def _on_grid(results: Results, keys: GridKeys, data: object, scale: Scale) -> Any:
    """Predict in the shape of the y that was fitted, but for the length of its axis."""
    columns = inputs_in(results.model.definition, data, names_in(results.model.definition))
    columns = dict(zip(columns, partitions.in_memory(*columns.values()), strict=True))
    widest = max(columns.values(), key=lambda x: np.ndim(values_or_codes(x)))
    dims = keys.dims or ()
    if is_labelled_array(widest) and dims:
        along = next((dim for dim in widest.dims if dim not in keys.names), None)
        if along is None:
            raise ValueError(f"The data needs a dimension besides {listing(keys.names)}.")
        dims, length = (*dims[: keys.axis], along, *dims[keys.axis + 1 :]), widest.sizes[along]
    else:
        shape = np.shape(values_or_codes(widest))
        others = (shape[: keys.axis] + shape[keys.axis + 1 :])[: len(keys.shape)]
        length = shape[keys.axis if len(shape) > len(keys.shape) and others == keys.shape else 0]
    blank = np.broadcast_to(0.0, (*keys.shape[: keys.axis], length, *keys.shape[keys.axis :]))
    split = AlongAxis.of(columns, {}, keys.labelled(blank, dims, None), keys.axis)
    outputs = _outputs(results, split, np.arange(len(results)), scale)
    outputs = outputs.reshape(*keys.shape, length, *outputs.shape[1:])
    further = [f"output_dim_{each}" for each in range(outputs.ndim - blank.ndim)]
    moved = np.moveaxis(outputs, len(keys.shape), keys.axis)
    found = keys.labelled(moved, (*dims, *further), "prediction")
    if dims and is_labelled_array(widest) and dims[keys.axis] in widest.coords:
        return found.assign_coords({dims[keys.axis]: widest[dims[keys.axis]].variable})
    return found


def _outputs(results: Results, split: Split, fits: np.ndarray, scale: Scale) -> np.ndarray:
    """Return the output for each of a split's rows. `fits` has the position of each part's fit."""
    model, edges = results.model, split.edges
    outputs = allocate((int(edges[-1]), *model.output_shape), model.dtype)
    values = flat_values(model, results.params(), len(results))
    engine = Engine(edges[-1] > _MAX_INTERPRETED, model.dtype)
    irregular = results.solutions if model.levels else ()
    incomplete = [each for each in irregular if lacks_levels(results.result(each))]
    for block in blocks(edges, BLOCK_ROWS):
        rows, sizes = slice(edges[block.start], edges[block.stop]), np.diff(edges)[block]
        own = np.repeat(fits[block], sizes)
        alone = np.arange(block.start, block.stop)
        if _together(results, split.part(rows).data, values[own], engine, outputs[rows]):
            alone = alone[np.isin(fits[block], incomplete)]
        for part in alone.tolist():
            if edges[part] < edges[part + 1] and fits[part] not in results.reasons:
                span = slice(edges[part], edges[part + 1])
                outputs[span] = predict(results.result(fits[part]), split.part(span).data)
        outputs[rows][results.has_failed[own]] = np.nan
    outputs = mean_of(model, outputs) if is_response(scale) else outputs
    return from_pairs(outputs) if model.is_complex else outputs


def _together(
    results: Results, data: object, values: np.ndarray, engine: Engine, outputs: np.ndarray
) -> bool:
    """Evaluate the model with each row's own parameters, if its graph allows; return whether so."""
    model, layout = results.model, results.model.parameters
    if model.untraced or model.needs_all_rows or results.models:
        return False
    model, rows, missing = read_new_rows(model, data)
    node = output_node(model, rows)
    variables = layout.input_nodes()
    if not set(ancestry([node])) >= {variables[x] for x in results.fixed if x in variables}:
        return False  # The function needs a fixed value as a number.
    columns, by_row = dict(rows.columns), dict[Node, Node]()
    for name, each in variables.items():
        columns[each.detail] = values[:, layout.slices[name]].reshape(len(values), *each.shape)
        by_row[each] = column(each.detail, each.shape)
    (node,) = substitute([node], by_row)
    if not node.per_row:
        return False
    Pass(engine, [node], Rows(columns, rows.count), [outputs])({})
    if missing is not None:
        outputs[missing] = np.nan
    return True
