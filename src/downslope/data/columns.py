"""Turn any array-like into one of two kinds of column: an array of numbers, or categories."""

import datetime
import numbers
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
lazy import pyarrow as pa

from downslope.data.categories import MISSING, Categories, from_codes
from downslope.data.scratch import allocate, chunks
from downslope.data.units import without_unit
lazy from downslope.data.arrow import arrow_numbers, contiguous, dictionary_codes, is_text

Column = np.ndarray | Categories

_USABLE_TYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQfd")
_NUMBERS = (numbers.Real, Decimal, np.bool_)
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
LARGEST_EXACT = 2**53  # Past it, float64 cannot tell whole numbers apart.
_DAY = datetime.timedelta(days=1)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def as_column(values: object, name: str) -> Column:
    """Convert `values`, without a copy where possible. `name` is for messages.

    Numbers and booleans keep their type, and nulls and masked entries become NaN. Text becomes
    `Categories`.
    Dates become days since 1970-01-01 UTC; durations and times of day become days.
    """
    values = without_unit(values)
    if isinstance(values, np.ndarray):
        return _from_array(values, name)
    if isinstance(values, Categories):
        return values
    library = type(values).__module__.partition(".")[0]
    is_frame = hasattr(values, "columns")
    if library == "pandas" and not is_frame and hasattr(values, "dtype"):
        return _from_pandas(values, name)
    if library in ("polars", "pyarrow", "narwhals") and not is_frame:
        return _from_arrow(values if library == "pyarrow" else values.to_arrow(), name)
    try:
        holds_arrays = isinstance(values, list | tuple) and values and np.ndim(values[0])
        has_masks = holds_arrays and any(map(np.ma.isMA, values))
        array = np.ma.asarray(values) if has_masks else np.asarray(values)
    except ValueError:
        raise ValueError(f"The rows of {name!r} have different lengths.") from None
    if array.dtype == object and not array.ndim and values is not None and array.item() is values:
        raise TypeError(f"{name!r} must be an array or a list, not {type(values).__name__}.")
    if array.dtype.kind in "US":
        # NumPy would spell a NaN among words as the word "nan".
        array = np.asarray(values, object)
    return _from_array(array, name)


def as_exact_column(values: object, name: str) -> Column:
    """Do as `as_column` does, but mask the gaps in whole numbers that float64 would round."""
    column = as_column(values, name)
    if column is values or not isinstance(column, np.ndarray) or column.dtype != np.float64:
        return column
    if not declared_type(values).startswith(("int", "uint", "object")):
        return column
    missing = np.isnan(column)
    if not missing.any() or np.nanmax(np.abs(column), initial=0) < LARGEST_EXACT:
        return column
    for method in ("to_pylist", "to_list"):
        values = getattr(values, method, lambda same=values: same)()
    present = np.array(np.asarray(values, object)[~missing].tolist())
    if present.dtype.kind not in "iu":
        return column
    exact = np.ma.masked_array(np.full(column.shape, present[0]), missing)
    exact.data[~missing] = present
    return exact


def declared_type(values: object) -> str:
    """Return the name that any library gives the type of an array or a series, in lower case."""
    return str(getattr(values, "dtype", getattr(values, "type", "object"))).lower()


def is_categorical(values: object) -> bool:
    """Return whether the user declared these values to be categories, whatever they look like."""
    kinds = ("categor", "enum", "dictionary")
    return isinstance(values, Categories) or declared_type(values).startswith(kinds)


def with_missing(column: Column, missing: np.ndarray) -> Column:
    """Return `column` with the entries marked in `missing` blanked out."""
    if not missing.any():
        return column
    if isinstance(column, Categories):
        return from_codes(np.where(missing, MISSING, column.codes), column.levels)
    return np.where(missing, np.nan, column)


def _from_array(array: np.ndarray, name: str) -> Column:
    if type(array) not in (np.ndarray, np.memmap):
        if isinstance(array, np.ma.MaskedArray):
            return with_missing(_from_array(array.data, name), np.ma.getmaskarray(array))
        array = np.asarray(array)
    if array.dtype in _USABLE_TYPES and array.flags.aligned:
        return array
    match array.dtype.kind:
        case "b" | "i" | "u" | "f":
            converted = allocate(array.shape, np.float64)
            converted[...] = array
            return converted
        case "M" | "m":
            return _days(np.atleast_1d(array)).reshape(array.shape)
        case "O" | "S" | "T" | "U":
            return _from_objects(array.ravel().tolist(), array.shape, name)
        case "c":
            raise _complex_error(name)
    raise TypeError(f"Column {name!r} holds {array.dtype}, which is neither numbers nor text.")


def _days(times: np.ndarray) -> np.ndarray:
    days = allocate(times.shape, np.float64)
    for part in chunks(len(times)):
        piece = times[part]
        if np.datetime_data(piece.dtype)[0] in ("Y", "M", "generic"):
            piece = piece.astype(f"{piece.dtype.kind}8[s]")
        if piece.dtype.kind == "M":
            piece = piece - np.datetime64(0, "D")
        days[part] = piece / np.timedelta64(1, "D")
    return days


def _from_arrow(values: pa.Array | pa.ChunkedArray, name: str) -> Column:
    """Convert an Arrow array as `as_column` describes."""
    array = contiguous(values)
    kind = array.type
    if (numbers := arrow_numbers(array, name)) is not None:
        return numbers
    if is_text(kind):
        return _from_arrow(array.cast(pa.large_string()).dictionary_encode(), name)
    if pa.types.is_dictionary(kind):
        return with_levels(dictionary_codes(array), array.dictionary.to_pylist(), kind.ordered)
    if pa.types.is_fixed_size_list(kind) and not array.null_count:
        entries = _from_arrow(array.flatten(), name)
        if not isinstance(entries, np.ndarray):
            raise TypeError(f"Column {name!r} holds lists of text; it needs numbers or text.")
        return entries.reshape(len(array), kind.list_size, *entries.shape[1:])
    return as_column(array.to_pylist(), name)


def _from_pandas(values: Any, name: str) -> Column:
    if isinstance(values.dtype, np.dtype) or str(values.dtype).startswith(("Sparse", "interval")):
        return _from_array(np.asarray(values), name)
    if values.dtype.name == "category":
        categorical = getattr(values, "array", values)
        return with_levels(categorical.codes, categorical.categories.tolist(), categorical.ordered)
    if values.dtype.name.startswith("period"):
        return _from_array(np.asarray(getattr(values, "array", values).to_timestamp()), name)
    return as_column(pa.array(values), name)


def with_levels(codes: np.ndarray, levels: list, is_ordered: bool = False) -> Categories:
    """Build categories from levels of any type, which become plain numbers or text."""
    plain = [None if _is_null(level) else plain_label(level) for level in levels]
    if any(isinstance(level, str) for level in plain):
        plain = [None if level is None else str(level) for level in plain]
    elif all(level.is_integer() for level in plain if isinstance(level, float)):
        plain = [int(level) if isinstance(level, float) else level for level in plain]
    column = from_codes(codes, plain)
    return replace(column, order=tuple(plain)) if is_ordered else column


def _from_objects(items: list, shape: tuple[int, ...], name: str) -> Column:
    types = set(map(type, items))
    if any(issubclass(kind, (complex, np.complexfloating)) for kind in types):
        raise _complex_error(name)
    if len(shape) == 1 and types and types <= {list, np.ndarray}:
        return as_column(items, name)
    present = (type(item) for item in items if not _is_null(item))
    if all(issubclass(kind, _NUMBERS + _TIMES) for kind in present):
        array = np.array([np.nan if _is_null(item) else plain_label(item) for item in items])
        return (array.astype(np.float64) if array.dtype == object else array).reshape(shape)
    position: dict[Any, int] = {}
    try:
        codes = [position.setdefault(item, len(position)) for item in items]
    except TypeError:
        kinds = " and ".join(sorted(kind.__name__ for kind in types))
        raise TypeError(f"Column {name!r} holds {kinds}; it needs numbers or text.") from None
    return with_levels(np.array(codes, np.int32).reshape(shape), list(position))


def _is_null(item: object) -> bool:
    if item is None or type(item).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return True
    return isinstance(item, _NUMBERS + _TIMES) and bool(item != item)


def plain_label(item: object) -> bool | int | float | str:
    """Return a value of any type as the plain number or text that a column holds for it."""
    match item:
        case np.datetime64() | np.timedelta64():
            return _days(np.array([item])).item()
        case bool() | np.bool_():
            return bool(item)
        case numbers.Integral():
            return int(item)
        case numbers.Real() | Decimal():
            return float(item)
        case datetime.datetime():
            return ((item if item.tzinfo else item.replace(tzinfo=datetime.UTC)) - _EPOCH) / _DAY
        case datetime.date():
            return float((item - _EPOCH.date()).days)
        case datetime.time():
            return plain_label(datetime.datetime.combine(_EPOCH, item))
        case datetime.timedelta():
            return item / _DAY
        case bytes():
            return item.decode(errors="backslashreplace")
    return str(item)


def _complex_error(name: str) -> TypeError:
    return TypeError(
        f"Column {name!r} holds complex numbers. Fit its real and imaginary parts as two columns."
    )
