"""Spellings from R's and patsy's formulas, each with an error that shows ours."""

import re
from collections.abc import Sequence

_FACTOR = r"(?:`[^`]+`|\w+(?:\([^():]*\))?)"
_INTERACTION = re.compile(rf"{_FACTOR}(?::{_FACTOR})+")
_TEXT = re.compile(r""""[^"]*"|'[^']*'""")
_DEGREES_OF_FREEDOM = re.compile(r"(?:df=|k=)?(\d+)")


def check_operators(source: str) -> None:
    """Raise an error for `a:b` in a side of a formula that could not be parsed."""
    if found := _INTERACTION.search(_TEXT.sub("", source)):
        factors = re.findall(_FACTOR, found[0])
        product = "*".join(factors)
        raise ValueError(
            f"An interaction is written {product}, not {found[0]}. It brings no main "
            f"effects, so list those too: linear({', '.join(factors)}, {product})."
        )


def check_call(name: str, arguments: Sequence[str]) -> None:
    """Raise an error for a function that only other libraries' formulas have."""
    if arguments and (ours := _our_spelling(name, arguments[0], arguments[1:])):
        raise ValueError(f"Formulas have no {name}(). Write {ours}.")


def _our_spelling(name: str, first: str, others: Sequence[str]) -> str | None:
    sizes = [found[1] for each in others if (found := _DEGREES_OF_FREEDOM.fullmatch(each))]
    match name:
        case "C" | "factor" | "relevel":
            reference = _TEXT.findall(" ".join(others))[:1]
            return f"cat({', '.join([first, *reference])}) as a term of linear(...)"
        case "I":
            return f"{first} as it is, as a term of linear(...): arithmetic needs no protection"
        case "bs" | "ns" | "cr" | "rcs" | "s":
            size = sizes[0] if sizes else 4
            return f"spline({first}, {size}) as a term of linear(...), for a natural cubic spline"
        case "poly":
            return f"each power as a term, as in linear({first}, {first}^2)"
        case "offset":
            return f"the offset as a plain sum: linear(...) + {first}"
        case "Q":
            return f"`{first.strip('\'"')}`, in backticks"
    return None
