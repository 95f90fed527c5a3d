"""Units of Astropy and Pint quantities. A fit computes with plain numbers, in remembered units."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
lazy import astropy.units


@dataclass(frozen=True)
class Unit:
    """A unit of either library. Its `str` is what a fit remembers."""

    native: Any

    def __str__(self) -> str:
        return str(self.native)

    def convert(
        self, numbers: np.ndarray, target: str, *, is_difference: bool = False
    ) -> np.ndarray | None:
        """Express `numbers` in `target`, or return None if that measures something else.

        A difference, such as an error bar, has no zero point: that of AB magnitudes is in mag.
        """
        if str(self) == target:
            return numbers
        try:
            if _library(self.native) == "pint":  # It refuses to multiply by a unit with an offset.
                return np.asarray((numbers * self.native).m_as(target))
            source, wanted = self.native, astropy.units.Unit(target)
            if is_difference:
                source, wanted = (getattr(x, "function_unit", x) for x in (source, wanted))
            return np.asarray(source.to(wanted, numbers))
        except AttributeError, TypeError, ValueError:  # The libraries' errors derive from these.
            return None

    def converts_to(self, target: str) -> bool:
        return self.convert(np.ones(1), target) is not None


def unit_of(values: Any) -> Unit | None:
    """Return the unit that `values` carry, if they are a quantity or a table's column with one."""
    match _library(values):
        case "astropy" if getattr(values, "unit", None) is not None:
            return Unit(values.unit)
        case "pint":
            return Unit(values.units)
    return None


def without_unit(values: Any) -> Any:
    """Return a quantity's numbers, as a NumPy masked array if it has a mask."""
    match _library(values):
        case "astropy" if hasattr(values, "unmasked"):
            return np.ma.masked_array(np.asarray(values.unmasked), values.mask)
        case "pint":
            return values.magnitude
    return values


def in_unit(
    numbers: np.ndarray,
    unit: Unit | None,
    target: str | None,
    title: str,
    reference: str,
    *,
    is_difference: bool = False,
) -> np.ndarray:
    """Express `numbers` in `target`, the unit of `reference`. Plain ones are taken to be in it."""
    if unit is None:
        return numbers
    converted = unit.convert(numbers, target or "", is_difference=is_difference)
    if converted is not None:
        return converted
    if target is None:
        raise ValueError(
            f"{title} is in {unit}, but {reference} has no unit. Give units to both or to neither."
        )
    raise ValueError(
        f"{title} is in {unit}, which cannot be converted to {target or 'a pure number'}, the unit "
        f"of {reference}."
    )


def _library(value: Any) -> str:
    return _library_of(value.__class__)


@lru_cache(maxsize=64)
def _library_of(kind: type) -> str:
    # Astropy makes its masked classes, and Pint its quantities, while the program runs.
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return next((name for name in ("astropy", "pint") if name in libraries), "")
