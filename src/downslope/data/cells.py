"""Read text cells as numbers, dates, times or booleans, with Arrow's parsers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from downslope.data import dates
from downslope.data.arrow import arrow_numbers, keep, matches, null_mask, stored_values, text_array
from downslope.data.notation import MISSING_NUMBERS, Notation, find_decimal

_SAMPLE_LENGTH = 1000
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
_ZONE = r"(Z|[-+][0-9]{2}(:?[0-9]{2})?)"
_DATE = rf"[0-9]{{4}}[-/](0[1-9]|1[0-2])[-/][0-3][0-9]([ T]{_CLOCK}{_ZONE}?)?"
_DURATION = r"[0-9]+:[0-5][0-9]:[0-5][0-9](\.[0-9]+)?|([01][0-9]|2[0-3]):[0-5][0-9]"


@dataclass(frozen=True)
class CellValues:
    """The values of some cells: NaN where a cell is missing or unreadable."""

    values: np.ndarray
    unreadable: np.ndarray
    form: str
    depends_on_order: bool


@dataclass(frozen=True)
class Form:
    """One way to write a value. A column keeps to one, so that 45000 cannot pass for a date."""

    name: str
    recognise: Callable[[pa.Array], np.ndarray]
    convert: Callable[[pa.Array], np.ndarray]
    depends_on_order: bool = False  # Of day and month, as 01/02/2024 does.


def read_cells(cells: pa.Array, notation: Notation) -> CellValues:
    """Read the cells in the form that most of the first ones have."""
    cells = pc.utf8_trim_whitespace(cells)
    markers = text_array(list(MISSING_NUMBERS)).cast(cells.type)
    present = ~(null_mask(cells) | stored_values(pc.is_in(cells, value_set=markers)))
    cells = keep(cells, present)
    if notation.decimal is None:
        marked = keep(cells, matches(cells, ".*[.,].*"))
        notation = replace(notation, decimal=find_decimal(marked[:_SAMPLE_LENGTH].to_pylist()))

    form, recognised = _best_form(cells, notation)
    converted = _convert_valid(keep(cells, recognised), form)
    if len(converted) == len(present):
        values = converted
    else:
        values = np.full(len(present), np.nan)
        values[np.flatnonzero(present)[recognised]] = converted
    return CellValues(values, present & np.isnan(values), form.name, form.depends_on_order)


def _best_form(cells: pa.Array, notation: Notation) -> tuple[Form, np.ndarray]:
    """Return the form that most of the first cells have, and which of all the cells have it."""
    forms = _forms(notation)
    best = max(forms, key=lambda form: form.recognise(cells[:_SAMPLE_LENGTH]).sum())
    recognised = best.recognise(cells)
    if not recognised.all():  # 2025/1/5 may follow a thousand dates like 2024/12/25.
        for form in (each for each in forms if each.name == best.name and each is not best):
            if (wider := form.recognise(cells)).all():
                return form, wider
    return best, recognised


def _forms(notation: Notation) -> list[Form]:
    """Return the forms that a column may have, in order of preference."""

    def written(pattern: str) -> Callable[[pa.Array], np.ndarray]:
        return partial(matches, pattern=pattern)

    iso = Form("dates", written(_DATE), _iso_dates)
    others = [
        Form("numbers", written(notation.number_pattern), partial(_numbers, notation=notation)),
        iso,
        Form("times", written(_DURATION), _durations),
        Form("booleans", written("(?i:true|false)"), written("(?i:true)")),
        Form("dates", written(dates.YEAR_FIRST), dates.read_year_first),
        Form("dates", written(dates.NAMED_MONTH), dates.read_named_month),
    ]
    if notation.date_format is None:
        read = partial(dates.read_year_last, day_first=notation.day_first)
        return [*others, Form("dates", written(dates.YEAR_LAST), read, depends_on_order=True)]
    read = partial(dates.read_in_format, date_format=notation.date_format)
    stated = Form("dates", lambda cells: ~np.isnan(read(cells)), read)
    return [stated, iso] if notation.is_date_column else [stated, *others]


def _convert_valid(cells: pa.Array, form: Form) -> np.ndarray:
    """Convert the cells, with NaN for those that only look right, such as 30 February."""
    try:
        return form.convert(cells)
    except pa.ArrowInvalid:
        if len(cells) <= 1:
            return np.full(len(cells), np.nan)
        half = len(cells) // 2
        return np.concatenate([_convert_valid(part, form) for part in (cells[:half], cells[half:])])


def _numbers(cells: pa.Array, notation: Notation) -> np.ndarray:
    if notation.grouped:
        cells = pc.replace_substring_regex(cells, notation.group_marks, "")
    if notation.decimal == ",":
        cells = pc.replace_substring(cells, ",", ".")
    cells = pc.replace_substring(cells, "−", "-")
    try:
        cells[:_SAMPLE_LENGTH].cast(pa.int64())  # A cast that fails is slow, so try a few first.
        return _array(cells.cast(pa.int64()))
    except pa.ArrowInvalid:
        return _array(cells.cast(pa.float64()))


def _iso_dates(cells: pa.Array) -> np.ndarray:
    cells = pc.replace_substring(cells, "/", "-")
    if len(cells) and pc.max(pc.binary_length(cells)).as_py() > len("2000-01-01T00:00:00.000000"):
        cells = pc.replace_substring_regex(cells, r"(\.[0-9]{6})[0-9]+", r"\1")
    zoned = matches(cells, f".{{16,}}{_ZONE}")
    days = np.empty(len(cells))
    for chosen, zone in ((zoned, "UTC"), (~zoned, None)):
        days[chosen] = _array(keep(cells, chosen).cast(pa.timestamp("us", zone)))
    return days


def _durations(cells: pa.Array) -> np.ndarray:
    with_seconds = pc.replace_substring_regex(cells, "^([0-9]+:[0-9]+)$", r"\1:00")
    parts = pc.split_pattern(with_seconds, ":").flatten().cast(pa.float64())
    return _array(parts).reshape(-1, 3) @ np.array([3600.0, 60.0, 1.0]) / 86_400


def _array(values: pa.Array) -> np.ndarray:
    return np.asarray(arrow_numbers(values))
