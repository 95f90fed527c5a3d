"""Move values between Arrow and NumPy.

`Array.to_numpy`, `pa.array` and `pa.scalar` import pandas when it is installed, which takes longer
than reading a small file. These functions go through the buffers instead.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy import pyarrow.compute as pc

from downslope.data.categories import MISSING
from downslope.data.scratch import allocate

_TICKS_IN_DAY = {"D": 1.0, "s": 86_400.0, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def arrow_numbers(array: pa.Array, name: str = "") -> np.ndarray | None:
    """Return numbers, booleans or days, with NaN for nulls; or None if `array` holds other things.

    Dates become days since 1970, and durations and times of day become days.
    """
    kind = array.type
    if pa.types.is_null(kind):
        return np.full(len(array), np.nan)
    if getattr(kind, "extension_name", None) == "pandas.period":
        return arrow_numbers(period_starts(array.storage, kind.freq, name))
    if pa.types.is_decimal(kind):  # Arrow's direct cast is not correctly rounded.
        return arrow_numbers(array.cast(pa.large_string()).cast(pa.float64()))
    if pa.types.is_float16(kind):
        return arrow_numbers(array.cast(pa.float64()))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        values = np.require(stored_values(array), requirements="A")
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        unit = getattr(kind, "unit", "D" if pa.types.is_date32(kind) else "ms")
        ticks = stored_values(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
        values = np.divide(ticks, _TICKS_IN_DAY[unit], out=allocate(len(ticks), np.float64))
    else:
        return None
    return np.where(null_mask(array), np.nan, values) if array.null_count else values


def period_starts(ordinals: pa.Array, frequency: str, name: str) -> pa.Array:
    """Return the moments at which pandas' periods start, given the numbers that store them."""
    try:
        periods = pd.PeriodIndex.from_ordinals(ordinals.fill_null(0).to_numpy(), freq=frequency)
    except ImportError:
        raise ValueError(f"Column {name!r} holds pandas periods. Install pandas.") from None
    return pa.array(periods.to_timestamp().to_numpy(), mask=null_mask(ordinals))


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Mark the cells that match `pattern` from end to end."""
    return stored_values(pc.match_substring_regex(cells, f"^({pattern})$")) & ~null_mask(cells)


def contiguous(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Join an array's chunks, without a copy if there is only one."""
    if isinstance(values, pa.Array):
        return values
    if values.num_chunks == 0:
        return pa.nulls(0, values.type)
    if values.num_chunks == 1:
        return values.chunk(0)
    # Joined text may pass the 2 GB that short offsets reach.
    return (values.cast(pa.large_string()) if is_text(values.type) else values).combine_chunks()


def is_text(kind: pa.DataType) -> bool:
    """Return whether this is one of Arrow's string types."""
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def stored_values(array: pa.Array) -> np.ndarray:
    """View an array of numbers or booleans in NumPy. Null entries hold anything."""
    buffer = array.buffers()[1] or b""
    if pa.types.is_boolean(array.type):
        return _bits(buffer, array)
    letter = "f" if pa.types.is_floating(array.type) else str(array.type)[0]
    dtype = np.dtype(f"{letter}{array.type.byte_width}")
    return np.frombuffer(buffer, dtype, array.offset + len(array))[array.offset :]


def null_mask(array: pa.Array) -> np.ndarray:
    """Mark the null entries."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count > 0)
    return ~_bits(array.buffers()[0], array)


def dictionary_codes(array: pa.DictionaryArray) -> np.ndarray:
    """Return the indices of a dictionary array, with -1 for nulls."""
    codes = stored_values(array.indices)
    if array.null_count:
        return np.where(null_mask(array), MISSING, codes.astype(np.int32))
    return codes


def text_array(texts: Sequence[str]) -> pa.Array:
    """Build an Arrow array of strings."""
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def keep(array: pa.Array, mask: np.ndarray) -> pa.Array:
    """Return the entries that `mask` marks."""
    if mask.all():
        return array
    return array.filter(to_arrow(mask))


def to_arrow(values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    """Build an Arrow array of numbers or booleans, with nulls where `missing` says."""
    valid = None if missing is None else _packed(~missing)
    data = _packed(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, data])


def _packed(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _bits(buffer: pa.Buffer, array: pa.Array) -> np.ndarray:
    first_byte, first_bit = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first_byte:]
    return np.unpackbits(packed, count=first_bit + len(array), bitorder="little")[first_bit:] == 1
